"""`loraify`: adding a fresh adapter to a model."""

import math
import numbers
import zlib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

import quax

from .._array import extent, shape_of
from .._base.value import training_dtype
from .._model.kinds import is_default_target, is_hidden_linear
from .._model.layout import (
    Layout,
    LayoutOption,
    check_not_only_squares_turn,
    checked_layout,
    layout_of,
)
from .._model.patterns import (
    Patterns,
    Selector,
    no_match,
    select,
    warn_unused,
)
from .._model.sites import Model, Site, enclosing, is_adapter
from .attach import attach, make_trainable
from .init import check_init, initialised

_Model = TypeVar("_Model")


@quax.sees_leaves
def loraify(
    model: _Model,
    *,
    rank: int,
    key: jax.Array,
    alpha: float | None = None,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    rslora: bool = False,
    dora: bool = False,
    dropout: float = 0.0,
    trainable: Selector | None = None,
    bias: Literal["none", "lora_only", "all"] = "none",
    layout: LayoutOption = None,
    init: Literal["lora", "pissa", "loftq"] = "lora",
) -> _Model:
    """Adapt a model's weights. The result computes what the model does, until trained.

    Args:
        model: Any pytree: an Equinox or Flax NNX module, Linen's variables, or a
            nested or flat dict. It is not changed, and its arrays are not copied.
        rank: The rank of each update.
        key: A random key for the factors.
        alpha: The update is scaled by `alpha / rank`. Defaults to `rank`.
        targets: The weights to adapt: a list of dotted suffixes of a module's path,
            a regex for the whole path, `"all-linear"`, or a predicate of the path
            (and of the weight, if it takes two arguments). By default every matrix,
            embedding and kernel.
        exclude: Weights to leave out, selected in the same ways.
        rank_pattern: Other ranks, by a regex for the end of the path. The first
            match wins.
        alpha_pattern: Other alphas, in the same way.
        rslora: Scale by `alpha / sqrt(rank)`.
        dora: Train each output's length apart from its direction.
        dropout: The rate that [`with_dropout`][quax_lora.with_dropout] switches on.
        trainable: Modules or tensors to train in full (PEFT's `modules_to_save`).
            Batch statistics are never trained.
        bias: Also train the biases of the adapted modules (`"lora_only"`), or `"all"`.
        layout: Which axes are inputs, where no layer type says or it is to be
            overridden: `"in_out"` or `"out_in"` for all matrices, or a dict from a
            regex for the end of the path to one of these, to `"embedding"`,
            `"conv_in_out"` or `"conv_out_in"`, to the input axes, or to
            `{"in_axes": ..., "batch_axes": ...}`.
        init: How the factors start. `"lora"`: one is random and the other zero.
            `"pissa"`: at the weight's leading singular vectors. `"loftq"`: the adapted
            weights are quantised to NF4, and the factors start at the best correction
            of that rounding, so the result computes nearly what the model does.

    Returns:
        The model, with a [`LoraArray`][quax_lora.LoraArray] for each adapted weight.
        Call it through `quax.quaxify`.

    Examples:
        >>> import equinox as eqx, jax, jax.numpy as jnp, quax, quax_lora
        >>> mlp = eqx.nn.MLP(4, 2, 16, 1, key=jax.random.key(0))
        >>> mlp = quax_lora.loraify(mlp, rank=2, key=jax.random.key(1))
        >>> quax.quaxify(mlp)(jnp.ones(4)).shape
        (2,)
    """
    ranks = Patterns(rank_pattern or {}, "`rank_pattern`")
    alphas = Patterns(alpha_pattern or {}, "`alpha_pattern`")
    alpha = rank if alpha is None else alpha
    for value in (rank, *ranks.values()):
        check_rank(value)
    for value in (alpha, *alphas.values()):
        if not is_number(value) or value == 0:
            raise ValueError(f"An alpha must be a non-zero number, got {value!r}.")
    if bias not in ("none", "lora_only", "all"):
        raise ValueError(f'`bias` must be "none", "lora_only" or "all", got {bias!r}.')
    check_init(init)
    if not hasattr(key, "dtype"):
        raise TypeError(f"`key` must be a key such as jax.random.key(0), got {key!r}.")

    tree = Model(model)
    layout = checked_layout(layout, tree)
    in_full = _in_full(tree, trainable)
    chosen = _targets(tree, targets, exclude, in_full, layout)
    if bias != "none":
        biases = tree.biases(chosen if bias == "lora_only" else None)
        in_full += [site for site in biases if not is_adapter(site.leaf)]
    for site in (*chosen, *in_full):
        if is_adapter(site.leaf):
            raise ValueError(
                f"{site.path!r} is already adapted. Call `merge` or `unload` first, or "
                "leave it out with `targets` or `exclude`."
            )
    check_not_only_squares_turn(chosen, layout)
    warn_unused("`rank_pattern`", ranks.unused(chosen))
    warn_unused("`alpha_pattern`", alphas.unused(chosen))

    changes: dict[Site, Any] = {site: make_trainable(site.leaf) for site in in_full}
    for site in chosen:
        axes = layout_of(site, layout)
        own_rank = int(ranks.lookup(site.aliases, rank))
        # Keyed by path, so that a weight's start does not depend on the other targets.
        own_key = jax.random.fold_in(key, zlib.crc32(site.path.encode()))
        changes[site] = attach(
            site.leaf,
            axes,
            *_initial_factors(site, axes, own_rank, own_key),
            alpha=alphas.lookup(site.aliases, alpha),
            rslora=bool(rslora),
            dropout=dropout,
            dora=dora,
        )
        changes[site] = initialised(changes[site], site, init)
    return tree.with_leaves(changes)


