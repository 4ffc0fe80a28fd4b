"""Bringing arrays onto common positions, so that they can meet slot by slot."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import quax

from .._index.arrays import (
    MAX_INDEX,
    Index,
    Shape,
    behind_barrier,
    joined,
    masked,
    suit_numpy,
)
from .._index.limit import check_bytes
from .._index.positions import Positions, chain, everywhere, find, leaders
from .._index.sums import is_long, spread, sum_by, take_or_zero
from .assembly import GatherPlan, Route, check_shape, rebuild
from .storage import Background, Operand, Overlay, Storage, are_planned, remembered


def is_zero(x: Storage | Overlay | ArrayLike) -> bool:
    """Whether a plain operand is known to be all zeros."""
    return not isinstance(x, Storage) and quax.known_fill(x) == {0.0}


def broadcast(array: Storage, shape: Shape, dimensions: Sequence[int]) -> Storage:
    """`lax.broadcast_in_dim`."""
    if shape == array.shape and list(dimensions) == sorted(dimensions):
        return array
    copies = math.prod(shape) // max(1, math.prod(array.shape))
    check_bytes(
        copies * array.data.size * (array.data.dtype.itemsize + 4 * len(shape)),
        f"broadcast a sparse array of shape {array.shape} to {shape}",
        "Write the computation as a product, with `@` or `einsum`",
    )
    lead = len(shape) - len(array.shape)
    if shape[lead:] == array.shape and list(dimensions) == [*range(lead, len(shape))]:
        return array.map_leaves(lambda leaf: jax.lax.broadcast(leaf, shape[:lead]))
    check_shape(shape)
    return rebuild([array], _copies, shape, tuple(dimensions))


def _copies(entries: Positions, shape: Shape, dimensions: tuple[int, ...]) -> Route:
    kept = {
        to: at for at, to in enumerate(dimensions) if entries.shape[at] == shape[to]
    }
    grid = everywhere(tuple(1 if at in kept else n for at, n in enumerate(shape)))
    source = None
    if grid.length != 1:
        source = np.tile(np.arange(entries.length, dtype=np.int32), grid.length)
    count = entries.length
    entries = entries if source is None else entries.pick(source)
    coords = tuple(
        entries.coords[kept[axis]] if axis in kept else np.repeat(coord, count)
        for axis, coord in enumerate(grid.coords)
    )
    return Route(Positions(coords, entries.valid, shape), (source,))


def stretched(array: Storage, shape: Shape) -> Storage:
    """Broadcast as an elementwise primitive does: a scalar, or axes of length one."""
    return broadcast(array, shape, range(len(array.shape)))


def total(arrays: Sequence[Storage]) -> Storage:
    """The sum of arrays of one shape and dtype, by listing all their entries."""
    first = arrays[0]
    slots = sum(array.slots for array in arrays)
    layout = first.n_batch, first.sparse_shape
    if (
        all(a.pattern is None and (a.n_batch, a.sparse_shape) == layout for a in arrays)
        and first.data.ndim > 1
        and slots <= math.prod(first.sparse_shape)
    ):
        given = [a.indices for a in arrays if a.indices is not None]
        indices = [x if suit_numpy(x) else behind_barrier(x) for x in given]
        return first._replace(
            data=joined([a.data for a in arrays], first.n_batch),
            indices=joined(indices, first.n_batch),
        )
    return rebuild(arrays, _together)


def _together(*parts: Positions) -> Route:
    return Route(chain(parts))


def union(arrays: Sequence[Storage]) -> Storage:
    """An array with a slot wherever any of these has one. Its values mean nothing."""
    distinct: list[Storage] = []
    for array in arrays:
        if not any(map(array.is_aligned, distinct)):
            distinct.append(array)
    if len(distinct) == 1:
        return distinct[0]
    if not are_planned(distinct):
        return total([a.holding(jnp.zeros(a.data.shape, bool)) for a in distinct])
    entries = lambda: chain([array.positions() for array in distinct])
    pattern = remembered(
        distinct, "union", lambda: GatherPlan(Route(entries())).pattern
    )
    return Storage.planned(jnp.zeros(pattern.slots, bool), pattern)


def places_in(array: Storage, target: Storage) -> Index:
    """For each of the target's values, the place of the array's, or `data.size`."""

    def compute() -> Index:
        wanted = target.positions()
        # An axis of length one is broadcast, as is a scalar.
        coords = tuple(
            coord if size == full else np.zeros(wanted.length, np.int32)
            for coord, size, full in zip(wanted.coords, array.shape, wanted.shape)
        )
        places = find(array.positions(), Positions(coords, wanted.valid, array.shape))
        return places.astype(np.uint32).reshape(target.data.shape)

    return remembered([array, target], "places", compute)


def sample(x: Operand | Overlay | Background, target: Storage) -> jax.Array:
    """The elements of a sparse or dense operand at the target's positions.

    Only the first of a set of duplicate slots is sure to get the right one.
    """
    if isinstance(x, Storage):
        data, _ = x.merged()
        if x.is_aligned(target):
            return data
        return take_or_zero(data.ravel(), behind_barrier(places_in(x, target)))
    if isinstance(x, Overlay):
        return _sample_overlay(x, target)
    shape, dtype = target.data.shape, jax.typeof(x).dtype
    # Reading `x` would allocate it, even if it is a huge array of one literal.
    if np.ndim(x) and (literal := quax.known_literal(x)) is not None:
        return jnp.full(shape, np.asarray(literal).astype(dtype))
    x = jnp.asarray(quax.unbroadcast(x))
    if not x.size:
        return jnp.zeros(shape, dtype)
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    x = x.reshape([x.shape[axis] for axis in axes])
    if not axes:
        return jnp.broadcast_to(x, shape)
    coords = target.coordinates()
    coords = [jnp.broadcast_to(coords[axis], shape) for axis in axes]
    # The backward pass sums over all the slots that read one element: those along a
    # broadcast axis, and duplicates.
    repeats = target.pattern is None or x.size < math.prod(target.shape)
    if repeats and is_long(math.prod(shape), dtype) and x.size <= MAX_INDEX:
        # `spread` makes that sum accurate, but needs a flat operand. Flattening a
        # full-sized one would make XLA compute all of it, and not just the elements
        # read. Its sums are only over duplicates, so float32 is enough for them.
        if x.ndim == 1 or x.size < math.prod(target.shape):
            offsets = coords[0]
            for coord, size in zip(coords[1:], x.shape[1:]):
                offsets = offsets * size + coord
            return spread(x.ravel(), offsets)
        x = x.astype(np.float32) if dtype.itemsize < 4 else x
    at = x.at[tuple(coords)]
    return at.get(mode="clip", wrap_negative_indices=False).astype(dtype)


def _sample_overlay(x: Overlay, target: Storage) -> jax.Array:
    """Every duplicate slot gets the whole element, as from a dense operand."""
    stored, data = x.stored, x.stored.data
    if not stored.is_aligned(target):
        places = behind_barrier(places_in(stored, target))
        values = spread(stored.merged()[0].ravel(), places)
        return jnp.where(places < data.size, values, sample(x.background, target))
    if stored.pattern is not None:
        return data
    first = leaders(stored.positions())
    return spread(sum_by(first, data.ravel(), data.size), first).reshape(data.shape)


def sample_all(x: Operand | Overlay, target: Storage) -> jax.Array:
    """Like `sample`, but right in every slot, and zero in padding."""
    if isinstance(x, Storage) and x.pattern is None:
        values = take_or_zero(
            x.merged()[0].ravel(), behind_barrier(places_in(x, target))
        )
    else:
        values = sample(x, target)
    return masked(target.occupied(), values)
