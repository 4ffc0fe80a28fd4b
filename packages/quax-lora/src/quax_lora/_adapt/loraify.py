"""`loraify`: adding a fresh adapter to a model."""

import math
import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

import quax

from .._adapter import Adapter
from .._array import extent, shape_of
from .._base.types import ModelT
from .._base.value import training_dtype
from .._model.disguised import refuse_disguised
from .._model.kinds import is_default_target, is_hidden_linear, is_table
from .._model.layout import (
    Layout,
    LayoutOption,
    check_not_only_squares_turn,
    checked_layout,
    layout_of,
)
from .._model.patterns import Patterns, Selector, no_match, select, warn_unused
from .._model.sites import Model, Site, enclosing
from .attach import adapted, attach, make_trainable, train_tokens
from .init import check_init, initialised
from .ties import retied, shared, tied
from .tokens import token_sites, vocabulary_axis


class _Plan(NamedTuple):
    """What to do with a tensor. With neither a rank nor tokens, train it in full."""

    rank: int = 0
    alpha: float = 0
    tokens: tuple[int, ...] = ()


@quax.sees_leaves
def loraify(
    model: ModelT,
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
    trainable_token_indices: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    bias: Literal["none", "lora_only", "all"] = "none",
    layout: LayoutOption = None,
    init: Literal["lora", "pissa", "loftq"] = "lora",
) -> ModelT:
    """Adapt a model's weights. The result computes what the model does, until trained.

    Args:
        model: Any pytree: an Equinox or Flax NNX module, Linen's variables, or a
            nested or flat dict. It is not changed, and its arrays are not copied. An
            adapter that it has already is frozen, as part of the new one's base.
        rank: The rank of each update.
        key: A random key for the factors.
        alpha: The update is scaled by `alpha / rank`. Defaults to `rank`.
        targets: The weights to adapt: a list of dotted suffixes of a module's path,
            a regex for the whole path, `"all-linear"`, or a predicate of the path
            (and of the weight, if it takes two arguments). By default every matrix,
            embedding and kernel, but no class token; or for the params of
            [`from_torch`][quax_lora.torch.from_torch], those that PEFT can run.
        exclude: Weights to leave out, selected in the same ways.
        rank_pattern: Other ranks, by a regex for the end of the path. The first
            match wins.
        alpha_pattern: Other alphas, in the same way.
        rslora: Scale by `alpha / sqrt(rank)`.
        dora: Train each output's length apart from its direction.
        dropout: The rate that [`with_dropout`][quax_lora.with_dropout] switches on.
        trainable: Modules or tensors to train in full (PEFT's `modules_to_save`).
            Batch statistics and caches are never trained.
        trainable_token_indices: Tokens whose rows of the embedding to train, such as
            new ones; or a dict of these by suffixes of paths, which may name a head.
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

    refuse_disguised(model, "`loraify`")
    tree = Model(retied(model, even_if_traced=True))
    layout = checked_layout(layout, tree)
    in_full = _in_full(tree, trainable)
    tokens = token_sites(tree, trainable_token_indices, in_full, layout)
    if targets is None:
        options = {"dora": dora, "dropout": dropout}
        matched = [x for x in tree.weights if is_default_target(x, layout, **options)]
    elif targets == "all-linear":
        matched = [site for site in tree.weights if is_hidden_linear(site, layout)]
    else:
        matched = select(tree.weights, targets, "`targets`")
    if not matched and targets is None and tree.origins:
        raise ValueError(
            "PEFT can adapt none of this module's layers, so there are no default "
            "`targets`. Name some, and serve the result with `save_merged`."
        )
    if not matched:
        raise no_match("`targets`", targets, (site.module for site in tree.weights))
    chosen = _without(tree, matched, exclude, [*in_full, *tokens])
    if bias != "none":
        in_full += tree.biases(chosen if bias == "lora_only" else None)
    check_not_only_squares_turn(chosen, layout)
    warn_unused("`rank_pattern`", ranks.unused(chosen))
    warn_unused("`alpha_pattern`", alphas.unused(chosen))

    plans = dict.fromkeys(in_full, _Plan())
    plans |= {site: _Plan(tokens=indices) for site, indices in tokens.items()}
    for site in chosen:
        own_rank = int(ranks.lookup(site.aliases, rank))
        plans[site] = _Plan(own_rank, alphas.lookup(site.aliases, alpha))

    def start(site: Site) -> Adapter:
        plan = plans[site]
        if plan.tokens:
            return train_tokens(site.leaf, plan.tokens, vocabulary_axis(site, layout))
        if not plan.rank:
            return make_trainable(site.leaf)
        axes = layout_of(site, layout)
        # Keyed by path, so that a weight's start does not depend on the other targets.
        own_key = jax.random.fold_in(key, zlib.crc32(site.path.encode()))
        w = attach(
            site.leaf,
            axes,
            *_initial_factors(site, axes, plan.rank, own_key),
            alpha=plan.alpha,
            rslora=bool(rslora),
            dropout=dropout,
            dora=dora,
        )
        return initialised(w, site, init)

    changes = {}
    for leader, *others in _tied_groups(tree, plans):
        changes[leader] = start(leader)
        changes |= {site: tied(changes[leader], site, leader) for site in others}
    return adapted(tree, changes)


def _tied_groups(tree: Model, plans: Mapping[Site, _Plan]) -> list[list[Site]]:
    """The sites to adapt, grouped by the array that they hold, an embedding first."""
    groups = []
    for group in shared(tree.parameters()):
        own = [plans.get(site) for site in group]
        if set(own) == {None}:
            continue
        if len(set(own)) == 1:
            groups.append(sorted(group, key=lambda site: not is_table(site)))
            continue
        # Options that tell the paths apart ask for separate tensors. But an embedding
        # that is also a head, or a layer that is used twice, is surely meant as one.
        layers = {
            id(x.layer) for x in group if not isinstance(x.layer, Mapping | Sequence)
        }
        is_one_layer = len(layers) == 1 and len({x.parent for x in group}) > 1
        if is_one_layer or any(x.is_weight and is_table(x) for x in group):
            other = next(site for site, plan in zip(group, own) if plan != own[0])
            raise ValueError(
                f"{group[0].path!r} and {other.path!r} are one array, and the options "
                "treat them differently, which would untie them. Select both alike, "
                "or give one of them a `.copy()` of the array."
            )
        groups += [[site] for site in group if site in plans]
    return groups


def check_rank(value: object) -> None:
    if not is_rank(value):
        raise ValueError(f"A rank must be a positive integer, got {value!r}.")


def is_rank(value: object) -> bool:
    return is_number(value) and isinstance(value, numbers.Integral) and int(value) > 0


def is_number(value: object) -> bool:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return False
    return math.isfinite(value)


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


def _without(
    tree: Model, chosen: list[Site], exclude: Selector | None, in_full: list[Site]
) -> list[Site]:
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
