"""Converting magnitudes from one unit to another."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import quax

from .._types import Fill, Magnitude
from .._unit import angles, errors, limits
from .._unit.algebra import Meeting, log2, meeting
from .._unit.logarithm import UNKNOWN, argument, is_known_logarithm
from .._unit.mixed import (
    Entries,
    Entry,
    Mixed,
    Units,
    each,
    entries_of,
    mapped,
    tidied,
    together,
    units_of,
)
from .._unit.token import ONE, Unit, Working
from .overflow import checked_conversion

_Arithmetic = Callable[..., jax.Array]

ZERO_FILL = frozenset({0.0})
_SUMS = ("add", "add_any", "dot_general", "hypot", "max", "reduce_sum", "sub")
_MEETINGS: dict[str, Meeting] = {**dict.fromkeys(_SUMS, "sum"), "min": "least"}
# These take each entry from one operand or another, and compare none.
_PICKS = ("dynamic_update_slice", "pad", "scatter", "select_n")


def check_linear(label: Units, operation: str) -> None:
    """Raise unless every entry can be summed and multiplied, as °C and dB cannot."""
    for unit in units_of(label):
        if not unit.multiplicative:
            raise errors.not_multiplicative(operation, unit)


def takes_unit(fill: Fill, unit: Units) -> bool:
    """Whether an operand with this `quax.known_fill` is the same in any unit."""
    if fill is None:
        return False
    if unit.multiplicative or unit is UNKNOWN:
        return True
    return unit.kind in ("logarithm", "mixed", "offset") and 0.0 not in fill


def common_unit(
    operands: Iterable[tuple[Unit, Fill]], operation: str, *, in_loop: bool = False
) -> Unit:
    """The unit to convert some operands to, given each one's unit and fill.

    An operand with a fill fits any unit, so only the others decide.

    The answer does not depend on their order: derivatives such as that of `maximum`
    compare a result with an operand, and both must round alike.
    """
    operands = list(operands)
    if (in_loop or operation in _PICKS) and _logarithms_differ(operands):
        return UNKNOWN
    how = "loop" if in_loop else _MEETINGS.get(operation, "choice")
    unknown = [unit for unit, fill in operands if fill is None]
    if not unknown:
        of_fills = frozenset(unit for unit, _ in operands if not unit.is_number)
        return meeting(of_fills, how) if of_fills else ONE
    for unit in unknown[1:]:
        if unit.dimension != unknown[0].dimension:
            raise errors.incompatible(unknown[0], unit, operation)
    common = unknown[0]
    if len(set(unknown)) > 1:
        # Only JAX writes `add_any`, to sum the terms of a derivative. A bare number
        # there, like the sin(x) in the derivative of x·sin(x), is surely in radians.
        if operation != "add_any":
            angles.check_meeting(unknown, errors.named(operation))
            for pair in itertools.combinations(dict.fromkeys(unknown), 2):
                check_angles_kept(*pair)
        common = meeting(frozenset(unknown), how)
    for unit, fill in operands:
        if fill is not None and unit is not common and not takes_unit(fill, common):
            raise errors.not_multiplicative(operation, common, unit)
    return ONE if gives_plain_array(common) else common


def _logarithms_differ(operands: Sequence[tuple[Unit, Fill]]) -> bool:
    """Whether these are logarithms and numbers that no one known label fits."""
    logs = [unit for unit, _ in operands if unit.kind == "logarithm"]
    if not logs:
        return False
    others = [unit for unit, fill in operands if not takes_unit(fill, logs[0])]
    if not all(unit.is_number or unit.kind == "logarithm" for unit in others):
        return False
    return len({unit.dimension for unit in (*logs, *others)}) > 1


def check_angles_kept(a: Units, b: Units) -> None:
    """Refuse to trade hertz for an angle per time, or to drop a steradian.

    A radian may come and go, as in v = ωr. But 1 Hz is a turn a second to some and a
    radian a second to others, and a radiance is no irradiance.
    """
    if type(a) is Mixed or type(b) is Mixed:
        for pair in filter(all, together(a, b).table):
            check_angles_kept(*pair)
        return
    if is_known_logarithm(a) and is_known_logarithm(b):
        a, b = argument(a), argument(b)
    if a.roots == b.roots or not a.dimension or a.dimension != b.dimension:
        return
    if dict(a.roots).get("radian") == dict(b.roots).get("radian"):
        return
    # Engineers write rpm as 1/min.
    has_turns = any(map(angles.counts_turns, (a, b)))
    may_be_rpm = has_turns and "1/min" in (str(a), str(b))
    for atom, _ in a.factors + b.factors:
        is_count = has_turns and "count" in atom.name
        if may_be_rpm or is_count or atom.name.endswith("hertz"):
            reason = (
                "hertz, 1/min and counts could be of turns or radians. Multiply such a "
                "rate by `Quantity(1, 'turn')`, or by `Quantity(1, 'rad')` if it has "
                "its 2π already; or divide the angular rate by the same."
            )
        elif abs(dict(atom.roots).get("radian", 0)) == 2:
            reason = (
                "they differ by a solid angle. Multiply or divide one of them by the "
                "solid angle that you mean, such as `Quantity(4 * pi, 'sr')`."
            )
        else:
            continue
        raise errors.mismatch(a, b, f"{a} and {b} do not convert, since {reason}")


def converted_for_user(magnitude: Magnitude, source: Units, target: Units) -> Magnitude:
    """As `converted`, for a result that the user gets, and so with every check."""
    check_angles_kept(source, target)
    convert = functools.partial(converted, magnitude, source, target)
    return checked_conversion(convert, magnitude, source, target)


def gives_plain_array(unit: Units) -> bool:
    """Whether a result in this unit is a plain array.

    Inside a trace, a number stays a Quantity if its unit has `marks` to carry, or a
    factor that is too large to apply yet, as pc³/cm³ has.
    """
    if not unit.is_number or type(unit) is not Working:
        return unit.is_number
    return not unit.marks and abs(log2(unit.scale)) <= limits.PLAIN


def common_units(
    operands: Sequence[tuple[Units, Fill]], operation: str, *, in_loop: bool = False
) -> Units:
    """As `common_unit`, entry by entry."""
    labels, fills = zip(*operands)
    if Mixed not in map(type, labels):
        return common_unit(zip(labels, fills), operation, in_loop=in_loop)

    def meet(*entries: Entry) -> Entry:
        pairs = [
            (u or ONE, fill if u else ZERO_FILL) for u, fill in zip(entries, fills)
        ]
        unit = common_unit(pairs, operation, in_loop=in_loop)
        is_zero = all(is_zero_fill(fill) for _, fill in pairs)
        return None if is_zero and (unit is ONE or None in fills) else unit

    return mapped(meet, *labels)


def is_zero_fill(fill: Fill) -> bool:
    """Whether a `quax.known_fill` is of zeros. Those of `0 * x` may be NaN too."""
    return fill is not None and 0.0 in fill and fill <= {0.0, math.nan}


def zero_unitless_entries(
    magnitude: Magnitude, label: Units
) -> tuple[Magnitude, Units]:
    """Zero the entries whose unit is `None`, if anything may have changed them.

    Such an entry means zero whatever is stored there: see `Mixed.exposed`. Returns the
    magnitude, and a label which records that this has been done.
    """
    if type(label) is not Mixed or not label.exposed:
        return magnitude, label
    has_unit = entries_of(label).array(bool)

    def zeroed(x: jax.Array) -> jax.Array:
        return lax.select(jnp.broadcast_to(has_unit, x.shape), x, jnp.zeros_like(x))

    return quax.apply(zeroed, magnitude), label.exposing(False)


def converted(
    magnitude: Magnitude, source: Units, target: Units, what: str = ""
) -> Magnitude:
    """A magnitude in `source`, expressed in `target`. `what` names it in errors.

    Where the units vary along an axis that the magnitude lacks, it may gain that axis.
    """
    if isinstance(source, Mixed) or isinstance(target, Mixed):
        return _convert_entries(*zero_unitless_entries(magnitude, source), target, what)
    if source is target:
        return magnitude
    factor, shift = conversion(source, target, what)
    if "log" in (source.kind, target.kind):
        return quax.apply(lambda m: _convert_logarithmic(m, source, target), magnitude)
    magnitude = rescaled(magnitude, factor)
    return magnitude if shift is None else quax.apply(jnp.add, magnitude, shift)


def conversion(source: Unit, target: Unit, what: str) -> tuple[Fraction, float | None]:
    """The factor, and then the shift, that take a magnitude to another unit."""
    if source is target:
        return Fraction(1), None
    if target is UNKNOWN and (source.is_number or source.kind == "logarithm"):
        return source.scale, None
    if source.dimension != target.dimension:
        if target is ONE:
            raise errors.needs_number(source, what or "the value")
        reason = f"{what or 'the value'} must be in {target} or another unit of that "
        if source is ONE:
            reason += "dimension, but has no unit. Write it as "
            reason += f"`Quantity(number, {target!r})`."
        else:
            reason += f"dimension, but is in {source}."
        raise errors.mismatch(source, target, reason)
    if source.multiplicative and target.multiplicative:
        return _ratio(source, target), None
    kinds = {source.kind, target.kind}
    if "logarithm" in kinds:
        return Fraction(1), None
    if "packed" in kinds:
        raise errors.not_multiplicative("convert", source, target)
    if "offset" in kinds and (source.is_difference or target.is_difference):
        raise errors.mismatch(
            source,
            target,
            f"of {source} and {target}, one is a temperature and the other a "
            "temperature difference.",
        )
    shift = (_zero_of(source) - _zero_of(target)) / target.scale
    return source.scale / target.scale, float(shift)


def _convert_entries(
    magnitude: Magnitude, source: Units, target: Units, what: str
) -> Magnitude:
    def step(a: Entry, b: Entry) -> tuple[Fraction, float | None]:
        if b is None and a is not None:
            raise errors.mismatch(
                a,
                ONE,
                f"{what or 'the value'} is in {a}, where there is a literal zero with "
                "no unit (`None`). Give that zero a unit, as in "
                f"`Quantity(0, {a!r})`.",
            )
        for unit in filter(None, (a, b)):
            if unit.kind == "log" or (a is None and not takes_unit(ZERO_FILL, unit)):
                raise errors.not_multiplicative("convert", unit)
        return (Fraction(1), None) if a is None or b is None else conversion(a, b, what)

    if source == target:
        return magnitude
    steps, codes = each(step, source, target)
    factors, shifts = zip(*steps)
    magnitude = rescaled_entries(magnitude, Entries(factors, codes))
    return shifted_entries(magnitude, Entries(shifts, codes))


def shifted_entries(magnitude: Magnitude, shifts: Entries[float | None]) -> Magnitude:
    """A magnitude plus a number for each entry."""
    if not any(shifts.table):
        return magnitude
    if len(shifts.table) == 1:  # A Python number leaves a weak type weak.
        return quax.apply(jnp.add, magnitude, shifts.table[0])
    numbers = shifts.array(lambda shift: shift or 0.0)
    return quax.apply(lambda x: _with_constant(jnp.add, x, numbers), magnitude)


def _with_constant(op: _Arithmetic, x: jax.Array, constant: np.ndarray) -> jax.Array:
    """An operation with an array of any rank, which takes the dtype of `x`."""
    with jax.numpy_rank_promotion("allow"):
        return op(x, constant.astype(jax.dtypes.canonicalize_dtype(_dtype(x))))


@functools.cache
def _ratio(source: Unit, target: Unit) -> Fraction:
    return (source * target**-1).scale


def _zero_of(unit: Unit) -> Fraction:
    offset = unit.kind == "offset"
    return Fraction(repr(unit.factors[0][0].constants[0]) if offset else 0)


def _convert_logarithmic(magnitude: jax.Array, source: Unit, target: Unit) -> jax.Array:
    def nepers(unit: Unit) -> float:
        base, factor = unit.factors[0][0].constants
        return math.log(base) / factor

    if "offset" in (source.kind, target.kind):
        raise errors.not_multiplicative("convert", source, target)
    # Working with the logarithm throughout keeps large ratios in range.
    log = magnitude * nepers(source) if source.kind == "log" else jnp.log(magnitude)
    log = log + log2(source.scale / target.scale) * math.log(2)
    return log / nepers(target) if target.kind == "log" else jnp.exp(log)


def rescaled(magnitude: Magnitude, factor: Fraction) -> Magnitude:
    """A magnitude times a factor, which may itself lie outside the dtype's range."""
    if factor == 1:
        return magnitude
    steps = _steps(factor, _dtype(magnitude))
    return quax.apply(lambda x: _multiplied(x, steps, jnp.multiply), magnitude)


