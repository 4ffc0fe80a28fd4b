"""Products of two sparse arrays that are so full that dense matrices cost less."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._index.arrays import Index, behind_barrier, masked, namespace
from .._index.limit import get_dense_limit
from .._index.positions import everywhere
from .._storage.assembly import Route, assemble
from .._storage.storage import Storage, are_planned
from .contraction import Axes

T = TypeVar("T", np.ndarray, jax.Array, Index)
Sides = tuple[Axes, Axes, Axes]
"""An operand's batch axes, and those that make the rows and columns of its matrices."""

_FEW_TERMS = 2**22
"""Listing fewer terms than this is quick, whatever dense matrices would cost."""


def crowded_product(
    x: Storage, y: Storage, x_sides: Sides, y_sides: Sides, precision: lax.PrecisionLike
) -> Storage | None:
    """The product, if it has far more terms than its matrices have elements."""
    x_size, y_size = math.prod(x.shape), math.prod(y.shape)
    shape = tuple(x.shape[axis] for axis in x_sides[0] + x_sides[1])
    shape += tuple(y.shape[axis] for axis in y_sides[2])
    elements, limit = x_size + y_size + math.prod(shape), get_dense_limit()
    if not x_size * y_size or elements * max(4, x.data.dtype.itemsize) > limit:
        return None
    enough = max(4 * elements, min(_FEW_TERMS, limit // 12))
    if x.data.size * y.data.size <= enough or _terms(x, y, x_sides, y_sides) <= enough:
        return None

    a, b = _matrices(x.dense(), x_sides), _matrices(y.dense(), y_sides)
    in_a = _matrices(x.positions().mask().reshape(x.shape), x_sides)
    in_b = _matrices(y.positions().mask().reshape(y.shape), y_sides)
    quickly = lambda: jnp.matmul(a, b, precision=precision or lax.Precision.HIGHEST)
    carefully = lambda: jax.vmap(_of_stored)(
        a, b, behind_barrier(in_a), behind_barrier(in_b)
    )
    # A dense product would multiply an infinity by the implicit zeros too.
    product = lax.cond(
        jnp.isfinite(a).all() & jnp.isfinite(b).all(), quickly, carefully
    )
    counts = namespace(in_a, in_b).matmul(in_a.astype("f4"), in_b.astype("f4"))
    route = Route(everywhere(shape)._replace(valid=counts.ravel() > 0))
    return assemble([product.ravel()], route, planned=are_planned([x, y]))


def _terms(x: Storage, y: Storage, x_sides: Sides, y_sides: Sides) -> int:
    """How many pairs of entries meet; at worst, if the indices are traced."""
    left = x.positions().along(x_sides[0] + x_sides[2])
    right = y.positions().along(y_sides[0] + y_sides[1])
    size = math.prod(left.shape)
    if not (left.is_known and right.is_known):
        rows, columns = math.prod(x.shape) // size, math.prod(y.shape) // size
        return min(left.length * columns, right.length * rows)
    counts = [np.bincount(p.flat(), minlength=size)[:size] for p in (left, right)]
    return int(counts[0] @ counts[1])


def _matrices(x: T, sides: Sides) -> T:
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in sides]
    return x.transpose(sum(sides, ())).reshape(sizes)


def _of_stored(a: jax.Array, b: jax.Array, in_a: Index, in_b: Index) -> jax.Array:
    """`a @ b` without the terms that have an implicit factor, a row at a time."""

    @jax.checkpoint
    def row(entries: tuple[jax.Array, jax.Array]) -> jax.Array:
        values, stored = entries
        meet = stored[:, None] & in_b
        terms = masked(meet, values[:, None]) * masked(meet, b)
        return terms.sum(axis=0, dtype=b.dtype)

    return lax.map(row, (a, in_a))
