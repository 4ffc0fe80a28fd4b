"""Slices and gathers. Single elements come out dense; anything larger stays sparse."""

import itertools
import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import quax

from .._index.arrays import (
    MAX_INDEX,
    Index,
    Shape,
    behind_barrier,
    is_traced,
    namespace,
    raise_if,
)
from .._index.positions import Positions, everywhere, find, pairs
from .._index.sums import take_or_zero
from .._storage.assembly import Route, assemble, rebuild
from .._storage.construction import narrowed
from .._storage.storage import Operand, Storage
from .contraction import Axes, free
from .register import rule
from .shape import squeeze


@rule("slice")
def slice_(
    x: Storage, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None = None
) -> Storage:
    """A slice along batch axes alone just slices the leaves."""
    steps = strides or (1,) * len(x.shape)
    spans = tuple(map(range, start_indices, limit_indices, steps))
    if spans[x.n_batch :] != tuple(map(range, x.shape[x.n_batch :])):
        return rebuild([x], _sliced, spans)
    if spans == tuple(map(range, x.shape)):
        return x
    batch = tuple(slice(s.start, s.stop, s.step) for s in spans[: x.n_batch])
    return x.map_leaves(lambda leaf: leaf[batch])


def _sliced(entries: Positions, spans: tuple[range, ...]) -> Route:
    coords, valid = [], entries.valid
    for coord, span in zip(entries.coords, spans):
        coord = coord - span.start
        if span.step != 1:
            coord, valid = coord // span.step, valid & (coord % span.step == 0)
        coords.append(coord)
    return Route(Positions(tuple(coords), valid, tuple(map(len, spans))).inside())


def _along(x: Storage, axis: int, start: int, stop: int) -> Storage:
    starts = tuple(start if a == axis else 0 for a in range(len(x.shape)))
    stops = tuple(stop if a == axis else size for a, size in enumerate(x.shape))
    return slice_(x, start_indices=starts, limit_indices=stops)


@rule("split")
def split(x: Storage, *, sizes: Sequence[int], axis: int) -> list[Storage]:
    """Consecutive slices."""
    bounds = [0, *itertools.accumulate(map(int, sizes))]
    return [_along(x, axis, *span) for span in itertools.pairwise(bounds)]


@rule("unstack")
def unstack(x: Storage, *, axis: int) -> list[Operand]:
    """One slice for each index along an axis."""
    parts = split(x, sizes=[1] * x.shape[axis], axis=axis)
    return [squeeze(part, dimensions=(axis,)) for part in parts]


def known_indices(index: Index) -> Index:
    """Indices as int32, on the host if they are constants or concrete."""
    if is_traced(index) and (constant := quax.known_constant(index)) is not None:
        index = constant
    if is_traced(index):
        return narrowed(index)
    wide = np.asarray(index).astype(np.int64)
    return wide.clip(-MAX_INDEX - 1, MAX_INDEX).astype(np.int32)


def _clamped(start: Index, size: int, length: int) -> Index:
    return namespace(start).clip(start, 0, size - length)


@rule("dynamic_slice")
def dynamic_slice(
    x: Operand, *starts: Any, slice_sizes: Shape
) -> Storage | NotImplementedType:
    """A traced start gives traced indices, even from a planned array."""
    if not isinstance(x, Storage) or any(isinstance(s, Storage) for s in starts):
        return NotImplemented
    starts = tuple(
        0 if size == length else _clamped(known_indices(start), size, length)
        for start, size, length in zip(starts, x.shape, slice_sizes)
    )
    if not is_traced(*starts):
        first = tuple(map(int, starts))
        stops = tuple(start + length for start, length in zip(first, slice_sizes))
        return slice_(x, start_indices=first, limit_indices=stops)
    batch = x.n_batch
    if tuple(slice_sizes[batch:]) == x.shape[batch:]:

        def members(leaf: jax.Array) -> jax.Array:
            for axis in range(batch):
                leaf = lax.dynamic_slice_in_dim(
                    leaf, starts[axis], slice_sizes[axis], axis
                )
            return leaf

        return x.map_leaves(members)
    entries = x.positions()
    coords = tuple(
        behind_barrier(coord) - start for coord, start in zip(entries.coords, starts)
    )
    window = Positions(coords, behind_barrier(entries.valid), tuple(slice_sizes))
    return assemble([x.data.ravel()], Route(window.inside()), planned=False)


