"""Keeping an optimiser off the initial factors of a `PissaArray`.

Checkpoints hold that start as two leaves, which weight decay shrinks like any others.
It leaves the ratio of their norms alone. So a trainable half moves length from
`start_a` to `start_b`, until that ratio tells the size of their product, and `combine`
undoes any decay from the leaves alone. So no template changes what a checkpoint means.

In a whole model, and in a half from 0.1.0, `start_b` is no longer than `start_a`. Such
leaves stand as they are.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ._adapter import Constant
from ._base.value import no_gradient, refuse_if, replace, training_dtype

# The ratio is `_RATIO * size ** (1 / _ROOT)`, which for any size that matters is
# above `_LEAST_RATIO`.
_RATIO, _ROOT, _LEAST_RATIO = 256, 4, 4
# How far the leaves may be from the pin: by our rounding, and by a long training's.
_ROUNDING, _DRIFT = 1e-5, 2e-2
_MOVED = (
    "PiSSA's `start_a` and `start_b` are not those that `partition` gave this half. If "
    "they come from a checkpoint, restore it into a half of the same base, or one from "
    "`jax.eval_shape`. If the optimiser adds noise, or decays the two unequally, mask "
    "them out, or train the whole model with `freeze`."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Pin:
    """PiSSA's start as static data, against which to check the leaves.

    It is empty, and equals any, if the start was traced.
    """

    start: tuple[Constant, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pin) and (
            not self.start or not other.start or self.start == other.start
        )

    def __hash__(self) -> int:
        return 0


def pinned(w: Any) -> Any:
    """A part of an adapter as an optimiser may have it."""
    if not _has_start(w):
        return w
    start, stacked = (w.start_a, w.start_b), len(w.batch_axes)
    a, b = no_gradient(start)
    pin = Pin(tuple(map(Constant, start)) if all(map(_is_at_hand, start)) else ())
    size = _norm(a, stacked) * _norm(b, stacked)
    ratio = _RATIO * size ** (1 / _ROOT)
    a, b = _with_norms(a, b, stacked, size, ratio, where=ratio > 2 * _LEAST_RATIO)
    return replace(w, start_a=a, start_b=b, pin=pin)


def _has_start(w: Any) -> bool:
    """Whether this is PiSSA, with arrays rather than a template's shapes."""
    return hasattr(w, "pin") and eqx.is_array(w.start_a)


def _is_at_hand(x: object) -> bool:
    if isinstance(x, jax.Array) and not isinstance(x, Tracer):
        return x.is_fully_addressable
    return isinstance(x, np.ndarray)


def unpinned(w: Any) -> Any:
    """The inverse of `pinned`, whatever weight decay did to the start meanwhile."""
    if not _has_start(w) or w.base is not None:
        return w
    a, b = no_gradient((w.start_a, w.start_b))
    stacked = len(w.batch_axes)
    ratio = _norm(b, stacked) / _norm(a, stacked)
    is_pinned = ratio > _LEAST_RATIO
    a, b = _with_norms(a, b, stacked, (ratio / _RATIO) ** _ROOT, 1, where=is_pinned)
    eps = float(jnp.finfo(a.dtype).eps)
    if [x.array.shape for x in w.pin.start] == [a.shape, b.shape]:
        exact = [jnp.asarray(x.array, a.dtype) for x in w.pin.start]
        size = _norm(exact[0], stacked) * _norm(exact[1], stacked)
        wanted = _with_norms(exact[0], exact[1], stacked, size, 1, where=is_pinned)
        errors = (
            _norm(x - y, stacked) / _norm(y, stacked) for x, y in zip((a, b), wanted)
        )
        error = jnp.where(is_pinned, jnp.maximum(*errors), 0)
        is_exact = is_pinned & (error < max(_ROUNDING, eps))
        a, b = (jnp.where(_along(is_exact, x), y, x) for x, y in zip((a, b), exact))
    else:
        error = jnp.where(is_pinned, _noise(a, b, stacked), 0)
    a = refuse_if(a, jnp.any(error > max(_DRIFT, 4 * eps)), _MOVED)
    return replace(w, start_a=a, start_b=b, pin=Pin())


def _noise(a: jax.Array, b: jax.Array, stacked: int) -> jax.Array:
    """The relative size of the noise that has left singular vectors not orthogonal."""
    lead, rank = a.shape[:stacked], a.shape[-1]
    rows = b.reshape(*lead, rank, -1)
    # Beyond the weight's own rank `b` is zero, and `a` is random.
    columns = jnp.where(rows.any(-1, keepdims=True), a.reshape(*lead, -1, rank).mT, 0)

    def skew(x: jax.Array) -> jax.Array:
        x = x.astype(training_dtype(x.dtype))
        products = jnp.triu(jnp.matmul(x, x.conj().mT, precision="highest"), 1)
        return _norm(products, stacked) / _norm(x, stacked) ** 2 * x.shape[-1] ** 0.5

    return jnp.maximum(skew(columns), skew(rows))


def _norm(x: jax.Array, stacked: int) -> jax.Array:
    """A factor's norm for each of the weights on its first `stacked` axes. Never 0."""
    axes = tuple(range(stacked, x.ndim))
    squares = jnp.abs(x.astype(training_dtype(x.dtype))) ** 2
    return jnp.maximum(jnp.sqrt(jnp.sum(squares, axes)), 1e-15)


def _along(each: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(each, range(each.ndim, x.ndim))


def _with_norms(
    a: jax.Array,
    b: jax.Array,
    stacked: int,
    size: jax.Array,
    ratio: float | jax.Array,
    where: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """`a` and `b`, scaled so that their norms have this product and this ratio."""

    def scaled(x: jax.Array, norm: jax.Array) -> jax.Array:
        factor = _along(jnp.where(where, norm / _norm(x, stacked), 1), x)
        with jax.numpy_dtype_promotion("standard"):
            return (x * factor).astype(x.dtype)

    return scaled(a, jnp.sqrt(size / ratio)), scaled(b, jnp.sqrt(size * ratio))
