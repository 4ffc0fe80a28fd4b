"""Factorising a sparse matrix with scipy's SuperLU, and telling if it is singular."""

import functools
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

_EPSILON = np.finfo(float).eps


class Structure:
    """All that depends only on where a square matrix's entries are.

    Args:
        indices: The row and the column of each value. They may repeat, and a pair out
            of range is padding.
        size: The number of rows.
    """

    def __init__(self, indices: np.ndarray, size: int) -> None:
        slots = np.flatnonzero(((indices >= 0) & (indices < size)).all(axis=1))
        rows, columns = indices[slots].T
        ones = np.ones(len(slots), bool)
        graph = scipy.sparse.csr_array((ones, (rows, columns)), (size, size))
        self.size = size
        has_diagonal = graph.diagonal().all()
        self.is_singular = not has_diagonal and csgraph.structural_rank(graph) < size
        self.is_symmetric = (
            has_diagonal and 2 * (graph * graph.T).nnz > graph.nnz + size
        )
        """Whether most entries have a mirror image, so that `order` limits the fill."""
        rank = _minimum_degree(graph) if self.is_symmetric else np.arange(size)
        self.order = np.argsort(rank)
        """The rows, and likewise the columns, in the order of elimination."""
        self.rank = rank
        keys = rank[columns].astype(np.int64) * size + rank[rows]
        by_column = np.argsort(keys, kind="stable")
        keys, self._slots = keys[by_column], slots[by_column]
        self._starts = np.flatnonzero(np.diff(keys, prepend=-1))
        keys = keys[self._starts]
        self._rows = (keys % size).astype(np.int32)
        self._pointers = np.searchsorted(keys, np.arange(size + 1) * size).astype(
            np.int32
        )
        self.nbytes = 20 * (len(slots) + size)

    def matrix(self, values: np.ndarray) -> Any:
        """The matrix with these values, in 64 bits, and reordered by `order`."""
        data = values[self._slots].astype(
            complex if values.dtype.kind == "c" else float
        )
        if len(self._starts) < len(data):
            data = np.add.reduceat(data, self._starts)
        shape = self.size, self.size
        return scipy.sparse.csc_array((data, self._rows, self._pointers), shape)


def _minimum_degree(graph: Any) -> np.ndarray:
    """When to eliminate each unknown, so that a symmetric factorisation stays sparse."""
    graph = (graph + graph.T).astype(float)
    degrees, size = np.diff(graph.indptr), graph.shape[0]
    # An unknown that is linked to a great many makes the search quadratic. It goes last.
    light = np.flatnonzero(degrees <= max(100, 10 * size**0.5))
    turn = np.arange(size, 2 * size)
    if len(light):
        graph = graph[light][:, light] if len(light) < size else graph
        dominant = graph + scipy.sparse.diags_array(4.0 * degrees[light])
        # scipy gives the ordering only with a factorisation. This is the cheapest one.
        turn[light] = linalg.spilu(
            dominant.tocsc(),
            drop_tol=1,
            fill_factor=1,
            permc_spec="MMD_AT_PLUS_A",
            options={"SymmetricMode": True},
        ).perm_c
    return np.argsort(np.argsort(turn))


class Factors:
    """A matrix, factorised. Every solve with a singular or non-finite one is NaN."""

    def __init__(self, structure: Structure, values: np.ndarray) -> None:
        matrix = structure.matrix(values)
        self._structure, self._dtype = structure, matrix.dtype
        self._is_finite = bool(np.isfinite(matrix.data).all())
        can_solve = self._is_finite and not structure.is_singular
        self._lu = _factorise(matrix, structure.is_symmetric) if can_solve else None
        self.nbytes = structure.nbytes
        if self._lu is not None:
            self.nbytes += self._lu.nnz * (matrix.dtype.itemsize + 4)

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """The solution for each column of `b`."""
        if self._lu is None:
            return np.full(
                b.shape, np.nan * (1 + 1j) if b.dtype.kind == "c" else np.nan
            )
        if b.dtype.kind == "c" and self._dtype.kind != "c":
            return self.solve(b.real, transposed) + 1j * self.solve(b.imag, transposed)
        b = b[self._structure.order].astype(self._dtype, copy=False)
        return self._lu.solve(b, "T" if transposed else "N")[self._structure.rank]

    @functools.cached_property
    def slogdet(self) -> tuple[Any, float]:
        """The determinant's sign, and the logarithm of its magnitude."""
        if self._lu is None:
            return (0, -np.inf) if self._is_finite else (np.nan, np.nan)
        self.nbytes *= 2  # scipy keeps the copy of the factors that `U` makes.
        pivots = self._lu.U.diagonal()
        swaps = _swaps(self._lu.perm_r) + _swaps(self._lu.perm_c)
        sign = np.prod(pivots / abs(pivots)) * (-1) ** swaps
        return sign / abs(sign), np.log(abs(pivots)).sum()


def _swaps(permutation: np.ndarray) -> int:
    """How many exchanges make up a permutation: its length less its cycles."""
    size = len(permutation)
    links = np.ones(size, bool), permutation.copy(), np.arange(size + 1)
    graph = scipy.sparse.csr_array(links, (size, size))
    return size - csgraph.connected_components(graph, directed=False)[0]


def _factorise(matrix: Any, is_symmetric: bool) -> Any:
    """SuperLU's factors, or `None` if the matrix is singular.

    Pivoting on the diagonal keeps a symmetric ordering, and takes half the time. It is
    stable if the diagonal dominates; otherwise a trial solve must show that it was.
    """
    magnitudes = abs(matrix)
    diagonal, ones = magnitudes.diagonal(), np.ones(matrix.shape[0])
    sums = ones @ magnitudes, magnitudes @ ones
    if is_symmetric and any((total < (2 - 1e-9) * diagonal).all() for total in sums):
        return _superlu(matrix, **_on_diagonal(0.0))
    # The sums of rows give the trial solution a size near one, however they are scaled.
    trial = sums[1] * np.random.default_rng(0).uniform(0.5, 1.5, len(ones))
    attempts: list[dict[str, Any]] = [{}]
    if is_symmetric and (diagonal >= 0.01 * sums[0]).all():
        attempts.insert(0, _on_diagonal(0.001))
    for options in attempts:
        if (lu := _superlu(matrix, **options)) is None:
            continue
        x = lu.solve(trial.astype(matrix.dtype))
        scale = magnitudes @ abs(x)
        if options and not (abs(matrix @ x - trial) <= 1e-13 * (scale + trial)).all():
            continue
        # Rounding often leaves a singular matrix with a tiny pivot instead of a zero.
        # So estimate how far `x` moves when each entry changes in its last bit.
        shift = _EPSILON * abs(lu.solve(np.sign(x).conj(), "T")) @ scale
        return lu if 4 * shift < abs(x).sum() else None
    return None


def _on_diagonal(threshold: float) -> dict[str, Any]:
    return {
        "permc_spec": "NATURAL",
        "diag_pivot_thresh": threshold,
        "relax": 1,
        "panel_size": 2,
        "options": {"SymmetricMode": True},
    }


def _superlu(matrix: Any, **options: Any) -> Any:
    try:
        return linalg.splu(matrix, **options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None
