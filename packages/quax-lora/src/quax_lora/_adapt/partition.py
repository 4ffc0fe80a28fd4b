"""Taking a model apart into its adapter and its base, and putting it together."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer
from jax.tree_util import KeyPath

import quax

from .._adapter import Adapter, base_of, covered, depth, is_adapter, rebased, under
from .._array import LoraArray
from .._base.aliases import aliases, rejoined
from .._base.flax import (
    lock_loaded_statistics,
    share_state,
    statistics_have_moved,
    watch_statistics,
)
from .._base.types import ModelT, PyTree, Weight
from .._base.value import replace
from .._model.disguised import Refusal, on_value, refuse_disguised
from .._model.sites import Model
from .._pin import pinned, unpinned
from .._trainable import ComputedArray
from .notes import check_base, is_known, needs_met, noted, notes_in, with_needs
from .ties import check_ties, folded, retied, ties_in, unfolded


def map_tensors(fn: Callable[[Any], Any], model: PyTree) -> PyTree:
    """`fn` of each leaf. What is one object at several paths stays one."""
    leaves, structure = jax.tree.flatten(model, is_leaf=quax.is_value)
    results = {key: fn(x) for key, x in {id(x): x for x in leaves}.items()}
    return rejoined(structure.unflatten(results[id(x)] for x in leaves), aliases(model))


def is_slot(x: object) -> bool:
    """Whether `x` is a leaf of an adapter, where None stands for a frozen tensor."""
    return x is None or quax.is_value(x)


def adapters_in(model: PyTree, caller: str) -> list[Adapter]:
    """The adapted tensors of a model, which must have some."""
    refuse_disguised(model, f"`{caller}`")
    found = list(filter(is_adapter, jax.tree.leaves(model, is_leaf=quax.is_value)))
    if not found:
        raise ValueError(
            f"`{caller}` needs an adapted model, and this one has no LoraArray. Pass "
            "the result of `loraify` or `load_adapter`, outside `quaxify`."
        )
    return found


def check_partitioned(adapter: PyTree, caller: str) -> None:
    if any(under(x) is not None for x in adapters_in(adapter, caller)):
        raise ValueError(
            f"`{caller}` got a whole model, and would copy its base. Use the "
            "trainable half, `partition(model)[0]`."
        )


def check_unscaled(x: object, caller: str) -> None:
    if isinstance(x, LoraArray) and x.gain is not None:
        raise ValueError(
            f"`{caller}` got a LoraArray that was multiplied, or a DoRA weight that "
            "was cast or cut, and is no longer a base plus an adapter. Pass the model "
            "from before that operation."
        )


@quax.sees_leaves
def partition(model: ModelT) -> tuple[PyTree, ModelT]:
    """Split an adapted model into what trains and what does not.

    Returns:
        `(trainable, frozen)`. `trainable` has the model's structure, and the
        adapter's arrays as its only leaves: differentiate it, and give it to the
        optimiser. `frozen` is the base model, with its latest batch statistics.

    Raises:
        ValueError: If the base has changed since the model was adapted.

    Examples:
        >>> import jax, jax.numpy as jnp, quax_lora
        >>> params = {"weight": jnp.ones((8, 4)), "bias": jnp.ones(8)}
        >>> model = quax_lora.loraify(params, rank=2, key=jax.random.key(0))
        >>> trainable, frozen = quax_lora.partition(model)
        >>> [x.shape for x in jax.tree.leaves(trainable)]
        [(4, 2), (2, 8)]
    """
    for x in adapters_in(model, "partition"):
        check_unscaled(x, "partition")
        if isinstance(x, LoraArray) and x.seed is not None:
            raise ValueError(
                "`partition` got a model with dropout switched on. Partition it first, "
                "and call `with_dropout` in the loss, after `combine`."
            )
    check_base(model, "partition")
    check_ties(model)
    half = map_tensors(pinned, folded(adapter_of(map_tensors(unpinned, model))))
    halves = with_needs(half, model), retied(model, then=_unloaded)
    watch_statistics(*halves)
    return halves


def adapter_of(model: PyTree) -> PyTree:
    def half(x: object) -> Adapter | None:
        if not is_adapter(x):
            return None
        return replace(rebased(x, None), note=dataclasses.replace(x.note, digest=None))

    return map_tensors(half, model)


@quax.sees_leaves
def combine(trainable: PyTree, frozen: ModelT) -> ModelT:
    """Put an adapter on its base, copying nothing. The inverse of `partition`.

    Any adapter of the base will do, whatever its ranks and targets, so this is also
    how to swap adapters. If `frozen` is itself adapted, its own adapter is dropped.
    An adapter that was put on another needs that one in `frozen`, and an adapter of a
    quantised base needs one that is quantised in the same way. If training has moved
    batch statistics, pass the frozen half, which has the new ones.

    A Flax NNX result shares its dropout counts, batch statistics and caches with
    `frozen`, so running it updates those of `frozen`. `nnx.clone` gives it its own.
    The two halves must be in the same mode, so call `eval()` or `train()` on both.
    """
    level = max(x.level for x in adapters_in(trainable, "combine"))
    check_base(frozen, "combine")
    bases = _unloaded(frozen, keep=level)
    if depth(jax.tree.leaves(bases, is_leaf=quax.is_value)) < level:
        raise ValueError(
            "`combine` got an adapter that was trained on top of another, and a base "
            "without that one. Combine the first adapter with the base, and this one "
            "with the result, outside `quaxify`."
        )
    try:
        jax.tree.structure(trainable, is_leaf=is_slot).flatten_up_to(bases)
    except ValueError as error:
        raise ValueError(
            "`combine` got an adapter and a base that differ in their pytree structure "
            "or static attributes. Check that the adapter was made for this base. In "
            "Flax NNX, call `eval()` or `train()` on both halves, or on neither."
        ) from error

    def attach(path: KeyPath, adapter: object, base: Weight | None) -> Weight | None:
        if adapter is None:
            return covered(base)
        if not is_adapter(adapter) or under(adapter) is not None or base is None:
            raise ValueError(
                "`combine` takes the two results of `partition`, the trainable one "
                f"first. They do not fit at {jax.tree_util.keystr(path)}."
            )
        return rebased(adapter, base)

    has_moved = any(x.has_moved_statistics for x in notes_in(trainable))
    has_moved |= statistics_have_moved(trainable)
    trainable = unfolded(map_tensors(unpinned, trainable))
    model = jax.tree.map_with_path(attach, trainable, bases, is_leaf=is_slot)
    model = needs_met(model, has_moved)
    # `combine` is traced in every training step, and there keeps the half's note.
    if is_known(model):
        model = noted(model, ties_in(Model(bases)))
    model = share_state(model, frozen)
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(trainable)):
        lock_loaded_statistics(model)
    return model


@quax.sees_leaves
def unload(model: ModelT) -> ModelT:
    """The model as it was given, without the adapter that was last put on it.

    It works inside `quaxify` too, as for the reference model of a DPO loss. Call it
    there before computing with the weights: it raises for a result such as `w + 1`.

    Raises:
        ValueError: If the base or its batch statistics have changed since the model
            was adapted.
    """
    check_base(model, "unload", statistics=True)
    return retied(model, then=_unloaded)


def _unloaded(model: PyTree, keep: int | None = None) -> PyTree:
    return map_tensors(lambda x: on_value(_Unload(keep), x, _NO_DENSE_GRADIENT), model)


@dataclasses.dataclass(frozen=True)
class _Unload:
    """Takes the last adapter off a tensor, or all but the first `keep`."""

    keep: int | None = None

    def __call__(self, x: Weight) -> Weight:
        if isinstance(x, ComputedArray):
            raise ValueError(
                "`unload` got the result of arithmetic on an adapted tensor, which is "
                "no longer a base plus an adapter. Call `unload` first."
            )
        if self.keep is not None and depth([x]) <= self.keep:
            return x
        if is_adapter(x):
            check_unscaled(x, "unload")
        return base_of(x) if self.keep is None else self(base_of(x))


_NO_DENSE_GRADIENT = Refusal(
    (Adapter, ComputedArray),
    "`unload` was differentiated inside `quaxify`, where a gradient is that of the "
    "whole weight and cannot tell the base from the adapter. Put `grad` outside "
    "`quaxify`.",
)
