"""JAX's private `hypot`, which the derivatives of `hypot`, `atan2` and `abs` call.

From JAX 0.12 on it gives `(r, x / r, y / r)`, and guards against overflow by comparing
`x` and `y` with bare numbers, which a type with units refuses. It is no `jit`, so no
function rule can take it. Scaling both operands scales only `r`, so it runs on ratios.
"""

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._constants.facts import fact_of, is_fill
from .._constants.lazy import is_custom
from .._jax import _compat
from .._jax._compat import WrappedFun
from .._jax.jaxprs import close, keeping_results, stage
from .._state import sees_leaves
from .._values.base import is_static, materialise, typeof
from .._values.entries import wraps_one_array
from .._values.refusal import attempt
from .._values.value import Item


@sees_leaves
def on_ratios(
    trace: Any,
    fun: WrappedFun,
    args: Sequence[Any],
    call: Callable[[list[Array]], Sequence[Item]],
) -> list[Item] | NotImplementedType:
    """The results of a call of that `hypot`, or NotImplemented to run it as it is."""
    values = list(filter(is_custom, map(trace.peek, args)))
    are_simple = all(wraps_one_array(x) and typeof(x).size for x in values)
    if len(args) != 2 or not values or not are_simple:
        return NotImplemented
    with _compat.set_current_trace(trace.parent_trace):
        _, refusal = attempt(lambda: list(map(materialise, values)))
        if refusal is None:
            return NotImplemented
        ones = jax.tree.map(
            lambda x: x if is_static(x) else jnp.ones_like(x), values[0]
        )
    starts_with_r = _starts_with_r(fun, args)
    with _compat.set_current_trace(trace):
        scale = abs(trace.wrap(ones)[(0,) * ones.ndim])
        ratios = [x if is_fill(fact_of(x)) else x / scale for x in args]
        if any(is_custom(trace.peek(x)) for x in ratios):
            return NotImplemented
        first, *rest = call(ratios)
        return [first * scale if starts_with_r else first, *rest]


def _starts_with_r(fun: WrappedFun, args: Sequence[Any]) -> bool:
    """JAX may have pruned unused results. Only `r` is found without a division."""
    staged = stage(_compat.call_afresh(fun), list(map(typeof, args)))
    jaxpr = close(*staged)
    kept = [index == 0 for index in range(len(jaxpr.out_avals))]
    eqns = keeping_results(jaxpr, kept).jaxpr.eqns
    return all(eqn.primitive is not jax.lax.div_p for eqn in eqns)
