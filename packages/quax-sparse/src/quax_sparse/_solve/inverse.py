"""The entries of a sparse matrix's inverse that lie on the matrix's own pattern.

Let Z be the inverse of L U, J a few unknowns, and R the later ones that eliminating J
changes. Then Z's rows and columns for J and R follow from its block for R alone
(Takahashi, Fagan and Chen, 1973). So we go down the elimination tree, one dense block
at a time, for about the work and the memory of a factorisation.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from .._index.arrays import SciPyArray
from .ordering import elimination_tree

_BLOCK = 64
"""The most unknowns in a block: more wastes arithmetic, and fewer wastes Python."""


class Triangles(NamedTuple):
    """`(lower @ upper)[rows[i], columns[j]]` is `row_scales[i] * matrix[i, j]`."""

    lower: SciPyArray
    upper: SciPyArray
    rows: np.ndarray
    columns: np.ndarray
    row_scales: np.ndarray


def transposed_inverse(factors: Triangles, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """`inv(matrix)[j, i]`, where `(i, j)` lists every entry of the matrix."""
    size, scales = len(factors.rows), factors.row_scales[i]
    i, j = factors.rows[i], factors.columns[j]
    graph = scipy.sparse.csc_array((np.ones(len(i), bool), (i, j)), (size, size))
    graph = graph + graph.T
    block_of, parents = _blocks(elimination_tree(graph))
    order, starts = _grouped(block_of, len(parents))
    wanted, wanted_starts = _grouped(block_of[np.minimum(i, j)], len(parents))
    fronts = _fronts(graph[:, order], order, starts, parents)
    panels = [x.tocsc()[:, order] for x in (factors.lower, factors.upper.T)]
    for panel in panels:
        panel.eliminate_zeros()  # These may lie outside the fronts.

    out, place = np.empty(len(i), factors.lower.dtype), np.empty(size, np.intp)
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
    for block, parent in enumerate(parents):
        children[parent].append(block)
    pending = [(root, np.zeros((0, 0), out.dtype), order[:0]) for root in children[-1]]
    while pending:
        block, above, front_above = pending.pop()
        front, (first, last) = fronts[block], starts[block : block + 2]
        shared = np.searchsorted(front_above, front[last - first :])
        place[front] = np.arange(len(front))
        lower, upper = (_dense(x, first, last, place, len(front)) for x in panels)
        inverse = _extended(above.take(shared, 0).take(shared, 1), lower, upper.T)
        here = wanted[wanted_starts[block] : wanted_starts[block + 1]]
        out[here] = inverse[place[j[here]], place[i[here]]]
        pending += [(child, inverse, front) for child in children[block]]
    return out * scales


def _blocks(parents: list[int]) -> tuple[np.ndarray, list[int]]:
    """Cut a tree into pieces that each hang from one node.

    Returns:
        Each node's block, and each block's parent. A block comes before its parent, and
        a root's parent is the number of blocks.
    """
    size = len(parents)
    counts, leaders = [1] * size + [_BLOCK], list(range(size + 1))
    siblings: dict[int, int] = {}
    for node, parent in enumerate(parents):
        if counts[node] + counts[parent] <= _BLOCK:
            leaders[node] = parent
            counts[parent] += counts[node]
            continue
        sibling = siblings.get(parent, size)
        if counts[node] + counts[sibling] <= _BLOCK:
            leaders[sibling] = node
            counts[node] += counts[sibling]
        siblings[parent] = node
    for node in reversed(range(size)):
        leaders[node] = leaders[leaders[node]]
    tops, block_of = np.unique(leaders, return_inverse=True)
    return block_of[:size], block_of[np.take(parents, tops[:-1])].tolist()


def _grouped(blocks: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """The order that sorts items by their blocks, and where each block starts in it."""
    ends = np.bincount(blocks, minlength=count).cumsum()
    return np.argsort(blocks, kind="stable"), [0, *ends.tolist()]


def _fronts(
    graph: scipy.sparse.csc_array,
    order: np.ndarray,
    starts: list[int],
    parents: list[int],
) -> list[np.ndarray]:
    """For each block, its unknowns and then the later ones that it changes, sorted."""
    inherited: list[list[np.ndarray]] = [[] for _ in range(len(parents) + 1)]
    fronts = []
    for block, (first, last) in enumerate(itertools.pairwise(starts)):
        neighbours = graph.indices[graph.indptr[first] : graph.indptr[last]]
        later = np.concatenate([neighbours, *inherited[block]])
        later = np.unique(later[later > order[last - 1]])
        inherited[parents[block]].append(later)
        fronts.append(np.concatenate([order[first:last], later]))
    return fronts


def _dense(
    panel: scipy.sparse.csc_array, first: int, last: int, place: np.ndarray, height: int
) -> np.ndarray:
    """Some columns of a CSC array, with each row at its `place`."""
    pointers = panel.indptr[first : last + 1]
    entries = slice(pointers[0], pointers[-1])
    columns = np.repeat(np.arange(last - first), np.diff(pointers))
    out = np.zeros((height, last - first), panel.dtype)
    out[place[panel.indices[entries]], columns] = panel.data[entries]
    return out


def _extended(later: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Z for J and R, from Z for R, and L's columns and U's rows for J."""
    count = len(upper)
    invert: Any = scipy.linalg.get_lapack_funcs("trtri", [lower])
    left, right = invert(lower[:count], lower=True)[0], invert(upper[:, :count])[0]
    below, beside = -lower[count:] @ left, -right @ upper[:, count:]
    out = np.empty((len(lower), len(lower)), lower.dtype)
    out[count:, count:] = later
    out[count:, :count] = later @ below
    out[:count, count:] = beside @ later
    out[:count, :count] = right @ left + beside @ out[count:, :count]
    return out
