"""Letting matplotlib's axes take quantities."""

from typing import Any

import numpy as np

from . import _numpy
from ._conversion import conversion
from ._quantity import Quantity, labelled, unit_in
from ._registry import as_unit


def setup_matplotlib(enable: bool = True) -> None:
    """Let `plot`, `scatter`, `errorbar`, `hist` and the like take quantities.

    An axis is labelled with the unit of the first Quantity drawn on it, and converts
    the rest to that. `axes.xaxis.set_units("km")` chooses another.

    Args:
        enable: False undoes it.
    """
    import matplotlib.units

    class Converter(matplotlib.units.ConversionInterface):
        @staticmethod
        def axisinfo(unit: Any, axis: Any) -> Any:
            return matplotlib.units.AxisInfo(label=_label(unit))

        @staticmethod
        def default_units(x: Any, axis: Any) -> Any:
            x = _first(x)
            return x.to_pint().units if isinstance(x, Quantity) else None

        @staticmethod
        def convert(obj: Any, unit: Any, axis: Any) -> Any:
            return _convert(obj, unit, axis)

    _numpy.READERS.pop("matplotlib", None)
    matplotlib.units.registry.pop(Quantity, None)
    if enable:
        matplotlib.units.registry[Quantity] = Converter()
        _numpy.READERS["matplotlib"] = _as_objects


def _label(unit: Any) -> str | None:
    return None if unit is None else str(as_unit(unit))


def _first(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return next(x.flat, None)
    return _first(x[0]) if isinstance(x, list | tuple) and x else x


def _convert(x: Any, unit: Any, axis: Any) -> Any:
    """Bare numbers, such as limits, are taken to be in the axis's unit."""
    if isinstance(x, Quantity):
        source, target = x._only_unit("a plot"), as_unit(unit, like=unit_in(x))
        if "log" in (source.kind, target.kind):
            return np.asarray(x.m_as(unit))[()]
        # In float64, since the axis's unit may be far from this one.
        factor, shift = conversion(source, target, "what is drawn on this axis")
        return np.asarray(x.magnitude, float) * float(factor) + (shift or 0)
    if isinstance(x, np.ndarray) and x.dtype == object:
        entries = [_convert(entry, unit, axis) for entry in x.flat]
        return np.array(entries, float).reshape(x.shape)
    if isinstance(x, list | tuple):
        return [_convert(entry, unit, axis) for entry in x]
    return x


def _as_objects(x: Quantity) -> np.ndarray:
    """An array of scalar quantities, which is how matplotlib holds data with units."""
    numbers, unit = np.asarray(x.magnitude), x._only_unit("a plot")
    out = np.empty(numbers.shape, object)
    for index in np.ndindex(numbers.shape):
        out[index] = labelled(numbers[index], unit)
    return out
