"""The kernel for values stored diagonal by diagonal: slices, and few indices."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._index.arrays import Shape, behind_barrier, masked, take
from .._index.ordering import MOST_DIAGONALS


class _Diagonal(NamedTuple):
    """Entries in consecutive slots, with ascending rows.

    Attributes:
        start: The first slot.
        rows: Each entry's row.
        offset: What to add to that for its column.
    """

    start: int
    rows: np.ndarray
    offset: int

    @property
    def has_gaps(self) -> bool:
        return int(self.rows[-1] - self.rows[0]) >= len(self.rows)

    def terms(self, values: jax.Array, x: jax.Array, low: int, high: int) -> jax.Array:
        """Its part of the product, in the rows from `low` up to `high`."""
        first, stop = np.searchsorted(self.rows, [low, high])
        present = np.zeros(high - low, bool)
        present[self.rows[first:stop] - low] = True
        if self.has_gaps:
            slots = np.full(high - low, len(values), np.uint32)
            slots[present] = np.arange(first, stop) + self.start
            slots = behind_barrier(slots)
            factors, keep = take(values, slots), slots < len(values)
        else:
            factors = _window(values, self.start + low - int(self.rows[0]), high - low)
            keep = None if present.all() else behind_barrier(present)
        column = (high - low,) + (1,) * (x.ndim - 1)
        terms = factors.reshape(column) * _window(x, low + self.offset, high - low)
        # Masking the term, not the value, keeps an infinity in x out of other rows.
        return terms if keep is None else masked(keep.reshape(column), terms)

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """The outer product of two vectors at each entry."""
        if self.has_gaps:
            rows = behind_barrier(self.rows.astype(np.uint32))
            return take(y, rows) * take(_window(x, self.offset, len(y)), rows)
        low, length = int(self.rows[0]), len(self.rows)
        return _window(y, low, length) * _window(x, low + self.offset, length)


class Diagonals(NamedTuple):
    """A matrix whose slots run down a few diagonals."""

    diagonals: list[_Diagonal]
    shape: Shape

    @staticmethod
    def recognise(
        rows: np.ndarray, cols: np.ndarray, shape: Shape
    ) -> "Diagonals | None":
        """This kernel, if it suits the order of these entries."""
        offsets = cols - rows
        changes = (offsets[1:] != offsets[:-1]) | (rows[1:] < rows[:-1])
        count = int(np.count_nonzero(changes)) + 1
        if count > MOST_DIAGONALS or count * shape[0] > 4 * len(rows):
            return None
        starts = np.flatnonzero(np.r_[True, changes])
        fields = starts.tolist(), np.split(rows, starts[1:]), offsets[starts].tolist()
        return Diagonals(list(map(_Diagonal, *fields)), shape)

    def multiply(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """The product with `x`, a vector or a matrix."""
        # The first and last rows, which some diagonals miss, are computed apart. Then
        # the others need no padding, which would cost a branch or a copy.
        top = max(int(diagonal.rows[0]) for diagonal in self.diagonals)
        bottom = min(int(diagonal.rows[-1]) for diagonal in self.diagonals) + 1
        parts = []
        for low, high in itertools.pairwise(sorted({0, top, bottom, self.shape[0]})):
            terms = [
                diagonal.terms(values, x, low, high) for diagonal in self.diagonals
            ]
            parts.append(sum(terms[1:], terms[0]))
        return lax.concatenate(parts, 0)

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """The outer product of two vectors at each slot."""
        return lax.concatenate([diagonal.outer(y, x) for diagonal in self.diagonals], 0)


def _window(x: jax.Array, start: int, length: int) -> jax.Array:
    """`x[start : start + length]`, with zeros beyond either end."""
    before, after = max(0, -start), max(0, start + length - len(x))
    if before or after:
        widths = [(before, after, 0)] + [(0, 0, 0)] * (x.ndim - 1)
        x = lax.pad(x, np.zeros((), x.dtype), widths)
    return lax.slice_in_dim(x, before + start, before + start + length)
