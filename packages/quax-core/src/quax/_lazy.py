"""Huge fills, which stay a single number until something needs their entries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax

from . import _compat
from ._facts import known, remember
from ._forms import Form
from ._inference import REARRANGING
from ._value import ArrayValue, is_value

LAZY_SIZE = 2**20
"""Smaller fills are ordinary arrays, which cost little and behave like any other."""

_POINTWISE = frozenset(
    _compat.primitives(
        "abs", "add", "add_any", "convert_element_type", "div", "max", "min", "mul",
        "neg", "sub",
    )
)  # fmt: skip


class LazyFill(ArrayValue):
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

    def with_shape(self, shape: tuple[int, ...]) -> "LazyFill":
        return LazyFill(self.scalar, shape)


# Allocating a fill is no materialisation for `explain` and `strict` to report.
allocate = LazyFill.materialise.__wrapped__  # pyright: ignore[reportFunctionMemberAccess]


def force(x: Any) -> Any:
    """Allocate `x` if it is a lazy fill."""
    return allocate(x) if type(x) is LazyFill else x


def is_custom(x: Any) -> bool:
    """Whether `x` is a Value of some user's type."""
    return is_value(x) and type(x) is not LazyFill


def is_custom_form(form: Form) -> bool:
    """Whether this is the form of a Value of some user's type."""
    return form.kind not in (None, LazyFill)


def fill(scalar: Any, shape: tuple[int, ...]) -> Any:
    """A scalar broadcast to a shape, lazily if that is huge."""
    lazy = remember(LazyFill(scalar, shape), known(scalar))
    return lazy if is_huge(shape) else force(lazy)


def is_huge(shape: Sequence[Any]) -> bool:
    """Whether a fill of this shape is lazy. On a mesh none is: each has a sharding."""
    concrete = all(type(n) is int for n in shape)
    if not concrete or math.prod(shape) < LAZY_SIZE:
        return False
    return jax.sharding.get_abstract_mesh().empty


def is_huge_fill(operand: Any, params: dict[str, Any]) -> bool:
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
    """Apply a primitive to lazy fills without allocating them, where that can be."""
    if params.get("sharding") is not None:
        return None
    if primitive in REARRANGING and type(items[0]) is LazyFill:
        scalar = items[0].scalar
    elif primitive in _POINTWISE:
        scalars = [x.scalar if type(x) is LazyFill else x for x in items]
        if any(
            known(x) is None or _compat.typeof(y).ndim for x, y in zip(items, scalars)
        ):
            return None
        scalar = primitive.bind(*scalars, **params)
    else:
        return None
    return [fill(scalar, aval.shape) for aval in out_avals()]
