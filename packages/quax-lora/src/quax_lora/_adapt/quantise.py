"""`quantise`: storing a model's frozen weights in 8 or 4 bits."""

from typing import Any, Literal

import quax

from .._adapter import Adapter
from .._base.types import ModelT, Weight
from .._base.value import replace
from .._model.kinds import tables_and_heads
from .._model.layout import LayoutOption, checked_layout
from .._model.patterns import Selector, no_match, select
from .._model.sites import Model
from .encode import block_axis_for, quantised
from .init import restarted
from .notes import check_base, is_sure, noted
from .ties import retied, shared


@quax.sees_leaves
def quantise(
    model: ModelT,
    format: Literal["int8", "nf4"],
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    layout: LayoutOption = None,
) -> ModelT:
    """Store a model's frozen weights as [`QuantisedArray`][quax_lora.QuantisedArray]s.

    It gives the same model before [`loraify`][quax_lora.loraify] as after it. Biases,
    norms and what an adapter has learnt stay as they are, as do weights that are
    already in this format. A weight that holds an infinity or a NaN is refused.

    Args:
        model: Any pytree.
        format: `"int8"`, or `"nf4"` for QLoRA's 4-bit NormalFloat.
        targets: The weights to quantise, selected as in `loraify`. By default every
            matrix and kernel but the embeddings and the output head.
        exclude: Weights to leave as they are.
        layout: As in `loraify`. Blocks never span the axes of stacked layers, which
            it need state only if they are not the first and nothing else tells them.

    Examples:
        >>> import jax.numpy as jnp, quax_lora
        >>> model = quax_lora.quantise({"weight": jnp.ones((8, 128))}, "nf4")
        >>> model["weight"].shape, model["weight"].codes.nbytes
        ((8, 128), 512)
    """
    if format not in ("int8", "nf4"):
        raise ValueError(f'The format must be "int8" or "nf4", got {format!r}.')
    check_base(model, "quantise")
    tree = Model(retied(model, even_if_traced=True))
    layout = checked_layout(layout, tree)
    sites = [site for site in tree.weights if 0 not in site.shape]
    groups = shared(sites)
    if targets is not None:
        chosen = set(select(sites, targets, "`targets`"))
    else:
        spared = tables_and_heads(tree)
        chosen = {x for group in groups if spared.isdisjoint(group) for x in group}
    if not chosen:
        what = (
            "`targets`, which by default spares embeddings and heads,"
            if targets is None
            else "`targets`"
        )
        raise no_match(what, targets, (site.module for site in sites))
    excluded = [] if exclude is None else select(sites, exclude, "`exclude`")
    if exclude and not excluded:
        raise no_match("`exclude`", exclude, (site.module for site in sites))
    chosen.difference_update(excluded)

    changes = {}
    for group in groups:
        if own := [site for site in group if site in chosen]:
            root = quantised(own[0], format, block_axis_for(own[0], layout))
            leaf = restarted(own[0], root)
            changes |= {site: _with_tie_of(site.leaf, leaf) for site in own}
    result = tree.with_leaves(changes)
    return noted(result) if any(map(is_sure, tree.leaves)) else result


def _with_tie_of(old: Weight, new: Any) -> Weight:
    if not isinstance(old, Adapter):
        return new
    return replace(new, tie=old.tie, base=_with_tie_of(old.base, new.base))