def check_rank(value: Any) -> None:
    if not is_rank(value):
        raise ValueError(f"A rank must be a positive integer, got {value!r}.")


def is_rank(value: Any) -> bool:
    return is_number(value) and isinstance(value, numbers.Integral) and int(value) > 0


def is_number(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and math.isfinite(value)


def _in_full(tree: Model, trainable: Selector | None) -> list[Site]:
    if trainable is None or trainable in ([], ()):
        return []
    sites = tree.parameters()

    def paths(site: Site) -> list[str]:
        return [*enclosing(site.path), *site.aliases]

    chosen = select(sites, trainable, "`trainable`", paths)
    if not chosen:
        raise no_match("`trainable`", trainable, (site.path for site in sites))
    return chosen


def _targets(
    tree: Model,
    targets: Selector | None,
    exclude: Selector | None,
    in_full: list[Site],
    layout: LayoutOption,
) -> list[Site]:
    if targets is None:
        chosen = [site for site in tree.weights if is_default_target(site, layout)]
    elif targets == "all-linear":
        chosen = [site for site in tree.weights if is_hidden_linear(site, layout)]
    else:
        chosen = select(tree.weights, targets, "`targets`")
    if not chosen:
        raise no_match("`targets`", targets, (site.module for site in tree.weights))
    left_out = set(in_full)
    if exclude is not None:
        excluded = select(tree.weights, exclude, "`exclude`")
        warn_unused("`exclude`", [exclude] if exclude and not excluded else [])
        left_out.update(excluded)
    chosen = [site for site in chosen if site not in left_out]
    if not chosen:
        raise ValueError(
            "Nothing is left to adapt: `exclude` and `trainable` take every weight "
            "that `targets` matches."
        )
    return chosen


def _initial_factors(
    site: Site, layout: Layout, rank: int, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b = (shape_of(name, site.shape, layout.roles, rank) for name in "ab")
    dtype = training_dtype(quax.typeof(site.leaf).dtype)
    if layout.kind == "embedding":
        return jnp.zeros(a, dtype), jax.random.normal(key, b, dtype)
    bound = max(1, extent(site.shape, layout.roles, "i")) ** -0.5
    return jax.random.uniform(key, a, dtype, -bound, bound), jnp.zeros(b, dtype)
