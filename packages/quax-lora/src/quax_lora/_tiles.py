"""Multiplying by a large quantised weight, decoding a tile of it at a time."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

import quax

from ._base.types import Params
from ._base.value import replace, training_dtype
from ._quantised import BLOCK, QuantisedArray, block_axis, decode

# Entries in a tile. A weight of no more than two tiles is decoded whole.
TILE = 2**21


def tiled_dot(
    q: QuantisedArray, x: jax.Array, side: int, params: Params
) -> jax.Array | None:
    """`dot_general` with `q` as operand number `side`, or None if it has no tiles.

    The loop's body is checkpointed, so the backward pass is a loop over tiles too.
    """
    aval, order = quax.typeof(q), _stored_axes(q)
    summed, batch = params["dimension_numbers"]
    axes = [axis for axis in range(aval.ndim) if axis not in batch[side]]
    if aval.size <= 2 * TILE or not axes or order is None or _is_sharded(q.codes, x):
        return None
    axis = max(axes, key=aval.shape.__getitem__)
    length = aval.shape[axis]
    width = max(1, TILE * length // aval.size // BLOCK) * BLOCK
    count = (length - 1) // width  # The last tile is apart, and may be narrower.
    if count < 2:
        return None

    avals = (jax.typeof(x), aval) if side else (aval, jax.typeof(x))
    out, _ = lax.dot_general_p.abstract_eval(*avals, **params)
    if not all(jnp.issubdtype(y.dtype, jnp.inexact) for y in (x, out)):
        return None
    x_axis = dict(zip(summed[side], summed[1 - side])).get(axis)
    if x_axis is not None:
        params = params | {"preferred_element_type": training_dtype(out.dtype)}
    # The gradient of `x` is a sum over the tiles, too long for half precision.
    wide = x.astype(training_dtype(x.dtype))

    def product(start: int | jax.Array, size: int) -> jax.Array:
        weight = decode(_tile(q, order[axis], start, size))
        part = wide if x_axis is None else _slice(wide, x_axis, start, size)
        part = part.astype(x.dtype)
        operands = (part, weight) if side else (weight, part)
        return lax.dot_general_p.bind(*operands, **params)

    inner = jax.checkpoint(lambda start: product(start, width), prevent_cse=False)
    last = jax.checkpoint(lambda: product(count * width, length - count * width))()
    starts = width * lax.iota(jnp.int32, count)
    if x_axis is not None:
        total, _ = lax.scan(lambda total, at: (total + inner(at), None), last, starts)
        return total.astype(out.dtype)
    free = [other for other in axes if other not in summed[side]]
    first_free = out.ndim - len(free) if side else len(batch[side])
    return _joined(inner, starts, last, first_free + free.index(axis))


def _joined(
    product: Callable[..., jax.Array], starts: jax.Array, last: jax.Array, axis: int
) -> jax.Array:
    """The product for each of `starts`, and then `last`, end to end along an axis."""
    pieces = jnp.moveaxis(lax.map(product, starts), 0, axis)
    return lax.concatenate([lax.collapse(pieces, axis, axis + 2), last], axis)


def _stored_axes(q: QuantisedArray) -> list[int] | None:
    """The axis of the codes for each axis of `q`, if nothing pending mixes them."""
    order = list(range(q.codes.ndim))
    for primitive, params in q.pending:
        if primitive is lax.transpose_p:
            order = [order[axis] for axis in dict(params)["permutation"]]
        elif primitive is not lax.convert_element_type_p:
            return None
    return order


def _is_sharded(*arrays: jax.Array) -> bool:
    """Whether they may be split between devices, so that a tile would be gathered."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return any(
        math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
        > 1
        for mesh in meshes
    )


def _slice(x: jax.Array, axis: int, start: int | jax.Array, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _tile(
    q: QuantisedArray, axis: int, start: int | jax.Array, size: int
) -> QuantisedArray:
    """`size` entries along an axis of the codes. `start` is a multiple of `BLOCK`."""
    along_blocks = axis == block_axis(q)

    def cut(x: jax.Array, entries_each: int) -> jax.Array:
        step = entries_each if along_blocks else 1
        return _slice(x, axis, start // step, -(-size // step))

    return replace(
        q,
        codes=cut(q.codes, 2 if q.format == "nf4" else 1),
        scales=cut(q.scales, BLOCK),
        length=size if along_blocks else q.length,
    )
