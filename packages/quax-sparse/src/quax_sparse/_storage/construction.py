"""Checking what users give, and making storage of it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike, DTypeLike

import quax

from .._index.arrays import (
    MAX_INDEX,
    Index,
    Shape,
    behind_barrier,
    is_traced,
    masked,
    on_device,
    on_host,
    padding_row,
    raise_if,
)
from .._index.limit import check_bytes
from .alignment import sample
from .assembly import check_shape
from .storage import Storage

Numbers = ArrayLike | Sequence["Numbers"]
"""An array, or lists that make one."""


def from_entries(args: tuple[Numbers, Numbers], shape: Sequence[int]) -> Storage:
    """The storage of `BCOO((data, indices), shape=shape)`."""
    if not isinstance(args, tuple | list) or len(args) != 2:
        raise TypeError(
            f"BCOO takes a pair (data, indices), not {type(args).__name__}. For other "
            "input use `BCOO.from_dense`, `BCOO.from_scipy` or `BCOO.from_jax`."
        )
    shape = checked_shape(shape)
    data, indices = as_values(args[0]), _as_indices(args[1], len(shape))
    n_batch, n_sparse = indices.ndim - 2, indices.shape[-1]
    batch, dense = shape[:n_batch], shape[n_batch + n_sparse :]
    nse = indices.shape[-2]
    if (
        n_batch + n_sparse > len(shape)
        or data.shape[n_batch:] != (nse, *dense)
        or any(m not in (1, n) for x in (data, indices) for m, n in zip(x.shape, batch))
    ):
        raise ValueError(
            f"Data of shape {data.shape} and indices of shape {indices.shape} do not "
            f"make an array of shape {shape}. They must be (*batch, nse, *dense) "
            "and (*batch, nse, n_sparse): for a matrix, a value and a (row, column) "
            "pair per entry, as in `np.stack([rows, cols], axis=1)`."
        )
    sparse_shape = shape[n_batch : n_batch + n_sparse]
    check_shape(sparse_shape)
    if data.shape[:n_batch] != batch:
        data = jnp.broadcast_to(data, (*batch, nse, *dense))
    if is_traced(indices):
        indices = jnp.broadcast_to(narrowed(indices), (*batch, nse, n_sparse))
        return _flagging_strays(Storage(data, indices, None, sparse_shape))
    known = np.broadcast_to(np.asarray(indices), (*batch, nse, n_sparse))
    _check_range(data, known, sparse_shape)
    # Keeping the caller's own array keeps its sharding.
    usable = (indices.dtype, indices.shape) == (np.int32, known.shape)
    if not usable or not isinstance(indices, jax.Array):
        indices = on_device(known.astype(np.int32))
    return Storage(data, indices, None, sparse_shape)


def _flagging_strays(array: Storage) -> Storage:
    """Let no value be dropped for its traced index. Padding has the value zero.

    Such a value becomes a NaN at the nearest position. Unlike an error at run time,
    that needs no callback, so the program can still be exported.
    """
    data, indices = array.data, array.slot_indices()
    stray = ~jnp.asarray(array.occupied()) & (data != 0)
    if not jnp.issubdtype(data.dtype, jnp.inexact) or 0 in array.sparse_shape:
        message = (
            f"An index is out of range for sparse axes of shape {array.sparse_shape}, "
            "and its value is not zero. Indices count from 0 and cannot be negative."
        )
        return array.holding(raise_if(data, stray.any(), message))
    moved = stray.any(axis=tuple(range(indices.ndim - 1, data.ndim)))[..., None]
    last = padding_row(array.sparse_shape, indices.ndim) - 1
    return array._replace(
        data=jnp.where(stray, np.asarray(np.nan, data.dtype), data),
        indices=jnp.where(moved, jnp.clip(indices, 0, last), indices),
    )


def checked_shape(shape: Any) -> Shape:
    """A shape that a user gave, as a tuple of integers."""
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(
            f"`shape` must be a tuple of integers, not {shape!r}."
        ) from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"`shape` cannot have a negative length, but is {sizes}.")
    return sizes


def as_array(x: Numbers) -> jax.Array | np.ndarray:
    """A JAX array as it is; anything else in NumPy, unless it holds a tracer."""
    if isinstance(x, jax.Array):
        return x
    try:
        return np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)


def _as_indices(indices: Numbers, ndim: int) -> Index:
    if isinstance(indices, tuple) and any(
        isinstance(x, list) or getattr(x, "ndim", 0) for x in indices
    ):
        # With two entries, scipy's (rows, cols) would pass for two (row, column) pairs.
        raise TypeError(
            "`indices` must be one array with a row for each entry, not a tuple of "
            "arrays or lists. Give (rows, cols) as `np.stack([rows, cols], axis=1)`."
        )
    indices = as_array(indices)
    if indices.shape == (0,):
        return np.zeros((0, ndim), np.int32)
    if not jnp.issubdtype(indices.dtype, jnp.integer) and indices.size:
        raise TypeError(f"`indices` must be integers, not {indices.dtype}.")
    if indices.ndim < 2:
        raise ValueError(
            f"`indices` needs a row for each entry and a column for each sparse axis, "
            f"but has the shape {indices.shape}. For a vector, use `indices[:, None]`."
        )
    return indices


def narrowed(indices: Index) -> Index:
    """Indices as int32. One that does not fit stays out of range."""
    if jnp.iinfo(indices.dtype).max > MAX_INDEX:
        indices = jnp.clip(
            indices, max(-MAX_INDEX - 1, jnp.iinfo(indices.dtype).min), MAX_INDEX
        )
    return indices.astype(np.int32)


def _check_range(data: jax.Array, indices: np.ndarray, shape: Shape) -> None:
    bad = np.zeros(indices.shape[:-1], bool)
    for axis, size in enumerate(shape):
        bad |= (indices[..., axis] < 0) | (indices[..., axis] >= size)
    if not bad.any():
        return
    # Padding, as `from_dense` writes it, has the indices `shape` and the value zero.
    padding = (indices == np.array(shape)).all(axis=-1)
    if not is_traced(data):
        padding &= ~np.asarray(data != 0).any(axis=tuple(range(bad.ndim, data.ndim)))
    if len(places := np.argwhere(bad & ~padding)):
        place = tuple(places[0].tolist())
        raise ValueError(
            f"Entry {place[0] if len(place) == 1 else place} has the index "
            f"{tuple(indices[place].tolist())}, which is out of range for sparse axes "
            f"of shape {shape}. Indices count from 0 and cannot be negative."
        )


def check_plain(data: object) -> None:
    """Refuse another Value as a sparse array's values."""
    if isinstance(data, quax.Value):
        raise TypeError(
            f"A BCOO holds plain values, not a {type(data).__name__}. Put the BCOO "
            "inside the other type instead."
        )


