"""The kernel for values stored diagonal by diagonal: slices, and no indices at all."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._arrays import masked, on_device, opaque
from .._layout import MOST_DIAGONALS


class _Diagonal(NamedTuple):
    """Row `i`, if `present[i]`, has its value at `i + slot` and column `i + column`."""

    slot: int
    column: int
    present: jax.Array | None


class Diagonals(NamedTuple):
    """A matrix whose slots run down a few diagonals."""

    diagonals: list[_Diagonal]
    n_rows: int

    @staticmethod
    def recognise(
        slots: np.ndarray, rows: np.ndarray, cols: np.ndarray, n_rows: int
    ) -> "Diagonals | None":
        """This kernel, if it suits the entries in these slots."""
        to_slot, to_column = slots - rows, cols - rows
        changes = (to_slot[1:] != to_slot[:-1]) | (to_column[1:] != to_column[:-1])
        count = np.count_nonzero(changes) + 1
        if count > MOST_DIAGONALS or count * n_rows > 4 * len(rows):
            return None
        bounds = [0, *(np.flatnonzero(changes) + 1), len(rows)]
        diagonals = []
        for start, stop in zip(bounds, bounds[1:]):
            present = np.zeros(n_rows, bool)
            present[rows[start:stop]] = True
            mask = None if stop - start == n_rows else on_device(present)
            diagonals.append(
                _Diagonal(int(to_slot[start]), int(to_column[start]), mask)
            )
        return Diagonals(diagonals, n_rows)

    def multiply(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """The product with the matrix `x`."""
        terms = []
        for slot, column, present in self.diagonals:
            term = self._window(values, slot)[:, None] * self._window(x, column)
            # Masking the term, not the value, keeps an infinity in x out of other rows.
            terms.append(
                masked(present if present is None else opaque(present)[:, None], term)
            )
        return sum(terms[1:], terms[0])

    def _window(self, x: jax.Array, start: int) -> jax.Array:
        """`x[start : start + n_rows]`, with zeros beyond either end."""
        before, after = max(0, -start), max(0, start + self.n_rows - len(x))
        if before or after:
            widths = [(before, after, 0)] + [(0, 0, 0)] * (x.ndim - 1)
            x = lax.pad(x, np.zeros((), x.dtype), widths)
        return lax.slice_in_dim(x, start + before, start + before + self.n_rows)
