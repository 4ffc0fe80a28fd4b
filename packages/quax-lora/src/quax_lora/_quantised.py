"""`QuantisedArray`: a frozen weight in 8 or 4 bits an entry."""

import functools
from types import NotImplementedType
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import DTypeLike

import quax

from ._base.contract import Labelled, Placement
from ._base.types import ParamItems, Weight
from ._base.value import Stored, replace, training_dtype

BLOCK = 64

# The NormalFloat levels of Dettmers et al., "QLoRA" (2023): evenly spaced quantiles
# of a normal distribution, scaled to [-1, 1], with an exact zero.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.69619280, -0.52507305, -0.39491749),
        *(-0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524),
        *(0.44070983, 0.56261700, 0.72295684, 1.0),
    ],
    np.float32,
)


class QuantisedArray(Stored):
    """A weight stored as int8 or NF4 codes, with one scale for each block of 64.

    [`quantise`][quax_lora.quantise] makes these. Products, convolutions and lookups
    decode the weight as they need it, and again in the backward pass.

    Attributes:
        codes: The int8 codes, or the NF4 codes packed in pairs.
        scales: The largest absolute value in each block.
        format: `"int8"` or `"nf4"`.
    """

    codes: jax.Array
    scales: jax.Array
    format: str = eqx.field(static=True)
    # The axis along which blocks run, counted from the end so that stacking keeps it.
    axis: int = eqx.field(static=True)
    # Its length, which the packed codes do not tell when it is odd.
    length: int = eqx.field(static=True)
    decoded_dtype: np.dtype = eqx.field(static=True)
    # Rearrangements that cut across blocks, as (primitive, parameters). They are
    # applied after decoding, so that a product can still recompute its weight.
    pending: tuple[tuple[Primitive, ParamItems], ...] = eqx.field(
        static=True, default=()
    )

    def aval(self) -> ShapedArray:
        codes = quax.typeof(self.codes)
        shape = list(codes.shape)
        packing = 2 if self.format == "nf4" else 1
        # A shard has fewer than `length` entries, and must hold whole blocks.
        shape[self.axis] = length = min(self.length, shape[self.axis] * packing)
        if length != self.length and length != BLOCK * self.scales.shape[self.axis]:
            raise ValueError(
                f"A QuantisedArray was cut to {length} entries along the axis of its "
                f"blocks, which have {BLOCK}. Split it at whole blocks, or shard it "
                "under `jit` rather than `shard_map`."
            )
        aval = codes.update(shape=tuple(shape), dtype=self.decoded_dtype)
        for primitive, params in self.pending:
            aval, _ = primitive.abstract_eval(aval, **dict(params))
        return aval

    def checkpoint_key(self) -> str:
        steps = [
            f",{primitive.name}{[x for _, x in params if type(x) is tuple]}"
            for primitive, params in self.pending
        ]
        return f"{self.format},axis={self.axis},length={self.length}{''.join(steps)}"

    def materialise(self) -> jax.Array:
        return decode(self)

    def leaf_axes(self, axis: int) -> tuple[int, int] | NotImplementedType:
        along_blocks = axis == block_axis(self)
        # Whole blocks can be sharded. But a `scan` asks about axis 0 too, and takes
        # single entries along it.
        if self.pending or (along_blocks and (axis == 0 or self.length % BLOCK)):
            return NotImplemented
        return axis, axis

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        if self.pending:
            return NotImplemented
        return replace(self, length=shape[self.axis])


def block_axis(q: QuantisedArray) -> int:
    """The axis of the codes along which blocks run, counted from the start."""
    return q.codes.ndim + q.axis


def choose_block_axis(shape: tuple[int, ...], choices: list[int]) -> int:
    """The last of these axes that wastes next to nothing on a short final block."""
    overhead = {axis: -(-shape[axis] // BLOCK) / shape[axis] for axis in choices}
    good = max(min(overhead.values()), 1.2 / BLOCK)
    return max(axis for axis in choices if overhead[axis] <= good)


def encode(weight: Weight, format: str, axis: int) -> QuantisedArray:
    """Quantise a weight in blocks along an axis."""
    aval = quax.typeof(weight)
    codes, scales = _encode(weight, format, axis)
    return QuantisedArray(
        codes, scales, format, axis - aval.ndim, aval.shape[axis], aval.dtype
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode(weight: jax.Array, format: str, axis: int) -> tuple[jax.Array, jax.Array]:
    rows = jnp.moveaxis(weight, axis, -1).astype(training_dtype(weight.dtype))
    length = rows.shape[-1]
    blocks = _in_blocks(rows)
    scales = jnp.max(jnp.abs(blocks), -1, keepdims=True)
    unit = (blocks / jnp.where(scales > 0, scales, 1)).reshape(*rows.shape[:-1], -1)
    if format == "int8":
        codes = jnp.round(unit[..., :length] * 127).astype(jnp.int8)
    else:
        unit = unit[..., : length + length % 2]
        edges = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
        nearest = sum((unit > float(edge)).astype(jnp.uint8) for edge in edges)
        pairs = jnp.reshape(nearest, (*rows.shape[:-1], -1, 2))
        codes = pairs[..., 0] << 4 | pairs[..., 1]
    return jnp.moveaxis(codes, -1, axis), jnp.moveaxis(scales[..., 0], -1, axis)


def _in_blocks(rows: jax.Array) -> jax.Array:
    if short := -rows.shape[-1] % BLOCK:
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, short)])
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // BLOCK, BLOCK)


def decoded(x: Weight) -> Weight:
    """`x` as an array if it is quantised, for a use that is over at once."""
    return decode(x) if isinstance(x, QuantisedArray) else x


def decode(q: QuantisedArray) -> jax.Array:
    weight = _decode(q.codes, q.scales, q.format, q.axis, q.length, q.decoded_dtype)
    for primitive, params in q.pending:
        weight = primitive.bind(weight, **dict(params))
    return weight


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _decode(
    codes: jax.Array,
    scales: jax.Array,
    format: str,
    axis: int,
    length: int,
    dtype: DTypeLike,
) -> jax.Array:
    codes, scales = jnp.moveaxis(codes, axis, -1), jnp.moveaxis(scales, axis, -1)
    if format == "int8":
        unit = codes.astype(scales.dtype)
        scales = scales / 127
    else:
        unit = _nf4_pairs(codes, scales.dtype)
        unit = unit.reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    blocks = _in_blocks(unit) * scales[..., None]
    rows = blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * BLOCK)[..., :length]
    return jnp.moveaxis(rows, -1, axis).astype(dtype)


def _nf4_pairs(codes: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The two levels in each byte, along a new last axis."""
    table = np.stack([NF4_LEVELS.repeat(16), np.tile(NF4_LEVELS, 16)], axis=1)
    axes = tuple(range(codes.ndim))
    sharding = Placement.of(Labelled(codes, axes)).sharding((*axes, "pair"))
    rows = jnp.asarray(table, dtype).at[codes.astype(jnp.int32)]
    return rows.get(mode="promise_in_bounds", out_sharding=sharding)
