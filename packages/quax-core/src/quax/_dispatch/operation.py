"""What the trace hands to core's own handlers, and where it finds them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._constants.facts import known, remember
from .._constants.lazy import allocated, is_custom
from .._jax import _compat, primitives
from .._jax._compat import Primitive, typeof
from .._state import Lifting
from .._values.value import materialise


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """One call of `quaxify`. Its sub-programs run on new traces in the same scope.

    Attributes:
        lifting: How Values join this call's traces; `None` if they do not.
        outer_held: The types that the quaxified code which made this call holds
            back; `None` if the caller was not quaxified.
    """

    lifting: Lifting | None
    outer_held: frozenset[type] | None = None


@dataclasses.dataclass(frozen=True)
class Operation:
    """One application of a primitive, as a handler sees it.

    Attributes:
        items: The operands: plain arrays, Values and lazy broadcasts.
        avals: The type that the program gave each operand.
    """

    scope: Scope
    primitive: Primitive
    items: list[Any]
    avals: tuple[Any, ...]
    params: dict[str, Any]

    def bind(self, *leaves: Any, **changes: Any) -> list[Any]:
        """Bind the primitive to plain operands, with some parameters changed."""
        out = self.primitive.bind(*leaves, **{**self.params, **changes})
        return list(out) if self.primitive.multiple_results else [out]

    def is_plain(self) -> bool:
        """Whether no Value is among the operands or is lifted in a sub-program."""
        return not any(map(is_custom, self.items)) and not lifts(self.params)

    def out_avals(self) -> list[Any]:
        """The types that the program expects of the results."""
        out, _ = self.primitive.abstract_eval(*self.avals, **self.params)
        return list(out) if self.primitive.multiple_results else [out]


# Core's own treatment of a primitive. It gives a list of results, or NotImplemented.
Handler = Callable[[Operation], Any]
HANDLERS: dict[Primitive, Handler] = {}
# The handlers that see plain operands too, since a body may lift a Value or fill.
ALWAYS_HANDLED: set[Primitive] = set()
# Primitives that hand over Python functions rather than jaxprs.
FUNCTION_HANDLERS: dict[str, Callable[..., Any]] = {}


def handles(*names: Primitive | str, always: bool = False) -> Callable[[Any], Any]:
    """Make a function core's handler for some of JAX's primitives, or others'."""

    def add(handler: Handler) -> Handler:
        for name in names:
            found = primitives.named(name) if isinstance(name, str) else [name]
            HANDLERS.update(dict.fromkeys(found, handler))
            ALWAYS_HANDLED.update(found if always else ())
        return handler

    return add


def lifts(params: dict[str, Any]) -> bool:
    """Whether a sub-program brings in a Value, though the operands are plain."""
    return any(
        eqn.primitive.name == "quax_lift" or lifts(eqn.params)
        for jaxpr in _compat.jaxprs_in_params(params)
        for eqn in jaxpr.eqns
    )


def dense(x: Any, aval: Any) -> Any:
    """`x` as a plain array of the type that the program gave it."""
    if not is_custom(x):
        return allocated(x)
    array = materialise(x)
    got = typeof(array)
    if not isinstance(aval, _compat.ShapedArray):
        return array
    if (got.shape, got.dtype) != (aval.shape, aval.dtype):
        raise TypeError(
            f"{type(x).__name__}.materialise() returned {got.str_short()}, but its "
            f"aval() is {aval.str_short()}. The two must agree in shape and dtype."
        )
    if got.weak_type != aval.weak_type:
        array = jax.lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    return remember(_compat.vary(array, _compat.varying_axes(aval)), known(x))
