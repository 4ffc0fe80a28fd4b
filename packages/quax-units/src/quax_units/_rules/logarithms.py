"""`log` of a quantity, and arithmetic on the result: see `_unit/logarithm.py`.

A logarithm's number is in SI already, so each rule here applies the primitive as it is,
and only has to find the label. They serve arrays of one unit and of several alike.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._convert import overflow
from .._convert.conversion import (
    check_linear,
    converted,
    is_zero_fill,
    shifted_entries,
    zero_unitless_entries,
)
from .._quantity.value import Quantity, bare, label_in, labelled, result
from .._types import Item, Magnitude, Result
from .._unit import angles, errors
from .._unit.errors import X64
from .._unit.logarithm import (
    UNKNOWN,
    argument,
    has_logarithm,
    hint,
    is_known_logarithm,
    linear_image,
    log_of_size,
    logarithm,
)
from .._unit.mixed import (
    Entry,
    Units,
    each,
    label_from,
    mapped,
    ranked,
    unbroadcast,
    units_of,
)
from .._unit.token import ONE, Unit, marked, packed_unit
from .shape import EXTREMA
from .table import Rule, UnitOperation, decorator_for, meeting_unit, rule, takes_numbers

LOGARITHM_RULES: dict[Primitive, Rule[UnitOperation]] = {}
"""For operands with a logarithm. NotImplemented leaves one to the usual rules."""
_rule = decorator_for(LOGARITHM_RULES)

_STAND_IN = "stand-in"
"""One of `Working.marks`, on `where(isfinite(x), x, 0)`: see `_select`."""


def log_in_si(logs: Magnitude, label: Units) -> Item:
    """Label the natural logarithms of some magnitudes, and move them to SI."""
    logs = shifted_entries(logs, each(lambda u: u and log_of_size(u), label))
    return result(logs, mapped(lambda u: logarithm(u) if u else ONE, label))


@rule("log", "log2")
def _log(op: UnitOperation) -> Result:
    magnitude, label = zero_unitless_entries(bare(op.operands[0]), op.label(0))
    if isinstance(label, Unit) and not label.dimension:
        return takes_numbers(op)
    check_linear(label, op.name)
    numbers = mapped(lambda u: u if u is None or u.dimension else ONE, label)
    logs = quax.apply(lax.log, converted(magnitude, label, numbers))
    out = log_in_si(logs, numbers)
    return out if op.name == "log" else quax.apply(lambda x: x / math.log(2), out)


def _read(x: Item, operation: str) -> tuple[Magnitude, Units]:
    """An operand's magnitude and label, with all but its logarithms made numbers."""
    magnitude, label = zero_unitless_entries(bare(x), label_in(x))
    if quax.known_fill(x) is not None and not has_logarithm(label):
        return magnitude, ONE
    angles.check_meeting([ONE, *units_of(label)], errors.named(operation))
    target = mapped(lambda u: u if u is None or u.kind == "logarithm" else ONE, label)
    what = f"what meets a logarithm in `{operation}`"
    return converted(magnitude, label, target, what), target


def _linear(
    op: UnitOperation, fn: Callable[..., np.ndarray] | None, gain: float = 1
) -> Result:
    """Apply a primitive that is linear in its logarithms.

    `fn` is that linear function in NumPy, or `None` if it is not known when tracing.
    """
    magnitudes, labels = zip(*(_read(x, op.name) for x in op.operands))
    out = quax.apply(lambda *xs: op.primitive.bind(*xs, **op.params), *magnitudes)
    if op.name not in ("add", "sub"):
        labels = [mapped(_unless_stand_in, label) for label in labels]
    shapes = [quax.typeof(x).shape for x in magnitudes]
    if fn is None:
        label = UNKNOWN
    else:
        entries = [ranked(label, len(s)) for label, s in zip(labels, shapes)]
        label = linear_image(fn, entries, gain)
    if op.primitive.multiple_results:
        return [result(x, label) for x in out]
    return result(out, label)


def _unless_stand_in(unit: Entry) -> Entry:
    return UNKNOWN if unit and _STAND_IN in unit.marks else unit


def _linear_rule(fn: Callable[..., np.ndarray] | None, *names: str) -> None:
    _rule(*names)(lambda op: _linear(op, fn))


_linear_rule(np.add, "add", "add_any")
_linear_rule(np.subtract, "sub")
_linear_rule(np.negative, "neg")
_linear_rule(np.positive, "conj", "real")
_linear_rule(np.zeros_like, "imag")
_linear_rule(None, "psum", "psum_invariant", "reduce_scatter", "reduce_window_sum")
_linear_rule(None, "scatter-add", "scatter-sub")


def _has_fixed_shape(x: Item) -> bool:
    return all(type(size) is int for size in quax.typeof(x).shape)


