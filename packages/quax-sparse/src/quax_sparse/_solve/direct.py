"""Solves and determinants of a stored sparse matrix, with their derivatives."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._index.arrays import (
    Pair,
    PyTree,
    Shape,
    behind_barrier,
    is_half,
    masked,
    on_device,
    take,
)
from .._index.limit import check_bytes
from .._index.positions import host_key, host_sort
from .._pattern import Pattern
from .._storage.storage import Leaves, Storage
from .factors import Kind
from .host import HostMatrix, Listed


def spsolve(a: BCOO, b: ArrayLike | BCOO) -> jax.Array:
    """Solve `a @ x = b` by a sparse factorisation.

    The matrix is factorised on the host, in 64 bits, once for any number of solves
    with the same values. The solve works under `jit`, `vmap` and `scan`, and has
    derivatives of any order with respect to `b` and the stored values.

    The host keeps up to 4 GiB of factorisations that a loop still comes back to, and
    256 MiB of others. Threads take turns there. Up to 64 rows, a matrix that is clearly
    regular is solved as a dense one, on the device.

    Args:
        a: A square matrix, planned or not, or a batch of them.
        b: A vector, or a matrix with a right-hand side in each column.

    Returns:
        A dense array. It is NaN if the matrix is singular, or so nearly that the last
        bit of its entries in float64 decides the solution, or if it is not finite.
        A matrix that only rounding to float32 has made regular is solved as stored.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import BCOO, spsolve
        >>> a = BCOO.from_dense(jnp.array([[2.0, 1.0], [0.0, 4.0]]))
        >>> spsolve(a, jnp.array([4.0, 8.0]))
        Array([1., 2.], dtype=float32)
    """
    # Inside `quaxify`, a sparse array is a tracer.
    if not quax.is_value(a) and not isinstance(a, jax.core.Tracer):
        raise TypeError(
            f"`spsolve` needs a `BCOO`, not {type(a).__name__}. Convert it with "
            "`BCOO.from_scipy`, `BCOO.from_jax` or `BCOO.from_dense`."
        )
    right: Any = b if quax.is_value(b) else jnp.asarray(b)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(
            f"`spsolve` needs a square matrix, but its shape is {a.shape}. For least "
            "squares, use `quax.quaxify(jnp.linalg.lstsq)`."
        )
    if not right.ndim or right.shape[-min(right.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"For a matrix of shape {a.shape}, `b` must have shape ({a.shape[-1]},) "
            f"or (..., {a.shape[-1]}, k), but it has {right.shape}."
        )
    return quax.quaxify(_solve)(a, right)


def _solve(a: jax.Array, b: jax.Array) -> jax.Array:
    dtype = jnp.result_type(a, b)
    if is_half(dtype):  # `lu` refuses these.
        return _solve(a.astype(np.float32), b.astype(np.float32)).astype(dtype)
    return jnp.linalg.solve(_gathered(a, 2), _gathered(b, 1, after=min(1, b.ndim - 1)))


def _gathered(x: jax.Array, count: int, after: int = 0) -> jax.Array:
    """An array with so many axes whole on each device. `after` axes follow those."""
    spec, end = tuple(jax.typeof(x).sharding.spec), x.ndim - after
    if not any(spec[end - count : end]):
        return x
    whole = jax.P(*spec[: end - count], *[None] * count, *spec[end:])
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=whole))


def for_each_matrix(
    function: Callable[..., PyTree], a: Storage, *others: jax.Array
) -> PyTree:
    """Map a function over the leading axes that `a` and the other arrays share."""
    batch, shape = a.shape[:-2], a.shape[-2:]
    if not batch:
        return function(a.flattened(), *others)
    members = by_matrix(a)

    def member(
        data: jax.Array, indices: jax.Array | None, *others: jax.Array
    ) -> PyTree:
        return function(Storage(data, indices, members.pattern, shape), *others)

    for _ in batch:
        member = jax.vmap(member)
    return member(members.data, members.indices, *others)


def by_matrix(a: Storage) -> Storage:
    """The same array, with two sparse axes and all the others as batch axes."""
    batch, shape = a.shape[:-2], a.shape[-2:]
    if not batch:
        return a.flattened()
    if a.n_batch == len(batch) and not a.dense_shape:
        return a
    data, indices = _by_member(a, math.prod(batch))
    slots = *batch, data.shape[1]
    return Storage(data.reshape(slots), indices.reshape(*slots, 2), None, shape)


def _by_member(a: Storage, count: int) -> Pair:
    """Values and indices for each matrix of a batch that has one list of entries."""
    positions, values = a.positions(), a.data.ravel()
    *batch, rows, columns = range(len(a.shape))
    member, pairs = positions.along(batch), positions.along([rows, columns]).matrix()
    if not positions.is_known:
        action = f"offer {len(values):,} entries to each of {count:,} matrices"
        remedy = "Call `.plan()` on the batch outside `jit`, or give it `n_batch`"
        check_bytes(12 * count * len(values), action, remedy)
        own = member.flat() == jnp.arange(count, dtype=np.int32)[:, None]
        return jnp.broadcast_to(values, own.shape), jnp.where(own[..., None], pairs, -1)
    keys, order = host_sort(host_key(member))
    starts = np.searchsorted(keys, np.arange(count + 1))
    places = starts[:-1, None] + np.arange(np.diff(starts).max(initial=0))
    own = places < starts[1:, None]
    slots = order[np.where(own, places, 0)]
    indices = np.where(own[..., None], pairs[slots], -1)
    return take(values, behind_barrier(slots)), on_device(indices)


def _for_host(a: Storage, kind: Kind = "general") -> HostMatrix:
    operands = (a.data,) if a.indices is None else (a.data, a.indices)
    return HostMatrix(operands, Listed(a.shape[0], a.pattern, kind, warns=True))


def solve(
    a: Storage, b: jax.Array, *, transposed: bool = False, kind: Kind = "general"
) -> jax.Array:
    """Solve for the columns of `b`, which has the dtype of the matrix."""
    host, numbers = _for_host(a, kind), (([0 if transposed else 1], [0]), ([], []))
    multiply = quax.quaxify(lambda a, x: lax.dot_general(a, x, numbers))
    return lax.custom_linear_solve(
        functools.partial(multiply, wrap(a)),
        b,
        lambda _, x: host.solve(x, transposed),
        lambda _, x: host.solve(x, not transposed),
    )


def slogdet(a: Storage) -> Pair:
    """The sign of a float matrix's determinant, and the logarithm of its magnitude."""
    return _slogdet(a.pattern, a.sparse_shape, (a.data, a.indices))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _slogdet(pattern: Pattern | None, shape: Shape, leaves: Leaves) -> Pair:
    a = Storage(*leaves, pattern, shape)
    sign, logarithm = _for_host(a).compute("slogdet", 2, a.data.dtype)
    return sign, logarithm.real


