"""The thread-local state of a running `quaxify`."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ._jax import _compat
from ._jax.context import user_context

P = ParamSpec("P")
T = TypeVar("T")


class Lifting(NamedTuple):
    """How a Value that is closed over, or built in quaxified code, joins the trace.

    Attributes:
        held: The types that `filter_spec` holds back, which do not join it.
        lift: Turns a Value into a tracer.
        whole: Whether JAX's flattening of a Value lifts it, or gives its leaves.
    """

    held: frozenset[type]
    lift: Callable[[Any], Any]
    whole: bool = True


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
LIFTING = user_context(None)
# A `Watch`, or None.
WATCHING = user_context(None)


class _State(threading.local):
    operation: str | None = None
    """The primitive being dispatched. The hot path sets it only while watching."""
    line: str | None = None
    """The user's line, where it is not the one that is running now."""
    materialising: bool = False
    """Whether a Value's `materialise` is running, and has been reported."""
    transposing: bool = False
    """Whether the operation being watched is part of a backward pass."""
    proposing: bool = False
    """Whether a loop's body is being traced only to propose a type for its carry."""
    flattened_whole: int = 0
    """A count of the Values that JAX's flattening has lifted."""
    probing: bool = False
    """Whether a backward rule is being traced only to see what it reads."""

    # These last as long as the outermost call of `enter`.
    known: dict[int, Any] | None = None
    """By the `id` of an array or a Value, its `Knowledge`."""
    refusals: dict[Hashable, Exception]
    """The error from each sub-program that could not be traced."""
    uses: dict[Any, None]
    """While watching: each operation that has consumed an array or a Value."""
    budgets: dict[Any, None] = {}
    """The size of each huge Value so far that has a `dense_budget`."""


state = _State()
_CONTEXTS = LIFTING, WATCHING, _compat.disable_jit


def enter(fn: Callable[..., T], *args: object) -> T:
    """Call a function that dispatches on Values. Every way into Quax comes here.

    The outermost call makes the tables of `state`, and afterwards puts back all that
    Quax may have set. It also turns off JAX's upgrade flags, which change how a loop
    or a custom derivative is written in a jaxpr, but not what it computes.
    """
    if state.known is not None:
        return fn(*args)
    upgrades = [flag for flag in _compat.UPGRADES if flag.value]
    contexts = [(c, c.get_local()) for c in (*_CONTEXTS, *upgrades)]
    trace, fields = _compat.trace_state.trace, vars(state)
    saved = fields.copy()
    tables = {"known": {}, "refusals": {}}

    def restore() -> None:
        _compat.trace_state.set_trace(trace)
        for context, value in contexts:
            context.set_local(value)
        fields.clear()
        fields.update(saved)
        for table in tables.values():
            table.clear()

    # Ctrl-C can strike between any two lines, including those of a `finally`. So
    # nothing is set before the `try`, and an interrupted `restore` runs again.
    try:
        fields.update(tables, uses={}, budgets={})
        for flag in upgrades:
            flag.set_local(False)
        out = fn(*args)
        restore()
    except BaseException:
        restore()
        raise
    return out


# This and the blocks below are classes. A generator that Ctrl-C leaves suspended runs
# its `finally` when it is collected, which would bring back a long outdated value.
class setting:
    """Set `LIFTING` or `WATCHING` for a block."""

    def __init__(self, context: Any, value: object) -> None:
        self.context, self.value = context, value

    def __enter__(self) -> None:
        self.previous = self.context.swap_local(self.value)

    def __exit__(self, *_: object) -> None:
        self.context.set_local(self.previous)


class changed:
    """Set some fields of `state` for a block."""

    def __init__(self, **fields: object) -> None:
        self.fields = fields

    def __enter__(self) -> None:
        self.previous = {name: getattr(state, name) for name in self.fields}
        vars(state).update(self.fields)

    def __exit__(self, *_: object) -> None:
        vars(state).update(self.previous)


def sees_leaves(fn: Callable[P, T]) -> Callable[P, T]:
    """Let a function take Values apart as pytrees, even if quaxified code calls it.

    There JAX otherwise sees a Value as one array. Rules, and a type's own methods and
    properties, see its leaves without this. It cannot reach into an argument of
    `quaxify`, which is disguised already.

    Examples:
        >>> import jax, jax.numpy as jnp, quax
        >>> from quax.examples.interval import Interval
        >>> x = Interval(jnp.zeros(2), jnp.ones(2))
        >>> count = lambda: len(jax.tree.leaves(x))
        >>> quax.quaxify(count)(), quax.quaxify(quax.sees_leaves(count))()
        (1, 2)
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        lifting = LIFTING.value
        if lifting is None or not lifting.whole:
            return fn(*args, **kwargs)
        with setting(LIFTING, lifting._replace(whole=False)):
            return fn(*args, **kwargs)

    return call