def as_values(
    data: Numbers, dtype: DTypeLike | None = None, beside: Sequence[Numbers] = ()
) -> jax.Array:
    """Numbers as a JAX array, unless narrowing them would change them grossly.

    `beside` are further values of the same sparse array.
    """
    check_plain(data)
    data = as_array(data)
    if not (jnp.issubdtype(data.dtype, jnp.number) or data.dtype == bool):
        raise TypeError(f"A sparse array holds numbers or booleans, not {data.dtype}.")
    wanted = jax.dtypes.canonicalize_dtype(data.dtype if dtype is None else dtype)
    if isinstance(data, jax.Array):
        return data.astype(wanted) if jax.typeof(data).weak_type or dtype else data
    if np.iscomplexobj(data) and not jnp.issubdtype(wanted, jnp.complexfloating):
        raise TypeError(f"Complex values cannot be {wanted}. Take the real part first.")
    with np.errstate(all="ignore"):
        narrow = data.astype(wanted)
    if jnp.issubdtype(wanted, jnp.inexact):
        lost = np.isfinite(data) & ~np.isfinite(narrow)
        if wanted != data.dtype:
            lost |= _vanishes(data, narrow, list(map(as_array, beside)))
    else:
        lost = (narrow != data) & (wanted != np.dtype(bool))
    if lost.any():
        raise ValueError(
            f"The value {data[lost].flat[0]} does not fit in {wanted}. Choose a wider "
            'dtype: 64 bits need `jax.config.update("jax_enable_x64", True)`.'
        )
    return on_device(narrow)