@_rule("reduce_sum")
def _sum(op: UnitOperation) -> Result:
    (x,), axes = op.operands, tuple(op.params["axes"])
    shape = quax.typeof(x).shape

    def total(exponents: np.ndarray) -> np.ndarray:
        repeats = math.prod(shape[a] for a in axes if exponents.shape[a] == 1)
        return exponents.sum(axes) * repeats

    return _linear(op, total if _has_fixed_shape(x) else None)


@_rule("cumsum")
def _running_sum(op: UnitOperation) -> Result:
    (x,), axis = op.operands, op.params["axis"]
    length = quax.typeof(x).shape[axis]

    def running(exponents: np.ndarray) -> np.ndarray:
        shape = (*exponents.shape[:axis], length, *exponents.shape[axis + 1 :])
        flipped = (axis,) if op.params["reverse"] else ()
        terms = np.flip(np.broadcast_to(exponents, shape), flipped)
        return np.flip(terms.cumsum(axis), flipped)

    return _linear(op, running if _has_fixed_shape(x) else None)


@_rule("conv_general_dilated", "div", "dot_general", "mul")
def _scale(op: UnitOperation) -> Result:
    first, second = (has_logarithm(op.label(i)) for i in (0, 1))
    if second and (first or op.name == "div"):
        raise errors.not_multiplicative(op.name, *units_of(op.label(1)))
    factors = quax.known_constant(op.operands[1 if first else 0])
    if (
        factors is None
        or np.iscomplexobj(factors)
        or op.name == "conv_general_dilated"
        or not all(map(_has_fixed_shape, op.operands))
    ):
        return _linear(op, None)
    factors = unbroadcast(factors).astype(float)
    if op.name == "div":
        with np.errstate(divide="ignore"):
            factors = 1 / factors

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = (a, factors) if first else (factors, b)
        return _contracted(op, a, b) if op.name == "dot_general" else a * b

    return _linear(op, product, np.abs(factors).max(initial=0))


