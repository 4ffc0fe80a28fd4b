"""CHOLMOD's Cholesky factorisation, as a `factors.Method`. It comes with `[fast]`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from .inverse import Triangles
from .ordering import Structure
from .superlu import EPSILON

try:
    import cvxopt.cholmod
except ImportError:
    cvxopt: Any = None


@contextlib.contextmanager
def _our_options() -> Iterator[None]:
    """Keep our order, but for regrouping it into supernodes, which need L Lᴴ."""
    theirs = cvxopt.cholmod.options
    cvxopt.cholmod.options = {"nmethods": 1, "postorder": True, "supernodal": 2}
    try:
        yield
    finally:
        cvxopt.cholmod.options = theirs


class Cholesky:
    """The factor of a Hermitian matrix that is positive or negative definite."""

    tolerance = 1e-13

    def __init__(self, matrix: scipy.sparse.csc_array, structure: Structure) -> None:
        self._size, self._sign = structure.size, float(np.sign(matrix[0, 0].real))
        self._lower: Any = scipy.sparse.tril(matrix) * self._sign
        self._factor = self._factorised()
        self.nbytes = 2 * structure.cholesky_entries * matrix.dtype.itemsize

    @classmethod
    def attempt(
        cls, matrix: scipy.sparse.csc_array, structure: Structure
    ) -> "Cholesky | None":
        """The factor; `None` if the matrix has none, or if SuperLU would be as fast."""
        diagonal = matrix.diagonal().real
        if cvxopt is None or not ((diagonal > 0).all() or (diagonal < 0).all()):
            return None
        skew, roots = (matrix - matrix.T.conj()).tocoo(), np.sqrt(abs(diagonal))
        if (abs(skew.data) > 8 * EPSILON * roots[skew.row] * roots[skew.col]).any():
            return None
        if structure.cholesky_entries < 10 * structure.size:
            return None
        try:
            return cls(matrix, structure)
        except ArithmeticError:
            return None

    def _factorised(self) -> Any:
        indices = (x.astype(np.int64) for x in self._lower.coords)
        lower = cvxopt.spmatrix(*map(cvxopt.matrix, (self._lower.data, *indices)))
        order = cvxopt.matrix(np.arange(self._size, dtype=np.int64))
        with _our_options():
            factor = cvxopt.cholmod.symbolic(lower, p=order)
            cvxopt.cholmod.numeric(lower, factor)
        return factor

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        flip = np.conj if transposed else np.asarray
        x = cvxopt.matrix(flip(self._sign * b))
        with _our_options():
            cvxopt.cholmod.solve(self._factor, x)
        return flip(np.asarray(x)).reshape(b.shape)

    def slogdet(self) -> tuple[complex, float]:
        with _our_options():
            diagonal = np.asarray(cvxopt.cholmod.diag(self._factor)).real
        return self._sign**self._size, 2 * np.log(diagonal).sum()

    def is_positive(self) -> bool:
        return self._sign > 0

    def triangles(self) -> Triangles:
        factor = self._factorised()  # Reading a factor destroys it.
        order = cvxopt.matrix(np.arange(self._size, dtype=self._lower.dtype))
        with _our_options():
            cvxopt.cholmod.solve(factor, order, sys=8)  # This only permutes.
            parts = cvxopt.cholmod.getfactor(factor).CCS
        lower = scipy.sparse.csc_array(tuple(map(np.ravel, reversed(parts))))
        order = np.real(np.ravel(order)).astype(np.intp)
        signs = np.full(self._size, self._sign)
        return Triangles(lower, lower.T.conj(), order, order, signs)
