"""Grouping the columns of a sparse matrix, so that a few products give all of it.

If no two columns of a group have an entry in the same row, the product with the sum of
their unit vectors holds each of their entries unmixed. Such a group is a colour. A long
row would need as many colours as it has entries, so long rows are found from products
with the transpose instead.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._pattern import Pattern


class Colouring(NamedTuple):
    """The products to form, and where in them each entry is.

    Attributes:
        columns: The colour of each column, or -1 if no product needs it.
        rows: The same for the rows, in products with the transpose.
        sources: For each slot of the pattern, its place in all products end to end.
    """

    columns: np.ndarray
    rows: np.ndarray
    sources: np.ndarray


def count(colours: np.ndarray) -> int:
    """How many colours are used."""
    return int(colours.max(initial=-1)) + 1


def long_rows(pattern: Pattern, transposable: bool) -> tuple[np.ndarray, int]:
    """Which rows to find from the transpose, and the fewest products that then do."""
    (rows, columns), (height, _) = pattern.coords, pattern.shape
    lengths = np.bincount(rows, minlength=height)
    longest = int(lengths.max(initial=0))
    best, fewest = np.zeros(height, bool), longest
    if not transposable:
        return best, fewest
    for bits in range(3, longest.bit_length() - 2):
        is_long = lengths > 2**bits
        products = lengths[~is_long].max(initial=0)
        products += np.bincount(columns[is_long[rows]]).max()
        if products < min(fewest, longest // 4):
            best, fewest = is_long, int(products)
    return best, fewest


@functools.lru_cache(4)
def colour(pattern: Pattern, transposable: bool) -> Colouring:
    """Colour a matrix with this pattern."""
    (rows, columns), (height, width) = pattern.coords, pattern.shape
    back = long_rows(pattern, transposable)[0][rows]
    of_column = _greedy(rows[~back], columns[~back], (height, width))
    of_row = _greedy(columns[back], rows[back], (width, height))
    sources = np.where(
        back,
        count(of_column) * height + of_row[rows].astype(np.int64) * width + columns,
        of_column[columns].astype(np.int64) * height + rows,
    )
    return Colouring(of_column, of_row, sources)


def _greedy(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Give each column in turn the first colour that none of its rows has yet."""
    matrix = scipy.sparse.csc_array((np.ones(len(rows), bool), (rows, columns)), shape)
    starts, members = matrix.indptr.tolist(), matrix.indices.tolist()
    colours = np.full(shape[1], -1, np.int32)
    seen = [0] * shape[0]  # The colours in each row, as the bits of an integer.
    for column in np.flatnonzero(np.diff(matrix.indptr)).tolist():
        own, taken = members[starts[column] : starts[column + 1]], 0
        for row in own:
            taken |= seen[row]
        bit = ~taken & (taken + 1)  # The lowest bit that is not set.
        for row in own:
            seen[row] |= bit
        colours[column] = bit.bit_length() - 1
    return colours.astype(np.min_scalar_type(-count(colours) - 1))
