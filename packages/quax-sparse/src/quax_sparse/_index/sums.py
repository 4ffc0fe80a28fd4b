"""Adding up entries by group, as accurately as JAX sums a dense array.

XLA sums a dense array as a tree, but a scatter adds its terms one after another. In
bfloat16 such a total stops at 256, and in float32 three million tenths are 3% short.
So a sum that may be long is formed with more bits, and rounded once.

The backward pass of a gather is a scatter too. That is why `spread` and `sum_by` are
primitives, each the transpose of the other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike, DTypeLike

import quax

from .arrays import Index, add_at, behind_barrier, masked, take
from .primitives import (
    HAS_FLOAT64,
    batch_size,
    compile_eager_calls,
    lowering,
    result_type,
    varying_alike,
)

LONG = 128
"""Up to this many terms, adding one after another loses little in 32 bits or more."""


def is_long(terms: int, dtype: DTypeLike) -> bool:
    """Whether a sum of this many terms needs more bits than its dtype has."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    return terms > (2 if np.dtype(dtype).itemsize < 4 else LONG)


def has_long_sum(index: Index, length: int, dtype: DTypeLike) -> bool:
    """Whether some index below `length` may occur often enough for `is_long`."""
    if not is_long(index.size, dtype):
        return False
    if not isinstance(index, np.ndarray):
        return True
    return is_long(most_repeats(index[(index >= 0) & (index < length)]), dtype)


def most_repeats(index: np.ndarray) -> int:
    """How often the commonest of these non-negative integers occurs."""
    if index.dtype == object or index.max(initial=0) > 8 * index.size:
        return int(np.unique(index, return_counts=True)[1].max(initial=0))
    return int(np.bincount(index).max(initial=0))


def widen(x: jax.Array) -> jax.Array:
    """Terms or totals with more bits. Only the kernel of a primitive may call this.

    The widest float that the device has gets a last axis with two parts: its leading
    bits, whose sum has many to spare, and the small remainder.
    """
    is_complex = jnp.issubdtype(x.dtype, jnp.complexfloating)
    bits, widest = jnp.finfo(x.dtype).bits, _widest(x.dtype)
    if bits < widest:
        return x.astype(f"complex{2 * widest}" if is_complex else f"float{widest}")
    if is_complex:
        return lax.complex(widen(x.real), widen(x.imag))
    unsigned, spare = (np.uint64, 29) if bits == 64 else (np.uint32, 16)
    kept = lax.bitcast_convert_type(x, unsigned) & ~unsigned(2**spare - 1)
    finite = jnp.isfinite(x)
    leading = jnp.where(finite, lax.bitcast_convert_type(kept, x.dtype), x)
    return jnp.stack([leading, masked(finite, x - leading)], axis=-1)


