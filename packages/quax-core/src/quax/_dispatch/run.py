"""Running a function on a new trace."""

from collections.abc import Callable, Sequence
from typing import Any

from .._jax._compat import set_current_trace, trace_state
from .._state import LIFTING, setting
from .operation import Scope
from .trace import QuaxTrace
from .tracer import QuaxTracer


def run(
    scope: Scope,
    fn: Callable[..., Sequence[Any]],
    items: Sequence[Any],
    avals: Sequence[Any],
    *,
    defer: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Call a flat function on disguised items.

    Gives its results, and the type that the program gave each one that is a Value.
    A deferred result is materialised, unless `defer`.
    """
    trace = QuaxTrace(trace_state.trace, scope)
    with set_current_trace(trace), setting(LIFTING, scope.lifting):
        outs = fn(*map(trace.wrap, items, avals))
        outs = outs if defer else list(map(trace.undeferred, outs))
    types = [x.aval if isinstance(x, QuaxTracer) else None for x in outs]
    return list(map(trace.peek, outs)), types
