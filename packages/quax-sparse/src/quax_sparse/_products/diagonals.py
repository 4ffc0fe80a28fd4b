"""The kernel for values stored diagonal by diagonal: slices, and no indices at all."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._arrays import masked, opaque
from .._layout import MOST_DIAGONALS


class Diagonals(NamedTuple):
    """A matrix whose slots run down a few diagonals.

    Attributes:
        slots: On diagonal `d`, row `i` has its value in slot `i + slots[d]`...
        columns: ...and in column `i + columns[d]`...
        present: ...if bit `d` of `present[i]` is set.
        complete: Which diagonals have an entry in every row.
    """

    slots: list[int]
    columns: list[int]
    present: np.ndarray
    complete: list[bool]

    @staticmethod
    def recognise(
        slots: np.ndarray, rows: np.ndarray, cols: np.ndarray, n_rows: int
    ) -> "Diagonals | None":
        """This kernel, if it suits the entries in these slots."""
        to_slot, to_column = slots - rows, cols - rows
        changes = (to_slot[1:] != to_slot[:-1]) | (to_column[1:] != to_column[:-1])
        count = int(np.count_nonzero(changes)) + 1
        if count > MOST_DIAGONALS or count * n_rows > 4 * len(rows):
            return None
        starts = np.flatnonzero(np.r_[True, changes])
        present = np.zeros(n_rows, np.min_scalar_type(2**count - 1))
        diagonals = np.split(rows, starts[1:])
        for bit, members in enumerate(diagonals):
            present[members] |= present.dtype.type(1 << bit)
        return Diagonals(
            to_slot[starts].tolist(),
            to_column[starts].tolist(),
            present,
            [len(members) == n_rows for members in diagonals],
        )

    def multiply(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """The product with `x`, a vector or a matrix."""
        n_rows = len(self.present)
        column = (n_rows,) + (1,) * (x.ndim - 1)
        present = opaque(self.present).reshape(column)
        factors = zip(
            _windows(values, self.slots, n_rows), _windows(x, self.columns, n_rows)
        )
        terms = []
        for bit, (value, shifted) in enumerate(factors):
            # Masking the term, not the value, keeps an infinity in x out of other rows.
            terms.append(self._masked(bit, present, value.reshape(column) * shifted))
        return sum(terms[1:], terms[0])

    def are_end_to_end(self, length: int) -> bool:
        """Whether `length` slots are one for each row on each diagonal, in turn."""
        starts = list(range(0, length + 1, len(self.present)))
        return starts == [*self.slots, length]

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """The outer product of two vectors at each slot, if they `are_end_to_end`."""
        present, terms = opaque(self.present), []
        for bit, shifted in enumerate(_windows(x, self.columns, len(y))):
            terms.append(self._masked(bit, present, y * shifted))
        return lax.concatenate(terms, 0)

    def _masked(self, bit: int, present: jax.Array, term: jax.Array) -> jax.Array:
        """A diagonal's terms, with zero in the rows where it has no entry."""
        if self.complete[bit]:
            return term
        return masked(present & present.dtype.type(1 << bit) != 0, term)


def _windows(x: jax.Array, starts: Sequence[int], length: int) -> list[jax.Array]:
    """`x[start : start + length]` for each start, with zeros beyond either end."""
    if x.ndim > 1 and len(starts) > 1:
        # A copy of a matrix costs more than a branch for each of its rows.
        return [_windows(x, [start], length)[0] for start in starts]
    before, after = max(0, -min(starts)), max(0, max(starts) + length - len(x))
    if before or after:
        widths = [(before, after, 0)] + [(0, 0, 0)] * (x.ndim - 1)
        x = lax.pad(x, np.zeros((), x.dtype), widths)
        x = lax.optimization_barrier(x) if x.ndim == 1 else x
    return [lax.slice_in_dim(x, before + at, before + at + length) for at in starts]
