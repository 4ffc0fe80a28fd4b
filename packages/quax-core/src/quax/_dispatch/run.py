"""Running a function on a new trace."""

from collections.abc import Callable, Sequence
from typing import Any

from .._jax._compat import trace_state
from .._state import LIFTING, state
from .operation import Scope
from .trace import QuaxTrace
from .tracer import QuaxTracer


class running:
    """Run a block on a new trace in this scope, above the current one."""

    __slots__ = ("lifting", "outermost", "trace")

    def __init__(self, scope: Scope) -> None:
        self.trace = QuaxTrace(trace_state.trace, scope)

    def __enter__(self) -> QuaxTrace:
        self.outermost = state.facts is None
        if self.outermost:
            state.facts, state.consumed = {}, []
        self.lifting = LIFTING.swap_local(self.trace.scope.lifting)
        trace_state.set_trace(self.trace)
        return self.trace

    def __exit__(self, *_: object) -> None:
        trace_state.set_trace(self.trace.parent)
        LIFTING.set_local(self.lifting)
        if self.outermost and state.facts is not None:
            state.facts.clear()
            state.facts = None


def run(
    scope: Scope,
    fn: Callable[..., Sequence[Any]],
    items: Sequence[Any],
    avals: Sequence[Any],
    *,
    defer: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Call a flat function on disguised items; give its results, and the
    type that the program gave each one that is a Value.

    A deferred result is materialised, unless `defer`.
    """
    with running(scope) as trace:
        outs = fn(*map(trace.wrap, items, avals))
        outs = outs if defer else list(map(trace.settled, outs))
    types = [x.aval if isinstance(x, QuaxTracer) else None for x in outs]
    return list(map(trace.peek, outs)), types
