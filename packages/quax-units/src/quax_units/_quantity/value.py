"""The Quantity type, and the functions by which rules take one apart or make one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import pint
from jax.typing import DTypeLike
from pint.compat import upcast_type_map
from pint.util import UnitsContainer

import quax

from .._convert import interface
from .._convert.boundary import has_working_units, tangent_units, to_result_form
from .._convert.conversion import (
    common_units,
    converted,
    gives_plain_array,
    rescaled,
    takes_unit,
    zero_unitless_entries,
)
from .._convert.display import checkpoint_key, formatted, represented
from .._convert.lists import UnitsLike, as_list, is_list, parse
from .._convert.restacking import FollowsMagnitude, check_fit, without_first_axis
from .._foreign.read import is_foreign, read
from .._types import Item, Magnitude
from .._unit import angles, errors
from .._unit.mixed import (
    NO_UNIT,
    Entry,
    Mixed,
    Units,
    mapped,
    mark_zeros_untrusted,
    together,
    units_of,
    with_zeros,
)
from .._unit.registry import as_shown, as_unit, registry_of, to_pint_unit
from .._unit.token import ONE, Unit


class Quantity(quax.Operators, quax.ArrayValue):
    """An array with a physical unit, which is checked when JAX traces.

    Outside `quax.quaxify` it has pint's interface and an array's operators and
    methods. Inside, it looks like an array and any JAX function takes it. A result
    with no dimension and no angle left is a plain array.

    Args:
        magnitude: A number, an array or another `quax.Value`; integers become
            floats. Or, with no `units`, text like `"3 km"`. Or a quantity of pint's,
            astropy's or unxt's, which `units` converts.
        units: A string such as `"km/s"`, or a `pint.Unit` from any registry. Or a
            list of those, nested for a matrix, which broadcasts against the
            magnitude. In a list, `None` marks a zero that has no unit.

    Attributes:
        magnitude: The numbers, in `units`.

    Examples:
        >>> from quax_units import Quantity
        >>> speed = Quantity([36, 72], "km") / Quantity(1, "h")
        >>> speed
        Quantity([36., 72.], 'km/h')
        >>> print(f"{speed[0].to('m/s'):.1f~P}")
        10.0 m/s
        >>> Quantity([1, 2], ["m", "m/s"]) * Quantity(3, "s")
        Quantity([3., 6.], ['m·s', 'm'])
    """

    substitutes: ClassVar[Mapping[str, str]] = {
        "to": "`quax_units.convert(x, unit)`",
        **dict.fromkeys(["m", "m_as", "magnitude"], "`quax_units.magnitude(x, unit)`"),
    }

    magnitude: Any
    _unit: Any = eqx.field(static=True)

    def __init__(self, magnitude: Any, units: UnitsLike | None = None) -> None:
        self.magnitude, self._unit = interface.from_arguments(magnitude, units)

    def __check_init__(self) -> None:
        if isinstance(self.magnitude, Quantity):
            raise TypeError(
                f"Cannot label as {self._unit} a value that is already a Quantity in "
                f"{self.magnitude._unit}. To convert it, use `.to(unit)`, or "
                "`quax_units.convert(x, unit)` inside quaxified code."
            )

    @property
    def units(self) -> Any:
        """The unit, in pint's application registry if that defines it.

        With several units it is a list, as the constructor takes, from the first axis
        along which they vary.
        """
        if type(self._unit) is Mixed:
            return as_list(self._unit, self.shape)
        return as_shown(self._unit)

    @property
    def m(self) -> Any:
        """Short for `magnitude`."""
        return self.magnitude

    @property
    def u(self) -> pint.Unit:
        """Short for `units`."""
        return self.units

    @property
    def dimensionality(self) -> UnitsContainer:
        """The dimension as pint gives it, such as `[length] / [time]`."""
        unit = errors.only_unit(self._unit, "dimensionality")
        return to_pint_unit(unit).dimensionality

    @property
    def dimensionless(self) -> bool:
        """Whether this is a number or an angle."""
        return not any(unit.dimension for unit in units_of(self._unit))

    def to(
        self, units: UnitsLike, *contexts: object, **parameters: object
    ) -> "Quantity":
        """The same physical value in another unit, or in a list of units.

        `contexts` and their `parameters` are pint's, such as `"sp"` from a wavelength
        to a frequency; or they are astropy's equivalencies, such as `u.spectral()`.
        That library works them out, so not under `jit`.

        Raises:
            pint.DimensionalityError: If they measure something else.
        """
        if "equivalencies" in parameters:
            contexts = (*contexts, parameters.pop("equivalencies"))
        given = self.magnitude, self._unit, units
        if contexts:
            return labelled(*interface.in_contexts(*given, contexts, parameters))
        return labelled(*interface.in_units(*given))

    def m_as(self, units: UnitsLike) -> Any:
        """The magnitude in the given unit, or list of units."""
        return self.to(units).magnitude

    def to_base_units(self) -> "Quantity":
        """The same value in the registry's base units, by default those of SI."""

        def base(unit: Unit) -> Unit:
            one = registry_of(unit).Quantity(1.0, to_pint_unit(unit))
            return as_unit(one.to_base_units().u)

        label = mark_zeros_untrusted(mapped(lambda u: u and base(u), self._unit))
        return labelled(*interface.in_units(self.magnitude, self._unit, label))

    def is_compatible_with(self, other: Any) -> bool:
        """Whether each entry has the dimension of a unit or of another quantity."""
        if is_foreign(other):
            other = read(other)[2]
        if isinstance(other, Quantity):
            other = other._unit
        unit, _ = parse(other, self.shape if is_list(other) else (), self._unit)
        pairs = together(self._unit, unit).table
        return all(a.dimension == b.dimension for a, b in pairs if a and b)

    def check(self, dimension: str) -> bool:
        """Whether this has a dimension such as `"[length] / [time]"`."""
        return all(
            to_pint_unit(unit).dimensionality
            == registry_of(unit).get_dimensionality(dimension)
            for unit in units_of(self._unit)
        )

    def to_pint(self, registry: pint.UnitRegistry | None = None) -> pint.Quantity:
        """A pint quantity with a NumPy magnitude, in `registry` if one is given."""
        return interface.to_pint(self.magnitude, self._unit, registry)

    def to_astropy(self) -> Any:
        """An astropy quantity with a NumPy magnitude."""
        return interface.to_astropy(self.magnitude, self._unit)

    def block_until_ready(self) -> Self:
        """As `jax.Array.block_until_ready`."""
        return jax.block_until_ready(self)

    def round(self, decimals: int = 0) -> "Quantity":  # pyright: ignore[reportIncompatibleVariableOverride]
        """Round the magnitude in this unit, as pint does.

        `jnp.round` takes only a pure number, since it cannot show its unit.
        """
        rounded = quax.apply(lambda x: jnp.round(x, decimals), self.magnitude)
        return labelled(rounded, self._unit)

    def __round__(self, ndigits: int | None = None) -> "Quantity":  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.round(ndigits or 0)

    def __getitem__(self, index: Any) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        out = quax.Operators.__getitem__(self, index)
        if 0 not in out.shape or quax.is_value(out) or quax.is_lifting(self):
            return out
        # JAX makes an empty selection from scratch, so no rule has seen it.
        return result(out, NO_UNIT if type(self._unit) is Mixed else self._unit)

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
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
        return represented(self.magnitude, self._unit)

    def __format__(self, spec: str) -> str:
        return formatted(self.magnitude, self._unit, spec)

    def __str__(self) -> str:
        return format(self)

    def __copy__(self) -> Self:
        return jax.tree.map(lambda leaf: leaf, self)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, self)

    def aval(self) -> jax.core.ShapedArray:
        """The magnitude's shape and dtype."""
        aval = quax.typeof(self.magnitude)
        check_fit(self._unit, aval.shape)
        return aval

    def materialise(self) -> Any:
        """Refuse, unless this is a number, or an angle in radians."""
        lost = [
            unit
            for unit in units_of(self._unit)
            if unit.dimension or not unit.multiplicative or angles.is_non_radian(unit)
        ]
        if lost:
            raise errors.mismatch(
                lost[0],
                ONE,
                f"a plain array would lose the unit {self._unit}. Take the numbers "
                "with `.m_as(unit)`, or `quax_units.magnitude(x, unit)` inside "
                "quaxified code. To call `jax.numpy` on a Quantity, use `quax.numpy` "
                "or `quax.quaxify`. To plot one, call `quax_units.setup_matplotlib()`.",
            )
        return quax.materialise(converted(self.magnitude, self._unit, ONE))

    def join(self, other: Item) -> tuple[Item, Item]:
        """Convert this and another value to the finer of their units."""
        try:
            unit = _meeting(self, other, label_in)
        except pint.DimensionalityError:
            unit = _meeting(self, other, _unit_with_zeros)
        mine, theirs = (magnitude_in(x, unit, zeros=True) for x in (self, other))
        if quax.is_value(mine) or quax.is_value(theirs):
            mine, theirs = quax.join(mine, theirs)
        return result(mine, unit), result(theirs, unit)

    def with_shape(self, shape: tuple[int, ...]) -> "Quantity":
        """Let a `scan` slice an axis whose entries all have one unit, or are zeros."""
        unit = self._unit
        if type(unit) is not Mixed or unit.exposed or unit.codes.ndim <= len(shape):
            return quax.Value.with_shape(self, shape)
        return labelled(self.magnitude, without_first_axis(unit))

    def checkpoint_key(self) -> str:
        """The unit, or a digest of the units."""
        return checkpoint_key(self._unit)

    def public_form(self) -> Item:
        """Apply any factor that the trace has put off, and label the zeros."""
        unit = self._unit
        hides_zeros = type(unit) is Mixed and None in unit.table and not unit.exposed
        if type(unit) is Unit or not (hides_zeros or has_working_units(unit)):
            return quax.Value.public_form(self)
        magnitude, label = to_result_form(self.magnitude, unit)
        if label is ONE:
            return magnitude
        return quax.Value.public_form(labelled(magnitude, label))

    def to_tangent(self, leaves: "Quantity", *, cotangent: bool) -> "Quantity":
        """A tangent is a difference in this unit, and a cotangent is its inverse."""
        inner = leaves.magnitude
        if quax.is_value(self.magnitude):
            inner = self.magnitude.to_tangent(inner, cotangent=cotangent)
            if inner is NotImplemented:
                return NotImplemented
        return labelled(inner, tangent_units(self._unit, cotangent))

    def from_tangent(self, tangent: Item, *, cotangent: bool) -> "Quantity":
        """Convert a derivative rule's result to the unit that `to_tangent` gives."""
        kind = "cotangent" if cotangent else "tangent"
        what = f"the {kind} of a value in {self._unit}"
        if cotangent:
            tangent = without_entries(tangent, self._unit)
        inner = magnitude_in(tangent, tangent_units(self._unit, cotangent), what)
        if quax.is_value(self.magnitude):
            inner = self.magnitude.from_tangent(inner, cotangent=cotangent)
        else:
            inner = quax.materialise(inner)
        return labelled(inner, self._unit)


