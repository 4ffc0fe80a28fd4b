"""Primitives that call one sub-program: `jit`, `checkpoint` and their like."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .._constants.facts import FILLS, UNDECIDED, is_undecided, known
from .._constants.inference import remember_results
from .._constants.lazy import is_custom
from .._constants.recipes import as_arguments
from .._dispatch.deferral import is_spliced
from .._dispatch.functions import Match, match
from .._dispatch.operation import Operation, handles
from .._dispatch.registry import FUNCTION_RULES
from .._dispatch.trace import hiding_laziness
from .._errors import operation
from .._jax import _compat
from .._subprograms.axes import leaf_shardings
from .._subprograms.joining import conform
from .._subprograms.retrace import Program, ask_about, interpret, retrace
from .._subprograms.specs import OperandSpec, build, is_custom_spec, per_leaf, specs_of
from .._values.checks import checked_results
from .._values.leaves import leaves_of
from .._values.value import is_value


@dataclasses.dataclass(frozen=True)
class FunctionCall:
    """The call that a rule from `quax.register_function` stands in for.

    Attributes:
        names: The argument that each operand belongs to. Arguments that are static
            or left at their defaults are not operands.
        in_avals: The type of each operand.
        out_avals: The type of each result.
    """

    names: tuple[str, ...]
    in_avals: tuple[Any, ...]
    out_avals: tuple[Any, ...]
    _op: Operation = dataclasses.field(repr=False)

    def __call__(self, *operands: Any) -> list[Any]:
        """Run the function, as it was traced, on arrays or Values of `in_avals`."""
        if any(map(is_value, operands)):
            return _call_jit(dataclasses.replace(self._op, items=list(operands)))
        return self._op.bind(*operands)


@handles("jit", always=True)
def jit(op: Operation) -> list[Any]:
    if (outs := _apply_function_rule(op)) is not NotImplemented:
        return outs
    # The trace itself runs the steps of one that may be deferred.
    return NotImplemented if is_spliced(op.items, op.params) else _call_jit(op)


def _apply_function_rule(op: Operation) -> Any:
    jaxpr = op.params["jaxpr"]
    candidates = FUNCTION_RULES.get(jaxpr.jaxpr.debug_info.func_src_info)
    if not candidates or not any(map(is_custom, op.items)):
        return NotImplemented

    def ask(*operands: Any) -> Any:
        for jitted, rules in list(candidates.items()):
            if (rule := rules.choose(operands, False)) is None:
                continue
            if (found := match(jaxpr, jitted)) is not None:
                return _run_function_rule(op, rule, operands, found)
        return NotImplemented

    with operation(op.params["name"]):
        outs = hiding_laziness(ask, op.items)
    if outs is not NotImplemented and any(is_undecided(known(x)) for x in op.items):
        remember_results(outs, FILLS | UNDECIDED, op.items)
    return outs


def _run_function_rule(
    op: Operation, rule: Callable[..., Any], operands: Sequence[Any], found: Match
) -> Any:
    """Run a rule on the function's whole program, and keep the results in use."""
    names = op.params["jaxpr"].jaxpr.debug_info.arg_names
    if found.whole is not None:
        if not _compat.leaves_placement_alone(op.params):
            return NotImplemented
        restored = {
            "jaxpr": found.whole,
            "out_shardings": (_compat.UNSPECIFIED,) * len(found.kept),
            "out_layouts": (None,) * len(found.kept),
        }
        op = dataclasses.replace(op, params=op.params | restored)
    jaxpr = op.params["jaxpr"]
    call = FunctionCall(names, tuple(jaxpr.in_avals), tuple(jaxpr.out_avals), op)
    if (outs := rule(*operands, call=call)) is NotImplemented:
        return outs
    checked_results(rule, op.params["name"], outs, jaxpr.out_avals)
    return outs if found.whole is None else list(itertools.compress(outs, found.kept))


