"""How facts pass from a primitive's operands to its results.

An inference takes the operands' facts, the operands and the primitive's parameters.
It must read each parameter that bears on the entries, and gives `None` when in doubt.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np

from .._jax import primitives
from .._jax._compat import Params, Primitive
from .._jax.hijax import is_ldexp
from .._jax.primitives import table
from .._state import state
from .._values.base import is_value, typeof
from .._values.leaves import skeleton
from .._values.value import Item
from .facts import (
    FILLS,
    NOT_FINITE,
    UNDECIDED,
    UNDEFINED,
    ZERO,
    ZERO_OR_NAN,
    Equality,
    Fact,
    decided,
    either,
    fact_of,
    is_fill,
    is_undecided,
    literal,
    possibly,
    remember,
)

Facts = Sequence[Fact]
Inference = Callable[[Facts, Sequence[Item], Params], Fact]


def infer(primitive: Primitive, args: Sequence[Item], params: Params) -> Fact:
    """The fact about a primitive's results."""
    if (inference := INFERENCES.get(primitive)) is None and not state.proposing:
        return None
    facts = list(map(fact_of, args))
    if state.proposing and any(map(is_undecided, facts)):
        return _propose(primitive, list(map(decided, facts)), args, params)
    if inference is None:
        return None
    if facts.count(None) == len(facts) and primitive not in primitives.COMPARISONS:
        return None
    return inference(facts, args, params)


def _propose(
    primitive: Primitive, facts: Facts, args: Sequence[Item], params: Params
) -> Fact:
    """The fact about a result while a loop's carry is of unknown type.

    It is undecided too, unless the primitive merges it with an array of a known type.
    In `solve(a, carry) + x` the solution is undecided, and the sum has the type of `x`.
    """
    inference = INFERENCES.get(primitive)
    fact = None if inference is None else inference(facts, args, params)
    if is_fill(fact):
        return (fact or ZERO) | UNDECIDED
    merges = primitive in _MERGING or primitive in primitives.CONTROL_FLOW
    return fact if merges or fact is not None else FILLS | UNDECIDED


def remember_results(outs: Sequence[Item], fact: Fact, args: Sequence[Item]) -> None:
    """Record what `infer` found. Only a new floating array can be undecided."""
    for x in outs:
        if not is_undecided(fact) or _is_new_and_inexact(x, args):
            remember(x, fact)


def _is_new_and_inexact(x: Item, args: Sequence[Item]) -> bool:
    return _has_dtype(x, jnp.inexact) and not any(x is y for y in args)


def _has_dtype(x: Item, kind: type) -> bool:
    return jnp.issubdtype(getattr(typeof(x), "dtype", bool), kind)


def _among(operands: slice) -> Inference:
    """Each entry of the result is an entry of one of these operands."""
    return lambda facts, args, params: functools.reduce(either, facts[operands])


