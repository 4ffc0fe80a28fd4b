"""The Quantity type: construction, pint's interface and Quax's hooks."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.core
import numpy as np
import pint
from jax.extend.core import Primitive
from pint.compat import upcast_type_map

import quax

from . import _eager, _errors
from ._conversion import common_unit, converted, rescaled, takes_unit
from ._magnitudes import floating
from ._registry import (
    PintQuantity,
    PintUnit,
    UnitLike,
    as_unit,
    registry_of,
    to_pint_unit,
)
from ._unit import ONE, Unit

_NUMBER_AND_UNIT = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(.*)")

# Filled by `_rules`. The entry for None serves every primitive that has no other.
RULES: dict[Primitive | None, Callable[..., Any]] = {}


def _operator(name: str, shortcut: _eager.Shortcut | None = None) -> Any:
    """One of Quax's binary operators, taking pint's quantities and units too."""
    general = getattr(quax.Operators, name)

    @functools.wraps(general)
    def operator(self: "Quantity", other: Any) -> Any:
        if type(other) is not Quantity:
            if isinstance(other, PintQuantity):
                other = Quantity(other)
            elif isinstance(other, PintUnit):
                other = labelled(floating(1.0), as_unit(other))
        if shortcut is not None and not quax.is_lifting(self):
            out = shortcut(self.magnitude, self._unit, bare(other), unit_in(other))
            if out is not None:
                return result(*out)
        return general(self, other)

    return operator


class Quantity(quax.Operators, quax.ArrayValue):
    """An array with a physical unit, which is checked when JAX traces.

    Outside `quax.quaxify` it has pint's interface and an array's operators and
    methods. Inside, it looks like an array and any JAX function takes it. A result
    with no dimension and no angle left is a plain array.

    Args:
        magnitude: A number, an array or another `quax.Value`; integers become
            floats. Or, with no `units`, a pint quantity or text like `"3 km"`.
        units: A string such as `"km/s"`, or a `pint.Unit` from any registry.

    Attributes:
        magnitude: The numbers, in `units`.

    Examples:
        >>> from quax_units import Quantity
        >>> speed = Quantity([36, 72], "km") / Quantity(1, "h")
        >>> speed
        Quantity([36., 72.], 'km/h')
        >>> print(f"{speed[0].to('m/s'):.1f~P}")
        10.0 m/s
    """

    magnitude: Any
    _unit: Unit = eqx.field(static=True)

    def __init__(self, magnitude: Any, units: UnitLike | None = None) -> None:
        if isinstance(magnitude, PintQuantity):
            unit = as_unit(magnitude.units)
            target = unit if units is None else as_unit(units, like=unit)
            magnitude = converted(floating(magnitude.magnitude), unit, target)
        elif isinstance(magnitude, str) and units is None:
            if (parts := _NUMBER_AND_UNIT.fullmatch(magnitude)) is None:
                raise ValueError(f"Expected text like '3 km', but got {magnitude!r}.")
            text = parts[2].strip().removeprefix("*")
            target = as_unit("1" + text if text.startswith("/") else text)
            magnitude = floating(float(parts[1]))
        else:
            target = ONE if units is None else as_unit(units)
            magnitude = floating(magnitude)
        self.magnitude = magnitude
        self._unit = target

    def __check_init__(self) -> None:
        if isinstance(self.magnitude, Quantity):
            raise TypeError(
                f"Cannot label as {self._unit} a value that is already a Quantity in "
                f"{self.magnitude._unit}. To convert it, use `.to(unit)`, or "
                "`quax_units.convert(x, unit)` inside quaxified code."
            )

    @property
    def units(self) -> pint.Unit:
        """The unit, in pint's application registry if that defines it."""
        return to_pint_unit(self._unit)

    @property
    def m(self) -> Any:
        """Short for `magnitude`."""
        return self.magnitude

    @property
    def u(self) -> pint.Unit:
        """Short for `units`."""
        return self.units

    @property
    def dimensionality(self) -> Any:
        """The dimension as pint gives it, such as `[length] / [time]`."""
        return self.units.dimensionality

    @property
    def dimensionless(self) -> bool:
        """Whether this is a number or an angle."""
        return not self._unit.dimension

    def to(self, units: UnitLike) -> "Quantity":
        """The same physical value in other units.

        Raises:
            pint.DimensionalityError: If they measure something else.
        """
        unit = as_unit(units, like=self._unit)
        return labelled(converted(self.magnitude, self._unit, unit), unit)

    def m_as(self, units: UnitLike) -> Any:
        """The magnitude in the given units."""
        return converted(self.magnitude, self._unit, as_unit(units, like=self._unit))

    def to_base_units(self) -> "Quantity":
        """The same value in the registry's base units, by default those of SI."""
        return self.to(
            registry_of(self._unit).Quantity(1.0, self.units).to_base_units().u
        )

    def is_compatible_with(self, other: Any) -> bool:
        """Whether this has the dimension of a unit or of another quantity."""
        if isinstance(other, Quantity | PintQuantity):
            other = other.units
        return self._unit.dimension == as_unit(other, like=self._unit).dimension

    def check(self, dimension: str) -> bool:
        """Whether this has a dimension such as `"[length] / [time]"`."""
        registry = registry_of(self._unit)
        return self.dimensionality == registry.get_dimensionality(dimension)

    def to_pint(self, registry: pint.UnitRegistry | None = None) -> pint.Quantity:
        """A pint quantity with a NumPy magnitude, in `registry` if one is given."""
        owner: Any = registry_of(self._unit) if registry is None else registry
        numbers = np.array(quax.materialise(self.magnitude))[()]
        return owner.Quantity(numbers, to_pint_unit(self._unit, owner))

    def block_until_ready(self) -> Self:
        """As `jax.Array.block_until_ready`."""
        return jax.block_until_ready(self)

    __add__ = _operator("__add__", _eager.add)
    __sub__ = _operator("__sub__", _eager.subtract)
    __mul__ = _operator("__mul__", _eager.multiply)
    __rmul__ = _operator("__rmul__", _eager.multiply)
    __truediv__ = _operator("__truediv__", _eager.divide)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.materialise(), dtype=dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.materialise())

    def __int__(self) -> int:
        return int(self.materialise())

    def __complex__(self) -> complex:
        return complex(self.materialise())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        if not _is_concrete(self.magnitude):
            return f"Quantity({self.magnitude!r}, {self._unit!r})"
        array = np.asarray(self.magnitude)
        shown = np.array2string(array, separator=", ", prefix="Quantity(")
        return f"Quantity({shown}, {self._unit!r})"

    def __format__(self, spec: str) -> str:
        if not _is_concrete(self.magnitude) or self._unit.kind == "packed":
            return repr(self)
        shown: Any = self.to_pint()
        if isinstance(shown.magnitude, np.floating):
            # Or a float32 would be shown with the digits of a float64.
            shown = type(shown)(float(str(shown.magnitude)), shown.units)
        return format(shown, spec)

    def __str__(self) -> str:
        return format(self)

    def __copy__(self) -> Self:
        return jax.tree.map(lambda leaf: leaf, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, self)

    def aval(self) -> jax.core.ShapedArray:
        """The magnitude's shape and dtype."""
        return quax.typeof(self.magnitude)

    def materialise(self) -> Any:
        """Refuse, unless this is a number or an angle, which is given in radians."""
        if self._unit.dimension or not self._unit.multiplicative:
            raise _errors.mismatch(
                self._unit,
                ONE,
                f"a plain array would lose the unit {self._unit}. Take the numbers "
                "with `.m_as(unit)`, or `quax_units.magnitude(x, unit)` inside "
                "quaxified code. To call `jax.numpy` on a Quantity, use `quax.numpy` "
                "or `quax.quaxify`.",
            )
        return quax.materialise(converted(self.magnitude, self._unit, ONE))

    @staticmethod
    def default(
        primitive: Primitive, values: Sequence[Any], params: dict[str, Any]
    ) -> Any:
        """Apply a primitive to the magnitudes, and work out the results' units."""
        return RULES.get(primitive, RULES[None])(primitive, values, params)

    def join(self, other: Any) -> tuple[Any, Any]:
        """Convert this and another value to the finer of their units."""
        pair = [(unit_in(x), quax.known_fill(x)) for x in (self, other)]
        unit = common_unit(pair, "a branch or a loop")
        mine, theirs = (magnitude_in(x, unit) for x in (self, other))
        if quax.is_value(mine) or quax.is_value(theirs):
            mine, theirs = quax.join(mine, theirs)
        return result(mine, unit), result(theirs, unit)

    def to_tangent(self, leaves: Any, *, cotangent: bool) -> Any:
        """A tangent is a difference in this unit, and a cotangent is its inverse."""
        inner = leaves.magnitude
        if quax.is_value(self.magnitude):
            inner = self.magnitude.to_tangent(inner, cotangent=cotangent)
            if inner is NotImplemented:
                return NotImplemented
        return labelled(inner, _tangent_unit(self._unit, cotangent))

    def from_tangent(self, tangent: Any, *, cotangent: bool) -> Any:
        """Convert a derivative rule's result to the unit that `to_tangent` gives."""
        what = f"the {'co' * cotangent}tangent of a value in {self._unit}"
        inner = magnitude_in(tangent, _tangent_unit(self._unit, cotangent), what)
        if quax.is_value(self.magnitude):
            inner = self.magnitude.from_tangent(inner, cotangent=cotangent)
        else:
            inner = quax.materialise(inner)
        return labelled(inner, self._unit)


