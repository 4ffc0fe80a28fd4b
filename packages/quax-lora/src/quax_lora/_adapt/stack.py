"""Several adapters of one base, stacked so that an index can choose between them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

import quax

from .._array import LoraArray, plain
from .._base.value import replace
from .._model.sites import is_adapter
from .partition import check_partitioned, is_slot


@quax.sees_leaves
def stack_adapters(adapters: Sequence[Any]) -> Any:
    """Stack adapters of one base along a new leading axis, for `vmap` or `scan`.

    Their ranks, alphas and targets may differ: factors are padded with zeros. DoRA
    weights and fully trained tensors must be in all of the adapters or in none.

    Args:
        adapters: The trainable halves that [`partition`][quax_lora.partition] gives.

    Examples:
        >>> import jax, jax.numpy as jnp, quax_lora
        >>> base = {"weight": jnp.ones((8, 4))}
        >>> def adapter(rank):
        ...     model = quax_lora.loraify(base, rank=rank, key=jax.random.key(rank))
        ...     return quax_lora.partition(model)[0]
        >>> stack = quax_lora.stack_adapters([adapter(1), adapter(3)])
        >>> stack["weight"].a.shape
        (2, 4, 3)
    """
    if not adapters:
        raise ValueError("`stack_adapters` needs at least one adapter.")
    for adapter in adapters:
        check_partitioned(adapter, "stack_adapters")
    return jax.tree.map_with_path(_stack, *adapters, is_leaf=is_slot)


@quax.sees_leaves
def select_adapter(stack: Any, index: ArrayLike) -> Any:
    """One adapter out of [`stack_adapters`][quax_lora.stack_adapters].

    `index` may be traced, so under `vmap` each example can have its own adapter. An
    index out of range raises, or if it is traced gives an adapter of NaNs.
    """
    check_partitioned(stack, "select_adapter")
    count = jax.tree.leaves(stack)[0].shape[0]
    if not isinstance(index, Tracer):
        known = np.asarray(index)
        if np.any((known < -count) | (known >= count)):
            raise IndexError(f"There is no adapter {known} in a stack of {count}.")
    return jax.tree.map(lambda x: jnp.asarray(x).at[index].get(mode="fill"), stack)


def _stack(path: Any, *entries: Any) -> Any:
    entries = tuple(map(plain, entries))
    present = list(filter(is_adapter, entries))
    if not present:
        return None
    if all(isinstance(x, LoraArray) for x in present):
        entries = tuple(_alike(x, present) for x in entries)
    forms = {
        (jax.tree.structure(x), *(leaf.shape for leaf in jax.tree.leaves(x)))
        for x in entries
    }
    if len(forms) > 1:
        raise ValueError(
            f"The adapters cannot be stacked at {jax.tree_util.keystr(path)}. They "
            "must share a base and a layout, and agree on DoRA and on which tensors "
            "are trained in full. To use them one at a time, call `combine`."
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *entries)


def _alike(w: LoraArray | None, group: list[LoraArray]) -> LoraArray | None:
    """`w` with the group's largest rank, and the first one's scale and dropout."""
    first = group[0]
    if w is None:
        if first.magnitude is not None:
            return None
        w = jax.tree.map(jnp.zeros_like, first)
    assert w is not None
    missing = max(x.rank for x in group) - w.rank

    def padded(x: jax.Array, axis: int) -> jax.Array:
        return jnp.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)])

    scale = first.scale or 1.0
    return replace(
        w,
        a=padded(w.a, w.a.ndim - 1),
        b=padded(w.b, len(w.batch_axes)) * (w.scale / scale),
        scale=scale,
        dropout=first.dropout,
        rslora=first.rslora,
        renames=first.renames,
    )