def index_positions(
    indices: Index,
    shape: Shape,
    window: Shape,
    indexed: Sequence[int],
    batching: dict[int, int],
    clip: bool,
) -> Positions:
    """Where each window of a gather or scatter starts; invalid if it would not fit.

    Args:
        indices: The primitive's indices, with a last axis for the `indexed` axes.
        shape: The operand's shape.
        window: The windows' shape.
        indexed: The operand's axes that the indices address.
        batching: For the operand's batching axes, the matching axis of `indices`.
        clip: Whether to move a window that does not fit instead.
    """
    indices = known_indices(indices)
    listing, count = indices.shape[:-1], math.prod(indices.shape[:-1])
    indices = indices.reshape(count, len(indexed))
    # There may be billions of traced indices, so build no more on the host than needed.
    valid = (namespace(indices) if indexed else np).ones(count, bool)
    coords: list[Index] = [np.broadcast_to(np.int32(0), count)] * len(shape)
    if batching:
        grid = everywhere(listing)
        for axis, index_axis in batching.items():
            coords[axis] = grid.coords[index_axis]
    for column, axis in enumerate(indexed):
        start = indices[:, column]
        coords[axis] = _clamped(start, shape[axis], window[axis]) if clip else start
    n_starts = tuple(size - length + 1 for size, length in zip(shape, window))
    return Positions(tuple(coords), valid, n_starts).inside()._replace(shape=shape)


def in_windows(
    entries: Positions, starts: Positions, window: Shape, keys: Axes
) -> tuple[Index, Index, Positions]:
    """Pair each window with the entries in it. Along `keys`, windows have length one.

    Returns:
        Each pair's window, its entry, and the entry's position within the window.
    """
    in_starts, in_entries, valid = pairs(
        starts.along(keys), entries.along(keys), free(entries, keys), starts.length
    )
    found, origin = entries.pick(in_entries), starts.pick(in_starts)
    offsets = tuple(coord - start for coord, start in zip(found.coords, origin.coords))
    return in_starts, in_entries, Positions(offsets, valid, window).inside()


@rule("gather")
def gather(
    x: Operand,
    indices: Operand,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: ArrayLike,
    **_: object,
) -> Operand | NotImplementedType:
    """Elements, rows, columns or blocks at the given indices."""
    if not isinstance(x, Storage) or isinstance(indices, Storage):
        return NotImplemented
    dims, window = dimension_numbers, tuple(slice_sizes)
    batching = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims))
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    starts = index_positions(
        indices, x.shape, window, dims.start_index_map, batching, not fills
    )
    # Each axis of the result is an axis of the window (0) or of the indices (1).
    dropped = *dims.collapsed_slice_dims, *batching
    window_axes = (a for a in range(len(window)) if a not in dropped)
    listing = iter(range(np.ndim(indices) - 1))
    origins = [
        (0, next(window_axes)) if axis in dims.offset_dims else (1, next(listing))
        for axis in range(len(dims.offset_dims) + np.ndim(indices) - 1)
    ]
    shape = tuple((window, np.shape(indices))[side][axis] for side, axis in origins)

    if all(length == 1 for length in window):
        values = take_or_zero(x.merged()[0].ravel(), find(x.positions(), starts))
        if fills:
            values = jnp.where(
                starts.valid, values, np.asarray(fill_value, values.dtype)
            )
        return values.reshape(shape)

    x = x.unique()
    data, entries = x.data.ravel(), x.positions()
    if fills and fill_value != 0:
        if starts.is_known and not starts.valid.all():
            return NotImplemented
        if not starts.is_known:
            data = raise_if(data, ~starts.valid.all(), _OUT_OF_RANGE)
    keys = tuple(a for a in (*dims.start_index_map, *batching) if window[a] == 1)
    in_starts, source, within = in_windows(entries, starts, window, keys)
    sides = within, everywhere(np.shape(indices)[:-1]).pick(in_starts)
    coords = tuple(sides[side].coords[axis] for side, axis in origins)
    route = Route(Positions(coords, within.valid, shape), (source,))
    return assemble([data], route, planned=x.pattern is not None)


_OUT_OF_RANGE = (
    "An index into a sparse array is out of range, and a result cannot be both sparse "
    'and filled with NaN. Pass `mode="clip"` or `fill_value=0`.'
)
