"""Checking that an operation's units have not put its result out of range."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive

import quax

from .. import _overflow
from .._quantity import bare, labelled, unit_in
from .._unit import ONE

Apply = Callable[[Primitive, Sequence[Any], Any], Any]


def within_range(
    apply: Apply, primitive: Primitive, values: Sequence[Any], params: Any
) -> Any:
    """`apply` a primitive, and refuse a result that has overflowed or vanished.

    We check scalars whose numbers are known, and anything whose unit is a guess. A sum
    in one unit, and a product with a plain number, are left as they are in plain JAX.
    """
    out, name = apply(primitive, values, params), primitive.name
    labels = list(map(unit_in, values))
    multiplies = name in _overflow.PRODUCTS or name in _overflow.POWERS
    if multiplies and _overflow.is_traced_constant(bare(out), *map(bare, values)):
        # Work it out now, so that the next step of (2ħ)² has known numbers too.
        with jax.ensure_compile_time_eval():
            out = apply(primitive, values, params)
    if multiplies:
        if ONE in (labels[:1] if name in _overflow.POWERS else labels):
            return out
        suspects = labels
    elif unit_in(out) is not ONE and len(set(labels) - {ONE}) > 1:
        suspects = [unit_in(out)]
    else:
        return out
    magnitude, operands = bare(out), list(map(bare, values))
    if not _overflow.can_overflow(magnitude, *operands):
        return out
    dtype = jnp.result_type(magnitude)
    if not jnp.ndim(magnitude) and (constants := _constants(values)):
        if not _overflow.is_known(magnitude):
            with jax.ensure_compile_time_eval():
                magnitude = bare(apply(primitive, constants, params))
        is_bad = _overflow.is_suspect(magnitude) and _overflow.is_lost(
            name, magnitude, list(map(bare, constants))
        )
    elif _overflow.is_checked_at_run_time(dtype, *suspects):
        is_bad = _overflow.is_lost(name, magnitude, operands)
        if multiplies and not _overflow.is_known(magnitude):
            for x, label in zip(operands, labels):
                is_bad |= _overflow.is_far_below_its_unit(x, label)
    else:
        return out
    return _overflow.refused_if(
        is_bad, out, lambda: _overflow.out_of_range(name, labels, dtype)
    )


def _constants(values: Sequence[Any]) -> list[Any] | None:
    """The operands with no tracer in them, if all of their numbers are known."""
    constants = []
    for x in values:
        numbers = bare(x)
        if isinstance(numbers, jax.core.Tracer) and not numbers.ndim:
            numbers = quax.known_constant(numbers)
        if not _overflow.is_known(numbers):
            return None
        constants.append(numbers if bare(x) is x else labelled(numbers, unit_in(x)))
    return constants
