"""Finding out whether a Value's one leaf holds its entries.

If it does, the tangent of the Value is the same Value around the tangent of the leaf.
If the leaf holds their logarithms, say, that would give a wrong derivative. Usually
`materialise` tells the two apart. Of a type that refuses, we ask its `to_tangent` hook,
or else its rules: only a leaf that holds the entries is linear in sums and scalings.
"""

import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._constants.lazy import is_custom
from .._dispatch.operation import Scope
from .._dispatch.run import Flat, run
from .._jax._compat import ShapedArray
from .._jax.programs import is_linear
from .._state import LIFTING, enter, setting
from .._values.base import children, materialise, typeof
from .._values.entries import may_hold_entries, wraps_one_array
from .._values.refusal import attempt
from .._values.value import Value, needing_hook
from .cache import LRUCache
from .retrace import ask_about, trace
from .specs import OperandSpec

_answers = LRUCache(256)


def holds_entries(value: Value) -> bool:
    """Whether a Value's one leaf is shown to be its entries, or a multiple of them."""
    if not wraps_one_array(value):
        return False
    spec = OperandSpec.of(value).knowing(None)
    with setting(LIFTING, None):
        return _answers.get(spec, lambda: enter(ask_about, spec, _holds_entries))


def _holds_entries(value: Value) -> bool:
    if not may_hold_entries(value):
        return False
    _, refusal = attempt(lambda: materialise(value))
    dtype = typeof(value).dtype
    if refusal is None or not jnp.issubdtype(dtype, jnp.inexact):
        return True
    spec = OperandSpec.of(value)
    if type(value).to_tangent is not Value.to_tangent:
        tangent = lambda x, t: [type(x).to_tangent(x, t, cotangent=False)]
        inner = filter(is_custom, children(value))
        return _is_additive(tangent, spec) and all(map(holds_entries, inner))
    # A scaling shows more than a sum does: a leaf of differences adds up linearly too.
    products = operator.mul, lambda factor, x: x * factor
    answers = {_is_scaling(_by_rules(fn), spec, dtype) for fn in products} - {None}
    return all(answers) if answers else _is_additive(_by_rules(operator.add), spec)


def _by_rules(fn: Callable[[Array, Array], Array]) -> Flat:
    """A function of two arrays as one that dispatches on two items."""
    return lambda *xs: run(Scope(None), lambda a, b: [fn(a, b)], xs, [None, None])[0]


def _is_additive(fn: Flat, spec: OperandSpec) -> bool:
    """Whether a function of two Values is linear in their leaves together."""
    program, _ = attempt(lambda: trace(fn, [spec, spec]))
    return program is not None and is_linear(program.closed_jaxpr.jaxpr, [True, True])


def _is_scaling(fn: Flat, spec: OperandSpec, dtype: DTypeLike) -> bool | None:
    """Whether a function of a number and a Value is linear in each, if it runs."""
    scalar = OperandSpec.plain(ShapedArray((), dtype))
    program, _ = attempt(lambda: trace(fn, [scalar, spec]))
    if program is None:
        return None
    jaxpr = program.closed_jaxpr.jaxpr
    return is_linear(jaxpr, [True, False]) and is_linear(jaxpr, [False, True])


def check_default_hook(value: Value, hook: str) -> None:
    """Raise a type's refusal if a default tangent hook would take its leaf on trust."""
    for inner in filter(is_custom, children(value)):  # An outer hook may call theirs.
        check_default_hook(inner, hook)
    is_default = getattr(type(value), hook) is getattr(Value, hook)
    if is_default and not holds_entries(value) and may_hold_entries(value):
        remedy = "`to_tangent` and `from_tangent`, or a `mul` rule linear in its leaf"
        with needing_hook(value, remedy, "a derivative"):
            ask_about(OperandSpec.of(value), materialise)