def narrow(total: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The inverse of `widen`."""
    if jnp.finfo(dtype).bits < _widest(dtype):
        return total.astype(dtype)
    return total[..., 0] + total[..., 1]


def _widest(dtype: DTypeLike) -> int:
    return max(jnp.finfo(dtype).bits, 64 if HAS_FLOAT64.get() else 32)


def host_sums(terms: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The sum of each run of terms, in 64 bits. Booleans add up as `or`."""
    if jnp.issubdtype(terms.dtype, jnp.inexact):
        terms = terms.astype(np.promote_types(terms.dtype, np.float64))
    with np.errstate(all="ignore"):
        return np.add.reduceat(
            terms, starts, dtype=bool if terms.dtype == bool else None
        )


def serial_sum_by(index: Index, terms: jax.Array, length: int) -> jax.Array:
    """`sum_by`, one term after another in the terms' own dtype."""
    zeros = jnp.zeros_like(terms, shape=(length, *terms.shape[index.ndim :]))
    return add_at(zeros, index, terms)


def wide_sum_by(index: Index, terms: jax.Array, length: int) -> jax.Array:
    """`sum_by`, for the kernel of a primitive."""
    return narrow(serial_sum_by(index, widen(terms), length), terms.dtype)


def sum_by(index: Index, terms: jax.Array, length: int) -> jax.Array:
    """The sum of the terms that share each index below `length`."""
    if not has_long_sum(index, length, terms.dtype):
        return serial_sum_by(behind_barrier(index), terms, length)
    return _bind(sum_p, terms, behind_barrier(index), length=length, n_batch=0)


def spread(x: jax.Array, index: Index) -> jax.Array:
    """`take`, for an index that may repeat. Mask the result of one out of range."""
    if not has_long_sum(index, len(x), x.dtype):
        return take(x, behind_barrier(index))
    return _bind(spread_p, x, behind_barrier(index), length=len(x), n_batch=0)


def take_or_zero(x: jax.Array, index: Index) -> jax.Array:
    """`x[index]` for a vector, and zero where the index is `len(x)` or more."""
    return masked(behind_barrier(index) < x.shape[0], spread(x, index))


# Both take an array and an index that share `n_batch` leading axes. `length` is the
# number of groups, and an index outside them stands for none.
sum_p = Primitive("sparse_sum_by")
spread_p = Primitive("sparse_spread")


def _bind(
    primitive: Primitive, x: jax.Array, index: jax.Array, **params: int
) -> jax.Array:
    return primitive.bind(*varying_alike([x, index]), **params)


def _gathered(index: jax.Array, x: jax.Array, length: int) -> jax.Array:
    inside = index.astype(np.uint32) < np.uint32(length)
    return masked(inside.reshape(index.shape + (1,) * (x.ndim - 1)), take(x, index))


@sum_p.def_abstract_eval
def _sum_type(
    x: ShapedArray, index: ShapedArray, *, length: int, n_batch: int
) -> ShapedArray:
    return result_type(x, (*x.shape[:n_batch], length, *x.shape[index.ndim :]))


@spread_p.def_abstract_eval
def _spread_type(
    x: ShapedArray, index: ShapedArray, *, length: int, n_batch: int
) -> ShapedArray:
    return result_type(x, (*index.shape, *x.shape[n_batch + 1 :]))


def _mapped(
    kernel: Callable[..., jax.Array],
    x: jax.Array,
    index: jax.Array,
    *,
    length: int,
    n_batch: int,
) -> jax.Array:
    function = lambda x, index: kernel(index, x, length)
    for _ in range(n_batch):
        function = jax.vmap(function)
    return function(x, index)


def _define(
    primitive: Primitive,
    transpose: Primitive,
    kernel: Callable[..., jax.Array],
    stock_kernel: Callable[..., jax.Array],
) -> None:
    def transposed(
        ct: Any, x: object, index: jax.Array, **params: int
    ) -> list[jax.Array | None]:
        is_zero = type(ct) is ad.Zero
        return [None if is_zero else _bind(transpose, ct, index, **params), None]

    def batched(
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        *,
        length: int,
        n_batch: int,
    ) -> tuple[jax.Array, int]:
        if axes[0] is not None and axes[1] is None:
            x = jnp.moveaxis(operands[0], axes[0], -1)
            out = _bind(primitive, x, operands[1], length=length, n_batch=n_batch)
            return out, out.ndim - 1
        size = batch_size(operands, axes)
        x, index = (batching.bdim_at_front(x, a, size) for x, a in zip(operands, axes))
        return _bind(primitive, x, index, length=length, n_batch=n_batch + 1), 0

    def on_values(
        x: quax.Value | ArrayLike, index: quax.Value | ArrayLike, **params: int
    ) -> jax.Array | quax.Value:
        """In an enclosing `quaxify`, types have rules for JAX's gather and scatter."""
        return quax.apply(functools.partial(_mapped, stock_kernel, **params), x, index)

    compile_eager_calls(primitive, "length", "n_batch")
    mlir.register_lowering(primitive, lowering(functools.partial(_mapped, kernel)))
    ad.defjvp(
        primitive, lambda t, _, index, **kw: _bind(primitive, t, index, **kw), None
    )
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batched
    quax.register(primitive)(on_values)


_define(sum_p, spread_p, wide_sum_by, serial_sum_by)
_define(spread_p, sum_p, _gathered, _gathered)
