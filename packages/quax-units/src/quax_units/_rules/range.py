"""Checking that an operation's units have not put its result out of range."""

from collections.abc import Callable, Sequence

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive

import quax

from .._convert import overflow
from .._convert.magnitudes import is_concrete
from .._quantity.value import bare, label_in, labelled
from .._types import Item, Params, Result
from .._unit.token import ONE

Apply = Callable[[Primitive, Sequence[Item], Params], Result]


def within_range(
    apply: Apply, primitive: Primitive, values: Sequence[Item], params: Params
) -> Result:
    """`apply` a primitive, and refuse a result that has overflowed or vanished.

    We check scalars whose numbers are known, and anything whose unit is a guess. A sum
    in one unit, and a product with a plain number, are left as they are in plain JAX.
    """
    out, name = apply(primitive, values, params), primitive.name
    labels = list(map(label_in, values))
    multiplies = name in overflow.PRODUCTS or name in overflow.POWERS
    if not multiplies and (label_in(out) is ONE or len(set(labels) - {ONE}) < 2):
        return out
    if not all(label.multiplicative for label in labels):
        return out  # 32 °F − 0 °C is a true zero.
    if not overflow.can_overflow(bare(out), *map(bare, values)):
        return out
    is_scalar = not quax.typeof(bare(out)).ndim
    constants = _constants(values) if is_scalar else None
    if constants and isinstance(bare(out), jax.core.Tracer):
        # Work it out now, so that each step of (2ħ)² has known numbers under `jit`.
        with jax.ensure_compile_time_eval():
            out = apply(primitive, constants, params)
    if multiplies and ONE in (labels[:1] if name in overflow.POWERS else labels):
        return out

    magnitude, operands = bare(out), list(map(bare, constants or values))
    dtype = jnp.result_type(magnitude)
    suspects = labels if multiplies else [label_in(out)]
    if is_scalar and is_concrete(magnitude):
        if not overflow.is_suspect(magnitude):
            return out
    elif not overflow.is_checked_at_run_time(dtype, *suspects):
        return out
    is_bad = overflow.is_lost(name, magnitude, operands)
    if multiplies and not is_concrete(magnitude):
        for x, label in zip(operands, labels):
            is_bad |= overflow.is_far_below_its_unit(x, label)
    return overflow.refused_if(
        is_bad, out, lambda: overflow.out_of_range(name, labels, dtype)
    )


def _constants(values: Sequence[Item]) -> list[Item] | None:
    """The operands with no tracer in them, if all of their numbers are known."""
    constants = list(values)
    # Quantities first: asking about a plain literal may cost a second trace.
    for i, x in sorted(enumerate(values), key=lambda item: label_in(item[1]) is ONE):
        numbers = bare(x)
        if isinstance(numbers, jax.core.Tracer):
            if numbers.ndim or (known := quax.known_constant(numbers)) is None:
                return None
            with jax.ensure_compile_time_eval():
                numbers = jnp.asarray(known.item() if numbers.weak_type else known)
        if not is_concrete(numbers):
            return None
        constants[i] = numbers if bare(x) is x else labelled(numbers, label_in(x))
    return constants
