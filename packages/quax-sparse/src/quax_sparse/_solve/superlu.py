"""scipy's SuperLU, as a `factors.Method`."""

import functools
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

from .inverse import Triangles

EPSILON = np.finfo(float).eps


class LU:
    """SuperLU's factors of a matrix.

    Args:
        refines: Whether to improve each solution by solving for its residual.
        row_scales: What to multiply each row by first.
        options: Those of scipy's `splu`.
    """

    def __init__(
        self,
        matrix: scipy.sparse.csc_array,
        refines: bool = False,
        row_scales: np.ndarray | None = None,
        **options: Any,
    ) -> None:
        if row_scales is not None:
            data = matrix.data * row_scales[matrix.indices]
            matrix = type(matrix)((data, matrix.indices, matrix.indptr), matrix.shape)
        self.factors, self.row_scales = linalg.splu(matrix, **options), row_scales
        self._residual = (matrix, abs(matrix)) if refines else None
        self.tolerance = 1e-11 if refines else 1e-13
        # Once `triangles` has been called, scipy keeps a second copy of the factors.
        self.nbytes = 2 * (self.factors.nnz + matrix.nnz) * (matrix.dtype.itemsize + 4)

    @classmethod
    def attempt(cls, matrix: scipy.sparse.csc_array, **options: Any) -> "LU | None":
        """The factors, or `None` if a pivot is zero."""
        try:
            return cls(matrix, **options)
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            return None

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The solution for a vector, or for each column of a matrix."""
        if self.row_scales is None:
            return self._refined(b, transposed)
        scales = self.row_scales.reshape(-1, *[1] * (b.ndim - 1))
        if transposed:
            return scales * self._refined(b, transposed)
        return self._refined(scales * b, transposed)

    def slogdet(self) -> tuple[complex, float]:
        factors = self.factors
        pivots = self.triangles().upper.diagonal()
        swaps = _swaps(factors.perm_r) + _swaps(factors.perm_c)
        sign = np.prod(pivots / abs(pivots)) * (-1) ** swaps
        added = 0 if self.row_scales is None else np.log(self.row_scales).sum()
        return sign / abs(sign), np.log(abs(pivots)).sum() - added

    def is_positive(self) -> bool:
        """Whether these factors prove a Hermitian matrix positive definite."""
        _, upper, rows, columns, _ = self.triangles()
        return bool((rows == columns).all() and (upper.diagonal().real > 0).all())

    def triangles(self) -> Triangles:
        lu = self.factors
        scales = np.ones(lu.shape[0]) if self.row_scales is None else self.row_scales
        return Triangles(lu.L, lu.U, lu.perm_r, lu.perm_c, scales)

    def _refined(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        solve = functools.partial(self.factors.solve, trans="T" if transposed else "N")
        x, last = solve(b), np.inf
        if self._residual is None:
            return x
        matrix, magnitudes = (a.T if transposed else a for a in self._residual)
        for _ in range(5):
            residual = b - matrix @ x
            errors = abs(residual) / (magnitudes @ abs(x) + abs(b))
            error = np.nanmax(errors, initial=0)
            if not 8 * EPSILON < error < last / 2:
                break
            x, last = x + solve(residual), error
        return x


def _swaps(permutation: np.ndarray) -> int:
    """How many exchanges make up a permutation: its length less its cycles."""
    size = len(permutation)
    links = np.ones(size, bool), permutation.copy(), np.arange(size + 1)
    graph = scipy.sparse.csr_array(links, (size, size))
    return size - csgraph.connected_components(graph, directed=False)[0]
