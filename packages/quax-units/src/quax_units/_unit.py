"""The static token that labels a Quantity, and its algebra.

A `pint.Unit` cannot be that token: comparing units of two registries raises, and
its exponents are floats. A token holds its whole definition instead, so it means
the same in every registry and every process.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import Any, Literal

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
            on an offset scale, and `"packed"` entries do not share one unit.
        constants: For `"offset"`, the scale's zero in root units. For `"log"`, the
            logarithm's base and factor. For `"packed"`, whatever describes the entries.
    """

    name: str
    symbol: str = dataclasses.field(compare=False)
    scale: float
    roots: Exponents
    kind: Literal["linear", "delta", "offset", "log", "packed"] = "linear"
    constants: tuple[Any, ...] = ()


@jax.tree_util.register_static
class Unit:
    """A product of atoms with rational exponents. Equal units are one object."""

    def __init__(self, factors: tuple[tuple[Atom, Fraction], ...]) -> None:
        self.factors = factors
        self.roots = _collect(
            (root, power * exponent)
            for atom, exponent in factors
            for root, power in atom.roots
        )
        self.dimension = tuple(item for item in self.roots if item[0] not in _TAGS)
        self.kind = factors[0][0].kind if len(factors) == 1 else "linear"
        self.multiplicative = self.kind in ("linear", "delta")
        self.is_number = self.multiplicative and not self.roots
        self.has_angle = any(root == "radian" for root, _ in self.roots)

    @functools.cached_property
    def scale(self) -> Fraction:
        """The size in root units, as a fraction so that no product overflows."""
        scale = Fraction(1)
        for atom, exponent in self.factors:
            whole, part = divmod(exponent, 1)
            scale *= Fraction(repr(atom.scale)) ** whole
            scale *= Fraction(atom.scale ** float(part))
        return scale

    @functools.cached_property
    def preference(self) -> tuple[Any, ...]:
        """Among compatible units, operands convert to the one where this is least.

        That is the finer unit, unless the choice would invent an angle or turn a
        temperature into a difference.
        """
        return (
            not self.multiplicative,
            sum(abs(power) for root, power in self.roots if root in _TAGS),
            self.kind == "delta",
            self.scale,
            len(self.factors),
            str(self),
        )

    @functools.cached_property
    def difference(self) -> "Unit":
        """The unit of a difference between two values: Δ°C for °C."""
        if self.kind != "offset":
            return self
        atom = self.factors[0][0]
        delta = Atom(
            f"delta_{atom.name}", f"Δ{atom.symbol}", atom.scale, atom.roots, "delta"
        )
        return unit_from([(delta, Fraction(1))])

    @property
    def payload(self) -> Any:
        """What `opaque` made this unit from; `None` for any other."""
        constants = self.factors[0][0].constants if self.kind == "packed" else ()
        return constants[0] if constants else None

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Unit):
            return NotImplemented
        return unit_from(self.factors + other.factors)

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
    for atom, exponent in factors:
        totals[atom] = totals.get(atom, Fraction(0)) + exponent
    key = frozenset(item for item in totals.items() if item[1])
    if key not in _INTERNED:
        ordered = tuple(sorted(key, key=lambda item: (item[0].name, item[0].scale)))
        _INTERNED.setdefault(key, Unit(ordered))
    return _INTERNED[key]


@functools.cache
def _power(unit: Unit, power: int | Fraction) -> Unit:
    return unit_from((atom, exponent * power) for atom, exponent in unit.factors)


def _collect(items: Iterable[tuple[str, Fraction]]) -> Exponents:
    totals: dict[str, Fraction] = {}
    for root, power in items:
        totals[root] = totals.get(root, Fraction(0)) + power
    return tuple(sorted(item for item in totals.items() if item[1]))


def _raised(symbol: str, exponent: Fraction) -> str:
    if exponent.denominator != 1:
        return f"{symbol}^({exponent})"
    return symbol + ("" if exponent == 1 else str(exponent).translate(_SUPERSCRIPTS))


ONE = unit_from([])


def opaque(name: str, payload: Hashable) -> Unit:
    """A unit that converts to no other, for numbers that only some rule can read."""
    atom = Atom(name, name, 1.0, ((name, Fraction(1)),), "packed", (payload,))
    return unit_from([(atom, Fraction(1))])


def rational(number: Any, tolerance: float = 1e-12) -> Fraction:
    """The fraction that a floating-point exponent was meant to be."""
    exact = Fraction(float(number))
    simple = exact.limit_denominator(1000)
    if abs(simple - exact) <= tolerance * abs(exact):
        return simple
    return Fraction(str(number))


@functools.cache
def product(a: Unit, b: Unit) -> tuple[Unit, Fraction]:
    """The unit of a product, and the factor by which to multiply its magnitude.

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
    for size in range(1, len(unit.factors) + 1):
        if size == 3 and _dependence([atom for atom, _ in unit.factors]) is None:
            return None
        for group in itertools.combinations(unit.factors, size):
            weights = _dependence([atom for atom, _ in group])
            if weights is None or not all(weights):
                continue
            shares = [exponent / w for (_, exponent), w in zip(group, weights)]
            if min(shares) > 0 or max(shares) < 0:
                share = min(shares, key=abs)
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
            row = dict(_collect([*row.items(), *removed]))
            weights = [w - ratio * v for w, v in zip(weights, other_weights)]
        if not row:
            return weights
        reduced.append((row, weights))
    return None
