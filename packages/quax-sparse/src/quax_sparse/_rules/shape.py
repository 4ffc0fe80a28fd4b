"""Primitives that move entries about. Each is a map from positions to positions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import NotImplementedType
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._index.arrays import MAX_INDEX, Shape, namespace, on_device, on_host
from .._index.limit import check_bytes
from .._index.positions import Positions, chain, everywhere, host_key
from .._pattern import Pattern
from .._storage.alignment import broadcast, is_zero
from .._storage.assembly import Route, check_shape, rebuild
from .._storage.storage import Operand, Storage
from .contraction import Axes
from .register import rule


@rule("transpose")
def transpose(x: Storage, *, permutation: Sequence[int]) -> Storage:
    """The values stay where they are, so a transpose costs nothing at run time."""
    order = tuple(map(int, permutation))
    if order == tuple(sorted(order)):
        return x
    first, stop = x.n_batch, x.n_batch + len(x.sparse_shape)
    if order[:first] + order[stop:] != (*range(first), *range(stop, len(order))):
        x, first, stop = x.flattened(), 0, len(order)
    axes = [axis - first for axis in order[first:stop]]
    if (pattern := x.pattern) is not None:
        moved = lambda: Pattern.of(pattern.positions.along(axes))
        return Storage.planned(x.data, pattern.derived(("transpose", *axes), moved))
    assert x.indices is not None
    indices = on_host(x.indices)
    columns = namespace(indices).stack([indices[..., axis] for axis in axes], axis=-1)
    return Storage(
        x.data, on_device(columns), None, tuple(x.sparse_shape[a] for a in axes)
    )


@rule("broadcast_in_dim")
def broadcast_in_dim(
    x: Storage, *, shape: Shape, broadcast_dimensions: Sequence[int], **_: object
) -> Storage:
    """Each entry is copied along the new axes."""
    return broadcast(x, tuple(shape), broadcast_dimensions)


@rule("reshape")
def reshape(
    x: Storage, *, new_sizes: Shape, dimensions: Axes | None = None, **_: object
) -> Operand:
    """A result with no axes is a plain scalar."""
    if dimensions is not None:
        x = transpose(x, permutation=dimensions)
    if not new_sizes:
        return x.dense().reshape(())
    shape = tuple(new_sizes)
    check_shape(shape)
    return x if shape == x.shape else rebuild([x], _reshaped, shape)


def _reshaped(entries: Positions, shape: Shape) -> Route:
    if not math.prod(shape):
        nowhere = np.zeros(entries.length, np.int32)
        return Route(Positions((nowhere,) * len(shape), nowhere != 0, shape))
    coords = []
    for old, new in _blocks(entries.shape, shape):
        block = entries.along(old)
        if not block.is_known and math.prod(block.shape) > MAX_INDEX:
            raise ValueError(
                f"Cannot reshape a sparse array from {entries.shape} to {shape} with "
                f"traced indices: offsets over {MAX_INDEX:,} would overflow them. Call "
                "`.plan()` on it first, or reshape it outside `jit`."
            )
        offset = host_key(block) if block.is_known else block.flat()
        for axis in new:
            stride = math.prod(shape[axis + 1 : new.stop])
            coords.append((offset // stride % shape[axis]).astype(np.int32))
    return Route(Positions(tuple(coords), entries.valid, shape))


def _blocks(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of old and new axes that hold the same elements."""
    starts = (0, 0)
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        if i > starts[0] and j > starts[1] and math.prod(old[:i]) == math.prod(new[:j]):
            yield range(starts[0], i), range(starts[1], j)
            starts = (i, j)
    yield range(starts[0], len(old)), range(starts[1], len(new))


@rule("squeeze")
def squeeze(x: Storage, *, dimensions: Sequence[int]) -> Operand:
    """Dropping batch axes leaves the entries as they are."""
    shape = tuple(n for axis, n in enumerate(x.shape) if axis not in dimensions)
    if shape and all(axis < x.n_batch for axis in dimensions):
        return x.map_leaves(lambda leaf: leaf.squeeze(tuple(dimensions)))
    return reshape(x, new_sizes=shape)


