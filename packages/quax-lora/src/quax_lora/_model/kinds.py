"""Telling linear layers from the other weights of a model."""

import re
from collections.abc import Mapping

from . import families
from .layout import LayoutOption, known_layout, of_layer, of_name, stated
from .origin import LAYER_KINDS
from .sites import LAYER_WEIGHTS, Model, Site


def is_hidden_linear(site: Site, layout: LayoutOption) -> bool:
    """Whether `all-linear` selects a weight: a linear layer that is not the head."""
    if facts := site.facts:
        return facts.kind == "linear" and not facts.is_head and _peft_runs(site)
    if families.is_output(site) or families.is_embedding(site.module, site):
        return False
    # One layout for all matrices says which way round they are, not what they are.
    said = stated(site, layout) if isinstance(layout, Mapping) else None
    if known := said or of_layer(site) or of_name(site):
        return known.kind == "linear"
    if is_outside_layers(site):
        return False
    return bool(known_layout(site)) or not (
        may_be_embedding(site) or is_convolution(site)
    )


def _peft_runs(site: Site) -> bool:
    """Whether PEFT can adapt each use of a torch module's weight."""
    assert site.origin is not None
    names = site.torch_name, *site.ties
    return not any(site.origin.tensors[name].obstacle for name in names)


def is_default_target(
    site: Site, layout: LayoutOption, *, dora: bool, dropout: float
) -> bool:
    """Whether to adapt a weight if the user names none."""
    if facts := site.facts:
        # PEFT cannot tie DoRA, takes no such option on experts, and replaces a task's
        # head in full.
        if facts.kind == "experts":
            return not (dora or dropout) and _peft_runs(site)
        if (dora and site.ties) or families.in_task_head(site.torch_name):
            return False
        return facts.kind in LAYER_KINDS and _peft_runs(site)
    # A tensor such as a class token only broadcasts over a batch.
    is_broadcast = len(site.shape) > 2 and site.shape[0] == 1
    in_layer = site.name in LAYER_WEIGHTS
    return in_layer or not is_broadcast or known_layout(site, layout) is not None


def is_table(site: Site) -> bool:
    """Whether a weight is an embedding, as far as its layer or its name tells."""
    if site.facts:
        return site.facts.kind == "embedding"
    by_name = of_layer(site) is None and site.name != "kernel"
    return families.is_embedding(site.module, site) or (
        by_name and may_be_embedding(site)
    )


def tables_and_heads(model: Model) -> set[Site]:
    """The embeddings, and the layers that give a model's logits."""
    tables = set(filter(is_table, model.weights))
    shapes = {site.shape for site in tables if site.shape[0] > site.shape[-1]}
    shapes |= {shape[::-1] for shape in shapes}

    def is_head(site: Site) -> bool:
        if site.facts:  # Routers and bare tensors are small, and as sensitive.
            return site.facts.is_head or site.facts.kind in ("router", "other")
        name = site.module.rpartition(".")[2]
        if families.is_output(site) or re.fullmatch(r"head|logits|unembed\w*", name):
            return True
        in_block = re.search(r"(^|[._])\d+\.\D", site.module)
        return site.shape in shapes and not in_block

    return tables | set(filter(is_head, model.weights))


def may_be_embedding(site: Site) -> bool:
    """Whether a weight has no bias, and a name such as `pos_embed` or `cls_token`."""
    name = (site.parent if site.name == "w" else site.module).rpartition(".")[2]
    table = r"(?i)(?!patch|un)(\w+_)?(emb|embed|embedder|embeddings?)(_table|_\d+)?"
    return site.bias is None and bool(re.fullmatch(rf"{table}|cls|\w+_token", name))


def is_convolution(site: Site) -> bool:
    """Whether a weight of three or more axes is known to be no stack of matrices."""
    shape, bias = site.shape, site.bias
    if len(shape) < 3 or site.name not in ("weight", "kernel", "w"):
        return False
    # torch has no linear layer with several input axes, whereas Linen has.
    if bias and len(bias.shape) == 1 and (site.name == "weight" or len(shape) > 3):
        return True
    window = shape[2:] if site.name == "weight" else shape[:-2]
    is_square = len(window) > 1 and len(set(window)) == 1 and window[0] < 8
    return is_square or "conv" in site.parent.rpartition(".")[2].lower()


def is_outside_layers(site: Site) -> bool:
    """Whether a weight of a torch model is used by other code than a layer's call."""
    if site.facts:
        return site.facts.kind not in LAYER_KINDS
    if not site.model.has_torch_names or not isinstance(site.layer, Mapping):
        return False
    if site.name not in LAYER_WEIGHTS:
        return True
    # torch's MultiheadAttention reads the weight of `out_proj`, and never calls it.
    block, _, name = site.parent.rpartition(".")
    in_attention = name == "out_proj" and site.model.at(block, "in_proj_weight")
    return bool(in_attention) or families.is_router(site)
