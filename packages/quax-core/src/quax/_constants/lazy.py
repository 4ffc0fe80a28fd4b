"""Huge broadcasts, which stay as small as their source until they are needed.

The source is a literal, the one axis of an `iota`, or, in a program that has a huge
sparse array, any array.
"""

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, ClassVar, TypeGuard

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from .._jax import primitives
from .._jax._compat import Params, Primitive, ShapedArray
from .._jax.context import is_staging
from .._state import state
from .._values.array_value import ArrayValue
from .._values.base import is_value, typeof
from .._values.entries import wraps_one_array
from .._values.value import Item, Value
from .facts import Disguise, fact_of, remember
from .inference import INFERENCES
from .knowledge import knowledge, record

LAZY_SIZE = 2**20
"""Smaller broadcasts are ordinary arrays, which cost little."""

EAGER_LAZY_SIZE = 2**26
"""The limit outside `jit`. It is higher, since eager code may trip over a tracer."""


class LazyBroadcast(ArrayValue):
    """An array, not yet broadcast. Rules and users see it as a plain array.

    Attributes:
        source: A scalar, or an array with as many axes as `dimensions`.
    """

    source: Any
    dimensions: tuple[int, ...] = eqx.field(static=True)
    _poses_as_array: ClassVar[bool] = True

    def aval(self) -> ShapedArray:
        source = typeof(self.source)
        return ShapedArray(self.dimensions, source.dtype, source.weak_type)

    def materialise(self) -> jax.Array:
        return LazyBroadcast.public_form(self)

    def public_form(self) -> jax.Array:
        # Unlike `materialise`, this is nothing for `explain` and `strict` to report.
        array = jax.lax.broadcast_in_dim(
            self.source, self.dimensions, range(np.ndim(self.source))
        )
        if constant := knowledge(self).constant:
            record(array, "constant", constant)
        return remember(array, fact_of(self))

    def leaf_axes(self, axis: int) -> tuple[None] | NotImplementedType:
        return NotImplemented if np.ndim(self.source) else (None,)

    def with_shape(
        self, shape: tuple[int, ...]
    ) -> "LazyBroadcast | NotImplementedType":
        if np.ndim(self.source):
            return NotImplemented
        return LazyBroadcast(self.source, shape)


def allocated(x: Item) -> Item:
    """Allocate `x` if it is a lazy broadcast."""
    return LazyBroadcast.public_form(x) if type(x) is LazyBroadcast else x


def unbroadcast(x: Any) -> Any:
    """In a rule or a hook: an array that broadcasts to `x`, and may be far smaller.

    It is a scalar, or has as many axes as `x`. Reading a few entries from it spares
    the allocation of a huge broadcast, and of that broadcast's cotangent.
    """
    lazy = x.value if isinstance(x, Disguise) else x
    return lazy.source if type(lazy) is LazyBroadcast else x


def is_custom(x: object) -> TypeGuard[Value]:
    """Whether `x` is a Value of some user's type."""
    return is_value(x) and type(x) is not LazyBroadcast


def broadcast_lazily(scalar: ArrayLike, shape: tuple[int, ...]) -> Item:
    """A scalar broadcast to a shape, lazily if that is huge."""
    lazy = remember(LazyBroadcast(scalar, shape), fact_of(scalar))
    return lazy if is_huge(shape) else allocated(lazy)


def is_huge(shape: Sequence[int], size: int | None = None) -> bool:
    """Whether an array of this shape has `size` entries, or by default `LAZY_SIZE`.

    On a mesh none counts as huge, since a lazy broadcast cannot have a sharding.
    """
    concrete = all(type(n) is int for n in shape)
    if not concrete or math.prod(shape) < (size or LAZY_SIZE):
        return False
    return jax.sharding.get_abstract_mesh().empty


def stays_lazy(primitive: Primitive, items: Sequence[Item], params: Params) -> bool:
    """Whether to put off a `broadcast_in_dim` or an `iota`."""
    shape = params["shape"]
    if params["sharding"] is not None or not is_huge(shape, 1):
        return False
    size = math.prod(shape)
    is_large = is_huge(shape) and (is_staging() or size >= EAGER_LAZY_SIZE)
    may_meet_sparse = any(size > budget.size // 2 for budget in state.budgets)
    if primitive is jax.lax.iota_p:
        return shape[params["dimension"]] < size and (is_large or may_meet_sparse)
    aval, axes = typeof(items[0]), list(params["broadcast_dimensions"])
    if not aval.ndim and isinstance(fact_of(items[0]), frozenset):
        return is_large or may_meet_sparse
    is_simple = aval.sharding.mesh.empty and axes == sorted(axes)
    return may_meet_sparse and is_simple and aval.size < size


def sources_for(
    primitive: Primitive, items: Sequence[Item], params: Params
) -> list[Item] | None:
    """The lazy operands' sources, if the primitive commutes with broadcasting them."""
    sources = list(map(unbroadcast, items))
    if params.get("sharding") is not None:
        return None
    if any(x is not source and np.ndim(source) for x, source in zip(items, sources)):
        return sources if primitive in _COMMUTING else None
    are_literals = all(
        isinstance(fact_of(x), frozenset) and not typeof(source).ndim
        for x, source in zip(items, sources)
    )
    keeps_fact = primitive in primitives.ELEMENTWISE and primitive in INFERENCES
    return sources if are_literals and keeps_fact else None


# JAX's other elementwise primitives take operands with axes of length one.
_COMMUTING = primitives.ELEMENTWISE - primitives.named("clamp", "select_n") | {
    jax.lax.transpose_p
}


def is_rearranged_scalar(
    primitive: Primitive, items: Sequence[Item], params: Params
) -> bool:
    """Whether each result is another broadcast of the first operand's one number."""
    return (
        primitive in primitives.REARRANGING
        and params.get("sharding") is None
        and type(items[0]) is LazyBroadcast
        and not np.ndim(items[0].source)
    )


def is_compact(x: object) -> TypeGuard[ArrayValue]:
    """Whether `x` is a Value, such as a sparse one, that does not store its array."""
    if not is_custom(x) or not isinstance(x, ArrayValue):
        return False
    return not x.is_dense and not wraps_one_array(x)
