"""The label of a logarithm, such as `log(m)`.

The logarithm of a length is taken of its number in SI, so it is the same in any units.
Its label remembers the dimension, so that `exp` can give that back. Adding logarithms
adds the exponents in their labels, and scaling one scales them.

Where the exponents cannot be known when tracing, the label is `log(?)`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .algebra import as_typed, log2_in_si, si_unit, without_cancelling
from .mixed import Entries, Entry, Units, distinct_rows, label_from, mapped, units_of
from .registry import as_unit
from .token import ONE, Atom, Unit, marked, rational, unit_from

_MOST_LABELS = 64
"""An array whose entries would need more labels than this gets `log(?)`."""


class Typed(NamedTuple):
    """One of `Working.marks`: the argument's unit, in the units that the user typed.

    A density in 1/kpc³ is too small for float32 in SI, so `exp` goes back to this.
    """

    unit: Unit


@functools.cache
def _label(si: Unit | None) -> Unit:
    name = f"log({si or '?'})"
    # Two logarithms have one dimension if their arguments do.
    root = f"log{si.dimension}" if si else name
    return Atom(name, name, 1.0, ((root, Fraction(1)),), "logarithm", (si,)).unit


UNKNOWN = _label(None)


def logarithm(unit: Unit) -> Unit:
    """The label of the logarithm of a value in a unit. A number's has no unit."""
    return _with_hint(_in_si(unit.shown), as_typed(unit.size))


def _in_si(unit: Unit) -> Unit:
    """`si_unit`, but with the hertz, steradians and Δ°C that a conversion guards."""
    total = ONE
    for atom, exponent in unit.factors:
        si = si_unit(atom.unit)
        radians = dict(atom.roots).get("radian", Fraction(0))
        if atom.name.endswith("hertz") or atom.kind == "delta":
            si = as_unit("delta_degC" if atom.kind == "delta" else "hertz", like=unit)
        elif abs(radians) == 2:
            si *= as_unit("steradian / radian**2", like=unit) ** (radians / 2)
        total *= si**exponent
    return total


def _with_hint(si: Unit, typed: Unit) -> Unit:
    return marked(_label(si), [Typed(typed)]) if si.dimension else ONE


def has_logarithm(label: Units) -> bool:
    """Whether any entry is a logarithm."""
    return any(unit.kind == "logarithm" for unit in units_of(label))


def logarithms_as_numbers(label: Units) -> Units:
    """The label with no unit in place of each logarithm."""
    return mapped(lambda u: ONE if u and u.kind == "logarithm" else u, label)


def is_known_logarithm(unit: Unit) -> bool:
    """Whether this is a logarithm other than `log(?)`."""
    return unit.kind == "logarithm" and unit.shown is not UNKNOWN


def hint(label: Unit) -> Unit | None:
    """The `Typed` unit of a logarithm, which it has until it leaves the trace."""
    return next((mark.unit for mark in label.marks if type(mark) is Typed), None)


def _si(label: Unit) -> Unit:
    return label.factors[0][0].constants[0]


def argument(label: Unit) -> Unit:
    """The unit of `exp` of a known logarithm."""
    typed = without_cancelling(hint(label) or _si(label))
    # Rounding the two sets of exponents may have set them apart.
    return typed if typed.roots == _si(label).roots else _si(label)


def log_of_size(unit: Unit) -> float:
    """The natural logarithm of a unit's size in SI.

    Unlike `Unit.scale`, it is quick for the km^-1000000 of a long sum.
    """
    bits = (e * log2_in_si(a.unit) for a, e in unit.factors)
    return (math.fsum(bits) + unit.shift) * math.log(2)


def linear_image(
    fn: Callable[..., np.ndarray], operands: Sequence[Entries[Entry]], gain: float = 1
) -> Units:
    """The label of a linear function of logarithms and numbers.

    Args:
        fn: That function in NumPy. It is applied to the exponents of each base unit.
        operands: Their labels.
        gain: The largest factor in the function, which sets its rounding error.
    """
    vectors = [list(map(_exponents, x.table)) for x in operands]
    keys = list(dict.fromkeys(k for table in vectors for v in table for k in v))
    largest = max(abs(e) for table in vectors for v in table for e in (0, *v.values()))

    def image(key: _Key) -> np.ndarray:
        columns = [np.array([v.get(key, 0.0) for v in table]) for table in vectors]
        with np.errstate(all="ignore"):
            return fn(*(column[x.codes] for column, x in zip(columns, operands)))

    rows, codes = distinct_rows(np.stack(list(map(image, keys)), -1))
    if len(rows) > _MOST_LABELS:
        return UNKNOWN
    table = [_from_exponents(keys, row, largest * gain) for row in rows]
    return label_from(table, codes)


class _Key(NamedTuple):
    """A base unit of SI, or one that was typed. `None` stands for the `?`."""

    atom: Atom | None
    is_typed: bool = False


def _exponents(unit: Entry) -> dict[_Key, float]:
    if unit is None or unit.kind != "logarithm":
        return {}
    if not is_known_logarithm(unit):
        return {_Key(None): math.nan}
    typed = hint(unit) or _si(unit)
    return {_Key(atom): float(e) for atom, e in _si(unit).factors} | {
        _Key(atom, True): float(e) for atom, e in typed.factors
    }


def _from_exponents(keys: Sequence[_Key], row: np.ndarray, size: float) -> Unit:
    if not np.isfinite(row).all():
        return UNKNOWN
    si, typed = [], []
    for key, exponent in zip(keys, row.tolist()):
        if key.atom is not None:
            (typed if key.is_typed else si).append((key.atom, _meant(exponent, size)))
    return _with_hint(unit_from(si), unit_from(typed))


def _meant(exponent: float, size: float) -> Fraction:
    """Undo float32's rounding, in an exponent that came from terms of this size."""
    simple = Fraction(exponent).limit_denominator(12)
    is_close = abs(simple - exponent) <= 1e-6 * max(size, abs(exponent))
    return simple if is_close else rational(exponent, 2e-7)
