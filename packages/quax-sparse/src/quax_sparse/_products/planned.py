"""The choice of a kernel for a matrix whose pattern is known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import _layout
from .._positions import Positions
from .diagonals import Diagonals
from .rows import GatheredRows, Rows


class PlannedMatrix:
    """The row and column of each slot, and the kernels found to suit their order."""

    def __init__(self, positions: Positions) -> None:
        self._positions = positions
        self.slots = positions.length
        self._kernels: dict[Any, Any] = {}
        self.compiled: dict[Any, Callable[..., jax.Array]] = {}
        """Eager calls keep their programs here, so that they go when this does."""

    def __repr__(self) -> str:
        return f"PlannedMatrix{self._positions.shape}"

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """A row and a column for each slot, with the holes as padding."""
        return self._positions.matrix()

    def multiply(self, values: jax.Array, x: jax.Array, transposed: bool) -> Any:
        """The product with the matrix `x`, or `None` if only the tiled kernel suits."""
        if self.slots < _layout.SMALL or not self._positions.valid.any():
            return None
        if (diagonals := self._kernel(_diagonals, transposed)) is not None:
            y = diagonals.multiply(values, x[:, 0] if x.shape[1] == 1 else x)
            return y.reshape(len(y), x.shape[1])
        # These kernels keep an index for every row, which a few entries do not repay.
        n_rows = self._positions.shape[transposed]
        if x.shape[1] != 1 or n_rows > 8 * self.slots:
            return None
        return self._kernel(_rows, transposed).multiply(values, x[:, 0])[:, None]

    def _kernel(self, build: Callable[[Positions], Any], transposed: bool) -> Any:
        if (build, transposed) not in self._kernels:
            positions = self._positions.along((1, 0) if transposed else (0, 1))
            self._kernels[build, transposed] = build(positions)
        return self._kernels[build, transposed]


def _diagonals(positions: Positions) -> Diagonals | None:
    slots = np.flatnonzero(positions.valid)
    rows, cols = positions.pick(slots).coords
    return Diagonals.recognise(slots, rows, cols, positions.shape[0])


def _rows(positions: Positions) -> Rows | GatheredRows:
    (rows, cols), n_rows = positions.coords, positions.shape[0]
    if positions.valid.all() and (kernel := Rows.recognise(rows, cols, n_rows)):
        return kernel
    slots = np.flatnonzero(positions.valid)
    return GatheredRows.of(slots, rows[slots], cols, n_rows)
