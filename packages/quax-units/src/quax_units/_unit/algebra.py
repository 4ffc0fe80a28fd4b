"""The unit of a sum or a product.

Users see the result in a unit that follows fixed rules: a sum is in the finer of its
operands' units, and a product loses the parts that cancel. Those rules can call for a
huge factor (kpc + km is in km), which would overflow float32 a few operations later.
So inside a trace we put a large factor off, by using a `Working` unit. If the dtype
cannot afford the factor when the value leaves, it stays in the units typed.
"""

import functools
import itertools
import math
from fractions import Fraction
from typing import Literal

from .limits import APART, FAR, MODERATE, WIDEST
from .registry import as_unit
from .token import (
    ONE,
    Atom,
    Exit,
    Exponents,
    Marks,
    Unit,
    collect,
    guess_marks,
    marked,
    unit_from,
    working,
)

Meeting = Literal["sum", "least", "choice", "loop"]

_SEARCH = 1000
"""We give up looking for factors that cancel if there are more combinations."""


def working_unit_for(shown: Unit, size: Unit, marks: Marks = frozenset()) -> Unit:
    """The unit in which to hold a value of about 1 `size`, that users see in `shown`.

    That is `shown` itself if the two are close, and otherwise a `Working` unit.
    """
    shift = round(bits_between(size, shown))
    return working(shown, size, shift if abs(shift) > MODERATE else 0, marks)


@functools.cache
def meeting(units: frozenset[Unit], how: Meeting) -> Unit:
    """The unit to which operands of one dimension are all converted.

    We want the converted magnitudes to stay near 1, but cannot see them when tracing.
    So we assume that each was near 1 in its own unit, and use the largest unit. If the
    units are very far apart, that assumption must be wrong or one operand negligible,
    as in Å + m/s × 1e-15 s. Then we stay close to the unit that users will see.

    Either way that is a guess. If a bad one could cost float32 its range, the unit is
    marked, and `overflow.py` checks the powers and products of the result.

    Args:
        units: The operands' units.
        how: `"sum"` if the result is about as large as the largest operand, `"least"`
            if it is the smallest, `"choice"` if it may be any of them, and `"loop"` for
            a carry or a branch's result.
    """
    shown = min((unit.shown for unit in units), key=lambda unit: unit.preference)
    if not all(unit.multiplicative for unit in units):
        return shown
    sizes = sorted((unit.size for unit in units), key=_by_size)
    marks = frozenset().union(*(unit.marks for unit in units))
    if how == "loop":
        size, marks = _size_of_carry(shown, sizes), exit_marks(marks)
    else:
        size = _size_of_result(shown, sizes[0], sizes[-1], how)
    typed = sorted(map(as_typed, sizes), key=_by_size)
    finest, coarsest = typed[0], typed[-1]
    if bits_between(coarsest, finest) > FAR and not shown.is_number:
        trusts_coarsest = how != "least" and _is_deliberate(coarsest, finest)
        order = (coarsest, finest) if trusts_coarsest else (finest, coarsest)
        may_be_larger = not (how == "least" or (trusts_coarsest and how == "sum"))
        marks = (marks - exit_marks(marks)) | {Exit((*order, shown), may_be_larger)}
    return working_unit_for(shown, size, marks)


def exit_marks(marks: Marks) -> Marks:
    """Those of some marks that are an `Exit`."""
    return frozenset(mark for mark in marks if type(mark) is Exit)


def _size_of_result(shown: Unit, finest: Unit, coarsest: Unit, how: Meeting) -> Unit:
    if how == "sum" and _is_deliberate(coarsest, finest):
        # Leave the finer operand room, in case the coarser is zero.
        excess = math.ceil(bits_between(coarsest, finest)) - WIDEST
        return coarsest * _TWO ** -min(max(excess, 0), FAR)
    if bits_between(coarsest, finest) <= APART:
        return coarsest
    return max(finest, min(coarsest, shown * _TWO**APART, key=_by_size), key=_by_size)


def _size_of_carry(shown: Unit, sizes: list[Unit]) -> Unit:
    hints = sorted(map(as_typed, sizes), key=_by_size)
    if bits_between(hints[-1], hints[0]) > APART and hints[0].scale >= shown.scale:
        return shown

    # A loop is traced until its carry's unit stops changing. Choosing the unit with the
    # fewest factors makes sure that it does.
    def length(unit: Unit) -> Fraction | int:
        return 1 if unit is shown else max(1, sum(abs(e) for _, e in unit.factors))

    return min(reversed(sizes), key=length)


@functools.cache
def narrow_sum(a: Unit, b: Unit, limit: int) -> Unit | None:
    """The coarser unit, if a sum in a narrow dtype cannot afford the finer one."""
    finest, coarsest = sorted((a, b), key=_by_size)
    if bits_between(coarsest, finest) <= limit or a.is_number or b.is_number:
        return None
    others = (a.marks | b.marks) - exit_marks(a.marks | b.marks)
    return marked(coarsest, others | {Exit((coarsest.shown, finest.shown))})


@functools.cache
def bits_between(a: Unit, b: Unit) -> float:
    """The binary logarithm of the factor that converts from `a` to `b`."""
    return log2(a.scale / b.scale)


def _by_size(unit: Unit) -> tuple[Fraction, tuple[object, ...]]:
    return unit.scale, unit.preference


def _is_deliberate(unit: Unit, other: Unit) -> bool:
    """Whether to trust `unit`, more than `other`, as a hint of its magnitude's size.

    People write numbers of any size in SI, but choose a unit like kpc because it suits
    the number. So we trust the unit that is further from SI, unless it is only an
    unsimplified product such as km·Myr/s.
    """
    is_further = abs(log2_in_si(unit)) > abs(log2_in_si(other))
    return is_further and _cancelling_part(unit) is None


