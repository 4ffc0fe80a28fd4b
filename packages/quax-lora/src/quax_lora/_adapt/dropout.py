"""Switching on an adapter's dropout."""

import jax
import jax.numpy as jnp

import quax

from .._adapter import is_adapter
from .._array import LoraArray
from .._base.flax import share_state
from .._base.types import ModelT
from .._base.value import replace
from .._trainable import ChoiceArray
from .partition import adapters_in


@quax.sees_leaves
def with_dropout(model: ModelT, key: jax.Array) -> ModelT:
    """The model for one training step, with dropout on the inputs of its adapter.

    Without this call dropout is off, as evaluation wants. The rates are those given
    to [`loraify`][quax_lora.loraify], and at a rate of zero nothing changes.

    Args:
        model: An adapted model.
        key: A random key, new for each step. Each weight and each stacked layer
            draws a mask of its own from it.
    """
    adapters_in(model, "with_dropout")
    leaves, treedef = jax.tree.flatten(model, is_leaf=quax.is_value)

    def seeded(index: int, x: object) -> object:
        if not is_adapter(x):
            return x
        parts = x.options if isinstance(x, ChoiceArray) else [x]
        if not any(isinstance(part, LoraArray) and part.dropout for part in parts):
            return x
        if not isinstance(x, LoraArray) or isinstance(x.dropout, tuple):
            raise ValueError(
                "`with_dropout` got one of several stacked adapters that differ in "
                "their dropout, or in what they train in full. Pick it with "
                "`select_adapter` and an index that is not traced."
            )
        shape = (*x.a.shape[: len(x.batch_axes)], 2)
        seed = jax.random.bits(jax.random.fold_in(key, index), shape, jnp.uint32)
        return replace(x, seed=seed, seed_depth=seed.ndim + quax.scan_depth())

    noisy = treedef.unflatten([seeded(i, x) for i, x in enumerate(leaves)])
    return share_state(noisy, model)
