"""Refusing code that converts angles by hand.

`sin(x * pi / 180)` is written for a bare number of degrees. On a Quantity in degrees it
would scale the angle itself, and a bare 360 beside that would count as radians. Both
are consistent in any units, but neither is what the author meant, so we raise.
"""

import inspect
import itertools
import math
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

import quax

from . import _errors
from ._unit import ONE, Unit, marked

FROM_DEGREES = "from degrees"
"""One of `Working.marks`. An angle in degrees plus a bare number is a plain number of
radians, and this mark lets us still refuse a later `* pi / 180` on it."""

_ROUNDING = 1e-3  # Enough for 3.14 and 57.3.


def is_angle(unit: Unit) -> bool:
    """Whether a unit has an angle in it, or had until it met a bare number."""
    return unit.has_angle or FROM_DEGREES in unit.marks


def _is_conversion(factor: float) -> bool:
    ratios = math.pi / 180, 180 / math.pi
    return any(math.isclose(abs(factor), x, rel_tol=_ROUNDING) for x in ratios)


def scalar(x: Any) -> float | None:
    """The value of a real, plain operand that is one number, if that is known."""
    if quax.is_value(x) or jnp.issubdtype(jnp.result_type(x), jnp.complexfloating):
        return None
    value = quax.known_literal(x)
    if value is None and not jnp.ndim(x):
        value = quax.known_constant(x) if isinstance(x, jax.core.Tracer) else x
    return None if value is None else float(value)  # pyright: ignore[reportArgumentType]


def check_product(unit: Unit, before: float | None, factor: float) -> None:
    """Refuse to scale an angle by π/180, at once or after an earlier factor."""
    if _is_conversion(factor) or _is_conversion(factor * (before or 1)):
        raise _errors.mismatch(
            unit,
            ONE,
            f"scaling an angle in {unit if unit.has_angle else 'degrees'} by π/180 or "
            "180/π, as `deg2rad` and `rad2deg` do, would change the angle and not its "
            "unit. Use `quax_units.convert(x, 'rad')` or `quax_units.convert(x, 'deg')`"
            ", or give the code bare degrees with `quax_units.magnitude(x, 'deg')`.",
        )


def check_reader(unit: Unit) -> None:
    """Refuse to give radians to one of scipy's rotations that expects degrees."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 32):
        is_rotation = frame.f_globals.get("__name__", "").startswith(_ROTATIONS)
        if is_rotation and frame.f_locals.get("degrees"):
            raise _errors.mismatch(
                unit,
                ONE,
                "scipy gets an angle as a number of radians, so leave out "
                "`degrees=True`, or pass `.m_as('deg')`.",
            )


_ROTATIONS = "scipy.spatial.transform"
_earlier: dict[int, float] = {}


def after_operator(x: Any, unit: Unit, other: Any, power: int, out: Any) -> None:
    """Check `out = x * other**power`, computed outside `quaxify`.

    `x * pi / 180` is two operations, and with no trace nothing connects them. So we
    remember the factor applied so far, by the result's `id`, while the result lives.
    """
    if not (value := scalar(other)):
        return
    factor = value**power
    check_product(unit, before := _earlier.get(id(x), 1.0), factor)
    _earlier[id(out)] = before * factor
    weakref.finalize(out, _earlier.pop, id(out), None)


def check_bare_numbers(
    unit: Unit, operands: Sequence[tuple[Unit, Any]], operation: str
) -> Unit:
    """Refuse a sum or comparison of an angle and a bare number that looks like degrees.

    `operands` are pairs of a unit and a value, and `unit` is the one that they meet in.
    It is returned, marked `FROM_DEGREES` if the result is degrees turned into a number.
    """
    angles = [u for u, _ in operands if is_angle(u) and not u.dimension]
    bare = [x for u, x in operands if u is ONE]
    if not angles or not bare:
        return unit
    in_degrees = any(u.scale != 1 or FROM_DEGREES in u.marks for u in angles)
    for x in bare:
        factor, value = quax.known_factor(x), scalar(x) if in_degrees else None
        if factor and math.isclose(abs(factor), 180 / math.pi, rel_tol=_ROUNDING):
            looks = "has been multiplied by 180/π, so it is in degrees"
        elif value and math.isfinite(value) and value % 15 == 0:
            looks = f"is {value:g}, which looks like degrees"
        else:
            continue
        raise _errors.mismatch(
            ONE,
            angles[0],
            f"`{operation}` would read a bare number beside an angle as radians, but "
            f"this one {looks}. Write it as `Quantity(number, 'deg')`.",
        )
    return marked(unit, {FROM_DEGREES}) if in_degrees and unit.is_number else unit