_TWO = Atom("two", "2", 2.0, ()).unit


def as_typed(size: Unit) -> Unit:
    """A size without the powers of two that `_size_of_result` has put in."""
    return unit_from(f for f in size.factors if f[0] != _TWO.factors[0][0])


def log2(number: Fraction) -> float:
    """`log2(abs(number))`, even for a number outside the range of a float."""
    return math.log2(abs(number.numerator)) - math.log2(number.denominator)


def log2_in_si(unit: Unit) -> float:
    """The binary logarithm of a unit's size in SI, whose unit of mass is not pint's."""
    return log2(unit.scale) - dict(unit.roots).get("gram", 0) * math.log2(1000)


@functools.cache
def public_units(unit: Unit, limit: int) -> tuple[Unit, ...]:
    """The units in which a magnitude may leave the trace, best first.

    The best is `unit.shown`, unless converting to it takes a factor beyond 2^`limit`.
    Then we keep the units typed. There are others only if the best is a guess.
    """
    exits = [mark for mark in unit.marks if isinstance(mark, Exit)]
    listed = [mark.units for mark in exits if unit.shown in mark.units]
    if listed:
        # What `convert` asked for comes before a guess.
        options = min(listed, key=lambda units: (len(units), str(units)))
        is_affordable = all(abs(bits_between(u, unit.shown)) <= limit for u in options)
        return (unit.shown,) if is_affordable else options
    if unit.shown.is_number:
        limit *= 4  # A ratio becomes a plain array if the dtype can hold it at all.
    typed = as_typed(unit.size)
    best = unit.shown if abs(unit.shift) <= limit else typed
    if not unit.is_guess or limit > FAR:
        return (best,)
    # After a product, these stand in for the units between which we guessed.
    if any(mark.may_be_larger for mark in exits):
        return best, unit.shown, typed, si_unit(unit)
    # The size of a number in km³/kpc² says little about the guess that went into it.
    return (best,) if _cancelling_part(typed) else (best, unit.shown, typed)


@functools.cache
def si_unit(unit: Unit) -> Unit:
    """The product of SI's base units that measures the same as a unit."""
    bases = [
        as_unit("kilogram" if root == "gram" else root, like=unit) ** power
        for root, power in unit.roots
    ]
    return math.prod(bases, start=ONE)


@functools.cache
def product(a: Unit, b: Unit) -> tuple[Unit, Fraction]:
    """The unit of a product inside a trace, and the factor for its magnitude."""
    label, _ = label_of_product(a.shown, b.shown)
    size = a.size * b.size
    unit = (
        working_unit_for(ONE, size)
        if label.is_number
        else working_unit_for(label, size, guess_marks(a, b))
    )
    return unit, (a * b * unit**-1).scale


@functools.cache
def label_of_product(a: Unit, b: Unit) -> tuple[Unit, Fraction]:
    """The label of a product, and the factor by which to multiply its magnitude.

    Atoms that cancel, like min/s or ms/(kΩ·µF), go into the factor. Left in, they
    would pile up in a loop until the magnitude overflowed. The exception is a factor
    so extreme, like pc³/cm³, that applying it would cause the overflow.
    """
    if a is ONE or b is ONE:
        return a * b, Fraction(1)
    whole = a * b
    unit = without_cancelling(whole)
    factor = (whole * unit**-1).scale
    return (unit, factor) if abs(log2(factor)) < WIDEST else (whole, Fraction(1))


def without_cancelling(unit: Unit) -> Unit:
    """A unit less each group of its factors that is a number."""
    while (number := _cancelling_part(unit)) is not None:
        unit = unit * number**-1
    return unit


def _cancelling_part(unit: Unit) -> Unit | None:
    """A smallest group of a unit's factors, whole or in part, that is a number."""
    count = len(unit.factors)
    is_whole = all(exponent.denominator == 1 for _, exponent in unit.factors)
    for size in range(1, count + 1):
        if size == 3 and dependence([atom.roots for atom, _ in unit.factors]) is None:
            return None
        if math.comb(count, size) > _SEARCH:
            return None
        for group in itertools.combinations(unit.factors, size):
            weights = dependence([atom.roots for atom, _ in group])
            if weights is None or not all(weights):
                continue
            shares = [exponent / w for (_, exponent), w in zip(group, weights)]
            if min(shares) > 0 or max(shares) < 0:
                share = min(shares, key=abs)
                if is_whole:  # Whole exponents stay whole.
                    step = math.lcm(*(w.denominator for w in weights))
                    share = math.trunc(share / step) * step
                if share:
                    return unit_from((f[0], w * share) for f, w in zip(group, weights))
    return None


def dependence(vectors: list[Exponents]) -> list[Fraction] | None:
    """Weights for which these exponents sum to zero. The last nonzero weight is 1."""
    reduced: list[tuple[dict[str, Fraction], list[Fraction]]] = []
    for index, vector in enumerate(vectors):
        row = dict(vector)
        weights = [Fraction(i == index) for i in range(len(vectors))]
        for other, other_weights in reduced:
            pivot = next(iter(other))
            ratio = row.get(pivot, 0) / other[pivot]
            removed = ((root, -ratio * power) for root, power in other.items())
            row = dict(collect([*row.items(), *removed]))
            weights = [w - ratio * v for w, v in zip(weights, other_weights)]
        if not row:
            return weights
        reduced.append((row, weights))
    return None
