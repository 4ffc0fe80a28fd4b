"""Warning of a plain array that is as large as a huge sparse operand would be.

In `A * (H @ H.T)` nothing materialises `A`, so its type is never asked, and yet the
program takes as much memory as if it had been. So we note the size of each Value that
is over its `dense_budget`, and look at the plain results that follow.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from .._constants.recipes import are_constants
from .._errors import source_line
from .._jax import _compat, primitives
from .._state import WATCHING, state
from .._values.value import Value
from .._values.watch import PlainArray, mark_p
from .operation import Operation
from .tracer import QuaxTracer


class Budget(NamedTuple):
    """What a Value of `size` elements, which is over its own limit, has told us."""

    kind: type
    size: int
    limit: int
    remedy: str


def note_size(x: Value, aval: Any) -> None:
    """From now on, warn of plain arrays of this Value's size, if it is huge."""
    if (answer := type(x).dense_budget(x)) is None or state.known is None:
        return
    size = math.prod(aval.shape)
    # A boolean adjacency matrix meets arrays of floats.
    if type(size) is int and size * max(aval.dtype.itemsize, 4) > answer[0]:
        state.budgets[Budget(type(x), size, *answer)] = None


def guarding(apply: Callable[[Operation], Any]) -> Callable[[Operation], Any]:
    """Wrap the trace's application of one primitive."""

    def guarded(op: Operation) -> Any:
        out = apply(op)
        if not op.primitive.multiple_results:
            return _checked(op.primitive, op.items, out)
        return [_checked(op.primitive, op.items, x) for x in out]

    return guarded


def checked_array(x: Any, name: str) -> Any:
    """An array that was built outside any primitive's dispatch."""
    budget = next((b for b in state.budgets if _is_over(x, b)), None)
    return x if budget is None else _report(x, _entry(x, budget, name), budget)


def _is_over(x: Any, budget: Budget) -> bool:
    """Whether `x` is a plain array of most of the Value's size, or a multiple of it."""
    if isinstance(x, QuaxTracer) or type(size := getattr(x, "size", None)) is not int:
        return False
    alike = budget.size // 2 < size < budget.size or not size % budget.size
    return alike and size * x.dtype.itemsize > budget.limit


def _checked(primitive: _compat.Primitive, items: Sequence[Any], out: Any) -> Any:
    budget = next((b for b in state.budgets if _is_over(out, b)), None)
    if budget is None:
        return out
    if _compat.is_staging() and primitive in _FUSED:
        # XLA works out a mask, such as that of `triu`, only where it is read. It does
        # so for a broadcast too, but not for the broadcast's cotangent.
        if not jnp.issubdtype(out.dtype, jnp.inexact) or are_constants(items):
            return out
        if primitive is jax.lax.broadcast_in_dim_p:
            entry = _entry(out, budget, primitive.name)._replace(gradient=True)
            return _costly_backwards_p.bind(out, entry=entry, budget=budget)
        if primitive not in primitives.ELEMENTWISE:
            return out
    return _report(out, _entry(out, budget, primitive.name), budget)


# Control flow is here because its sub-programs have been checked step by step.
_FUSED = primitives.named("iota").union(
    primitives.CONTROL_FLOW,
    primitives.ELEMENTWISE,
    primitives.IDENTITIES,
    primitives.MOVING,
    primitives.REARRANGING,
)


def _entry(x: Any, budget: Budget, name: str) -> PlainArray:
    return PlainArray(budget.kind, name, x.size * x.dtype.itemsize, source_line())


def _report(x: Any, entry: PlainArray, budget: Budget) -> Any:
    """Warn, once for each line; or, under `explain`, mark the array for it."""
    if (watch := WATCHING.value) is not None and not watch.strict:
        return mark_p.bind(x, entry=entry)
    warned = set() if state.known is None else state.warned
    line = entry.source.partition(", in ")[0]  # The user's, without the library's.
    if not state.probing and line not in warned:
        warned.add(line)
        warnings.warn(
            f"{entry}. That is {entry.bytes / 1e9:.3g} GB, and the limit for a dense "
            f"{budget.kind.__name__} is {budget.limit:,} bytes. {budget.remedy}.",
            stacklevel=1,
        )
    return x


# An identity that reports its cotangent, if `grad` ever asks for one.
_costly_backwards_p = primitives.identity("quax_costly_backwards")
ad.primitive_jvps[_costly_backwards_p] = lambda xs, ts, **params: (
    xs[0],
    _costly_backwards_p.bind(ts[0], **params),
)
ad.primitive_transposes[_costly_backwards_p] = lambda ct, _, **params: [
    ct if type(ct) is _compat.Zero else _report(ct, **params)
]
