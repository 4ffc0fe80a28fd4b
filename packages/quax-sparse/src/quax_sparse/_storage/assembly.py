"""Building a sparse result from terms and their positions.

Most rules only say where their operands' values go, as a `Route`. If the operands are
planned, we sort the route once, on the host, into a `GatherPlan`, and the compiled
program just gathers values. Otherwise the terms become the result's entries as they
come.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._index.arrays import (
    MAX_INDEX,
    Index,
    Shape,
    add_at,
    behind_barrier,
    is_traced,
    joined,
    masked,
    on_device,
    suit_numpy,
)
from .._index.ordering import arrange
from .._index.positions import Positions, everywhere
from .._index.sums import has_long_sum, host_sums, spread, sum_by
from .._pattern import Pattern
from .storage import Storage, are_planned, listed, remembered


class Route(NamedTuple):
    """The terms of a result. Each is a product of one value from every factor.

    Attributes:
        positions: Where each term goes. Those at one position add up.
        sources: For each factor, the place of each term's value; `None` for in order.
    """

    positions: Positions
    sources: tuple[Index | None, ...] = (None,)


class GatherPlan:
    """A route with known positions, turned into a pattern and the gathers of its data.

    Most slots have one term. So we gather each slot's first, and scatter-add the rest.
    """

    def __init__(self, route: Route) -> None:
        first, rest, slots = arrange(route.positions)
        self.pattern = Pattern.of(route.positions.pick(first))
        self._first, self._rest = (
            [
                (terms if source is None else source[terms]).astype(np.uint32)
                for source in route.sources
            ]
            for terms in (first, rest)
        )
        self._slots = slots.astype(np.int32)

    def apply(self, factors: Sequence[jax.Array]) -> Storage:
        """The result for these values."""
        if suit_numpy(*factors, self._first[0], self._rest[0]):
            return self.apply_on_host(factors)
        data = _terms(factors, self._first, None)
        if not self._slots.size:
            return Storage.planned(data, self.pattern)
        rest = _terms(factors, self._rest, None)
        if has_long_sum(self._slots, len(data), data.dtype):
            data = data + sum_by(self._slots, rest, len(data))
        else:
            data = add_at(data, behind_barrier(self._slots), rest)
        return Storage.planned(data, self.pattern)

    def apply_on_host(self, factors: Sequence[jax.Array | np.ndarray]) -> Storage:
        """The result for known factors, with nothing to compile."""
        values = _host_terms(factors, self._first, True)
        if self._slots.size:
            starts = np.flatnonzero(np.diff(self._slots, prepend=-1))
            sums = host_sums(_host_terms(factors, self._rest, True), starts)
            with np.errstate(all="ignore"):
                values[self._slots[starts]] = values[self._slots[starts]] + sums
        return Storage.planned(on_device(values), self.pattern)


def _terms(
    factors: Sequence[jax.Array], sources: Sequence[Index | None], valid: Index | None
) -> jax.Array:
    values = [
        masked(valid, factor if source is None else spread(factor, source))
        for factor, source in zip(factors, sources)
    ]
    return functools.reduce(jnp.multiply, values)


def _host_terms(
    factors: Sequence[jax.Array | np.ndarray],
    sources: Sequence[Index | None],
    valid: Index | bool,
) -> np.ndarray:
    values = [
        np.asarray(factor) if source is None else np.asarray(factor)[source]
        for factor, source in zip(factors, sources)
    ]
    with np.errstate(all="ignore"):
        terms = functools.reduce(np.multiply, values)
    return np.where(valid, terms, terms.dtype.type(0))


def check_shape(shape: Shape) -> None:
    """Refuse sparse axes that an index cannot span."""
    if any(size > MAX_INDEX for size in shape):
        raise ValueError(
            f"A sparse array cannot have the shape {shape}: its indices are int32, so "
            f"no axis may be longer than {MAX_INDEX:,}. Split the long axis in two."
        )


def assemble(factors: Sequence[jax.Array], route: Route, *, planned: bool) -> Storage:
    """The array of a route's terms: planned if wanted and the route is known."""
    positions = route.positions
    check_shape(positions.shape)
    if planned and positions.is_known:
        return GatherPlan(route).apply(factors)
    if positions.is_known and suit_numpy(*factors, positions.valid):
        data = on_device(_host_terms(factors, route.sources, positions.valid))
    else:
        data = _terms(factors, route.sources, behind_barrier(positions.valid))
    size = math.prod(positions.shape)
    if positions.length <= size:
        return listed(data, positions)
    # There are more terms than elements, so one slot for each element is smaller.
    full = everywhere(positions.shape)._replace(valid=positions.mask())
    return listed(sum_by(positions.flat(), data, size), full)


def rebuild(
    operands: Sequence[Storage],
    route: Callable[..., Route],
    *static: Hashable,
    factors: Sequence[jax.Array] | None = None,
) -> Storage:
    """Send the operands' entries along `route(*their positions, *static)`.

    `route` and `static` are the key under which a `GatherPlan` is cached, so `route`
    must be a module-level function. By default there is one factor: the operands'
    values end to end.
    """
    if factors is None:
        values = [operand.data.reshape(-1) for operand in operands]
        factors = [joined(values, 0)] if len(values) > 1 else values

    def terms() -> Route:
        found = route(*(operand.positions() for operand in operands), *static)
        check_shape(found.positions.shape)
        return found

    if not are_planned(operands):
        return assemble(factors, terms(), planned=False)
    gathers = remembered(operands, (route, static), lambda: GatherPlan(terms()))
    return gathers.apply(factors)


def plan(array: Storage) -> Storage:
    """The same array with a static pattern, in the order that multiplies fastest."""
    if is_traced(array.indices):
        raise TypeError(
            "`plan()` needs to read the indices, but they are traced. Call it outside "
            "`jit`, `vmap` and loops, and pass the planned array in."
        )
    if (shared := _shared_by_batch(array)) is not None:
        gathers = GatherPlan(Route(shared))
        values = array.data.reshape(math.prod(array.batch_shape), shared.length)
        data = jax.vmap(lambda row: gathers.apply([row]).data)(values)
        data = data.reshape(*array.batch_shape, gathers.pattern.slots)
        return Storage.planned(data, gathers.pattern)
    gathers = GatherPlan(Route(array.positions()))
    if is_traced(array.data):
        return gathers.apply([array.data.ravel()])
    return gathers.apply_on_host([np.asarray(array.data).ravel()])


def _shared_by_batch(array: Storage) -> Positions | None:
    """The positions of one member of a batch, if all members have the same."""
    if not array.n_batch or not array.sparse_shape or not all(array.batch_shape):
        return None
    if array.pattern is not None:
        return array.pattern.positions
    indices = np.asarray(array.indices)
    first = (0,) * array.n_batch
    if not (indices == indices[first]).all():
        return None
    member = np.empty(array.data.shape[array.n_batch :], bool)
    return array._replace(data=member, indices=indices[first]).positions()
