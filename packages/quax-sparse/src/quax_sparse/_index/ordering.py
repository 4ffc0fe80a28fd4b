"""The order in which a planned matrix stores its values.

A large matrix is stored by diagonals if it is banded, and otherwise by rows, grouped by
length. The kernels in `_kernels` recognise either order from the pattern.

Never change this order: checkpoints hold a planned array's leaf without its pattern.
"""

import numpy as np

from .arrays import MAX_INDEX, Index
from .positions import Positions, host_key, host_sort

SMALL = 2**14
"""With fewer entries, a special kernel costs more to compile than it saves."""

MOST_DIAGONALS = 32


def chunk_width(entries: int) -> int:
    """The most entries of a row that one unrolled sum takes. Wider compiles slower."""
    return 16 if entries >= 2**19 else 8


def arrange(positions: Positions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each distinct position a slot.

    Returns:
        The entry that each slot takes; the remaining entries, which are duplicates;
        and their slots.
    """
    key, order = host_sort(host_key(positions))
    count = np.count_nonzero(positions.valid)
    key, order = key[:count], order[:count]
    new = np.ones(count, bool)
    np.not_equal(key[1:], key[:-1], out=new[1:])
    first, repeats = order[new], np.flatnonzero(~new)
    # The i-th duplicate comes after i others, and belongs to the last new entry.
    owners = repeats - np.arange(1, len(repeats) + 1)
    if len(positions.shape) != 2 or len(first) < max(SMALL, 1):
        return first, order[repeats], owners

    rows = (key[new] // positions.shape[1]).astype(np.int32)
    stored = _by_diagonal(positions.coords[1][first] - rows, positions.shape[0])
    if stored is None:
        stored = _by_row_length(rows)
    slots = np.empty(len(first), np.int32)
    slots[stored] = np.arange(len(first), dtype=np.int32)
    return first[stored], order[repeats], slots[owners]


def _by_diagonal(offsets: Index, n_rows: int) -> np.ndarray | None:
    """An order that runs down each diagonal, if there are a few well-filled ones."""
    step = max(1, len(offsets) // 997)
    if len(np.unique(offsets[::step])) > MOST_DIAGONALS:
        return None
    distinct = np.unique(offsets)
    length = len(distinct) * n_rows
    if len(distinct) > MOST_DIAGONALS or length > min(2 * len(offsets), MAX_INDEX):
        return None
    numbers = np.searchsorted(distinct, offsets).astype(np.uint8)
    return np.argsort(numbers, kind="stable")


def _by_row_length(rows: np.ndarray) -> np.ndarray:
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
