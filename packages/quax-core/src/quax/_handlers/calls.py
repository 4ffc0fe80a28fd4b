"""Primitives that call one sub-program: `jit`, `checkpoint` and their like."""

import dataclasses
import itertools
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

from .._constants.facts import FILLS, UNDECIDED, fact_of, is_undecided
from .._constants.inference import remember_results
from .._constants.lazy import is_custom
from .._constants.recipes import as_arguments
from .._dispatch.deferral import is_spliced
from .._dispatch.functions import Match, batching, match
from .._dispatch.operation import Operation, handles
from .._dispatch.registry import BATCHED_RULES, FUNCTION_RULES, AnyRule
from .._dispatch.trace import hiding_laziness
from .._errors import applying
from .._jax import _compat
from .._jax._compat import Aval
from .._jax.context import is_staging
from .._jax.jaxprs import close
from .._jax.jits import Jitted, is_from_jax, is_inlined, leaves_placement_alone
from .._subprograms.axes import Placement, leaf_shardings
from .._subprograms.joining import conform, try_convert
from .._subprograms.retrace import Program, ask_about, interpret, retrace, trace
from .._subprograms.specs import (
    OperandSpec,
    avals_of,
    build,
    is_custom_spec,
    per_leaf,
    specs_of,
    split,
)
from .._values.base import is_value
from .._values.checks import checked_results
from .._values.leaves import leaves_of
from .._values.value import Item


class _UnknownBatching(Exception):
    """A rule has asked for batch axes that do not lead."""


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
    _function: Jitted = dataclasses.field(repr=False)
    _rules: tuple[AnyRule, ...] = dataclasses.field(repr=False)

    @property
    def batch_rank(self) -> int:
        """How many batch axes `vmap` has added.

        Each operand and each result has all of them, in front of its own, or none.
        If the call is batched in any other way, then reading this ends the rule, as
        if it had returned `NotImplemented`.
        """
        if (found := batching(self._op.params["jaxpr"], self._function)) is None:
            raise _UnknownBatching
        return found.rank

    @property
    def is_batched(self) -> tuple[bool, ...] | None:
        """Which operands have the batch axes; `None` if those are not in front."""
        found = batching(self._op.params["jaxpr"], self._function)
        return None if found is None else found.operands

    def __call__(self, *operands: Any) -> list[Any]:
        """Run the function, as it was traced, on arrays or Values of `in_avals`.

        If the rule has taken a wrapper off, another rule for the function may apply
        to the Values that it held.
        """
        if not any(map(is_value, operands)):
            return self._op.bind(*operands)
        op = dataclasses.replace(self._op, items=list(operands))
        before = {type(x) for x in self._op.items if is_custom(x)}
        is_unwrapped = any(not any(isinstance(x, t) for x in operands) for t in before)
        outs = _apply_function_rule(op, self._rules) if is_unwrapped else NotImplemented
        return _call_jit(op) if outs is NotImplemented else outs


@handles("jit", always=True)
def jit(op: Operation) -> list[Item]:
    if (outs := _apply_function_rule(op)) is not NotImplemented:
        return outs
    # The trace itself runs the steps of one that may be deferred.
    return NotImplemented if is_spliced(op.items, op.params) else _call_jit(op)


def _apply_function_rule(
    op: Operation, running: tuple[AnyRule, ...] = ()
) -> list[Item] | NotImplementedType:
    jaxpr = op.params["jaxpr"]
    candidates = FUNCTION_RULES.get(jaxpr.jaxpr.debug_info.func_src_info)
    if not candidates or not any(map(is_custom, op.items)):
        return NotImplemented

    def ask(*operands: Item) -> list[Item] | NotImplementedType:
        for jitted, rules in list(candidates.items()):
            if (rule := rules.choose(operands, False)) is None or rule in running:
                continue
            if (found := match(jaxpr, jitted)) is not None:
                return _run_function_rule(op, (*running, rule), operands, jitted, found)
        return NotImplemented

    with applying(op.params["name"]):
        outs = hiding_laziness(ask, op.items)
    if outs is not NotImplemented and any(is_undecided(fact_of(x)) for x in op.items):
        remember_results(outs, FILLS | UNDECIDED, op.items)
    return outs


def _run_function_rule(
    op: Operation,
    rules: tuple[AnyRule, ...],
    operands: Sequence[Item],
    jitted: Jitted,
    found: Match,
) -> list[Item] | NotImplementedType:
    """Run the last rule on the function's whole program; keep the results in use."""
    rule, names = rules[-1], op.params["jaxpr"].jaxpr.debug_info.arg_names
    if found.whole is not None:
        if not leaves_placement_alone(op.params):
            return NotImplemented
        restored = {
            "jaxpr": found.whole,
            "out_shardings": (_compat.UNSPECIFIED,) * len(found.kept),
            "out_layouts": (None,) * len(found.kept),
        }
        op = dataclasses.replace(op, params=op.params | restored)
    jaxpr = op.params["jaxpr"]
    call = FunctionCall(
        names, tuple(jaxpr.in_avals), tuple(jaxpr.out_avals), op, jitted, rules
    )
    try:
        if rule not in BATCHED_RULES and call.batch_rank:
            return NotImplemented
        outs = rule(*operands, call=call)
    except _UnknownBatching:
        return NotImplemented
    if outs is NotImplemented:
        return outs
    checked_results(rule, op.params["name"], outs, jaxpr.out_avals)
    return outs if found.whole is None else list(itertools.compress(outs, found.kept))


