"""Several adapters of one base, stacked so that an index can choose between them."""

from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

import quax

from .._adapter import Adapter, Note, has_own_base
from .._array import LoraArray, as_lora
from .._base.types import PyTree, T
from .._base.value import recast, replace
from .._trainable import ChoiceArray
from .partition import adapters_in, check_partitioned, is_slot, map_tensors
from .ties import folded, unfolded


@quax.sees_leaves
def stack_adapters(adapters: Sequence[PyTree]) -> PyTree:
    """Stack adapters of one base along a new leading axis, for `vmap` or `scan`.

    Their ranks, alphas and targets may differ: factors are padded with zeros. So may
    the tensors that they train in full. A weight that has DoRA in one adapter must have
    it in the others too, unless one of them trains it in full.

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
    parts = [x for half in adapters for x in adapters_in(half, "stack_adapters")]
    if len({x.level for x in parts}) > 1:
        raise ValueError(
            "`stack_adapters` got an adapter that was put on another, and one that was "
            "not. They must share a base: join the two with `add_adapters` first."
        )
    return map_adapters(_stack, adapters, "stack_adapters")


def map_adapters(
    fn: Callable[..., Adapter | None], adapters: Sequence[PyTree], caller: str
) -> PyTree:
    """The trainable half with `fn(path, *parts)` wherever these have their parts."""
    for adapter in adapters:
        check_partitioned(adapter, caller)
    needs = {x.note.quantised for half in adapters for x in adapters_in(half, caller)}
    if len(needs - {frozenset()}) > 1:
        raise ValueError(
            f"`{caller}` got adapters whose bases were quantised in different ways, so "
            "no base fits them all. Use them one at a time, with `combine`."
        )

    def on_parts(path: KeyPath, *parts: Adapter | None) -> Adapter | None:
        notes = [x.note for x in parts if x is not None]
        # The result needs of its base whatever one of them does.
        note = max(notes, key=_needs, default=None)
        untied = [
            None if x is None else replace(as_lora(x), tie=None, note=note)
            for x in parts
        ]
        result = fn(path, *untied)
        # It is tied only if all of them are, to the same tensor.
        tie, *others = {None if x is None else x.tie for x in parts}
        return replace(result, tie=tie) if tie and not others else result

    halves = map(unfolded, adapters)
    return folded(jax.tree.map_with_path(on_parts, *halves, is_leaf=is_slot))


def _needs(note: Note) -> tuple[bool, bool]:
    return bool(note.quantised), note.has_moved_statistics


@quax.sees_leaves
def select_adapter(stack: PyTree, index: ArrayLike) -> PyTree:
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
    picked = jax.tree.map(lambda x: jnp.asarray(x).at[index].get(mode="fill"), stack)
    if isinstance(index, Tracer) or np.ndim(index):
        return picked
    position = int(np.asarray(index))
    return folded(map_tensors(lambda x: _settled(x, position), unfolded(picked)))


def _settled(x: Adapter | None, index: int) -> Adapter | None:
    """A part of the adapter at `index`, less what it holds for the stack's others."""
    if isinstance(x, ChoiceArray) and not isinstance(x.chosen, Tracer):
        option = x.options[int(np.argmax(x.chosen))]
        x = option if option is None else replace(option, tie=x.tie)
    if isinstance(x, LoraArray) and isinstance(x.dropout, tuple):
        return replace(x, dropout=x.dropout[index])
    return x


def form_of(x: PyTree) -> Hashable:
    """Equal for parts of adapters that differ only in their arrays' entries."""
    arrays, structure = jax.tree.flatten(x)
    return structure, *(array.shape for array in arrays)


def _stack(path: KeyPath, *entries: Adapter | None) -> Adapter | None:
    present = [x for x in entries if x is not None]
    if not present:
        return None
    loras = [x for x in present if isinstance(x, LoraArray)]
    if loras:
        rates = tuple(x.dropout if isinstance(x, LoraArray) else 0.0 for x in entries)
        dropout = rates if len({x.dropout for x in loras}) > 1 else loras[0].dropout
        entries = tuple(_alike(x, loras, dropout) for x in entries)
    forms = list(map(form_of, entries))
    distinct = list(dict.fromkeys(forms))
    if len(distinct) == 1:
        return _stacked(entries)
    if len(loras) == len(present) and not any(map(has_own_base, loras)):
        raise ValueError(
            f"The adapters cannot be stacked at {jax.tree_util.keystr(path)}. They "
            "must share a base and a layout, and agree on DoRA. To use them one at a "
            "time, call `combine`."
        )

    def option(form: Hashable) -> Adapter | None:
        # An adapter that does not use this option holds a copy of the first that does.
        first = entries[forms.index(form)]
        return _stacked([x if own == form else first for x, own in zip(entries, forms)])

    options = tuple(map(option, distinct))
    choices = tuple(map(distinct.index, forms))
    chosen = jnp.eye(len(distinct), dtype=jnp.float32)[np.array(choices)]
    return recast(present[0], ChoiceArray, base=None, options=options, chosen=chosen)


def _stacked(entries: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *entries)


def _alike(
    w: Adapter | None, group: list[LoraArray], dropout: float | tuple
) -> Adapter | None:
    """`w` with the group's largest rank and the first one's scale, if it is LoRA."""
    first = group[0]
    if w is None and first.magnitude is None and not has_own_base(first):
        w = jax.tree.map(jnp.zeros_like, first)
    if not isinstance(w, LoraArray):
        return w
    missing = max(x.rank for x in group) - w.rank

    def padded(x: jax.Array, axis: int) -> jax.Array:
        return jnp.pad(x, [(0, missing if i == axis else 0) for i in range(x.ndim)])

    scale = first.scale or 1.0
    return replace(
        w,
        a=padded(w.a, w.a.ndim - 1),
        b=padded(w.b, len(w.batch_axes)) * (w.scale / scale),
        scale=scale,
        dropout=dropout,
        rslora=first.rslora,
        renames=first.renames,
        loftq=any(x.loftq for x in group),
    )
