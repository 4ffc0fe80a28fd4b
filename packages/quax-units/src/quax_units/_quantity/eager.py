"""Arithmetic outside `quaxify` that needs no trace, and so costs little over JAX's.

Each shortcut takes two magnitudes and their units. It gives the magnitude and unit
that the rules would, or None to leave an unusual case to them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import jax

from .._convert.conversion import converted, rescaled
from .._convert.overflow import is_suspect, is_traced_constant
from .._types import Magnitude
from .._unit.algebra import bits_between, label_of_product, log2
from .._unit.limits import affordable, is_narrow
from .._unit.mixed import Units
from .._unit.token import ONE, Unit

Shortcut = Callable[[Any, Units, Any, Units], tuple[Magnitude, Unit] | None]


def _sum(
    op: Callable[..., jax.Array], x: Any, a: Units, y: Any, b: Units
) -> tuple[Magnitude, Unit] | None:
    if not (_is_ordinary(a, x) and _is_ordinary(b, y) and a.roots == b.roots):
        return None
    if a is b:
        return op(x, y), a
    if x.dtype != y.dtype:
        return None  # They must be promoted before they are converted.
    if abs(bits_between(a, b)) > affordable(x.dtype):
        return None
    unit = a if a.preference < b.preference else b
    out = op(converted(x, a, unit), converted(y, b, unit))
    return None if is_suspect(out) else (out, unit)


def _product(
    op: Callable[..., jax.Array], power: int, x: Any, a: Units, y: Any, b: Units
) -> tuple[Magnitude, Unit] | None:
    if not _is_ordinary(a, x):
        return None
    if b is ONE:
        # An angle times a literal may be a `deg2rad`, which the rule refuses.
        is_plain = isinstance(y, jax.Array) or type(y) in (int, float)
        if not is_plain or a.has_angle:
            return None
        out = op(x, y)
        return None if is_traced_constant(out, x, y) else (out, a)
    if not _is_ordinary(b, y) or is_narrow(x.dtype):
        return None
    unit, factor = label_of_product(a, b**power)
    if unit.is_number:
        unit, factor = ONE, factor * unit.scale
    if factor != 1 and abs(log2(factor)) > affordable(x.dtype):
        return None
    out = rescaled(op(x, y), factor)
    return None if is_traced_constant(out, x, y) or is_suspect(out) else (out, unit)


def _is_ordinary(unit: Units, magnitude: object) -> TypeGuard[Unit]:
    return (
        type(unit) is Unit
        and unit.multiplicative
        and not unit.is_negative
        and not unit.is_number
        and isinstance(magnitude, jax.Array)
    )


add: Shortcut = functools.partial(_sum, operator.add)
subtract: Shortcut = functools.partial(_sum, operator.sub)
multiply: Shortcut = functools.partial(_product, operator.mul, 1)
divide: Shortcut = functools.partial(_product, operator.truediv, -1)
