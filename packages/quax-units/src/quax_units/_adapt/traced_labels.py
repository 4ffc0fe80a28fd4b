"""Reading, removing and attaching units, on either side of `quaxify`.

Our adapters take units off their arguments and put them on their results. Outside
`quaxify` that is plain Python, and a `Label` is the `Unit` or `Mixed` itself.

Inside, a Quantity looks like an array, and the body of a `jit` or a loop is traced to a
jaxpr before any unit is known. So there a `Label` is a traced scalar Quantity whose
only job is to carry the unit, and each function here binds a primitive. The rule for
that primitive does the work later, when Quax runs the jaxpr on real Quantities.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NoReturn

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import quax

from .._convert.boundary import in_public_units
from .._convert.conversion import (
    check_angles_kept,
    check_linear,
    is_zero_fill,
    rescaled_entries,
    zero_unitless_entries,
)
from .._convert.overflow import checked_conversion
from .._convert.restacking import check_fit, fits
from .._quantity.value import (
    Quantity,
    bare,
    is_quaxified,
    label_in,
    labelled,
    magnitude_in,
    result,
    unit_in,
)
from .._rules.table import number
from .._types import Item, Magnitude
from .._unit import angles, errors
from .._unit.algebra import product, working_unit_for
from .._unit.mixed import (
    Entries,
    Mixed,
    Units,
    each,
    entries_of,
    label_from,
    mapped,
    mark_zeros_untrusted,
    together,
    units_of,
    with_zeros,
)
from .._unit.token import (
    ONE,
    Exit,
    Unit,
    guess_marks,
    marked,
    own_dimension,
    packed_unit,
)

Label = Units | jax.Array

_BOXED = "boxed label"
# An integer, so that nothing differentiates or integrates a label.
_LABEL_DTYPE = np.dtype(np.int8)
# The label of a literal zero, which fits any unit.
_ZERO = own_dimension("zero", "0")


def resized(x: Item, unit: Units) -> Label:
    """A label in which `x` stays near its size, until it leaves a trace in `unit`."""
    return _resize_p.bind(quax.lift(x), scalar_for(unit)) if is_quaxified() else unit


def _may_hide(x: Item) -> bool:
    return isinstance(x, jax.core.Tracer) and is_quaxified()


def label_of(*candidates: Item) -> Label:
    """The unit of the first of these that has one."""
    if any(map(_may_hide, candidates)):
        operands = quax.lift(candidates)
        return _read_p.bind(*operands, zeros="none", ndim=_most_axes(operands))
    return _first_unit(candidates)


def _most_axes(operands: Sequence[Item]) -> int:
    return max(quax.typeof(x).ndim for x in operands)


def label_or_zero(x: Item) -> Label:
    """Like `label_of`, in quaxified code, but a literal zero gets a label of its own.

    `attach` turns that label back into a literal zero, which still fits any unit.
    """
    return _read_p.bind(quax.lift(x), zeros="whole", ndim=_most_axes([x]))


def label_of_input(x: Item) -> Label:
    """Like `label_or_zero`, but a Quantity keeps its unit even if it is zero."""
    if not is_quaxified() or quax.is_value(x):
        return label_of(x)
    return _read_p.bind(x, zeros="input", ndim=_most_axes([x]))


def label_beside(x: Item, others: Sequence[Label]) -> Label:
    """Like `label_of`, but if one of `others` is mixed, known zeros get no unit."""
    if not _may_hide(x):
        return label_of(x)
    scalars = [scalar_for(resolved(label)) for label in others]
    return _read_p.bind(x, *scalars, zeros="entries", ndim=_most_axes([x]))


def resolved(label: Label) -> Label:
    """Turn a scalar label back into its unit, once it is no longer being traced."""
    return label if isinstance(label, Units) or _may_hide(label) else from_scalar(label)


def derived(*factors: tuple[Label, int | Fraction], trailing: int = 0) -> Label:
    """Multiply powers of labels: a rate is in `derived((state, 1), (time, -1))`.

    °C counts as Δ°C.

    `trailing` axes of size 1 are first added to the first label, for an outer product.
    """
    labels, powers = [resolved(label) for label, _ in factors], [p for _, p in factors]
    units = [label for label in labels if isinstance(label, Units)]
    if len(units) == len(labels):
        return _derived_unit(units, powers, trailing)
    return _derive_p.bind(
        *map(scalar_for, labels), powers=tuple(powers), trailing=trailing
    )


def changed(label: Label, change: Callable[[Units], Units]) -> Label:
    """A function of a label, which is called once its units are known."""
    if isinstance(label := resolved(label), Units):
        return change(label)
    return _change_p.bind(label, change=change)


def strip(x: Item, label: Label, what: str, *, explicit: bool = False) -> Magnitude:
    """The magnitude of `x` in a unit. `what` names it in errors.

    A bare number, such as a solver's tolerance, is not converted to degrees unless
    `explicit`, which says that the user has asked for this very conversion.
    """
    label = resolved(label)
    if not isinstance(x, quax.Value) and not jnp.issubdtype(
        jnp.result_type(x), jnp.inexact
    ):
        x = float(x) if isinstance(x, int) else jnp.asarray(x, float)
    if isinstance(label, Units) and (isinstance(x, Quantity) or not is_quaxified()):
        return _strip(x, label, what, explicit)
    return _strip_p.bind(quax.lift(x), scalar_for(label), what=what, explicit=explicit)


def _strip(x: Item, unit: Units, what: str, explicit: bool) -> Magnitude:
    has_degrees = any(map(angles.is_non_radian, units_of(unit)))
    if has_degrees and not explicit and quax.known_fill(x) is None:
        given = with_zeros(label_in(x), quax.known_zeros(x))
        for pair in together(given, unit).table:
            angles.check_meeting(list(filter(None, pair)), what)
    if quax.known_fill(x) is not None:
        return magnitude_in(x, unit, what)
    check_angles_kept(label_in(x), unit)
    convert = functools.partial(magnitude_in, x, unit, what)
    return checked_conversion(convert, bare(x), label_in(x), unit)


def attach(numbers: Magnitude, label: Label, what: str = "") -> Item:
    """A magnitude with a unit put on it; with no unit, it stays as it is.

    Given `what`, which names the numbers in the error, they must have no unit at all.
    """
    label = resolved(label)
    if isinstance(label, Units) and not _may_hide(numbers):
        return _attach(numbers, label, what)
    return _attach_p.bind(quax.lift(numbers), scalar_for(label), what=what)


def attach_ratio(numbers: Magnitude, above: Label, below: Label, ndim: int) -> Item:
    """Label a derivative whose last `ndim` axes are those of the input.

    Like any result, it is plain if it has no unit left.
    """
    above = derived((above, 1), trailing=ndim)
    if is_quaxified():
        numbers = _scale_p.bind(quax.lift(numbers), scalar_for(above), power=1)
        return _scale_p.bind(numbers, scalar_for(below), power=-1)
    below = derived((below, -1))
    assert isinstance(above, Units) and isinstance(below, Units)
    times = lambda a, b: product(a, b) if a and b else (None, Fraction(1))
    products = each(times, above, below)
    units, factors = zip(*products.table)
    numbers = rescaled_entries(numbers, Entries(factors, products.codes))
    label = mark_zeros_untrusted(label_from(units, products.codes))
    return to_public(result(zero_unitless_entries(numbers, label)[0], label))


def to_public(x: Item) -> Item:
    """A result that was labelled outside `quaxify`, in the units that users see."""
    if not isinstance(x, Quantity):
        return x
    magnitude, label = in_public_units(x.magnitude, label_in(x))
    return magnitude if label is ONE else labelled(magnitude, label)


def _first_unit(candidates: Sequence[Item]) -> Units:
    return next((u for u in map(label_in, candidates) if u is not ONE), ONE)


def _derived_unit(
    units: Sequence[Units], powers: Sequence[int | Fraction], trailing: int
) -> Units:
    total = ONE
    for position, (unit, power) in enumerate(zip(units, powers)):
        unit = ONE if unit is _ZERO else unit
        check_linear(unit.difference, "a derivative")
        if trailing and not position:
            table, codes = entries_of(unit)
            unit = label_from(table, codes.reshape(codes.shape + (1,) * trailing))
        total *= unit.difference**power
    return total


def _attach(numbers: Magnitude, unit: Units, what: str) -> Item:
    if what and (own := [u for u in units_of(label_in(numbers)) if u is not ONE]):
        reason = f"{what} must be bare numbers, to be labelled {unit}, but is in "
        raise errors.mismatch(own[0], ONE, f"{reason}{label_in(numbers)}.")
    if what and type(unit) is Mixed:
        shape = quax.typeof(numbers).shape
        if not fits(unit, shape):
            raise ValueError(f"{what} has shape {shape}, which does not fit {unit}.")
    if unit is _ZERO:
        return quax.quaxify(jnp.zeros_like)(numbers)
    if type(label_in(numbers)) is Mixed:
        numbers = magnitude_in(numbers, ONE, "this operand of a conversion")
    numbers = number(numbers, "a conversion")
    return numbers if unit is ONE else labelled(numbers, mark_zeros_untrusted(unit))


def _as_scalar(unit: Units) -> Quantity:
    """The scalar that stands for a label.

    A mixed label would not fit a scalar, and a `Working` unit would be converted as it
    left `quaxify`. So those two travel as the payload of a `packed_unit`.
    """
    unit = unit if type(unit) is Unit else packed_unit(_BOXED, unit)
    return labelled(np.ones((), _LABEL_DTYPE), unit)


def from_scalar(scalar: Item) -> Units:
    """The reverse of `_as_scalar`."""
    unit = label_in(scalar)
    is_boxed = unit.kind == "packed" and str(unit) == _BOXED
    return unit_in(scalar).payload if is_boxed else unit


def scalar_for(label: Label) -> Item:
    """In quaxified code: a label as the scalar that stands for it."""
    return quax.lift(_as_scalar(label)) if isinstance(label, Units) else label


def label_primitive(name: str) -> Primitive:
    """A new primitive that only a rule can run, since it needs to know units."""

    def escaped(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "A function that converts units was traced inside `quax.quaxify` and is "
            "now run outside it, where the units are unknown. Run it inside."
        )

    primitive = Primitive(f"quax_units_{name}")
    primitive.def_impl(escaped)
    mlir.register_lowering(primitive, escaped)
    return primitive


_read_p = label_primitive("read")
_resize_p = label_primitive("resize")
_change_p = label_primitive("change")
_derive_p = label_primitive("derive")
_strip_p = label_primitive("strip")
_attach_p = label_primitive("attach")
# Multiplies the unit of `x` by a power of a label. It is linear in `x`, so it serves as
# the derivative of `strip` and of `attach`.
_scale_p = label_primitive("scale")


def _as_result(unit: Units) -> Item:
    one = jnp.ones((), _LABEL_DTYPE)
    return one if unit is ONE else labelled(one, label_in(_as_scalar(unit)))


# These rules take `Any`, so that Quax also calls them when every operand is plain.
@quax.register(_read_p)
def _read_rule(*operands: Any, zeros: str, ndim: int) -> Item:
    """`zeros` says which function bound this, and so how zeros are labelled.

    It is "none" for `label_of`, "whole" for `label_or_zero`, "input" for
    `label_of_input` and "entries" for `label_beside`.
    """
    first = operands[0]
    is_free = zeros == "whole" or (zeros == "input" and not quax.is_value(first))
    if is_free and is_zero_fill(quax.known_fill(first)):
        return _as_result(_ZERO)
    unit = _first_unit(operands) if zeros == "none" else label_in(first)
    others = operands[1:] if zeros == "entries" else ()
    beside_mixed = any(type(from_scalar(x)) is Mixed for x in others)
    if beside_mixed and type(unit) is not Mixed and quax.known_fill(first) is None:
        unit = with_zeros(unit, quax.known_zeros(first))
    if type(unit) is Mixed:
        # `vmap` puts its axes first, and the units must not vary along them.
        check_fit(unit, unit.codes.shape[max(unit.codes.ndim - ndim, 0) :])
    return _as_result(unit)


@quax.register(_resize_p)
def _resize_rule(x: Any, label: Any) -> Item:
    given, wanted = label_in(x), from_scalar(label)
    if isinstance(given, Unit) and isinstance(wanted, Unit) and wanted.dimension:
        is_linear = given.multiplicative and wanted.multiplicative
        if is_linear and given.dimension == wanted.dimension and not given.is_negative:
            wanted = working_unit_for(wanted, given.size, guess_marks(given))
            if wanted.shift:
                wanted = marked(wanted, wanted.marks | {Exit((wanted.shown,))})
    return _as_result(wanted)


@quax.register(_change_p)
def _change_rule(label: Any, *, change: Callable[[Units], Units]) -> Item:
    return _as_result(change(from_scalar(label)))


@quax.register(_derive_p)
def _derive_rule(*labels: Any, powers: Sequence[int | Fraction], trailing: int) -> Item:
    return _as_result(_derived_unit(list(map(from_scalar, labels)), powers, trailing))


@quax.register(_strip_p)
def _strip_rule(x: Any, label: Any, *, what: str, explicit: bool) -> Item:
    return _strip(x, from_scalar(label), what, explicit)


@quax.register(_attach_p)
def _attach_rule(numbers: Any, label: Any, *, what: str) -> Item:
    return _attach(numbers, from_scalar(label), what)


@quax.register(_scale_p)
def _scale_rule(x: Any, label: Any, *, power: int) -> Item:
    # A zero has no unit to give or take, but its derivative may have one of its own.
    unit = mapped(lambda u: u or ONE, _derived_unit([from_scalar(label)], [power], 0))
    shape, aval = entries_of(unit).codes.shape, quax.typeof(x)
    shape = (1,) * (aval.ndim - len(shape)) + shape if shape else ()
    one = labelled(np.ones(shape, aval.dtype), mark_zeros_untrusted(unit))
    return x if unit is ONE else quax.apply(lax.mul, x, one)


def _no_tangent(
    primitive: Primitive, primals: Sequence[jax.Array], _: object, **params: object
) -> tuple[jax.Array, ad.Zero]:
    out = primitive.bind(*primals, **params)
    return out, ad.Zero(jax.typeof(out).to_tangent_aval())


def _batch_label(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: object,
) -> tuple[jax.Array, None]:
    operands = [
        x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes)
    ]
    return primitive.bind(*operands, **params), None


def _batch_array(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: object,
) -> tuple[jax.Array, int | None]:
    (x, label), axis = operands, axes[0]
    if axes[1] is not None:
        label = _read_p.bind(label, zeros="none", ndim=0)
    x = x if axis is None else jnp.moveaxis(x, axis, 0)
    return primitive.bind(x, label, **params), None if axis is None else 0


for _p in (_change_p, _read_p, _resize_p, _derive_p):
    _p.def_abstract_eval(lambda *_, **__: jax.core.ShapedArray((), _LABEL_DTYPE))
    ad.primitive_jvps[_p] = functools.partial(_no_tangent, _p)
    batching.primitive_batchers[_p] = functools.partial(_batch_label, _p)
for _p in (_strip_p, _attach_p, _scale_p):
    _p.def_abstract_eval(lambda x, label, **_: x)
    batching.primitive_batchers[_p] = functools.partial(_batch_array, _p)

# The tangent of a length need not be a length: it depends on what we differentiate with
# respect to. So `strip` divides a tangent by the unit, where it converts a primal.
ad.defjvp(_strip_p, lambda dx, x, label, **_: _scale_p.bind(dx, label, power=-1), None)
ad.defjvp(_attach_p, lambda dx, x, label, **_: _scale_p.bind(dx, label, power=1), None)
ad.defjvp(_scale_p, lambda dx, x, label, **p: _scale_p.bind(dx, label, **p), None)
ad.primitive_transposes[_scale_p] = lambda ct, x, label, **p: [
    ct if type(ct) is ad.Zero else _scale_p.bind(ct, label, **p),
    None,
]
