"""Elementwise primitives on mixed arrays.

For each combination of units that meets at some entry, we ask the ordinary rule what it
would do. The answers become one conversion of each operand, and one of the result.
"""

import dataclasses
import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from ..._convert.conversion import (
    ZERO_FILL,
    check_linear,
    conversion,
    is_zero_fill,
    rescaled_entries,
)
from ..._convert.magnitudes import broadcast
from ..._quantity.value import label_in, result
from ..._types import Fill, Result
from ..._unit.angles import is_non_radian, power_of_angle
from ..._unit.mixed import (
    NO_UNIT,
    Entries,
    Entry,
    Mixed,
    Units,
    each,
    label_from,
    tidied,
    unbroadcast,
)
from ..._unit.token import ONE, Unit
from ..products import as_exponent, unknown_exponent
from ..table import RULES, UnitOperation
from .table import MixedOperation, Operand, mixed_rule

# The result is zero wherever all the operands are.
_KEEPING_ZERO = (
    "abs", "add", "add_any", "cbrt", "ceil", "clamp", "complex", "conj", "copy",
    "floor", "imag", "max", "min", "name", "neg", "real", "reduce_precision", "round",
    "select_n", "sign", "sqrt", "square", "stage", "sub",
)  # fmt: skip
_OTHERS = (
    "atan2", "atan2pi", "convert_element_type", "div", "eq", "eq_to", "ge", "gt",
    "integer_pow", "is_finite", "le", "le_to", "lt", "lt_to", "mul", "ne", "nextafter",
    "rem", "rsqrt",
)  # fmt: skip


class Plan(NamedTuple):
    """What a rule does at one entry: convert the operands, bind, scale and label."""

    inputs: tuple[Entry, ...]
    unit: Entry
    factor: Fraction


@dataclasses.dataclass(frozen=True, slots=True)
class _Question(UnitOperation):
    """One entry of an operation. An ordinary rule run on this gives a `Plan`."""

    entries: Sequence[Entry]
    fills: Sequence[Fill]

    def unit(self, index: int) -> Unit:
        return self.entries[index] or ONE

    def fill(self, index: int) -> Fill:
        return ZERO_FILL if self.entries[index] is None else self.fills[index]

    def run(
        self, units: dict[int, Unit], unit: Unit = ONE, factor: Fraction = Fraction(1)
    ) -> Plan:
        inputs = list(self.entries)
        for i in range(len(inputs)):
            if self.fill(i) is None:  # A fill is the same in any unit.
                inputs[i] = units.get(i, ONE)
                if i not in units:
                    conversion(self.unit(i), ONE, f"this operand of `{self.name}`")
        return Plan(tuple(inputs), unit, factor)


def plan(op: MixedOperation, *entries: Entry) -> Plan:
    """What the ordinary rule does with one entry of each operand."""
    given, fills = [x.given for x in op.operands], [x.fill for x in op.operands]
    if op.name in ("add", "sub") and all(type(label_in(x)) is Mixed for x in given):
        entries = _as_variances(entries)
    question = _Question(op.primitive, given, op.params, entries, fills)
    found = RULES[op.primitive](question)
    return found._replace(unit=None) if _is_zero(op, entries) else found


