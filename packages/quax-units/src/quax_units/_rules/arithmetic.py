"""Sums and differences, those of temperatures included."""

import pint

from .._types import Result
from .._unit import errors, limits
from .._unit.algebra import narrow_sum
from .._unit.registry import to_pint_unit
from .._unit.token import Unit
from .table import UnitOperation, rule


@rule("add", "add_any", "sub", "scatter-add", "scatter-sub")
def _sum(op: UnitOperation) -> Result:
    scatters = op.name.startswith("scatter")
    left, right = 0, 2 if scatters else 1
    a, b = op.unit(left), op.unit(right)
    fills = [op.fill(i) is not None for i in (left, right)]
    if a.multiplicative and b.multiplicative:
        unit = op.common([left, right])
        if a is not b and not any(fills) and limits.is_narrow(op.dtype):
            unit = narrow_sum(a, b, limits.affordable(op.dtype)) or unit
        return op.run({left: unit, right: unit}, unit)

    if a.dimension != b.dimension and not any(fills):
        raise errors.incompatible(a, b, op.name)
    subtracts = op.name.endswith("sub")
    if a.kind == "offset" and (fills[1] or b.is_difference):
        return op.run({left: a, right: a.difference}, a)
    if b.kind == "offset" and not (subtracts or scatters):
        if fills[0] or a.is_difference:
            return op.run({left: b.difference, right: b}, b)
    elif op.name == "sub" and not any(fills) and all(map(_is_temperature, (a, b))):
        if b.kind != "offset":
            raise _ambiguous_difference(a, b)
        # As in pint: the result is a difference on the first operand's scale.
        return op.run({left: a, right: a}, a.difference)
    raise errors.not_multiplicative(op.name, a, b)


def _ambiguous_difference(a: Unit, b: Unit) -> Exception:
    error = pint.OffsetUnitCalculusError(to_pint_unit(a), to_pint_unit(b))
    error.add_note(
        f"In {a} − {b}, the second value could be a temperature or a step. Convert it "
        f"first: `quax_units.convert(x, {a!r})` for a temperature, or "
        f"`quax_units.convert(x, {a.difference.factors[0][0].name!r})` for a step."
    )
    return error


def _is_temperature(unit: Unit) -> bool:
    return unit.kind in ("offset", "linear") and not unit.is_difference