def _call_jit(op: Operation) -> list[Item]:
    params, jaxpr = op.params, op.params["jaxpr"]
    if is_inlined(params):
        return interpret(op.scope, jaxpr, op.items)
    # JAX's own functions are small. Called eagerly with a constant that a rule needs,
    # one runs step by step, so that no value of that constant costs a compilation.
    is_small = is_from_jax(jaxpr) and leaves_placement_alone(params)
    constants = None if is_small else as_arguments(op.items)
    program = retrace(op.scope, jaxpr, specs_of(op.items), op.items, constants)
    if program.reads_constants and is_small and not is_staging():
        return interpret(op.scope, jaxpr, op.items)
    program = _keep_shardable(program, params["out_shardings"], jaxpr.out_avals)
    consts = [] if program.is_reusable else program.consts
    inputs = (*specs_of(consts), *program.inputs)

    def given(name: str, default: object) -> tuple[Any, ...]:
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
    program: Program, shardings: Sequence[Placement], avals: Sequence[Aval]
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
    specs: Sequence[OperandSpec], shardings: Sequence[Placement]
) -> tuple[Placement, ...]:
    return tuple(s for pair in zip(specs, shardings) for s in _for_leaves(*pair))


def _for_leaves(spec: OperandSpec, sharding: Placement) -> list[Placement]:
    """A sharding for each leaf; the compiler's choice where a type cannot say."""
    if spec.tree is None or sharding is _compat.UNSPECIFIED:
        return [sharding] * len(spec.avals)
    found = ask_about(spec, lambda value: leaf_shardings(value, sharding))
    return found or [_compat.UNSPECIFIED] * len(spec.avals)


def _layouts(
    specs: Sequence[OperandSpec], layouts: Sequence[object]
) -> tuple[object, ...]:
    kept = [
        layout if layout is None or len(spec.avals) == 1 else None
        for spec, layout in zip(specs, layouts)
    ]
    return per_leaf(specs, kept)


def _donations(
    items: Sequence[Item], specs: Sequence[OperandSpec], donated: Sequence[bool]
) -> tuple[bool, ...]:
    """Donate a Value's leaves, but not one that another operand shares."""
    flags = per_leaf(specs, donated)
    if not any(flags) or not any(map(is_value, items)):
        return flags
    owners = [id(leaf) for leaf in leaves_of(items)]
    owners = [None] * (len(flags) - len(owners)) + owners
    return tuple(flag and owners.count(i) == 1 for flag, i in zip(flags, owners))


@handles("remat2", always=True)
def checkpoint(op: Operation) -> list[Item]:
    specs, constants = specs_of(op.items), as_arguments(op.items)
    program = retrace(op.scope, op.params["jaxpr"], specs, op.items, constants)
    prevent_cse = op.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        for_leaves = per_leaf(program.inputs, prevent_cse)
        prevent_cse = (False,) * len(program.consts) + for_leaves
    leaves = op.bind(
        *program.consts,
        *leaves_of(op.items),
        jaxpr=program.jaxpr.jaxpr,
        prevent_cse=prevent_cse,
    )
    return build(program.outputs, leaves)


@handles("remat_opt", always=True)
def forward_rule(op: Operation) -> list[Item] | NotImplementedType:
    """The forward rule of a `custom_vjp` with `optimize_remat`.

    If nothing uses its residuals, JAX puts the function itself in its place.
    """
    if op.is_plain():
        return NotImplemented
    scope, specs, params = op.scope, specs_of(op.items), op.params
    forward = retrace(scope, params["fwd_jaxpr"], specs)
    closed_over, inputs = split(specs, params["num_consts"])
    residuals, outputs = split(forward.outputs, params["num_res"])

    def function(*items: Item) -> list[Item]:
        outs = interpret(scope, close(*params["fun_jaxpr_thunk"]()), items)
        outs = list(map(try_convert, outs, outputs))
        if any(x is NotImplemented for x in outs):
            raise _OtherStructure
        return outs

    try:
        program = trace(function, inputs)
    except _OtherStructure:
        return interpret(scope, params["fwd_jaxpr"], op.items)
    leaves = op.bind(
        *forward.consts,
        *leaves_of(op.items),
        fwd_jaxpr=forward.jaxpr,
        fun_jaxpr_thunk=lambda: (program.open_jaxpr, program.consts),
        num_consts=len(forward.consts) + len(avals_of(closed_over)),
        num_res=len(avals_of(residuals)),
    )
    return build(forward.outputs, leaves)


class _OtherStructure(Exception):
    """A function's results cannot stand in for those of its forward rule."""


@handles("composite", "eval_jaxpr", always=True)
def call_in_place(op: Operation) -> list[Item] | NotImplementedType:
    """Run the body without its wrapper, whose label would not describe the leaves."""
    if op.is_plain():
        return NotImplemented
    name = "call_jaxpr" if "call_jaxpr" in op.params else "jaxpr"
    return interpret(op.scope, op.params[name], op.items)
