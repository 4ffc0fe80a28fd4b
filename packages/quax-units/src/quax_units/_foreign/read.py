"""Reading other libraries' quantities: pint's, astropy's and unxt's."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np
from pint.facets.plain import PlainQuantity, PlainUnit

import quax

from .._unit.registry import as_unit
from .._unit.token import Unit


def _is_astropy_unit(x: object) -> bool:
    units: Any = sys.modules.get("astropy.units")
    return units is not None and isinstance(x, units.UnitBase | units.FunctionUnitBase)


def is_foreign(x: object) -> bool:
    """Whether `x` is another library's quantity."""
    if isinstance(x, PlainQuantity):
        return True
    # unxt's quantities are Values, and hold astropy's units.
    may_be = isinstance(x, np.ndarray) or (quax.is_value(x) and "unit" in vars(x))
    return may_be and _is_astropy_unit(getattr(x, "unit", None))


def is_foreign_unit(x: object) -> bool:
    """Whether `x` is another library's unit."""
    return isinstance(x, PlainUnit) or _is_astropy_unit(x)


def astropy_adapter() -> ModuleType:
    """Our module for astropy, which imports it."""
    return importlib.import_module(f"{__package__}.astropy")


def read_unit(unit: object) -> tuple[float, Unit]:
    """A foreign unit as a factor and one of ours."""
    if isinstance(unit, PlainUnit):
        return 1.0, as_unit(unit)
    return astropy_adapter().read_unit(unit)


def read(x: Any) -> tuple[Any, float, Unit]:
    """A foreign quantity's numbers, a factor for them, and their unit."""
    if isinstance(x, PlainQuantity):
        return x.magnitude, *read_unit(x.units)
    if getattr(x, "mask", None) is not None:
        raise TypeError(
            "A Quantity has no mask. Fill the masked entries first, with `.filled`."
        )
    numbers = x.value if hasattr(x, "value") else np.asarray(x)
    return numbers, *read_unit(x.unit)
