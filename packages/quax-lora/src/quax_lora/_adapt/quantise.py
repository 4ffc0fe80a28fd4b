"""`quantise`: storing a model's frozen weights in 8 or 4 bits."""

from typing import Any, Literal, TypeVar

import jax.numpy as jnp
from jax.core import Tracer

import quax

from .._array import LoraArray, roles_of
from .._base.value import replace
from .._model.disguised import refuse_disguised
from .._model.layout import of_layer
from .._model.patterns import Selector, no_match, select
from .._model.sites import Model, Site
from .._quantised import QuantisedArray, encode
from .._trainable import TrainableArray

_Model = TypeVar("_Model")


@quax.sees_leaves
def quantise(
    model: _Model,
    format: Literal["int8", "nf4"],
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
) -> _Model:
    """Store a model's frozen weights as [`QuantisedArray`][quax_lora.QuantisedArray]s.

    It may come before or after [`loraify`][quax_lora.loraify]. Biases, norms, factors
    and fully trained tensors stay as they are, as do weights already in this format.
    To reload a trained adapter, keep the same order with `load_adapter`: blocks avoid
    an axis of stacked layers only once a layer's type or `layout` has named it.

    Args:
        model: Any pytree.
        format: `"int8"`, or `"nf4"` for QLoRA's 4-bit NormalFloat.
        targets: The weights to quantise, selected as in `loraify`. By default every
            matrix, embedding and kernel.
        exclude: Weights to leave as they are. With NF4, name a language model's head,
            or the embedding that is tied to it.

    Examples:
        >>> import jax.numpy as jnp, quax_lora
        >>> model = quax_lora.quantise({"weight": jnp.ones((8, 128))}, "nf4")
        >>> model["weight"].shape, model["weight"].codes.nbytes
        ((8, 128), 512)
    """
    if format not in ("int8", "nf4"):
        raise ValueError(f'The format must be "int8" or "nf4", got {format!r}.')
    tree = Model(model)
    sites = [
        site
        for site in tree.weights
        if not isinstance(site.leaf, TrainableArray) and 0 not in site.shape
    ]
    chosen = sites if targets is None else select(sites, targets, "`targets`")
    if not chosen:
        raise no_match("`targets`", targets, (site.module for site in sites))
    excluded = [] if exclude is None else select(sites, exclude, "`exclude`")
    if exclude and not excluded:
        raise no_match("`exclude`", exclude, (site.module for site in sites))
    return tree.with_leaves(
        {site: quantised(site, format) for site in chosen if site not in excluded}
    )


def quantised(site: Site, format: str) -> Any:
    adapted = isinstance(site.leaf, LoraArray)
    weight = site.leaf.base if adapted else site.leaf
    if isinstance(weight, QuantisedArray) and weight.format == format:
        return site.leaf
    refuse_disguised(weight, (quax.Value,), "`quantise`")
    if quax.is_value(weight):
        what = (
            weight.format
            if isinstance(weight, QuantisedArray)
            else type(weight).__name__
        )
        raise TypeError(
            f"{site.path!r} is already stored as {what}. Quantise the original "
            "weights, or leave this one out with `exclude`."
        )
    if adapted:
        roles = roles_of(site.leaf)
    elif layout := of_layer(site):
        roles = layout.roles
    else:
        roles = "o" * weight.ndim
    # Blocks never span stacked layers, so that those can be scanned and indexed.
    encoded = encode(weight, format, [i for i, role in enumerate(roles) if role != "b"])
    traced = isinstance(encoded.scales, Tracer)
    if not traced and not jnp.isfinite(encoded.scales).all():
        raise ValueError(
            f"{site.path!r} holds an infinity or a NaN, which would spoil its whole "
            "block. Leave it out with `exclude`."
        )
    return replace(site.leaf, base=encoded) if adapted else encoded
