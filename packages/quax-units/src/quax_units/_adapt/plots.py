"""Letting matplotlib's axes take quantities.

matplotlib asks a registered converter for the numbers to draw, which is enough for
lines, limits and ticks. But methods like `errorbar` and `hist` make NumPy arrays of
their arguments, and do arithmetic on them, before they ask. We wrap those methods, and
convert their arguments first.
"""

import collections
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pint

from .._convert.conversion import check_angles_kept, conversion
from .._foreign.read import is_foreign
from .._quantity.value import Quantity, label_in
from .._unit import angles, errors
from .._unit.registry import UnitLike, as_unit, to_pint_unit
from .._unit.token import ONE, Unit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.units import AxisInfo

# For each method that we wrap, the axis along which each parameter is measured. "x" is
# a position, and "dx" a difference. A horizontal plot swaps x and y.
_PARAMETERS = {
    "bar": {
        "x": "x", "bottom": "y", "width": "dx", "height": "dy", "xerr": "dx",
        "yerr": "dy",
    },
    "boxplot": {"x": "y", "positions": "x", "widths": "dx"},
    "ecdf": {"x": "x"},
    "errorbar": {"x": "x", "y": "y", "xerr": "dx", "yerr": "dy"},
    "eventplot": {"positions": "y"},
    "hexbin": {"x": "x", "y": "y"},
    "hist": {"x": "x", "bins": "x", "range": "x"},
    "hist2d": {"x": "x", "y": "y"},
    "scatter": {"x": "x", "y": "y"},
    "stairs": {"values": "y", "edges": "x", "baseline": "y"},
    "violinplot": {"dataset": "y", "positions": "x", "widths": "dx"},
}  # fmt: skip
_ORIGINALS: dict[str, Callable[..., Any]] = {}

# The unit of each axis on which those methods have drawn. They keep only bare numbers.
# The key is the axis's `callbacks`, which matplotlib replaces when it clears the axis.
_DRAWN_IN: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def setup_matplotlib(enable: bool = True) -> None:
    """Let `plot`, `scatter`, `bar`, `errorbar`, `hist` and the like take quantities.

    An axis is labelled with the unit of the first Quantity drawn on it, and converts
    the rest to that. `axes.xaxis.set_units("km")` chooses another. The angles of polar
    and map axes are drawn in radians, and percentages as fractions with ticks in %.
    A bare limit, bin edge or bar width is read in the unit in which its axis is drawn.
    An error or a width is a difference: give K or `delta_degC` on an axis in °C.
    Draw a histogram with `density=True` before any curve in another unit.

    This registers a converter, and wraps some methods of `matplotlib.axes.Axes`.

    Args:
        enable: False undoes it.
    """
    from matplotlib.axes import Axes
    from matplotlib.units import registry

    registry.pop(Quantity, None)
    while _ORIGINALS:
        setattr(Axes, *_ORIGINALS.popitem())
    if enable:
        registry[Quantity] = _Converter()
        _ORIGINALS.update(
            {name: getattr(Axes, name) for name in (*_PARAMETERS, "plot")}
        )
        for name, method in _ORIGINALS.items():
            wrap = _wrapped_plot if name == "plot" else _wrapped
            setattr(Axes, name, wrap(method))


class _Converter:
    """matplotlib's `ConversionInterface`, for a Quantity or a list of them."""

    @staticmethod
    def default_units(x: object, axis: "Axis") -> UnitLike | None:
        if (first := _first_quantity(x)) is None:
            return None
        unit = _unit_of(first)
        if axis.units is None:
            return "radian" if _takes_radians(axis) else to_pint_unit(unit)
        if unit.is_number:
            # `plot` will index it, which gives a plain array that we never see.
            _positions(first, axis)
        return axis.units

    @staticmethod
    def axisinfo(unit: UnitLike | None, axis: "Axis") -> "AxisInfo | None":
        from matplotlib.ticker import PercentFormatter
        from matplotlib.units import AxisInfo

        if unit is None or _takes_radians(axis):
            return None
        drawn = _DRAWN_IN.get(axis.callbacks, unit)
        shown, before = as_unit(unit), as_unit(drawn)
        if shown is not before and not (shown.is_number and before.is_number):
            axis.set_units(drawn)
            raise ValueError(
                f"matplotlib cannot redraw in {shown} the points and bars that it has "
                f"drawn in {before}. Call `set_units` before drawing them."
            )
        if not shown.is_number:
            return AxisInfo(label=str(shown))
        if shown is ONE or axis.get_scale() != "linear":
            return None
        symbol = "%" if str(shown) == "%" else f" {shown}"
        hundred = float(100 * shown.scale)
        return AxisInfo(majfmt=PercentFormatter(hundred, symbol=symbol))

    @staticmethod
    def convert(obj: object, unit: UnitLike | None, axis: "Axis") -> object:
        if axis.units is None:
            axis.update_units(obj)
        return _each(_positions, obj, axis)


