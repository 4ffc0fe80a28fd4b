"""Reading, removing and attaching units, on either side of `quaxify`.

Inside quaxified code a Quantity is disguised, and within a loop's body its unit is
not yet decided. There a `Label` is a scalar that stands for the unit, and
primitives do the work once the trace reaches them. Elsewhere it is the unit itself.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import quax

from . import _errors
from ._quantity import Quantity, labelled, magnitude_in, unit_in
from ._registry import UnitLike, as_unit
from ._rules.products import product_result
from ._rules.table import number
from ._unit import ONE, Atom, Unit, unit_from

Label = Unit | jax.Array

_ANY_QUANTITY = labelled(None, ONE)
# An integer, so that nothing differentiates or integrates a label.
_LABEL_DTYPE = np.dtype(np.int8)
# The label of a literal zero, which fits any unit.
_ZERO = unit_from([(Atom("zero", "0", 1.0, (("zero", Fraction(1)),)), Fraction(1))])


def magnitude(x: Any, units: UnitLike) -> Any:
    """The numbers of `x` in the given units: `.m_as` for quaxified code.

    It also works outside `quax.quaxify`. A plain array counts as dimensionless.

    Raises:
        pint.DimensionalityError: If the units measure something else.

    Examples:
        >>> import quax
        >>> from quax_units import Quantity, magnitude
        >>> float(quax.quaxify(lambda x: magnitude(x, "m"))(Quantity(2, "km")))
        2000.0
    """
    x = _checked(x)
    out = strip(x, as_unit(units, like=unit_in(x)), "the argument of `magnitude`")
    return out if isinstance(out, quax.Value) else jnp.asarray(out)


def convert(x: Any, units: UnitLike) -> Any:
    """The same physical value in other units: `.to` for quaxified code.

    It also works outside `quax.quaxify`. A plain array counts as dimensionless.

    Raises:
        pint.DimensionalityError: If the units measure something else.

    Examples:
        >>> import quax
        >>> from quax_units import Quantity, convert
        >>> quax.quaxify(lambda x: convert(x, "m"))(Quantity(2, "km"))
        Quantity(2000., 'm')
    """
    x = _checked(x)
    unit = as_unit(units, like=unit_in(x))
    numbers = strip(x, unit, "the argument of `convert`")
    numbers = numbers if isinstance(numbers, quax.Value) else jnp.asarray(numbers)
    if is_quaxified():
        return _attach_p.bind(quax.lift(numbers), _scalar(unit))
    return labelled(numbers, unit)


def _checked(x: Any) -> Any:
    return x if isinstance(x, quax.Value | jax.Array | float | int) else Quantity(x)


def is_quaxified() -> bool:
    """Whether an array here may be a Quantity in disguise."""
    return quax.is_lifting(_ANY_QUANTITY)


def _may_hide(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_quaxified()


def label_of(*candidates: Any) -> Label:
    """The unit of the first of these that has one."""
    if any(map(_may_hide, candidates)):
        operands = quax.lift(candidates)
        return _label_p.bind(*operands, powers="first", dtype=_LABEL_DTYPE)
    return _first_unit(candidates)


def label_or_zero(x: Any) -> Label:
    """In quaxified code: like `label_of`, but a literal zero is attached as one."""
    return _label_p.bind(quax.lift(x), powers="zero", dtype=_LABEL_DTYPE)


def settled(label: Any) -> Label:
    """A label, as the unit itself if it has left the quaxified code that made it."""
    return label if isinstance(label, Unit) or _may_hide(label) else unit_in(label)


def derived(*factors: tuple[Label, int | Fraction]) -> Label:
    """A product of powers of differences in these units, such as that of a rate."""
    labels, powers = [settled(label) for label, _ in factors], [p for _, p in factors]
    units = [label for label in labels if isinstance(label, Unit)]
    if len(units) == len(labels):
        return _derived_unit(units, powers)
    return _label_p.bind(
        *map(_scalar, labels), powers=tuple(powers), dtype=_LABEL_DTYPE
    )


def strip(x: Any, label: Label, what: str) -> Any:
    """The magnitude of `x` in a unit. `what` names it in errors."""
    label = settled(label)
    if not isinstance(x, quax.Value) and not jnp.issubdtype(
        jnp.result_type(x), jnp.inexact
    ):
        x = float(x) if isinstance(x, int) else jnp.asarray(x, float)
    if isinstance(label, Unit) and (isinstance(x, Quantity) or not is_quaxified()):
        return magnitude_in(x, label, what)
    return _strip_p.bind(quax.lift(x), _scalar(label), what=what)


def attach(numbers: Any, label: Label) -> Any:
    """A magnitude with a unit put on it; with no unit, it stays as it is."""
    label = settled(label)
    if isinstance(label, Unit) and not _may_hide(numbers):
        return _attach(numbers, label)
    return _attach_p.bind(quax.lift(numbers), _scalar(label))


def attach_ratio(numbers: Any, above: Label, below: Label) -> Any:
    """Label a derivative. Like any result, it is plain if it has no unit left."""
    if isinstance(above, Unit) and isinstance(below, Unit):
        units = _derived_unit([above], [1]), _derived_unit([below], [-1])
        return product_result(numbers, *units)
    return attach(numbers, derived((above, 1))) / _one(_scalar(below), numbers.dtype)


def _first_unit(candidates: Sequence[Any]) -> Unit:
    return next((u for u in map(unit_in, candidates) if u is not ONE), ONE)


def _derived_unit(units: Sequence[Unit], powers: Sequence[int | Fraction]) -> Unit:
    total = ONE
    for unit, power in zip(units, powers):
        if not unit.difference.multiplicative:
            raise _errors.not_multiplicative("a derivative", unit)
        total *= unit.difference**power
    return total


def _attach(numbers: Any, unit: Unit) -> Any:
    if unit is _ZERO:
        return quax.quaxify(jnp.zeros_like)(numbers)
    numbers = number(numbers, "a conversion")
    return numbers if unit is ONE else labelled(numbers, unit)


def _scalar(label: Label) -> Any:
    if isinstance(label, Unit):
        return quax.lift(labelled(np.ones((), _LABEL_DTYPE), label))
    return label


def _one(scalar: Any, dtype: Any) -> Any:
    """A difference of 1 in the unit that a label's scalar stands for."""
    return _label_p.bind(scalar, powers=(1,), dtype=np.dtype(dtype))