@_slogdet.defjvp
def _slogdet_jvp(
    pattern: Pattern | None, shape: Shape, primals: tuple[Leaves], dots: tuple[Leaves]
) -> tuple[Pair, Pair]:
    """The change in the determinant's logarithm is the trace of `inverse @ tangent`."""
    a, tangent = Storage(*primals[0], pattern, shape), dots[0][0]
    change = (_slopes(pattern, shape, *primals) * masked(a.occupied(), tangent)).sum()
    sign, logarithm = slogdet(a)
    turn = 1j * change.imag * sign if jnp.iscomplexobj(sign) else jnp.zeros_like(sign)
    return (sign, logarithm), (turn, change.real)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _slopes(pattern: Pattern | None, shape: Shape, leaves: Leaves) -> jax.Array:
    """The inverse's transpose, at each slot."""
    a = Storage(*leaves, pattern, shape)
    return _for_host(a).compute("slopes", a.slots, a.data.dtype) if a.slots else a.data


@_slopes.defjvp
def _slopes_jvp(
    pattern: Pattern | None, shape: Shape, primals: tuple[Leaves], dots: tuple[Leaves]
) -> Pair:
    a, tangent = Storage(*primals[0], pattern, shape), dots[0][0]
    check_bytes(
        math.prod(shape) * a.data.dtype.itemsize,
        f"invert a sparse matrix of shape {shape} for a second derivative of `slogdet`",
        "Take differences of its gradient",
    )
    inverse = solve(a, jnp.eye(shape[0], dtype=a.data.dtype))
    change = -solve(a, wrap(a.holding(tangent)) @ inverse)
    rows, columns = a.coordinates()
    change = masked(a.occupied(), change.at[columns, rows].get(mode="clip"))
    return _slopes(pattern, shape, *primals), change
