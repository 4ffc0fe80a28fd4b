"""`a.at[...].set`, `.add` and `.subtract`, and `dynamic_update_slice`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from .._alignment import is_zero
from .._arrays import Index, Shape, namespace
from .._assembly import Route, assemble
from .._positions import Positions, chain, find, leaders
from .._storage import Storage, are_planned
from .contraction import Axes
from .indexing import index_positions, known_indices
from .register import rule
from .shape import as_storage, shape_of


@rule("scatter", "scatter-add", "scatter-sub", with_primitive=True)
def scatter(
    primitive: Primitive,
    x: Any,
    indices: Any,
    updates: Any,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any = None,
    **_: Any,
) -> Any:
    """Every element of a dense update is stored, unless it is known to be zero."""
    dims, replaces = dimension_numbers, primitive.name == "scatter"
    # `a.at[...].apply(f)` is a plain scatter with a function of its own.
    if isinstance(indices, Storage) or (replaces and update_jaxpr is not None):
        return NotImplemented
    shape, update_shape = shape_of(x), shape_of(updates)
    batching = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims))
    spread = [
        a for a in range(len(shape)) if a not in (*dims.inserted_window_dims, *batching)
    ]
    window_axes = dict(zip(spread, dims.update_window_dims))
    window = tuple(
        update_shape[window_axes[a]] if a in window_axes else 1
        for a in range(len(shape))
    )
    indexed, clip = (
        dims.scatter_dims_to_operand_dims,
        mode == lax.GatherScatterMode.CLIP,
    )
    starts = index_positions(indices, shape, window, indexed, batching, clip)
    keys = (*indexed, *batching)
    if starts.length == 1:
        keys = ()
    elif replaces and any(window[axis] != 1 for axis in keys):
        return NotImplemented  # Such windows may overlap in part.
    if primitive.name == "scatter-sub" and not is_zero(updates):
        updates = as_storage(updates)
        updates = updates.holding(lax.neg(updates.data))
    return _update(x, updates, starts, window, window_axes, keys if replaces else None)


@rule("dynamic_update_slice")
def dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    """A scatter of one window."""
    if any(isinstance(start, Storage) for start in starts):
        return NotImplemented
    known = [known_indices(start) for start in starts]
    indices = namespace(*known).stack(known)
    axes, window = tuple(range(len(starts))), shape_of(update)
    corner = index_positions(indices, shape_of(x), window, axes, {}, clip=True)
    return _update(x, update, corner, window, dict(zip(axes, axes)), ())


def _update(
    x: Any,
    updates: Any,
    starts: Positions,
    window: Shape,
    window_axes: dict[int, int],
    keys: Axes | None,
) -> Any:
    """Add updates to windows of `x`, having cleared those unless `keys` is `None`.

    Args:
        x: The array to update.
        updates: The windows' new contents.
        starts: The first position of each window.
        window: The windows' shape.
        window_axes: For an axis of `x`, the axis of `updates` that runs along it.
        keys: The axes along which the windows' starts differ.
    """
    # A buffer of zeros stays plain, as it does for every type.
    if not isinstance(x, Storage):
        return NotImplemented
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


def _covered(entries: Positions, starts: Positions, window: Shape, keys: Axes) -> Index:
    """Which entries lie in a window."""
    covered = find(starts.along(keys), entries.along(keys)) < starts.length
    for axis, (coord, start) in enumerate(zip(entries.coords, starts.coords)):
        if axis not in keys:
            covered = covered & (coord >= start[0]) & (coord < start[0] + window[axis])
    return covered
