"""Huge fills, which stay a single number until something needs their entries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax

from .._jax import _compat, primitives
from .._values.value import ArrayValue, is_value
from .facts import known, remember
from .inference import INFERENCES

LAZY_SIZE = 2**20
"""Smaller fills are ordinary arrays, which cost little and behave like any other."""


class LazyBroadcast(ArrayValue):
    """A scalar, not yet broadcast. Rules and users see it as a plain array."""

    scalar: Any
    dimensions: tuple[int, ...] = eqx.field(static=True)

    def aval(self) -> _compat.ShapedArray:
        scalar = _compat.typeof(self.scalar)
        return _compat.ShapedArray(self.dimensions, scalar.dtype, scalar.weak_type)

    def materialise(self) -> jax.Array:
        return remember(jax.lax.broadcast(self.scalar, self.dimensions), known(self))

    def leaf_axes(self, axis: int) -> tuple[None]:
        return (None,)

    def with_shape(self, shape: tuple[int, ...]) -> "LazyBroadcast":
        return LazyBroadcast(self.scalar, shape)


# Allocating a fill is no materialisation for `explain` and `strict` to report.
allocate = LazyBroadcast.materialise.__wrapped__  # pyright: ignore[reportFunctionMemberAccess]


def allocated(x: Any) -> Any:
    """Allocate `x` if it is a lazy broadcast."""
    return allocate(x) if type(x) is LazyBroadcast else x


def is_custom(x: Any) -> bool:
    """Whether `x` is a Value of some user's type."""
    return is_value(x) and type(x) is not LazyBroadcast


def broadcast_lazily(scalar: Any, shape: tuple[int, ...]) -> Any:
    """A scalar broadcast to a shape, lazily if that is huge."""
    lazy = remember(LazyBroadcast(scalar, shape), known(scalar))
    return lazy if is_huge(shape) else allocated(lazy)


def is_huge(shape: Sequence[Any]) -> bool:
    """Whether a fill of this shape is lazy. On a mesh none is: each has a sharding."""
    concrete = all(type(n) is int for n in shape)
    if not concrete or math.prod(shape) < LAZY_SIZE:
        return False
    return jax.sharding.get_abstract_mesh().empty


def stays_lazy(operand: Any, params: dict[str, Any]) -> bool:
    """Whether a `broadcast_in_dim` makes a huge fill of a literal."""
    return (
        not params["broadcast_dimensions"]
        and params["sharding"] is None
        and isinstance(known(operand), frozenset)
        and is_huge(params["shape"])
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
            known(x) is None or _compat.typeof(y).ndim for x, y in zip(items, scalars)
        ):
            return None
        scalar = primitive.bind(*scalars, **params)
    else:
        return None
    return [broadcast_lazily(scalar, aval.shape) for aval in out_avals()]
