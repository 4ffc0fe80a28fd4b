"""Putting off a materialisation for as long as only elementwise operations follow."""

from typing import Any, ClassVar, TypeGuard

import equinox as eqx

from .._jax._compat import Params, Primitive
from .array_value import ArrayValue
from .base import materialise
from .watch import Origin


class Deferred(ArrayValue):
    """An elementwise result that a type cannot hold, but a later step may undo.

    A sparse array cannot hold `exp(a)`, but can hold `exp(a) - 1`. Its
    `Value.defer_elementwise` returns a subclass of this for the step between.

    No rule and no caller of `quaxify` ever sees one. Anything but a further
    elementwise step or a `reduce` materialises it, once, and `explain` and `strict`
    then name the type, operation and line that began it. A subclass shares the
    `defer_elementwise` of the type that makes it. To pass through a `jax.custom_jvp`
    function it also needs `to_tangent` and `from_tangent`, for tangents only.
    """

    _origin: Origin | None = eqx.field(static=True, default=None, kw_only=True)
    _poses_as_array: ClassVar[bool] = True

    def reduce(self, primitive: Primitive, params: Params) -> Any:
        """Apply `reduce_sum`, `reduce_max`, `reduce_min`, `reduce_and` or `reduce_or`.

        Returns:
            A plain array; or `NotImplemented`, to be materialised.
        """
        del primitive, params
        return NotImplemented

    def public_form(self) -> Any:
        return materialise(self)


def is_deferred(x: object) -> TypeGuard[Deferred]:
    """Whether `x` is a `Deferred`."""
    return Deferred in type(x).__mro__
