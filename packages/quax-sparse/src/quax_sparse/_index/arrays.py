"""Index arrays that live on the host when they are known, and in JAX when traced."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.typing import ArrayLike, DTypeLike

T = TypeVar("T")
Shape = tuple[int, ...]
PyTree = Any
Pair = tuple[jax.Array, jax.Array]
Linear = Callable[[jax.Array], jax.Array]
SciPyArray = scipy.sparse.coo_array | scipy.sparse.csc_array | scipy.sparse.csr_array
Index = np.ndarray | jax.Array
"""An array of indices or flags: NumPy's if its entries are known, else JAX's."""

MAX_INDEX = 2**31 - 1
"""Indices are int32, and an axis's own length marks padding."""


def is_traced(*arrays: object) -> bool:
    """Whether the entries of any of these arrays are unknown."""
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def is_half(dtype: DTypeLike) -> bool:
    """Whether this is a float of under 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def at_least_single(dtype: DTypeLike) -> np.dtype:
    """float32 in place of a narrower float; any other dtype as it is."""
    return np.dtype(np.float32 if is_half(dtype) else dtype)


def suit_numpy(*arrays: Index) -> bool:
    """Whether to compute with NumPy: these are small, concrete and tied to no device.

    Outside `jit`, JAX compiles each operation again for each new shape. While a matrix
    is being built up its number of entries keeps changing, so compiling would take a
    hundred times as long as computing.
    """
    return jax.sharding.get_abstract_mesh().empty and all(
        not is_traced(x) and x.size <= 2**18 and not getattr(x, "committed", False)
        for x in arrays
    )


def joined(arrays: Sequence[Index], axis: int) -> jax.Array:
    """`jnp.concatenate`, with nothing to compile if the arrays `suit_numpy`."""
    if suit_numpy(*arrays):
        return on_device(np.concatenate(arrays, axis))
    return jnp.concatenate(arrays, axis)


def on_host(x: ArrayLike) -> Index:
    """`x` as a NumPy array if its entries are known."""
    return x if is_traced(x) and isinstance(x, jax.Array) else np.asarray(x)


def namespace(*arrays: Index) -> ModuleType:
    """`numpy` if all these arrays are on the host, else `jax.numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def on_device(x: Index) -> jax.Array:
    """`x` as a JAX array, whose entries stay known inside `jit`."""
    if isinstance(x, jax.Array):
        return x
    with jax.core.eval_context():
        return jnp.asarray(x)


def behind_barrier(x: Index) -> jax.Array:
    """`x` as a JAX array that is hidden from XLA's constant folding.

    XLA evaluates operations on constants while it compiles, which takes seconds for a
    long list of indices. Indices that we cache stay in NumPy until they pass through
    here: a JAX array would be tied to the devices and mesh of the call that made it.
    """
    if is_traced(x) or x.size < 1024:
        return jnp.asarray(x)
    return lax.optimization_barrier(x)


def take(x: Index, index: Index) -> jax.Array:
    """`x[index]` along the first axis. An index out of range gives some entry."""
    if not x.shape[0]:
        return jnp.zeros_like(x, shape=index.shape + x.shape[1:])
    # XLA clamps every gather, an unsigned one at half the cost. `mode="clip"` would
    # clamp it again, and `x[index]` would make it signed.
    offsets = tuple(range(index.ndim, index.ndim + x.ndim - 1))
    return lax.gather(
        x,
        index.astype(np.uint32)[..., None],
        lax.GatherDimensionNumbers(offsets, (0,), (0,)),
        (1, *x.shape[1:]),
        mode="promise_in_bounds",
    )


def add_at(total: jax.Array, index: Index, terms: jax.Array) -> jax.Array:
    """Add terms along the first axis, dropping those whose index is out of range."""
    if not total.size or not terms.size:
        return total
    window = tuple(range(index.ndim, terms.ndim))
    return (lax.scatter_max if total.dtype == bool else lax.scatter_add)(
        total,
        index[..., None],
        terms,
        lax.ScatterDimensionNumbers(window, (0,), (0,)),
        mode="drop",
    )


def padding_row(shape: Shape, ndim: int) -> np.ndarray:
    """The indices that mark padding, to broadcast with indices of `ndim` axes."""
    return np.array(shape, np.int32, ndmin=ndim)


def in_range(indices: Index, shape: Shape) -> Index:
    """For each row of indices, whether it lies within this shape."""
    return ((indices >= 0) & (indices < padding_row(shape, indices.ndim))).all(axis=-1)


def masked(keep: ArrayLike | None, x: jax.Array, otherwise: float = 0) -> jax.Array:
    """`x` where `keep` holds. Unlike a product, this stops infinities and NaNs."""
    if keep is None:
        return x
    return jnp.where(keep, x, np.asarray(otherwise, x.dtype))


def raise_if(x: T, condition: ArrayLike, message: str) -> T:
    """`x`, with a check at run time.

    It raises whatever `EQX_ON_ERROR` says: with "nan", Equinox would overwrite indices,
    and so drop entries without a trace.
    """
    return eqx.error_if(x, condition, message, on_error="raise")


def power_of_two(size: jax.Array) -> jax.Array:
    """A positive constant near this size, and in its unit, that divides exactly."""
    size, limits = lax.stop_gradient(size), jnp.finfo(size.dtype)
    about_one = jnp.nextafter(size + jnp.inf, 0) * limits.tiny  # Even if `size` is 0.
    return lax.reduce_precision(jnp.where(size > 0, size, about_one), limits.nexp, 0)


def add_up(terms: Sequence[jax.Array]) -> jax.Array:
    """A sum by halves, so that its additions need not wait for each other."""
    half = len(terms) // 2
    return add_up(terms[:half]) + add_up(terms[half:]) if half else terms[0]
