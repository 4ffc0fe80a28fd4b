"""Where JAX is now: under which traces, and at which line of the program."""

from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import jax

from ._compat import Traceback as Traceback
from ._compat import pe, source_info_util, trace_state

Frame = source_info_util.Frame
is_user_file = source_info_util.is_user_filename


def user_context(default: object) -> Any:
    """A thread-local in every JAX cache key, with `swap_local` and `set_local`."""
    return jax.make_user_context(default)._obj


def is_staging() -> bool:
    """Whether operations now go into a jaxpr, rather than running one by one."""
    trace = trace_state.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def scan_depth() -> int:
    """How many bodies of `lax.scan`, `lax.map` or `lax.fori_loop` are being traced.

    A rule may depend on it, since Quax traces a sub-program again at each depth. JAX
    does not, so a `jit` around `quaxify` keeps the depth of its first call.
    """
    depth, trace = 0, trace_state.trace
    while trace is not None:
        if isinstance(trace, pe.DynamicJaxprTrace):
            info = trace.frame.debug_info
            if info is not None and info.traced_for in ("scan", "fori_loop"):
                depth += 1
        trace = getattr(trace, "parent_trace", None)
    return depth


def is_transposing() -> bool:
    """Whether the current operation was made by a backward pass."""
    return any(
        isinstance(entry, source_info_util.Transform) and entry.name == "transpose"
        for entry in source_info_util.current_name_stack().stack
    )


def current_traceback() -> Traceback | None:
    """JAX's record of the current operation's origin; one object for each equation."""
    return source_info_util.current().traceback


def frames_outside_jax(traceback: Traceback | None) -> Iterator[Frame]:
    """The frames of a traceback that lie outside JAX, innermost first."""
    return source_info_util.user_frames(traceback)


def calling_code() -> Sequence[CodeType]:
    """The code of each function that led to the current operation, innermost first."""
    traceback = current_traceback()
    return () if traceback is None else traceback.raw_frames()[0]
