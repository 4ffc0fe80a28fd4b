"""A factorised matrix: choosing how to factorise it, and telling if it is singular."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, Literal, Protocol

import numpy as np
import scipy.linalg

from .._pattern import Pattern
from .cholmod import Cholesky
from .inverse import Triangles, transposed_inverse
from .ordering import Structure
from .store import Store
from .superlu import EPSILON, LU

Kind = Literal["general", "indefinite", "positive", "triangular"]
"""What is known of a matrix.

An indefinite one is Hermitian, and may have zeros on its diagonal. A positive one is
Hermitian, and counts as singular unless it is positive definite.
"""


class Method(Protocol):
    """One library's factors of a matrix whose unknowns are already in order."""

    nbytes: int
    tolerance: float
    """The backward error that a solve has if the factorisation was stable."""

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The solution for a vector, or for each column of a matrix."""
        ...

    def slogdet(self) -> tuple[complex, float]:
        """The determinant's sign, and the logarithm of its magnitude."""
        ...

    def is_positive(self) -> bool:
        """Whether the factors prove a Hermitian matrix positive definite."""
        ...

    def triangles(self) -> Triangles:
        """The factors' entries."""
        ...


_structures = Store()


class Factors:
    """A matrix, factorised. Every solve with a singular or non-finite one is NaN.

    Args:
        values: The entries. Those at one position add up.
        where: Their pattern, or their pairs of indices, where padding is out of range.
        warns: Whether a solve that gives NaN says why.
    """

    def __init__(
        self,
        values: np.ndarray,
        where: Pattern | np.ndarray,
        size: int,
        kind: Kind,
        warns: bool = False,
    ) -> None:
        if isinstance(where, Pattern):
            label, content, indices = where.digest, [], where.indices
        else:
            label, content, indices = size, [where], where
        reorder = kind != "triangular"
        analyse = functools.partial(Structure, indices, size, reorder)
        self._structure = _structures.get((label, reorder), content, analyse)
        matrix = self._structure.matrix(values)
        self._dtype = matrix.dtype
        self._method: Method | None = None
        self.is_regular = False
        is_finite = bool(np.isfinite(matrix.data).all())
        self._has_zero_pivot = is_finite and self._structure.is_singular
        if is_finite and not self._structure.is_singular:
            self._factorise(matrix, kind)
        self._warning = _why_nan(kind) if warns and is_finite else None
        self.nbytes = self._structure.nbytes
        self.nbytes += 0 if self._method is None else self._method.nbytes

    @classmethod
    def of(cls, matrix: scipy.sparse.coo_array, kind: Kind) -> "Factors":
        """The factors of a scipy COO array."""
        return cls(matrix.data, np.stack(matrix.coords, 1), matrix.shape[0], kind)

    def _factorise(self, matrix: scipy.sparse.csc_array, kind: Kind) -> None:
        """Keep the first way to factorise that proves stable for this matrix."""
        magnitudes = abs(matrix)
        diagonal, ones = magnitudes.diagonal(), np.ones(matrix.shape[0])
        sums = ones @ magnitudes, magnitudes @ ones
        if kind == "triangular":  # Substitution is stable, however large its result.
            self._method = self._on_diagonal(matrix, 0.0) if diagonal.all() else None
            self.is_regular = self._method is not None
            return
        is_dominant = any((x < (2 - 1e-9) * diagonal).all() for x in sums)
        if self._structure.is_symmetric and is_dominant:
            # A dominant diagonal proves the matrix regular, and needs no pivoting.
            if kind != "positive" or (matrix.diagonal().real > 0).all():
                cholesky = Cholesky.attempt(matrix, self._structure)
                self._method = cholesky or self._on_diagonal(matrix, 0.0)
                self.is_regular = self._method is not None
            return
        # We judge each attempt by its residual for a random right-hand side. That is
        # scaled like the rows, so that no row's error is negligible.
        trial = sums[1] * np.random.default_rng(0).uniform(0.5, 1.5, len(ones))
        is_heavy = bool((diagonal >= 0.01 * sums[0]).all())
        for method in self._attempts(matrix, magnitudes, kind, is_heavy):
            if method is None:
                self._has_zero_pivot = True
                continue
            x = method.solve(trial.astype(matrix.dtype))
            scale = magnitudes @ abs(x)
            residual = abs(matrix @ x - trial)
            error = (residual / (scale + trial)).max(initial=0)
            if error <= method.tolerance:
                # Rounding often leaves a singular matrix a tiny pivot, and not a zero.
                # So estimate how far `x` moves if each entry changes in its last bit.
                slopes = abs(method.solve(np.sign(x).conj(), transposed=True))
                shift = max(EPSILON, error) * (slopes @ scale)
                self._method, self.is_regular = method, 4 * shift <= abs(x).sum()
                return
            # A solution may overflow, or its huge entries may drown the small ones. If
            # that is all that is wrong, the determinant is as sound as a dense one.
            is_unstable = (residual > method.tolerance * abs(x).max() * sums[1]).any()
            if self._method is None and not (is_unstable and np.isfinite(x).all()):
                self._method = method

    def _attempts(
        self,
        matrix: scipy.sparse.csc_array,
        magnitudes: scipy.sparse.csc_array,
        kind: Kind,
        has_heavy_diagonal: bool,
    ) -> Iterator[Method | None]:
        """Ways to factorise a matrix, the fastest first. `None` is a zero pivot."""
        is_symmetric = self._structure.is_symmetric
        cholesky = Cholesky.attempt(matrix, self._structure) if is_symmetric else None
        if cholesky is not None and (kind != "positive" or cholesky.is_positive()):
            yield cholesky
        if kind == "positive":
            lu = self._on_diagonal(matrix, 0.0, refines=True)
            yield lu if lu is not None and lu.is_positive() else None
            return
        # Pivots on the diagonal keep our ordering, and take half the time or less.
        # If the diagonal is light, that may come from how rows and columns are scaled.
        if is_symmetric and matrix.diagonal().all():
            yield self._on_diagonal(matrix, 0.001 if has_heavy_diagonal else 0.0)
        if kind == "indefinite":
            yield self._on_diagonal(matrix, 1e-6, refines=True)
        # Pivoting compares entries of different rows, so we scale the rows to one size.
        # Scaling by a power of two does not round.
        exponents = np.frexp(magnitudes.max(axis=1).toarray())[1]
        scales = np.ldexp(1.0, -exponents.clip(-1000))
        yield LU.attempt(matrix, refines=True, row_scales=scales)
        # If it is the columns that differ, that scaling misleads.
        yield LU.attempt(matrix, refines=True)
        if is_symmetric:  # No scaling affects this one.
            yield self._on_diagonal(matrix, 0.0, refines=True)

    def _on_diagonal(
        self, matrix: scipy.sparse.csc_array, threshold: float, **options: Any
    ) -> LU | None:
        return LU.attempt(
            matrix,
            permc_spec="NATURAL",
            diag_pivot_thresh=threshold,
            relax=1,
            panel_size=12 if self._structure.is_thick else 2,
            options={"SymmetricMode": True},
            **options,
        )

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The solution for a vector, or for each column of a matrix."""
        if self._method is None or not self.is_regular:
            if self._warning:
                warnings.warn(self._warning, scipy.linalg.LinAlgWarning, stacklevel=1)
            return unknown(b)
        if b.dtype.kind == "c" and self._dtype.kind != "c":
            real, imag = (self.solve(f(b), transposed) for f in (np.real, np.imag))
            return real + 1j * imag
        b = b.take(self._structure.order, 0).astype(self._dtype, copy=False)
        return self._method.solve(b, transposed).take(self._structure.rank, 0)

    def solve_transposed(self, b: np.ndarray) -> np.ndarray:
        """`solve` with the matrix's transpose."""
        return self.solve(b, transposed=True)

    def slogdet(self, _: np.ndarray) -> np.ndarray:
        """The determinant's sign, and the logarithm of its magnitude."""
        if self._method is None:
            return np.array([0, -np.inf] if self._has_zero_pivot else [np.nan] * 2)
        return np.array(self._method.slogdet())

    def slopes(self, like: np.ndarray) -> np.ndarray:
        """The derivative of the determinant's logarithm by each of the values."""
        if self._method is None or not self.is_regular:
            return unknown(like)
        entries = self._structure.graph().tocoo().coords
        slopes = transposed_inverse(self._method.triangles(), *entries)
        return self._structure.by_slot(slopes, len(like))


def _why_nan(kind: Kind) -> str:
    fault = "not positive definite" if kind == "positive" else "singular"
    return (
        f"A sparse solve gives NaN: its matrix is {fault}, or so nearly that float64 "
        "leaves no digit of the solution. Check the boundary conditions. For an "
        "equation of high order, use a coarser mesh, or add derivatives as unknowns."
    )


def unknown(like: np.ndarray) -> np.ndarray:
    """NaN, in both parts if the array is complex."""
    is_complex = like.dtype.kind == "c"
    return np.full(like.shape, complex(np.nan, np.nan) if is_complex else np.nan)
