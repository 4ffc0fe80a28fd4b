"""How facts pass from a primitive's operands to its results."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np

from .._jax import _compat, primitives
from .._values.leaves import skeleton
from .._values.value import is_value
from .facts import (
    FILLS,
    NAN,
    ZERO,
    ZERO_OR_NAN,
    Equality,
    Fact,
    either,
    is_fill,
    known,
    possibly,
)

Inference = Callable[[Sequence[Any], dict[str, Any]], Fact]


def _among(operands: slice) -> Inference:
    def infer(args: Sequence[Any], params: dict[str, Any]) -> Fact:
        chosen = args[operands]
        if (first := known(chosen[0])) is None:
            return None
        return functools.reduce(either, map(known, chosen[1:]), first)

    return infer


def _only(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    return known(args[0]) if len(args) == 1 else None


def _gather(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    fact = known(args[0])
    if fact is None or params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return fact
    return either(fact, possibly([params["fill_value"]]))


def _cast(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    fact, dtype = known(args[0]), params["new_dtype"]
    if not isinstance(fact, frozenset):
        return fact if dtype == np.bool_ else None
    if not jnp.issubdtype(dtype, jnp.inexact):
        return fact if fact <= {0, 1} else None
    if any(isinstance(value, complex) for value in fact):
        return None
    with np.errstate(all="ignore"):
        cast = [complex(np.float64(value).astype(dtype)).real for value in fact]
    # An ordinary number that overflows or underflows is still no fill.
    return None if is_fill(possibly(cast)) != is_fill(fact) else possibly(cast)


def _signed(fn: Callable[[Any], Any]) -> Inference:
    def infer(args: Sequence[Any], params: dict[str, Any]) -> Fact:
        fact = known(args[0])
        if not isinstance(fact, frozenset):
            return None
        exact = is_fill(fact) or all(type(value) is float for value in fact)
        return possibly(map(fn, fact)) if exact else None

    return infer


def _sum(operands: slice) -> Inference:
    def infer(args: Sequence[Any], params: dict[str, Any]) -> Fact:
        fact = _among(operands)(args, params)
        if not isinstance(fact, frozenset) or not fact <= FILLS:
            return None
        return (fact | ZERO) if fact <= ZERO_OR_NAN else FILLS

    return infer


def _scaled(fill: Fact, factor: Fact) -> Fact:
    """A fill times, or over, anything at all."""
    if not isinstance(fill, frozenset) or not fill <= FILLS:
        return None
    if not fill <= ZERO_OR_NAN:
        return FILLS
    ordinary = isinstance(factor, frozenset) and not factor <= FILLS
    return (fill | ZERO) if ordinary else ZERO_OR_NAN


def _product(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    a, b = known(args[0]), known(args[1])
    if a is None and b is None:
        return None
    return ZERO if a == b == ZERO else _scaled(a, b) or _scaled(b, a)


def _quotient(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    if (numerator := known(args[0])) is None:
        return None
    # Integer division by zero gives -1.
    floating = jnp.issubdtype(_dtype(args[0]), jnp.inexact)
    return _scaled(numerator, known(args[1])) if floating else None


def _arithmetic(fn: Callable[[Any, Any], Any], otherwise: Inference) -> Inference:
    """Fold two ordinary float literals, as in the exponent of a power's derivative."""

    def infer(args: Sequence[Any], params: dict[str, Any]) -> Fact:
        a, b = known(args[0]), known(args[1])
        if a is None and b is None:
            return None
        if is_fill(a) or is_fill(b):
            return otherwise(args, params)
        if not isinstance(a, frozenset) or not isinstance(b, frozenset):
            return None
        if not jnp.issubdtype(dtype := _dtype(args[0]), jnp.floating):
            return None
        (x,), (y,) = a, b
        with np.errstate(all="ignore"):
            fact = possibly([float(fn(dtype.type(x), dtype.type(y)))])
        return None if is_fill(fact) and fn(x, y) != 0 else fact

    return infer


def _zero_preserving(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    """A function of fills that is zero at zero, and scales by a power."""
    fact = _sum(_ALL)(args, params)
    return fact if params.get("y", 1) > 0 else None


def _hijax(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    scales = type(params["_prim"]).__qualname__ == "Ldexp"
    return _sum(slice(1))(args, params) if scales else None


def _extremum(args: Sequence[Any], params: dict[str, Any]) -> Fact:
    return FILLS if is_fill(known(args[0])) else None


def _comparison(equal: bool) -> Inference:
    def infer(args: Sequence[Any], params: dict[str, Any]) -> Fact:
        if not any(map(is_value, args)):
            return None
        left, right = map(skeleton, args)
        return Equality(equal, (left, right))

    return infer


def _dtype(x: Any) -> Any:
    return (x.aval() if is_value(x) else _compat.typeof(x)).dtype


def _family(infer: Inference, *names: str) -> dict[_compat.Primitive, Inference]:
    return dict.fromkeys(primitives.named(*names), infer)


_ALL = slice(None)
_BUFFER_AND_UPDATE = slice(0, 3, 2)

INFERENCES: dict[_compat.Primitive, Inference] = {
    **dict.fromkeys(
        primitives.REARRANGING | primitives.IDENTITIES | primitives.PLACING,
        _among(slice(1)),
    ),
    **_family(_only, "device_put", "optimization_barrier"),
    **_family(_among(_ALL), "concatenate", "max", "min", "pad", "stack"),
    **_family(_among(slice(1, None)), "select_n"),
    **_family(_among(slice(2)), "dynamic_update_slice"),
    **_family(_among(_BUFFER_AND_UPDATE), "scatter", "scatter-max", "scatter-min"),
    **_family(_sum(_ALL), "add_any", "cumsum", "reduce_sum"),
    **_family(_arithmetic(operator.add, _sum(_ALL)), "add"),
    **_family(_arithmetic(operator.sub, _sum(_ALL)), "sub"),
    **_family(_arithmetic(operator.mul, _product), "mul"),
    **_family(_arithmetic(operator.truediv, _quotient), "div"),
    **_family(_zero_preserving, "complex", "conj", "imag", "integer_pow", "real"),
    **_family(_zero_preserving, "sqrt", "square"),
    **_family(_hijax, "call_hi_primitive"),
    **_family(_sum(_BUFFER_AND_UPDATE), "scatter-add", "scatter-sub"),
    **_family(_product, "dot_general"),
    **_family(_extremum, "reduce_max", "reduce_min"),
    **_family(_signed(lambda value: NAN if value is NAN else -value), "neg"),
    **_family(_signed(abs), "abs"),
    **_family(_gather, "gather"),
    **_family(_cast, "convert_element_type"),
    **_family(_comparison(True), "eq"),
    **_family(_comparison(False), "ne"),
    eqxi.select_if_vmap_p: _among(slice(1, 3)),
    eqxi.maybe_set_p: _among(slice(1, 3)),
}
