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
from .._index.arrays import is_half, masked, on_device, opaque, take
from .._index.limit import check_bytes
from .._index.positions import host_key, host_sort
from .._storage.storage import Storage
from .host import HostMatrix, Listed


def spsolve(a: BCOO, b: ArrayLike | BCOO) -> jax.Array:
    """Solve `a @ x = b` by a sparse LU factorisation.

    scipy factorises the matrix on the host, in 64 bits, once for any number of solves
    with the same values. The solve works under `jit`, `vmap` and `scan`, and has
    derivatives of any order with respect to `b` and the stored values.

    Args:
        a: A square matrix, planned or not, or a batch of them.
        b: A vector, or a matrix with a right-hand side in each column.

    Returns:
        A dense array. It is NaN if the matrix is singular, or so nearly that the last
        bit of its entries in float64 decides the solution, or if it is not finite.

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
            "squares, solve with `a.T @ a`, or use an iterative solver such as LSMR."
        )
    if not right.ndim or right.shape[-min(right.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"For a matrix of shape {a.shape}, `b` must have shape ({a.shape[-1]},) "
            f"or (..., {a.shape[-1]}, k), but it has {right.shape}."
        )
    return quax.quaxify(_solve)(a, right)


def _solve(a: Any, b: Any) -> jax.Array:
    dtype = jnp.result_type(a, b)
    if is_half(dtype):  # `lu` refuses these.
        return _solve(a.astype(np.float32), b.astype(np.float32)).astype(dtype)
    return jnp.linalg.solve(a, b)


def for_each_matrix(function: Callable[..., Any], a: Storage, *others: Any) -> Any:
    """Map a function over the leading axes that `a` and the other arrays share."""
    *batch, size, _ = a.shape
    if not batch:
        return function(a.flattened(), *others)
    count = math.prod(batch)
    merged = lambda x: x.reshape(count, *x.shape[len(batch) :])
    if a.n_batch == len(batch) and not a.dense_shape:
        leaves, pattern = jax.tree.map(merged, (a.data, a.indices)), a.pattern
    else:
        leaves, pattern = _by_member(a, count), None

    def member(leaves: Any, *others: Any) -> Any:
        data, indices = leaves
        return function(Storage(data, indices, pattern, (size, size)), *others)

    out = jax.vmap(member)(leaves, *map(merged, others))
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), out)


def _by_member(a: Storage, count: int) -> tuple[jax.Array, jax.Array]:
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
    return take(values, opaque(slots)), on_device(
        np.where(own[..., None], pairs[slots], -1)
    )


def _for_host(a: Storage) -> HostMatrix:
    operands = (a.data,) if a.indices is None else (a.data, a.indices)
    return HostMatrix(operands, Listed(a.shape[0], a.pattern))


def solve(a: Storage, b: jax.Array, *, transposed: bool = False) -> jax.Array:
    """Solve for the columns of `b`, which has the dtype of the matrix."""
    host, numbers = _for_host(a), (([0 if transposed else 1], [0]), ([], []))
    multiply = quax.quaxify(lambda a, x: lax.dot_general(a, x, numbers))
    return lax.custom_linear_solve(
        functools.partial(multiply, wrap(a)),
        b,
        lambda _, x: host.solve(x, transposed),
        lambda _, x: host.solve(x, not transposed),
    )


def slogdet(a: Storage) -> tuple[jax.Array, jax.Array]:
    """The sign of a float matrix's determinant, and the logarithm of its magnitude."""
    return _slogdet(a.data, a.indices, a.pattern, a.sparse_shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _slogdet(*fields: Any) -> tuple[jax.Array, jax.Array]:
    a = Storage(*fields)
    sign, logarithm = _for_host(a).slogdet(a.data.dtype)
    return sign, logarithm.real


@_slogdet.defjvp
def _slogdet_jvp(pattern: Any, shape: Any, primals: Any, tangents: Any) -> Any:
    """The change in the determinant's logarithm is the trace of `inverse @ tangent`."""
    data, indices = primals
    a = Storage(data, indices, pattern, shape)
    check_bytes(
        math.prod(shape) * a.data.dtype.itemsize,
        f"invert a sparse matrix of shape {shape} for the derivative of `slogdet`",
        "Estimate it as the mean over random z of `spsolve(a, z) @ (da.T @ z)`",
    )
    inverse = solve(a, jnp.eye(shape[0], dtype=a.data.dtype))
    rows, columns = a.coordinates()
    slopes = inverse.at[columns, rows].get(mode="clip")
    change = (masked(a.occupied(), slopes) * masked(a.occupied(), tangents[0])).sum()
    sign, logarithm = slogdet(a)
    turn = 1j * change.imag * sign if jnp.iscomplexobj(sign) else jnp.zeros_like(sign)
    return (sign, logarithm), (turn, change.real)
