"""Tracing a sub-program again, as a function of its operands' leaves.

The result is cached by the jaxpr, the operands' specs, the number of rules and JAX's
settings, so a second call with Values of the same structure compiles nothing.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array

from .._constants.recipes import Recipe, note_recipe, recipe_of
from .._constants.zeros import Mask, Zeros, note_zeros, zeros_of
from .._dispatch.operation import Scope
from .._dispatch.run import Flat, run
from .._jax import _compat
from .._jax._compat import DebugInfo, Jaxpr, Tracer
from .._jax.context import scan_depth
from .._jax.jaxprs import (
    array_types,
    as_closed,
    close,
    evaluate,
    hoist_constants,
    stage,
)
from .._state import state
from .._values.leaves import leaves_of
from .._values.value import Item, Value
from .cache import LRUCache, full_key
from .specs import OperandSpec, avals_of, build, specs_of

T = TypeVar("T")

VARIANTS = 64
"""How many traces of one sub-program are kept."""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function of arrays and Values, traced as a function of their leaves.

    Attributes:
        open_jaxpr: Takes the leaves of `inputs`, and has `consts` as constants.
        uses: Where it consumes its arrays and Values, for spotting dense gradients.
        reads_constants: Whether it is right only for the constants that it was given.
    """

    open_jaxpr: Jaxpr
    consts: list[Array]
    inputs: tuple[OperandSpec, ...]
    outputs: tuple[OperandSpec, ...]
    uses: list[Hashable]
    reads_constants: bool = False
    variants: LRUCache = dataclasses.field(default_factory=lambda: LRUCache(VARIANTS))

    @functools.cached_property
    def jaxpr(self) -> Jaxpr:
        """A jaxpr that takes `consts` and then the leaves."""
        return hoist_constants(self.open_jaxpr)

    @functools.cached_property
    def closed_jaxpr(self) -> Jaxpr:
        """A jaxpr that holds `consts` itself, and takes only the leaves."""
        return close(self.open_jaxpr, self.consts)

    @property
    def is_reusable(self) -> bool:
        """Whether it may outlive the transformations that are running now."""
        return not any(isinstance(const, Tracer) for const in self.consts)

    def __call__(self, *items: Item) -> list[Item]:
        leaves = evaluate(self.jaxpr, *self.consts, *leaves_of(items))
        return build(self.outputs, leaves)

    def then(
        self, key: Hashable, finish: Callable[[list[Item]], Sequence[Item]]
    ) -> "Program":
        """This program with one more step on its results, which `key` identifies."""
        debug_info = self.open_jaxpr.debug_info.with_unknown_names()
        return self.variants.get(
            key, lambda: trace(lambda *xs: finish(self(*xs)), self.inputs, debug_info)
        )


def trace(
    fn: Flat, inputs: Sequence[OperandSpec], debug_info: DebugInfo | None = None
) -> Program:
    """Trace a flat function of undisguised arrays and Values."""
    outputs: list[OperandSpec] = []

    def on_leaves(*leaves: Array) -> list[Array]:
        outs = fn(*build(inputs, leaves))
        outputs.extend(specs_of(outs))
        return leaves_of(outs)

    start = len(state.uses)
    jaxpr, consts = stage(on_leaves, avals_of(inputs), debug_info)
    uses = list(itertools.islice(state.uses, start, None))
    return Program(jaxpr, consts, tuple(inputs), tuple(outputs), uses)


def with_zeros(program: Program, zeros: Sequence[Zeros]) -> Program:
    """A program whose first results are known to have these zeros."""
    told = list(map(OperandSpec.with_zeros, program.outputs, zeros))
    outputs = (*told, *program.outputs[len(told) :])
    return dataclasses.replace(program, outputs=outputs, variants=LRUCache(VARIANTS))


def ask_about(spec: OperandSpec, question: Callable[[Any], T]) -> T:
    """A static answer about a value of this spec, which has no data yet."""
    answers: list[T] = []

    def ask(value: Value) -> list[Item]:
        answers.append(question(value))
        return []

    trace(ask, [spec])
    return answers[0]


# Keyed weakly, and no entry refers to its key, so a dropped function's traces go too.
_programs: weakref.WeakKeyDictionary[Jaxpr, LRUCache] = weakref.WeakKeyDictionary()


