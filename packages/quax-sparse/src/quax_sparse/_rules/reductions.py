"""Reductions, which count the implicit zeros."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import MAX_INDEX, Index, masked, opaque, take
from .._assembly import Route, rebuild
from .._positions import Positions, find
from .._storage import Storage, remembered
from .._sums import sum_by
from .contraction import Axes
from .register import rule


def stays_sparse(array: Storage, kept: Axes) -> bool:
    """Whether to keep a result sparse when only these axes are left of an array.

    A vector of row sums is dense, since it is about to be inverted or added to.
    """
    first = array.n_batch
    sparse = [
        array.shape[a] for a in kept if first <= a < first + len(array.sparse_shape)
    ]
    size = math.prod(array.shape[axis] for axis in kept)
    return sum(n > 1 for n in sparse) > 1 and size > array.data.size


def _kept(array: Storage, axes: Sequence[int]) -> Axes:
    return tuple(axis for axis in range(len(array.shape)) if axis not in axes)


def _projected(entries: Positions, kept: Axes) -> Route:
    return Route(entries.along(kept))


def _by_group(x: Storage, kept: Axes, reduce: Callable[[Index, int], jax.Array]) -> Any:
    """Lay out `reduce(the group of each value, the number of groups)` as the result."""
    shape = tuple(x.shape[axis] for axis in kept)
    if not stays_sparse(x, kept):
        offsets = lambda: x.positions().along(kept).flat()
        groups = remembered([x], ("offsets", kept), offsets)
        return reduce(groups, math.prod(shape)).reshape(shape)
    result = rebuild([x], _projected, kept)
    places = lambda: find(result.positions(), x.positions().along(kept))
    groups = remembered([x], ("groups", kept), places)
    return result.holding(reduce(groups, result.data.size))


@rule("reduce_sum")
def reduce_sum(x: Storage, *, axes: Sequence[int], **_: Any) -> Any:
    """Sums need neither the zeros nor the duplicates found."""
    kept = _kept(x, axes)
    if not axes:
        return x
    if stays_sparse(x, kept):
        return rebuild([x], _projected, kept)
    first, stop = x.n_batch, x.n_batch + len(x.sparse_shape)
    if all(axis < first or axis >= stop for axis in kept):
        along = {a if a < first else max(first, a - stop + first + 1) for a in axes}
        data = masked(x.filled(), x.data)
        return data.sum(axis=tuple(along | {first})).astype(data.dtype)
    return _by_group(x, kept, lambda groups, n: sum_by(groups, x.data.ravel(), n))


def _reduce(
    combine: Callable[..., jax.Array], x: Storage, *, axes: Any, **_: Any
) -> Any:
    """Apply `combine(values, their groups, each group's number of implicit zeros)`."""
    if not axes:
        return x
    data, live = x.merged()
    length = math.prod(x.shape[axis] for axis in axes)

    def reduce(groups: Index, n: int) -> jax.Array:
        groups = opaque(groups)
        if live is not None:
            groups = jnp.where(live.ravel(), groups, n)
        stored = sum_by(groups, jnp.ones(groups.shape, np.int32), n)
        return combine(data.ravel(), groups, min(length, MAX_INDEX) - stored)

    return _by_group(x, _kept(x, axes), reduce)


def _trues(values: jax.Array, groups: jax.Array, zeros: jax.Array) -> jax.Array:
    return sum_by(groups, values.astype(np.int32), len(zeros))


def _any(values: jax.Array, groups: jax.Array, zeros: jax.Array) -> jax.Array:
    return _trues(values, groups, zeros) > 0


def _all(values: jax.Array, groups: jax.Array, zeros: jax.Array) -> jax.Array:
    return (zeros == 0) & ~_any(~values, groups, zeros)


def _odd(values: jax.Array, groups: jax.Array, zeros: jax.Array) -> jax.Array:
    return _trues(values, groups, zeros) % 2 == 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extreme(
    largest: bool, values: jax.Array, groups: jax.Array, zeros: jax.Array
) -> Any:
    if values.dtype == bool:
        return (_any if largest else _all)(values, groups, zeros)
    low, high = -np.inf, np.inf
    if jnp.issubdtype(values.dtype, jnp.integer):
        low, high = jnp.iinfo(values.dtype).min, jnp.iinfo(values.dtype).max
    neutral = jnp.full(zeros.shape, np.asarray(low if largest else high, values.dtype))
    start = masked(zeros == 0, neutral)
    if not values.size or not start.size:
        return start
    at = start.at[groups]
    return (at.max if largest else at.min)(
        values, mode="drop", wrap_negative_indices=False
    )


@_extreme.defjvp
def _extreme_jvp(largest: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Ties share the derivative, implicit zeros among them, as in a dense array."""
    values, groups, zeros = primals
    out = _extreme(largest, *primals)
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return out, np.zeros(out.shape, jax.dtypes.float0)
    tied = values == take(out, groups)
    ties = _trues(tied, groups, zeros) + masked(out == 0, zeros)
    change = sum_by(groups, masked(tied, tangents[0]), len(zeros))
    return out, change / jnp.maximum(ties, 1).astype(out.dtype)


def _for_dtypes(combine: Callable[..., jax.Array], *kinds: Any) -> Callable[..., Any]:
    def reduce(x: Storage, **params: Any) -> Any:
        if not any(jnp.issubdtype(x.data.dtype, kind) for kind in kinds):
            return NotImplemented
        return _reduce(combine, x, **params)

    return reduce


_ORDERED = jnp.floating, jnp.integer, jnp.bool_
rule("reduce_max")(_for_dtypes(functools.partial(_extreme, True), *_ORDERED))
rule("reduce_min")(_for_dtypes(functools.partial(_extreme, False), *_ORDERED))
rule("reduce_or")(_for_dtypes(_any, jnp.bool_))
rule("reduce_and")(_for_dtypes(_all, jnp.bool_))
rule("reduce_xor")(_for_dtypes(_odd, jnp.bool_))
