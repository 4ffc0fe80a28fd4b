"""The order in which to eliminate a square sparse matrix's unknowns."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg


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
        """Whether most entries have a mirror image, so that `order` limits fill-in."""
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
    """When to eliminate each unknown, to keep a symmetric factorisation sparse."""
    graph = (graph + graph.T).astype(float)
    degrees, size = np.diff(graph.indptr), graph.shape[0]
    # An unknown with very many neighbours would make the search quadratic, so such
    # unknowns are left out of it and eliminated last.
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