def _only(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    return facts[0] if len(facts) == 1 else None


def _gather(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    modes = jax.lax.GatherScatterMode
    if params["mode"] in (modes.CLIP, modes.PROMISE_IN_BOUNDS):
        return facts[0]
    if params["mode"] != modes.FILL_OR_DROP or np.shape(params["fill_value"]):
        return None
    outside = literal(np.asarray(params["fill_value"]).item(), typeof(args[0]).dtype)
    return either(facts[0], outside)


def _scatter(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    return either(facts[0], facts[2]) if primitives.replaces_entries(params) else None


def _cast(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    (fact,), dtype = facts, params["new_dtype"]
    if not isinstance(fact, frozenset):
        return fact if dtype == np.bool_ else None  # An `Equality`, or nothing.
    if any(isinstance(value, complex) for value in fact):
        return None
    if jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(all="ignore"):
            cast = [complex(np.float64(value).astype(dtype)).real for value in fact]
        # An ordinary number that overflows or underflows is still no fill.
        if is_fill(possibly(cast)) != is_fill(fact):
            return None
    elif fact <= {0, 1} and not jnp.issubdtype(dtype, jax.dtypes.extended):
        cast = list(map(bool if dtype == np.bool_ else int, fact))
    else:
        return None
    return functools.reduce(either, (literal(x, dtype) for x in cast), UNDEFINED)


def _signed(fn: Callable[[float], float]) -> Inference:
    """`neg` or `abs`. Nothing is known if an integer overflows, as -(-128) may."""

    def inference(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
        (fact,) = facts
        if not isinstance(fact, frozenset):
            return None
        if is_fill(fact):
            return possibly(map(fn, fact))
        (value,) = fact
        is_real = type(value) in (int, float)
        return literal(fn(value), typeof(args[0]).dtype) if is_real else None

    return inference


def _sum(operands: slice) -> Inference:
    """Each entry of the result is a sum of entries of these operands."""

    def inference(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
        fact = functools.reduce(either, facts[operands])
        if not isinstance(fact, frozenset) or not fact <= FILLS:
            return None
        return (fact | ZERO) if fact <= ZERO_OR_NAN else FILLS

    return inference


def _scaled(fill: Fact, factor: Fact, is_complex: bool) -> Fact:
    """The values that a fill can have once multiplied or divided by any array."""
    if not isinstance(fill, frozenset) or not fill <= FILLS:
        return None
    if not fill <= ZERO_OR_NAN:
        # inf * (1 + 1j) is none of the fills.
        return None if is_complex else NOT_FINITE | (fill & ZERO)
    ordinary = isinstance(factor, frozenset) and not factor <= FILLS
    return (fill | ZERO) if ordinary else ZERO_OR_NAN


def _product(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    a, b = facts
    if a == b == ZERO:
        return ZERO
    if not (is_fill(a) or is_fill(b)):
        return None
    is_complex = any(_has_dtype(x, jnp.complexfloating) for x in args)
    fact = _scaled(a, b, is_complex) or _scaled(b, a, is_complex)
    if 0 in typeof(args[0]).shape:
        return either(fact, ZERO)  # A sum of no products.
    if not _may_cast(args, params):
        return fact
    # In a narrower dtype the other factor may be infinite; in an integer, anything.
    dtype = params.get("out_dtype") or params.get("preferred_element_type")
    is_integer = dtype is not None and not jnp.issubdtype(dtype, jnp.inexact)
    if is_integer and _has_dtype(args[0], jnp.inexact):
        return None
    return either(fact, ZERO_OR_NAN)


def _may_cast(args: Sequence[Item], params: Params) -> bool:
    """Whether a product is computed in a dtype that may not hold its operands."""
    dtype = params.get("out_dtype") or params.get("preferred_element_type")
    algorithms = jax.lax.DotAlgorithm, jax.lax.DotAlgorithmPreset
    if isinstance(params.get("precision"), algorithms):
        return True
    return dtype is not None and not all(
        np.can_cast(typeof(x).dtype, dtype) for x in args
    )


def _quotient(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    if not _has_dtype(args[0], jnp.inexact):
        return None  # Integer division by zero gives -1.
    return _scaled(facts[0], facts[1], _has_dtype(args[0], jnp.complexfloating))


def _arithmetic(fn: Callable[[float, float], float], on_fills: Inference) -> Inference:
    """Fold two ordinary float literals, as in the exponent of a power's derivative."""

    def inference(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
        a, b = facts
        if is_fill(a) or is_fill(b):
            return on_fills(facts, args, params)
        if not isinstance(a, frozenset) or not isinstance(b, frozenset):
            return None
        dtype = typeof(args[0]).dtype
        is_cast = params.get("out_dtype") not in (None, dtype)
        if is_cast or not _has_dtype(args[0], jnp.floating):
            return None
        (x,), (y,) = a, b
        with np.errstate(all="ignore"):
            fact = literal(float(fn(dtype.type(x), dtype.type(y))), dtype)
        return None if is_fill(fact) and fn(x, y) != 0 else fact

    return inference


def _zero_preserving(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    """A function such as `sqrt` or `real`, which takes fills to fills and 0 to 0."""
    if params.get("y", 1) <= 0:
        return None
    fact = _sum(_ALL)(facts, args, params)
    is_complex = len(args) == 2 or _has_dtype(args[0], jnp.complexfloating)
    return None if is_complex and fact == FILLS else fact


def _hijax(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    scales = is_ldexp(params["_prim"])
    return _sum(slice(1))(facts, args, params) if scales else None


def _extremum(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
    # Of no integers at all, the largest is the smallest that the dtype holds.
    is_empty = 0 in typeof(args[0]).shape
    return FILLS if is_fill(facts[0]) and not is_empty else None


def _comparison(equal: bool) -> Inference:
    def inference(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
        if any(map(is_value, args)):
            left, right = map(skeleton, args)
            return Equality(equal, (left, right))
        held = [
            np.asarray(*fact).astype(typeof(x).dtype)
            for fact, x in zip(facts, args)
            if isinstance(fact, frozenset) and len(fact) == 1
        ]
        if len(held) < 2:
            return None
        return frozenset({bool(held[0] == held[1]) == equal})

    return inference


def _joined_tests(equal: bool) -> Inference:
    """`or` of two `==`, or `and` of two `!=`; or one operand that settles it."""

    def inference(facts: Facts, args: Sequence[Item], params: Params) -> Fact:
        if _has_dtype(args[0], np.bool_) and {equal} in facts:
            return frozenset({equal})
        alike = all(isinstance(x, Equality) and x.equal == equal for x in facts)
        return facts[0] if alike else None

    return inference


_ALL = slice(None)
_BUFFER_AND_UPDATE = slice(0, 3, 2)

_MERGING: dict[Primitive, Inference] = {
    **table(_among(_ALL), "concatenate", "max", "min", "pad", "stack"),
    **table(_among(slice(1, None)), "select_n"),
    **table(_among(slice(2)), "dynamic_update_slice"),
    **table(_among(_BUFFER_AND_UPDATE), "scatter-max", "scatter-min"),
    **table(_scatter, "scatter"),
    **table(_sum(_BUFFER_AND_UPDATE), "scatter-add", "scatter-sub"),
    **table(_sum(_ALL), "add_any"),
    **table(_arithmetic(operator.add, _sum(_ALL)), "add"),
    **table(_arithmetic(operator.sub, _sum(_ALL)), "sub"),
    eqxi.select_if_vmap_p: _among(slice(1, 3)),
    eqxi.maybe_set_p: _among(slice(1, 3)),
}
"""The primitives whose operands share a unit, which a fill takes from the rest."""

INFERENCES: dict[Primitive, Inference] = {
    **_MERGING,
    **dict.fromkeys(
        primitives.REARRANGING | primitives.IDENTITIES | primitives.PLACING,
        _among(slice(1)),
    ),
    **table(_only, "device_put", "optimization_barrier"),
    **table(_sum(_ALL), "cumsum", "reduce_sum"),
    **table(_arithmetic(operator.mul, _product), "mul"),
    **table(_arithmetic(operator.truediv, _quotient), "div"),
    **table(_product, "dot_general"),
    **table(_zero_preserving, "complex", "conj", "imag", "integer_pow", "real"),
    **table(_zero_preserving, "sqrt", "square"),
    **table(_hijax, "call_hi_primitive"),
    **table(_extremum, "reduce_max", "reduce_min"),
    **table(_signed(operator.neg), "neg"),
    **table(_signed(abs), "abs"),
    **table(_gather, "gather"),
    **table(_cast, "convert_element_type"),
    **table(_comparison(True), "eq"),
    **table(_comparison(False), "ne"),
    **table(_joined_tests(True), "or"),
    **table(_joined_tests(False), "and"),
}