def _as_variances(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
    """In a sum of two mixed arrays, let a plain entry be converted to deg² beside it.

    A covariance of angles can lose its unit in matrix products, since m·deg + m is in
    m. What is left is in radians, and is no bare number of the user's.
    """
    for square in entries:
        if square and is_non_radian(square) and power_of_angle(square) > 1:
            return tuple(square if u and u.is_number else u for u in entries)
    return entries


def _is_zero(op: MixedOperation, entries: Sequence[Entry]) -> bool:
    """Whether the result is a literal zero, given which operands' entries are."""
    zeros = [entry is None for entry in entries]
    if op.name == "mul":
        return any(zeros)
    if op.name == "div":
        return zeros == [True, False]
    if op.name == "convert_element_type":
        return zeros[0] and jnp.issubdtype(op.params["new_dtype"], jnp.inexact)
    if op.name == "integer_pow":
        return zeros[0] and op.params["y"] > 0
    # `0 * x` has the unit of `x`, but fits any unit because the whole array is known to
    # be zero. In a result that is only partly zero, `None` has to record that instead.
    first_case = 1 if op.name == "select_n" else 0
    cases = list(zip(zeros, op.operands))[first_case:]
    stays_fill = all(x.fill is not None for _, x in cases)
    return op.name in _KEEPING_ZERO and all(
        zero or (is_zero_fill(x.fill) and not stays_fill) for zero, x in cases
    )


def follow(op: MixedOperation, plans: Entries[Plan]) -> Result:
    """Carry out a plan for each entry."""
    operands = []
    shape = jnp.broadcast_shapes(*(x.shape for x in op.operands))
    for i, x in enumerate(op.operands):
        label = label_from([p.inputs[i] for p in plans.table], plans.codes)
        y = x.to(label)
        if y.shape != x.shape:  # It now has a number for each unit that it meets.
            y = dataclasses.replace(y, magnitude=broadcast(y.magnitude, shape))
        operands.append(y)
    factors = Entries([p.factor for p in plans.table], plans.codes)
    out = rescaled_entries(op.bind(*operands), factors)
    if not jnp.issubdtype(quax.typeof(out).dtype, jnp.inexact):
        return out
    return result(out, label_from([p.unit for p in plans.table], plans.codes))


@mixed_rule(*_KEEPING_ZERO, *_OTHERS)
def _elementwise(op: MixedOperation) -> Result:
    labels = [x.label for x in op.operands]
    if op.name == "mul":
        # `0 * x` keeps the units of `x`, as it does with one unit.
        labels = [_of_factor(x) for x in op.operands]
    return follow(op, each(functools.partial(plan, op), *labels))


def _of_factor(x: Operand) -> Units:
    is_plain_fill = x.fill is not None and not quax.is_value(x.given)
    return ONE if is_plain_fill and x.label == NO_UNIT else x.label


@mixed_rule("select_n")
def _select(op: MixedOperation) -> Result:
    """With a constant predicate, as in `jnp.diag`, each entry has its case's unit."""
    which = quax.known_constant(op.operands[0].given)
    labels = [x.label for x in op.operands]
    count = len(labels) - 1
    if which is None or not which.size or which.min() < 0 or which.max() >= count:
        return _elementwise(op)

    def choose(choice: int, *entries: Entry) -> Plan:
        chosen, fill = entries[1 + choice], op.operands[1 + choice].fill
        if fill is None or chosen is None:
            return Plan(entries, chosen, Fraction(1))
        return plan(op, *entries)  # An infinity takes the unit of what it replaces.

    choices = tidied(range(count), which.astype(np.min_scalar_type(count), copy=False))
    return follow(op, each(choose, choices, *labels))


@mixed_rule("fma", "fmuladd", "log", "log2", "polynomial")
def _by_parts(op: MixedOperation) -> Result:
    operands = [x.whole() for x in op.operands]
    return RULES[op.primitive](UnitOperation(op.primitive, operands, op.params))


@mixed_rule("pow")
def _pow(op: MixedOperation) -> Result:
    base, exponent = op.operands
    check_linear(base.label, op.name)
    powers = _exponents(exponent)

    def raised(unit: Entry, power: Fraction | None) -> Plan:
        if unit is None:
            out = None if power is not None and power > 0 else ONE
            return Plan((None, ONE), out, Fraction(1))
        if power is None and unit.dimension:
            raise unknown_exponent(unit)
        unit = ONE if power is None or unit.is_number else unit
        return Plan((unit, ONE), unit ** (power or 0), Fraction(1))

    return follow(op, each(raised, base.label, powers))


def _exponents(x: Operand) -> Entries[Fraction | None]:
    """Each entry of an exponent as a fraction, or `None` where it is not known."""
    values = quax.known_constant(x.given)
    if values is None and not isinstance(x.given, jax.core.Tracer | quax.Value):
        values = np.asarray(x.given)
    if values is None or not values.size:
        return Entries([None], np.zeros((), int))
    values = unbroadcast(values)
    distinct, codes = np.unique(values, return_inverse=True)
    table = [as_exponent(value.item(), values.dtype) for value in distinct]
    return tidied(table, codes.reshape(values.shape))
