"""Casts, multiples and placement of a LoraArray."""

from collections.abc import Callable
from contextlib import nullcontext
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._array import (
    LoraArray,
    axes_with,
    compute_dtype,
    labels_of,
    resolve,
    roles_of,
    shape_of,
    to_dense,
)
from .._base.contract import Labelled
from .._base.types import Weight
from .._base.value import bind, replace
from .trainable import arithmetic


@quax.register(lax.convert_element_type_p)
def cast(w: LoraArray, **params: Any) -> LoraArray | NotImplementedType:
    """Cast the base. The factors keep their precision, as they are what trains."""
    dtype = params["new_dtype"]
    was_complex = jnp.issubdtype(quax.typeof(w.base).dtype, jnp.complexfloating)
    family = jnp.complexfloating if was_complex else jnp.inexact
    # Rounding to 8 bits is coarse enough to be the point, so it must be of the sum.
    if not jnp.issubdtype(dtype, family) or jnp.dtype(dtype).itemsize == 1:
        return NotImplemented
    # DoRA's norm is that of the weight before it is rounded.
    return replace(resolve(w), base=bind(lax.convert_element_type_p, params, w.base))


def _scaled(
    w: LoraArray, by: ArrayLike, op: Callable[..., jax.Array]
) -> LoraArray | None:
    """`op(w, by)`, or None unless `by` is the same for all inputs of an output."""
    aval, roles, by = quax.typeof(w.base), roles_of(w), jnp.asarray(by)
    if by.ndim == 0:
        by = lax.expand_dims(by, range(aval.ndim))
    inputs = axes_with(roles, "i")
    if (
        by.dtype != aval.dtype
        or jnp.broadcast_shapes(by.shape, aval.shape) != aval.shape
        or any(by.shape[axis] != 1 for axis in inputs)
    ):
        return None
    w = resolve(w)
    dtype = compute_dtype(w, aval.dtype)
    others = tuple(axis for axis in range(aval.ndim) if axis not in inputs)
    by = Labelled(lax.squeeze(by, inputs), others).along(labels_of("gain", roles))
    shape = shape_of("gain", aval.shape, roles, 0)
    gain = jnp.ones(shape, dtype) if w.gain is None else w.gain.astype(dtype)
    return replace(w, gain=op(gain, by.astype(dtype)), has_gain=True)


@quax.register(lax.mul_p)
def multiply(w: LoraArray, by: ArrayLike, **params: Any) -> Weight:
    scaled = _scaled(w, by, jnp.multiply) if params.get("out_dtype") is None else None
    return (
        arithmetic(w, by, primitive=lax.mul_p, **params) if scaled is None else scaled
    )


@quax.register(lax.mul_p)
def multiply_reflected(by: ArrayLike, w: LoraArray, **params: Any) -> Weight:
    return multiply(w, by, **params)


@quax.register(lax.div_p)
def divide(w: LoraArray, by: ArrayLike) -> Weight:
    scaled = _scaled(w, by, jnp.divide)
    return arithmetic(w, by, primitive=lax.div_p) if scaled is None else scaled


@quax.register(lax.neg_p)
def negate(w: LoraArray) -> LoraArray | None:
    return _scaled(w, jnp.array(-1, quax.typeof(w.base).dtype), jnp.multiply)


@quax.register(lax.add_p)
def add_rows(x: ArrayLike, w: LoraArray) -> Weight:
    """`x + table[:n]` is a lookup, as position embeddings are often written."""
    if w.kind == "rows":
        return lax.add(x, to_dense(w))
    return arithmetic(x, w, primitive=lax.add_p)


@quax.register(lax.add_p)
def add_rows_reflected(w: LoraArray, x: ArrayLike) -> Weight:
    return add_rows(x, w)


_PLACEMENTS = [p for p in map(quax.primitive, ("sharding_constraint", "reshard")) if p]


@quax.register(_PLACEMENTS)
def place(
    w: LoraArray, *, primitive: Primitive, **params: Any
) -> Weight | NotImplementedType:
    """Take DoRA's norm first, after which the weight can be split along any axis."""
    if w.magnitude is None:
        return NotImplemented
    # JAX 0.10 binds `reshard` under a mesh whose axes are all automatic.
    mesh = quax.typeof(w.base).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext():
        w = resolve(w)
    return bind(primitive, params, w)
