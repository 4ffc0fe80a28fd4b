"""What the names in Hugging Face's checkpoints tell that their arrays do not."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from .layout import of_layer, of_name
from .sites import Model, Site

Renames: TypeAlias = tuple[tuple[str, str], ...]
"""Regex substitutions, applied in turn to a module's path."""

# The embeddings of a vocabulary, to which a language model's head may be tied.
_TOKEN_TABLES = {
    "embed_in",
    "embed_tokens",
    "tok_embeddings",
    "tokens_embed",
    "word_embeddings",
    "wte",
}
_EMBEDDINGS = {
    *_TOKEN_TABLES,
    "embed_positions",
    "embed_tokens_per_layer",
    "position_embedding",
    "position_embeddings",
    "positions_embed",
    "rel_embeddings",
    "relative_attention_bias",
    "token_embedding",
    "token_type_embeddings",
    "wpe",
}
_HEADS = {"classifier", "embed_out", "lm_head", "score"}
# The modules that PEFT replaces in full for a task, whatever the config lists.
_CLASSIFIERS = ("classifier", "score", "pre_classifier")
TASK_HEADS = {
    "SEQ_CLS": _CLASSIFIERS,
    "TOKEN_CLS": _CLASSIFIERS,
    "QUESTION_ANS": ("qa_outputs",),
}
LANGUAGE_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
TASKS = (*LANGUAGE_TASKS, *TASK_HEADS, "FEATURE_EXTRACTION")
# A language model's head where that is not `lm_head`, by a module of its family.
_OTHER_LM_HEADS = {
    "cls.predictions.transform.dense": "cls.predictions.decoder",
    "gpt_neox.embed_in": "embed_out",
    "head.dense": "decoder",
    "lm_head.dense": "lm_head.decoder",
    "model.encoder.conv1": "proj_out",
    "predictions.dense": "predictions.decoder",
    "vocab_transform": "vocab_projector",
}

# Checkpoints whose modules transformers renames as it loads them.
_WITH_VISION: Renames = (
    (r"^language_model\.lm_head", "lm_head"),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(?=vision_tower\.|multi_modal_projector)", "model."),
)
KNOWN_RENAMES: list[Renames] = [
    _WITH_VISION,
    (*_WITH_VISION, (r"vision_tower\.vision_model\.", "vision_tower.")),
    (
        (r"encoder\.layer\.", "layers."),
        (r"attention\.attention\.(q|k|v)(uery|ey|alue)$", r"attention.\1_proj"),
        (r"attention\.output\.dense$", "attention.o_proj"),
        (r"intermediate\.dense$", "mlp.fc1"),
        (r"output\.dense$", "mlp.fc2"),
    ),
    ((r"\.block_sparse_moe\.", ".mlp."),),
]
# The first parts of the paths in a model without its head, and the prefix that they
# have in the model with one.
_GPT2 = {"h", "ln_f", "wpe", "wte"}
_BLOOM = {"h", "ln_f", "word_embeddings"}
_BARE = [
    (_GPT2, "transformer."),
    (_BLOOM, "transformer."),
    ({"embed_tokens", "layers", "norm"}, "model."),
]


def _last(module: str) -> str:
    return module.rpartition(".")[2]


def is_embedding(module: str, site: Site) -> bool:
    """Whether a weight is an embedding: by its layer, or else by its module's name."""
    if known := of_layer(site) or of_name(site):
        return known.kind == "embedding"
    return _last(module) in _EMBEDDINGS or _is_shared(module, site)


def _is_shared(module: str, site: Site) -> bool:
    """Whether this is the one embedding of an encoder and a decoder, as in T5."""
    if _last(module) != "shared" or site.bias is not None:
        return False
    encoder = site.module.removesuffix("shared") + "encoder."
    return any(other.path.startswith(encoder) for other in site.model.weights)


def is_token_table(module: str, site: Site) -> bool:
    named = _last(module) in _TOKEN_TABLES or _is_shared(module, site)
    return named and len(site.shape) == 2 and is_embedding(module, site)


def is_head(module: str) -> bool:
    return _last(module) in _HEADS


def in_task_head(path: str) -> bool:
    return any(name in path.split(".") for own in TASK_HEADS.values() for name in own)


def is_lm_head(module: str) -> bool:
    return module in _OTHER_LM_HEADS.values() or _last(module) == "lm_head"


def is_output(site: Site) -> bool:
    """Whether a weight is the model's last layer."""
    # Names such as "decoder" are common, so there the shape must agree.
    return is_head(site.module) or (
        is_lm_head(site.module)
        and any(
            is_token_table(other.module, other) and other.shape == site.shape
            for other in site.model.weights
        )
    )