Quantity._unit = FollowsMagnitude()

# pint leaves `pint_quantity * ours` to us only if it finds our class here.
upcast_type_map[f"{Quantity.__module__}.Quantity"] = Quantity


def _meeting(a: Item, b: Item, label: Callable[[Item], Units]) -> Units:
    pairs = [(label(x), quax.known_fill(x)) for x in (a, b)]
    return common_units(pairs, "a branch or a loop", in_loop=True)


def _unit_with_zeros(x: Item) -> Units:
    return with_zeros(label_in(x), quax.known_zeros(x))


def without_entries(x: Item, like: Units) -> Item:
    """Mark as literal zeros the entries of a gradient that are `None` in `like`.

    `like` is the primal's label. Those entries are constants, and must not be updated.
    """
    if type(like) is not Mixed or None not in like.table:
        return x
    label = mapped(lambda unit, own: unit if own else None, label_in(x), like)
    return labelled(bare(x), mark_zeros_untrusted(label))


@functools.cache
@quax.sees_leaves
def _structure(unit: Unit) -> Any:
    spec: Any = unit
    return jax.tree.structure(Quantity(jax.ShapeDtypeStruct((), np.float32), spec))


def labelled(magnitude: Magnitude | None, unit: Units) -> Quantity:
    """A Quantity of exactly this magnitude, with none of the constructor's checks."""
    if type(unit) is not Mixed:
        return _structure(unit).unflatten((magnitude,))
    quantity = _structure(ONE).unflatten((magnitude,))
    vars(quantity)["_unit"] = unit.on(getattr(magnitude, "shape", None))
    return quantity


