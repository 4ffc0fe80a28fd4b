"""The order in which a planned matrix stores its values.

The order is all that is chosen here. The kernels recognise it from the pattern, so
a pattern stays right whatever a later release would choose.
"""

import numpy as np

from ._positions import Positions, host_key, host_sort

SMALL = 2**14
"""With fewer entries than this, a special kernel costs more to compile than it saves."""

MOST_DIAGONALS = 32


def chunk_width(entries: int) -> int:
    """The most entries of a row that one unrolled sum takes. Wider compiles slower."""
    return 16 if entries >= 2**19 else 8


def arrange(positions: Positions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each distinct position a slot.

    Returns:
        The entry that each slot takes, or -1 for a hole; the remaining entries, which
        are duplicates; and their slots.
    """
    key, order = host_sort(host_key(positions))
    count = np.count_nonzero(positions.valid)
    key, order = key[:count], order[:count]
    new = np.ones(count, bool)
    np.not_equal(key[1:], key[:-1], out=new[1:])
    first, repeats = order[new], np.flatnonzero(~new)
    # The i-th duplicate has i earlier ones before it, and belongs to the last new entry.
    owners = repeats - np.arange(1, len(repeats) + 1)
    if len(positions.shape) != 2 or len(first) < max(SMALL, 1):
        return first, order[repeats], owners

    rows, cols = (coord[first] for coord in positions.coords)
    slots = _by_diagonal(rows, cols, positions.shape[0])
    if slots is None:
        slots = np.empty(len(first), np.int32)
        slots[by_row_length(rows)] = np.arange(len(first), dtype=np.int32)
    filled = np.full(int(slots.max()) + 1, -1, np.int32)
    filled[slots] = first
    return filled, order[repeats], slots[owners]


def _by_diagonal(rows: np.ndarray, cols: np.ndarray, n_rows: int) -> np.ndarray | None:
    """Slots that lay a few well-filled diagonals end to end, if that is the matrix."""
    offsets = cols - rows
    if len(np.unique(offsets[:: max(1, len(rows) // 997)])) > MOST_DIAGONALS:
        return None
    distinct = np.unique(offsets)
    if len(distinct) > MOST_DIAGONALS or len(distinct) * n_rows > 2 * len(rows):
        return None
    slots, used = np.empty(len(rows), np.int32), 0
    for offset in distinct:
        members = np.flatnonzero(offsets == offset)
        along = rows[members] - rows[members[0]]
        slots[members] = used + along
        used += int(along[-1]) + 1
    return slots


def by_row_length(rows: np.ndarray) -> np.ndarray:
    """An order of row-sorted entries that puts chunks of equal width together."""
    _, widths = chunks(rows)
    return np.argsort(np.repeat(widths.astype(np.uint8), widths), kind="stable")


def chunks(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut each run of one row into chunks, and give their starts and widths."""
    width = chunk_width(len(rows))
    runs = np.flatnonzero(np.r_[True, rows[1:] != rows[:-1]])
    counts = -(-np.diff(runs, append=len(rows)) // width)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(runs, counts) + width * within
    return starts, np.diff(starts, append=len(rows))