def _unit_of(x: Quantity) -> Unit:
    return errors.only_unit(label_in(x), "a plot")


def _takes_radians(axis: "Axis") -> bool:
    from matplotlib.projections.geo import GeoAxes
    from matplotlib.projections.polar import ThetaAxis

    return isinstance(axis, ThetaAxis) or isinstance(axis.axes, GeoAxes)


def _unit_of_coordinates(axis: "Axis", source: Unit) -> Unit:
    """The unit in which matplotlib needs a value that is now in `source`."""
    if _takes_radians(axis):
        return as_unit("radian")
    unit = ONE if axis.units is None else as_unit(axis.units, like=source)
    angles.check_meeting([source, unit], "a plot")
    check_angles_kept(source, unit)
    # Indexing or adding percentages gives plain fractions, which must fit the axis too.
    return ONE if unit.is_number else unit


def _positions(x: Quantity, axis: "Axis") -> np.ndarray:
    """The coordinates of some values along an axis."""
    from matplotlib.units import ConversionError

    source = _unit_of(x)
    try:
        target = _unit_of_coordinates(axis, source)
        factor, shift = conversion(source, target, "what is drawn on this axis")
    except pint.DimensionalityError as error:
        raise ConversionError(str(error)) from error  # matplotlib's usual error.
    if "log" in (source.kind, target.kind):
        return np.asarray(x.m_as(to_pint_unit(target)), float)[()]
    # In float64, since the axis's unit may be far from this one.
    return np.asarray(x.magnitude, float) * float(factor) + (shift or 0)


def _differences(x: Quantity, axis: "Axis") -> np.ndarray:
    """The lengths along an axis of some widths or errors."""
    source = _unit_of(x)
    target = _unit_of_coordinates(axis, source).difference
    if source.kind == "offset" or (
        "log" in (source.kind, target.kind) and source is not target
    ):
        raise errors.not_multiplicative("a width or an error", source)
    factor, _ = conversion(source, target, "a width or an error on this axis")
    return np.asarray(x.magnitude, float) * float(factor)


def _is_sequence(x: object) -> bool:
    return isinstance(x, list | tuple) or (type(x) is np.ndarray and x.dtype == object)


def _first_quantity(x: Any) -> Quantity | None:
    if not _is_sequence(x):
        x = Quantity(x) if is_foreign(x) else x
        return x if isinstance(x, Quantity) else None
    entries = x.ravel() if isinstance(x, np.ndarray) else x
    if all(
        issubclass(kind, int | float | np.generic) for kind in {*map(type, entries)}
    ):
        return None  # A long list of numbers takes no call for each.
    return next((q for q in map(_first_quantity, entries) if q is not None), None)


def _each(
    convert: Callable[[Quantity, "Axis"], np.ndarray], x: Any, axis: "Axis"
) -> Any:
    """Convert the quantities in `x`. Bare numbers, like limits, are coordinates."""
    if not _is_sequence(x):
        return x if (ours := _first_quantity(x)) is None else convert(ours, axis)
    if isinstance(x, np.ndarray):
        return np.array(_each(convert, x.tolist(), axis), float)
    return [_each(convert, entry, axis) for entry in x]


def _wrapped_plot(plot: Callable[..., Any]) -> Callable[..., Any]:
    """`Axes.plot`, which cannot read a list of quantities, and slices one slowly.

    It takes any number of groups `[x], y, [format]`.
    """

    @functools.wraps(plot)
    def wrapped(axes: "Axes", *args: object, **kwargs: object) -> Any:
        if kwargs.get("data") is not None:  # Any string may then name an array.
            return plot(axes, *args, **kwargs)
        places = _places_in_plot(args)
        is_one_line_each = all(getattr(x, "ndim", 1) == 1 for x in args)
        numbers, kept = list(args), []
        for index, (group, name) in enumerate(places):
            x, axis = args[index], getattr(axes, f"{name}axis")
            if not isinstance(x, Quantity):
                numbers[index] = _drawn(x, axis)
            elif is_one_line_each:
                axis.update_units(x)
                numbers[index] = _positions(x, axis)
                kept.append((group, name, x))
        lines = plot(axes, *numbers, **kwargs)
        if len(lines) == len({group for group, _ in places}):
            # A line that holds its Quantity follows a later `set_units`.
            for group, name, x in kept:
                getattr(lines[group], f"set_{name}data")(x)
        else:  # A nested list has made several lines of one group.
            for _, name, _ in kept:
                axis = getattr(axes, f"{name}axis")
                _DRAWN_IN[axis.callbacks] = axis.units
        return lines

    return wrapped


