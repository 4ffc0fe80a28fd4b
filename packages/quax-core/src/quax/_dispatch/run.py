"""Running a function on a new trace."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .._jax._compat import trace_state
from .._state import LIFTING, state
from .operation import Scope
from .trace import QuaxTrace
from .tracer import QuaxTracer

_FRAMES = 32
"""More than the Python frames that Quax adds to JAX's for one level of nesting."""
_SHALLOW = 4
"""How many levels must fit within Python's limit on recursion as it is."""
_limit_lock = threading.Lock()


class running:
    """Run a block on a trace above the current one. Use it only within `enter`."""

    __slots__ = ("lifting", "trace")

    def __init__(self, trace: QuaxTrace) -> None:
        self.trace = trace

    def __enter__(self) -> None:
        state.depth += 1
        if state.depth > _SHALLOW:
            _raise_recursion_limit(_FRAMES)
        self.lifting = LIFTING.swap_local(self.trace.scope.lifting)
        trace_state.set_trace(self.trace)

    def __exit__(self, *_: object) -> None:
        trace_state.set_trace(self.trace.parent_trace)
        LIFTING.set_local(self.lifting)
        if state.depth > _SHALLOW:
            _raise_recursion_limit(-_FRAMES)
        state.depth -= 1


def _raise_recursion_limit(frames: int) -> None:
    """Allow for Quax's own frames, so that programs nest as deep as in plain JAX."""
    with _limit_lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + frames)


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
    with running(trace):
        outs = fn(*map(trace.wrap, items, avals))
        outs = outs if defer else list(map(trace.undeferred, outs))
    types = [x.aval if isinstance(x, QuaxTracer) else None for x in outs]
    return list(map(trace.peek, outs)), types
