"""Products, quotients and powers."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from .. import _errors
from .._conversion import rescaled
from .._quantity import result
from .._unit import ONE, Unit, product, rational
from .table import Operation, number, rule


def product_result(magnitude: Any, a: Unit, b: Unit) -> Any:
    """Label a magnitude that is a product of magnitudes in these two units."""
    unit, factor = product(a, b)
    return result(rescaled(magnitude, factor), unit)


@rule("conv_general_dilated", "dot_general", "mul", "ragged_dot_general", "div")
def _product(op: Operation) -> Any:
    a, b = op.linear_unit(0), op.linear_unit(1)
    if op.name in ("mul", "div"):
        _refuse_degree_factor(a, op.operands[1])
        _refuse_degree_factor(b, op.operands[0])
    return op.run({0: a, 1: b}, *product(a, b**-1 if op.name == "div" else b))


def _refuse_degree_factor(unit: Unit, factor: Any) -> None:
    """An inlined `deg2rad` is only this product, and would keep the label "deg"."""
    if not unit.has_angle or not isinstance(
        literal := quax.known_literal(factor), float
    ):
        return
    tolerance = max(float(jnp.finfo(jnp.result_type(factor)).eps), 2e-7)
    for ratio in (math.pi / 180, 180 / math.pi):
        if math.isclose(literal, ratio, rel_tol=tolerance):
            raise _errors.mismatch(
                unit,
                ONE,
                f"scaling an angle in {unit} by π/180 or 180/π, as `deg2rad` and "
                "`rad2deg` do, would change the angle and not its unit. Use "
                "`quax_units.convert(x, 'rad')` or `quax_units.convert(x, 'deg')`.",
            )


@rule("scatter-mul")
def _scale_entries(op: Operation) -> Any:
    unit = op.linear_unit(0)
    return op.run({0: unit}, unit)


def _power_rule(name: str, power: Callable[[Operation], int | Fraction]) -> None:
    @rule(name)
    def _(op: Operation) -> Any:
        unit = op.linear_unit(0)
        return op.run({0: unit}, unit ** power(op))


def _reduced_count(op: Operation) -> int:
    return math.prod(op.operands[0].shape[axis] for axis in op.params["axes"])


_power_rule("cbrt", lambda _: Fraction(1, 3))
_power_rule("cholesky", lambda _: Fraction(1, 2))
_power_rule("integer_pow", lambda op: op.params["y"])
_power_rule("reduce_prod", _reduced_count)
_power_rule("rsqrt", lambda _: Fraction(-1, 2))
_power_rule("sqrt", lambda _: Fraction(1, 2))
_power_rule("square", lambda _: 2)


@rule("pow")
def _pow(op: Operation) -> Any:
    unit = op.linear_unit(0)
    exponent = _exponent(op)
    if exponent is not None:
        return op.run({0: unit}, unit**exponent)
    if unit.dimension:
        raise unknown_exponent(unit)
    return op.bind({})


def unknown_exponent(unit: Unit) -> Exception:
    """The error for a power whose unit cannot be known."""
    return _errors.mismatch(
        unit,
        ONE,
        f"the unit of a power of {unit} must be known when tracing, so the exponent "
        "must be a finite Python number or a NumPy array, written in the function that "
        "uses it or static under `jit`. Or make the base dimensionless first.",
    )


def _exponent(op: Operation) -> Fraction | None:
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


def as_exponent(value: Any, dtype: Any) -> Fraction | None:
    """The fraction that a number of this dtype is meant to be, if it is real."""
    if complex(value).imag or not math.isfinite(value := complex(value).real):
        return None
    if not jnp.issubdtype(dtype, jnp.inexact):
        return Fraction(value)
    info = jnp.finfo(dtype)
    # A derivative's exponent, y - 1, carries the rounding error of y.
    tolerance = float(info.eps) * (abs(value) + 1) / (abs(value) or 1)
    return rational(info.dtype.type(value), tolerance)


@rule("fma", "fmuladd")
def _multiply_add(op: Operation) -> Any:
    return quax.apply(lambda a, b, c: a * b + c, *op.operands)


@rule("polynomial")
def _polynomial(op: Operation) -> Any:
    def horner(x: Any, *coefficients: Any) -> Any:
        total = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = total * x + coefficient
        return total

    return quax.apply(horner, *op.operands)
