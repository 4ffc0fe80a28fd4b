"""The order in which to eliminate a square sparse matrix's unknowns."""

import functools

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

try:
    import pymetis
except ImportError:  # It has no wheels for Windows or for Linux on Arm.
    pymetis = None


class Structure:
    """All that depends only on where a square matrix's entries are.

    Args:
        indices: The row and the column of each value. They may repeat, and a pair out
            of range is padding.
        size: The number of rows.
        reorder: Whether the unknowns may be eliminated in any order.
    """

    def __init__(self, indices: np.ndarray, size: int, reorder: bool) -> None:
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
        rank, self.is_thick, self._parents = np.arange(size), False, None
        if reorder and self.is_symmetric:
            rank, self.is_thick, self._parents = _ranks(graph)
        self.order = np.argsort(rank)
        """The rows, and likewise the columns, in the order of elimination."""
        self.rank = rank
        keys = rank[columns].astype(np.int64) * size + rank[rows]
        by_column = np.argsort(keys, kind="stable")
        keys, self._slots = keys[by_column], slots[by_column]
        self._starts = np.flatnonzero(np.diff(keys, prepend=-1))
        keys = keys[self._starts]
        self._rows = (keys % size).astype(np.int32)
        pointers = np.searchsorted(keys, np.arange(size + 1) * size)
        self._pointers = pointers.astype(np.int32)
        self.nbytes = 20 * (len(slots) + size)

    def matrix(self, values: np.ndarray) -> scipy.sparse.csc_array:
        """The matrix with these values, in 64 bits, and reordered by `order`."""
        data = values[self._slots].astype(
            complex if values.dtype.kind == "c" else float
        )
        if len(self._starts) < len(data):
            data = np.add.reduceat(data, self._starts)
        shape = self.size, self.size
        return scipy.sparse.csc_array((data, self._rows, self._pointers), shape)

    def graph(self) -> scipy.sparse.csc_array:
        """The pattern of `matrix`."""
        ones, shape = np.ones(len(self._rows), bool), (self.size, self.size)
        return scipy.sparse.csc_array((ones, self._rows, self._pointers), shape)

    def by_slot(self, data: np.ndarray, slots: int) -> np.ndarray:
        """Hand each entry of `matrix` to the values that it sums. Padding gets 0."""
        out = np.zeros(slots, data.dtype)
        counts = np.diff(self._starts, append=len(self._slots))
        out[self._slots] = np.repeat(data, counts)
        return out

    @functools.cached_property
    def cholesky_entries(self) -> int:
        """About how many entries a Cholesky factor has, from a sample of its rows."""
        known, total = self._parents, 0
        parents = elimination_tree(self.graph()) if known is None else known.tolist()
        sample = np.random.default_rng(0).choice(self.size, 1000).tolist()
        for row in sample:
            # A row holds the paths from each earlier neighbour up the tree to itself.
            reached = {row}
            for node in self._rows[slice(*self._pointers[row : row + 2])].tolist():
                while node < row and node not in reached:
                    reached.add(node)
                    node = parents[node]
            total += len(reached)
        return total * self.size // len(sample)


def elimination_tree(graph: scipy.sparse.csc_array) -> list[int]:
    """For each unknown, the first later one that its elimination changes.

    The graph is a symmetric CSC array. A root's parent is the number of unknowns.
    """
    size, edges = len(graph.indptr) - 1, scipy.sparse.triu(graph, 1)
    parents, shortcuts = [size] * size, [size] * size
    for node, later in zip(edges.row.tolist(), edges.col.tolist()):
        # Climb to the root of the node's tree so far, and make the next climb short.
        while (above := shortcuts[node]) < later:
            shortcuts[node], node = later, above
        if above == size:
            parents[node] = shortcuts[node] = later
    return parents


def _ranks(graph: scipy.sparse.csr_array) -> tuple[np.ndarray, bool, np.ndarray | None]:
    """When to eliminate each unknown, to keep the factors sparse.

    Returns:
        The ranks; `_is_thick`; and their `elimination_tree`, if that was found too.
    """
    graph = graph + graph.T
    degrees = np.diff(graph.indptr)
    size = len(degrees)
    # An unknown with very many neighbours would make the search quadratic, so such
    # unknowns are left out of it and eliminated last.
    light = np.flatnonzero(degrees <= max(100, 10 * size**0.5))
    turn, is_thick, parents = np.arange(size, 2 * size), False, None
    if len(light):
        graph = graph[light][:, light] if len(light) < size else graph
        is_thick = _is_thick(graph)
        if is_thick and pymetis:
            turn[light] = _nested_dissection(graph)
        else:
            turn[light], parents = _minimum_degree(graph)
    ranks = np.argsort(np.argsort(turn))
    return ranks, is_thick, parents if len(light) == size else None


def _is_thick(graph: scipy.sparse.csr_array) -> bool:
    """Whether the factors have large dense blocks, as for a mesh of a solid.

    Nested dissection then repays its time. The largest block's side is about the least
    bandwidth that the matrix can be given.
    """
    ranks = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    rows, columns = graph.tocoo().coords
    return int((ranks[rows] - ranks[columns]).max()) ** 3 > 800 * graph.nnz


def _nested_dissection(graph: scipy.sparse.csr_array) -> np.ndarray:
    assert pymetis is not None
    edges = graph.copy()
    edges.setdiag(False)
    edges.eliminate_zeros()
    adjacency = pymetis.CSRAdjacency(edges.indptr, edges.indices)
    return np.asarray(pymetis.nested_dissection(adjacency)[1])


def _minimum_degree(graph: scipy.sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The ranks, and the elimination tree of the unknowns in that order."""
    dominant = graph + scipy.sparse.diags_array(4.0 * np.diff(graph.indptr))
    # scipy gives the ordering only with a factorisation. This is the cheapest one.
    ranks = linalg.spilu(
        dominant.tocsc(),
        drop_tol=1,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        options={"SymmetricMode": True},
    ).perm_c
    order = np.argsort(ranks)
    parents = elimination_tree(graph[order][:, order].tocsc())
    final = _subtree_by_subtree(parents)
    tree = np.empty(len(final), np.int32)
    tree[final] = np.append(final, len(final))[parents]
    return final[ranks], tree


def _subtree_by_subtree(parents: list[int]) -> np.ndarray:
    """New ranks that fill in no more, and let SuperLU work on wider blocks."""
    size = len(parents)
    counts = [1] * (size + 1)
    for node, parent in enumerate(parents):
        counts[parent] += counts[node]
    ranks, last_free = [0] * size, [0] * size + [size - 1]
    for node in reversed(range(size)):
        ranks[node] = last_free[parents[node]]
        last_free[parents[node]] -= counts[node]
        last_free[node] = ranks[node] - 1
    return np.array(ranks)
