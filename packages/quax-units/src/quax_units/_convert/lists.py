"""Lists of units, as users give them and get them back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._foreign.read import astropy_adapter, is_foreign_unit, read_unit
from .._unit.logarithm import UNKNOWN, log_of_size, logarithm
from .._unit.mixed import Entry, Mixed, Units, label_from, ranked, units_of
from .._unit.registry import UnitLike, as_shown, as_unit
from .._unit.token import ONE, Unit

UnitsLike = UnitLike | list[Any] | tuple[Any, ...] | np.ndarray


def is_list(units: object) -> bool:
    """Whether these are units entry by entry."""
    return isinstance(units, list | tuple | np.ndarray)


def parse(
    units: UnitsLike | Units, shape: tuple[int, ...], like: Units = ONE
) -> tuple[Units, tuple[int, ...]]:
    """The label for a unit or a list of them, and its shape broadcast with `shape`.

    Text that the application registry does not know is tried in that of `like`.
    """
    home = next(iter(units_of(like)), None)
    if isinstance(units, Mixed):
        return units, shape
    if not is_list(units):
        return _one_unit(units, home), shape
    given, seen = np.array(units, object), {}
    try:
        codes = [seen.setdefault(x, len(seen)) for x in _keys(given)]
    except TypeError:
        raise ValueError(
            "A list of units must hold strings, `pint.Unit`s or `None`, nested in rows "
            f"of equal length, but got {units!r:.80}."
        ) from None
    firsts = given.ravel()[np.unique(codes, return_index=True)[1]] if codes else []
    table = [None if x is None else _one_unit(x, home) for x in firsts]
    if logs := [unit for unit in table if unit and unit.kind == "log"]:
        raise ValueError(
            f"A list of units cannot hold the logarithmic unit {logs[0]}. Convert that "
            "entry to a linear unit."
        )
    if negative := [unit for unit in table if unit and unit.is_negative]:
        raise ValueError(
            f"A list of units cannot hold {negative[0]}, whose size is negative. "
            "Convert that entry to another unit."
        )
    try:
        shape = jax.lax.broadcast_shapes(shape, given.shape)
    except ValueError:
        raise ValueError(
            f"A list of units of shape {given.shape} does not broadcast against a "
            f"magnitude of shape {shape}. Give one unit for each entry of the last "
            "axis, or nest the list as the magnitude is nested."
        ) from None
    return label_from(table, np.reshape(codes, given.shape), exposed=True), shape


def _one_unit(unit: Any, home: Unit | None) -> Unit:
    if isinstance(unit, str) and unit.startswith("log(") and unit.endswith(")"):
        return _logarithm_of(unit[4:-1], home)
    if not is_foreign_unit(unit):
        return as_unit(unit, like=home)
    factor, ours = read_unit(unit)
    return ours if factor == 1 else astropy_adapter().scaled(factor, ours)


def _logarithm_of(text: str, home: Unit | None) -> Unit:
    if text == "?":
        return UNKNOWN
    unit = as_unit(text, like=home)
    if not unit.multiplicative or abs(log_of_size(unit)) > 1e-12:
        raise ValueError(
            f"A logarithm is taken in SI, so there is no 'log({text})'. Write "
            f"`log(Quantity(x, {text!r}))`."
        )
    return logarithm(unit).shown


def _keys(given: np.ndarray) -> list[object]:
    """A dictionary key for each unit. Comparing units of two pint registries raises."""
    return [
        x if type(x) is str or is_list(x) else id(x) for x in given.ravel().tolist()
    ]


def as_list(label: Mixed, shape: tuple[int, ...]) -> list[Any]:
    """pint's units in nested lists, without the leading axes along which none vary."""
    table = np.empty(len(label.table), object)
    table[:] = [unit and as_shown(unit) for unit in label.table]
    trailing = shape[len(shape) - max(label.codes.ndim, 1) :]
    return np.asarray(table[np.broadcast_to(label.codes, trailing)]).tolist()


def format_entries(
    label: Mixed, array: np.ndarray, show: Callable[[object, Entry], str]
) -> str:
    """An array laid out as NumPy would, with `show(number, unit)` for each entry."""
    table, codes = ranked(label, array.ndim)
    codes = np.broadcast_to(codes, array.shape)
    entry = lambda i: show(array.flat[i], table[codes.item(i)])
    positions = np.arange(array.size).reshape(array.shape)
    return np.array2string(positions, separator=", ", formatter={"int": entry})
