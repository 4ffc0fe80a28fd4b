"""Reading new tokens: a resized embedding or head, and `trainable_token_indices`."""

from collections.abc import Mapping

import numpy as np

import quax

from .._adapt.attach import train_tokens
from .._adapt.ties import agree
from .._adapt.tokens import checked_tokens, vocabulary_axis
from .._adapter import Constant, root_of
from .._base.types import Weight
from .._model import families
from .._model.kinds import is_table
from .._model.layout import LayoutOption
from .._model.sites import Site
from .._trainable import FixedArray, TokenArray
from .contents import Contents
from .names import Names
from .processes import entries
from .storage import TENSORS, AdapterError
from .tensors import PREFIX, TOKENS_KEY, Tensors, torch_axes, without_wrappers
from .whole import matches


def resized(file: Contents, names: Names) -> dict[Site, FixedArray]:
    """The embeddings and heads that the file holds with another vocabulary."""
    changes, record = {}, file.record
    for key, tensor in file.tensors.items():
        site = names.tensor(without_wrappers(key))
        if site is None or tensor.ndim != len(site.shape) or not _has_vocabulary(site):
            continue
        order = torch_axes(site)
        axis, shape = order[0], tuple(site.shape[i] for i in order)
        if tensor.shape[1:] != shape[1:] or not tensor.size:
            continue
        kept = min(len(tensor), shape[0])
        if key in record.in_full or key in record.frozen or file.config.saves(key):
            # The file's tensor will replace this one, so only the shape matters.
            rest = np.zeros_like(tensor[kept:])
        else:
            # It must start with the model's own rows. A base that was resized apart
            # from the file has other new ones.
            ours = entries(site.leaf).transpose(order)
            same = matches(site, tensor[:kept], ours[:kept])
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
    if families.is_lm_head(site.parent):
        return len(site.shape) in (1, 2)
    return len(site.shape) == 2 and is_table(site)


def trained_tokens(
    file: Contents, names: Names, layout: LayoutOption
) -> dict[Site, TokenArray]:
    """The leaves for the modules whose trained rows a file holds."""
    rows, config = file.rows, file.config
    option, changes = config.trainable_token_indices, {}
    if not isinstance(option, Mapping):  # A list is for the embedding, by any name.
        option = {"": option} if option else {}
    for name in option:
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
            raise file.error(
                f'{key} is unused: "trainable_token_indices" does not select '
                "it, or the model has no matrix for it. A head whose tokens differ "
                "from the embedding's needs an entry of its own."
            )
        axis = vocabulary_axis(site, layout)
        try:
            tokens = checked_tokens(indices, site, axis)
        except ValueError as error:
            raise file.error(f"{key} does not fit. {error}") from None
        if value.shape != (wanted := (len(tokens), site.shape[1 - axis])):
            raise file.error(f"{key} must have shape {wanted}, got {value.shape}.")
        changes[site] = train_tokens(site.leaf, tokens, axis, value)
    return changes


def _repeats_the_embedding(module: str, rows: Tensors) -> bool:
    others = (x for name, x in rows.items() if name != module)
    return any(np.array_equal(x, rows[module]) for x in others)


def tied_pairs(
    changes: Mapping[Site, Weight], file: Contents, names: Names
) -> list[tuple[Site, Site]]:
    """Each weight that takes its trained rows from an embedding, and that embedding."""
    option, is_ours = file.config.trainable_token_indices, file.is_ours
    listed = tuple(option) if isinstance(option, Mapping) else ()
    named = [x for x in names.tree.weights if names.module(x).endswith(listed)]

    def same_rows(x: Weight, table: TokenArray) -> bool:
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
            f"The adapter in {file.path.parent} was trained with {left[0].path!r} "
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
        name = other.module
        is_use = families.is_lm_head(name) or families.is_token_table(name, other)
        if other is table or not is_use:
            return False
        return np.array_equal(
            *(quax.materialise(root_of(x.leaf)) for x in (table, other))
        )

    return list(filter(same, table.model.weights)) if is_table(table) else []
