"""Convolution with a LoraArray kernel: a thin convolution and a mixing of features."""

from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import quax

from .._array import RANK, LoraArray, compute_dtype, parts_of, resolve
from .._base.contract import Labelled
from .._base.masks import drop
from .._base.value import no_gradient


@quax.register(lax.conv_general_dilated_p)
def convolve(
    x: ArrayLike, w: LoraArray, **params: Any
) -> jax.Array | NotImplementedType:
    w = resolve(w)
    ndim = quax.typeof(w.base).ndim
    numbers = params["dimension_numbers"]
    out_axis, in_axis = numbers.rhs_spec[:2]
    parts = parts_of(w)
    spans = {
        name: {axis for axis, size in parts[name].sizes().items() if size > 1} - {RANK}
        for name in "ab"
    }
    # One factor must do nothing but mix the features along one axis.
    plans = [
        (mixer, kernel, axis)
        for mixer, kernel in (("b", "a"), ("a", "b"))
        for axis in (out_axis, in_axis)
        if spans[mixer] <= {axis} and axis not in spans[kernel]
    ]
    if not plans or (w.gain is not None and plans[0][0] != "b"):
        return NotImplemented
    mixer, kernel, axis = plans[0]
    # Grouping the batch, as only a kernel's gradient does, has no mixing of inputs.
    if axis == in_axis and params["batch_group_count"] > 1:
        return NotImplemented

    x = jnp.asarray(x)
    out_dtype = params["preferred_element_type"] or x.dtype
    dtype = compute_dtype(w, out_dtype)
    axes = (*range(ndim), RANK)
    mix = parts[mixer].astype(dtype).along(axes).reshape(-1, w.rank) * w.scale
    thin = jnp.swapaxes(parts[kernel].astype(dtype).along(axes), axis, -1)[..., 0]
    groups = params["feature_group_count"] * params["batch_group_count"]
    x_features, out_features = numbers.lhs_spec[1], numbers.out_spec[1]

    def conv(x: jax.Array, kernel: jax.Array, **changes: Any) -> jax.Array:
        return lax.conv_general_dilated(x, kernel, **params | changes)

    # Dropout goes on the side that `a` faces, so a transposed use has the same mask.
    a_faces_x = (mixer == "b") == (axis == out_axis)

    def dropout(x: jax.Array) -> jax.Array:
        if w.seed is None:
            return x
        order = tuple(range(ndim))
        return drop(Labelled(x, order), w, order, a_faces_x).array

    def gain(x: jax.Array, features: int, repeats: int = 1) -> jax.Array:
        assert w.gain is not None
        row = jnp.tile(w.gain.astype(dtype).ravel(), repeats)
        return x.astype(dtype) * Labelled(row, (features,)).along(range(ndim))

    gain_first = w.gain is not None and axis == in_axis
    if gain_first:
        x = gain(x, x_features, groups)
    if w.gain is None:
        result = quax.apply(conv, x, no_gradient(w.base))
    else:
        wide = lambda x, k: conv(x, k.astype(dtype), preferred_element_type=dtype)
        result = quax.apply(wide, x.astype(dtype), no_gradient(w.base))

    x = dropout(x.astype(dtype)) if a_faces_x else x.astype(dtype)
    options = {"preferred_element_type": None, "out_sharding": None}
    if axis == out_axis:
        middle = conv(x, jnp.concatenate([thin] * groups, axis), **options)
        mix = mix.reshape(groups, -1, w.rank).swapaxes(1, 2)
        update = _mix(middle, out_features, mix, params["precision"])
    else:
        mix = jnp.broadcast_to(mix, (groups, *mix.shape))
        update = conv(_mix(x, x_features, mix, params["precision"]), thin, **options)
    total = result.astype(dtype) + (update if a_faces_x else dropout(update))
    if w.gain is not None and not gain_first:
        total = gain(total, out_features)
    return total.astype(out_dtype)


def _mix(
    x: jax.Array, axis: int, matrices: jax.Array, precision: lax.PrecisionLike
) -> jax.Array:
    """Multiply each group of the features along `axis` by its own matrix."""
    x = jnp.moveaxis(x, axis, -1)
    groups, before, after = matrices.shape
    grouped = x.reshape(*x.shape[:-1], groups, before)
    mixed = jnp.einsum("...gi,gio->...go", grouped, matrices, precision=precision)
    return jnp.moveaxis(mixed.reshape(*x.shape[:-1], groups * after), -1, axis)
