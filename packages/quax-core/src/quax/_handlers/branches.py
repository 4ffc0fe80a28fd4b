"""`cond` and `switch`, and Equinox's primitives that choose between two values."""

from collections.abc import Sequence
from typing import Any

import equinox.internal as eqxi
import jax

from .._constants.facts import UNDEFINED, either
from .._constants.lazy import allocated
from .._dispatch.operation import Operation, dense, handles
from .._dispatch.trace import hiding_laziness
from .._jax import _compat
from .._subprograms.joining import common_spec, conform, join
from .._subprograms.retrace import Program, retrace, trace
from .._subprograms.specs import OperandSpec, avals_of, build, specs_of, split
from .._values.leaves import leaves_of
from .._values.value import is_value


@handles("cond", always=True)
def cond(op: Operation) -> list[Any]:
    index, *operands = op.items
    branches, inputs = op.params["branches"], specs_of(operands)
    programs = [retrace(op.scope, branch, inputs) for branch in branches]
    halts = [_find_halt(program.open_jaxpr) is not None for program in programs]
    returning = [p for p, halt in zip(programs, halts) if not halt] or programs
    outputs = [
        _common([program.outputs[i] for program in returning], aval)
        for i, aval in enumerate(branches[0].out_avals)
    ]
    if any(halts) and not avals_of(outputs):
        # With no result to depend on it, the error would be compiled away.
        outputs = [OperandSpec.plain(aval) for aval in branches[0].out_avals]
    needs_more = any(spec.tree is not None for spec in outputs)
    programs = [
        _halting(program, outputs) if halt and needs_more else conform(program, outputs)
        for program, halt in zip(programs, halts)
    ]
    consts = [const for program in programs for const in program.consts]
    leaves = op.bind(
        dense(index, op.avals[0]),
        *consts,
        *leaves_of(operands),
        branches=tuple(_taking_all_consts(programs, i) for i in range(len(programs))),
    )
    return build(outputs, leaves)


def _common(specs: Sequence[OperandSpec], aval: Any) -> OperandSpec:
    """The spec of one output, given what each branch makes of it."""
    # Differentiation pads each branch with slots for the others' residuals.
    first, *others = [spec for spec in specs if spec.fact != UNDEFINED] or specs
    for other in others:
        fact = either(first.fact, other.fact)
        first = common_spec(first, other, aval) or OperandSpec.plain(aval, fact)
        if first.tree is None and fact is None:
            break
    return first


def _taking_all_consts(programs: Sequence[Program], index: int) -> Any:
    """One branch's jaxpr, ignoring the constants of the others."""
    program, counts = programs[index], [len(p.consts) for p in programs]
    if sum(counts) == counts[index]:
        return program.jaxpr
    avals = [_compat.typeof(const) for p in programs for const in p.consts]

    def call(*args: Any) -> list[Any]:
        *consts, leaves = split(args, *counts)
        return _compat.evaluate(program.jaxpr, *consts[index], *leaves)

    def make() -> Any:
        jaxpr, _ = _compat.stage(call, [*avals, *avals_of(program.inputs)])
        return _compat.hoist_constants(jaxpr)

    return program.variants.get((index, tuple(counts), tuple(avals)), make)


def _find_halt(jaxpr: Any) -> int | None:
    """The position of the callback with which `eqx.error_if` raises, if any."""
    for position, eqn in enumerate(jaxpr.eqns):
        if eqn.primitive.name == "pure_callback":
            fn = getattr(eqn.params["callback"], "callback_func", None)
            origin = getattr(fn, "__module__", ""), getattr(fn, "__name__", "")
            if origin == ("equinox._errors", "raises"):
                return position
    return None


def _halting(program: Program, outputs: Sequence[OperandSpec]) -> Program:
    """A branch that raises, claiming to return whatever the other branches do."""
    jaxpr = program.open_jaxpr
    position = _find_halt(jaxpr)
    assert position is not None
    eqn = jaxpr.eqns[position]
    prefix = _compat.prefix(program.jaxpr, position, eqn.invars)
    structs = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals_of(outputs)]

    def halt(*items: Any) -> list[Any]:
        args = _compat.evaluate(prefix, *program.consts, *leaves_of(items))
        raises = eqn.params["callback"]
        return build(outputs, jax.pure_callback(raises, structs, *args))

    key = ("halt", tuple(outputs))
    return program.variants.get(key, lambda: trace(halt, program.inputs))


@handles(eqxi.select_if_vmap_p)
def select_if_vmap(op: Operation) -> list[Any]:
    """A choice on a scalar, so it applies leaf by leaf once the two are joined."""
    pred = dense(op.items[0], op.avals[0])
    x, y = map(allocated, hiding_laziness(join, op.items[1:]))
    if not is_value(x):
        return op.bind(pred, x, y)
    leaves = [op.bind(pred, *pair)[0] for pair in zip(leaves_of([x]), leaves_of([y]))]
    return [OperandSpec.of(x).knowing(None).build(leaves)]
