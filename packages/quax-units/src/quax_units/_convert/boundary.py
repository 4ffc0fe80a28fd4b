"""How a label changes when its value leaves `quaxify`, or is differentiated."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import quax

from .._types import Magnitude
from .._unit import errors, limits
from .._unit.algebra import bits_between, public_units, si_unit
from .._unit.errors import X64
from .._unit.mixed import (
    Mixed,
    Units,
    entries_of,
    mapped,
    mark_zeros_untrusted,
    units_of,
)
from .._unit.registry import as_unit
from .._unit.token import ONE, Unit, Working, own_dimension
from .conversion import check_linear, converted_for_user
from .magnitudes import is_concrete
from .overflow import refused_if

# A cotangent is in the inverse of its primal's unit, but a literal zero has no unit to
# invert. We give it this one, which is compatible with nothing, so that a derivative
# rule that adds it to a real entry raises instead of guessing.
_UNKNOWN = own_dimension("unknown", "?")


def has_working_units(label: Units) -> bool:
    """Whether any entry is in a unit that exists only inside a trace."""
    return any(type(unit) is Working for unit in units_of(label))


def in_public_units(magnitude: Magnitude, label: Units) -> tuple[Magnitude, Units]:
    """A magnitude and its label, with no `Working` unit."""
    if not has_working_units(label):
        return magnitude, mark_zeros_untrusted(label)
    limit = limits.affordable(quax.typeof(magnitude).dtype)
    chosen = {}
    for unit in units_of(label):
        options = public_units(unit, limit)
        chosen[unit] = options[0]
        if len(options) > 1 and not isinstance(magnitude, quax.Value):
            magnitude, chosen[unit] = _settle_guess(magnitude, label, unit, options)
    target = mapped(lambda unit: unit and chosen[unit], label)
    return converted_for_user(magnitude, label, target), mark_zeros_untrusted(target)


def _settle_guess(
    magnitude: ArrayLike, label: Units, unit: Unit, options: tuple[Unit, ...]
) -> tuple[ArrayLike, Unit]:
    """Choose the public unit of the entries in `unit`, which is a guess.

    0 kpc + 1 km is 3e-17 kpc, and whoever cubes that later gets zero. So if the numbers
    show that the first option suits them badly, we take a better one. Compiled code has
    fixed its unit by then, and raises instead.
    """
    first, dtype = options[0], quax.typeof(magnitude).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return magnitude, first
    xp = np if is_concrete(magnitude) else jnp
    sizes = abs(xp.asarray(magnitude))
    sizes = sizes.astype(jnp.promote_types(sizes.dtype, jnp.float32))
    is_ours = np.broadcast_to(entries_of(label).array(lambda u: u is unit), sizes.shape)
    largest = xp.max(xp.where(is_ours & xp.isfinite(sizes), sizes, 0), initial=0)
    bits = xp.log2(xp.where(largest > 0, largest, 1))
    distances = xp.stack([abs(bits + bits_between(unit, u)) for u in options])
    is_far = (largest > 0) & (distances[0] > limits.comfortable(dtype))
    is_bad = is_far & (distances.min() < distances[0])
    if xp is np:
        return magnitude, options[distances.argmin()] if is_bad else first
    if (other := next((u for u in options if u is not first), None)) is None:
        return magnitude, first
    message = (
        "Values in units that are far apart were combined, and compiled code had to "
        f"choose {first} for the result without seeing it. It is too far from 1 "
        f"{first} for {dtype} to hold its powers. Give the inputs in a unit near its "
        f"size, or choose one with `quax_units.convert(result, {other!r})`, or set "
        f"{X64}."
    )
    return refused_if(is_bad, magnitude, lambda: message), first


def to_result_form(magnitude: Magnitude, label: Units) -> tuple[Magnitude, Units]:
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
    return mark_zeros_untrusted(label.difference)


def with_true_zero(label: Units) -> Units:
    """Replace °C and °F by kelvin, in which a temperature can be scaled."""

    def absolute(unit: Unit | None) -> Unit | None:
        if unit is not None and unit.kind == "offset":
            return as_unit("kelvin")
        if unit is not None and not unit.multiplicative:
            raise errors.not_multiplicative("a scale or a product", unit)
        return unit

    return mark_zeros_untrusted(mapped(absolute, label))


def in_si_units(label: Units) -> Units:
    """The products of SI's base units that measure the same. A logarithm is in SI."""

    def in_si(unit: Unit | None) -> Unit | None:
        if unit is not None and unit.kind == "packed":
            raise errors.not_multiplicative("in_si", unit)
        if unit is None or unit.kind == "logarithm":
            return unit
        for atom, _ in unit.shown.factors:
            if any(power.denominator != 1 for _, power in atom.roots):
                raise ValueError(
                    f"pint's {atom.name} is a Gaussian unit, with no number in SI. "
                    "Convert it first, as in `x.to('T', 'Gaussian')`."
                )
        return si_unit(unit.shown)

    return mark_zeros_untrusted(mapped(in_si, label))


def one_for_each_dimension(label: Units) -> Units:
    """A label in which the entries of one dimension share the first of their units."""
    first = {unit.dimension: unit for unit in units_of(label)[::-1]}
    return mapped(lambda unit: unit and first[unit.dimension], label)
