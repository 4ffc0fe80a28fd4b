"""`merge`: a model with plain weights that include the update."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

import quax

from .._adapter import Adapter, root_of, with_root
from .._array import LoraArray, dense
from .._base.types import ModelT, T, Weight
from .._base.value import refuse_if, replace, training_dtype
from .._model.disguised import on_value
from .._quantised import QuantisedArray
from .._trainable import TokenArray
from .partition import map_tensors
from .ties import identity, retied

# The share of the update, in the Frobenius norm, that rounding may lose.
_TOLERATED_LOSS = 0.1
# An update below this share of its weight is float32's own noise, as DoRA's and
# PiSSA's are before training.
_NOISE = 1e-5
_REMEDY = (
    "Pass dtype=jnp.float32, or the weights' own `dtype` to accept the loss, or keep "
    "the adapter apart."
)


@quax.sees_leaves
def merge(model: ModelT, *, dtype: DTypeLike | None = None) -> ModelT:
    """The model with plain weights that include the update, to run without Quax.

    Each weight is summed in float32 at least, and rounded once. Quantised weights are
    decoded. It works inside `quaxify` too.

    Args:
        model: An adapted model.
        dtype: The type of every floating-point tensor in the result. By default each
            keeps its own.

    Raises:
        ValueError: If no `dtype` is given, and rounding would lose more than a tenth
            of an adapter's update, as bfloat16 does with a small one. Under `jit` the
            error comes when the program runs. LoftQ in 16 bits always needs `dtype`.
    """
    check_dtype(dtype)
    results, losses = {}, []

    def merge_tensor(x: Any) -> Any:
        if not isinstance(x, Adapter | QuantisedArray):
            if dtype is None:
                return on_value(_merged_alone, x)
            return on_value(merged, x.astype(dtype)) if _is_float(x) else x
        if (key := identity(x)) not in results:  # Tied tensors stay one array.
            results[key] = merged(x, dtype)
            losses.append(rounding_loss(x) if dtype is None else {})
        return results[key]

    result = retied(model, then=lambda x: map_tensors(merge_tensor, x))
    return unless_lost(result, losses)


def _merged_alone(x: Weight) -> Weight:
    return unless_lost(merged(x), [rounding_loss(x)])


def _is_float(x: Any) -> bool:
    is_array = eqx.is_array(x) or isinstance(x, quax.Operators)
    return is_array and jnp.issubdtype(x.dtype, jnp.floating)


def check_dtype(dtype: DTypeLike | None) -> None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"`dtype` must be a floating-point type, got {dtype!r}.")


def merged(x: Weight, dtype: DTypeLike | None = None) -> Weight:
    """One of our Values as an array, with no check. Anything else stays as it is."""
    if not isinstance(x, Adapter | QuantisedArray):
        return x
    own = x.aval().dtype  # Refuses half of a partitioned model.
    if isinstance(x, LoraArray):
        x = replace(x, seed=None)
    if isinstance(x, Adapter) and training_dtype(own) != own:
        # Adapters on one another are then rounded once too.
        root = dense(root_of(x))
        x = with_root(x, root.astype(training_dtype(own)))
    return dense(x).astype(own if dtype is None else dtype)


def rounding_loss(x: Weight) -> dict[int, jax.Array]:
    """For LoRA in a narrow type: the squared norms of the loss and of the update.

    They are given for each adapter, by its level, so that a large one hides no other.
    """
    while isinstance(x, TokenArray):
        x = x.base
    if not isinstance(x, LoraArray) or x.dtype.itemsize >= 4:
        return {}
    after = _in_float32(x)
    # XLA may drop a cast that is followed by its inverse, but never this.
    info = jnp.finfo(x.dtype)
    rounded = jax.lax.reduce_precision(after, max(info.nexp, 6), info.nmant)
    lost, losses = jnp.sum((rounded - after) ** 2), {}
    while isinstance(x, LoraArray | TokenArray):
        base = _in_float32(x.base)
        if isinstance(x, LoraArray):
            _check_measurable(x)
            before = base
            if x.gain is not None:  # A multiple of the base is no update.
                before = _in_float32(replace(x, base=base, scale=0.0))
            update = jnp.sum((after - before) ** 2)
            is_noise = update <= _NOISE**2 * jnp.sum(before**2)
            losses[x.level] = jnp.where(is_noise, 0, jnp.stack([lost, update]))
        x, after = x.base, base
    return losses


def _in_float32(x: Weight) -> jax.Array:
    array = quax.materialise(merged(x, jnp.float32))
    return jax.lax.stop_gradient(array).astype(jnp.float32)


def _check_measurable(x: LoraArray) -> None:
    if x.loftq:
        raise ValueError(
            "LoftQ's factors hold what they have learnt together with a larger "
            f"correction, so we cannot tell how much of it rounding to {x.dtype} "
            f"loses. {_REMEDY}"
        )


def unless_lost(result: T, losses: Sequence[dict[int, jax.Array]]) -> T:
    """`result`, unless these results of `rounding_loss` add up to too much."""
    by_level = collections.defaultdict(list)
    for own in losses:
        for level, loss in own.items():
            by_level[level].append(loss)
    remedy = f"of the update, which is small beside the weights. {_REMEDY}"
    for known in by_level.values():
        if any(isinstance(x, Tracer) for x in known):
            lost, update = sum(known, jnp.zeros(2, jnp.float32))
            message = f"Rounding the merged weights loses over a tenth {remedy}"
            result = refuse_if(result, lost > _TOLERATED_LOSS**2 * update, message)
            continue
        lost, update = np.sum([np.asarray(x, float) for x in known], axis=0)
        if lost > _TOLERATED_LOSS**2 * update:
            share = min(1, math.sqrt(lost / update))
            raise ValueError(f"Rounding the merged weights loses {share:.0%} {remedy}")
    return result
