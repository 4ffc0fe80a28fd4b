"""Products of two sparse arrays."""

import math
from collections.abc import Sequence

from .._index.positions import Positions, pairs
from .._storage.assembly import Route, rebuild
from .._storage.storage import Operand, Storage

Axes = tuple[int, ...]
Origins = tuple[tuple[int, int], ...]
"""For each axis of a result: the operand, 0 or 1, and the axis that it comes from."""


def contract(
    x: Storage, y: Storage, x_axes: Axes, y_axes: Axes, result: Origins
) -> Storage:
    """Multiply the entries that agree along these axes, and sum over those not kept."""
    # With traced indices we allocate for the most pairs that there can be. That bound,
    # from `free`, holds only if no position repeats.
    x, y = x.unique(), y.unique()
    factors = [x.data.ravel(), y.data.ravel()]
    return rebuild([x, y], _paired, x_axes, y_axes, result, factors=factors)


def _paired(
    x: Positions, y: Positions, x_axes: Axes, y_axes: Axes, result: Origins
) -> Route:
    *sources, valid = pairs(
        x.along(x_axes), y.along(y_axes), free(y, y_axes), free(x, x_axes)
    )
    picked = [(x, y)[side].along([axis]).pick(sources[side]) for side, axis in result]
    coords = tuple(axis.coords[0] for axis in picked)
    shape = tuple(axis.shape[0] for axis in picked)
    return Route(Positions(coords, valid, shape), tuple(sources))


def other_axes(x: Operand, axes: Sequence[int]) -> Axes:
    """The axes of a sparse or dense array that are not among these."""
    return tuple(axis for axis in range(len(x.shape)) if axis not in axes)


def free(entries: Positions, fixed: Axes) -> int:
    """How many distinct positions agree along the fixed axes."""
    return math.prod(n for axis, n in enumerate(entries.shape) if axis not in fixed)