def _vanishes(data: np.ndarray, narrow: np.ndarray, beside: list[Index]) -> np.ndarray:
    """Which numbers become zero, though they are not negligible beside the largest."""
    info = jnp.finfo(narrow.dtype)
    # Below the normal range, XLA reads zero. It computes float16 in a wider type.
    is_zero = narrow == 0 if info.maxexp < 128 else abs(narrow) < info.tiny
    is_lost = is_zero & (data != 0)
    if not is_lost.any() or any(map(is_traced, beside)):
        return np.zeros_like(is_lost)
    largest = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in (data, *beside))
    return is_lost & (abs(data) > float(info.eps) * largest)


def check_leaves(array: Storage) -> None:
    """Refuse leaves that a pytree operation has left inconsistent."""
    data, indices = array.data, array.indices
    if not hasattr(data, "shape") or (array.pattern is None and indices is None):
        raise TypeError(
            "This BCOO has lost a leaf, as in a gradient from `eqx.filter_grad`. Mend "
            "it with `eqx.combine(gradient, original)`, or differentiate `a.plan()`."
        )
    if array.pattern is not None:
        consistent = data.shape[-1:] == (array.pattern.slots,)
    else:
        assert indices is not None
        if indices.dtype != np.int32:
            raise TypeError(
                f"This BCOO's indices have become {indices.dtype}, as in a gradient or "
                "an optimiser's update. Differentiate and train `a.plan()`, whose only "
                "leaf is its values."
            )
        expected = (*data.shape[: max(0, indices.ndim - 1)], len(array.sparse_shape))
        consistent = indices.ndim > 1 and indices.shape == expected
    if not consistent:
        raise ValueError(
            "This BCOO's leaves were sliced along its entries. `vmap`, `scan` "
            "and `shard_map` outside `quaxify` split only batch axes: build it with "
            "`n_batch=1`, or put them inside `quaxify`."
        )


def public_data(array: Storage) -> jax.Array:
    """The values as users get them: a planned array's are in row-major order."""
    if array.pattern is None or array.pattern.row_major is None:
        return array.data
    return _permuted(array.data, array.pattern.row_major)


def public_indices(array: Storage) -> jax.Array:
    """The position of each of `public_data`."""
    if array.indices is not None:
        return array.indices
    assert array.pattern is not None
    indices, order = array.pattern.indices, array.pattern.row_major
    indices = indices if order is None else indices[order]
    return on_device(np.broadcast_to(indices, array.batch_shape + indices.shape))


def with_data(array: Storage, data: Numbers) -> Storage:
    """The array with new values, which are in the order of `public_data`."""
    data, shape = as_values(data), array.data.shape
    if data.shape != shape:
        raise ValueError(f"Expected values of shape {shape}, but got {data.shape}.")
    if array.pattern is None or (order := array.pattern.row_major) is None:
        return array.holding(data)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return array.holding(_permuted(data, places))


def _permuted(data: jax.Array, order: np.ndarray) -> jax.Array:
    at = on_device(data).at[..., behind_barrier(order)]
    return at.get(mode="clip", unique_indices=True, wrap_negative_indices=False)


