"""Taking a model apart into its adapter and its base, and putting it together."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

import quax

from .._array import LoraArray, plain, to_dense
from .._base.flax import share_state
from .._base.value import replace
from .._model.disguised import Refusal, on_value, refuse_disguised
from .._model.sites import ADAPTERS, is_adapter
from .._quantised import QuantisedArray, decode

_Model = TypeVar("_Model")


def _map(fn: Callable[[Any], Any], model: Any) -> Any:
    mapped = jax.tree.map(fn, model, is_leaf=quax.is_value)
    return share_state(mapped, model, copy=True)


def is_slot(x: Any) -> bool:
    """Whether `x` is a leaf of an adapter, where None stands for a frozen tensor."""
    return x is None or quax.is_value(x)


def adapters_in(model: Any, caller: str) -> list[Any]:
    """The adapted tensors of a model, which must have some."""
    refuse_disguised(model, ADAPTERS, f"`{caller}`")
    found = list(filter(is_adapter, jax.tree.leaves(model, is_leaf=quax.is_value)))
    if not found:
        raise ValueError(
            f"`{caller}` needs an adapted model, and this one has no LoraArray. Pass "
            "the result of `loraify` or `load_adapter`, outside `quaxify`."
        )
    return found


def check_partitioned(adapter: Any, caller: str) -> None:
    if any(x.base is not None for x in adapters_in(adapter, caller)):
        raise ValueError(
            f"`{caller}` got a whole model, and would copy its base. Use the "
            "trainable half, `partition(model)[0]`."
        )


def check_unscaled(x: Any, caller: str) -> None:
    if isinstance(x, LoraArray) and x.gain is not None:
        raise ValueError(
            f"`{caller}` got a LoraArray that was multiplied, or a DoRA weight that "
            "was cast or cut, and is no longer a base plus an adapter. Pass the model "
            "from before that operation."
        )


@quax.sees_leaves
def partition(model: _Model) -> tuple[Any, _Model]:
    """Split an adapted model into what trains and what does not.

    Returns:
        `(trainable, frozen)`. `trainable` has the model's structure, and the
        adapter's arrays as its only leaves: differentiate it, and give it to the
        optimiser. `frozen` is the base model, as [`unload`][quax_lora.unload] gives it.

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
    return adapter_of(model), unload(model)


def adapter_of(model: Any) -> Any:
    return _map(lambda x: replace(x, base=None) if is_adapter(x) else None, model)


@quax.sees_leaves
def combine(trainable: Any, frozen: _Model) -> _Model:
    """Put an adapter on its base, copying nothing. The inverse of `partition`.

    Any adapter of the base will do, whatever its ranks and targets, so this is also
    how to swap adapters. If `frozen` is itself adapted, its own adapter is dropped.

    A Flax NNX result shares its dropout counts, batch statistics and caches with
    `frozen`, so running it updates those of `frozen`. `nnx.clone` gives it its own.
    The two halves must be in the same mode, so call `eval()` or `train()` on both.
    """
    adapters_in(trainable, "combine")
    bases = unload(frozen)
    try:
        jax.tree.structure(trainable, is_leaf=is_slot).flatten_up_to(bases)
    except ValueError as error:
        raise ValueError(
            "`combine` got an adapter and a base that differ in their pytree structure "
            "or static attributes. Check that the adapter was made for this base. In "
            "Flax NNX, call `eval()` or `train()` on both halves, or on neither."
        ) from error

    def attach(path: Any, adapter: Any, base: Any) -> Any:
        if adapter is None:
            return base
        if not is_adapter(adapter) or adapter.base is not None or base is None:
            raise ValueError(
                "`combine` takes the two results of `partition`, the trainable one "
                f"first. They do not fit at {jax.tree_util.keystr(path)}."
            )
        return replace(adapter, base=base)

    model = jax.tree.map_with_path(attach, trainable, bases, is_leaf=is_slot)
    return share_state(model, frozen, copy=False)


@quax.sees_leaves
def unload(model: _Model) -> _Model:
    """The base model as it was given, without the adapter.

    It works inside `quaxify` too, as for the reference model of a DPO loss. Call it
    there before computing with the weights: a sum such as `w + 1` is a plain array,
    which has no adapter to remove.
    """
    return _map(lambda x: on_value(_base, x, _NO_DENSE_GRADIENT), model)


def _base(x: Any) -> Any:
    check_unscaled(x, "unload")
    return x.base if is_adapter(x) else x


_NO_DENSE_GRADIENT = Refusal(
    ADAPTERS,
    "`unload` was differentiated inside `quaxify`, where a gradient is that of the "
    "whole weight and cannot tell the base from the adapter. Put `grad` outside "
    "`quaxify`.",
)


def as_plain_lora(model: _Model) -> _Model:
    """The model with each PiSSA weight as the plain LoRA that equals it."""
    return _map(plain, model)


@quax.sees_leaves
def merge(model: _Model) -> _Model:
    """The model with plain weights that include the update, to run without Quax.

    Each weight is summed in float32 at least, and rounded once to its base's dtype.
    Quantised weights are decoded. It works inside `quaxify` too.
    """
    return _map(lambda x: on_value(_merged, x), model)


def _merged(x: Any) -> Any:
    if isinstance(x, QuantisedArray):
        return decode(x)
    if not is_adapter(x):
        return x
    x.aval()  # Refuses half of a partitioned model.
    if isinstance(x, LoraArray):
        return to_dense(replace(x, seed=None))
    return quax.materialise(x)
