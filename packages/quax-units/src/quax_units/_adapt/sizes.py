"""Typical sizes, by which a solver's unknowns and results become plain numbers."""

import functools
import operator
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching

import quax

from .._convert.conversion import converted
from .._quantity.value import is_quaxified
from .._unit.mixed import Units, each, mapped, units_of
from .._unit.token import ONE
from .traced_labels import (
    Label,
    from_scalar,
    label_primitive,
    resolved,
    scalar_for,
)


def without_zeros(sizes: Any, label: Label, name: str) -> Any:
    """Replace each zero among some typical sizes, since we will divide by them.

    It takes the largest size of the same dimension in the array. Failing that, a
    dimensionless entry takes 1, and any other is an error.
    """
    sizes, label = lax.stop_gradient(sizes), resolved(label)
    if is_quaxified():
        sizes = _replace_zeros_p.bind(sizes, scalar_for(label), ndim=jnp.ndim(sizes))
    else:
        sizes = _replace_zeros(sizes, label, jnp.ndim(sizes))  # pyright: ignore[reportArgumentType]
    message = f"{name} starts at zero, so its size is unknown. Give it in `scales`."
    return checked(sizes, message)


def checked(sizes: Any, message: str) -> Any:
    """Raise, now or when the program runs, unless sizes are positive and finite."""
    is_bad = ~(jnp.isfinite(sizes) & (sizes > 0)).all()
    if isinstance(is_bad, jax.core.Tracer):
        return eqx.error_if(sizes, is_bad, message)
    if is_bad:
        raise ValueError(message)
    return sizes


def _replace_zeros(sizes: Any, label: Units, ndim: int) -> Any:
    axes = tuple(range(-ndim, 0))
    first = {unit.dimension: unit for unit in units_of(label)[::-1]} | {(): ONE}
    common = mapped(lambda unit: unit and first[unit.dimension], label)
    alike, others = converted(sizes, label, common), jnp.ones_like(sizes)
    for unit in first.values():
        mask = each(functools.partial(operator.is_, unit), common).array(bool)
        mask = np.broadcast_to(mask, sizes.shape)
        largest = jnp.max(alike, axes, keepdims=True, where=mask, initial=0)
        largest = jnp.where(largest == 0, 1, largest) if unit is ONE else largest
        others = jnp.where(mask, largest, others)
    return jnp.where(sizes == 0, converted(others, common, label), sizes)


_replace_zeros_p = label_primitive("replace_zeros")
_replace_zeros_p.def_abstract_eval(lambda sizes, label, *, ndim: sizes)
batching.primitive_batchers[_replace_zeros_p] = lambda operands, axes, *, ndim: (
    _replace_zeros_p.bind(
        jnp.moveaxis(operands[0], axes[0], 0), operands[1], ndim=ndim
    ),
    0,
)


@quax.register(_replace_zeros_p)
def _replace_zeros_rule(sizes: Any, label: Any, *, ndim: int) -> Any:
    return _replace_zeros(quax.materialise(sizes), from_scalar(label), ndim)
