"""Refusing a plain array that is as large as a huge sparse operand would be.

In `A * (H @ H.T)` nothing materialises `A`, so its type is never asked, and yet the
program takes as much memory as if it had been. So we note the size of each Value that
has a `dense_budget`, and look at the plain results that follow.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from .._constants import lazy
from .._constants.recipes import are_constants
from .._errors import source_line
from .._jax import _compat, primitives
from .._jax._compat import Primitive
from .._jax.context import is_staging
from .._state import WATCHING, state
from .._values.base import is_value
from .._values.value import Item, Value
from .._values.watch import PlainArray, mark_p
from .operation import Dispatch, Operation, Results
from .tracer import QuaxTracer

T = TypeVar("T")


class Budget(NamedTuple):
    """What a huge Value of `size` elements has told us."""

    kind: type
    size: int
    limit: float
    remedy: str


def note_size(x: Value, aval: Any) -> None:
    """From now on, watch for plain arrays of this Value's size, if it is huge."""
    if (answer := type(x).dense_budget(x)) is None or state.known is None:
        return
    size = math.prod(aval.shape)
    if type(size) is not int:
        return
    # A boolean adjacency matrix meets arrays of floats.
    if size * max(aval.dtype.itemsize, 4) > answer[0]:
        state.budgets[Budget(type(x), size, *answer)] = None
    elif size >= lazy.LAZY_SIZE:  # Nothing is refused, but broadcasts stay lazy.
        state.budgets[Budget(type(x), size, math.inf, "")] = None


def guarding(apply: Dispatch) -> Dispatch:
    """Wrap the trace's application of one primitive."""

    def guarded(op: Operation) -> Results:
        out = apply(op)
        if not isinstance(out, list | tuple):
            return _checked(op.primitive, op.items, out)
        return [_checked(op.primitive, op.items, x) for x in out]

    return guarded


def check_ahead(name: str, avals: Callable[[], Sequence[Any]]) -> None:
    """In eager code, refuse arrays of these types before they are allocated."""
    if any(b.limit < math.inf for b in state.budgets) and not is_staging():
        for aval in avals():
            checked_array(aval, name)


def checked_array(x: T, name: str) -> T:
    """An array that was built outside any primitive's dispatch."""
    budget = next((b for b in state.budgets if _is_over(x, b)), None)
    return x if budget is None else _report(x, _entry(x, budget, name), budget)


def _is_over(x: Any, budget: Budget) -> bool:
    """Whether `x` is a plain array of most of the Value's size, or a multiple of it."""
    if isinstance(x, QuaxTracer) or is_value(x):
        return False
    if type(size := getattr(x, "size", None)) is not int:
        return False
    alike = budget.size // 2 < size < budget.size or not size % budget.size
    return alike and size * x.dtype.itemsize > budget.limit


def _checked(primitive: Primitive, items: Sequence[Item], out: Any) -> Any:
    budget = next((b for b in state.budgets if _is_over(out, b)), None)
    if budget is None:
        return out
    if is_staging() and primitive in _FUSED:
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
    """Raise; or, under `explain`, mark the array for it."""
    if (watch := WATCHING.value) is not None and not watch.strict:
        return mark_p.bind(x, entry=entry)
    if state.probing:
        return x
    raise ValueError(
        f"{entry}. That is {entry.bytes / 1e9:.3g} GB, and the limit for a dense "
        f"{budget.kind.__name__} is {budget.limit:,} bytes. {budget.remedy}."
    )


# An identity that reports its cotangent, if `grad` ever asks for one.
_costly_backwards_p = primitives.identity("quax_costly_backwards")
ad.primitive_jvps[_costly_backwards_p] = lambda xs, ts, **params: (
    xs[0],
    _costly_backwards_p.bind(ts[0], **params),
)
ad.primitive_transposes[_costly_backwards_p] = lambda ct, _, **params: [
    ct if type(ct) is _compat.Zero else _report(ct, **params)
]
