"""Reductions, which count the implicit zeros."""

import functools
import math
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from .._index.arrays import (
    MAX_INDEX,
    Index,
    Shape,
    at_least_single,
    behind_barrier,
    masked,
    take,
)
from .._index.limit import check_dense
from .._index.positions import Positions, find, leaders
from .._index.sums import sum_by
from .._storage.assembly import Route, rebuild
from .._storage.deferred import RULES, DeferredOverlay
from .._storage.storage import Background, Operand, Storage, remembered
from .contraction import Axes, other_axes
from .register import rule


def stays_sparse(array: Storage, kept: Axes) -> bool:
    """Whether to keep a result sparse when only these axes are left of an array.

    A vector, such as of row sums, is dense: the next step usually inverts it or adds
    to it. So is any result with no more elements than the array has slots.
    """
    first = array.n_batch
    sparse = [
        array.shape[a] for a in kept if first <= a < first + len(array.sparse_shape)
    ]
    size = math.prod(array.shape[axis] for axis in kept)
    return sum(n > 1 for n in sparse) > 1 and size > array.data.size


def _projected(entries: Positions, kept: Axes) -> Route:
    return Route(entries.along(kept))


def _offsets(x: Storage, kept: Axes) -> Index:
    return remembered([x], ("offsets", kept), lambda: x.positions().along(kept).flat())


def group_numbers(x: Storage, axes: Sequence[int]) -> tuple[Index, int]:
    """The group of each value in a reduction over these axes, and how many groups."""
    kept = other_axes(x, axes)
    if not stays_sparse(x, kept):
        return _offsets(x, kept), math.prod(x.shape[axis] for axis in kept)
    first = lambda: leaders(x.positions().along(kept))
    return remembered([x], ("leaders", kept), first), x.data.size


def _by_group(
    x: Storage, kept: Axes, reduce: Callable[[Index, int], jax.Array]
) -> Operand:
    """Lay out `reduce(the group of each value, the number of groups)` as the result."""
    shape = tuple(x.shape[axis] for axis in kept)
    if not stays_sparse(x, kept):
        return reduce(_offsets(x, kept), math.prod(shape)).reshape(shape)
    result = rebuild([x], _projected, kept)
    places = lambda: find(result.positions(), x.positions().along(kept))
    groups = remembered([x], ("groups", kept), places)
    return result.holding(reduce(groups, result.data.size))


@rule("reduce_sum")
def reduce_sum(x: Storage, *, axes: Sequence[int], **_: object) -> Operand:
    """Implicit zeros add nothing and duplicates just add up, so neither is sought."""
    kept = other_axes(x, axes)
    if not axes:
        return x
    if stays_sparse(x, kept):
        return rebuild([x], _projected, kept)
    first, stop = x.n_batch, x.n_batch + len(x.sparse_shape)
    if all(axis < first or axis >= stop for axis in kept):
        along = {a if a < first else max(first, a - stop + first + 1) for a in axes}
        data = masked(x.occupied(), x.data)
        return data.sum(axis=tuple(along | {first})).astype(data.dtype)
    return _by_group(x, kept, lambda groups, n: sum_by(groups, x.data.ravel(), n))


class Groups(NamedTuple):
    """A reduction's operand, sorted into one group for each element of the result.

    Attributes:
        values: The stored values, with duplicates summed.
        groups: The group of each value; out of range for one that does not count.
        implicit: How many elements of each group are not stored, up to `MAX_INDEX`.
        background: The value of those elements.
    """

    values: jax.Array
    groups: jax.Array
    implicit: jax.Array
    background: jax.Array

    def total(self, terms: jax.Array) -> jax.Array:
        """Each group's sum of a term for each value."""
        return sum_by(self.groups, terms, len(self.implicit))

    def tally(self, flags: jax.Array) -> jax.Array:
        """For how many of each group's values a flag is set."""
        return self.total(flags.astype(np.int32))


def _grouped(
    x: Storage, axes: Sequence[int], groups: Index, n: int, background: Background | int
) -> Groups:
    data, live = x.merged()
    groups = behind_barrier(groups)
    if live is not None:
        groups = jnp.where(live.ravel(), groups, n)
    stored = sum_by(groups, jnp.ones(groups.shape, np.int32), n)
    length = min(math.prod(x.shape[axis] for axis in axes), MAX_INDEX)
    background = jnp.asarray(background, data.dtype)
    return Groups(data.ravel(), groups, length - stored, background)


def densely_grouped(
    x: Storage, axes: Sequence[int], background: Background | int = 0
) -> tuple[Groups, Shape]:
    """The groups of a reduction whose result is dense, and the shape of that."""
    kept = other_axes(x, axes)
    shape = tuple(x.shape[axis] for axis in kept)
    check_dense(shape, x.data.dtype, "a reduction with no sparse result")
    return _grouped(x, axes, _offsets(x, kept), math.prod(shape), background), shape


def sum_with_background(g: Groups, length: int, background: jax.Array) -> jax.Array:
    """The sums of groups of `length` elements, whose implicit ones are `background`."""
    dtype = g.values.dtype
    wide = at_least_single(dtype)
    beyond = np.asarray(max(0, length - MAX_INDEX)).astype(wide)
    backgrounds = masked(g.implicit > 0, background.astype(wide))
    implicit = backgrounds * (g.implicit.astype(wide) + beyond)
    return (g.total(g.values.astype(wide)) + implicit).astype(dtype)


def _any(g: Groups) -> jax.Array:
    return (g.tally(g.values) > 0) | (g.background & (g.implicit > 0))


