"""Factorising a sparse matrix with scipy's SuperLU, and telling if it is singular."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

from .ordering import Structure

_EPSILON = np.finfo(float).eps


class Factors:
    """A matrix, factorised. Every solve with a singular or non-finite one is NaN."""

    def __init__(self, structure: Structure, values: np.ndarray) -> None:
        matrix = structure.matrix(values)
        self._structure, self._dtype = structure, matrix.dtype
        self._lu, self._is_regular = None, False
        is_finite = bool(np.isfinite(matrix.data).all())
        self._has_zero_pivot = is_finite and structure.is_singular
        if is_finite and not structure.is_singular:
            self._factorise(matrix)
        self.nbytes = structure.nbytes
        if self._lu is not None:
            entries = self._lu.factors.nnz + 2 * matrix.nnz
            self.nbytes += entries * (matrix.dtype.itemsize + 4)

    def _factorise(self, matrix: Any) -> None:
        """Keep the first way to factorise that proves stable for this matrix."""
        magnitudes = abs(matrix)
        diagonal, ones = magnitudes.diagonal(), np.ones(matrix.shape[0])
        sums = ones @ magnitudes, magnitudes @ ones
        is_symmetric = bool(self._structure.is_symmetric)
        if is_symmetric and any((x < (2 - 1e-9) * diagonal).all() for x in sums):
            # A dominant diagonal proves the matrix regular, and needs no pivoting.
            self._lu = _LU.attempt(matrix, **_on_diagonal(0.0))
            self._is_regular = self._lu is not None
            return
        # We judge each attempt by its residual for a random right-hand side. That is
        # scaled like the rows, so that no row's error is negligible.
        trial = sums[1] * np.random.default_rng(0).uniform(0.5, 1.5, len(ones))
        is_heavy = bool((diagonal >= 0.01 * sums[0]).all())
        for options in _attempts(magnitudes, is_symmetric, is_heavy):
            if (lu := _LU.attempt(matrix, **options)) is None:
                self._has_zero_pivot = True
                continue
            x = lu.solve(trial.astype(matrix.dtype))
            scale = magnitudes @ abs(x)
            error = (abs(matrix @ x - trial) / (scale + trial)).max(initial=0)
            if error <= (1e-11 if options.get("refines") else 1e-13):
                # Rounding often leaves a singular matrix a tiny pivot, and not a zero.
                # So estimate how far `x` moves if each entry changes in its last bit.
                slopes = abs(lu.solve(np.sign(x).conj(), transposed=True))
                shift = max(_EPSILON, error) * (slopes @ scale)
                self._lu, self._is_regular = lu, 4 * shift <= abs(x).sum()
                return
            if "row_scales" in options and not np.isfinite(x).all():
                self._lu = lu  # The solution overflows, but the determinant is sound.

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """The solution for each column of `b`."""
        is_complex = b.dtype.kind == "c"
        if self._lu is None or not self._is_regular:
            return np.full(b.shape, complex(np.nan, np.nan) if is_complex else np.nan)
        if is_complex and self._dtype.kind != "c":
            real, imag = (self.solve(f(b), transposed) for f in (np.real, np.imag))
            return real + 1j * imag
        b = b.take(self._structure.order, 0).astype(self._dtype, copy=False)
        return self._lu.solve(b, transposed).take(self._structure.rank, 0)

    @functools.cached_property
    def slogdet(self) -> tuple[Any, float]:
        """The determinant's sign, and the logarithm of its magnitude."""
        if self._lu is None:
            return (0, -np.inf) if self._has_zero_pivot else (np.nan, np.nan)
        self.nbytes *= 2  # scipy keeps the copy of the factors that `U` makes.
        factors, scales = self._lu.factors, self._lu.row_scales
        pivots = factors.U.diagonal()
        swaps = _swaps(factors.perm_r) + _swaps(factors.perm_c)
        sign = np.prod(pivots / abs(pivots)) * (-1) ** swaps
        added = 0 if scales is None else np.log(scales).sum()
        return sign / abs(sign), np.log(abs(pivots)).sum() - added


def _attempts(
    magnitudes: Any, is_symmetric: bool, has_heavy_diagonal: bool
) -> Iterator[dict[str, Any]]:
    """Ways to factorise a matrix, the fastest first, as the options of `_LU`."""
    if is_symmetric and has_heavy_diagonal:
        yield _on_diagonal(0.001)  # This keeps our ordering, and takes half the time.
    # Pivoting compares entries of different rows, so we scale the rows to one size.
    # Scaling by a power of two does not round.
    exponents = np.frexp(magnitudes.max(axis=1).toarray())[1]
    yield {"refines": True, "row_scales": np.ldexp(1.0, -exponents.clip(-1000))}
    yield {"refines": True}  # If it is the columns that differ, that scaling misleads.
    if is_symmetric:
        yield {"refines": True, **_on_diagonal(0.0)}  # No scaling affects this one.


def _on_diagonal(threshold: float) -> dict[str, Any]:
    return {
        "permc_spec": "NATURAL",
        "diag_pivot_thresh": threshold,
        "relax": 1,
        "panel_size": 2,
        "options": {"SymmetricMode": True},
    }


class _LU:
    """SuperLU's factors of a matrix.

    Args:
        refines: Whether to improve each solution by solving for its residual.
        row_scales: What to multiply each row by first.
        options: Those of scipy's `splu`.
    """

    def __init__(
        self, matrix: Any, refines: bool = False, row_scales: Any = None, **options: Any
    ) -> None:
        if row_scales is not None:
            data = matrix.data * row_scales[matrix.indices]
            matrix = type(matrix)((data, matrix.indices, matrix.indptr), matrix.shape)
        self.factors, self.row_scales = linalg.splu(matrix, **options), row_scales
        self._residual = (matrix, abs(matrix)) if refines else None

    @classmethod
    def attempt(cls, matrix: Any, **options: Any) -> "_LU | None":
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
            if not 8 * _EPSILON < error < last / 2:
                break
            x, last = x + solve(residual), error
        return x


def _swaps(permutation: np.ndarray) -> int:
    """How many exchanges make up a permutation: its length less its cycles."""
    size = len(permutation)
    links = np.ones(size, bool), permutation.copy(), np.arange(size + 1)
    graph = scipy.sparse.csr_array(links, (size, size))
    return size - csgraph.connected_components(graph, directed=False)[0]
