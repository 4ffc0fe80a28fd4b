"""Huge broadcasts of a literal, which stay one number until they are needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from .._jax import _compat, primitives
from .._values.array_value import ArrayValue
from .._values.base import is_value, typeof
from .._values.entries import wraps_one_array
from .facts import known, remember
from .inference import INFERENCES
from .knowledge import knowledge, record

LAZY_SIZE = 2**20
"""Smaller broadcasts are ordinary arrays, which cost little."""

EAGER_LAZY_SIZE = 2**26
"""The limit outside `jit`. It is higher, since eager code may trip over a tracer."""


class LazyBroadcast(ArrayValue):
    """A scalar, not yet broadcast. Rules and users see it as a plain array."""

    scalar: Any
    dimensions: tuple[int, ...] = eqx.field(static=True)
    _poses_as_array: ClassVar[bool] = True

    def aval(self) -> _compat.ShapedArray:
        scalar = typeof(self.scalar)
        return _compat.ShapedArray(self.dimensions, scalar.dtype, scalar.weak_type)

    def materialise(self) -> jax.Array:
        return LazyBroadcast.public_form(self)

    def public_form(self) -> jax.Array:
        # Unlike `materialise`, this is nothing for `explain` and `strict` to report.
        array = jax.lax.broadcast(self.scalar, self.dimensions)
        if constant := knowledge(self).constant:
            record(array, "constant", constant)
        return remember(array, known(self))

    def leaf_axes(self, axis: int) -> tuple[None]:
        return (None,)

    def with_shape(self, shape: tuple[int, ...]) -> "LazyBroadcast":
        return LazyBroadcast(self.scalar, shape)


def allocated(x: Any) -> Any:
    """Allocate `x` if it is a lazy broadcast."""
    return LazyBroadcast.public_form(x) if type(x) is LazyBroadcast else x


def is_custom(x: Any) -> bool:
    """Whether `x` is a Value of some user's type."""
    return is_value(x) and type(x) is not LazyBroadcast


def broadcast_lazily(scalar: Any, shape: tuple[int, ...]) -> Any:
    """A scalar broadcast to a shape, lazily if that is huge."""
    lazy = remember(LazyBroadcast(scalar, shape), known(scalar))
    return lazy if is_huge(shape) else allocated(lazy)


def is_huge(shape: Sequence[Any], size: int | None = None) -> bool:
    """Whether an array of this shape has `size` entries, or by default `LAZY_SIZE`.

    On a mesh none counts as huge, since a lazy broadcast cannot have a sharding.
    """
    concrete = all(type(n) is int for n in shape)
    if not concrete or math.prod(shape) < (size or LAZY_SIZE):
        return False
    return jax.sharding.get_abstract_mesh().empty


def stays_lazy(operand: Any, params: dict[str, Any]) -> bool:
    """Whether a `broadcast_in_dim` spreads a literal over a huge shape."""
    return (
        is_huge(params["shape"])
        and not np.ndim(operand)
        and params["sharding"] is None
        and isinstance(known(operand), frozenset)
        and (_compat.is_staging() or is_huge(params["shape"], EAGER_LAZY_SIZE))
    )


def apply_lazily(
    primitive: _compat.Primitive,
    items: Sequence[Any],
    params: dict[str, Any],
    out_avals: Callable[[], Sequence[Any]],
) -> list[Any] | None:
    """Apply a primitive to lazy broadcasts, if it can do without their entries."""
    if params.get("sharding") is not None:
        return None
    if primitive in primitives.REARRANGING and type(items[0]) is LazyBroadcast:
        scalar = items[0].scalar
    elif primitive in primitives.ELEMENTWISE and primitive in INFERENCES:
        scalars = [x.scalar if type(x) is LazyBroadcast else x for x in items]
        if any(
            not isinstance(known(x), frozenset) or typeof(y).ndim
            for x, y in zip(items, scalars)
        ):
            return None
        scalar = primitive.bind(*scalars, **params)
    else:
        return None
    return [broadcast_lazily(scalar, aval.shape) for aval in out_avals()]


def is_compact(x: Any) -> bool:
    """Whether `x` is a Value, such as a sparse one, that does not store its array."""
    stored = is_custom(x) and isinstance(x, ArrayValue) and not x.is_dense
    return stored and not wraps_one_array(x)
