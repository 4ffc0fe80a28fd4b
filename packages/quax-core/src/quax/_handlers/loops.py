"""`scan` and `while_loop`: a body is retraced until its carries stop changing."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from .._constants.facts import UNDEFINED, ZERO, either, is_fill
from .._dispatch.operation import Operation, dense, handles
from .._jax import _compat
from .._subprograms.axes import axes_of, is_batched, reshaped_spec, stacked_spec
from .._subprograms.joining import can_fit, common_spec, conform, convert, fitted
from .._subprograms.retrace import Program, ask_about, retrace, trace
from .._subprograms.specs import OperandSpec, build, is_custom_spec, specs_of, split
from .._values.leaves import leaves_of
from .._values.value import Value, is_value

PASSES = 8
"""How often one carry may change structure before the loop is refused."""


class _Carry:
    """What is known so far of the spec in which one value goes round a loop."""

    def __init__(
        self, loop: str, position: int, initial: OperandSpec, aval: Any, capped: bool
    ) -> None:
        self.loop, self.position, self.aval = loop, position, aval
        self.capped = capped
        """Whether to stop it growing, and fit the body's results into it instead."""
        fact = ZERO if initial.fact == UNDEFINED else initial.fact
        # Keeping track of a counter's first value would cost every loop a pass.
        counter = getattr(aval, "shape", ()) == () and not _is_floating(aval)
        self.spec = initial.knowing(fact if is_fill(fact) and not counter else None)
        self.history = [self.spec]
        self.drift: tuple[OperandSpec, OperandSpec] | None = None
        """The first change of metadata that no `join` hook explained."""
        self.drifting = False

    def meet(self, result: OperandSpec) -> bool:
        """Take in the spec that the body returned; say whether ours changed."""
        before, fact = self.spec, either(self.spec.fact, result.fact)
        if self.is_full() and can_fit(result, before):
            after = before.knowing(fact)
        else:
            after = common_spec(before, result, self.aval)
        if after is None and before.kind is result.kind:
            # Follow the change, to learn whether it ever ends.
            self.drift, self.drifting = self.drift or (before, result), True
            after = result.knowing(fact)
        repeats = after is not None and any(map(after.matches, self.history))
        if after is None or (self.drifting and repeats):
            after, self.drifting = OperandSpec.plain(self.aval, fact), False
        if not after.matches(before):
            self.history.append(after)
            if len(self.history) > PASSES:
                raise self.error(f"was still changing after {PASSES} passes")
        self.spec = after
        return not after.matches(before) or after.fact != before.fact

    def has_grown(self) -> bool:
        """Whether `join` has changed its structure, and its type has another way."""
        kind = self.spec.kind
        fits = getattr(kind, "fit_into", Value.fit_into) is not Value.fit_into
        return fits and sum(spec.kind is kind for spec in self.history) > 1

    def is_full(self) -> bool:
        return self.capped and self.has_grown()

    def error(self, why: str) -> TypeError:
        before, after = self.drift or self.history[-2:]
        return TypeError(
            f"`lax.{self.loop}` carry changed structure: carry {self.position} {why}.\n"
            f"  before: {before}\n  after:  {after}\n"
            "A compiled loop has one type for all its iterations. Make the body "
            "return the metadata that it was given, or unroll the loop in Python."
        )

    def start(self, x: Any) -> Any:
        """The initial value, in the spec that the carry ended up with."""
        try:
            return convert(x, self.spec)
        except Exception as error:
            if self.drift is None:
                raise
            raise self.error("has no form that fits every iteration") from error


