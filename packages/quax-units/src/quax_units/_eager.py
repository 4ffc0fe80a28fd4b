"""Arithmetic outside `quaxify` that needs no trace, and so costs little over JAX's.

Each shortcut takes two magnitudes and their units. It gives the magnitude and unit
that the rules would, or None to leave an unusual case to them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax

from ._conversion import converted, rescaled
from ._unit import ONE, Unit, product

Shortcut = Callable[[Any, Unit, Any, Unit], tuple[Any, Unit] | None]


def _sum(op: Any, x: Any, a: Unit, y: Any, b: Unit) -> tuple[Any, Unit] | None:
    if not (_is_ordinary(x, a) and _is_ordinary(y, b) and a.dimension == b.dimension):
        return None
    if a is b:
        return op(x, y), a
    if x.dtype != y.dtype:
        return None  # They must be promoted before they are converted.
    unit = a if a.preference < b.preference else b
    return op(converted(x, a, unit), converted(y, b, unit)), unit


def _product(
    op: Any, power: int, x: Any, a: Unit, y: Any, b: Unit
) -> tuple[Any, Unit] | None:
    if not _is_ordinary(x, a):
        return None
    if b is ONE:
        # An angle times a literal may be a `deg2rad`, which the rule refuses.
        plain = isinstance(y, jax.Array) or type(y) in (int, float)
        return (op(x, y), a) if plain and not a.has_angle else None
    if not _is_ordinary(y, b):
        return None
    unit, factor = product(a, b**power)
    return rescaled(op(x, y), factor), unit


def _is_ordinary(magnitude: Any, unit: Unit) -> bool:
    return (
        type(unit) is Unit
        and unit.multiplicative
        and not unit.is_number
        and isinstance(magnitude, jax.Array)
    )


add: Shortcut = functools.partial(_sum, operator.add)
subtract: Shortcut = functools.partial(_sum, operator.sub)
multiply: Shortcut = functools.partial(_product, operator.mul, 1)
divide: Shortcut = functools.partial(_product, operator.truediv, -1)
