"""To and from scipy's and JAX's own sparse types."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import DTypeLike

from .._index.arrays import Shape, in_range, is_traced, masked, on_device, padding_row
from .._index.positions import Positions, host_key, host_sort
from .._index.sums import host_sums
from .assembly import check_shape
from .construction import as_values, check_counts, narrowed, packed
from .storage import Storage


def from_scipy(
    matrix: Any, dtype: DTypeLike | None, nse: int | None, n_batch: int
) -> Storage:
    """The storage of `BCOO.from_scipy`."""
    if not scipy.sparse.issparse(matrix):
        raise TypeError(
            f"`BCOO.from_scipy` takes a scipy sparse array or matrix, not "
            f"{type(matrix).__name__}. For a dense one use `BCOO.from_dense`."
        )
    shape = tuple(map(int, matrix.shape))
    check_shape(shape)
    check_counts(len(shape), nse, n_batch, 0)
    coo = matrix.tocoo()
    return from_columns([*coo.coords, coo.data], shape, dtype, nse, n_batch)


def from_columns(
    columns: list[np.ndarray],
    shape: Shape,
    dtype: DTypeLike | None,
    nse: int | None = None,
    n_batch: int = 0,
) -> Storage:
    """Sort a list of entries, and sum its duplicates.

    `columns` has a vector for each axis, and then the values. It is emptied, so that
    the vectors are freed as soon as they are used, unless the caller holds them.
    """
    values = columns.pop()
    dtype = values.dtype if dtype is None else dtype
    key = _checked_key(columns, shape)
    columns.clear()
    key, order = host_sort(key, overwrite=True)
    values = values[order]
    del order
    if len(repeats := np.flatnonzero(key[1:] == key[:-1]) + 1):
        shared = np.zeros(len(key), bool)
        shared[repeats] = shared[repeats - 1] = True
        members = np.flatnonzero(shared)
        starts = np.flatnonzero(np.r_[True, key[members[1:]] != key[members[:-1]]])
        sums = host_sums(values[members], starts)
        if sums.dtype.kind in "iu":
            _check_no_overflow(sums, host_sums(values[members].astype(float), starts))
        values = values.astype(sums.dtype, copy=False)
        values[members[starts]] = sums
        values = np.delete(values, repeats)
        key = np.delete(key, repeats)
    data = as_values(values, dtype)
    del values
    coords = np.empty((len(key), len(shape)), np.int32)
    for axis in range(len(shape) - 1, 0, -1):
        np.remainder(key, shape[axis], out=coords[:, axis], casting="unsafe")
        key //= shape[axis]
    coords[:, 0] = key
    del key
    if nse is not None or n_batch:
        coords, places = packed(coords, shape, nse, n_batch)
        padded = np.zeros(coords.shape[:-1], data.dtype)
        padded.reshape(-1)[places] = data
        data = on_device(padded)
    with jax.core.eval_context():  # `on_device` would copy the array twice.
        return Storage(data, jax.device_put(coords), None, shape[n_batch:])


def _check_no_overflow(sums: np.ndarray, estimates: np.ndarray) -> None:
    """Refuse integer sums that have wrapped round, given the same sums as floats."""
    if (wrapped := abs(estimates - sums) > 2.0**63).any():
        raise ValueError(
            f"Duplicate entries add up to {estimates[wrapped][0]:.3g}, which does not "
            f"fit in {sums.dtype}. Store the values as floats."
        )


def _checked_key(coords: list[np.ndarray], shape: Shape) -> np.ndarray:
    positions = Positions(tuple(coords), np.ones(len(coords[0]), bool), shape).inside()
    if not positions.valid.all():
        index = [int(coord[~positions.valid][0]) for coord in coords]
        raise ValueError(
            f"The scipy matrix has the index {index}, which is out of range for its "
            f"shape {shape}."
        )
    return host_key(positions)


def to_coo(array: Storage) -> scipy.sparse.coo_array:
    """A `scipy.sparse.coo_array` with no duplicates."""
    if is_traced(array.data, array.indices):
        raise TypeError(
            "A traced BCOO cannot be handed to scipy. Return it from `jit`, `grad` or "
            "`vmap` first."
        )
    if not array.shape:
        raise ValueError("scipy has no sparse scalars. Use `todense()`.")
    positions = array.positions()
    data = np.asarray(array.data).ravel()[positions.valid]
    dtype = data.dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        dtype = np.promote_types(dtype, np.float32)  # scipy has no half precision.
        data = data.astype(np.promote_types(dtype, np.float64))
    coords = tuple(coord[positions.valid] for coord in positions.coords)
    coo = scipy.sparse.coo_array((data, coords), shape=array.shape)
    coo.sum_duplicates()
    with np.errstate(over="ignore"):
        coo.data = coo.data.astype(dtype, copy=False)
    return coo


def to_scipy(array: Storage) -> scipy.sparse.csr_array | scipy.sparse.coo_array:
    """The result of `BCOO.to_scipy`."""
    coo = to_coo(array)
    return coo.tocsr() if coo.ndim == 2 else coo


def from_jax(array: object) -> Storage:
    """The storage of `BCOO.from_jax`."""
    from jax.experimental import sparse

    if isinstance(array, sparse.BCSR):
        array = array.to_bcoo()
    if not isinstance(array, sparse.BCOO):
        raise TypeError(
            f"`BCOO.from_jax` takes a BCOO or BCSR of `jax.experimental.sparse`, not "
            f"{type(array).__name__}. For a dense array use `BCOO.from_dense`."
        )
    batch = array.shape[: array.n_batch]
    shape = array.shape[array.n_batch : array.n_batch + array.n_sparse]
    check_shape(shape)
    with jax.ensure_compile_time_eval():
        indices = jnp.broadcast_to(array.indices, (*batch, array.nse, len(shape)))
        indices, sizes = narrowed(indices), padding_row(shape, indices.ndim)
        # JAX counts a negative index from the end, and pads with any other misfit.
        indices = jnp.where(indices < 0, indices + sizes, indices)
        data = jnp.broadcast_to(array.data, batch + array.data.shape[len(batch) :])
        return Storage(*_padded(data, indices, shape), None, shape)


def to_jax(data: jax.Array, indices: jax.Array, shape: Shape) -> Any:
    """The result of `BCOO.to_jax`."""
    from jax.experimental import sparse

    n_batch = indices.ndim - 2
    sparse_shape = shape[n_batch : n_batch + indices.shape[-1]]
    return sparse.BCOO(_padded(data, indices, sparse_shape), shape=shape)


def _padded(
    data: jax.Array, indices: jax.Array, shape: Shape
) -> tuple[jax.Array, jax.Array]:
    """Entries with all padding in the one form that both libraries write."""
    inside, sizes = in_range(indices, shape), padding_row(shape, indices.ndim)
    blocks = inside.reshape(inside.shape + (1,) * (data.ndim - inside.ndim))
    return masked(blocks, data), jnp.where(inside[..., None], indices, sizes)
