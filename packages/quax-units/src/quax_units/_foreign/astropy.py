"""Translation between astropy's units and ours.

A unit goes across by name where both libraries give that name one meaning, and
otherwise by its definition, under the name that it had.
"""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import astropy.units as u
import numpy as np
import pint

from .._unit.registry import as_unit
from .._unit.token import ONE, Atom, Unit, collect, rational

_BASES: dict[u.UnitBase, str] = {
    u.m: "meter", u.s: "second", u.kg: "kilogram", u.A: "ampere", u.K: "kelvin",
    u.mol: "mole", u.cd: "candela", u.rad: "radian", u.bit: "bit",
}  # fmt: skip
_ROOTS = {name: base for base, name in _BASES.items()} | {"gram": u.g}
_OFFSET: dict[u.UnitBase, str] = {u.deg_C: "degC", u.imperial.deg_F: "degF"}
_SYMBOLS = {"solMass": "Msun", "solRad": "Rsun", "solLum": "Lsun"}

# The astropy unit from which we made each atom that pint lacks.
_SOURCES: dict[Atom, u.UnitBase] = {}


def read_unit(unit: object) -> tuple[float, Unit]:
    """An astropy unit as a factor and one of ours."""
    if not isinstance(unit, u.UnitBase) or isinstance(unit, u.UnrecognizedUnit):
        raise ValueError(
            f"Cannot take astropy's {type(unit).__name__} {unit}. Convert to a linear "
            "unit first, as `.physical` does."
        )
    scale: Any = unit.scale
    if unit.powers == [1] and unit.bases[0] in _OFFSET:
        return float(scale), as_unit(_OFFSET[unit.bases[0]])
    parts = (
        _named(base).difference ** rational(p)
        for base, p in zip(unit.bases, unit.powers)
    )
    return float(scale), math.prod(parts, start=ONE)


def scaled(factor: float, unit: Unit) -> Unit:
    """One of our units times a number, for a unit like astropy's `1e-17 erg / s`."""
    if not unit.multiplicative:
        raise ValueError(
            f"Cannot use {factor:g} {unit} as a unit. Use {unit}, and put the factor "
            "in the magnitude."
        )
    digits = repr(factor).translate(str.maketrans(".-+", "_mp"))
    atom = Atom(f"astropy_{digits}", f"{factor:g}", factor, ())
    _SOURCES[atom] = u.CompositeUnit(factor, [], [])
    return atom.unit * unit


def equivalent(x: Any, unit: Unit, equivalencies: Iterable[list[Any]]) -> Any:
    """The numbers of an astropy quantity in one of our units, worked out in float64."""
    pairs = [pair for equivalency in equivalencies for pair in equivalency]
    wide = x.astype(np.promote_types(x.dtype, np.float64))
    return wide.to_value(write_unit(unit), pairs)


def _named(unit: Any) -> Unit:
    if unit in _OFFSET:
        return as_unit(_OFFSET[unit])
    if unit.is_equivalent(u.mag) or unit.is_equivalent(u.dex):
        raise ValueError(
            f"astropy's {unit} is logarithmic, so its sums are not a Quantity's. "
            "Convert to a linear unit first, or take the bare numbers with `.value`."
        )
    ours = _defined(unit)
    for name in (*unit.long_names, *unit.short_names):
        try:
            theirs = as_unit(name) if name.isidentifier() or name == "%" else None
        except (pint.PintError, ValueError):
            continue
        if theirs is not None and _agree(theirs, ours):
            return theirs
    return ours


def _agree(a: Unit, b: Unit) -> bool:
    alike = a.multiplicative and a.roots == b.roots
    return alike and math.isclose(a.scale / b.scale, 1, rel_tol=1e-12)


def _defined(unit: Any) -> Unit:
    """A unit with astropy's name and definition, which may be unknown to pint."""
    parts = unit.decompose()
    scale, roots = Fraction(float(parts.scale)), []
    for base, power in zip(parts.bases, map(rational, parts.powers)):
        if base in _BASES:
            ours = as_unit(_BASES[base]) ** power
            scale, roots = scale * ours.scale, roots + list(ours.roots)
        else:
            roots.append((f"astropy_{base.name}", power))
    symbol = _SYMBOLS.get(unit.name) or unit.name
    try:
        as_unit(symbol)
        name = f"astropy_{symbol}"  # pint has the name for something else.
    except (pint.PintError, ValueError):
        name = symbol
    atom = Atom(name, symbol, float(f"{float(scale):.15g}"), collect(roots))
    _SOURCES[atom] = unit
    return atom.unit


def write_unit(unit: Unit) -> u.UnitBase:
    """One of our units as astropy's."""
    if unit.kind == "offset":
        for theirs, name in _OFFSET.items():
            if as_unit(name) is unit:
                return theirs
    if not unit.multiplicative:
        raise ValueError(
            f"astropy has no unit like {unit}. Convert to a linear unit first."
        )
    return math.prod((_atom(atom) ** e for atom, e in unit.factors), start=u.one)


@functools.cache
def _atom(atom: Atom) -> u.UnitBase:
    if atom in _SOURCES:
        return _SOURCES[atom]
    for name in (atom.symbol, atom.name):
        theirs = u.Unit(name, parse_strict="silent") if name.isascii() else None  # pyright: ignore[reportCallIssue]
        is_unknown = isinstance(theirs, u.UnrecognizedUnit)
        if is_unknown or not isinstance(theirs, u.NamedUnit):
            continue
        if theirs not in _OFFSET and _agree(_defined(theirs), atom.unit):
            return theirs
    size = math.prod((_root(name) ** power for name, power in atom.roots), start=u.one)
    return u.def_unit(atom.name, atom.scale * size)


@functools.cache
def _root(name: str) -> u.UnitBase:
    if name.startswith("astropy_"):
        return u.Unit(name.removeprefix("astropy_"))
    return _ROOTS[name] if name in _ROOTS else u.def_unit(name)