def _primitive(name: str) -> Primitive:
    def escaped(*_: Any, **__: Any) -> Any:
        raise RuntimeError(
            "A function that converts units was traced inside `quax.quaxify` and is "
            "now run outside it, where the units are unknown. Run it inside."
        )

    primitive = Primitive(f"quax_units_{name}")
    primitive.def_impl(escaped)
    mlir.register_lowering(primitive, escaped)
    return primitive


_label_p = _primitive("label")
_strip_p = _primitive("strip")
_attach_p = _primitive("attach")

_label_p.def_abstract_eval(lambda *_, powers, dtype: jax.core.ShapedArray((), dtype))
_strip_p.def_abstract_eval(lambda x, label, *, what: x)
_attach_p.def_abstract_eval(lambda x, label: x)


# With no annotations, these rules see plain operands too.
@quax.register(_label_p)
def _label_rule(*operands: Any, powers: Any, dtype: Any) -> Any:
    if powers == "zero" and (quax.known_fill(operands[0]) or {1}) <= {0.0, math.nan}:
        unit = _ZERO
    elif isinstance(powers, str):
        unit = _first_unit(operands)
    else:
        unit = _derived_unit(list(map(unit_in, operands)), powers)
    one = jnp.ones((), dtype)
    return one if unit is ONE else labelled(one, unit)


@quax.register(_strip_p)
def _strip_rule(x: Any, label: Any, *, what: str) -> Any:
    return magnitude_in(x, unit_in(label), what)


@quax.register(_attach_p)
def _attach_rule(numbers: Any, label: Any) -> Any:
    return _attach(numbers, unit_in(label))


def _label_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    out = _label_p.bind(*primals, **params)
    return out, ad.Zero(jax.typeof(out).to_tangent_aval())


# A tangent is scaled and never checked: its unit depends on what is differentiated.
ad.primitive_jvps[_label_p] = _label_jvp
ad.defjvp(_strip_p, lambda dx, x, label, what: dx / _one(label, dx.dtype), None)
ad.defjvp(_attach_p, lambda dx, x, label: dx * _one(label, dx.dtype), None)


def _batch(primitive: Primitive, operands: Any, axes: Any, **params: Any) -> Any:
    if primitive is _label_p:
        return primitive.bind(*operands, **params), None
    x, label = operands
    if axes[1] is not None:
        label = _label_p.bind(label, powers="first", dtype=_LABEL_DTYPE)
    return primitive.bind(x, label, **params), axes[0]


for _p in (_label_p, _strip_p, _attach_p):
    batching.primitive_batchers[_p] = functools.partial(_batch, _p)