def _is_floating(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _find_carries(
    loop: str,
    initial: Sequence[Any],
    avals: Sequence[Any],
    trace_body: Callable[[list[OperandSpec]], Program],
    allowed: Callable[[OperandSpec], bool] = lambda _: True,
) -> tuple[list[Any], list[OperandSpec], Program]:
    """Find the carries' specs; give the converted initial values, them and the body."""

    def fresh(capped: bool) -> list[_Carry]:
        specs = enumerate(zip(specs_of(initial), avals))
        return [_Carry(loop, i, spec, aval, capped) for i, (spec, aval) in specs]

    carries = fresh(capped=False)
    try:
        return _iterate(carries, initial, trace_body, allowed)
    except (TypeError, ValueError):
        # Growing without end shows as too many passes, or as a type's own size limit.
        if not any(carry.has_grown() for carry in carries):
            raise
    return _iterate(fresh(capped=True), initial, trace_body, allowed)


def _iterate(
    carries: Sequence[_Carry],
    initial: Sequence[Any],
    trace_body: Callable[[list[OperandSpec]], Program],
    allowed: Callable[[OperandSpec], bool],
) -> tuple[list[Any], list[OperandSpec], Program]:
    while True:
        for carry in carries:
            if carry.spec.tree is not None and not allowed(carry.spec):
                carry.spec = OperandSpec.plain(carry.aval)
        specs = [carry.spec for carry in carries]
        body = trace_body(specs)
        changed = [carry.meet(out) for carry, out in zip(carries, body.outputs)]
        if not any(changed):
            body = fitted(body, [c.spec if c.is_full() else None for c in carries])
            return [c.start(x) for c, x in zip(carries, initial)], specs, body
        for carry, x in zip(carries, initial):
            if carry.drift is not None and carry.spec.tree is None:
                # Fail here, before the body fails less clearly on a plain carry.
                trace(lambda y, carry=carry: [carry.start(y)], specs_of([x]))


@handles("while", always=True)
def while_loop(op: Operation) -> list[Any]:
    test, step = op.params["cond_jaxpr"], op.params["body_jaxpr"]
    counts = op.params["cond_nconsts"], op.params["body_nconsts"]
    test_consts, step_consts, initial = split(op.items, *counts)
    (verdict,) = test.out_avals

    def allowed(spec: OperandSpec) -> bool:
        # Under `vmap` the loop selects on each leaf's leading axes.
        return not verdict.ndim or ask_about(
            spec, lambda x: is_batched(x, verdict.ndim)
        )

    initial, specs, body = _find_carries(
        "while_loop",
        initial,
        step.out_avals,
        lambda specs: retrace(op.scope, step, [*specs_of(step_consts), *specs]),
        allowed,
    )
    body = conform(body, specs)
    cond = retrace(op.scope, test, [*specs_of(test_consts), *specs])
    cond = conform(cond, [OperandSpec.plain(verdict)])
    test_leaves = [*cond.consts, *leaves_of(test_consts)]
    step_leaves = [*body.consts, *leaves_of(step_consts)]
    leaves = op.bind(
        *test_leaves,
        *step_leaves,
        *leaves_of(initial),
        cond_jaxpr=cond.jaxpr,
        body_jaxpr=body.jaxpr,
        cond_nconsts=len(test_leaves),
        body_nconsts=len(step_leaves),
    )
    return build(specs, leaves)


@dataclasses.dataclass(frozen=True)
class _Sliced:
    """One of a scan's `xs`.

    Attributes:
        spec: The spec of one slice.
        leaves: Each with the scanned axis first, unless it is shared.
        shared: Which leaves every slice has whole.
    """

    spec: OperandSpec
    leaves: list[Any]
    shared: list[bool]


def _slice(x: Any, aval: Any, slice_aval: Any) -> _Sliced:
    if is_value(x) and (axes := axes_of(x, 0)) is not None:
        leaves = [
            jnp.moveaxis(leaf, axis, 0) if axis else leaf
            for leaf, axis in zip(leaves_of([x]), axes)
        ]
        avals = [
            t if axis is None else _compat.sliced_aval(aval.shape[0], t)
            for t, axis in zip(map(_compat.typeof, leaves), axes)
        ]
        if spec := reshaped_spec(OperandSpec.of(x), avals, slice_aval.shape):
            return _Sliced(spec, leaves, [axis is None for axis in axes])
    array = dense(x, aval)
    return _Sliced(
        OperandSpec.plain(slice_aval, OperandSpec.of(array).fact), [array], [False]
    )


@handles("scan", always=True)
def scan(op: Operation) -> list[Any]:
    step, length = op.params["jaxpr"], op.params["length"]
    num_consts, num_carry = _compat.scan_counts(op.params)
    consts, initial, xs = split(op.items, num_consts, num_carry)
    start = num_consts + num_carry
    xs = list(map(_slice, xs, op.avals[start:], step.in_avals[start:]))
    slices = [x.spec for x in xs]

    initial, specs, body = _find_carries(
        "scan",
        initial,
        step.out_avals,
        lambda specs: retrace(op.scope, step, [*specs_of(consts), *specs, *slices]),
    )
    ys, stacks = [], []
    for spec, aval in zip(body.outputs[num_carry:], step.out_avals[num_carry:]):
        stacked = stacked_spec(spec, length) if is_custom_spec(spec) else None
        ys.append(spec if stacked else OperandSpec.plain(aval, spec.fact))
        stacks.append(stacked or ys[-1])
    body = conform(body, [*specs, *ys])

    # Leaves that all slices share go to the front, as constants.
    fixed, carried = [*body.consts, *leaves_of(consts)], leaves_of(initial)
    pairs = [pair for x in xs for pair in zip(x.leaves, x.shared)]
    shared = [leaf for leaf, flag in pairs if flag]
    jaxpr = body.jaxpr
    if shared:
        mask = [False] * (len(fixed) + len(carried)) + [flag for _, flag in pairs]
        jaxpr = _compat.move_to_front(jaxpr, mask)
    params = _compat.scan_params(op.params, jaxpr, len(shared + fixed), len(carried))
    scanned = [leaf for leaf, flag in pairs if not flag]
    leaves = op.bind(*shared, *fixed, *carried, *scanned, **params)
    return build([*specs, *stacks], leaves)