def rescaled_entries(magnitude: Magnitude, factors: Entries[Fraction]) -> Magnitude:
    """As `rescaled`, with a factor for each entry."""
    if all(factor == factors.table[0] for factor in factors.table):
        return rescaled(magnitude, factors.table[0])
    table, codes = tidied(*factors)
    rows = [_steps(factor, _dtype(magnitude)) for factor in table]
    steps = [np.array(s)[codes] for s in itertools.zip_longest(*rows, fillvalue=1.0)]
    multiply = functools.partial(_with_constant, jnp.multiply)
    return quax.apply(lambda x: _multiplied(x, steps, multiply), magnitude)


def _dtype(magnitude: Magnitude) -> np.dtype:
    dtype = getattr(magnitude, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.result_type(float)


def _is_modest(step: float | np.ndarray) -> bool:
    if isinstance(step, float):  # NumPy would add a third to an eager `m + km`.
        return abs(math.log2(abs(step))) <= limits.FOLDABLE
    return bool(np.all(abs(np.log2(abs(step))) <= limits.FOLDABLE))


def _multiplied(
    x: jax.Array, steps: Sequence[float | np.ndarray], multiply: _Arithmetic
) -> jax.Array:
    if len(steps) == 1 and _is_modest(steps[0]):
        return multiply(x, steps[0])
    for step in steps:
        # Without the barrier, XLA would fold the steps back into one constant. Some
        # versions also turn `(x * step)**6` into `x**6 * step**6`, which overflows.
        x = lax.optimization_barrier(multiply(x, step))
    return x


@functools.cache
def _steps(factor: Fraction, dtype: np.dtype) -> tuple[float, ...]:
    """Factors with this product, any two of which multiply within the dtype."""
    limit = max(1, -jnp.finfo(dtype).minexp // 2)
    if abs(log2(factor)) <= limit:
        return (float(factor),)
    steps = []
    while abs(log2(factor)) > limit:
        step = Fraction(2) ** (limit if abs(factor) > 1 else -limit)
        steps.append(float(step))
        factor /= step
    return (*steps, float(factor))