def _places_in_plot(args: Sequence[object]) -> list[tuple[int, str]]:
    """For each argument of `plot`, the number of its group, and its axis."""
    places, group = [], 0
    while rest := args[len(places) :]:
        has_x = len(rest) > 1 and not isinstance(rest[1], str)
        names = "xy" if has_x else "y"
        if len(rest) > len(names) and isinstance(rest[len(names)], str):
            names += "y"  # The format, which holds nothing to convert.
        places += [(group, name) for name in names]
        group += 1
    return places


def _drawn(x: object, axis: "Axis") -> object:
    """The coordinates of any quantities in `x`, for an artist that keeps only those."""
    if (first := _first_quantity(x)) is None:
        return x
    axis.update_units(first)
    _DRAWN_IN[axis.callbacks] = axis.units
    return _each(_positions, x, axis)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `_PARAMETERS` that converts its arguments first."""
    parameters = inspect.signature(method).parameters
    names = list(parameters)[1:]
    orientation = parameters.get("orientation")
    defaults = {"orientation": orientation.default} if orientation else {}

    @functools.wraps(method)
    def wrapped(axes: "Axes", *args: object, **kwargs: object) -> Any:
        given: dict[str, Any] = dict(zip(names, args)) | kwargs
        roles = _roles(method.__name__, defaults | given)
        values = {key: _looked_up(given.get(key), given.get("data")) for key in roles}
        _check_errors_have_units(values)
        for key, role in roles.items():
            if _first_quantity(values[key]) is None:
                continue
            axis = axes.xaxis if role.endswith("x") else axes.yaxis
            if role.startswith("d"):
                numbers = _each(_differences, values[key], axis)
            else:
                numbers = _drawn(values[key], axis)
            if isinstance(given[key], str):  # matplotlib uses the name in the legend.
                given["data"] = collections.ChainMap(
                    {given[key]: numbers}, given["data"]
                )
            else:
                given[key] = numbers
        if method.__name__ == "hist" and _first_quantity(values["x"]) is not None:
            _label_density(axes, roles["x"], given)
        positional = list(given.values())[: len(args)]
        return method(axes, *positional, **{key: given[key] for key in kwargs})

    return wrapped


def _label_density(axes: "Axes", along: str, given: dict[str, Any]) -> None:
    """A histogram with `density` has heights in the inverse of its bins' unit."""
    if not given.get("density") or given.get("cumulative"):
        return
    bins, heights = axes.xaxis, axes.yaxis
    if along != "x":
        bins, heights = heights, bins
    unit = _unit_of_coordinates(bins, as_unit(bins.units)).difference ** -1
    if unit.is_number or _takes_radians(bins):
        return
    if _drawn(Quantity(1, to_pint_unit(unit)), heights) != 1:
        raise ValueError(
            f"This histogram's density is in {unit}, but its axis is in "
            f"{as_unit(heights.units)}. Draw the histogram first."
        )


def _looked_up(argument: object, data: object) -> object:
    """An argument may be the name of an entry in a dictionary passed as `data`."""
    if isinstance(argument, str) and isinstance(data, dict):
        return data.get(argument)
    return argument


def _roles(name: str, given: dict[str, Any]) -> dict[str, str]:
    """A method's row of `_PARAMETERS`, adjusted for the options of one call."""
    roles = _PARAMETERS[name]
    is_horizontal = (
        given.get("orientation") == "horizontal" or given.get("vert") is False
    )
    if name == "bar":
        # `barh` calls `bar` with the same meanings. With no base, a bar ends at its
        # value: 20 °C is a temperature there, and not a difference.
        base, length, axis = (
            ("x", "width", "x") if is_horizontal else ("bottom", "height", "y")
        )
        start = given.get(base)
        is_at_zero = start is None or (isinstance(start, int | float) and start == 0)
        return roles | {length: axis} if is_at_zero else roles
    if is_horizontal:
        swap = str.maketrans("xy", "yx")
        return {key: role.translate(swap) for key, role in roles.items()}
    return roles


def _check_errors_have_units(values: dict[str, Any]) -> None:
    for error, keys in (("xerr", ("x", "width")), ("yerr", ("y", "height"))):
        if values.get(error) is None or _first_quantity(values[error]) is not None:
            continue
        data = _first_quantity([values.get(key) for key in keys])
        unit = ONE if data is None else _unit_of(data)
        if (unit.dimension or angles.is_non_radian(unit)) and np.any(values[error]):
            raise errors.incompatible(unit, ONE, f"drawing `{error}`")
