"""Matrices that are given by their diagonals."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._bcoo import BCOO, wrap
from .._index.arrays import is_traced, joined
from .._index.positions import Positions
from .._storage.assembly import Route, assemble, check_shape
from .._storage.construction import Numbers, as_values, checked_shape


def eye(
    n: int, m: int | None = None, k: int = 0, dtype: DTypeLike | None = float
) -> BCOO:
    """A planned identity matrix, with the arguments of `jax.numpy.eye`.

    Args:
        n: The number of rows.
        m: The number of columns; by default `n`.
        k: Which diagonal holds the ones: above the main one if positive.
        dtype: By default JAX's float.

    Examples:
        >>> from quax_sparse import eye
        >>> eye(1000)
        BCOO(float32[1000, 1000], nse=1000, planned)
    """
    return diags(1.0, k, shape=(n, n if m is None else m), dtype=dtype)


def diags(
    diagonals: ArrayLike | Sequence[ArrayLike],
    offsets: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> BCOO:
    """A planned matrix with these diagonals, as `scipy.sparse.diags_array` makes.

    The values may be traced. Every one is stored, even if it is zero.

    Args:
        diagonals: A vector, or a sequence with one for each offset. A single number
            is repeated along its diagonal.
        offsets: Where each diagonal lies: above the main one if positive.
        shape: By default the square that the first vector fits.
        dtype: By default that of the values.

    Raises:
        ValueError: If a vector is not as long as its diagonal, or an offset repeats.

    Examples:
        >>> from quax_sparse import diags
        >>> diags([[1, 2, 3], -1], [0, 1]).todense()
        Array([[ 1, -1,  0],
               [ 0,  2, -1],
               [ 0,  0,  3]], dtype=int32)
    """
    places, given = _paired(diagonals, offsets)
    given = [x.todense() if isinstance(x, BCOO) else x for x in given]
    vectors = [as_values(x, dtype, given) for x in given]
    if shape is None:
        sizes = [len(x) + abs(k) for x, k in zip(vectors, places) if x.ndim]
        if not sizes:
            raise ValueError(
                "Single numbers do not tell the size: give `diags` a `shape`."
            )
        shape = sizes[0], sizes[0]
    shape = checked_shape(shape)
    if len(shape) != 2:
        raise ValueError(f"`diags` makes a matrix, but `shape` is {shape}.")
    check_shape(shape)

    rows, cols, sources, start = [], [], [], 0
    for x, k in zip(vectors, places):
        steps = np.arange(max(0, -k), min(shape[0], shape[1] - k))
        if x.shape not in ((), (1,), steps.shape):
            raise ValueError(
                f"Diagonal {k} of a {shape[0]} by {shape[1]} matrix has {len(steps)} "
                f"entries, but its values have the shape {x.shape}. Give that many, or "
                "a single number."
            )
        rows.append(steps)
        cols.append(steps + k)
        within = np.arange(len(steps)) if x.size > 1 else np.zeros_like(steps)
        sources.append(start + within)
        start += x.size
    # Python's numbers take the dtype of the arrays beside them, and must fit in it.
    weak = [x if isinstance(x, int | float) else v for x, v in zip(given, vectors)]
    common = jnp.result_type(*(weak if dtype is None else vectors))
    values = joined([as_values(x, common, given).reshape(-1) for x in weak], 0)
    coords = tuple(np.concatenate(axis).astype(np.int32) for axis in (rows, cols))
    positions = Positions(coords, np.ones(len(coords[0]), bool), shape)
    route = Route(positions, (np.concatenate(sources),))
    return wrap(assemble([values], route, planned=True))


def _paired(
    diagonals: Any, offsets: int | Sequence[int]
) -> tuple[list[int], list[Numbers]]:
    """A list of offsets, and a list of as many diagonals."""
    if is_traced(*(offsets if isinstance(offsets, list | tuple) else [offsets])):
        raise TypeError("The offsets of `diags` fix its pattern, so cannot be traced.")
    places = [operator.index(k) for k in np.atleast_1d(offsets)]
    is_list = isinstance(diagonals, list | tuple)
    if np.ndim(offsets):
        given = list(diagonals) if is_list or np.ndim(diagonals) else [diagonals]
    else:
        nested = any(map(np.ndim, diagonals)) if is_list else np.ndim(diagonals) > 1
        given = list(diagonals) if nested else [diagonals]
    if len(given) != len(places) or not places:
        raise ValueError(
            f"`diags` needs an offset for each of one or more diagonals, but got "
            f"{len(places)} offsets and {len(given)} diagonals."
        )
    if len(set(places)) < len(places):
        raise ValueError(f"The offsets {places} repeat. Add those diagonals up first.")
    return places, given