def _all(g: Groups) -> jax.Array:
    return ~_any(g._replace(values=~g.values, background=~g.background))


def _odd(g: Groups) -> jax.Array:
    return g.tally(g.values) % 2 == 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extreme(largest: bool, g: Groups) -> jax.Array:
    dtype = g.values.dtype
    if dtype == np.bool_:
        return (_any if largest else _all)(g)
    low, high = -np.inf, np.inf
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    neutral = np.asarray(low if largest else high, dtype)
    start = jnp.where(g.implicit > 0, g.background, neutral)
    if not g.values.size or not start.size:
        return start
    at = start.at[g.groups]
    return (at.max if largest else at.min)(
        g.values, mode="drop", wrap_negative_indices=False
    )


@_extreme.defjvp
def _extreme_jvp(
    largest: bool, primals: tuple[Groups], tangents: tuple[Groups]
) -> tuple[jax.Array, ArrayLike]:
    """Ties share the derivative, implicit elements among them, as in a dense array."""
    (g,), (tangent,) = primals, tangents
    out = _extreme(largest, g)
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return out, np.zeros(out.shape, jax.dtypes.float0)
    tied = g.values == take(out, g.groups)
    implicit = masked(out == g.background, g.implicit)
    wide = at_least_single(out.dtype)
    change = g.total(masked(tied, tangent.values).astype(wide))
    each = masked(implicit > 0, tangent.background.astype(wide))
    change += each * implicit.astype(wide)
    ties = jnp.maximum(g.tally(tied) + implicit, 1).astype(wide)
    return out, (change / ties).astype(out.dtype)


_ORDERED = np.floating, np.integer, np.bool_
_COMBINE: dict[str, tuple[Callable[[Groups], jax.Array], tuple[DTypeLike, ...]]] = {
    "reduce_max": (functools.partial(_extreme, True), _ORDERED),
    "reduce_min": (functools.partial(_extreme, False), _ORDERED),
    "reduce_or": (_any, (jnp.bool_,)),
    "reduce_and": (_all, (jnp.bool_,)),
    "reduce_xor": (_odd, (jnp.bool_,)),
}


def _is_one_of(x: Storage, kinds: Sequence[DTypeLike]) -> bool:
    return any(jnp.issubdtype(x.data.dtype, kind) for kind in kinds)


@rule(*_COMBINE, with_primitive=True)
def reduce(
    primitive: Primitive, x: Storage, *, axes: Sequence[int], **_: object
) -> Operand | NotImplementedType:
    """Each of these gives zero for a group of zeros, so its result may stay sparse."""
    combine, kinds = _COMBINE[primitive.name]
    if not _is_one_of(x, kinds):
        return NotImplemented
    if not axes:
        return x
    by_group = lambda groups, n: combine(_grouped(x, axes, groups, n, 0))
    return _by_group(x, other_axes(x, axes), by_group)


def reduce_overlay(
    x: DeferredOverlay, primitive: Primitive, params: dict[str, Any]
) -> jax.Array | NotImplementedType:
    """A reduction of a step such as `isfinite(a)` or `exp(a)`."""
    (stored, background), axes = x.overlay(), params["axes"]
    if np.ndim(background):
        return NotImplemented
    if primitive.name != "reduce_sum":
        combine, kinds = _COMBINE[primitive.name]
        if not _is_one_of(stored, kinds):
            return NotImplemented
    else:
        length = math.prod(stored.shape[axis] for axis in axes)
        combine = lambda g: sum_with_background(g, length, g.background)
    groups, shape = densely_grouped(stored, axes, background)
    return combine(groups).reshape(shape)


RULES["reduce"] = reduce_overlay


@rule("argmax", "argmin", with_primitive=True)
def arg_extreme(
    primitive: Primitive, x: Storage, *, axes: Sequence[int], index_dtype: DTypeLike
) -> jax.Array | NotImplementedType:
    """The first place of the extreme, which may be an implicit zero. A NaN wins."""
    if not _is_one_of(x, _ORDERED) or not math.prod(x.shape):
        return NotImplemented
    g, shape = densely_grouped(x.holding(lax.stop_gradient(x.data)), axes)
    coords, length = behind_barrier(x.positions().coords[axes[0]]), x.shape[axes[0]]
    best = _extreme(primitive.name == "argmax", g)
    wins = (g.values == take(best, g.groups)) | jnp.isnan(g.values)
    is_implicit = (best == best.dtype.type(0)) & (g.implicit > 0)
    first = jnp.where(is_implicit, _first_gaps(g, coords, length), length).at[g.groups]
    places = jnp.where(wins, coords, length)
    first = first.min(places, mode="drop", wrap_negative_indices=False)
    return first.astype(index_dtype).reshape(shape)


def _first_gaps(g: Groups, coords: jax.Array, length: int) -> jax.Array:
    """The least coordinate at which each group stores nothing, found without a sort.

    With k entries that is at most k. So each group ticks off its entries in a list of
    k + 1 places, and all these lists lie end to end.
    """
    counts = length - g.implicit
    starts = jnp.cumsum(counts + 1, dtype=np.int32) - (counts + 1)
    size = len(coords) + len(counts)
    listed = (g.groups < len(counts)) & (coords < take(counts, g.groups))
    ticked = sum_by(take(starts, g.groups) + coords, listed, size)
    unticked = jnp.where(ticked, size, jnp.arange(size, dtype=np.int32))
    return take(lax.cummin(unticked, reverse=True), starts) - starts
