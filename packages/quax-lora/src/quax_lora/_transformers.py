"""What the names in Hugging Face's checkpoints tell that their arrays do not."""

from ._layout import of_layer, of_name
from ._sites import Model, Site

_EMBEDDINGS = {
    "embed_in",
    "embed_positions",
    "embed_tokens",
    "position_embeddings",
    "relative_attention_bias",
    "token_embedding",
    "position_embedding",
    "token_type_embeddings",
    "word_embeddings",
    "wpe",
    "wte",
}
_HEADS = {"classifier", "embed_out", "lm_head", "score"}


def is_embedding(module: str, site: Site) -> bool:
    """Whether a weight is an embedding: by its layer, or else by its module's name."""
    if known := of_layer(site) or of_name(site):
        return known.kind == "embedding"
    return module.rpartition(".")[2] in _EMBEDDINGS


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] in _HEADS


def restore_prefix(module: str, model: Model) -> str:
    """A module's full name, where the checkpoint is GPT-2's and lacks `transformer.`"""
    bare = {"h", "ln_f", "wpe", "wte"}
    if module.partition(".")[0] in bare and bare <= model.roots:
        return f"transformer.{module}"
    return module
