"""Casting and rearranging a tensor that is trained in full.

A model's code may cast its parameters, or pick a layer out of a stack, before it calls
`unload`. So these operations apply to the original too, where all others drop it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._base.value import bind
from .._quantised import QuantisedArray
from .._trainable import TrainableArray


class _DerivedArray(TrainableArray):
    """The result of such an operation. It leaves `quaxify` as a plain array."""

    def public_form(self) -> jax.Array:
        return self.materialise()


def _keep_original(primitive: Primitive) -> None:
    @quax.register(primitive)
    def on_both(w: TrainableArray, *indices: ArrayLike, **params: Any) -> Any:
        if not jnp.issubdtype(params.get("new_dtype", float), jnp.inexact):
            return NotImplemented
        # An original of another type, such as a sparse one, might refuse.
        if quax.is_value(w.base) and not isinstance(w.base, QuantisedArray):
            return NotImplemented
        base, value = (
            bind(primitive, params, x, *indices) for x in (w.base, w.materialise())
        )
        if primitive.multiple_results:
            return list(map(_DerivedArray, base, value))
        return _DerivedArray(base, value)


_keep_original(lax.broadcast_in_dim_p)
_keep_original(lax.convert_element_type_p)
_keep_original(lax.dynamic_slice_p)
_keep_original(lax.gather_p)
_keep_original(lax.reshape_p)
_keep_original(lax.rev_p)
_keep_original(lax.slice_p)
_keep_original(lax.split_p)
_keep_original(lax.squeeze_p)
_keep_original(lax.transpose_p)
if (unstack_p := quax.primitive("unstack")) is not None:
    _keep_original(unstack_p)
