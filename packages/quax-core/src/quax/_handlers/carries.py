"""Finding the structure in which each value goes round a loop.

The body is traced on the initial values, what it returns is joined with them, and
so on until nothing changes.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from .._constants.facts import (
    UNDECIDED,
    UNDEFINED,
    ZERO,
    decided,
    either,
    is_fill,
    is_undecided,
)
from .._constants.zeros import NO, Zeros, both, zeros_of
from .._errors import is_annotated
from .._state import changed, state
from .._subprograms.joining import can_fit, common_spec, convert, fitted
from .._subprograms.retrace import Program, trace, with_zeros
from .._subprograms.specs import OperandSpec, specs_of
from .._values.value import Value
from .._values.watch import MaterialisationError

PASSES = 8
"""How often one carry may change structure before the loop is refused."""


TraceBody = Callable[[list[OperandSpec]], Program]
Found = tuple[list[Any], list[OperandSpec], Program]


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
        counter = getattr(aval, "shape", ()) == () and not _has_inexact_dtype(aval)
        self.spec = initial.knowing(fact if is_fill(fact) and not counter else None)
        self.history = [self.spec]
        self.drift: tuple[OperandSpec, OperandSpec] | None = None
        """The first change of metadata that no `join` hook explained."""
        self.drifting = False
        self.follows_zeros = False
        """Whether to keep track of which entries are still zero."""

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
        if self.follows_zeros:
            after = after.with_zeros(
                both(before.known_zeros, result.known_zeros, self.aval.shape)
            )
        self.spec = after
        return not after.matches(before) or (after.fact, after.zeros) != (
            before.fact,
            before.zeros,
        )

    def has_grown(self) -> bool:
        """Whether `join` has changed its structure, and its type has `fit_into`."""
        kind = self.spec.kind
        fits = getattr(kind, "fit_into", Value.fit_into) is not Value.fit_into
        return fits and sum(spec.kind is kind for spec in self.history) > 1

    def is_full(self) -> bool:
        """Whether its structure is now fixed, so that results must fit into it."""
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


def _has_inexact_dtype(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def find_carries(
    loop: str,
    initial: Sequence[Any],
    avals: Sequence[Any],
    trace_body: TraceBody,
    zeros_after: Callable[[list[Zeros]], list[Zeros]],
    allowed: Callable[[OperandSpec], bool] = lambda _: True,
) -> Found:
    """The initial values converted to the carries' specs, those specs, and the body.

    `zeros_after` gives the carries' zeros after one iteration, from those before it.
    """

    def fresh(capped: bool = False) -> list[_Carry]:
        specs = enumerate(zip(specs_of(initial), avals))
        return [_Carry(loop, i, spec, aval, capped) for i, (spec, aval) in specs]

    def following_zeros(specs: list[OperandSpec]) -> Program:
        zeros = zeros_after([spec.known_zeros for spec in specs])
        return with_zeros(trace_body(specs), zeros[: len(specs)])

    try:
        return _find(fresh, initial, trace_body, allowed)
    except TypeError:
        # A carry such as `[x, 0]` may get the unit of its zero in a later iteration.
        carries = fresh()
        for carry, x in zip(carries, initial):
            if _has_inexact_dtype(carry.aval):
                carry.follows_zeros = True
                carry.spec = carry.spec.with_zeros(zeros_of(x))
        if not any(c.follows_zeros and c.spec.known_zeros is not NO for c in carries):
            raise
        with contextlib.suppress(TypeError):
            return _iterate(carries, initial, following_zeros, allowed)
        raise


def _find(
    fresh: Callable[..., list[_Carry]],
    initial: Sequence[Any],
    trace_body: TraceBody,
    allowed: Callable[[OperandSpec], bool],
) -> Found:
    """Iterate, and try once more after either of two failures that have a remedy.

    A carry that kept growing, as a sparse one may, has its size fixed. A carry that
    began as plain zeros and was refused is given the type that the body suggests.
    """
    carries = fresh()
    try:
        return _iterate(carries, initial, trace_body, allowed)
    except Exception as error:
        # Growing without end shows as too many passes, or as a type's own size limit.
        grown = any(carry.has_grown() for carry in carries)
        grown = grown and isinstance(error, TypeError | ValueError)
        if not grown and not _may_lack_a_type(error, fresh()):
            raise
    # Either way, what the second attempt returns has passed the same checks.
    carries = fresh(capped=grown)
    if not grown:
        _propose(carries, initial, trace_body, allowed)
    return _iterate(carries, initial, trace_body, allowed)


def _may_lack_a_type(error: Exception, carries: Sequence[_Carry]) -> bool:
    """Whether a Value refused an operation, and a carry began as zeros with no unit."""
    if not is_annotated(error) or isinstance(error, MaterialisationError):
        return False
    facts = [carry.spec.fact for carry in carries]
    return any(map(is_fill, facts)) and not any(map(is_undecided, facts))


def _propose(
    carries: Sequence[_Carry],
    initial: Sequence[Any],
    trace_body: TraceBody,
    allowed: Callable[[OperandSpec], bool],
) -> None:
    """Give the carries that begin as fills the structures that the body suggests.

    In `solve(a, carry) + x` with `x` in metres, the solution of zeros is a bare
    number, which cannot be added to `x`. So here all that derives from such a carry
    is undecided, and fits whatever it meets. Later passes check the proposal.
    """
    for carry in carries:
        if is_fill(fact := carry.spec.fact) and _has_inexact_dtype(carry.aval):
            carry.spec = carry.spec.knowing(fact | UNDECIDED)  # pyright: ignore
    facts = [carry.spec.fact for carry in carries]
    with changed(proposing=True):
        while any(is_undecided(carry.spec.fact) for carry in carries):
            if _one_pass(carries, initial, trace_body, allowed) is not None:
                break
    if state.proposing:
        return  # An enclosing loop is proposing too, and will check for both.
    for carry, fact in zip(carries, facts):
        if is_undecided(carry.spec.fact):
            carry.spec = carry.spec.knowing(decided(fact))


def _iterate(
    carries: Sequence[_Carry],
    initial: Sequence[Any],
    trace_body: TraceBody,
    allowed: Callable[[OperandSpec], bool],
) -> Found:
    while (body := _one_pass(carries, initial, trace_body, allowed)) is None:
        pass
    body = fitted(body, [c.spec if c.is_full() else None for c in carries])
    converted = [carry.start(x) for carry, x in zip(carries, initial)]
    return converted, [carry.spec for carry in carries], body


def _one_pass(
    carries: Sequence[_Carry],
    initial: Sequence[Any],
    trace_body: TraceBody,
    allowed: Callable[[OperandSpec], bool],
) -> Program | None:
    """Trace the body once. Give it if it leaves every carry as it was."""
    for carry in carries:
        if carry.spec.tree is not None and not allowed(carry.spec):
            carry.spec = OperandSpec.plain(carry.aval)
    body = trace_body([carry.spec for carry in carries])
    changes = [carry.meet(out) for carry, out in zip(carries, body.outputs)]
    if not any(changes):
        return body
    for carry, x in zip(carries, initial):
        if carry.drift is not None and carry.spec.tree is None:
            # Fail here, before the body fails less clearly on a plain carry.
            trace(lambda y, carry=carry: [carry.start(y)], specs_of([x]))
    return None
