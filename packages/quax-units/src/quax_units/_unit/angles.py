"""Two rules that keep code written for bare degrees from running on a Quantity.

An angle has no dimension, so nothing else would stop `x > 90` from reading the 90 as
radians, or `sin(x * pi / 180)` from scaling an angle that `sin` converts anyway.

1. An angle in any unit but radians never meets a bare number, nor becomes one.
2. No angle is multiplied or divided by a literal that converts angles by hand: 180 or
   π/180 for any. Nor are degrees divided by 360, or turns and rpm multiplied by 360, π,
   2π or 2π/60. But a sum of 180 or 360 angles may be divided by their number, and
   is then never multiplied by π or 2π.
"""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import jax.numpy as jnp
from jax.typing import DTypeLike

from . import errors
from .token import ONE, Unit, marked


def is_non_radian(unit: Unit) -> bool:
    """Whether this is an angle, or a power of one, in a unit other than radians."""
    return unit.has_angle and not unit.dimension and unit.shown.scale != 1


def check_meeting(units: Sequence[Unit], what: str) -> None:
    """Apply the first rule to values that are about to be converted to one unit."""
    if not any(unit.is_number for unit in units):
        return
    for unit in filter(is_non_radian, units):
        # An inverse angle is a rate of change or a weight. Linear algebra on a state in
        # degrees adds 1/deg² to plain terms, and rightly.
        if (power := power_of_angle(unit)) < 0:
            continue
        radians = "rad" if power == 1 else f"rad^({power})"
        raise errors.mismatch(
            ONE,
            unit,
            f"in {what}, a bare number meets an angle in {unit}, and could be in "
            f"{unit} or in {radians}. Write `Quantity(number, {unit!r})` or "
            f"`Quantity(number, {radians!r})`. Or convert the angle first, with "
            f"`quax_units.convert(x, {radians!r})`: radians can meet bare numbers.",
        )


def power_of_angle(unit: Unit) -> Fraction:
    """For a unit that has an angle: 1 for deg/s, and 2 for deg²."""
    return dict(unit.roots)["radian"]


_ROUNDED_PI = 3.14, 3.141, 3.142, 3.1415, 3.1416
# 180/π, exactly and as people round it: 57.3, 1/0.01745, 180/3.14.
_DEGREES_PER_RADIAN = (
    180 / math.pi,
    *(round(180 / math.pi, digits) for digits in (1, 3)),
    *(1 / round(math.pi / 180, digits) for digits in (5, 6)),
    *(180 / pi for pi in _ROUNDED_PI),
)


def counts_turns(unit: Unit) -> bool:
    """Whether a unit's angle is in whole turns, as that of rpm is."""
    names = ("turn", "revolutions_per_minute", "revolutions_per_second")
    # They may have a prefix. An ampere-turn has no angle.
    return any(
        atom.name.endswith(names) and dict(atom.roots).get("radian")
        for atom, _ in unit.factors
    )


_COUNTS = 180, 360


@dataclasses.dataclass(frozen=True)
class _Sum:
    """One of `Working.marks`, on a sum of so many angles. A mean has the count 1."""

    count: int


def of_sum(unit: Unit, count: int) -> Unit:
    """The unit of a sum of so many values."""
    if not unit.has_angle or count not in _COUNTS:
        return unit
    return marked(unit, unit.marks | {_Sum(count)})


def is_mean(unit: Unit, value: float, shape: Sequence[int], *, divides: bool) -> bool:
    """Whether a literal of this shape takes a mean, or its derivative.

    The derivative is a product with an array that has 1/n for each of the n terms.
    """
    divisor = value if divides else 1 / value
    count = next((n for n in _COUNTS if math.isclose(divisor, n, rel_tol=1e-6)), None)
    if count is None:
        return False
    return _Sum(count) in unit.marks or (not divides and math.prod(shape) % count == 0)


def of_mean(unit: Unit) -> Unit:
    """The unit of a sum that has been divided by its count."""
    return marked(unit, (_Sum(1) if type(m) is _Sum else m for m in unit.marks))


def _converting_factors(unit: Unit) -> list[float]:
    """The numbers by which code for bare angles would multiply one, to convert it.

    π is not among them for degrees, since πab is the area of an ellipse on the sky.
    """
    factors = [x**sign for x in (180, *_DEGREES_PER_RADIAN) for sign in (1, -1)]
    if counts_turns(unit):
        return [*factors, 360, math.pi, 2 * math.pi, math.pi / 30]
    if any(type(mark) is _Sum for mark in unit.marks):  # Its 180 or 360 may convert.
        factors += [x * pi for x in (1, 2) for pi in (math.pi, *_ROUNDED_PI)]
    has_degrees = any(atom.name == "degree" for atom, _ in unit.factors)
    return [*factors, 1 / 360] if has_degrees else factors


def check_factor(unit: Unit, value: float, dtype: DTypeLike, *, divides: bool) -> None:
    """Apply the second rule to a non-zero number that multiplies or divides `unit`."""
    power = power_of_angle(unit)
    if abs(power) != 1:
        return  # No such factor converts deg², and a mean of 180 squares is common.
    # No wider than rounding needs, or a step size that decays would run into it.
    tolerance = max(1e-6, float(jnp.finfo(dtype).eps) / 2)
    size = abs(value) ** int(-power if divides else power)
    if any(math.isclose(size, x, rel_tol=tolerance) for x in _converting_factors(unit)):
        raise errors.mismatch(
            unit,
            ONE,
            f"multiplying or dividing an angle in {unit} by {value:g} looks like a "
            "conversion of its unit, but would change the angle itself. `sin` and the "
            "like need none. Otherwise use `quax_units.convert(x, 'rad')`, or give the "
            "code bare numbers, as by `quax_units.magnitude(x, 'deg')`. If you do mean "
            f"to scale the angle, write the factor as `Quantity({value:g}, '')`.",
        )
