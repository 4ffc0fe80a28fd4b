"""The unit of a sum or a product.

Each has two answers. The label, which users see, follows fixed rules: the finer of two
units, and a product with its cancelling parts taken out. Where the factor that those
call for is large, the magnitude stays in a `Working` unit until it leaves the trace.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from ._unit import ONE, Atom, Unit, collect, unit_from, working

_MODERATE = 2**12
"""A factor up to this is applied at once. Its sixth power is well within float32."""
_WIDEST = 2**80
"""In a sum, the finer operand is scaled down by no more than this, lest it vanish."""
_SEARCH = 1000
"""The most groups of one size that are tried, to find a part that cancels."""


def near(shown: Unit, size: Unit, marks: frozenset[str] = frozenset()) -> Unit:
    """The unit for a magnitude in `size`: `shown` itself, if that is much the same."""
    is_moderate = 1 / _MODERATE <= abs(size.scale / shown.scale) <= _MODERATE
    return working(shown, shown if is_moderate else size, marks)


@functools.cache
def meeting(units: frozenset[Unit], *, in_loop: bool = False) -> Unit:
    """The unit in which magnitudes of one dimension are added or compared."""
    shown = min((unit.shown for unit in units), key=lambda unit: unit.preference)
    if not all(unit.multiplicative for unit in units):
        return shown
    sizes = [unit.size for unit in units]
    if in_loop:
        # The plainest spelling, so that a carry's unit stops changing.
        length = lambda u: (
            1 if u is shown else max(1, sum(abs(e) for _, e in u.factors))
        )
        return near(
            shown, min(sizes, key=lambda u: (length(u), -u.scale, u.preference))
        )
    size, finest = (f(sizes, key=lambda u: (u.scale, u.preference)) for f in (max, min))
    if size.scale > finest.scale * _WIDEST:
        steps = round(log2(size.scale / finest.scale / _WIDEST))
        size = size * _HALF**steps
    return near(shown, size, frozenset().union(*(unit.marks for unit in units)))


_HALF = unit_from([(Atom("half", "½", 0.5, ()), Fraction(1))])


def log2(number: Fraction) -> float:
    """The binary logarithm of a number's size, which no float need hold."""
    return math.log2(abs(number.numerator)) - math.log2(number.denominator)


def public(unit: Unit, limit: float) -> Unit:
    """The unit in which a magnitude leaves the trace.

    That is its label, unless the factor would be more than `limit` powers of two, and
    so turn any ordinary number into infinity or zero.
    """
    size = unit_from(f for f in unit.size.factors if f not in _halves(unit.size))
    return unit.shown if abs(log2(unit.scale / unit.shown.scale)) <= limit else size


def _halves(unit: Unit) -> Sequence[tuple[Atom, Fraction]]:
    return [factor for factor in unit.factors if factor[0] is _HALF.factors[0][0]]


@functools.cache
def product(a: Unit, b: Unit) -> tuple[Unit, Fraction]:
    """The unit of a product inside a trace, and the factor for its magnitude."""
    size = a.size * b.size
    label, _ = label_of_product(a.shown, b.shown)
    unit = near(ONE if label.is_number else label, size)
    return unit, (size * unit.size**-1).scale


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
