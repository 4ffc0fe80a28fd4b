"""`Zero`: an array of zeros that stores only its shape, in one file.

It shows what a type with a stored shape needs: static fields, rules, and the two
hooks that let Quax slice and stack it.
"""

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

import quax

__all__ = ["Zero"]


class Zero(quax.Operators, quax.ArrayValue):
    """A symbolic array of zeros. As in sparse arrays, it times anything is zero."""

    # Static, or JAX would trace the shape like data.
    _shape: tuple[int, ...] = eqx.field(static=True)
    _dtype: np.dtype = eqx.field(static=True)

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self._shape = tuple(shape)
        self._dtype = jax.dtypes.canonicalize_dtype(dtype)

    def __repr__(self) -> str:
        return f"Zero({self._shape}, {self._dtype})"

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self._shape, self._dtype)

    def materialise(self) -> jax.Array:
        return jnp.zeros(self._shape, self._dtype)

    # There is no leaf to slice or stack: only the stored shape changes.
    def leaf_axes(self, axis: int) -> tuple[()]:
        return ()

    def with_shape(self, shape: tuple[int, ...]) -> "Zero":
        return Zero(shape, self._dtype)

    # At a branch or a carry, a buffer from `jnp.zeros` is as good as a Zero.
    def join(
        self, other: ArrayLike | quax.Value
    ) -> "tuple[Zero, Zero] | NotImplementedType":
        return (self, self) if quax.known_fill(other) == {0.0} else NotImplemented


def _struct(x: ArrayLike | quax.Value) -> jax.ShapeDtypeStruct:
    aval = quax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _zero_result(
    primitive: Primitive,
    operands: Sequence[ArrayLike | quax.Value],
    params: dict[str, Any],
) -> Any:
    """A Zero of the shape and dtype that the primitive would return."""
    out = jax.eval_shape(
        lambda *xs: primitive.bind(*xs, **params), *map(_struct, operands)
    )
    return jax.tree.map(lambda x: Zero(x.shape, x.dtype), out)


@quax.register(quax.families.REARRANGING, lax.abs_p, lax.neg_p, lax.reduce_sum_p)
@quax.register(lax.convert_element_type_p)
def _stays_zero(
    x: Zero, *indices: ArrayLike, primitive: Primitive, **params: Any
) -> Zero | list[Zero]:
    return _zero_result(primitive, (x, *indices), params)


Operand = Zero | ArrayLike


@quax.register(lax.dot_general_p, lax.mul_p)
def _product(x: Operand, y: Operand, *, primitive: Primitive, **params: Any) -> Zero:
    return _zero_result(primitive, (x, y), params)


@quax.register(lax.add_p, lax.sub_p, ad.add_jaxvals_p)
def _sum(
    x: Operand, y: Operand, *, primitive: Primitive, **params: Any
) -> Zero | jax.Array:
    zero = _zero_result(primitive, (x, y), params)
    if isinstance(x, Zero) and isinstance(y, Zero):
        return zero
    other: Any = y if isinstance(x, Zero) else x
    if primitive is lax.sub_p and other is y:
        other = lax.neg(other)
    return jnp.broadcast_to(other, zero.shape)
