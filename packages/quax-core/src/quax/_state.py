"""The thread-local state of a running `quaxify`."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._jax import _compat


class Lifting(NamedTuple):
    """How a Value that is closed over, or built in quaxified code, joins the trace.

    Attributes:
        held: The types that `filter_spec` holds back, which do not join it.
        lift: Turns a Value into a tracer.
    """

    held: frozenset[type]
    lift: Callable[[Any], Any]


@dataclasses.dataclass(eq=False)
class Watch:
    """A `strict` block, or one run of `explain`.

    Attributes:
        observe: Wraps the trace's application of a primitive.
        saw_quaxify: Whether the function being explained calls `quaxify` itself.
    """

    strict: bool
    observe: Callable[[Callable[..., Any]], Callable[..., Any]]
    saw_quaxify: bool = False


# Both are part of JAX's cache keys, since they change what a function traces to.
# A `Lifting` in quaxified code. None outside it, and inside rules.
LIFTING = _compat.user_context(None)
# A `Watch`, or None.
WATCHING = _compat.user_context(None)


class _State(threading.local):
    operation: str | None = None
    """The primitive being dispatched. The hot path sets it only while watching."""
    line: str | None = None
    """The user's line, where it is not the one that is running now."""
    materialising: bool = False
    transposing: bool = False
    facts: dict[int, tuple[Any, Any]] | None = None

    def __init__(self) -> None:
        self.consumed: list[Any] = []


state = _State()


@contextlib.contextmanager
def setting(context: Any, value: Any) -> Iterator[None]:
    """Set `LIFTING` or `WATCHING` for a block."""
    previous = context.swap_local(value)
    try:
        yield
    finally:
        context.set_local(previous)
