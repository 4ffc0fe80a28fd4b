"""The label that a magnitude takes as it leaves the trace, or is differentiated."""

from fractions import Fraction
from typing import Any

import jax.numpy as jnp

import quax

from . import _errors
from ._algebra import public
from ._conversion import converted
from ._mixed import Mixed, Units, exposed, mapped, units_of
from ._registry import as_unit
from ._unit import ONE, Atom, Unit, Working, unit_from

# The unit of the cotangent of a literal zero. No sum takes it, so a derivative rule
# that passes it on to an entry with a unit is refused.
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
    """The same; and an array with one unit besides its zeros has it throughout."""
    is_ours = type(label) is Mixed and not label.exposed
    magnitude, label = in_public_units(magnitude, label)
    if is_ours and len(units := units_of(label)) <= 1 and label.multiplicative:
        label = units[0] if units else ONE
    return magnitude, label


def tangent_units(label: Units, cotangent: bool) -> Units:
    """A tangent is a difference, and a cotangent is the inverse of one."""
    for unit in units_of(label):
        if not unit.difference.multiplicative:
            raise _errors.not_multiplicative("a derivative", unit)
    if isinstance(label, Unit):
        return label.difference ** (-1 if cotangent else 1)
    if cotangent:
        return mapped(lambda u: u.difference**-1 if u else _UNKNOWN, label)
    return exposed(label.difference)


def with_true_zero(label: Units) -> Units:
    """Units in which a ratio of two values is the same for °C and °F."""

    def absolute(unit: Unit | None) -> Unit | None:
        if unit is not None and unit.kind == "offset":
            return as_unit("kelvin")
        if unit is not None and not unit.multiplicative:
            raise _errors.not_multiplicative("scaling by a typical size", unit)
        return unit

    return exposed(mapped(absolute, label))
