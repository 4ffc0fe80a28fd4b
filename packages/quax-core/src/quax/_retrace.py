"""Tracing a sub-program again, as a function of its operands' leaves."""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from . import _compat
from ._context import state
from ._forms import Form, avals_of, build, forms_of, leaves_of
from ._operation import Scope
from ._registry import generation
from ._run import run

T = TypeVar("T")

VARIANTS = 64
"""How many traces of one sub-program are kept."""


class Recent:
    """A small cache that forgets what was least recently used."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, Any] = (
            collections.OrderedDict()
        )
        self._lock = threading.RLock()

    def get(
        self,
        key: Hashable,
        make: Callable[[], T],
        keep: Callable[[T], bool] | None = None,
    ) -> T:
        """The entry for `key` under the current rules and JAX settings."""
        key = (key, generation(), _compat.trace_context())
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        entry = make()
        if keep is None or keep(entry):
            with self._lock:
                self._entries[key] = entry
                if len(self._entries) > self._size:
                    self._entries.popitem(last=False)
        return entry


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function of arrays and Values, traced as a function of their leaves.

    Attributes:
        open_jaxpr: Takes the leaves of `inputs`, and has `consts` as constants.
        consumed: Where it consumes Values, for spotting dense gradients.
    """

    open_jaxpr: Any
    consts: list[Any]
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    consumed: list[Any]
    variants: Recent = dataclasses.field(default_factory=lambda: Recent(VARIANTS))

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
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Form], debug_info: Any = None
) -> Program:
    """Trace a flat function of undisguised arrays and Values."""
    outputs: list[Form] = []

    def on_leaves(*leaves: Any) -> list[Any]:
        outs = fn(*build(inputs, leaves))
        outputs.extend(forms_of(outs))
        return leaves_of(outs)

    start = len(state.consumed)
    jaxpr, consts = _compat.stage(on_leaves, avals_of(inputs), debug_info)
    return Program(jaxpr, consts, tuple(inputs), tuple(outputs), state.consumed[start:])


def ask_of(form: Form, question: Callable[[Any], T]) -> T:
    """A static answer about a value of this form, which has no data yet."""
    answers: list[T] = []
    trace(lambda value: answers.append(question(value)) or [], [form])
    return answers[0]


# Keyed weakly, and no entry refers to its key, so a dropped function's traces go too.
_programs: weakref.WeakKeyDictionary[Any, Recent] = weakref.WeakKeyDictionary()


def retrace(scope: Scope, jaxpr: Any, inputs: Sequence[Form]) -> Program:
    """Trace a jaxpr with its primitives dispatching on inputs of these forms."""
    closed = _compat.as_closed(jaxpr)
    inputs = tuple(
        Form.plain(aval, form.fact) if form.tree is None else form
        for form, aval in zip(inputs, closed.in_avals, strict=True)
    )

    def make() -> Program:
        # Function rules in an enclosing `quaxify` need an unchanged call's names.
        debug_info = closed.jaxpr.debug_info._replace(result_paths=None)
        if any(form.tree is not None for form in inputs):
            debug_info = debug_info.with_unknown_names()
        return trace(lambda *xs: interpret(scope, closed, xs), inputs, debug_info)

    if (cache := _programs.get(jaxpr)) is None:
        cache = _programs[jaxpr] = Recent(VARIANTS)
    key = (inputs, scope.held, scope.outer_held)
    program = cache.get(key, make, keep=lambda program: program.is_reusable)
    state.consumed += [c for c in program.consumed if c not in state.consumed]
    return program


def interpret(scope: Scope, jaxpr: Any, items: Sequence[Any]) -> list[Any]:
    """Run a jaxpr here and now, with its primitives dispatching."""
    closed = _compat.as_closed(jaxpr)
    evaluate = functools.partial(_compat.evaluate, closed)
    return run(scope, evaluate, items, closed.in_avals)[0]
