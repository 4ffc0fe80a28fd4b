"""How a label changes when its value leaves `quaxify`, or is differentiated."""

from fractions import Fraction
from typing import Any

import jax.numpy as jnp

import quax

from . import _errors
from ._algebra import public
from ._conversion import check_linear, converted
from ._mixed import Mixed, Units, exposed, mapped, units_of
from ._registry import as_unit
from ._unit import ONE, Atom, Unit, Working, unit_from

# A cotangent is in the inverse of its primal's unit, but a literal zero has no unit to
# invert. We give it this one, which is compatible with nothing, so that a derivative
# rule that adds it to a real entry raises instead of guessing.
_UNKNOWN = unit_from(
    [(Atom("unknown", "?", 1.0, (("unknown", Fraction(1)),)), Fraction(1))]
)


def has_working_units(label: Units) -> bool:
    """Whether any entry is in a unit that exists only inside a trace."""
    return any(type(unit) is Working for unit in units_of(label))


def in_public_units(magnitude: Any, label: Units) -> tuple[Any, Units]:
    """A magnitude and its label, with no `Working` unit."""
    if not has_working_units(label):
        return magnitude, exposed(label)
    # Half precision is often cast up again, so it does not decide a label.
    dtype = jnp.promote_types(quax.typeof(magnitude).dtype, jnp.float32)
    target = mapped(lambda unit: unit and public(unit, jnp.finfo(dtype).maxexp), label)
    return converted(magnitude, label, target), exposed(target)


def leaving(magnitude: Any, label: Units) -> tuple[Any, Units]:
    """A magnitude and its label as `quaxify` returns them.

    As `in_public_units`. Also, if all entries but the literal zeros have one unit, as
    in `jnp.diag(lengths)`, the result is an ordinary Quantity in that unit.
    """
    is_ours = type(label) is Mixed and not label.exposed
    magnitude, label = in_public_units(magnitude, label)
    if is_ours and len(units := units_of(label)) <= 1 and label.multiplicative:
        label = units[0] if units else ONE
    return magnitude, label


def tangent_units(label: Units, cotangent: bool) -> Units:
    """The units of a tangent (Δ°C for °C), or their inverse for a cotangent."""
    check_linear(label.difference, "a derivative")
    if isinstance(label, Unit):
        return label.difference ** (-1 if cotangent else 1)
    if cotangent:
        return mapped(lambda u: u.difference**-1 if u else _UNKNOWN, label)
    return exposed(label.difference)


def with_true_zero(label: Units) -> Units:
    """Replace °C and °F by kelvin, so that a value can be divided by a typical size."""

    def absolute(unit: Unit | None) -> Unit | None:
        if unit is not None and unit.kind == "offset":
            return as_unit("kelvin")
        if unit is not None and not unit.multiplicative:
            raise _errors.not_multiplicative("scaling by a typical size", unit)
        return unit

    return exposed(mapped(absolute, label))
