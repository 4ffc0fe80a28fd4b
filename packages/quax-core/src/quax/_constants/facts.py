"""What is known of an operand at trace time: a fill, a literal or an equality test.

Facts live in a table beside the arrays, so that plain results stay plain. The table
lasts as long as the outermost `quaxify`, and only literals ever seed it.
"""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._state import state

NAN = math.nan  # Sets find NaN by identity, so every fact uses this one object.
ZERO = frozenset({0.0})
ZERO_OR_NAN = frozenset({0.0, NAN})
FILLS = frozenset({0.0, math.inf, -math.inf, NAN})
UNDEFINED: frozenset[float] = frozenset()
"""Uninitialised memory: no entry is read, so it may become anything."""

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_NOTABLE = FILLS | {
    sign * size
    for size in (1.0, *(float(jnp.finfo(dtype).tiny) for dtype in _FLOATS))
    for sign in (1, -1)
}


@dataclasses.dataclass(frozen=True, eq=False)
class Equality:
    """What `quax.known_equality` knows of a predicate.

    Attributes:
        equal: True for `==`, False for `!=`.
        operands: The two sides, with a `jax.ShapeDtypeStruct` for every array.
    """

    equal: bool
    operands: tuple[Any, Any]

    def _key(self) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(self.operands)
        return self.equal, tuple(leaves), tree

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equality) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


# A set holds every value that an entry may have: one literal, or some of FILLS.
Fact = frozenset[Any] | Equality | None


def possibly(values: Iterable[Any]) -> Fact:
    """The fact that every entry is one of these, if that is worth knowing."""
    fact = frozenset(map(_canonical, values))
    return fact if len(fact) == 1 or fact <= FILLS else None


def _canonical(value: Any) -> Any:
    if value != value:
        return NAN
    return 0.0 if value == 0 else value


def known(x: Any) -> Fact:
    """The fact about an array, a tracer or a Value."""
    if (table := state.facts) and (entry := table.get(id(x))):
        return entry[1]
    # By class, since `isinstance` on an Equinox module runs Python code.
    kind = type(x)
    if issubclass(kind, _HOST):
        if getattr(x, "ndim", 0) or getattr(x, "dtype", None) == jax.dtypes.float0:
            return None
        return possibly([np.asarray(x).item()])
    if issubclass(kind, Disguise):
        return known(x.value)
    return None


class Disguise:
    """A tracer that stands for `value`, and so shares its fact."""

    __slots__ = ()
    value: Any


_HOST = (float, int, complex, np.generic, np.ndarray)


@contextlib.contextmanager
def keeping_facts() -> Iterator[None]:
    """Keep facts in a block that may run after its `quaxify` has returned."""
    if state.facts is not None:
        yield
        return
    table = state.facts = {}
    state.consumed = []
    try:
        yield
    finally:
        table.clear()
        state.facts = None


def remember(x: Any, fact: Fact) -> Any:
    """Record a fact about `x` for as long as `x` lives, and return `x`."""
    table = state.facts
    if fact is not None and table is not None and not issubclass(type(x), _HOST):
        key = id(x)
        table[key] = (weakref.ref(x, lambda _: table.pop(key, None)), fact)
    return x


def forget(x: Any) -> None:
    """Drop the fact about `x`."""
    if state.facts:
        state.facts.pop(id(x), None)


def either(a: Fact, b: Fact) -> Fact:
    """What is known of a value that may be the one or the other."""
    if a == b or b == UNDEFINED:
        return a
    if a == UNDEFINED:
        return b
    if isinstance(a, frozenset) and isinstance(b, frozenset):
        return possibly(a | b)
    return None


def is_fill(fact: Fact) -> bool:
    """Whether a fact says that every entry is zero, infinite or NaN."""
    return isinstance(fact, frozenset) and fact <= FILLS


def is_constant(fact: Fact) -> bool:
    """Whether a fact rules out any tangent. A fill that may have one includes NaN."""
    return isinstance(fact, frozenset) and NAN not in fact


def portable(fact: Fact) -> Fact:
    """The part of a fact that enters a sub-program.

    Each distinct fact costs a compilation there, so most literals stay behind.
    """
    return None if isinstance(fact, frozenset) and not fact <= _NOTABLE else fact


def known_fill(x: Any) -> frozenset[float] | None:
    """In a rule or a hook: the fill values that the entries of `x` can have.

    A fill comes from a literal 0, ±inf or NaN, as in `jnp.zeros`, never from the
    contents of an array. Quax follows it through shape operations, selects, casts,
    sums, products, inner jits, branches and loops. A huge fill is allocated only
    if the rule goes on to compute with it.

    Returns:
        A non-empty subset of `{0.0, inf, -inf, math.nan}`, or `None` if `x` is not
        a fill. `{0.0}` means exactly zero; `0 * y` gives `{0.0, nan}`.
    """
    fact = known(x)
    return (fact or ZERO) if isinstance(fact, frozenset) and fact <= FILLS else None


def known_literal(x: Any) -> bool | int | float | complex | None:
    """In a rule or a hook: the one literal that every entry of `x` equals.

    As an operand of a non-inlined jit, a branch or a loop, a literal stays known
    only if it is a fill, ±1, or ± the smallest normal number of a float type.
    """
    fact = known(x)
    return next(iter(fact)) if isinstance(fact, frozenset) and len(fact) == 1 else None


def known_equality(x: Any) -> Equality | None:
    """In a rule or a hook: whether `x` came from `==` or `!=` on a Value."""
    fact = known(x)
    return fact if isinstance(fact, Equality) else None