def _contracted(op: UnitOperation, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`dot_general` of arrays that have size 1 along axes where they do not vary."""
    (left, right), (left_batch, right_batch) = op.params["dimension_numbers"]
    shared = dict(zip((*right, *right_batch), (*left, *left_batch)))
    a_axes = list(range(a.ndim))
    b_axes = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [axis for axis in (*a_axes, *b_axes) if axis not in shared.values()]
    shape = quax.typeof(op.operands[0]).shape
    repeats = (shape[i] for i, j in zip(left, right) if a.shape[i] == b.shape[j] == 1)
    return np.einsum(a, a_axes, b, b_axes, [*left_batch, *free]) * math.prod(repeats)


@_rule("exp")
def _exp(op: UnitOperation) -> Result:
    logs, label = _read(op.operands[0], op.name)
    _check_known(mapped(_unless_stand_in, label), op.name)
    units = mapped(lambda u: argument(u) if u and is_known_logarithm(u) else ONE, label)
    logs = shifted_entries(logs, each(lambda unit: -log_of_size(unit), units))
    out = quax.apply(lambda x: op.primitive.bind(x, **op.params), logs)
    if all(hint(unit) for unit in units_of(label) if is_known_logarithm(unit)):
        return result(out, units)
    # The logarithm has come from another call, so we know no better unit than SI's.
    logs, out = quax.materialise(logs), quax.materialise(out)
    is_finite = jnp.isfinite(logs)
    # A tail may vanish beside an entry of an ordinary size, as it would in any unit.
    ordinary = float(jnp.finfo(out.dtype).tiny) ** (1 / 3)
    is_tail = isinstance(units, Unit) and (abs(out) > ordinary).any()
    is_lost = (
        is_finite & jnp.where(is_tail, jnp.isinf(out), jnp.isinf(out) | (out == 0))
    ).any()
    message = lambda: (
        f"`exp` of {label} overflows or vanishes in {out.dtype}, in SI. Subtract the "
        "logarithm of a typical value first, or set "
        f"{X64}."
    )
    return result(overflow.refused_if(is_lost, out, message), units)


@_rule("exp2")
def _exp2(op: UnitOperation) -> Result:
    return quax.apply(lambda x: jnp.exp(x * math.log(2)), *op.operands)


@_rule("pow")
def _pow(op: UnitOperation) -> Result:
    """Take `10 ** x` for the inverse of `log10`."""
    if quax.is_value(op.operands[0]):
        return NotImplemented
    base = quax.known_constant(op.operands[0])
    if base is None or np.iscomplexobj(base) or not np.all(base > 0):
        return NotImplemented
    factor = np.log(base.astype(float)).astype(quax.typeof(op.operands[1]).dtype)
    return quax.apply(lambda x: jnp.exp(x * factor), op.operands[1])


def _check_known(label: Units, operation: str) -> None:
    if UNKNOWN in units_of(label):
        raise errors.mismatch(
            UNKNOWN,
            ONE,
            f"`{operation}` needs to know what this is the logarithm of. That was lost "
            "in a loop, a product with a traced number or with many different ones, or "
            "a choice between labels.",
        )


@_rule("eq", "eq_to", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne")
@_rule("clamp", "max", "min", "scatter-max", "scatter-min")
@_rule("approx_top_k", "argmax", "argmin", "reduce", "sort", "top_k", *EXTREMA)
def _compare(op: UnitOperation) -> Result:
    """The usual rules need equal labels, but two of `log(?)` need not be equal.

    A test for a NaN or an infinity needs no label.
    """
    fills = [op.fill(i) for i in range(len(op.operands))]
    is_test = len(op.operands) == 2 and (
        op.operands[0] is op.operands[1]
        or any(fill is not None and 0.0 not in fill for fill in fills)
    )
    if not is_test:
        for x in op.operands:
            _check_known(label_in(x), op.name)
    return NotImplemented


def _finite_test(label: Units) -> Unit:
    return packed_unit("a test for finite logarithms", label)


@_rule("is_finite")
def _is_finite(op: UnitOperation) -> Result:
    """Written as an equality, by which `_select` can recognise the result."""
    gaps = quax.apply(lambda x: x - x, _read(op.operands[0], op.name)[0])
    tagged = labelled(gaps, _finite_test(op.label(0)))
    return quax.apply(lax.eq, tagged, tagged)


@_rule("select_n")
def _select(op: UnitOperation) -> Result:
    """Keep the label in `where(isfinite(x), x, 0)`, where a 0 would give `log(?)`.

    `logsumexp` does that to a maximum, which it subtracts and adds again. The label
    holds for that alone, so it is marked.
    """
    which = quax.known_constant(op.operands[0])
    if which is not None and len(taken := np.unique(which)) == 1:
        return op.operands[1 + int(taken[0])]  # As in `xlogy(-1, x)`.
    test = quax.known_equality(op.operands[0])
    if test is None or len(op.operands) != 3 or not is_zero_fill(op.fill(1)):
        return NotImplemented
    predicate, zeros, x = op.operands
    if label_in(test.operands[0]) is not _finite_test(label_in(x)):
        return NotImplemented
    magnitude, label = _read(x, op.name)
    out = quax.apply(lax.select_n, predicate, bare(zeros), magnitude)
    mark = lambda u: (
        marked(u, u.marks | {_STAND_IN}) if u and is_known_logarithm(u) else u
    )
    return result(out, mapped(mark, label))


@quax.register_function(jnp.logaddexp, batched=True)
def _logaddexp(
    x1: Quantity | ArrayLike, x2: Quantity | ArrayLike, *, call: quax.FunctionCall
) -> Result:
    """Where both are infinite it picks their sum, which would give `log(?)`."""
    units = [u for u in map(label_in, (x1, x2)) if isinstance(u, Unit)]
    if len(units) < 2 or not any(map(is_known_logarithm, units)):
        return NotImplemented
    unit = meeting_unit([x1, x2], "logaddexp")
    return [result(out, unit) for out in call(bare(x1), bare(x2))]


@quax.register_function(jnp.polyfit)
def _line_on_log_axes(
    *operands: Quantity | ArrayLike, call: quax.FunctionCall
) -> Result:
    """A slope is a ratio of differences, so unlike an intercept it is no logarithm."""
    x, y, *others = operands
    across, up = label_in(x), label_in(y)
    is_line = [aval.shape for aval in call.out_avals] == [(2,)]
    if not is_line or not (isinstance(across, Unit) and isinstance(up, Unit)):
        return NotImplemented
    if not (is_known_logarithm(across) or is_known_logarithm(up)) or any(
        map(quax.is_value, others)
    ):
        return NotImplemented
    for unit in (across, up):
        if not is_known_logarithm(unit):
            check_linear(unit, "polyfit")
    if is_known_logarithm(across) and not (is_known_logarithm(up) or up is ONE):
        return NotImplemented
    # A logarithm in SI may be far from zero, where the fit would lose a singular value.
    x, y = quax.materialise(bare(x)), quax.materialise(bare(y))
    x0, y0 = (
        v.mean() if is_known_logarithm(u) else 0.0 for v, u in ((x, across), (y, up))
    )
    ((slope, height),) = call(x - x0, y - y0, *others)
    line = jnp.stack([slope, height + y0 - slope * x0])
    units = [across.difference**-1, UNKNOWN if is_known_logarithm(across) else up]
    return [result(line, label_from(units, np.arange(2)))]