def _call_jit(op: Operation) -> list[Any]:
    params = op.params
    if _compat.is_inlined(params):
        return interpret(op.scope, params["jaxpr"], op.items)
    # JAX's own functions are small. Called eagerly with a constant that a rule needs,
    # one runs step by step, so that no value of that constant costs a compilation.
    is_small = _compat.is_from_jax(params["jaxpr"]) and _compat.leaves_placement_alone(
        params
    )
    constants = None if is_small else as_arguments(op.items)
    program = retrace(
        op.scope, params["jaxpr"], specs_of(op.items), op.items, constants
    )
    if program.reads_constants and is_small and not _compat.is_staging():
        return interpret(op.scope, params["jaxpr"], op.items)
    program = _keep_shardable(
        program, params["out_shardings"], params["jaxpr"].out_avals
    )
    consts = [] if program.is_reusable else program.consts
    inputs = (*specs_of(consts), *program.inputs)

    def given(name: str, default: Any) -> tuple[Any, ...]:
        return (*[default] * len(consts), *params[name])

    leaves = op.bind(
        *consts,
        *leaves_of(op.items),
        jaxpr=program.jaxpr if consts else program.closed_jaxpr,
        in_shardings=_shardings(inputs, given("in_shardings", _compat.UNSPECIFIED)),
        out_shardings=_shardings(program.outputs, params["out_shardings"]),
        in_layouts=_layouts(inputs, given("in_layouts", None)),
        out_layouts=_layouts(program.outputs, params["out_layouts"]),
        donated_invars=_donations(op.items, inputs, given("donated_invars", False)),
    )
    return build(program.outputs, leaves)


def _keep_shardable(
    program: Program, shardings: Sequence[Any], avals: Sequence[Any]
) -> Program:
    """Allocate those of a jit's lazy results that were given a sharding."""
    return conform(
        program,
        [
            spec
            if sharding is _compat.UNSPECIFIED or is_custom_spec(spec)
            else OperandSpec.plain(aval, spec.fact)
            for spec, sharding, aval in zip(program.outputs, shardings, avals)
        ],
    )


def _shardings(
    specs: Sequence[OperandSpec], shardings: Sequence[Any]
) -> tuple[Any, ...]:
    return tuple(s for pair in zip(specs, shardings) for s in _for_leaves(*pair))


def _for_leaves(spec: OperandSpec, sharding: Any) -> list[Any]:
    """A sharding for each leaf; the compiler's choice where a type cannot say."""
    if spec.tree is None or sharding is _compat.UNSPECIFIED:
        return [sharding] * len(spec.avals)
    found = ask_about(spec, lambda value: leaf_shardings(value, sharding))
    return found or [_compat.UNSPECIFIED] * len(spec.avals)


def _layouts(specs: Sequence[OperandSpec], layouts: Sequence[Any]) -> tuple[Any, ...]:
    kept = [
        layout if layout is None or len(spec.avals) == 1 else None
        for spec, layout in zip(specs, layouts)
    ]
    return per_leaf(specs, kept)


def _donations(
    items: Sequence[Any], specs: Sequence[OperandSpec], donated: Sequence[bool]
) -> tuple[bool, ...]:
    """Donate a Value's leaves, but not one that another operand shares."""
    flags = per_leaf(specs, donated)
    if not any(flags) or not any(map(is_value, items)):
        return flags
    owners = [id(leaf) for leaf in leaves_of(items)]
    owners = [None] * (len(flags) - len(owners)) + owners
    return tuple(flag and owners.count(i) == 1 for flag, i in zip(flags, owners))


@handles("remat2", always=True)
def checkpoint(op: Operation) -> list[Any]:
    program = retrace(
        op.scope,
        op.params["jaxpr"],
        specs_of(op.items),
        op.items,
        as_arguments(op.items),
    )
    prevent_cse = op.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(program.consts) + per_leaf(
            program.inputs, prevent_cse
        )
    leaves = op.bind(
        *program.consts,
        *leaves_of(op.items),
        jaxpr=program.jaxpr.jaxpr,
        prevent_cse=prevent_cse,
    )
    return build(program.outputs, leaves)


@handles("composite", "eval_jaxpr", "remat_opt", always=True)
def call_in_place(op: Operation) -> Any:
    """Run the body without its wrapper, whose label would not describe the leaves."""
    names = ("call_jaxpr", "fwd_jaxpr", "jaxpr")
    jaxpr = next(op.params[name] for name in names if name in op.params)
    if op.is_plain():
        return NotImplemented
    return interpret(op.scope, jaxpr, op.items)
