"""`a.at[...].set`, `.add`, `.subtract`, `.multiply`, and `dynamic_update_slice`."""

import math
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Primitive

import quax

from .._index.arrays import Index, Shape, behind_barrier, namespace
from .._index.limit import get_dense_limit
from .._index.positions import Positions, chain, everywhere, find, leaders
from .._pattern import Pattern
from .._storage.alignment import is_zero
from .._storage.assembly import Route, assemble, check_shape
from .._storage.storage import Operand, Storage, are_planned
from .contraction import Axes
from .indexing import in_windows, index_positions, known_indices
from .register import rule
from .shape import as_storage


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", with_primitive=True)
def scatter(
    primitive: Primitive,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    unique_indices: bool,
    update_jaxpr: Jaxpr | None = None,
    **_: object,
) -> Operand | NotImplementedType:
    """Every element of a dense update is stored, unless it is known to be zero."""
    dims, replaces = dimension_numbers, primitive.name == "scatter"
    # `a.at[...].apply(f)` is a `scatter` with a function of its own.
    if isinstance(indices, Storage) or (replaces and update_jaxpr is not None):
        return NotImplemented
    shape, update_shape = np.shape(x), np.shape(updates)
    batching = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims))
    spanned = [
        a for a in range(len(shape)) if a not in (*dims.inserted_window_dims, *batching)
    ]
    window_axes = dict(zip(spanned, dims.update_window_dims))
    window = tuple(
        update_shape[window_axes[a]] if a in window_axes else 1
        for a in range(len(shape))
    )
    indexed = dims.scatter_dims_to_operand_dims
    clip = mode == lax.GatherScatterMode.CLIP
    starts = index_positions(indices, shape, window, indexed, batching, clip)
    keys = (*indexed, *batching)
    if primitive.name == "scatter-mul":
        keys = tuple(axis for axis in keys if window[axis] == 1)
        return _scale(x, updates, starts, window, window_axes, keys, unique_indices)
    if starts.length == 1:
        keys = ()
    elif replaces and any(window[axis] != 1 for axis in keys):
        return NotImplemented  # Such windows may overlap in part.
    if primitive.name == "scatter-sub" and not is_zero(updates):
        updates = as_storage(updates)
        updates = updates.holding(lax.neg(updates.data))
    return _update(x, updates, starts, window, window_axes, keys if replaces else None)


@rule("dynamic_update_slice")
def dynamic_update_slice(
    x: Operand, update: Operand, *starts: Any
) -> Operand | NotImplementedType:
    """A scatter of one window."""
    if any(isinstance(start, Storage) for start in starts):
        return NotImplemented
    known = [known_indices(start) for start in starts]
    indices = namespace(*known).stack(known)
    axes, window = tuple(range(len(starts))), np.shape(update)
    corner = index_positions(indices, np.shape(x), window, axes, {}, clip=True)
    return _update(x, update, corner, window, dict(zip(axes, axes)), ())


def _update(
    x: Operand,
    updates: Operand,
    starts: Positions,
    window: Shape,
    window_axes: dict[int, int],
    keys: Axes | None,
) -> Operand | NotImplementedType:
    """Add updates to windows of `x`, having cleared those unless `keys` is `None`.

    Args:
        x: The array to update.
        updates: The windows' new contents.
        starts: The first position of each window.
        window: The windows' shape.
        window_axes: For an axis of `x`, the axis of `updates` that runs along it.
        keys: The axes along which the windows' starts differ.
    """
    if not isinstance(x, Storage):
        aval = jax.typeof(x)
        # An array of zeros that is written at a traced index is usually a loop's
        # buffer. As a sparse carry it would grow on every pass, so it stays plain
        # unless it is over the dense limit.
        fits = aval.size * aval.dtype.itemsize <= get_dense_limit()
        sparse = is_zero(x) and aval.ndim > 1 and (starts.is_known or not fits)
        if not sparse and keys is not None:
            return NotImplemented
        nowhere = everywhere((0,) * aval.ndim)._replace(shape=aval.shape)
        check_shape(aval.shape)
        empty = Storage.planned(jnp.zeros(0, aval.dtype), Pattern.of(nowhere))
        written = _update(empty, updates, starts, window, window_axes, keys)
        assert isinstance(written, Storage)
        return written if sparse else x + written.dense()
    if not starts.length:
        return x
    kept = x.positions()
    if keys is not None:
        kept = kept._replace(valid=kept.valid & ~_covered(kept, starts, window, keys))
        # Of several windows at one place, the last wins.
        backwards = np.arange(starts.length, dtype=np.int32)[::-1]
        last = leaders(starts.along(keys).pick(backwards))[::-1] == backwards
        starts = starts._replace(valid=starts.valid & last)
    if is_zero(updates):
        return assemble([x.data.ravel()], Route(kept), planned=are_planned([x]))
    updates = as_storage(updates)
    new = updates.positions()
    listing = [
        axis for axis in range(len(new.shape)) if axis not in window_axes.values()
    ]
    placed = starts.pick(
        namespace(new.valid).minimum(new.along(listing).flat(), starts.length - 1)
    )
    coords = tuple(
        coord + new.coords[window_axes[axis]] if axis in window_axes else coord
        for axis, coord in enumerate(placed.coords)
    )
    added = Positions(coords, placed.valid & new.valid, x.shape)
    data = jnp.concatenate([x.data.ravel(), updates.data.ravel()])
    return assemble(
        [data], Route(chain([kept, added])), planned=are_planned([x, updates])
    )


def _scale(
    x: Operand,
    factors: Operand,
    starts: Positions,
    window: Shape,
    window_axes: dict[int, int],
    keys: Axes,
    unique: bool,
) -> Storage | NotImplementedType:
    """Multiply the entries in some windows, given as for `_update`, by factors."""
    if not isinstance(x, Storage) or isinstance(factors, Storage):
        return NotImplemented
    shape = np.shape(factors)
    if not math.prod(shape) or not x.data.size:
        return x
    x = x.unique()
    entries = x.positions()
    in_starts, places, within = in_windows(entries, starts, window, keys)
    offsets, valid = within.coords, within.valid

    # An axis of the factors runs either along the windows, or along the list of them.
    coords = {to: offsets[axis] for axis, to in window_axes.items()}
    listing = [axis for axis in range(len(shape)) if axis not in coords]
    grid = everywhere(tuple(shape[axis] for axis in listing))
    coords |= dict(zip(listing, grid.pick(in_starts).coords))
    if (literal := quax.known_literal(factors)) is not None:
        chosen = np.asarray(literal).astype(x.data.dtype)
    else:
        # Clipping also sends every coordinate along a broadcast axis to its one place.
        source = jnp.array(quax.unbroadcast(factors), copy=False, ndmin=len(shape))
        at = source.at[tuple(behind_barrier(coords[axis]) for axis in sorted(coords))]
        chosen = at.get(mode="clip")
    places = behind_barrier(namespace(valid).where(valid, places, entries.length))
    at = x.data.ravel().at[places]
    return x.holding(at.multiply(chosen, mode="drop", unique_indices=unique))


def _covered(entries: Positions, starts: Positions, window: Shape, keys: Axes) -> Index:
    """Which entries lie in a window."""
    covered = find(starts.along(keys), entries.along(keys)) < starts.length
    for axis, (coord, start) in enumerate(zip(entries.coords, starts.coords)):
        if axis not in keys:
            covered = covered & (coord >= start[0]) & (coord < start[0] + window[axis])
    return covered
