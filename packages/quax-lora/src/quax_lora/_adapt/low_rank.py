"""A weight and its factors as stacks of matrices, for singular value decompositions."""

from typing import Any

import jax
import jax.numpy as jnp

from .._array import axes_with, extent
from .._base.contract import Labelled, Placement


def weight_matrix(weight: jax.Array, roles: str) -> jax.Array:
    """A weight with the shape (*batch, inputs, outputs)."""
    order = [axis for role in "bio" for axis in axes_with(roles, role)]
    batch = [weight.shape[axis] for axis in axes_with(roles, "b")]
    sizes = (extent(weight.shape, roles, role) for role in "io")
    return whole(weight).transpose(order).reshape(*batch, *sizes)


def factor_matrices(a: jax.Array, b: jax.Array, stacked: int) -> tuple[Any, Any]:
    """Factors with the shapes (*batch, inputs, rank) and (*batch, rank, outputs)."""
    return (
        jax.lax.collapse(whole(a), stacked, a.ndim - 1),
        jax.lax.collapse(whole(b), stacked + 1),
    )


def whole(x: jax.Array) -> jax.Array:
    """`x` on every device of its mesh, as decompositions need it."""
    mesh = jax.typeof(x).sharding.mesh
    return Placement(mesh, {}).put(Labelled(x, tuple(range(x.ndim)))).array


def leading(matrix: jax.Array, rank: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `rank` largest singular values and their vectors, or as many as there are."""
    u, s, vh = jnp.linalg.svd(matrix, full_matrices=False)
    return u[..., :rank], s[..., :rank], vh[..., :rank, :]
