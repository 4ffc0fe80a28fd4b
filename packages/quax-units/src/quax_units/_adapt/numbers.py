"""The functions by which users change a unit or take it off, in quaxified code too."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import quax

from .._convert.boundary import in_si_units
from .._convert.lists import UnitsLike, is_list, parse
from .._convert.magnitudes import broadcast
from .._foreign.read import is_foreign
from .._quantity.value import Quantity, is_quaxified, label_in, labelled
from .._types import Item, Magnitude, PyTree
from .._unit.mixed import Units
from .traced_labels import Label, attach, changed, label_of, resized, strip


def magnitude(x: Any, units: UnitsLike) -> Any:
    """The numbers of `x` in a unit, or a list of units: `.m_as` for quaxified code.

    It also works outside `quax.quaxify`. A plain array counts as dimensionless.

    Raises:
        pint.DimensionalityError: If the units measure something else.

    Examples:
        >>> import quax
        >>> from quax_units import Quantity, magnitude
        >>> float(quax.quaxify(lambda x: magnitude(x, "m"))(Quantity(2, "km")))
        2000.0
    """
    return _numbers(*with_label(x, units), "magnitude")


def convert(x: Any, units: UnitsLike) -> Any:
    """The same physical value in another unit, or a list: `.to` for quaxified code.

    It also works outside `quax.quaxify`. A plain array counts as dimensionless.

    Raises:
        pint.DimensionalityError: If the units measure something else.

    Examples:
        >>> import quax
        >>> from quax_units import Quantity, convert
        >>> quax.quaxify(lambda x: convert(x, "m"))(Quantity(2, "km"))
        Quantity(2000., 'm')
    """
    x, unit = with_label(x, units)
    label = resized(x, unit)
    numbers = _numbers(x, label, "convert")
    if is_quaxified():
        return attach(quax.lift(numbers), label)
    return labelled(numbers, unit)


def in_si(x: PyTree) -> PyTree:
    """The bare numbers of a quantity in SI, or of each quantity in a pytree.

    It works inside and outside `quax.quaxify`, on arrays with several units and on
    logarithms. Angles come in radians, and temperatures in kelvin.

    Examples:
        >>> from quax_units import Quantity, in_si
        >>> in_si(Quantity([2, 36], ["km", "km/h"])).tolist()
        [2000.0, 10.0]
    """

    def numbers(leaf: Any) -> Any:
        leaf = Quantity(leaf) if is_foreign(leaf) else leaf
        if not (quax.is_value(leaf) or eqx.is_inexact_array(leaf)):
            return leaf
        return _numbers(leaf, changed(label_of(leaf), in_si_units), "in_si")

    return jax.tree.map(numbers, x, is_leaf=quax.is_value)


def _numbers(x: Item, label: Label, function: str) -> Magnitude:
    out = strip(x, label, f"the argument of `{function}`", explicit=True)
    return out if isinstance(out, quax.Value) else jnp.asarray(out)


def with_label(x: Any, units: UnitsLike) -> tuple[Item, Units]:
    """A value as a user gives it, broadcast against some units, and their label."""
    is_ours = isinstance(x, quax.Value | jax.Array | float | int) and not is_foreign(x)
    x = x if is_ours else Quantity(x)
    if not is_list(units):
        return x, parse(units, (), label_in(x))[0]
    unit, shape = parse(units, quax.typeof(x).shape, label_in(x))
    return broadcast(x, shape), unit
