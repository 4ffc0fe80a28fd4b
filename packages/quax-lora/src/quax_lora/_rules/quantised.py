"""Rules for a QuantisedArray, which is decoded only for the moment of its use."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._base.types import ParamItems, Params
from .._base.value import replace
from .._quantised import QuantisedArray, block_axis, decode
from .._tiles import tiled_dot
from .ragged import ragged_dot_p


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _product(
    primitive: Primitive,
    params: ParamItems,
    side: int,
    q: QuantisedArray,
    x: jax.Array,
    *rest: ArrayLike,
) -> jax.Array:
    """A product whose operand number `side` is `q`, decoded anew for the gradient."""
    if primitive is lax.dot_general_p:
        tiled = tiled_dot(q, x, side, dict(params))
        if tiled is not None:
            return tiled

    @jax.checkpoint
    def product(q: QuantisedArray, x: jax.Array) -> jax.Array:
        operands = (x, decode(q)) if side else (decode(q), x)
        return primitive.bind(*operands, *rest, **dict(params))

    if jax.default_backend() != "cpu":
        return product(q, x)
    # XLA's CPU compiler would decode every weight at the start and keep them all. It
    # moves nothing out of a conditional whose choice it cannot foresee.
    return lax.cond(jnp.min(q.scales) >= 0, product, product, q, x)


@quax.register(lax.dot_general_p)
def weight_on_right(x: ArrayLike, q: QuantisedArray, **params: Any) -> jax.Array:
    return _product(lax.dot_general_p, tuple(params.items()), 1, q, x)


@quax.register(lax.dot_general_p)
def weight_on_left(q: QuantisedArray, x: ArrayLike, **params: Any) -> jax.Array:
    return _product(lax.dot_general_p, tuple(params.items()), 0, q, x)


@quax.register(lax.conv_general_dilated_p)
def convolve(x: ArrayLike, q: QuantisedArray, **params: Any) -> jax.Array:
    return _product(lax.conv_general_dilated_p, tuple(params.items()), 1, q, x)


@quax.register(ragged_dot_p)
def ragged_dot(
    x: ArrayLike, q: QuantisedArray, sizes: ArrayLike, **params: Any
) -> jax.Array:
    return _product(ragged_dot_p, tuple(params.items()), 1, q, x, sizes)


def _deferred(
    q: QuantisedArray, primitive: Primitive, params: Params
) -> QuantisedArray:
    return replace(q, pending=(*q.pending, (primitive, tuple(params.items()))))


def _on_leaves(
    q: QuantisedArray, op: Callable[..., jax.Array], axis: int
) -> QuantisedArray:
    """Apply `op` to the codes and scales, after which blocks run along `axis`."""
    codes = op(q.codes)
    return replace(q, codes=codes, scales=op(q.scales), axis=axis - codes.ndim)


def _with(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


@quax.register(lax.convert_element_type_p)
def cast(q: QuantisedArray, **params: Any) -> QuantisedArray | NotImplementedType:
    if not jnp.issubdtype(params["new_dtype"], jnp.inexact):
        return NotImplemented
    # Decoding straight to the new type must not skip a rounding to the old one.
    if q.pending or q.decoded_dtype != q.scales.dtype or params["weak_type"]:
        return _deferred(q, lax.convert_element_type_p, params)
    return replace(q, decoded_dtype=params["new_dtype"])


@quax.register(lax.transpose_p)
def transpose(q: QuantisedArray, **params: Any) -> QuantisedArray:
    order = params["permutation"]
    # A product absorbs a deferred transpose, but a stack must stay fit for `scan`.
    if q.pending or len(order) == 2:
        return _deferred(q, lax.transpose_p, params)
    return _on_leaves(q, lambda x: lax.transpose(x, order), order.index(block_axis(q)))


@quax.register(lax.squeeze_p)
def squeeze(q: QuantisedArray, **params: Any) -> QuantisedArray:
    axis, gone = block_axis(q), params["dimensions"]
    if q.pending or axis in gone:
        return _deferred(q, lax.squeeze_p, params)
    new_axis = axis - sum(other < axis for other in gone)
    return _on_leaves(q, lambda x: lax.squeeze(x, gone), new_axis)


@quax.register(lax.slice_p)
def static_slice(q: QuantisedArray, **params: Any) -> QuantisedArray:
    axis = block_axis(q)
    starts, limits = params["start_indices"], params["limit_indices"]
    if q.pending or params["strides"] or limits[axis] - starts[axis] != q.length:
        return _deferred(q, lax.slice_p, params)
    cut = lambda x: lax.slice(x, starts, _with(limits, axis, x.shape[axis]))
    return _on_leaves(q, cut, axis)


@quax.register(lax.dynamic_slice_p)
def dynamic_slice(
    q: QuantisedArray, *starts: ArrayLike, **params: Any
) -> QuantisedArray | jax.Array:
    axis, sizes = block_axis(q), params["slice_sizes"]
    if q.pending or sizes[axis] != q.length:
        return lax.dynamic_slice_p.bind(decode(q), *starts, **params)

    def cut(x: jax.Array) -> jax.Array:
        whole_blocks = _with(sizes, axis, x.shape[axis])
        return lax.dynamic_slice(x, starts, whole_blocks, allow_negative_indices=False)

    return _on_leaves(q, cut, axis)


@quax.register(lax.gather_p)
def gather(q: QuantisedArray, indices: ArrayLike, **params: Any) -> jax.Array:
    """Decode only the rows that are looked up, where they hold whole blocks."""
    axis, numbers = block_axis(q), params["dimension_numbers"]
    sizes = params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if q.pending or sizes[axis] != q.length or axis in dropped:
        return lax.gather_p.bind(decode(q), indices, **params)

    def take(x: jax.Array, fill_value: float | None) -> jax.Array:
        changes: Params = {"slice_sizes": _with(sizes, axis, x.shape[axis])}
        if params["fill_value"] is not None:
            changes["fill_value"] = fill_value
        return lax.gather_p.bind(x, indices, **params | changes)

    # Out of bounds, the code for 1 times a scale of the fill value is the fill value.
    codes = take(q.codes, 127 if q.format == "int8" else 255)
    scales = take(q.scales, params["fill_value"])
    new_axis = numbers.offset_dims[axis - sum(other < axis for other in dropped)]
    return decode(replace(q, codes=codes, scales=scales, axis=new_axis - codes.ndim))


@quax.register(lax.reshape_p, lax.rev_p, lax.broadcast_in_dim_p)
def defer(q: QuantisedArray, *, primitive: Primitive, **params: Any) -> QuantisedArray:
    return _deferred(q, primitive, params)
