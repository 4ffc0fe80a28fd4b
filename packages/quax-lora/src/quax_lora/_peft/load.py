"""Loading an adapter onto its base."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import quax

from .._adapt.attach import adapted
from .._adapt.ties import identity, tied
from .._base.types import ModelT, Weight
from .._base.value import replace
from .._model.disguised import refuse_disguised
from .._model.layout import LayoutOption, checked_layout
from .._model.sites import Model, Site
from . import base, factors, ties, tokens, whole
from .contents import Contents, read_contents
from .names import Names
from .processes import entries
from .tensors import Rename


@quax.sees_leaves
def load_adapter(
    model: ModelT,
    folder: str | os.PathLike[str],
    *,
    layout: LayoutOption = None,
    rename: Rename | None = None,
) -> ModelT:
    """Put an adapter in PEFT's format on its base model.

    Args:
        model: The base, plain or quantised. It is not changed. If the adapter was
            trained on a quantised base, the result's is quantised in the same way. If
            it was trained on another adapter, the model must have that, merged or not.
        folder: Holds `adapter_config.json` and `adapter_model.safetensors`.
        layout: As in [`loraify`][quax_lora.loraify]. It is needed only for a square
            weight of which nothing else tells the orientation.
        rename: Gives the path in the file for a module's path in this model. A
            model whose paths only lack the file's first part needs none, nor do the
            checkpoints of ViT, Gemma 3 and Mixtral, which transformers renames.

    Returns:
        The adapted model.

    Raises:
        AdapterError: If a file is damaged, uses an unsupported option, lacks a
            tensor, or has one that does not fit the model.
        FileNotFoundError: If a file is missing.
    """
    refuse_disguised(model, "`load_adapter`")
    given = Model(model)
    layout = checked_layout(layout, given)
    file, names = read_contents(Path(folder), ties.with_each_use(given), rename)

    def with_leaves(names: Names, changes: Mapping[Site, Weight]) -> Names:
        if not changes:
            return names
        return Names.of_file(Model(names.tree.with_leaves(changes)), rename, file.keys)

    names = with_leaves(names, base.quantised_as(file.record, names, file.path))
    base.check_earlier_adapter(file.record, names, file.path)
    tree, resized = names.tree, tokens.resized(file, names)
    # The rest goes on the resized tensors. Those are at new sites, of the same indices.
    rest = _new_leaves(file, with_leaves(names, resized), layout)
    by_index = {site.index: x for site, x in (resized | rest).items()}
    leaves = {x: by_index[x.index] for x in tree.sites if x.index in by_index}
    changes = {site: x for site, x in leaves.items() if x is not site.leaf}
    if len(tree.sites) == len(given.sites):
        return adapted(tree, changes)

    # One entry for each tied tensor again, quantised as it now is.
    now = {site.path: site.leaf for site in tree.sites}
    given = Model(given.with_leaves({site: now[site.path] for site in given.sites}))
    by_path = {site.path: x for site, x in changes.items()}
    return adapted(given, ties.once_for_all_uses(by_path, given, file.path.parent))


def _new_leaves(
    file: Contents, names: Names, layout: LayoutOption
) -> dict[Site, Weight]:
    """A leaf for each tensor that the file changes, tied as they were in training."""
    updates, tensors = factors.read_updates(file, names)
    changes: dict[Site, Weight] = {
        **factors.adapted_weights(updates, file, names, layout),
        **tokens.trained_tokens(file, names, layout),
    }
    changes |= whole.replaced(tensors, file, names, changes)

    sites = {site.path: site for site in changes}
    paths = file.record.tied.items()
    pairs = [(sites[x], sites[y]) for x, y in paths if x in sites and y in sites]
    for site, leader in pairs + tokens.tied_pairs(changes, file, names):
        is_same = identity(site.leaf) == identity(leader.leaf)
        if is_same or np.array_equal(entries(site.leaf), entries(leader.leaf)):
            changes[site] = tied(replace(changes[leader], base=site.leaf), site, leader)
    return changes
