"""Tracing a sub-program again, as a function of its operands' leaves."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from .._dispatch.operation import Scope
from .._dispatch.run import run
from .._jax import _compat
from .._state import state
from .._values.leaves import leaves_of
from .cache import LRUCache
from .specs import OperandSpec, avals_of, build, specs_of

T = TypeVar("T")

VARIANTS = 64
"""How many traces of one sub-program are kept."""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function of arrays and Values, traced as a function of their leaves.

    Attributes:
        open_jaxpr: Takes the leaves of `inputs`, and has `consts` as constants.
        consumed: Where it consumes Values, for spotting dense gradients.
    """

    open_jaxpr: Any
    consts: list[Any]
    inputs: tuple[OperandSpec, ...]
    outputs: tuple[OperandSpec, ...]
    consumed: list[Any]
    variants: LRUCache = dataclasses.field(default_factory=lambda: LRUCache(VARIANTS))

    @functools.cached_property
    def jaxpr(self) -> _compat.ClosedJaxpr:
        """A jaxpr that takes `consts` and then the leaves."""
        return _compat.hoist_constants(self.open_jaxpr)

    @functools.cached_property
    def closed_jaxpr(self) -> _compat.ClosedJaxpr:
        """A jaxpr that holds `consts` itself, and takes only the leaves."""
        return _compat.closed(self.open_jaxpr, self.consts)

    @property
    def is_reusable(self) -> bool:
        """Whether it may outlive the transformations that are running now."""
        return not any(isinstance(const, _compat.Tracer) for const in self.consts)

    def __call__(self, *items: Any) -> list[Any]:
        leaves = _compat.evaluate(self.jaxpr, *self.consts, *leaves_of(items))
        return build(self.outputs, leaves)

    def then(self, key: Hashable, finish: Callable[[list[Any]], Any]) -> "Program":
        """This program with one more step on its results, which `key` identifies."""
        debug_info = self.open_jaxpr.debug_info.with_unknown_names()
        return self.variants.get(
            key, lambda: trace(lambda *xs: finish(self(*xs)), self.inputs, debug_info)
        )


def trace(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[OperandSpec],
    debug_info: Any = None,
) -> Program:
    """Trace a flat function of undisguised arrays and Values."""
    outputs: list[OperandSpec] = []

    def on_leaves(*leaves: Any) -> list[Any]:
        outs = fn(*build(inputs, leaves))
        outputs.extend(specs_of(outs))
        return leaves_of(outs)

    start = len(state.consumed)
    jaxpr, consts = _compat.stage(on_leaves, avals_of(inputs), debug_info)
    return Program(jaxpr, consts, tuple(inputs), tuple(outputs), state.consumed[start:])


def ask_about(spec: OperandSpec, question: Callable[[Any], T]) -> T:
    """A static answer about a value of this spec, which has no data yet."""
    answers: list[T] = []
    trace(lambda value: answers.append(question(value)) or [], [spec])
    return answers[0]


# Keyed weakly, and no entry refers to its key, so a dropped function's traces go too.
_programs: weakref.WeakKeyDictionary[Any, LRUCache] = weakref.WeakKeyDictionary()


def retrace(scope: Scope, jaxpr: Any, inputs: Sequence[OperandSpec]) -> Program:
    """Trace a jaxpr with its primitives dispatching on inputs of these specs."""
    closed = _compat.as_closed(jaxpr)
    inputs = tuple(
        OperandSpec.plain(aval, spec.fact) if spec.tree is None else spec
        for spec, aval in zip(inputs, closed.in_avals, strict=True)
    )

    def make() -> Program:
        # Function rules in an enclosing `quaxify` need an unchanged call's names.
        debug_info = closed.jaxpr.debug_info._replace(result_paths=None)
        if any(spec.tree is not None for spec in inputs):
            debug_info = debug_info.with_unknown_names()
        return trace(lambda *xs: interpret(scope, closed, xs), inputs, debug_info)

    if (cache := _programs.get(jaxpr)) is None:
        cache = _programs[jaxpr] = LRUCache(VARIANTS)
    key = (inputs, scope.lifting, scope.outer_held)
    program = cache.get(key, make, keep=lambda program: program.is_reusable)
    state.consumed += [c for c in program.consumed if c not in state.consumed]
    return program


def interpret(scope: Scope, jaxpr: Any, items: Sequence[Any]) -> list[Any]:
    """Run a jaxpr here and now, with its primitives dispatching."""
    closed = _compat.as_closed(jaxpr)
    evaluate = functools.partial(_compat.evaluate, closed)
    return run(scope, evaluate, items, closed.in_avals)[0]
