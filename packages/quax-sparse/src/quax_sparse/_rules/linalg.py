"""`dot_general`, with a sparse array on either side or on both."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from .._index.arrays import Index, at_least_single, behind_barrier, masked
from .._index.limit import check_bytes
from .._index.positions import Positions, everywhere
from .._index.sums import spread
from .._kernels import PlannedMatrix, multiply
from .._kernels.primitives import Matrix
from .._storage.assembly import Route, rebuild
from .._storage.storage import Operand, Storage, remembered
from .contraction import Axes, contract, other_axes
from .crowded import crowded_product
from .elementwise import cast
from .reductions import stays_sparse
from .register import rule
from .shape import transpose


@rule("dot_general")
def dot_general(
    x: Any,
    y: Any,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: DTypeLike | None,
    precision: lax.PrecisionLike,
    **_: object,
) -> Operand:
    """A sparse array times a sparse one is sparse; times a dense one, mostly dense."""
    (x_sum, y_sum), (x_batch, y_batch) = (
        map(tuple, axes) for axes in dimension_numbers
    )
    dtypes = [jax.typeof(v.data if isinstance(v, Storage) else v).dtype for v in (x, y)]
    out = np.dtype(preferred_element_type or jnp.result_type(*dtypes))
    working = working_dtype(out)
    x, y = (_astype(v, working) for v in (x, y))
    if not isinstance(y, Storage):
        product = _with_dense(x, x_batch, x_sum, y, y_batch, y_sum)
    elif isinstance(x, Storage):
        x_free, y_free = other_axes(x, x_batch + x_sum), other_axes(y, y_batch + y_sum)
        result = [(0, axis) for axis in x_batch + x_free]
        result += [(1, axis) for axis in y_free]
        sides = (x_batch, x_free, x_sum), (y_batch, y_sum, y_free)
        if (product := crowded_product(x, y, *sides, precision)) is None:
            product = contract(x, y, x_batch + x_sum, y_batch + y_sum, tuple(result))
        product = product if result else product.dense()
    else:
        product = _with_dense(y, y_batch, y_sum, x, x_batch, x_sum)
        batch, stop = len(y_batch), len(y.shape) - len(y_sum)
        order = (*range(batch), *range(stop, len(product.shape)), *range(batch, stop))
        if isinstance(product, Storage):
            product = transpose(product, permutation=order)
        else:
            product = product.transpose(order)
    return _astype(product, out)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Long sums need more bits than booleans and half-precision floats have."""
    if dtype.kind == "b":
        return np.dtype(np.int32)
    return at_least_single(dtype)


def _astype(x: Any, dtype: np.dtype) -> Any:
    if isinstance(x, Storage):
        return x if x.data.dtype == dtype else cast(x, new_dtype=dtype)
    return jax.lax.convert_element_type(x, dtype)


def _with_dense(
    a: Storage, batch: Axes, summed: Axes, x: jax.Array, x_batch: Axes, x_summed: Axes
) -> Operand:
    """The product with axes (batch, free axes of `a`, free axes of `x`)."""
    kept, matched = batch + other_axes(a, batch + summed), batch + summed
    x_free = other_axes(x, x_batch + x_summed)
    free_shape = tuple(x.shape[axis] for axis in x_free)
    kept_shape = tuple(a.shape[axis] for axis in kept)
    x = x.transpose(x_batch + x_summed + x_free)
    x = x.reshape(math.prod(x.shape[: len(matched)]), math.prod(free_shape))
    if kept and (not summed or stays_sparse(a, kept)):
        return _sparse_product(a, kept, matched, x, free_shape)
    members = math.prod(a.batch_shape)
    by_rows = a.n_batch and sorted(kept) == [*range(a.n_batch)]
    if by_rows and (x.shape[1] == 1 or a.data.size <= members**2):
        y = _row_by_row(a, matched, x).transpose(*kept, a.n_batch)
    else:
        matrix, transposed = as_matrix(a, kept, matched)
        y = multiply(a.data.ravel(), x, matrix, math.prod(kept_shape), transposed)
    return y.reshape(kept_shape + free_shape)


def as_matrix(a: Storage, rows: Axes, cols: Axes) -> tuple[Matrix, bool]:
    """`a` as the `Matrix` whose rows and columns are these axes, merged.

    If the flag is set, the matrix is the transpose of that. So `a @ x` and `x @ a`
    share one `PlannedMatrix`.
    """
    transposed = rows > cols
    sides = (cols, rows) if transposed else (rows, cols)
    if a.pattern is None and a.data.ndim == 1 and sides == ((0,), (1,)):
        return a.slot_indices(), transposed

    def matrix() -> Positions:
        positions = a.positions()
        parts = [positions.along(axes) for axes in sides]
        shape = tuple(math.prod(part.shape) for part in parts)
        if (positions.shape, sides) == (shape, ((0,), (1,))):
            return positions
        return Positions(tuple(part.flat() for part in parts), positions.valid, shape)

    if (pattern := a.pattern) is None:
        return behind_barrier(matrix().matrix()), transposed
    planned = lambda: PlannedMatrix(matrix(), pattern)
    return remembered([a], ("matrix", sides), planned), transposed


def _row_by_row(a: Storage, matched: Axes, x: jax.Array) -> jax.Array:
    """A row of the result for each member of the batch, on that member's device."""
    shape = (*a.batch_shape, math.prod(a.data.shape[a.n_batch :]))
    coords, rows = a.coordinates(), jnp.zeros(a.data.shape, np.int32)
    for axis in matched:
        rows = rows * a.shape[axis] + coords[axis]
    occupied = a.occupied()
    values = masked(occupied, a.data).reshape(shape)
    rows = masked(occupied, rows, len(x)).reshape(shape)

    def terms(values: jax.Array, rows: jax.Array) -> jax.Array:
        return values[..., None] * masked(rows[..., None] < len(x), spread(x, rows))

    if x.shape[1] == 1 or not values.size:
        return terms(values, rows).sum(axis=-2, dtype=x.dtype)
    # A slot at a time, and recomputed for the gradient, to hold few terms at once.
    step = lambda y, slot: (y + jax.checkpoint(terms, prevent_cse=False)(*slot), None)
    slots = jnp.moveaxis(values, -1, 0), jnp.moveaxis(rows, -1, 0)
    start = jnp.zeros_like(terms(values[..., 0], rows[..., 0]))
    return jax.lax.scan(step, start, slots)[0]


def _sparse_product(
    a: Storage, kept: Axes, matched: Axes, x: jax.Array, free: Axes
) -> Storage:
    """Each entry times its row of `x`, as entries of a sparse array."""
    entry_bytes = x.dtype.itemsize + 4 * len(kept + free)
    check_bytes(
        a.data.size * max(0, x.shape[1] - 1) * entry_bytes,
        f"multiply each of {a.data.size:,} sparse entries by {x.shape[1]:,} numbers",
        "Work on slices of the dense operand",
    )
    positions = a.positions()
    rows: Index = positions.along(matched).flat()
    valid = behind_barrier(positions.valid)
    values = masked(valid, a.data.ravel())
    terms = values[:, None] * masked(valid[:, None], spread(x, rows))
    return rebuild([a], _extended, kept, free, factors=[terms.ravel()])


def _extended(entries: Positions, kept: Axes, free: Axes) -> Route:
    grid = everywhere(free)
    source = np.repeat(np.arange(entries.length, dtype=np.int32), grid.length)
    left = entries.along(kept).pick(source)
    coords = left.coords + tuple(np.tile(c, entries.length) for c in grid.coords)
    return Route(Positions(coords, left.valid, left.shape + free))
