"""Choosing between the ordinary rule for an operation and the mixed one.

An operation on arrays of one unit each takes its ordinary rule. The mixed rule runs if
an operand is mixed, or if the ordinary rule refuses and the result may be mixed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pint
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._convert.conversion import converted_for_user
from .._convert.overflow import POWERS
from .._foreign.read import is_foreign
from .._quantity.value import Quantity, bare, label_in, labelled, unit_in
from .._types import Item, Params, Result
from .._unit import errors
from .._unit.logarithm import has_logarithm
from .._unit.mixed import Mixed, units_of
from .._unit.token import ONE, Unit, unit_from
from .functions import FUNCTION_RULES, SOLVES, FunctionRule
from .linalg import unit_of_upper, unpacked
from .logarithms import LOGARITHM_RULES
from .mixed.table import (
    MIXED_FUNCTIONS,
    MIXED_RULES,
    ZERO_AWARE,
    MixedOperation,
    Operand,
    as_operand,
    with_one_unit,
)
from .range import within_range
from .selection import GUARDED, check_guard_fits
from .table import RULES, UnitOperation, meeting_unit, takes_numbers

# These make a mixed array of operands that have one unit each.
_MIXING = frozenset({lax.concatenate_p, lax.pow_p, quax.primitive("stack")})

# These combine entries with each other, so they refuse a `GUARDED` operand.
_OVER_ENTRIES = frozenset({
    "conv_general_dilated", "cumprod", "cumsum", "dot_general", "fft", "psum", "reduce",
    "reduce_max", "reduce_min", "reduce_prod", "reduce_sum", "reduce_window_sum",
    "scatter-add", "scatter-sub",
})  # fmt: skip
_SPECIAL_KINDS = frozenset({"logarithm", "packed"})


def _is_mixed(operands: Sequence[Item]) -> bool:
    return any(type(label_in(x)) is Mixed for x in operands)


def _is_guarded(x: Item) -> bool:
    return any(GUARDED in unit.marks for unit in units_of(label_in(x)))


def _needs_care(x: Item) -> bool:
    """A quick test that is false for an array, and for a Quantity in a usual unit."""
    if type(x) is not Quantity:
        return quax.is_value(x)
    unit = label_in(x)
    return type(unit) is not Unit or unit.is_negative or unit.kind in _SPECIAL_KINDS


def _prepared(x: Item, operation: str) -> Item:
    """An operand as the rules expect it: our own, and in a unit of positive size."""
    if type(x) is not Quantity and quax.is_value(x) and is_foreign(x):
        x = Quantity(x)
    unit = label_in(x)
    if type(unit) is Unit and unit.is_negative:
        positive = unit_from(f for f in unit.factors if f[0].scale > 0)
        return labelled(converted_for_user(bare(x), unit, positive), positive)
    if operation in ("gather", "mul") and type(unit) is Unit and unit_of_upper(unit):
        return unpacked(x)  # These are how `jnp.diagonal` reads LU factors.
    if operation in _OVER_ENTRIES and _is_guarded(x):
        raise errors.mismatch(
            ONE,
            units_of(unit)[0],
            f"`{operation}` would take in the bare 1 of a `where(x == 0, 1, x)`, which "
            "only stands in for a zero. Use a Quantity in its place. In a "
            "product with `where=`, the unit of the result would depend on the values.",
        )
    return x


def apply(primitive: Primitive, values: Sequence[Item], params: Params) -> Result:
    """Apply a primitive to the magnitudes, and work out the results' units."""
    if not any(map(_needs_care, values)):
        return _apply_unmixed(primitive, values, params)
    values = [_prepared(x, primitive.name) for x in values]
    if primitive in LOGARITHM_RULES and any(has_logarithm(label_in(x)) for x in values):
        out = LOGARITHM_RULES[primitive](UnitOperation(primitive, values, params))
        if out is not NotImplemented:
            return out
    run = _apply_mixed if _is_mixed(values) else _apply_unmixed
    out = run(primitive, values, params)
    if (primitive.name in POWERS and _is_guarded(values[0])) or (
        primitive is lax.mul_p and all(map(_is_guarded, values))
    ):
        for unit in units_of(label_in(out)):
            check_guard_fits(unit, quax.typeof(bare(out)).dtype)
    return out


def _apply_unmixed(
    primitive: Primitive, values: Sequence[Item], params: Params
) -> Result:
    try:
        return _apply_ordinary(primitive, values, params)
    except pint.DimensionalityError:
        if (out := _second_try(primitive, values, params)) is NotImplemented:
            raise
    return out


def _apply_ordinary(
    primitive: Primitive, values: Sequence[Item], params: Params
) -> Result:
    return RULES.get(primitive, takes_numbers)(UnitOperation(primitive, values, params))


def _apply_mixed(
    primitive: Primitive, values: Sequence[Item], params: Params
) -> Result:
    try:
        return _run(primitive, list(map(as_operand, values)), params)
    except pint.DimensionalityError:
        # Entries that clash may be zeros, which fit any unit.
        operands = [as_operand(x, thorough=True, data=True) for x in values]
        if all(x.label == as_operand(x.given).label for x in operands):
            raise
    return _run(primitive, operands, params)


def _run(primitive: Primitive, operands: Sequence[Operand], params: Params) -> Result:
    if (rule := MIXED_RULES.get(primitive)) is not None:
        out = rule(MixedOperation(primitive, operands, params))
        if out is not NotImplemented:
            return out
    values = [with_one_unit(x, primitive.name) for x in operands]
    return _apply_ordinary(primitive, values, params)


