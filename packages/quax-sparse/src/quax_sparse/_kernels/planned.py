"""The choice of a kernel for a matrix whose pattern is known."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

import quax

from .._index import ordering
from .._index.arrays import Index, behind_barrier, take
from .._index.positions import Positions
from .._index.sums import is_long, most_repeats
from .._pattern import Pattern
from .diagonals import Diagonals
from .rows import Rows
from .tiles import typical_columns

T = TypeVar("T")


@quax.held_weakly
class PlannedMatrix:
    """The row and column of each slot, and the kernels found to suit their order."""

    def __init__(self, positions: Positions, pattern: Pattern) -> None:
        self._positions, self.pattern = positions, weakref.ref(pattern)
        self.slots = positions.length
        self._kernels: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"PlannedMatrix{self._positions.shape}"

    @functools.cached_property
    def indices(self) -> Index:
        """A row and a column for each slot."""
        return self._positions.matrix()

    def longest_row(self, transposed: bool) -> int:
        """The most entries in a row, or in a column if `transposed`."""
        return self._kernel(_longest_row, transposed)

    def multiply(
        self, values: jax.Array, x: jax.Array, transposed: bool, cpu: bool
    ) -> jax.Array | None:
        """The product with the matrix `x`, or `None` if no special kernel suits."""
        if self.slots < ordering.SMALL:
            return None
        vector = x.shape[1] == 1
        if (diagonals := self._kernel(_diagonals, transposed)) is not None:
            y = diagonals.multiply(values, x[:, 0] if vector else x)
            return y.reshape(len(y), x.shape[1])
        if vector and (rows := self._kernel(_rows, transposed)) is not None:
            return rows.multiply(values, x[:, 0])[:, None]
        repays = self.slots * typical_columns(x) >= 256 * ordering.SMALL
        if repays and (rows := self._kernel(_rows, transposed)) is not None:
            return rows.multiply_columns(values, x, cpu)
        if vector and (columns := self._kernel(_rows, not transposed)) is not None:
            long = is_long(self.longest_row(transposed), x.dtype)
            return columns.multiply_transposed(values, x[:, 0], long)[:, None]
        return None

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """The outer product of two vectors at each slot."""
        is_large = self.slots >= ordering.SMALL
        if is_large and (diagonals := self._kernel(_diagonals, False)) is not None:
            return diagonals.outer(y, x)
        y, x = jax.lax.optimization_barrier((y, x))
        rows, cols = (
            behind_barrier(c.astype(np.uint32)) for c in self._positions.coords
        )
        return take(y, rows) * take(x, cols)

    def _kernel(self, build: Callable[[Positions], T], transposed: bool) -> T:
        if (build, transposed) not in self._kernels:
            positions = self._positions.along((1, 0) if transposed else (0, 1))
            self._kernels[build, transposed] = build(positions)
        return self._kernels[build, transposed]


def _longest_row(positions: Positions) -> int:
    return most_repeats(np.asarray(positions.coords[0]))


def _diagonals(positions: Positions) -> Diagonals | None:
    rows, cols = map(np.asarray, positions.coords)
    return Diagonals.recognise(rows, cols, positions.shape)


def _rows(positions: Positions) -> Rows | None:
    # This kernel keeps an index for every row, which a few entries do not repay.
    if positions.shape[0] > 8 * positions.length:
        return None
    rows, cols = map(np.asarray, positions.coords)
    return Rows.recognise(rows, cols, positions.shape)
