"""What is known of an operand at trace time: a fill, a literal or an equality test.

Under `jit`, `jnp.zeros(3)` is a tracer like any other. Yet a rule needs to know that it
is zeros: those may be added to metres, and ones may not. So we record a *fact* about
each array that comes from Python numbers in the program. A *fill* is an array whose
entries are all 0, ±inf or NaN, the values that are the same in every unit.

No fact comes from an array's contents.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._values.value import Value
from .knowledge import HOST, knowledge, record

T = TypeVar("T")

NAN = math.nan  # Sets find NaN by identity, so every fact uses this one object.
ZERO = frozenset({0.0})
ZERO_OR_NAN = frozenset({0.0, NAN})
FILLS = frozenset({0.0, math.inf, -math.inf, NAN})
NOT_FINITE = FILLS - ZERO
UNDEFINED: frozenset[float] = frozenset()
"""Uninitialised memory: no entry is read, so it may become anything."""
UNDECIDED = frozenset({"undecided"})
"""A mark on an array that is computed from a loop's carry of still unknown type.

Rules take such an array for a fill, which can have any unit. That may be untrue, so a
program traced with it only proposes a type for the carry, and is never run.
"""
_ANY_FILL = FILLS | UNDECIDED

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
# The literals that stay known inside a sub-program: see `portable`.
_NOTABLE = _ANY_FILL | {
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

    def _key(self) -> tuple[Hashable, ...]:
        leaves, tree = jax.tree.flatten(self.operands)
        return self.equal, tuple(leaves), tree

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equality) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


# A set holds every value that an entry may have: one literal, or some of FILLS.
# The tangent of such an array is a fill too, wherever the array is finite.
Fact = frozenset[Any] | Equality | None


def possibly(values: Iterable[Any]) -> Fact:
    """The fact that every entry is one of these; `None` unless a literal or a fill."""
    fact = frozenset(map(_canonical, values))
    return fact if len(fact) == 1 or fact <= _ANY_FILL else None


def _canonical(value: Any) -> Any:
    if value != value:
        return NAN
    return 0.0 if value == 0 else value


def fact_of(x: Any) -> Fact:
    """The fact about an array, a tracer or a Value."""
    if (fact := knowledge(x).fact) is not None:
        return fact
    # By class, since `isinstance` on an Equinox module runs Python code.
    kind = type(x)
    if issubclass(kind, HOST):
        if getattr(x, "ndim", 0) or getattr(x, "dtype", None) == jax.dtypes.float0:
            return None
        if (array := np.asarray(x)).dtype == object:  # An integer past 64 bits.
            return None
        dtype = jax.dtypes.canonicalize_dtype(getattr(x, "dtype", array.dtype))
        return literal(array.item(), dtype)
    if issubclass(kind, Disguise):
        return fact_of(x.value)
    return None


@functools.lru_cache(128, typed=True)
def literal(value: complex, dtype: DTypeLike) -> Fact:
    """The fact that every entry is a Python number, once that is held in a dtype.

    Nothing is known if the dtype turns it into something else: 1e300 is infinite in
    float32, and some processors take 1e-40 for zero.
    """
    if jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(all="ignore"):
            held = complex(np.asarray(value).astype(dtype))
        if value != value or value in FILLS:
            fits = held == value or (held != held and value != value)
        else:
            fits = float(jnp.finfo(dtype).tiny) <= abs(held) < math.inf
    elif jnp.issubdtype(dtype, jnp.integer):
        fits = (
            type(value) is int and jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max
        )
    else:
        fits = type(value) is bool
    return possibly([value]) if fits else None


class Disguise:
    """A tracer that stands for `value`, and so shares its fact."""

    __slots__ = ()
    value: Value


def remember(x: T, fact: Fact) -> T:
    """Record a fact about `x` for as long as `x` lives, and return `x`."""
    if fact is not None:
        record(x, "fact", fact)
    return x


def forget(x: object) -> None:
    """Drop the fact about `x`."""
    if knowledge(x).fact is not None:
        record(x, "fact", None)


def either(a: Fact, b: Fact) -> Fact:
    """What is known of a value that may be the one or the other."""
    if a == b or b == UNDEFINED:
        return a
    if a == UNDEFINED:
        return b
    if isinstance(a, frozenset) and isinstance(b, frozenset):
        return possibly(a | b)
    return None


def is_fill(fact: Fact) -> TypeGuard[frozenset[Any]]:
    """Whether a fact says that every entry is zero, infinite or NaN."""
    return isinstance(fact, frozenset) and fact <= _ANY_FILL


def is_undecided(fact: Fact) -> bool:
    """Whether a fact holds only for the sake of a proposal: see `UNDECIDED`."""
    return isinstance(fact, frozenset) and fact >= UNDECIDED


def decided(fact: Fact) -> Fact:
    """A fact without the mark of `UNDECIDED`."""
    return fact - UNDECIDED if isinstance(fact, frozenset) else fact


def is_constant(fact: Fact) -> bool:
    """True if the array is a constant, so that its tangent is zero.

    An array such as `0 * x` also looks like zeros, but depends on `x`. We record it
    as possibly NaN, which tells the two apart.
    """
    return isinstance(fact, frozenset) and NAN not in fact


def portable(fact: Fact) -> Fact:
    """The part of a fact that enters a sub-program.

    A sub-program is traced and compiled again for each distinct fact. If every literal
    went in, `f(x, 2.0)` and `f(x, 3.0)` would not share a compilation.
    """
    return None if isinstance(fact, frozenset) and not fact <= _NOTABLE else fact


def known_fill(x: Any) -> frozenset[float] | None:
    """In a rule or a hook: the fill values that the entries of `x` can have.

    A fill comes from a literal 0, ±inf or NaN, as in `jnp.zeros`, never from the
    contents of an array. Quax follows it through shape operations, selects, casts,
    sums, products, inner jits, branches and loops. Zeros that a function with a custom
    derivative returns are no fill if they may have a tangent. A huge fill is allocated
    only if the rule goes on to compute with it.

    Returns:
        A non-empty subset of `{0.0, inf, -inf, math.nan}`, or `None` if `x` is not
        a fill. `{0.0}` means exactly zero; `0 * y` gives `{0.0, nan}`.
    """
    fact = fact_of(x)
    if not is_fill(fact):
        return None
    return (fact - UNDECIDED) or ZERO  # Uninitialised memory may as well be zeros.


def known_literal(x: Any) -> bool | int | float | complex | None:
    """In a rule or a hook: the one literal that every entry of `x` equals.

    As an operand of a non-inlined jit, a branch or a loop, a literal stays known
    only if it is a fill, ±1, or ± the smallest normal number of a float type.
    """
    fact = fact_of(x)
    return next(iter(fact)) if isinstance(fact, frozenset) and len(fact) == 1 else None


def known_equality(x: Any) -> Equality | None:
    """In a rule or a hook: whether `x` came from `==` or `!=` on a Value.

    Of several `==` joined by `|`, or `!=` joined by `&`, this gives the first.
    """
    fact = fact_of(x)
    return fact if isinstance(fact, Equality) else None