def _second_try(primitive: Primitive, values: Sequence[Item], params: Params) -> Result:
    """Try the mixed rule on operands that the ordinary rule has refused.

    Joining two dimensions makes a mixed array. Any other operation may work once we
    notice that the entries that clash are zeros, as in `jnp.eye(2) + dt * A`.
    """
    if primitive in _MIXING:
        if primitive is not lax.pow_p:
            out = _unless_refused(lambda: _join_with_padding(primitive, values, params))
            if out is not NotImplemented:
                return out
        return MIXED_RULES[primitive](
            MixedOperation(primitive, list(map(as_operand, values)), params)
        )
    operands = [as_operand(x, thorough=True) for x in values]
    zeroed = [x for x in operands if x.fill is None and type(x.label) is Mixed]
    if not zeroed:
        return NotImplemented
    if primitive is lax.select_n_p:
        # The mixed rule for `where` takes each entry's unit from the chosen case, so it
        # would accept `where(mask, length, time)`. That of a sum checks both cases.
        primitive_rule = MIXED_RULES[lax.add_p]
        op = MixedOperation(primitive, operands, params)
        out = _unless_refused(lambda: primitive_rule(op))
    else:
        out = _unless_refused(lambda: _run(primitive, operands, params))
    # Zeros in a constant array fit any unit only if the result is mixed. Otherwise
    # `lengths + np.array([0, 0])` would work or fail by the contents of the array.
    is_constant = any(quax.known_constant(x.given) is not None for x in zeroed)
    if is_constant and not _is_mixed(jax.tree.leaves(out, is_leaf=quax.is_value)):
        return NotImplemented
    return out


def _join_with_padding(
    primitive: Primitive, values: Sequence[Item], params: Params
) -> Result:
    """Join arrays of one dimension with constants such as `np.array([0, np.nan])`.

    A mixed array can hold a zero with no unit, but not a NaN or an infinity. So a
    constant that has those, and no other numbers but zeros, takes the others' unit.
    """

    def is_padding(x: Item) -> bool:
        if (numbers := quax.known_constant(x)) is None:
            return False
        is_finite = np.isfinite(numbers)
        return not is_finite.all() and not numbers[is_finite].any()

    flags = list(map(is_padding, values))
    if not any(flags):
        return NotImplemented
    others = [x for x, flag in zip(values, flags) if not flag]
    unit = meeting_unit(others, primitive.name)
    if not unit.multiplicative:
        return NotImplemented
    values = [labelled(x, unit) if flag else x for x, flag in zip(values, flags)]
    return _apply_ordinary(primitive, values, params)


def _unless_refused(fn: Callable[[], Result]) -> Result:
    try:
        return fn()
    except pint.DimensionalityError:
        return NotImplemented


Quantity.default = staticmethod(functools.partial(within_range, apply))


@quax.register(lax.linear_solve_p)
def _linear_solve(*operands: Quantity | ArrayLike, **params: Any) -> Result:
    # Core has a handler for this primitive, which comes before `default`.
    if not _is_mixed(operands):
        return NotImplemented

    def run(thorough: bool) -> Result:
        read = [as_operand(x, thorough=thorough, data=thorough) for x in operands]
        op = MixedOperation(lax.linear_solve_p, read, params)
        return MIXED_RULES[op.primitive](op)

    out = _unless_refused(lambda: run(thorough=False))
    return run(thorough=True) if out is NotImplemented else out


def _register_solve(function: Callable[..., Any], rule: FunctionRule) -> None:
    @quax.register_function(function, batched=True)
    def _(*given: quax.ArrayValue | ArrayLike, call: quax.FunctionCall) -> Result:
        """Take the units off first, so that a sparse matrix can be solved as it is."""
        operands = [_prepared(x, function.__name__) for x in given]
        has_units = any(isinstance(x, Quantity) for x in operands)
        if has_units and not _is_mixed(operands) and quax.is_value(bare(operands[0])):
            return rule(*operands, call=call)
        return NotImplemented


for _function, _solve in SOLVES.items():
    _register_solve(_function, _solve)


def _check_percentile(q: Item) -> None:
    if label_in(q) is not ONE:
        raise TypeError(
            f"`percentile` takes a bare number from 0 to 100, but got {label_in(q)}. "
            "As a number, 25 % is 0.25, so give a Quantity to `quantile` instead."
        )


def _register(function: Callable[..., Any]) -> None:
    ordinary, mixed = FUNCTION_RULES.get(function), MIXED_FUNCTIONS.get(function)
    name = function.__name__

    @quax.register_function(function, batched=True)
    def _(*given: Quantity | ArrayLike, call: quax.FunctionCall) -> Result:
        operands = [_prepared(x, name) for x in given]
        if function in (jnp.nanpercentile, jnp.percentile):
            _check_percentile(operands[call.names.index("q")])
        is_mixed = _is_mixed(operands)
        if mixed and function in ZERO_AWARE and not is_mixed:
            has_dimension = bool(unit_in(operands[0]).dimension)
            is_mixed = has_dimension and type(as_operand(operands[0]).label) is Mixed
        if is_mixed:
            if mixed and (outs := mixed(operands, call)) is not NotImplemented:
                return outs
            operands = [with_one_unit(as_operand(x), name) for x in operands]
        outs = ordinary(*operands, call=call) if ordinary else NotImplemented
        return call(*operands) if outs is NotImplemented and is_mixed else outs


for _function in FUNCTION_RULES | MIXED_FUNCTIONS:
    _register(_function)
