"""The unit of a sum or a product.

Users see the result in a unit that follows fixed rules: a sum is in the finer of its
operands' units, and a product loses the parts that cancel. Those rules can call for a
huge factor (kpc + km is in km), which would overflow float32 a few operations later.
So inside a trace we put a large factor off, by using a `Working` unit.
"""

import functools
import itertools
import math
from fractions import Fraction
from typing import Any, Literal

from ._unit import ONE, Atom, Unit, collect, unit_from, working

_MODERATE = 2**12
"""A factor up to this is applied at once. Its sixth power is well within float32."""
_APART = 2**18
"""If two operands' units differ by more than this, we stop assuming that both
magnitudes are near 1. Its sixth power still fits float32."""
_WIDEST = 2**80
"""A sum divides its finer operand by at most this, so that it does not underflow."""
_SEARCH = 1000
"""We give up looking for factors that cancel if there are more combinations."""


def near(shown: Unit, size: Unit, marks: frozenset[str] = frozenset()) -> Unit:
    """The unit in which to hold a value of about 1 `size`, that users see in `shown`.

    That is `shown` itself if the two are close, and otherwise a `Working` unit.
    """
    # Cancel first: the scale of km^500000, from a long `prod`, has millions of digits.
    shift = round(log2((size * shown**-1).scale))
    return working(shown, size, shift if 2 ** abs(shift) > _MODERATE else 0, marks)


@functools.cache
def meeting(units: frozenset[Unit], how: Literal["sum", "choice", "loop"]) -> Unit:
    """The unit to which operands of one dimension are all converted.

    We want the converted magnitudes to stay near 1, but cannot see them when tracing.
    So we assume that each was near 1 in its own unit, and use the largest unit. If the
    units are very far apart, that assumption must be wrong or one operand negligible,
    as in Å + m/s × 1e-15 s. Then we stay close to the unit that users will see.

    Args:
        units: The operands' units.
        how: `"sum"` if the result is about as large as the largest operand, `"choice"`
            if it may be any of them, and `"loop"` for a carry or a branch's result.
    """
    shown = min((unit.shown for unit in units), key=lambda unit: unit.preference)
    if not all(unit.multiplicative for unit in units):
        return shown
    sizes = sorted((unit.size for unit in units), key=_by_size)
    if how == "loop":
        hints = sorted(map(_as_typed, sizes), key=_by_size)
        if hints[-1].scale > hints[0].scale * _APART and hints[0].scale >= shown.scale:
            return shown
        # A loop is traced until its carry's unit stops changing. Choosing the unit
        # with the fewest factors makes sure that it does.
        length = lambda u: (
            1 if u is shown else max(1, sum(abs(e) for _, e in u.factors))
        )
        return near(shown, min(sizes[::-1], key=length))
    finest, size = sizes[0], sizes[-1]
    if how == "sum" and _is_deliberate(size, finest):
        size = _at_most(size, finest, _WIDEST)
    elif size.scale > finest.scale * _APART:
        size = max(finest, _at_most(size, shown, _APART), key=_by_size)
    return near(shown, size, frozenset().union(*(unit.marks for unit in units)))


def _by_size(unit: Unit) -> tuple[Any, ...]:
    return unit.scale, unit.preference


def _is_deliberate(unit: Unit, other: Unit) -> bool:
    """Whether to trust `unit`, more than `other`, as a hint of its magnitude's size.

    People write numbers of any size in SI, but choose a unit like kpc because it suits
    the number. So we trust the unit that is further from SI, unless it is only an
    unsimplified product such as km·Myr/s.
    """
    is_further = abs(log2_in_si(unit)) > abs(log2_in_si(other))
    return is_further and _cancelling_part(unit) is None


_TWO = Atom("two", "2", 2.0, ())


def _at_most(size: Unit, base: Unit, factor: int) -> Unit:
    """The smaller of `size` and `factor` times `base`. `factor` is a power of two."""
    limit = base * unit_from([(_TWO, Fraction(factor.bit_length() - 1))])
    return min(size, limit, key=_by_size)


def _as_typed(size: Unit) -> Unit:
    """A size without the powers of two that `_at_most` has put in."""
    return unit_from(factor for factor in size.factors if factor[0] != _TWO)


def log2(number: Fraction) -> float:
    """`log2(abs(number))`, even for a number outside the range of a float."""
    return math.log2(abs(number.numerator)) - math.log2(number.denominator)


def log2_in_si(unit: Unit) -> float:
    """The binary logarithm of a unit's size in SI, whose unit of mass is not pint's."""
    return log2(unit.scale) - dict(unit.roots).get("gram", 0) * math.log2(1000)


def public(unit: Unit, limit: float) -> Unit:
    """The unit in which a magnitude leaves the trace.

    That is `unit.shown`, unless converting to it would multiply by more than 2^`limit`
    and so turn any ordinary number into infinity or zero. Then we keep the units typed.
    """
    return unit.shown if abs(unit.shift) <= limit else _as_typed(unit.size)


@functools.cache
def product(a: Unit, b: Unit) -> tuple[Unit, Fraction]:
    """The unit of a product inside a trace, and the factor for its magnitude."""
    label, _ = label_of_product(a.shown, b.shown)
    unit = near(ONE if label.is_number else label, a.size * b.size)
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
    unit = whole = a * b
    while (number := _cancelling_part(unit)) is not None:
        unit = unit * number**-1
    factor = (whole * unit**-1).scale
    return (unit, factor) if 2**-80 < factor < 2**80 else (whole, Fraction(1))


def _cancelling_part(unit: Unit) -> Unit | None:
    """A smallest group of a unit's factors, whole or in part, that is a number."""
    count = len(unit.factors)
    is_whole = all(exponent.denominator == 1 for _, exponent in unit.factors)
    for size in range(1, count + 1):
        if size == 3 and _dependence([atom for atom, _ in unit.factors]) is None:
            return None
        if math.comb(count, size) > _SEARCH:
            return None
        for group in itertools.combinations(unit.factors, size):
            weights = _dependence([atom for atom, _ in group])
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


def _dependence(atoms: list[Atom]) -> list[Fraction] | None:
    """Exponents, not all zero, for which a product of these atoms is a number."""
    reduced: list[tuple[dict[str, Fraction], list[Fraction]]] = []
    for index, atom in enumerate(atoms):
        row = dict(atom.roots)
        weights = [Fraction(i == index) for i in range(len(atoms))]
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