def from_dense(x: Numbers, nse: int | None, n_batch: int, n_dense: int) -> Storage:
    """The storage of `BCOO.from_dense`."""
    if scipy.sparse.issparse(x):
        raise TypeError("This is a scipy sparse matrix: use `BCOO.from_scipy`.")
    x = as_values(x)
    check_counts(x.ndim, nse, n_batch, n_dense)
    stop = x.ndim - n_dense
    sparse_shape = x.shape[n_batch:stop]
    check_shape(sparse_shape)
    known = on_host(x)
    nonzero = on_host((known != 0).any(axis=tuple(range(stop, x.ndim))))
    if not is_traced(nonzero):
        coords = np.argwhere(nonzero)
        indices = on_device(packed(coords, nonzero.shape, nse, n_batch)[0])
    elif nse is None:
        raise TypeError(
            "`BCOO.from_dense` cannot count the non-zeros of a traced array. Give it "
            "`nse`, the most that there can be."
        )
    else:
        indices = _traced_nonzeros(nonzero, nse, n_batch)
    shape = indices.shape[:-1] + x.shape[stop:]
    placeholder: Any = np.broadcast_to(False, shape)  # Only its shape is read.
    array = Storage(placeholder, indices, None, sparse_shape)
    if not sparse_shape:  # With no index to mark padding, only the first may hold data.
        first = np.arange(array.slots).reshape(-1, *[1] * n_dense) == 0
        return array.holding(masked(np.broadcast_to(first, shape), sample(x, array)))
    return array.holding(masked(array.occupied(), sample(x, array)))


def check_counts(ndim: int, nse: int | None, n_batch: int, n_dense: int) -> None:
    """Refuse an impossible `nse`, `n_batch` or `n_dense`."""
    if nse is not None and operator.index(nse) < 0:
        raise ValueError(f"`nse` cannot be negative, but is {nse}.")
    if min(n_batch, n_dense) < 0 or n_batch + n_dense > ndim:
        raise ValueError(
            f"{ndim} axes are too few for n_batch={n_batch} and n_dense={n_dense}."
        )


def packed(
    coords: np.ndarray, shape: Shape, nse: int | None, n_batch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Deal sorted rows of coordinates to the members of a batch, and pad them.

    Returns:
        The indices, and the place of each entry among all members' slots.
    """
    batch, sparse_shape = shape[:n_batch], shape[n_batch:]
    member = np.zeros(len(coords), np.int64)
    for axis, size in enumerate(batch):
        member = member * size + coords[:, axis]
    counts = np.bincount(member, minlength=math.prod(batch))
    needed = int(counts.max(initial=0))
    if nse is not None and nse < needed:
        raise ValueError(
            f"nse={nse} is too small: {needed:,} entries must be stored. Raise it, or "
            "leave it out."
        )
    nse = needed if nse is None else nse
    check_bytes(
        (len(counts) * nse - len(coords)) * 4 * (1 + len(sparse_shape)),
        f"pad {len(counts):,} lists of entries to {nse:,} each",
        "Use fewer batch axes",
    )
    places = (
        member * nse + np.arange(len(coords)) - (np.cumsum(counts) - counts)[member]
    )
    indices = np.empty((len(counts) * nse, len(sparse_shape)), np.int32)
    indices[:] = sparse_shape
    indices[places] = coords[:, n_batch:]
    return indices.reshape(*batch, nse, len(sparse_shape)), places


def _traced_nonzeros(nonzero: Index, nse: int, n_batch: int) -> jax.Array:
    batch, shape = nonzero.shape[:n_batch], nonzero.shape[n_batch:]
    members = nonzero.reshape(math.prod(batch), *shape)
    if shape and members.size:
        find = lambda member: jnp.stack(
            jnp.nonzero(member, size=nse, fill_value=shape), 1
        )
        indices = (
            jax.vmap(find)(members).astype(np.int32).reshape(*batch, nse, len(shape))
        )
    else:
        indices = jnp.broadcast_to(np.array(shape, np.int32), (*batch, nse, len(shape)))
    if nse >= math.prod(shape):
        return indices
    return raise_if(
        indices,
        (members.sum(axis=tuple(range(1, members.ndim))) > nse).any(),
        f"nse={nse} is too small for the array given to `BCOO.from_dense`. Raise it.",
    )
