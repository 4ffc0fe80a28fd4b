"""Arithmetic outside `quaxify` that needs no trace, and so costs little over JAX's.

Each shortcut takes two magnitudes and their units. It gives the magnitude and unit
that the rules would, or None to leave an unusual case to them.
"""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ._algebra import label_of_product, log2, meeting
from ._conversion import converted, rescaled
from ._mixed import Units, units_of
from ._unit import ONE, Unit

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
    unit, factor = label_of_product(a, b**power)
    return rescaled(op(x, y), factor), unit


def _is_ordinary(magnitude: Any, unit: Unit) -> bool:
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


def warn_of_large_factor(kind: str, a: Units, b: Units, out: Any) -> None:
    """Warn if an operator has moved a narrow magnitude far from the sizes typed.

    `kind` is "sum", "product" or "quotient".
    """
    if abs(bits := _largest_factor(kind, a, b)) <= 32:
        return
    if jnp.issubdtype(dtype := out.dtype, jnp.inexact) and jnp.finfo(dtype).bits < 64:
        warnings.warn(
            f"This {kind} of {a} and {b} multiplies a {dtype} magnitude by about "
            f"1e{bits * 0.30103:+.0f}, so a later power of it may overflow or become "
            "zero. Put the whole calculation in one function under `quax.quaxify`, "
            "which puts the factor off; or convert the operands to units of like size "
            "with `.to`; or set `jax.config.update('jax_enable_x64', True)`.",
            RuntimeWarning,
            stacklevel=3,
        )


@functools.lru_cache(1024)
def _largest_factor(kind: str, a: Units, b: Units) -> float:
    def bits(u: Unit, v: Unit) -> float:
        if kind == "sum":
            shown = meeting(frozenset((u, v)), "sum").shown
            return log2(max(abs(u.scale), abs(v.scale)) / shown.scale)
        unit, factor = label_of_product(u, v**-1 if kind == "quotient" else v)
        return log2(factor * (unit.scale if unit.is_number else 1))

    pairs = [(u, v) for u in units_of(a) for v in units_of(b)]
    pairs = [(u, v) for u, v in pairs if u.multiplicative and v.multiplicative]
    sizes = [
        bits(u, v) for u, v in pairs if kind != "sum" or u.dimension == v.dimension
    ]
    return max(sizes, key=abs, default=0)
