"""What the trace hands to core's own handlers, and where it finds them."""

import dataclasses
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from .._constants.facts import fact_of, remember
from .._constants.lazy import allocated, is_custom
from .._jax import _compat, primitives
from .._jax._compat import Aval, Params, Primitive, ShapedArray
from .._state import Lifting
from .._values.base import check_same_type, is_value, materialise_as, typeof
from .._values.entries import only_leaf, wraps_one_array
from .._values.refusal import unless_refused
from .._values.value import Item, Value


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """One call of `quaxify`. Its sub-programs run on new traces in the same scope.

    Attributes:
        lifting: How Values join this call's traces; `None` if they do not.
        outer_held: If this call is nested in another `quaxify`, the types that are
            this call's to lift: those that the outer `filter_spec` left out, and
            those of this call's own arguments. Otherwise `None`.
    """

    lifting: Lifting | None
    outer_held: frozenset[type] | None = None


@dataclasses.dataclass(slots=True)
class Operation:
    """One application of a primitive, without the disguises.

    Attributes:
        items: The operands: plain arrays, Values and lazy broadcasts.
        avals: The type that the program gave each operand.
        out_aval: The type of the one result, if that is known already.
    """

    scope: Scope
    primitive: Primitive
    items: list[Item]
    avals: Sequence[ShapedArray]
    params: Params
    out_aval: Aval | None = None

    def bind(self, *leaves: Item, **changes: Any) -> list[Array]:
        """Bind the primitive to plain operands, with some parameters changed."""
        out = self.primitive.bind(*leaves, **{**self.params, **changes})
        return list(out) if self.primitive.multiple_results else [out]

    def is_plain(self) -> bool:
        """Whether no Value is among the operands or is lifted in a sub-program."""
        return not any(map(is_custom, self.items)) and not lifts(self.params)

    def out_avals(self) -> list[ShapedArray]:
        """The types that the program expects of the results."""
        out, _ = self.primitive.abstract_eval(*self.avals, **self.params)
        return list(out) if self.primitive.multiple_results else [out]


Results = Item | Sequence[Item]
"""What binding a primitive gives: a list if it has `multiple_results`."""
Dispatch = Callable[[Operation], Results]
"""The trace's application of one primitive."""
Apply = Callable[[Operation], "Sequence[Item] | TypedResults | NotImplementedType"]
"""A handler's function."""


class Handler(NamedTuple):
    """Core's own treatment of a primitive.

    Attributes:
        apply: Gives a list of results, or NotImplemented. Where the primitive takes
            Python functions in place of jaxprs, it gives `TypedResults`.
        always: Whether it sees plain operands too, since a body may lift a Value or
            need the operands' facts.
    """

    apply: Apply
    always: bool


class TypedResults(NamedTuple):
    """A handler's results, where the primitive cannot say what their types are.

    Attributes:
        avals: The type that the program gave each result that is a Value.
        container: What JAX wants the results back in, if not a list.
    """

    outs: Sequence[Item]
    avals: Sequence[Aval | None]
    container: Any = None


HANDLERS: dict[Primitive, Handler] = {}

SHORTCUTS: dict[Primitive, Callable[[Scope, Sequence[Item], Params], Results]] = {}
"""For eager code: functions that may apply a primitive at once, or NotImplemented."""

lift_p = Primitive("quax_lift")
"""Builds a Value from its leaves. `quax.lift` binds it, and gives it its rules."""


def handles(*names: Primitive | str, always: bool = False) -> Callable[[Apply], Apply]:
    """Make a function core's handler for some of JAX's primitives, or others'."""

    def add(apply: Apply) -> Apply:
        for name in names:
            found = primitives.named(name) if isinstance(name, str) else [name]
            HANDLERS.update(dict.fromkeys(found, Handler(apply, always)))
        return apply

    return add


def handler_for(primitive: Primitive) -> Handler | None:
    """A primitive's handler. All that Equinox's `create_vprim` makes share one."""
    if (handler := HANDLERS.get(primitive)) is not None:
        return handler
    if primitives.python_implementation(primitive) is None:
        return None
    return HANDLERS[primitives.EQUINOX_BATCHED]


def lifts(params: Params) -> bool:
    """Whether a sub-program brings in a Value, though the operands are plain."""
    return any(
        eqn.primitive is lift_p or lifts(eqn.params)
        for jaxpr in _compat.jaxprs_in_params(params)
        for eqn in jaxpr.eqns
    )


def dense(x: Item, aval: Aval | None) -> Array:
    """`x` as a plain array of the type that the program gave it."""
    if not is_custom(x):
        return cast(Array, allocated(x))
    return _typed(materialise_as(x, aval or typeof(x)), aval, x)


def revealed(x: Item, aval: Aval | None) -> Item:
    """`x` as code outside the trace gets it: see `Value.public_form`."""
    if not isinstance(x, Value) or (out := type(x).public_form(x)) is x:
        return x
    if not is_value(out) and not _compat.valid_jaxtype(out):
        raise TypeError(
            f"{type(x).__name__}.public_form() returned {type(out).__name__}. It must "
            "return a Value or an array; `self`, to change nothing."
        )
    aval = aval or typeof(x)
    check_same_type(out, aval, x, "public_form")
    return _typed(out, aval, x)


def _typed(out: Any, aval: Aval | None, x: Item) -> Any:
    """What a hook made of `x`, as weak and as varying as the program took `x` to be."""
    if is_value(out) or not isinstance(aval, ShapedArray):
        return out
    if typeof(out).weak_type != aval.weak_type:
        out = jax.lax.convert_element_type_p.bind(
            out, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    return remember(_compat.vary(out, _compat.varying_axes(aval)), fact_of(x))


def predicate(x: Item, aval: ShapedArray) -> Array:
    """The plain array that decides a branch or a loop.

    JAX reads only true, false or an index from it, so nothing is lost by taking the
    leaf of a wrapper that refuses to materialise.
    """
    is_flag = not jnp.issubdtype(aval.dtype, jnp.inexact)
    if not (is_flag and is_custom(x) and wraps_one_array(x)):
        return dense(x, aval)
    array = unless_refused(lambda: dense(x, aval))
    return only_leaf(x) if array is None else array
