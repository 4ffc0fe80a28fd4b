"""Putting off a materialisation for as long as only elementwise operations follow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx

from . import _compat
from ._context import source_line
from ._facts import is_constant, known
from ._lazy import is_custom
from ._pointwise import is_elementwise
from ._value import ArrayValue, Value, is_value
from ._watch import Origin


class Deferred(ArrayValue):
    """An elementwise result that a type cannot hold, but a later step may undo.

    A sparse array cannot hold `exp(a)`, but can hold `exp(a) - 1`. Its
    `Value.defer_elementwise` returns a subclass of this for the step between.

    No rule and no caller of `quaxify` ever sees one. Anything but a further
    elementwise step materialises it, once, and `explain` and `strict` then name the
    type, operation and line that began it. A subclass shares the `defer_elementwise`
    of the type that makes it. To pass through a `jax.custom_jvp` function it also
    needs `to_tangent` and `from_tangent`, for tangents only.
    """

    _origin: Origin | None = eqx.field(static=True, default=None, kw_only=True)


def is_deferred(x: Any) -> bool:
    """Whether `x` is a `Deferred`."""
    return Deferred in type(x).__mro__


def shared_hook(items: Sequence[Any]) -> Callable[..., Any] | None:
    """The `defer_elementwise` that all the Values among these override, if any."""
    hooks = {type(x).defer_elementwise for x in items if is_custom(x)}
    return (
        hooks.pop()
        if len(hooks) == 1 and Value.defer_elementwise not in hooks
        else None
    )


def is_spliced(items: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether to run a jit's steps in its caller, so that they can be deferred."""
    return (
        shared_hook(items) is not None
        and _compat.leaves_placement_alone(params)
        and is_elementwise(params["jaxpr"].jaxpr, picking=True)
    )


def stays_deferred(items: Sequence[Any]) -> bool:
    """Whether deferral may reach into and out of a `custom_jvp` of these operands.

    With a plain variable among them, its rule might give a tangent of any structure.
    """
    plain = (x for x in items if not is_value(x))
    return shared_hook(items) is not None and all(is_constant(known(x)) for x in plain)


def with_origin(out: Any, name: str, items: Sequence[Any]) -> Any:
    """A hook's result; if deferred, it knows which operation began the chain."""
    if not is_deferred(out):
        return out
    origins = (x._origin for x in items if is_deferred(x))
    if (origin := next(filter(None, origins), None)) is None:
        origin = Origin(type(next(filter(is_custom, items))), name, source_line())
    return dataclasses.replace(out, _origin=origin)