for _name in (
    "divmod", "rdivmod", "radd", "rsub", "rtruediv", "floordiv", "rfloordiv", "mod",
    "rmod", "pow", "rpow", "matmul", "rmatmul", "eq", "ne", "lt", "le", "gt", "ge",
):  # fmt: skip
    setattr(Quantity, f"__{_name}__", _operator(f"__{_name}__"))

# pint leaves `pint_quantity * ours` to us only if it finds our class here.
upcast_type_map[f"{Quantity.__module__}.Quantity"] = Quantity


def _is_concrete(x: Any) -> bool:
    arrays = (jax.Array, np.ndarray, np.generic, float)
    return isinstance(x, arrays) and not isinstance(x, jax.core.Tracer)


def _tangent_unit(unit: Unit, cotangent: bool) -> Unit:
    if not unit.difference.multiplicative:
        raise _errors.not_multiplicative("a derivative", unit)
    return unit.difference ** (-1 if cotangent else 1)


@functools.cache
def _structure(unit: Unit) -> Any:
    spec: Any = unit
    return jax.tree.structure(Quantity(jax.ShapeDtypeStruct((), np.float32), spec))


def labelled(magnitude: Any, unit: Unit) -> Quantity:
    """A Quantity of exactly this magnitude, with none of the constructor's checks."""
    return _structure(unit).unflatten((magnitude,))


def result(magnitude: Any, unit: Unit) -> Any:
    """The result of an operation: a Quantity, or an array if it is a mere number."""
    if unit.is_number:
        return rescaled(magnitude, unit.scale)
    return labelled(magnitude, unit)


def unit_in(x: Any) -> Unit:
    """The unit of a Quantity; anything else is dimensionless."""
    return x._unit if Quantity in type(x).__mro__ else ONE


def bare(x: Any) -> Any:
    """The magnitude of a Quantity; anything else is its own."""
    return x.magnitude if Quantity in type(x).__mro__ else x


def magnitude_in(x: Any, unit: Unit, what: str = "") -> Any:
    """The magnitude in `unit` of a Quantity, a number or a fill."""
    if takes_unit(quax.known_fill(x), unit):
        return bare(x)
    return converted(bare(x), unit_in(x), unit, what)
