"""Finding the structure in which each value goes round a loop.

The body is traced on the initial values, what it returns is joined with them, and
so on until nothing changes.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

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
from .._constants.recipes import recipe_of
from .._constants.zeros import NO, both, of_results, zeros_of
from .._dispatch.operation import Scope
from .._errors import is_annotated
from .._jax._compat import Aval, Jaxpr, ShapedArray
from .._jax.jaxprs import array_types
from .._state import changed, state
from .._subprograms.joining import can_fit, common_spec, convert, fitted
from .._subprograms.retrace import Program, retrace, trace, with_zeros
from .._subprograms.specs import OperandSpec, specs_of
from .._values.value import Item, Value
from .._values.watch import MaterialisationError
from .spreading import spread

PASSES = 8
"""How often one carry may change structure before the loop is refused."""

MANY_CARRIES = 8
"""With more, a loop that has not settled in three passes goes on by `spread`."""

Found = tuple[list[Item], list[OperandSpec], Program]


@dataclasses.dataclass(frozen=True)
class Loop:
    """A `scan` or a `while_loop`.

    Attributes:
        step: The body. It takes `consts`, the carries, and `slices` of a scan's `xs`.
        initial: The carries' first values.
        allowed: Whether a Value of some spec may be a carry.
    """

    name: str
    scope: Scope
    step: Jaxpr
    consts: Sequence[Item]
    initial: Sequence[Item]
    slices: Sequence[OperandSpec] = ()
    allowed: Callable[[OperandSpec], bool] = lambda _: True

    def body(self, specs: Sequence[OperandSpec], follows_zeros: bool) -> Program:
        """The body on carries of these specs, perhaps with its results' zeros."""
        inputs = [*specs_of(self.consts), *specs, *self.slices]
        body = retrace(self.scope, self.step, inputs, self.consts)
        if not follows_zeros:
            return body
        zeros = [*map(zeros_of, self.consts), *(spec.known_zeros for spec in specs)]
        zeros += [NO] * len(self.slices)
        recipes = list(map(recipe_of, self.consts))
        recipes += [None] * (len(inputs) - len(self.consts))
        return with_zeros(body, of_results(self.step, zeros, recipes)[: len(specs)])


class _Carry:
    """What is known so far of the spec in which one value goes round a loop."""

    def __init__(
        self,
        loop: str,
        position: int,
        initial: OperandSpec,
        aval: ShapedArray,
        capped: bool,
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
        knows_the_same = after.fact == before.fact and after.zeros == before.zeros
        return not (knows_the_same and after.matches(before))

    def can_wait(self, result: OperandSpec) -> bool:
        """Whether the result is still a fill, whose type a later pass may replace.

        In a chain of carries, `dt * zeros` has another unit at each pass.
        """
        is_blank = self.spec.tree is None and is_fill(self.spec.fact)
        return is_blank and result.tree is not None and is_fill(result.fact)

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

    def start(self, x: Item) -> Item:
        """The initial value, in the spec that the carry ended up with."""
        try:
            return convert(x, self.spec)
        except Exception as error:  # A type may refuse with an error of any class.
            if self.drift is None:
                raise
            raise self.error("has no form that fits every iteration") from error


def _has_inexact_dtype(aval: Aval) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)


def find_carries(loop: Loop) -> Found:
    """The initial values converted to the carries' specs, those specs, and the body."""
    try:
        return _find(loop)
    except TypeError:
        # A carry such as `[x, 0]` may get the unit of its zero in a later iteration.
        carries = _fresh(loop)
        for carry, x in zip(carries, loop.initial):
            if _has_inexact_dtype(carry.aval):
                carry.follows_zeros = True
                carry.spec = carry.spec.with_zeros(zeros_of(x))
        if any(c.follows_zeros and c.spec.known_zeros is not NO for c in carries):
            with contextlib.suppress(TypeError):
                return _iterate(loop, carries)
        raise


def _fresh(loop: Loop, capped: bool = False) -> list[_Carry]:
    avals = array_types(loop.step.jaxpr.outvars)
    specs = enumerate(zip(specs_of(loop.initial), avals))
    return [_Carry(loop.name, i, spec, aval, capped) for i, (spec, aval) in specs]


