"""Translation between our unit tokens and pint's strings, units and registries."""

import dataclasses
import difflib
import functools
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import pint
from pint.facets.plain import PlainUnit
from pint.util import string_preprocessor

from .token import ONE, Atom, Unit, rational, unit_from

MAX_LENGTH = 200
MAX_EXPONENT = 100

Registry = pint.UnitRegistry
UnitLike = str | pint.Unit
Names = tuple[tuple[str, Any], ...]

# The registry in which each atom was first met, for those that users define.
_HOMES: dict[Atom, Registry] = {}

# A registry for each system of base units that we have met.
_SYSTEMS: dict[str | None, Registry] = {}

_ALIASES = str.maketrans({"℃": "°C", "℉": "°F", "\N{KELVIN SIGN}": "K", "⋅": "·"})
_NUMBER = r"[-+]?\s*(?:\d+\.?\d*|\.\d+)"
_EXPONENT = re.compile(
    rf"\*\*\s*(?:{_NUMBER}|\(\s*{_NUMBER}\s*(?:/\s*{_NUMBER}\s*)?\))(?![\w.]|\s*\*\*)"
)
_ARITHMETIC = re.compile(r"\*\*|[-+]|(?<![\w.])(?!1(?![\w.]))[\d.]")


def application_registry() -> Any:
    """The registry that pint's `Quantity` and `Unit` use."""
    return pint.get_application_registry().get()


def as_unit(spec: UnitLike | PlainUnit | Unit, like: Unit | None = None) -> Unit:
    """The token for a unit as a user gives it.

    Text that the application registry does not know is tried in the registry that
    `like` came from.
    """
    if isinstance(spec, Unit):
        return spec
    if isinstance(spec, str):
        registries = [application_registry()]
        if like is not None and (home := registry_of(like)) is not registries[0]:
            # One that has its own base units comes first, so the result keeps them.
            registries.insert(0 if _system_of(like) else 1, home)
        try:
            return _from_names(_parse(spec, registries[0]), registries[0])
        except pint.UndefinedUnitError:
            if len(registries) == 1:
                raise
            return _from_names(_parse(spec, registries[1]), registries[1])
    if isinstance(spec, PlainUnit):
        return _from_names(tuple(spec._units.items()), spec._REGISTRY)
    raise TypeError(
        f"A unit must be a string such as 'km/s' or a `pint.Unit`, but got "
        f"{type(spec).__name__}. The unit of a Quantity `q` is `q.units`."
    )


@functools.lru_cache(maxsize=4096)
def _parse(text: str, registry: Registry) -> Names:
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"A unit may have at most {MAX_LENGTH} characters, but {text[:20]!r}... "
            f"has {len(text)}."
        )
    spelled = text.translate(_ALIASES)
    # pint evaluates arithmetic before it checks the result, and 9**9**9 never ends.
    if _ARITHMETIC.search(_EXPONENT.sub(" ", string_preprocessor(spelled))):
        raise ValueError(
            f"Cannot read the unit {text!r}. The only numbers in a unit are simple "
            "exponents, as in 'm^2', 's^-1' or 'm^(1/3)'; put factors in the magnitude."
        )
    try:
        names = tuple(registry.parse_units(spelled, as_delta=False)._units.items())
    except pint.UndefinedUnitError as error:
        raise UnknownUnitError(error.unit_names, _suggestion(error, registry)) from None
    except Exception as error:  # pint's parser raises many kinds, bare asserts too.
        raise ValueError(
            f"Cannot read the unit {text!r}; write it like 'kg*m/s^2'. {error}"
        ) from None
    if any(abs(exponent) > MAX_EXPONENT for _, exponent in names):
        raise ValueError(f"An exponent in the unit {text!r} is past ±{MAX_EXPONENT}.")
    return names


class UnknownUnitError(pint.UndefinedUnitError):
    """pint's error, with a suggestion."""

    def __init__(self, unit_names: str | Iterable[str], advice: str = "") -> None:
        super().__init__(unit_names)
        self.advice = advice

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.advice}"


def _suggestion(error: pint.UndefinedUnitError, registry: Registry) -> str:
    typed = error.unit_names[0]
    known = list(registry._units)
    prefixes = [p for p in registry._prefixes if len(p) > 3 and typed.startswith(p[:3])]
    known += [prefix + name for prefix in prefixes for name in registry._units]
    close = [name for name in known if name.lower() == typed.lower()]
    close += difflib.get_close_matches(typed, known, n=4)
    if power := re.fullmatch(r"(\D+)(\d)", typed):
        close.insert(0, f"{power[1]}^{power[2]}")
    guesses = " or ".join(map(repr, list(dict.fromkeys(close))[:4]))
    define = "Add a unit with `pint.get_application_registry().define(...)`."
    return f"Did you mean {guesses}? {define}" if guesses else define


def _from_names(names: Names, registry: Registry) -> Unit:
    return _from_atoms(tuple([(_atom(name, registry), power) for name, power in names]))


@functools.lru_cache(maxsize=4096)
def _from_atoms(powers: tuple[tuple[Atom, float], ...]) -> Unit:
    factors = [(atom, rational(power)) for atom, power in powers]
    if len(factors) == 1 and factors[0][1] == 1:
        return unit_from(factors)
    for atom, _ in factors:
        if atom.kind == "log":
            raise ValueError(
                f"The logarithmic unit {atom.symbol} cannot be raised to a power or "
                "combined with other units. Use a linear unit."
            )
    # As in pint, °C/s can only mean a temperature difference per second.
    return math.prod((a.unit.difference**power for a, power in factors), start=ONE)