def is_experts(site: Site) -> bool:
    """Whether a weight holds the same matrix of every expert."""
    named = _last(site.parent) == "experts" and site.name in (
        "gate_up_proj",
        "down_proj",
    )
    return named and len(site.shape) == 3


def is_router(site: Site) -> bool:
    """Whether a matrix picks among such experts. transformers gives it no layer."""
    block, _, name = site.parent.rpartition(".")
    beside = site.model.at(block, "experts", "down_proj")
    return name in ("gate", "router") and beside is not None and is_experts(beside)


def missing_uses(table: str, weights: Mapping[str, Site], head: bool) -> list[str]:
    """The modules that transformers ties to an embedding, and that this model lacks.

    A checkpoint holds a tied array once, so code that runs on it uses one entry where
    torch has several modules.

    Args:
        table: The embedding's name.
        weights: The model's weights, by their modules' names in torch.
        head: False if the torch model is known to have no language model's head.
    """
    site = weights[table]
    if site.facts or not is_token_table(table, site):
        return []
    uses = []
    if _last(table) == "shared":
        for part in "encoder.", "decoder.":
            start = table.removesuffix("shared") + part
            if any(name.startswith(start) for name in weights):
                uses.append(f"{start}embed_tokens")
    if head and not any(_is_a_head_for(site, *item) for item in weights.items()):
        other = [v for k, v in _OTHER_LM_HEADS.items() if k in weights]
        # An encoder such as BERT has a head only if the layers before it are there.
        is_encoder = _last(table.rpartition(".")[0]) == "embeddings"
        uses += other[:1] or ([] if is_encoder else ["lm_head"])
    return [name for name in uses if name not in weights]


def _is_a_head_for(table: Site, module: str, site: Site) -> bool:
    names = module.split(".")
    if is_head(module) or {*_CLASSIFIERS, "qa_outputs"} & set(names):
        return True
    return (
        sorted(site.shape) == sorted(table.shape)
        and site.path.count(".") <= table.path.count(".") + 1
        and not any(re.search(r"(^|_)\d+$", name) for name in names)
        and not is_embedding(module, site)
    )


def renamed(renames: Renames, module: str) -> str:
    for pattern, replacement in renames:
        module = re.sub(pattern, replacement, module)
    return module


def add_prefix(prefix: str, roots: set[str]) -> Renames:
    """The substitution that puts `prefix` before paths that start with `roots`."""
    first = "|".join(map(re.escape, sorted(roots)))
    return ((rf"^(?=(?:{first})(?:\.|$))", prefix),) if prefix and roots else ()


def lost_prefix(model: Model, task: str | None) -> Renames:
    """Gives paths the start that they have in torch, where that is known to differ."""
    if len(model.origins) == 1 and (start := next(iter(model.origins))):
        return ((f"^{re.escape(start)}", ""),)
    with_head = task in (*LANGUAGE_TASKS, *TASK_HEADS)
    for roots, prefix in _BARE:
        is_usual = roots is _GPT2 and task is None and not model.origins
        if roots <= model.roots and (with_head or is_usual):
            body = roots | (model.roots & {"word_embeddings_layernorm"})
            return add_prefix(prefix, body)
    return ()


def doubt_about_names(model: Model, task: str | None) -> str | None:
    """Why PEFT may not find a model's modules under their own paths."""
    is_bare = {"embeddings", "encoder"} <= model.roots
    if is_bare and task in (*LANGUAGE_TASKS, *TASK_HEADS):
        return (
            'A model with a head has a first part such as "bert." before these paths. '
            "Add it with `rename`."
        )
    if model.origins:
        several = "The model holds several torch modules. Save the params of each."
        return several if len(model.origins) > 1 else None
    if model.roots >= _BLOOM and task is None:
        return (
            'A language model has "transformer." before these paths. If the adapter is '
            'for one, pass task_type="CAUSAL_LM"; if not, "FEATURE_EXTRACTION".'
        )
    if any(".attention.attention." in site.path for site in model.weights):
        return (
            "transformers 5 renames this checkpoint's layers as it loads them "
            '("encoder.layer.0.attention.attention.query" becomes '
            '"layers.0.attention.q_proj"). Adapt the loaded model\'s state_dict, or '
            "give its names with `rename`."
        )
    if model.roots >= {"language_model", "vision_tower"}:
        return (
            "transformers 5 renames this checkpoint's layers as it loads them "
            '("language_model.model" becomes "model.language_model", and '
            '"vision_tower" becomes "model.vision_tower"). Adapt the loaded model\'s '
            "state_dict, or give its names with `rename`."
        )
    return None
