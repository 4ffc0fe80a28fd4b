"""`cond` and `switch`, and Equinox's primitives that choose between two values."""

from collections.abc import Sequence

import equinox.internal as eqxi
from jax import Array

from .._constants.facts import UNDEFINED, either
from .._constants.lazy import allocated
from .._constants.recipes import as_arguments, recipe_of
from .._constants.zeros import of_results, zeros_of
from .._dispatch.operation import Operation, handles, predicate
from .._dispatch.trace import hiding_laziness
from .._jax._compat import Aval, Jaxpr
from .._jax.jaxprs import evaluate, hoist_constants, stage
from .._subprograms.joining import common_spec, conform, join
from .._subprograms.retrace import Program, retrace, with_zeros
from .._subprograms.specs import OperandSpec, avals_of, build, specs_of, split
from .._values.base import is_value, typeof
from .._values.leaves import leaves_of
from .._values.value import Item
from .failure import keeping_types


@handles("cond", always=True)
def cond(op: Operation) -> list[Item]:
    index, *operands = op.items
    branches, inputs = op.params["branches"], specs_of(operands)
    constants = as_arguments(operands)
    traced = (retrace(op.scope, b, inputs, operands, constants) for b in branches)
    first = next(traced)
    if (found := keeping_types(op, first)) is None:
        found = _join_branches([first, *traced], branches, operands)
    outputs, programs = found
    consts = [const for program in programs for const in program.consts]
    leaves = op.bind(
        predicate(index, op.avals[0]),
        *consts,
        *leaves_of(operands),
        branches=tuple(_taking_all_consts(programs, i) for i in range(len(programs))),
    )
    return build(outputs, leaves)


def _join_branches(
    programs: list[Program], branches: Sequence[Jaxpr], operands: Sequence[Item]
) -> tuple[list[OperandSpec], list[Program]]:
    """The specs that the results share, and the branches converted to them."""

    def joined(programs: list[Program]) -> tuple[list[OperandSpec], list[Program]]:
        outputs = [
            _common([program.outputs[i] for program in programs], aval)
            for i, aval in enumerate(branches[0].out_avals)
        ]
        return outputs, [conform(program, outputs) for program in programs]

    try:
        return joined(programs)
    except TypeError:
        # A type may refuse to join `[x, 0]` with `[x, v]` until it knows of the zero.
        given, recipes = list(map(zeros_of, operands)), list(map(recipe_of, operands))
        zeros = [of_results(branch, given, recipes) for branch in branches]
        programs = list(map(with_zeros, programs, zeros))
        if not any(spec.zeros for program in programs for spec in program.outputs):
            raise
    return joined(programs)


def _common(specs: Sequence[OperandSpec], aval: Aval) -> OperandSpec:
    """The spec of one output, given what each branch makes of it."""
    # Differentiation pads each branch with slots for the others' residuals.
    first, *others = [spec for spec in specs if spec.fact != UNDEFINED] or specs
    for other in others:
        fact = either(first.fact, other.fact)
        first = common_spec(first, other, aval) or OperandSpec.plain(aval, fact)
        if first.tree is None and fact is None:
            break
    return first


def _taking_all_consts(programs: Sequence[Program], index: int) -> Jaxpr:
    """One branch's jaxpr, ignoring the constants of the others."""
    program, counts = programs[index], [len(p.consts) for p in programs]
    if sum(counts) == counts[index]:
        return program.jaxpr
    avals = [typeof(const) for p in programs for const in p.consts]

    def call(*args: Array) -> list[Array]:
        *consts, leaves = split(args, *counts)
        return evaluate(program.jaxpr, *consts[index], *leaves)

    def make() -> Jaxpr:
        jaxpr, _ = stage(call, [*avals, *avals_of(program.inputs)])
        return hoist_constants(jaxpr)

    return program.variants.get((index, tuple(counts), tuple(avals)), make)


@handles(eqxi.select_if_vmap_p)
def select_if_vmap(op: Operation) -> Sequence[Item]:
    """A choice on a scalar, so it applies leaf by leaf once the two are joined."""
    pred = predicate(op.items[0], op.avals[0])
    x, y = map(allocated, hiding_laziness(join, op.items[1:]))
    if not is_value(x):
        return op.bind(pred, x, y)
    leaves = [op.bind(pred, *pair)[0] for pair in zip(leaves_of([x]), leaves_of([y]))]
    return [OperandSpec.of(x).knowing(None).build(leaves)]