class _Reading(NamedTuple):
    """A cached atom, with the pint definitions that show whether it is still valid."""

    atom: Atom
    context: object
    definitions: dict[str, object]


_READINGS: dict[tuple[str, Registry, str | None], _Reading] = {}


def _atom(name: str, registry: Registry) -> Atom:
    """A name's atom as the registry defines it now: pint lets users redefine a unit."""
    system = registry.default_system
    system = None if system == application_registry().default_system else system
    known, units = _READINGS.get((name, registry, system)), registry._units
    if known is not None:
        is_same = all(units.get(k) is value for k, value in known.definitions.items())
        if is_same and known.context is registry._cache:
            return known.atom
        registry._cache.root_units.pop(registry.UnitsContainer({name: 1}), None)
    atom, definitions, pending = _read_atom(name, registry, system), {}, [name]
    while pending:
        key = registry.get_name(pending.pop())
        if key not in definitions and key in units:
            definitions[key] = units[key]
            if not units[key].is_base:
                pending += units[key].reference or []
    _READINGS[name, registry, system] = _Reading(atom, registry._cache, definitions)
    return atom


def _read_atom(name: str, registry: Any, system: str | None) -> Atom:
    scale, root_units = registry.get_root_units(name, check_nonmult=False)
    roots = tuple(
        (root, rational(power))
        for root, power in sorted(root_units._units.items())
        if registry.get_dimensionality(root) or root in ("radian", "bit")
    )
    definition = registry._units[registry.get_name(name)]
    converter = definition.converter
    kind = "delta" if name.startswith("delta_") else "linear"
    constants = ()
    if converter.is_logarithmic:
        kind, constants = "log", (float(converter.logbase), float(converter.logfactor))
    elif not converter.is_multiplicative:
        zero = float(converter.offset) * float(scale) / float(converter.scale)
        kind, constants = "offset", (_tidy(zero),)
    # A symbol may belong to another unit: that of the milli-inch is "min".
    symbol = registry.get_symbol(name)
    if symbol.isidentifier() and registry.get_name(symbol) != name:
        symbol = name
    atom = Atom(name, symbol, _tidy(float(scale)), roots, kind, constants, system)
    _HOMES.setdefault(atom, registry)
    _SYSTEMS.setdefault(system, registry)
    return atom


def _tidy(number: float) -> float:
    """Undo pint's rounding errors, so that a foot is exactly twelve inches."""
    short = float(f"{number:.12g}")
    return short if abs(short - number) <= 4 * math.ulp(number) else number


def known_as(atom: Atom, registry: Registry) -> Atom | None:
    """The atom of that name in a registry, if it is the same but for rounding.

    Measured units such as the dalton move a little between releases of pint.
    """
    try:
        other = _atom(atom.name, registry)
    except pint.UndefinedUnitError:
        return None
    if other is atom:
        return atom
    alike = dataclasses.replace(other, scale=atom.scale, system=atom.system) == atom
    close = math.isclose(other.scale, atom.scale, rel_tol=1e-8)
    return other if alike and close else None


def registry_of(unit: Unit) -> Registry:
    """A registry that defines every atom of a unit, the application's if it does."""
    atoms = [atom for atom, _ in unit.factors if atom.kind != "logarithm"]
    first = [_SYSTEMS[system]] if (system := _system_of(unit)) else []
    homes = (_HOMES[atom] for atom in atoms if atom in _HOMES)
    for registry in itertools.chain(first, [application_registry()], homes):
        if all(known_as(atom, registry) for atom in atoms):
            return registry
    return _registry_defining(tuple(atoms))


def _system_of(unit: Unit) -> str | None:
    return unit.factors[0][0].system if unit.factors else None


@functools.cache
def _registry_defining(atoms: tuple[Atom, ...]) -> Registry:
    # The unit was unpickled where nobody has defined it, came from astropy, has since
    # been redefined, or spans two registries.
    registry = pint.UnitRegistry()
    for atom in atoms:
        if atom.name not in registry:
            _define(atom, registry)
    return registry


def _define(atom: Atom, registry: Registry) -> None:
    for root, _ in atom.roots:
        if root not in registry:
            registry.define(f"{root} = [{root}]")
    roots = "".join(f" * {root} ** ({power})" for root, power in atom.roots)
    keys = {"offset": ["offset"], "log": ["logbase", "logfactor"]}.get(atom.kind, [])
    extras = "".join(f"; {key}: {c!r}" for key, c in zip(keys, atom.constants))
    if atom.name not in registry:
        registry.define(f"{atom.name} = {atom.scale!r}{roots}{extras}")


def to_pint_unit(unit: Unit, registry: Registry | None = None) -> pint.Unit:
    """A token as a `pint.Unit`."""
    if unit.kind == "packed":
        raise TypeError(f"Entries in {unit} have no one unit; pass them to `lu_solve`.")
    if unit.kind == "logarithm":
        raise TypeError(
            f"pint has no {unit}. Take the numbers with `quax_units.in_si`."
        )
    registry = registry_of(unit) if registry is None else registry
    for atom, _ in unit.factors:
        if not known_as(atom, registry):
            raise ValueError(
                f"The pint registry does not define {atom.name!r} as this Quantity "
                "does. Define it there, or convert the Quantity with `.to` first."
            )
    powers = {
        atom.name: int(power) if power.denominator == 1 else float(power)
        for atom, power in unit.factors
    }
    return registry.Unit(registry.UnitsContainer(powers))


def as_shown(unit: Unit) -> pint.Unit | Unit:
    """What `Quantity.units` gives: a `pint.Unit`, or our token for a logarithm."""
    return unit if unit.kind == "logarithm" else to_pint_unit(unit)
