"""Converting magnitudes from one unit to another."""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

import quax

from . import _errors
from ._unit import ONE, Unit


def takes_unit(fill: frozenset[float] | None, unit: Unit) -> bool:
    """Whether an operand with this `quax.known_fill` is the same in any unit."""
    if fill is None:
        return False
    return unit.multiplicative or (unit.kind == "offset" and 0.0 not in fill)


def common_unit(
    operands: Iterable[tuple[Unit, frozenset[float] | None]], operation: str
) -> Unit:
    """The unit in which operands meet, given each one's unit and fill.

    It does not depend on their order: derivatives such as that of `maximum`
    compare a result with an operand, and both must round alike.
    """
    operands = list(operands)
    firm = [unit for unit, fill in operands if fill is None]
    if not firm:
        weak = [unit for unit, _ in operands if not unit.is_number]
        return min(weak, key=lambda unit: unit.preference, default=ONE)
    for unit in firm[1:]:
        if unit.dimension != firm[0].dimension:
            raise _errors.incompatible(firm[0], unit, operation)
    common = firm[0] if len(set(firm)) == 1 else min(firm, key=lambda u: u.preference)
    for unit, fill in operands:
        if fill is not None and unit is not common and not takes_unit(fill, common):
            raise _errors.not_multiplicative(operation, common, unit)
    return ONE if common.is_number else common


def converted(magnitude: Any, source: Unit, target: Unit, what: str = "") -> Any:
    """A magnitude in `source`, expressed in `target`. `what` names it in errors."""
    if source is target:
        return magnitude
    if source.dimension != target.dimension:
        if target is ONE:
            raise _errors.needs_number(source, what or "the value")
        reason = f"{what or 'the value'} must be in {target} or another unit of that "
        if source is ONE:
            reason += "dimension, but has no unit. Write it as "
            reason += f"`Quantity(number, {target!r})`."
        else:
            reason += f"dimension, but is in {source}."
        raise _errors.mismatch(source, target, reason)
    if source.multiplicative and target.multiplicative:
        return rescaled(magnitude, _ratio(source, target))
    kinds = {source.kind, target.kind}
    if "packed" in kinds:
        raise _errors.not_multiplicative("convert", source, target)
    if "offset" in kinds and any(map(_is_difference, (source, target))):
        raise _errors.mismatch(
            source,
            target,
            f"of {source} and {target}, one is a temperature and the other a "
            "temperature difference.",
        )
    convert = _convert_logarithmic if "log" in kinds else _convert_offset
    return quax.apply(lambda m: convert(m, source, target), magnitude)


def _is_difference(unit: Unit) -> bool:
    return any(atom.kind == "delta" for atom, _ in unit.factors)


@functools.cache
def _ratio(source: Unit, target: Unit) -> Fraction:
    return (source * target**-1).scale


def _convert_offset(magnitude: Any, source: Unit, target: Unit) -> Any:
    def zero(unit: Unit) -> Fraction:
        offset = unit.kind == "offset"
        return Fraction(repr(unit.factors[0][0].constants[0]) if offset else 0)

    shift = float((zero(source) - zero(target)) / target.scale)
    return jnp.add(rescaled(magnitude, source.scale / target.scale), shift)


def _convert_logarithmic(magnitude: Any, source: Unit, target: Unit) -> Any:
    def nepers(unit: Unit) -> float:
        base, factor = unit.factors[0][0].constants
        return math.log(base) / factor

    if "offset" in (source.kind, target.kind):
        raise _errors.not_multiplicative("convert", source, target)
    # Working with the logarithm throughout keeps large ratios in range.
    log = magnitude * nepers(source) if source.kind == "log" else jnp.log(magnitude)
    log = log + _log2(source.scale / target.scale) * math.log(2)
    return log / nepers(target) if target.kind == "log" else jnp.exp(log)


def rescaled(magnitude: Any, factor: Fraction) -> Any:
    """A magnitude times a factor, which may itself lie outside the dtype's range."""
    if factor == 1:
        return magnitude
    dtype = getattr(magnitude, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    steps = _steps(factor, dtype)

    def multiply(x: Any) -> Any:
        if len(steps) == 1:
            return jnp.multiply(x, steps[0])
        for step in steps:
            # Without the barrier, XLA would fold the steps back into one constant.
            x = lax.optimization_barrier(jnp.multiply(x, step))
        return x

    return quax.apply(multiply, magnitude)


@functools.cache
def _steps(factor: Fraction, dtype: Any) -> tuple[float, ...]:
    """Factors with this product, any two of which multiply within the dtype."""
    limit = max(1, -jnp.finfo(dtype).minexp // 2)
    if abs(_log2(factor)) <= limit:
        return (float(factor),)
    steps = []
    while abs(_log2(factor)) > limit:
        step = Fraction(2) ** (limit if factor > 1 else -limit)
        steps.append(float(step))
        factor /= step
    return (*steps, float(factor))


def _log2(number: Fraction) -> float:
    return math.log2(number.numerator) - math.log2(number.denominator)
