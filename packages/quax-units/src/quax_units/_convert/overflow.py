"""Refusing a result that has overflowed or vanished because of its unit.

ħ² is zero in float32 if it is typed in SI, and 1 if it is typed in ħ. The law of units
allows only one answer, so the first must raise. Looking costs nothing at run time where
the numbers are known, as in eager code. Compiled code looks only at values whose unit
was a guess: see `algebra.meeting`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import quax

from .._types import Magnitude
from .._unit import limits
from .._unit.algebra import bits_between
from .._unit.errors import X64
from .._unit.mixed import Units, entries_of, units_of
from .._unit.token import Exit, Unit
from .magnitudes import is_concrete

T = TypeVar("T")
Flag = bool | np.bool_ | jax.Array

_ON_HOST = 4096
"""NumPy examines an array of up to this size faster than JAX can start to."""

SUMS = frozenset({"add", "add_any", "sub"})
PRODUCTS = frozenset({"div", "dot_general", "mul"})
POWERS = frozenset({"integer_pow", "pow", "square"})


def is_traced_constant(out: Magnitude, *operands: Magnitude) -> bool:
    """Whether `jit` has made a scalar tracer of operands that are all known."""
    is_traced = isinstance(out, jax.core.Tracer) and not out.ndim
    return is_traced and all(map(is_concrete, operands))


def is_suspect(x: Magnitude) -> bool:
    """A quick test for a known scalar that is zero or not finite."""
    if getattr(x, "shape", ()) or not is_concrete(x):
        return False
    return not 0 < abs(np.asarray(x).item()) < math.inf


def is_checked_at_run_time(dtype: DTypeLike, *labels: Units) -> bool:
    """Whether a unit was a guess, and the dtype is too narrow to forgive a bad one."""
    is_guess = any(unit.is_guess for label in labels for unit in units_of(label))
    return is_guess and limits.affordable(dtype) <= limits.FAR


def can_overflow(*magnitudes: Magnitude) -> bool:
    """Whether these are plain arrays, of which the first is inexact."""
    if any(map(quax.is_value, magnitudes)):
        return False
    return jnp.issubdtype(jnp.result_type(magnitudes[0]), jnp.inexact)


def refused_if(
    is_bad: Flag,
    x: T,
    message: Callable[[], str],
    error: type[Exception] = FloatingPointError,
) -> T:
    """`x`, unless `is_bad`. Then raise: now, or else when the program runs."""
    if isinstance(is_bad, jax.core.Tracer):
        return eqx.error_if(x, is_bad, message())
    if is_bad:
        raise error(message())
    return x


def checked_conversion(
    convert: Callable[[], Any], before: Magnitude, source: Units, target: Units
) -> Magnitude:
    """Call `convert`, and raise if an entry has overflowed or all have vanished."""
    after = convert()
    if after is before or not (source.multiplicative and target.multiplicative):
        return after
    if not can_overflow(after):
        return after
    dtype = jnp.result_type(after)
    if not is_concrete(after) and is_concrete(before) and not jnp.ndim(after):
        with jax.ensure_compile_time_eval():  # A constant gives a tracer under `jit`.
            after = convert()
    if not (
        is_concrete(after)
        or is_checked_at_run_time(dtype, source)
        or _is_extreme(source, target, dtype)
    ):
        return after
    xp = np if is_concrete(after) and np.size(after) <= _ON_HOST else jnp
    new = abs(xp.asarray(after))
    old = xp.broadcast_to(abs(xp.asarray(before)), new.shape)
    overflows = xp.any(xp.isinf(new) & xp.isfinite(old))
    is_false_zero = (new == 0) & (old > _decayed(dtype))
    if isinstance(source, Unit):  # A small entry beside large ones may round to zero.
        vanishes = xp.any(is_false_zero) & xp.all(new == 0)
    else:
        has_unit = np.broadcast_to(entries_of(source).array(bool), new.shape)
        vanishes = xp.any(is_false_zero & has_unit)
    return refused_if(
        overflows | vanishes,
        after,
        lambda: (
            f"This value in {source} is outside the range of {dtype} once it is "
            f"converted to {target}. Use a unit nearer its size, or set {X64}."
        ),
    )


def _is_extreme(source: Units, target: Units, dtype: DTypeLike) -> bool:
    """Whether a conversion's factor alone takes most of the dtype's range."""
    if not (isinstance(source, Unit) and isinstance(target, Unit)):
        return False
    return abs(bits_between(source, target)) > max(
        limits.WIDEST, 3 * limits.affordable(dtype)
    )


def is_lost(name: str, out: Any, operands: Sequence[ArrayLike]) -> Flag:
    """Whether a primitive has made an infinity or a false zero of ordinary numbers."""
    xp = np if all(map(is_concrete, (out, *operands))) else jnp
    out, *sizes = (abs(xp.asarray(x) * 1) for x in (out, *operands))
    floor = _decayed(out.dtype)
    if name == "dot_general":
        # Terms may cancel, so a zero is false only if the largest term has vanished.
        sizes = [xp.max(size, initial=0) for size in sizes]
        with np.errstate(all="ignore"):
            out = (sizes[0] * sizes[1]).astype(out.dtype)
    if name in PRODUCTS or name in POWERS:
        ordinary = undecayed = True
        for size in sizes:
            ordinary &= xp.isfinite(size) & (size != 0)
            undecayed &= size > floor
        return xp.any(ordinary & (xp.isinf(out) | ((out == 0) & undecayed)))
    # Any other primitive has only converted its operands to one unit.
    is_finite = xp.all(xp.stack([xp.all(xp.isfinite(size)) for size in sizes]))
    is_bad = is_finite & xp.any(xp.isinf(out))
    if name in SUMS:
        a, b = sizes
        is_bad |= xp.any(
            (out == 0) & ((a == 0) | (b == 0)) & ((a > floor) | (b > floor))
        )
    return is_bad


def is_far_below_its_unit(x: jax.Array, label: Units) -> Flag:
    """Whether a sum was put in the coarser of two units in error, as 0 kpc + 1 km is.

    A product is the last place to tell, since its result no longer lists those units.
    """
    marks = label.marks if isinstance(label, Unit) else ()
    if not any(type(m) is Exit and m.units[1:] and not m.may_be_larger for m in marks):
        return False
    largest = jnp.max(abs(x), initial=0)
    return (largest > 0) & (largest < 2.0 ** -limits.comfortable(largest.dtype))


def out_of_range(name: str, labels: Sequence[Units], dtype: DTypeLike) -> str:
    """The message for a result that `is_lost`."""
    return (
        f"`{name}` of values in {' and '.join(map(str, labels))} overflows or vanishes "
        f"in {dtype}. Give the inputs in units nearer their sizes, a zero in the unit "
        f"of what is added to it, and a constant as in `Quantity(1, 'hbar')`; or set "
        f"{X64}."
    )


def _decayed(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).tiny) * 2**limits.DECAYED
