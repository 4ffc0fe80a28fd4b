"""Running a function on a new trace."""

from collections.abc import Callable, Sequence

from .._jax._compat import Aval, set_current_trace, trace_state
from .._state import LIFTING, setting
from .._values.value import Item
from .operation import Scope
from .trace import QuaxTrace
from .tracer import QuaxTracer

Flat = Callable[..., Sequence[Item]]
"""A function from positional arrays or Values to a list of them, with no pytrees."""


def run(
    scope: Scope,
    fn: Flat,
    items: Sequence[Item],
    avals: Sequence[Aval | None],
    *,
    defer: bool = False,
) -> tuple[list[Item], list[Aval | None]]:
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