@rule("rev")
def reverse(x: Storage, *, dimensions: Sequence[int]) -> Storage:
    """Flip some axes."""
    return rebuild([x], _reversed, tuple(dimensions))


def _reversed(entries: Positions, axes: Axes) -> Route:
    coords = tuple(
        size - 1 - coord if axis in axes else coord
        for axis, (coord, size) in enumerate(zip(entries.coords, entries.shape))
    )
    return Route(entries._replace(coords=coords))


@rule("pad")
def pad(
    x: Operand, value: Operand, *, padding_config: Sequence[Sequence[int]]
) -> Storage | NotImplementedType:
    """Padding with zeros, between the elements too. Negative widths crop."""
    if not isinstance(x, Storage) or not is_zero(value):
        return NotImplemented
    config = tuple(tuple(map(int, widths)) for widths in padding_config)
    return rebuild([x], _padded, config)


def _padded(entries: Positions, config: tuple[Axes, ...]) -> Route:
    spans = [n + max(0, n - 1) * gap for n, (_, _, gap) in zip(entries.shape, config)]
    shape = tuple(low + span + high for span, (low, high, _) in zip(spans, config))
    check_shape((*shape, *spans))
    coords = (low + c * (gap + 1) for c, (low, _, gap) in zip(entries.coords, config))
    return Route(Positions(tuple(coords), entries.valid, shape).inside())


@rule("concatenate")
def concatenate(*parts: Operand, dimension: int) -> Storage:
    """A dense part is stored whole; a part known to be zeros is not stored at all."""
    sizes = [np.shape(part)[dimension] for part in parts]
    shape = list(np.shape(parts[0]))
    shape[dimension] = sum(sizes)
    check_shape(tuple(shape))
    starts = [0, *itertools.accumulate(sizes)]
    kept = [i for i, part in enumerate(parts) if not is_zero(part)]
    arrays = [as_storage(parts[i]) for i in kept]
    starts = tuple(starts[i] for i in kept)
    return rebuild(arrays, _side_by_side, dimension, starts, tuple(shape))


def _side_by_side(*arguments: Any) -> Route:
    *parts, axis, starts, shape = arguments
    moved = [
        Positions(
            (*p.coords[:axis], p.coords[axis] + at, *p.coords[axis + 1 :]),
            p.valid,
            shape,
        )
        for p, at in zip(parts, starts)
    ]
    return Route(chain(moved))


def as_storage(x: Operand) -> Storage:
    """A dense array as a planned one with every position stored."""
    if isinstance(x, Storage):
        return x
    x = jnp.asarray(x)
    check_bytes(
        x.size * 4 * x.ndim,
        f"store a dense array of shape {x.shape} as part of a sparse one",
        "Make that operand sparse too",
    )
    return Storage.planned(x.ravel(), Pattern.of(everywhere(x.shape)))


@rule("stack")
def stack(*parts: Any, axis: int) -> Storage:
    """Arrays of one structure, stacked in front, gain a batch axis."""
    first = parts[0]
    structure = lambda x: (x.pattern, x.data.shape, x.n_batch, x.sparse_shape)
    if not axis and all(
        isinstance(x, Storage) and structure(x) == structure(first) for x in parts
    ):
        indices = None if first.pattern else jnp.stack([x.indices for x in parts])
        return first._replace(data=jnp.stack([x.data for x in parts]), indices=indices)
    shape = (*np.shape(first)[:axis], 1, *np.shape(first)[axis:])
    kept = [i for i, part in enumerate(parts) if not is_zero(part)]
    arrays = [reshape(as_storage(parts[i]), new_sizes=shape) for i in kept]
    shape = (*shape[:axis], len(parts), *shape[axis + 1 :])
    return rebuild(arrays, _side_by_side, axis, tuple(kept), shape)


@rule("tile")
def tile(x: Storage, *, reps: Sequence[int]) -> Storage:
    """Repeat the whole array along each axis."""
    shape = tuple(count * size for count, size in zip(reps, x.shape))
    interleaved = tuple(n for pair in zip(reps, x.shape) for n in pair)
    return reshape(
        broadcast(x, interleaved, range(1, len(interleaved), 2)), new_sizes=shape
    )
