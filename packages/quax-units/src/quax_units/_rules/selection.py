"""Primitives that compare, or choose among, operands of one dimension."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

import quax

from .._quantity.value import label_in
from .._types import Params, Result
from .._unit import errors
from .._unit.algebra import log2_in_si
from .._unit.angles import is_non_radian
from .._unit.mixed import units_of
from .._unit.token import ONE, Atom, Unit, marked
from .table import UnitOperation, rule

GUARDED = "guarded"
"""One of `Working.marks`, on the result of `where(d == 0, 1, d)`: see `_guard`. Its 1
only stands in for a zero, so a sum or a product over its entries is refused."""


def _meet(op: UnitOperation, indices: Sequence[int], *, linear: bool = False) -> Result:
    unit = op.common(indices, linear=linear)
    return op.run(dict.fromkeys(indices, unit), unit)


@rule("nextafter")
def _next_float(op: UnitOperation) -> Result:
    # In any unit the result is the first operand, to within a rounding error.
    unit = op.common([0, 1]).shown
    return op.run({0: unit, 1: unit}, unit)


@rule("clamp", "concatenate", "max", "min", "pad", "stack")
def _all_meet(op: UnitOperation) -> Result:
    return _meet(op, range(len(op.operands)))


@rule("cholesky_update", "complex", "rem")
def _all_meet_linearly(op: UnitOperation) -> Result:
    return _meet(op, range(len(op.operands)), linear=True)


@rule("dynamic_update_slice")
def _update_slice(op: UnitOperation) -> Result:
    return _meet(op, [0, 1])


@rule("scatter", "scatter-max", "scatter-min")
def _scatter(op: UnitOperation) -> Result:
    if applies_function(op.name, op.params):
        return op.bind({})
    return _meet(op, [0, 2])


def applies_function(name: str, params: Params) -> bool:
    """Whether a scatter is `x.at[i].apply(f)`.

    JAX has already traced `f` on plain arrays and put it in a parameter, so we cannot
    tell what it would do to a unit. Only a dimensionless `x` is safe.
    """
    jaxpr = params["update_jaxpr"] if name == "scatter" else None
    return jaxpr is not None and list(jaxpr.outvars) != list(jaxpr.invars[-1:])


@rule("eq", "eq_to", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne")
def _compare(op: UnitOperation) -> Result:
    return op.run(dict.fromkeys([0, 1], op.common([0, 1])))


@rule("atan2", "atan2pi")
def _angle_of_ratio(op: UnitOperation) -> Result:
    return op.run(dict.fromkeys([0, 1], op.common([0, 1], linear=True)))


@rule("select_n")
def _select(op: UnitOperation) -> Result:
    if (guard := _guard(op)) is None:
        # Code discards the guard's 1 with a second `where`, so that clears the mark.
        cases = range(1, len(op.operands))
        unit = op.common(cases)
        return op.run(dict.fromkeys(cases, unit), marked(unit, unit.marks - {GUARDED}))
    literal, divisor = guard
    unit = op.unit(divisor)
    if quax.known_literal(op.operands[literal]) != 1:
        return op.run({literal: ONE, divisor: unit}, unit)
    guarded = marked(unit, {GUARDED})
    check_guard_fits(guarded, quax.typeof(op.operands[divisor]).dtype)
    return op.run({literal: _over_si(unit), divisor: unit}, guarded)


def _over_si(unit: Unit) -> Unit:
    """A unit over SI's. A bare 1 converted to this is 1 in SI, written in `unit`."""
    return Atom("ratio_to_si", "ratio", 2 ** log2_in_si(unit), ()).unit


def check_guard_fits(unit: Unit, dtype: DTypeLike) -> None:
    """Raise if a guard's 1, or the power of it that is in this unit, no longer guards.

    It must stay finite, and must not vanish while it may still become a divisor.
    """
    bits, limit = -log2_in_si(unit), -jnp.finfo(dtype).minexp
    if bits > limit or (bits < -limit and GUARDED in unit.marks):
        raise errors.mismatch(
            ONE,
            unit,
            "the bare 1 of a `where(x == 0, 1, x)` is taken in SI units, and "
            f"{dtype} cannot hold that in {unit}. Write `Quantity(1, unit)` in its "
            "place, with the unit of `x`.",
        )


def _guard(op: UnitOperation) -> tuple[int, int] | None:
    """In `where(d == 0, 1, d)`, the positions of the literal and of `d`.

    Libraries write this to keep a divisor from zero, and mostly throw the literal away
    afterwards. We cannot tell whether they do, so a 1 is taken in SI: then even a
    result that it reaches is the same in any units. ±`finfo.tiny` is how Equinox's
    `nextafter` steps away from zero, and is a rounding error in any unit.
    """
    equality = quax.known_equality(op.operands[0])
    if equality is None or len(op.operands) != 3:
        return None
    index, divisor = (2, 1) if equality.equal else (1, 2)
    literal, unit = quax.known_literal(op.operands[index]), op.unit(divisor)
    if literal is None or op.unit(index) is not ONE:
        return None
    if not (unit.dimension or is_non_radian(unit)):
        return None  # The literal can meet this unit as it is.
    if not unit.multiplicative or op.fill(divisor) is not None:
        return None
    dtype = quax.typeof(op.operands[divisor]).dtype
    if literal != 1 and abs(literal) != jnp.finfo(dtype).tiny:
        return None
    tested = [u.dimension for x in equality.operands for u in units_of(label_in(x))]
    return (index, divisor) if unit.dimension in tested else None
