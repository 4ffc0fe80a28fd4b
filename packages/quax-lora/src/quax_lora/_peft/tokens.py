"""Reading new tokens: a resized embedding or head, and `trainable_token_indices`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import quax

from .._adapt.attach import train_tokens
from .._adapt.ties import agree
from .._adapt.tokens import checked_tokens, vocabulary_axis
from .._adapter import Constant, root_of
from .._model import families
from .._model.kinds import is_table
from .._model.layout import LayoutOption
from .._model.sites import Site
from .._trainable import FixedArray, TokenArray
from .config import Config
from .names import Names
from .storage import TENSORS, AdapterError
from .tensors import PREFIX, TOKEN_WRAPPER, TOKENS_KEY, torch_axes
from .whole import entries, matches

Tensors = dict[str, np.ndarray]


def unwrapped(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """A file's trained rows by their modules, and its other tensors by plain keys."""
    rows, others = {}, {}
    for key, tensor in tensors.items():
        if key.endswith(f".{TOKENS_KEY}"):
            rows[key.removesuffix(f".{TOKENS_KEY}")] = tensor
        else:
            others[key.replace(f".{TOKEN_WRAPPER}.base_layer.", ".")] = tensor
    return rows, others


def resized(
    tensors: Tensors, names: Names, replaces: Callable[[str], bool]
) -> dict[Site, Any]:
    """The embeddings and heads that the file holds with another vocabulary.

    Args:
        tensors: The file's tensors.
        names: Finds them in the model.
        replaces: Whether a key's tensor replaces the model's, so that only its shape
            matters here. Any other must start with the model's own rows.
    """
    changes = {}
    for key, tensor in tensors.items():
        site = names.tensor(re.sub(r"\.base_layer(?=\.)", "", key))
        if site is None or tensor.ndim != len(site.shape) or not _has_vocabulary(site):
            continue
        order = torch_axes(site)
        axis, shape = order[0], tuple(site.shape[i] for i in order)
        if tensor.shape[1:] != shape[1:] or not tensor.size:
            continue
        kept = min(len(tensor), shape[0])
        if replaces(key):
            rest = np.zeros_like(tensor[kept:])
        else:
            # A base that was resized apart from the file has other new rows.
            same = matches(site, tensor[:kept], entries(site).transpose(order)[:kept])
            differing = np.flatnonzero(~same.reshape(kept, -1).all(1))
            if differing.size and differing[0] < kept / 2:
                continue
            kept = int(differing[0]) if differing.size else kept
            rest = tensor[kept:]
        if rest.size or kept < shape[0]:
            constant = Constant(rest.transpose(np.argsort(order)))
            changes[site] = FixedArray(site.leaf, constant, kept, axis)
    return changes


def _has_vocabulary(site: Site) -> bool:
    if families.is_lm_head(site.parent) or site.parent == "embed_out":
        return len(site.shape) in (1, 2)
    return len(site.shape) == 2 and is_table(site)


def trained_tokens(
    rows: Tensors, names: Names, config: Config, layout: LayoutOption
) -> dict[Site, Any]:
    """The leaves for the modules whose trained rows a file holds."""
    where = f"In {config.path.with_name(TENSORS)}"
    option, changes = config.trainable_token_indices, {}
    for name in option if isinstance(option, Mapping) else [""] * bool(option):
        # PEFT stores nothing for a head that is tied to the embedding.
        is_tied = rows and families.is_lm_head(name)
        if not is_tied and not any(module.endswith(name) for module in rows):
            raise AdapterError(
                f'{config.path} sets "trainable_token_indices", and {TENSORS} lacks '
                f"{name or '<embedding>'}.{TOKENS_KEY}. Check that the two files were "
                "saved together."
            )
    for module, value in rows.items():
        key, site = f"{PREFIX}{module}.{TOKENS_KEY}", names.weight(module)
        indices = config.tokens(module)
        if site is None and _repeats_the_embedding(module, rows):
            continue
        if site is None or indices is None or len(site.shape) != 2:
            raise AdapterError(
                f'{where}, {key} is unused: "trainable_token_indices" does not select '
                "it, or the model has no matrix for it. A head whose tokens differ "
                "from the embedding's needs an entry of its own."
            )
        axis = vocabulary_axis(site, layout)
        try:
            tokens = checked_tokens(indices, site, axis)
        except ValueError as error:
            raise AdapterError(f"{where}, {key} does not fit. {error}") from None
        if value.shape != (wanted := (len(tokens), site.shape[1 - axis])):
            raise AdapterError(
                f"{where}, {key} must have shape {wanted}, got {value.shape}."
            )
        changes[site] = train_tokens(site.leaf, tokens, axis, value)
    return changes


def _repeats_the_embedding(module: str, rows: Tensors) -> bool:
    others = (x for name, x in rows.items() if name != module)
    return any(np.array_equal(x, rows[module]) for x in others)


def tied_pairs(
    changes: Mapping[Site, Any], names: Names, config: Config, is_ours: bool
) -> list[tuple[Site, Site]]:
    """Each weight that takes its trained rows from an embedding, and that embedding."""
    option = config.trainable_token_indices
    listed = tuple(option) if isinstance(option, Mapping) else ()
    named = [x for x in names.tree.weights if names.module(x).endswith(listed)]

    def same_rows(x: Any, table: TokenArray) -> bool:
        return (
            isinstance(x, TokenArray) and x.tokens == table.tokens and agree(x, table)
        )

    pairs = {
        use: table
        for table, leaf in changes.items()
        if isinstance(leaf, TokenArray) and not families.is_lm_head(table.module)
        for use in tied_uses(table)
        if use in named or not is_ours
        if use not in changes or (not is_ours and same_rows(changes[use], leaf))
    }
    if left := [site for site in named if site not in changes and site not in pairs]:
        raise AdapterError(
            f"The adapter in {config.path.parent} was trained with {left[0].path!r} "
            "tied to the embedding, and in this model the two differ. Check that this "
            "is the adapter's base."
        )
    # Two embeddings that hold the same rows each follow the other: keep one way.
    return [
        (x, y) for x, y in pairs.items() if pairs.get(y) is not x or x.index > y.index
    ]


def tied_uses(table: Site) -> list[Site]:
    """The other entries that hold this embedding, and that PEFT would train with it."""

    def same(other: Site) -> bool:
        is_use = families.is_lm_head(other.module) or other.module == "embed_out"
        if other is table or not (
            is_use or families.is_token_table(other.module, other)
        ):
            return False
        return np.array_equal(
            *(quax.materialise(root_of(x.leaf)) for x in (table, other))
        )

    return list(filter(same, table.model.weights)) if is_table(table) else []
