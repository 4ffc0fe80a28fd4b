"""The static token that labels a Quantity, and its algebra.

A `pint.Unit` cannot be that token: comparing units of two registries raises, and
its exponents are floats. A token holds its whole definition instead, so it means
the same in every registry and every process.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import jax

Exponents = tuple[tuple[str, Fraction], ...]

# pint gives these no dimension, yet a result that holds one is not a mere number.
_TAGS = frozenset({"radian", "bit"})


@dataclasses.dataclass(frozen=True)
class Atom:
    """One named unit, such as the kilometre.

    Attributes:
        name: pint's name for it.
        symbol: Its short form.
        scale: Its size in pint's root units.
        roots: The exponents of those root units.
        kind: How a magnitude relates to the root units. A `"delta"` is a difference
            on an offset scale, and `"packed"` entries do not share one unit. `"log"`
            is a scale such as dB; for `"logarithm"`, see `logarithm.py`.
        system: pint's name for the system of base units in the registry that it came
            from, if that is not the application registry's.
        constants: For `"offset"`, the scale's zero in root units. For `"log"`, the
            logarithm's base and factor. For `"packed"`, whatever describes the entries.
            For `"logarithm"`, the unit of its argument.
    """

    name: str
    symbol: str = dataclasses.field(compare=False)
    scale: float
    roots: Exponents
    kind: Literal["linear", "delta", "offset", "log", "logarithm", "packed"] = "linear"
    constants: tuple[Any, ...] = ()
    system: str | None = None

    @property
    def unit(self) -> "Unit":
        """The unit that is this atom alone."""
        return unit_from([(self, Fraction(1))])


class Exit(NamedTuple):
    """A mark that lists the units in which a value may leave the trace, best first.

    `convert` lists the one that the user asked for. Any other number of them means that
    the value's working unit is a guess. A product or a power of it lists none.
    `may_be_larger` says that the guess was the finer of two units.
    """

    units: tuple["Unit", ...] = ()
    may_be_larger: bool = False


Marks = frozenset[Hashable]


@jax.tree_util.register_static
class Unit:
    """A product of atoms with rational exponents. Equal units are one object.

    Attributes:
        factors: The atoms, each with its exponent.
        roots: The exponents of pint's root units.
        dimension: The same, without radians and bits.
        multiplicative: Whether it can be summed and multiplied, as °C and dB cannot.
        shown: The unit that users see. It is this one, except in a `Working` unit.
        size: Our estimate of the unit in which the magnitude is near 1, as a product of
            the units that the user typed. It too differs only in a `Working` unit.
        shift: The magnitude is in units of 2^`shift` times `shown`.
        marks: See `Working`.
        is_guess: Whether `size` is a guess between units that are far apart.
    """

    shift: int | Fraction = 0
    marks: Marks = frozenset()
    is_guess: bool = False

    def __init__(self, factors: tuple[tuple[Atom, Fraction], ...]) -> None:
        self.factors, self.shown, self.size = factors, self, self
        self.roots = collect(
            (root, power * exponent)
            for atom, exponent in factors
            for root, power in atom.roots
        )
        self.dimension = tuple(item for item in self.roots if item[0] not in _TAGS)
        self.kind = factors[0][0].kind if len(factors) == 1 else "linear"
        self.multiplicative = self.kind in ("linear", "delta")
        self.is_number = self.multiplicative and not self.roots
        self.has_angle = any(root == "radian" for root, _ in self.roots)
        self.is_difference = any(atom.kind == "delta" for atom, _ in factors)
        # pint defines a few constants as negative units: the electron's g-factor.
        self.is_negative = any(atom.scale < 0 for atom, _ in factors)

    @functools.cached_property
    def scale(self) -> Fraction:
        """The size in root units, as a fraction so that no product overflows."""
        scale = Fraction(1)
        for atom, exponent in self.factors:
            whole, part = divmod(exponent, 1)
            scale *= Fraction(repr(atom.scale)) ** whole
            scale *= Fraction(abs(atom.scale) ** float(part))
        return scale

    @functools.cached_property
    def preference(self) -> tuple[Any, ...]:
        """Among compatible units, operands convert to the one where this is least.

        That is the finer unit, unless the choice would invent an angle or turn a
        temperature into a difference. But deg/s + 1/s keeps its angle: times a time
        step, it must still be one that can be added to degrees. And a simple unit
        beats an unsimplified product, so that Å + kJ·fs²/(g·nm) is in Å.
        """
        is_angular_rate = dict(self.roots) in (
            {"radian": 1, "second": -1},
            {"radian": 1, "second": -2},
        )
        return (
            not self.multiplicative,
            not is_angular_rate,
            sum(abs(power) for root, power in self.roots if root in _TAGS),
            self.kind == "delta",
            len(self.factors) > max(1, len(self.roots)),
            self.scale,
            len(self.factors),
            str(self),
        )

    @functools.cached_property
    def difference(self) -> "Unit":
        """The unit of a difference between two values: Δ°C for °C."""
        if self.kind == "logarithm":
            return ONE
        if self.kind != "offset":
            return self
        atom = self.factors[0][0]
        name, symbol = f"delta_{atom.name}", f"Δ{atom.symbol}"
        return Atom(name, symbol, atom.scale, atom.roots, "delta", (), atom.system).unit

    @property
    def payload(self) -> Any:
        """What `packed_unit` made this unit from; `None` for any other."""
        constants = self.factors[0][0].constants if self.kind == "packed" else ()
        return constants[0] if constants else None

    def __mul__(self, other: "Unit") -> "Unit":
        return _times(self, other) if isinstance(other, Unit) else NotImplemented

    def __pow__(self, power: int | Fraction) -> "Unit":
        return _power(self, power)

    def __str__(self) -> str:
        # Capitals first gives the customary N·m, kW·h and Pa·s.
        factors = sorted(self.factors, key=lambda f: (f[0].symbol.islower(), f[0].name))
        above = [_raised(atom.symbol, e) for atom, e in factors if e > 0]
        below = [_raised(atom.symbol, -e) for atom, e in factors if e < 0]
        if not below:
            return "·".join(above) or "dimensionless"
        divisor = below[0] if len(below) == 1 else f"({'·'.join(below)})"
        return f"{'·'.join(above) or 1}/{divisor}"

    def __repr__(self) -> str:
        return repr(str(self))


_INTERNED: dict[frozenset[tuple[Atom, Fraction]], Unit] = {}
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def unit_from(factors: Iterable[tuple[Atom, Fraction]]) -> Unit:
    """The one token for a product of atoms."""
    totals: dict[Atom, Fraction] = {}
    for atom, exponent in _in_one_system(list(factors)):
        totals[atom] = totals.get(atom, Fraction(0)) + exponent
    key = frozenset(item for item in totals.items() if item[1])
    if key not in _INTERNED:
        ordered = tuple(sorted(key, key=lambda item: (item[0].name, item[0].scale)))
        _INTERNED.setdefault(key, Unit(ordered))
    return _INTERNED[key]


def _in_one_system(factors: list[tuple[Atom, Fraction]]) -> list[tuple[Atom, Fraction]]:
    """So that a metre from one registry cancels a metre from another."""
    system = min((atom.system for atom, _ in factors if atom.system), default=None)
    if system is None:
        return factors
    return [(dataclasses.replace(atom, system=system), e) for atom, e in factors]


class Working(Unit):
    """A unit that exists only inside a trace, where nobody can see a label.

    By the rules for labels, kpc + km is in km. But a magnitude in km would be 10¹⁶
    times what was typed, and its cube would overflow float32. So the magnitude is kept
    smaller by a power of two, which changes no rounding, until it leaves.

    Attributes:
        marks: Notes on where the numbers came from, by which a later rule refuses a
            misuse of them: see `Exit` and `_rules.selection.GUARDED`.
    """

    def __init__(
        self, shown: Unit, size: Unit, shift: int | Fraction, marks: Marks
    ) -> None:
        super().__init__(shown.factors)
        self.shown, self.size, self.shift, self.marks = shown, size, shift, marks
        self.is_guess = any(type(m) is Exit and len(m.units) != 1 for m in marks)
        whole, part = divmod(shift, 1)
        self.scale = shown.scale * Fraction(2) ** whole * Fraction(2 ** float(part))
        self.preference = shown.preference


jax.tree_util.register_static(Working)


def working(
    shown: Unit, size: Unit, shift: int | Fraction, marks: Marks = frozenset()
) -> Unit:
    """The one token for a magnitude that is in 2^`shift` times `shown` for now."""
    if not shift and not marks:
        return shown
    return _working(shown, size if shift else shown, shift, marks)


_working = functools.cache(Working)


def marked(unit: Unit, marks: Iterable[Hashable]) -> Unit:
    """A unit with exactly these marks."""
    return working(unit.shown, unit.size, unit.shift, frozenset(marks))


def guess_marks(*units: Unit) -> Marks:
    """The mark for a value that is computed from these, if one of them is a guess."""
    marks = (m for unit in units if unit.is_guess for m in unit.marks)
    return frozenset(Exit((), m.may_be_larger) for m in marks if type(m) is Exit)


@functools.cache
def _times(a: Unit, b: Unit) -> Unit:
    size = unit_from(a.size.factors + b.size.factors)
    return working(unit_from(a.factors + b.factors), size, a.shift + b.shift)


@functools.cache
def _power(unit: Unit, power: int | Fraction) -> Unit:
    if power == 1:
        return unit
    shown, size = (
        unit_from((atom, exponent * power) for atom, exponent in u.factors)
        for u in (unit.shown, unit.size)
    )
    marks = guess_marks(unit) if power else frozenset()
    if power > 0:
        marks |= {mark for mark in unit.marks if type(mark) is not Exit}
    return working(shown, size, unit.shift * power, marks)


def collect(items: Iterable[tuple[str, Fraction]]) -> Exponents:
    """Add up the exponents of each root unit."""
    totals: dict[str, Fraction] = {}
    for root, power in items:
        totals[root] = totals.get(root, Fraction(0)) + power
    return tuple(sorted(item for item in totals.items() if item[1]))


def _raised(symbol: str, exponent: Fraction) -> str:
    if exponent.denominator > 1000:
        return f"{symbol}^({float(exponent)!r})"
    if exponent.denominator != 1:
        return f"{symbol}^({exponent})"
    return symbol + ("" if exponent == 1 else str(exponent).translate(_SUPERSCRIPTS))


ONE = unit_from([])


def packed_unit(name: str, payload: Hashable) -> Unit:
    """A unit that converts to no other, and carries `payload` for a later rule.

    It labels numbers that have no one unit, such as LU factors packed in one array.
    """
    return Atom(name, name, 1.0, ((name, Fraction(1)),), "packed", (payload,)).unit


def own_dimension(name: str, symbol: str) -> Unit:
    """A unit that can be multiplied as any other, but converts to none."""
    return Atom(name, symbol, 1.0, ((name, Fraction(1)),)).unit


def rational(number: Any, tolerance: float = 1e-12) -> Fraction:
    """The fraction that a floating-point exponent was meant to be."""
    exact = Fraction(float(number))
    simple = exact.limit_denominator(1000)
    if abs(simple - exact) <= tolerance * abs(exact):
        return simple
    return Fraction(str(number))
