"""A weight and its factors as stacks of matrices, for singular value decompositions."""

import functools

import jax
import jax.numpy as jnp

from .._array import axes_with, extent
from .._base.contract import Labelled, Placement


def weight_matrix(weight: jax.Array, roles: str) -> jax.Array:
    """A weight with the shape (*batch, inputs, outputs)."""
    order = [axis for role in "bio" for axis in axes_with(roles, role)]
    batch = [weight.shape[axis] for axis in axes_with(roles, "b")]
    sizes = (extent(weight.shape, roles, role) for role in "io")
    return _replicated(weight).transpose(order).reshape(*batch, *sizes)


def factor_matrices(
    a: jax.Array, b: jax.Array, stacked: int
) -> tuple[jax.Array, jax.Array]:
    """Factors with the shapes (*batch, inputs, rank) and (*batch, rank, outputs)."""
    return (
        jax.lax.collapse(_replicated(a), stacked, a.ndim - 1),
        jax.lax.collapse(_replicated(b), stacked + 1),
    )


def _replicated(x: jax.Array) -> jax.Array:
    """`x` on every device of its mesh, as decompositions need it."""
    mesh = jax.typeof(x).sharding.mesh
    return Placement(mesh, {}).put(Labelled(x, tuple(range(x.ndim)))).array


def leading(matrix: jax.Array, rank: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `rank` largest singular values and their vectors, or as many as there are."""
    u, s, vh = jnp.linalg.svd(matrix, full_matrices=False)
    return u[..., :rank], s[..., :rank], vh[..., :rank, :]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def leading_basis(matrix: jax.Array, rank: int) -> jax.Array:
    """An orthonormal basis of the `rank` leading left singular vectors.

    The derivative is that of the space which they span. Unlike that of the vectors,
    it exists where singular values repeat, as the zeros of an untrained adapter do.
    """
    return leading(matrix, rank)[0]


@leading_basis.defjvp
def _leading_basis_jvp(
    rank: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (matrix,), (tangent,) = primals, tangents
    rows, columns = matrix.shape[-2:]
    u, s, _ = jnp.linalg.svd(matrix, full_matrices=rows > columns)
    rank = min(rank, s.shape[-1])
    squares = jnp.pad(s**2, [(0, 0)] * (s.ndim - 1) + [(0, rows - s.shape[-1])])
    kept, rest = u[..., :rank], u[..., rank:]
    dot = functools.partial(jnp.matmul, precision="highest")
    # These are eigenvectors of MMᴴ, and each turns towards those that are left out.
    half = dot(tangent, matrix.conj().mT)
    coupling = dot(dot(rest.conj().mT, half + half.conj().mT), kept)
    gap = squares[..., None, :rank] - squares[..., rank:, None]
    is_apart = gap > squares[..., :1, None] * (8 * jnp.finfo(s.dtype).eps) ** 2
    inverse = jnp.where(is_apart, 1 / jnp.where(is_apart, gap, 1), 0)
    return kept, dot(rest, coupling * inverse.astype(u.dtype))
