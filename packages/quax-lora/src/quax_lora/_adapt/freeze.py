"""`freeze`: an optax optimiser that sees the adapter alone."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp

import quax

from .._adapter import is_adapter, rebased, root_of, under
from .._array import PissaArray
from .._base.types import PyTree, T
from .._base.value import replace
from .._model.sites import library_classes
from .._quantised import QuantisedArray
from .partition import adapter_of, adapters_in, partition
from .ties import folded, unfolded

if TYPE_CHECKING:
    import optax


def freeze(
    optimizer: "optax.GradientTransformation",
) -> "optax.GradientTransformationExtraArgs":
    """Wrap an optax optimiser so that it takes the whole model and moves the adapter.

    The optimiser keeps state for the adapter alone, and never sees the base. Put this
    around the whole chain: a weight decay outside it would move the base, and a
    clipping outside it would count the gradients of frozen weights.

    A quantised base needs [`partition`][quax_lora.partition] instead.

    Examples:
        >>> import optax, quax_lora
        >>> chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
        >>> optimizer = quax_lora.freeze(chain)
    """
    try:
        import optax
    except ImportError as error:
        raise ImportError("`freeze` needs optax: run `pip install optax`.") from error

    inner = optax.with_extra_args_support(optimizer)

    @quax.sees_leaves
    def init(params: PyTree) -> PyTree:
        _, frozen = partition(params)
        if any(
            isinstance(root_of(x), QuantisedArray)
            for x in jax.tree.leaves(frozen, quax.is_value)
        ):
            raise TypeError(
                "`freeze` cannot take a quantised base, whose integer codes have no "
                "gradient. Use `partition`, and optimise its trainable half."
            )
        return inner.init(_adapter(params))

    @quax.sees_leaves
    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if params is not None and "value_fn" in extra:
            extra["value_fn"] = _of_adapter(extra["value_fn"], params)
        if "grad" in extra:
            extra["grad"] = _adapter(extra["grad"], add=True)
        trainable = None if params is None else _adapter(params)
        steps, state = inner.update(
            _adapter(updates, add=True), state, trainable, **extra
        )
        steps = jax.tree.map(_still_start, steps, is_leaf=quax.is_value)
        return _overlay(steps, jax.tree.map(_no_step, updates)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _no_step(x: Any) -> Any:
    if not eqx.is_array(x):
        return x
    if x.dtype == jax.dtypes.float0:
        return jnp.zeros(x.shape, bool)
    # Adding -0.0 changes no bit, where adding 0.0 turns a weight of -0.0 into 0.0.
    return jnp.full_like(x, -0.0)


def _still_start(step: T) -> T:
    if not isinstance(step, PissaArray):
        return step
    return replace(step, start_a=_no_step(step.start_a), start_b=_no_step(step.start_b))


def _adapter(model: PyTree, add: bool = False) -> PyTree:
    """The adapter without NNX's Variables, in which `nnx.Optimizer` wants arrays."""

    def is_variable(x: object) -> bool:
        return "flax.Variable" in library_classes(x)

    unboxed = jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x,
        model,
        is_leaf=lambda x: is_variable(x) or quax.is_value(x),
    )
    # Among plain arrays nothing would be found to train, and every step would be zero.
    adapters_in(unboxed, "freeze")
    return folded(adapter_of(unboxed), add=add)


def _overlay(adapter: PyTree, model: PyTree) -> PyTree:
    """`model`, with the arrays of `adapter` for those of its own adapter."""
    new = iter(jax.tree.leaves(unfolded(adapter), quax.is_value))

    def overlay(x: object) -> object:
        return (
            replace(rebased(next(new), under(x)), note=x.note) if is_adapter(x) else x
        )

    return jax.tree.map(overlay, model, is_leaf=quax.is_value)


def _of_adapter(
    value_fn: Callable[..., jax.Array], params: PyTree
) -> Callable[..., jax.Array]:
    """A line search's function of the model, as a function of the adapter."""

    @functools.wraps(value_fn)
    def wrapped(adapter: PyTree, *args: Any, **kwargs: Any) -> jax.Array:
        return value_fn(_overlay(adapter, params), *args, **kwargs)

    return wrapped
