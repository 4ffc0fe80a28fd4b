"""What a Quantity's constructor and conversions do to a magnitude and its label."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pint

import quax

from .._foreign.read import astropy_adapter, is_foreign, read
from .._types import Magnitude
from .._unit.errors import only_unit
from .._unit.mixed import Mixed, Units
from .._unit.registry import as_unit, registry_of, to_pint_unit
from .._unit.token import ONE, Unit
from .conversion import (
    check_angles_kept,
    conversion,
    converted_for_user,
    zero_unitless_entries,
)
from .lists import UnitsLike, is_list, parse
from .magnitudes import broadcast, check_integers, floating, is_concrete
from .restacking import check_fit

_NUMBER_AND_UNIT = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(.*)")


def from_arguments(given: Any, units: UnitsLike | None) -> tuple[Magnitude, Units]:
    """The magnitude and the label of `Quantity(given, units)`."""
    if is_foreign(given):
        magnitude, unit = _from_foreign(given, units)
        return (magnitude, unit) if units is None else in_units(magnitude, unit, units)
    if units is None:
        return _from_text(given) if isinstance(given, str) else (floating(given), ONE)
    if not is_list(units):
        label, _ = parse(units, ())
        return floating(given), label
    magnitude = floating(given)
    label, shape = parse(units, magnitude.shape)
    if not isinstance(given, jax.ShapeDtypeStruct):
        magnitude, _ = zero_unitless_entries(broadcast(magnitude, shape), label)
    return magnitude, label


def _from_text(text: str) -> tuple[Magnitude, Unit]:
    if (parts := _NUMBER_AND_UNIT.fullmatch(text)) is None:
        raise ValueError(f"Expected text like '3 km', but got {text!r}.")
    name = parts[2].strip().removeprefix("*")
    unit = as_unit("1" + name if name.startswith("/") else name)
    return floating(float(parts[1])), unit


def _from_foreign(x: object, units: UnitsLike | None) -> tuple[Magnitude, Unit]:
    """A foreign quantity in its own unit, or in `units` if it is on the host."""
    numbers, factor, unit = read(x)
    check_integers(numbers)
    if isinstance(units, str | pint.Unit) and not isinstance(numbers, jax.Array):
        # In float64, since only the converted numbers need fit JAX's dtype.
        target = as_unit(units, like=unit)
        check_angles_kept(unit, target)
        if unit.multiplicative and target.multiplicative and not quax.is_value(numbers):
            factor, unit = factor * float(conversion(unit, target, "")[0]), target
    return floating(numbers if factor == 1 else numbers * factor), unit


def in_units(
    magnitude: Magnitude, label: Units, units: UnitsLike | Units
) -> tuple[Magnitude, Units]:
    """Convert to a unit, or a list of them, as the user gives it."""
    if is_list(units) or type(label) is Mixed:
        shape = quax.typeof(magnitude).shape
        check_fit(label, shape)
        target, shape = parse(units, shape, label)
        magnitude = broadcast(magnitude, shape)
    else:
        target, _ = parse(units, (), label)
    return converted_for_user(magnitude, label, target), target


def in_contexts(
    magnitude: Magnitude,
    label: Units,
    units: UnitsLike,
    contexts: Sequence[object],
    parameters: dict[str, object],
) -> tuple[Magnitude, Units]:
    """Convert by pint's contexts or astropy's equivalencies, in float64."""
    if not is_concrete(magnitude):
        raise TypeError(
            f"Cannot apply the context {contexts[0]!r:.40} to a traced value. Convert "
            "it before `jit`, or write the formula, as in `Quantity(1, 'c') / x`."
        )
    if all(isinstance(context, list) for context in contexts):
        target, _ = parse(units, (), label)
        theirs = to_astropy(magnitude, label)
        numbers = astropy_adapter().equivalent(theirs, target, contexts)
    else:
        theirs = to_pint(magnitude, label)
        wide = type(theirs)(theirs.magnitude * np.float64(1), theirs.units)
        numbers, target = _from_foreign(wide.to(units, *contexts, **parameters), None)
    return floating(numbers).astype(quax.typeof(magnitude).dtype), target


def to_pint(
    magnitude: Magnitude, label: Units, registry: pint.UnitRegistry | None = None
) -> Any:
    """A pint quantity with a NumPy magnitude."""
    unit = only_unit(label, "to_pint")
    registry = registry_of(unit) if registry is None else registry
    numbers = np.array(quax.materialise(magnitude))[()]
    return registry.Quantity(numbers, to_pint_unit(unit, registry))


def to_astropy(magnitude: Magnitude, label: Units) -> np.ndarray:
    """An astropy quantity with a NumPy magnitude."""
    unit = astropy_adapter().write_unit(only_unit(label, "to_astropy"))
    return np.array(quax.materialise(magnitude))[()] << unit
