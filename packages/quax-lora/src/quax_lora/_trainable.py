"""`TrainableArray`: a tensor that is trained in full, beside its original."""

from typing import ClassVar

import jax
from jax import lax
from jax.core import ShapedArray

import quax

from ._base.value import Stored, Weight


class TrainableArray(Stored):
    """A bias or weight that is trained in full as part of an adapter.

    It stands for `value`, in the dtype of `base`. [`loraify`][quax_lora.loraify]
    makes these for its `trainable` and `bias` options.

    Attributes:
        base: The original, which [`unload`][quax_lora.unload] gives back.
        value: The trained copy.
    """

    base: Weight
    value: jax.Array
    is_dense: ClassVar[bool] = True

    def aval(self) -> ShapedArray:
        if self.base is None or self.value is None:
            raise ValueError(
                "This TrainableArray is one half of a partitioned model. Rejoin the "
                "halves with `quax_lora.combine(trainable, frozen)`, outside `quaxify`."
            )
        base = quax.typeof(self.base)
        if base.shape != self.value.shape:
            raise ValueError(
                f"A trained tensor of shape {self.value.shape} cannot replace one of "
                f"shape {base.shape}. Check that the adapter was made for this base; "
                "from stacked adapters, pick one with `select_adapter` or `vmap`."
            )
        return quax.typeof(self.value).update(dtype=base.dtype)

    def materialise(self) -> jax.Array:
        return lax.convert_element_type(self.value, quax.typeof(self.base).dtype)