def _find(loop: Loop) -> Found:
    """Iterate, and try once more after either of two failures that have a remedy.

    A carry that kept growing, as a sparse one may, has its size fixed. A carry that
    began as plain zeros and was refused is given the type that the body suggests.
    """
    carries = _fresh(loop)
    try:
        return _iterate(loop, carries)
    except Exception as error:  # A type may refuse with an error of any class.
        # Growing without end shows as too many passes, or as a type's own size limit.
        grown = any(carry.has_grown() for carry in carries)
        grown = grown and isinstance(error, TypeError | ValueError)
        if not grown and not _may_lack_a_type(error, _fresh(loop)):
            raise
    # Either way, what the second attempt returns has passed the same checks.
    carries = _fresh(loop, capped=grown)
    if not grown:
        _propose(loop, carries)
    return _iterate(loop, carries)


def _may_lack_a_type(error: Exception, carries: Sequence[_Carry]) -> bool:
    """Whether a Value refused an operation, and a carry began as zeros with no unit."""
    if not is_annotated(error) or isinstance(error, MaterialisationError):
        return False
    facts = [carry.spec.fact for carry in carries]
    return any(map(is_fill, facts)) and not any(map(is_undecided, facts))


def _propose(loop: Loop, carries: Sequence[_Carry]) -> None:
    """Give the carries that begin as fills the structures that the body suggests.

    In `solve(a, carry) + x` with `x` in metres, the solution of zeros is a bare
    number, which cannot be added to `x`. So here all that derives from such a carry
    is undecided, and fits whatever it meets. Later passes check the proposal.
    """
    for carry in carries:
        if is_fill(fact := carry.spec.fact) and _has_inexact_dtype(carry.aval):
            carry.spec = carry.spec.knowing(fact | UNDECIDED)
    facts = [carry.spec.fact for carry in carries]
    with changed(proposing=True):
        for count in itertools.count():
            is_open = any(is_undecided(carry.spec.fact) for carry in carries)
            if not is_open or _one_pass(loop, carries, count) is not None:
                break
    if state.proposing:
        return  # An enclosing loop is proposing too, and will check for both.
    for carry, fact in zip(carries, facts):
        if is_undecided(carry.spec.fact):
            carry.spec = carry.spec.knowing(decided(fact))


def _iterate(loop: Loop, carries: Sequence[_Carry]) -> Found:
    count = 0
    while (body := _one_pass(loop, carries, count)) is None:
        count += 1
    body = fitted(body, [c.spec if c.is_full() else None for c in carries])
    converted = [carry.start(x) for carry, x in zip(carries, loop.initial)]
    return converted, [carry.spec for carry in carries], body


def _one_pass(loop: Loop, carries: Sequence[_Carry], count: int) -> Program | None:
    """Trace the body, after `count` passes. Give it if it changes no carry."""
    follows_zeros = any(carry.follows_zeros for carry in carries)
    for carry in carries:
        if not _is_allowed(loop, carry):
            carry.spec = OperandSpec.plain(carry.aval)
    body = loop.body([carry.spec for carry in carries], follows_zeros)
    pairs = list(zip(carries, body.outputs))
    waits = [carry.can_wait(out) for carry, out in pairs]
    changes = [c.meet(out) for (c, out), wait in zip(pairs, waits) if not wait]
    if not any(changes):
        changes = [c.meet(out) for (c, out), wait in zip(pairs, waits) if wait]
    if not any(changes):
        return body
    if count == 2 and len(carries) > MANY_CARRIES:
        _spread(loop, carries, follows_zeros)
    for carry, x in zip(carries, loop.initial):
        if carry.drift is not None and carry.spec.tree is None:
            # Fail here, before the body fails less clearly on a plain carry.
            trace(lambda y, carry=carry: [carry.start(y)], specs_of([x]))
    return None


def _is_allowed(loop: Loop, carry: _Carry) -> bool:
    return carry.spec.tree is None or loop.allowed(carry.spec)


def _spread(loop: Loop, carries: Sequence[_Carry], follows_zeros: bool) -> None:
    """Make quick passes, for as long as the carries change in the usual way."""

    def is_usual(carry: _Carry) -> bool:
        return carry.drift is None and _is_allowed(loop, carry)

    def meet(results: dict[int, OperandSpec]) -> dict[int, OperandSpec]:
        pairs = [(carries[i], spec) for i, spec in results.items()]
        changed = [c for c, spec in pairs if not c.can_wait(spec) and c.meet(spec)]
        if not all(map(is_usual, changed)):
            return {}
        return {carry.position: carry.spec for carry in changed}

    if all(map(is_usual, carries)):
        specs = [carry.spec for carry in carries]
        spread(
            loop.scope, loop.step, loop.consts, loop.slices, specs, meet, follows_zeros
        )