_ANY_QUANTITY = labelled(None, ONE)


def is_quaxified() -> bool:
    """Whether we are inside `quaxify`, where a tracer may stand for a Quantity."""
    return quax.is_lifting(_ANY_QUANTITY)


def result(magnitude: Magnitude, unit: Units) -> Item:
    """The result of an operation: a Quantity, or an array if it is a mere number."""
    if type(unit) is Mixed and any(u.is_number and u is not ONE for u in unit.units):
        numbers = mapped(_as_number, unit)
        magnitude, unit = converted(magnitude, unit, numbers), numbers
    if isinstance(unit, Unit) and gives_plain_array(unit):
        return rescaled(magnitude, unit.scale)
    return labelled(magnitude, unit)


def _as_number(unit: Entry) -> Entry:
    is_number = unit and unit.is_number and (unit.marks or gives_plain_array(unit))
    return ONE if is_number else unit


def label_in(x: Any) -> Units:
    """The `Unit` or the `Mixed` label of a Quantity; anything else is dimensionless."""
    return x._unit if Quantity in type(x).__mro__ else ONE


def unit_in(x: object) -> Unit:
    """As `label_in`, where an operand cannot be mixed, as in an ordinary rule."""
    unit = label_in(x)
    assert isinstance(unit, Unit), f"Expected one unit, but got {unit}."
    return unit


def bare(x: Any) -> Any:
    """The magnitude of a Quantity; anything else is its own."""
    return x.magnitude if Quantity in type(x).__mro__ else x


def magnitude_in(
    x: Item, unit: Units, what: str = "", *, zeros: bool = False
) -> Magnitude:
    """The magnitude in `unit` of a Quantity, a number or a fill.

    Its known zeros fit any unit if either label is mixed, or if `zeros`.
    """
    if takes_unit(quax.known_fill(x), unit):
        return bare(x)
    source = label_in(x)
    if not (zeros or type(source) is Mixed or type(unit) is Mixed):
        return converted(bare(x), source, unit, what)
    if type(source) is Mixed:
        check_fit(source, quax.typeof(bare(x)).shape)
    magnitude, source = zero_unitless_entries(bare(x), source)
    try:
        return converted(magnitude, source, unit, what)
    except pint.DimensionalityError:
        if (mask := quax.known_zeros(x)) is None:
            raise
    return converted(magnitude, with_zeros(source, mask), unit, what)
