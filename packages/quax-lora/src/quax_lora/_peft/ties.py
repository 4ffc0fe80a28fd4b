"""An embedding that is one entry in our model, and several modules in torch's.

A checkpoint with a tied head holds the embedding alone, so JAX code uses that entry
twice, and an update to it changes both uses. PEFT changes only the modules that the
file names. The two agree if the file repeats the update for each of the others.

The params of `from_torch` know those modules, so saving and loading work on a copy with
an entry for each. For any other dict we go by the names.
"""

import collections
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import quax

from .._adapter import is_adapter
from .._base.types import Weight
from .._base.value import replace
from .._model import families
from .._model.sites import Model, Site
from .config import Config
from .processes import entries
from .storage import AdapterError
from .tensors import EMBEDDING_KEYS, LINEAR_KEYS, MAGNITUDE_KEY, Tensors


def with_each_use(tree: Model) -> Model:
    """A model of `from_torch`, with an entry for each name of a tied tensor."""
    uses: dict[int, dict[str, Weight]] = collections.defaultdict(dict)
    for site in tree.sites:
        for name in site.ties:
            x = site.leaf
            own = replace(x, tie=(name, site.torch_name)) if is_adapter(x) else x
            uses[id(site.layer)][name] = own
    if not uses:
        return tree
    extend = lambda x: {**x, **uses[id(x)]} if id(x) in uses else x
    is_leaf = lambda x: id(x) in uses or quax.is_value(x)
    return Model(jax.tree.map(extend, tree.tree, is_leaf=is_leaf))


def once_for_all_uses(
    changes: Mapping[str, Weight], tree: Model, folder: Path
) -> dict[Site, Weight]:
    """New leaves for `tree`, from those by the paths of `with_each_use(tree)`."""
    for site in tree.sites:
        start = site.path.removesuffix(site.torch_name)
        for name in site.ties:
            pair = [changes.get(x, site.leaf) for x in (site.path, start + name)]
            if pair[0] is not pair[1] and not _same_entries(*pair):
                raise AdapterError(
                    f"The adapter in {folder} changes {site.torch_name} and {name} in "
                    "different ways, and the model has one tensor for both. To untie "
                    f'them, first set params["{name}"] = params["{site.torch_name}"].'
                )
    return {site: changes[site.path] for site in tree.sites if site.path in changes}


def _same_entries(*pair: Weight) -> bool:
    """Up to the rounding of sums, which a head's factors take in another order."""
    x, y = (entries(w, jnp.float32) for w in pair)
    return x.shape == y.shape and np.allclose(x, y, 0, 1e-6 * np.abs(x).max())


def tensors_of(module: str, tensors: Tensors) -> Tensors:
    """A module's tensors, by the rest of their keys."""
    start = f"{module}."
    return {k.removeprefix(start): x for k, x in tensors.items() if k.startswith(start)}


def repeated(own: Tensors, use: str) -> Tensors:
    """An embedding's tensors, as a module that is tied to it would hold them."""
    if not families.is_lm_head(use):
        return own
    # A head takes features to tokens, so the factors swap places.
    swapped = {
        EMBEDDING_KEYS["a"]: LINEAR_KEYS["b"],
        EMBEDDING_KEYS["b"]: LINEAR_KEYS["a"],
    }
    return {swapped.get(k, k): x.T if k in swapped else x for k, x in own.items()}


def remedy(table: Site, uses: list[str]) -> str:
    entries = " and ".join(f'params["{use}.weight"]' for use in uses)
    return (
        f"Give the model an entry for each use, as in {entries} = "
        f'params["{table.path}"], and use it in the forward pass.'
    )


def to_repeat(
    table: str, weights: Mapping[str, Site], own: Tensors, task: str | None
) -> tuple[list[str], str | None]:
    """The modules for which a save must repeat the tensors `own` of an embedding.

    Returns:
        Those, or else the reason why PEFT cannot tie them.
    """
    head = task in (None, *families.LANGUAGE_TASKS)
    uses = families.missing_uses(table, weights, head)
    if not any(map(families.is_lm_head, uses)):
        return uses, None
    site = weights[table]
    if MAGNITUDE_KEY in own:
        reason = "its DoRA takes other norms in a head than in an embedding"
    elif "weight" in own and uses != ["lm_head"]:
        reason = "it cannot tie fully trained copies in this family of models"
    elif any(
        other is not site and families.is_token_table(name, other)
        for name, other in weights.items()
    ):
        reason = "the model has other entries that may be the same embedding"
    else:
        return uses, None
    return [], (
        f"If {site.path!r} also serves as {' and '.join(uses)}, PEFT will give other "
        f"results with this adapter, since {reason}. Use `save_merged`, or adapt the "
        f"uses separately. {remedy(site, uses)}"
    )


def without_repeats(
    tensors: Tensors, weights: Mapping[str, Site], config: Config, is_ours: bool
) -> Tensors:
    """A file's tensors, less those that only repeat an embedding's for a tied use.

    Raises if the file changes an embedding, and leaves a tied use of it unchanged.
    """
    tensors = dict(tensors)
    for table, site in weights.items():
        uses = families.missing_uses(table, weights, head=True)
        if not uses or not (own := _changes(tensors_of(table, tensors))):
            continue
        unchanged = []
        for use in uses:
            theirs, wanted = tensors_of(use, tensors), repeated(own, use)
            if not theirs:
                unchanged.append(use)
            elif config.alpha(use) == config.alpha(table) and _same(
                theirs, wanted, use
            ):
                for ending in theirs:
                    del tensors[f"{use}.{ending}"]
        if not config.may_have_lm_head:
            unchanged = [use for use in unchanged if not families.is_lm_head(use)]
        is_trained = "weight" not in own or config.saves(table)
        if unchanged and is_trained and not is_ours:
            _refuse_untied(table, site, unchanged, config)
    return tensors


def _changes(tensors: Tensors) -> Tensors:
    """Leaves out the copy of the base that PEFT stores beside an update."""
    return {k: x for k, x in tensors.items() if not k.startswith("base_layer.")}


def _same(theirs: Tensors, wanted: Tensors, use: str) -> bool:
    theirs = _changes(theirs)
    return (
        theirs.keys() == wanted.keys()
        and not (MAGNITUDE_KEY in theirs and families.is_lm_head(use))
        and all(np.array_equal(x, wanted[k]) for k, x in theirs.items())
    )


def _refuse_untied(table: str, site: Site, uses: list[str], config: Config) -> None:
    # PEFT can tie only an embedding of this name.
    if config.ensure_weight_tying and table.rpartition(".")[2] == "embed_tokens":
        return
    raise AdapterError(
        f"The adapter in {config.path.parent} changes {table} and not "
        f"{' or '.join(uses)}, but the model has only {site.path!r} for all of them. "
        f"If the head is tied, the update would change it too. {remedy(site, uses)}"
    )
