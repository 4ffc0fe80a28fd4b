"""Products, quotients and powers, and the sum that a mean divides."""

import math
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import quax

from .._convert.conversion import rescaled
from .._quantity.value import result
from .._types import Item, Magnitude, Result
from .._unit import angles, errors, limits
from .._unit.algebra import bits_between, exit_marks, product
from .._unit.token import ONE, Marks, Unit, marked, rational
from .table import UnitOperation, number, rule


def product_result(magnitude: Magnitude, a: Unit, b: Unit) -> Item:
    """Label a magnitude that is a product of magnitudes in these two units."""
    unit, factor = product(a, b)
    return result(rescaled(magnitude, factor), unit)


@rule("conv_general_dilated", "dot_general", "mul", "ragged_dot_general", "div")
def _product(op: UnitOperation) -> Result:
    a, b = op.linear_unit(0), op.linear_unit(1)
    second = b**-1 if op.name == "div" else b
    unit, factor = product(a, second)
    if op.name in ("mul", "div"):
        shared = a.marks & b.marks if op.name == "mul" else frozenset()
        unit = marked(unit, unit.marks | _marks(op, 0) | _marks(op, 1) | shared)
        divides = op.name == "div"
        for own, other in zip((a, b), reversed(op.operands)):
            if not (own.has_angle and (value := _scalar(other))):
                continue
            if angles.is_mean(own, value, quax.typeof(other).shape, divides=divides):
                unit = angles.of_mean(unit)
            else:
                dtype = jnp.result_type(other, float)
                angles.check_factor(own, value, dtype, divides=divides)
    if (factor != 1 or unit.shift) and limits.is_narrow(op.dtype):
        if unit.is_number and type(op) is UnitOperation:
            return _in_float32(op)
        if abs(bits_between(a * second, unit.shown)) > limits.affordable(op.dtype):
            unit, factor = marked(a * second, unit.marks), Fraction(1)
    return op.run({0: a, 1: b}, unit, factor)


def _in_float32(op: UnitOperation) -> Result:
    """A ratio that float16 can hold, like 1000 m / 0.01 km, need not fit in m/km."""
    params, dtype = dict(op.params), op.params.get("preferred_element_type") or op.dtype
    if "preferred_element_type" in params:
        params["preferred_element_type"] = np.dtype(np.float32)

    def widened(*operands: jax.Array) -> jax.Array:
        wide = [x.astype(np.float32) for x in operands]
        return op.primitive.bind(*wide, **params).astype(dtype)

    return quax.apply(widened, *op.operands)


def _marks(op: UnitOperation, index: int) -> Marks:
    """The `marks` that a product inherits from one factor, if it is only scaled."""
    unit = op.unit(index)
    is_divisor = op.name == "div" and index == 1
    if is_divisor or not unit.marks or op.unit(1 - index) is not ONE:
        return frozenset()
    return unit.marks if _scalar(op.operands[1 - index]) else exit_marks(unit.marks)


def _scalar(x: Item) -> float | None:
    """The value of a real, plain operand that is one number, if that is known."""
    if isinstance(x, quax.Value) or jnp.iscomplexobj(x):
        return None
    value = quax.known_literal(x)
    if value is None and not jnp.ndim(x):
        value = quax.known_constant(x) if isinstance(x, jax.core.Tracer) else x
    return None if value is None else float(value)  # pyright: ignore[reportArgumentType]


def _power_rule(name: str, power: Callable[[UnitOperation], int | Fraction]) -> None:
    @rule(name)
    def _(op: UnitOperation) -> Result:
        unit = op.linear_unit(0)
        return op.run({0: unit}, unit ** power(op))


def _reduced_count(op: UnitOperation) -> int:
    shape = quax.typeof(op.operands[0]).shape
    return math.prod(shape[axis] for axis in op.params["axes"])


@rule("reduce_sum")
def _sum(op: UnitOperation) -> Result:
    unit = op.linear_unit(0)
    return op.run({0: unit}, angles.of_sum(unit, _reduced_count(op)))


_power_rule("cbrt", lambda _: Fraction(1, 3))
_power_rule("cholesky", lambda _: Fraction(1, 2))
_power_rule("integer_pow", lambda op: op.params["y"])
_power_rule("reduce_prod", _reduced_count)
_power_rule("rsqrt", lambda _: Fraction(-1, 2))
_power_rule("sqrt", lambda _: Fraction(1, 2))
_power_rule("square", lambda _: 2)


@rule("pow")
def _pow(op: UnitOperation) -> Result:
    unit = op.linear_unit(0)
    exponent = _exponent(op)
    if exponent is not None:
        return op.run({0: unit}, unit**exponent)
    if unit.dimension:
        raise unknown_exponent(unit)
    return op.bind({})


def unknown_exponent(unit: Unit) -> Exception:
    """The error for a power whose unit cannot be known."""
    return errors.mismatch(
        unit,
        ONE,
        f"the unit of a power of {unit} must be known when tracing, so the exponent "
        "must be a finite Python number or a NumPy array, written in the function that "
        "uses it or static under `jit`. Or make the base dimensionless first.",
    )


def _exponent(op: UnitOperation) -> Fraction | None:
    """The exponent of a `pow`, if it is the same known number everywhere."""
    operand = number(op.operands[1], op.name)
    value = quax.known_literal(operand)
    if value is None:
        if isinstance(operand, jax.core.Tracer | quax.Value):
            return None
        if len(values := np.unique(np.asarray(operand))) != 1:
            return None
        value = values[0].item()
    return as_exponent(value, jnp.result_type(operand))


def as_exponent(value: complex, dtype: DTypeLike) -> Fraction | None:
    """The fraction that a number of this dtype is meant to be, if it is real."""
    if value.imag or not math.isfinite(value.real):
        return None
    value = float(value.real)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return Fraction(value)
    info = jnp.finfo(dtype)
    # A derivative's exponent, y - 1, carries the rounding error of y.
    tolerance = float(info.eps) * (abs(value) + 1) / (abs(value) or 1)
    return rational(info.dtype.type(value), tolerance)


@rule("fma", "fmuladd")
def _multiply_add(op: UnitOperation) -> Result:
    return quax.apply(lambda a, b, c: a * b + c, *op.operands)


@rule("polynomial")
def _polynomial(op: UnitOperation) -> Result:
    def horner(x: jax.Array, *coefficients: jax.Array) -> jax.Array:
        total = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = total * x + coefficient
        return total

    return quax.apply(horner, *op.operands)
