"""Putting a BCOO together from a pickle, or from leaves that other code has handled.

In release 0.1.0, a large banded matrix had a slot for every row on each of its
diagonals. Where the diagonal had no entry, that slot was a *hole*. Here we take the
holes out of what was stored then.
"""

from typing import Any

import numpy as np

from .._index import ordering
from .._index.arrays import MAX_INDEX, is_traced, on_device
from .._pattern import Pattern


def unpickled(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a pickled BCOO. A hole in its pattern lies outside the shape."""
    fields, pattern = {"_may_have_blanks": False} | fields, fields["_pattern"]
    if pattern is None or (kept := pattern.positions.inside().valid).all():
        return fields
    return fields | {
        "_data": on_device(np.asarray(fields["_data"])[..., kept]),
        "_pattern": Pattern(pattern.coords[:, kept], pattern.shape),
    }


class FollowsLeaves:
    """A descriptor for `BCOO._pattern`, which unflattening sets after the leaves."""

    def __set__(self, array: object, pattern: Pattern | None) -> None:
        fields = array.__dict__
        fields["_pattern"], data = pattern, fields.get("_data")
        if type(data) is np.ndarray and _is_failure(data, fields.get("_indices")):
            raise TypeError(
                'Outside `quaxify`, `error_if(..., on_error="nan")` cannot make the '
                "implicit zeros of a BCOO NaN. Check a dense result, such as `a @ x`, "
                'or use on_error="raise".'
            )
        shape = getattr(data, "shape", None)
        if (
            pattern is not None
            and shape
            and shape[-1] > pattern.slots >= ordering.SMALL
        ):
            fields["_data"] = _without_holes(data, pattern)


def _is_failure(data: np.ndarray, indices: Any) -> bool:
    """Whether these are Equinox's marks of a failure: a NaN or an index, broadcast."""
    if type(indices) is np.ndarray and indices.size and not any(indices.strides):
        return indices.flat[0] == MAX_INDEX
    return data.size > 0 and not any(data.strides) and data.flat[0] != data.flat[0]


def _without_holes(leaf: Any, pattern: Pattern) -> Any:
    """A stored leaf's entries; or the leaf as it is, which the first use refuses."""
    if len(pattern.shape) != 2 or is_traced(leaf) or not hasattr(leaf, "__array__"):
        return leaf
    values, readings = np.asarray(leaf), []
    # The leaf of `a.T` is that of `a`, so its diagonals are laid out by column.
    for axis in (0, 1):
        rows, cols = pattern.coords[axis], pattern.coords[1 - axis]
        offsets, diagonals = np.unique(cols - rows, return_inverse=True)
        places = diagonals * pattern.shape[axis] + rows
        fits = len(offsets) * pattern.shape[axis] == values.shape[-1]
        if (
            fits
            and len(offsets) <= ordering.MOST_DIAGONALS
            and (np.diff(places) > 0).all()
        ):
            readings.append(values[..., places])
    if len(readings) == 2 and readings[0].tobytes() != readings[1].tobytes():
        # One diagonal fits both ways. The right way drops only zeros.
        count = np.count_nonzero(values)
        readings = [x for x in readings if np.count_nonzero(x) == count]
        if len(readings) == 2:
            return leaf
    return on_device(readings[0]) if readings else leaf