def retrace(
    scope: Scope,
    jaxpr: Jaxpr,
    inputs: Sequence[OperandSpec],
    operands: Sequence[Item] = (),
    constants: Sequence[Recipe | None] | None = None,
) -> Program:
    """Trace a jaxpr with its primitives dispatching on inputs of these specs.

    Rules in the jaxpr can learn the entries and the zeros of `operands`, which are its
    first inputs. Those join the key of the cache only once a rule has asked for them.
    `constants` has the operands' recipes, if not all of them may be used.
    """
    closed = as_closed(jaxpr)
    inputs = tuple(
        OperandSpec(None, (aval,), (), spec.fact, spec.zeros)
        if spec.tree is None
        else spec
        for spec, aval in zip(inputs, array_types(closed.jaxpr.invars), strict=True)
    )
    constants = list(map(recipe_of, operands)) if constants is None else constants
    given = {i: recipe for i, recipe in enumerate(constants) if recipe is not None}
    if (cache := _programs.get(jaxpr)) is None:
        cache = _programs[jaxpr] = LRUCache(VARIANTS)
    types = (inputs, scope.lifting, scope.outer_held, tuple(given), len(operands))
    types += (*state.budgets, state.probing, state.proposing, scan_depth())
    # The operands whose entries, and whose zeros, a rule has asked for in any trace.
    asked, asked_zeros = cache.get(types, lambda: (set(), set()))
    zeros: dict[int, Zeros] = {}

    def zeros_at(position: int) -> Zeros:
        if position not in zeros:
            zeros[position] = zeros_of(operands[position])
        return zeros[position]

    def key() -> Hashable:
        entries = [(i, given[i].digest()) for i in sorted(asked)]
        masks = [(i, d, Mask.of(zeros_at(i), d)) for i, d in sorted(asked_zeros)]
        return types, tuple(entries), tuple(masks)

    def read(position: int) -> np.ndarray | None:
        asked.add(position)
        return given[position].evaluate()

    def read_zeros(position: int, data: bool) -> np.ndarray:
        asked_zeros.add((position, data))
        return zeros_at(position).evaluate(data)

    def call(*items: Item) -> list[Item]:
        for i, recipe in given.items():
            reading = Recipe(functools.partial(read, i), (), recipe.is_portable)
            reading.is_huge = recipe.is_huge
            note_recipe(items[i], reading)
        for i in range(len(operands)):
            note_zeros(items[i], Zeros(functools.partial(read_zeros, i)))
        return interpret(scope, closed, items)

    # The key grows if a rule reads a constant, so we store under the key as it is then.
    if (program := cache.find(key())) is None:
        # Each enclosing loop may try again, and would multiply the work of failing.
        if (refusal := state.refusals.get((cache, full_key(key())))) is not None:
            raise refusal
        try:
            program = trace(call, inputs, _debug_info(closed, inputs))
        except Exception as error:
            if not _compat.checks_leaks.value:  # Its traceback holds tracers.
                state.refusals[cache, full_key(key())] = error
            raise
        open_jaxpr = program.open_jaxpr
        if any(spec.tree is not None for spec in program.outputs):
            unnamed = open_jaxpr.debug_info.with_unknown_names()
            open_jaxpr = open_jaxpr.replace(debug_info=unnamed)
        program = dataclasses.replace(
            program, open_jaxpr=open_jaxpr, reads_constants=bool(asked)
        )
        if program.is_reusable:
            cache.put(key(), program)
    state.uses.update(dict.fromkeys(program.uses))
    return program


def _debug_info(closed: Jaxpr, inputs: Sequence[OperandSpec]) -> DebugInfo:
    """Function rules in an enclosing `quaxify` need the names of an unchanged call."""
    info = closed.jaxpr.debug_info._replace(result_paths=None)
    if all(spec.tree is None for spec in inputs):
        return info
    return info.with_unknown_names()


def interpret(scope: Scope, jaxpr: Jaxpr, items: Sequence[Item]) -> list[Item]:
    """Run a jaxpr here and now, with its primitives dispatching."""
    closed = as_closed(jaxpr)
    return run(scope, functools.partial(evaluate, closed), items, closed.in_avals)[0]
