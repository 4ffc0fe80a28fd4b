"""Refusing a result that has overflowed or vanished because of its unit.

ħ² is zero in float32 if it is typed in SI, and 1 if it is typed in ħ. The law of units
allows only one answer, so the first must raise. Looking costs nothing at run time where
the numbers are known, as in eager code. Compiled code looks only at values whose unit
was a guess: see `_algebra.meeting`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from . import _limits
from ._mixed import Units, units_of

_ON_HOST = 4096
"""NumPy examines an array of up to this size faster than JAX can start to."""

_SUMS = ("add", "sub")
_X64 = "or set `jax.config.update('jax_enable_x64', True)`."


def is_known(x: Any) -> bool:
    """Whether a magnitude is an array or a number whose entries we can read now."""
    if isinstance(x, jax.core.Tracer):
        return False
    if isinstance(x, jax.Array):
        return x.is_fully_addressable
    return isinstance(x, np.ndarray | np.generic | int | float | complex)


def is_suspect(x: Any) -> bool:
    """A quick test for a known scalar that is zero or not finite."""
    if getattr(x, "shape", ()) or not is_known(x):
        return False
    return not 0 < abs(np.asarray(x).item()) < math.inf


def is_checked_at_run_time(label: Units, dtype: Any) -> bool:
    """Whether a unit was a guess, and the dtype is too narrow to forgive a bad one."""
    is_guess = any(unit.is_guess for unit in units_of(label))
    return is_guess and _limits.affordable(dtype) <= _limits.FAR


def refused_if(is_bad: Any, x: Any, message: Callable[[], str]) -> Any:
    """`x`, unless `is_bad`. Then raise: now, or else when the program runs."""
    if isinstance(is_bad, jax.core.Tracer):
        return eqx.error_if(x, is_bad, message())
    if is_bad:
        raise FloatingPointError(message())
    return x


def checked_conversion(before: Any, after: Any, source: Units, target: Units) -> Any:
    """A converted magnitude, unless an entry has overflowed or all have vanished."""
    if after is before or not (source.multiplicative and target.multiplicative):
        return after
    if quax.is_value(after) or not jnp.issubdtype(jnp.result_type(after), jnp.inexact):
        return after
    dtype = jnp.result_type(after)
    if not (is_known(after) or is_checked_at_run_time(source, dtype)):
        return after
    xp = np if is_known(after) and np.size(after) <= _ON_HOST else jnp
    old, new = abs(xp.asarray(before)), abs(xp.asarray(after))
    overflows = xp.any(xp.isinf(new) & xp.isfinite(old))
    vanishes = xp.all(new == 0) & xp.any(old > _decayed(dtype))
    return refused_if(
        overflows | vanishes,
        after,
        lambda: (
            f"This value in {source} is outside the range of {dtype} once it is "
            f"converted to {target}. Convert it to a unit nearer its size, {_X64}"
        ),
    )


def checked_arithmetic(
    name: str,
    out: Any,
    operands: Sequence[Any],
    labels: Sequence[Units],
    compute: Callable[[], Any],
) -> Any:
    """The magnitude that a sum, product or power gave, unless it has left the range.

    Args:
        name: The primitive.
        out: The result's magnitude.
        operands: The operands' magnitudes.
        labels: The operands' labels.
        compute: Works `out` out again.
    """
    if any(map(quax.is_value, (out, *operands))):
        return out
    dtype = jnp.result_type(out)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return out
    if not jnp.ndim(out) and all(map(is_known, operands)):
        if is_known(out) and not is_suspect(out):
            return out
        with jax.ensure_compile_time_eval():  # Constants give a tracer under `jit`.
            number = out if is_known(out) else compute()
            is_bad = is_known(number) and _is_lost(
                np, name, np.asarray(number), operands, dtype
            )
    elif name in _SUMS:
        return out
    elif any(is_checked_at_run_time(label, dtype) for label in labels):
        is_bad = _is_lost(jnp, name, out, operands, dtype)
    else:
        return out
    listed = " and ".join(map(str, labels))
    return refused_if(
        is_bad,
        out,
        lambda: (
            f"`{name}` of values in {listed} overflows or vanishes in {dtype}. Give "
            "the inputs in units nearer their sizes, a zero in the unit of what is "
            f"added to it, and a constant as in `Quantity(1, 'hbar')`; {_X64}"
        ),
    )


def _is_lost(xp: Any, name: str, out: Any, operands: Sequence[Any], dtype: Any) -> Any:
    """Whether operands that are in range have given an infinity or a false zero."""
    sizes = [abs(xp.asarray(x)) for x in operands]
    out = abs(out)
    if name == "dot_general":
        # Terms may cancel, so a zero is false only if the largest term has vanished.
        sizes = [xp.max(size, initial=0) for size in sizes]
        with np.errstate(all="ignore"):
            out = (sizes[0] * sizes[1]).astype(out.dtype)
    in_range, nonzero, undecayed = True, True, True
    for size in sizes:
        in_range &= xp.isfinite(size)
        nonzero &= size != 0
        undecayed &= size > _decayed(dtype)
    if name in _SUMS:
        return xp.any(xp.isinf(out) & in_range)
    vanishes = (out == 0) & undecayed
    return xp.any((xp.isinf(out) | vanishes) & in_range & nonzero)


def _decayed(dtype: Any) -> float:
    return float(jnp.finfo(dtype).tiny) * 2**_limits.DECAYED
