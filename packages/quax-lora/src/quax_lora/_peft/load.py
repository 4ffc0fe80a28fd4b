"""Loading an adapter onto its base."""

import dataclasses
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

import quax

from .._adapt.attach import adapted, attach, make_trainable
from .._adapt.ties import identity, tied
from .._base.value import replace
from .._model import families
from .._model.disguised import refuse_disguised
from .._model.kinds import is_hidden_linear, is_outside_layers, is_table
from .._model.layout import OUT_IN, Layout, LayoutOption, checked_layout
from .._model.patterns import has_suffix
from .._model.sites import Model, Site, enclosing, listing
from . import base, parameters, storage, ties, tokens
from .config import read_config
from .names import Names
from .orient import Update, is_from_like_model, orient
from .storage import AdapterError
from .tensors import (
    COUNTER_KEY,
    EMBEDDING_KEYS,
    LINEAR_KEYS,
    MAGNITUDE_KEY,
    PREFIX,
    Record,
    Rename,
    file_shape,
    from_file,
    read_record,
    swapped,
)
from .whole import as_in_model, entries, fixed, matches

_Model = TypeVar("_Model")

# For each ending of a key: which array it is, and whether of an embedding.
_ENDINGS = {
    **{key: (name, False) for name, key in LINEAR_KEYS.items()},
    **{key: (name, True) for name, key in EMBEDDING_KEYS.items()},
    MAGNITUDE_KEY: ("magnitude", None),
    f"{MAGNITUDE_KEY}.weight": ("magnitude", None),
}


@quax.sees_leaves
def load_adapter(
    model: _Model,
    folder: str | os.PathLike[str],
    *,
    layout: LayoutOption = None,
    rename: Rename | None = None,
) -> _Model:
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
    tree = Model(model)
    return _Loader(tree, Path(folder), checked_layout(layout, tree), rename).model()


def _is_spare(key: str, keys: Collection[str]) -> bool:
    used = re.sub(r"\.(modules_to_save|original_module)\.", ".", key)
    return used != key and used in keys


class _Loader:
    """Matches one adapter's files with one model."""

    def __init__(
        self, tree: Model, folder: Path, layout: LayoutOption, rename: Rename | None
    ) -> None:
        self.given, tree = tree, ties.with_each_use(tree)
        self.tree, self.layout, self.rename = tree, layout, rename
        self.config, self.path, (tensors, metadata) = storage.read_pair(
            folder,
            lambda config, path: (
                read_config(config),
                path,
                storage.read_tensors(path),
            ),
        )
        tensors = {k: x for k, x in tensors.items() if not has_suffix(k, COUNTER_KEY)}
        for key, tensor in tensors.items():
            if not key.startswith(PREFIX):
                raise self.error(f"{key} is unused: every key must start with {PREFIX}")
            if not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise self.error(f"{key} must be floating-point, got {tensor.dtype}.")
        tensors = {key.removeprefix(PREFIX): x for key, x in tensors.items()}
        self.record = read_record(metadata, self.path)
        self.keys = list(tensors)
        self.names = Names.of_file(tree, rename, self.keys)
        self.rows, tensors = tokens.unwrapped(tensors)
        # Some options make PEFT write each tensor of `modules_to_save` thrice.
        self.tensors = ties.without_repeats(
            {key: x for key, x in tensors.items() if not _is_spare(key, tensors)},
            self.names.weights(),
            self.config,
            self.record is not None,
        )
        self.add_implied_modules()

    def model(self) -> Any:
        record = self.record or Record()
        self.change_base(base.quantised_as(record, self.names, self.path))
        base.check_earlier_adapter(self.record, self.names, self.path)

        def replaces(key: str) -> bool:
            return (
                key in record.in_full or key in record.frozen or self.config.saves(key)
            )

        # The rest of the adapter goes on the resized tensors.
        tree, resized = self.tree, tokens.resized(self.tensors, self.names, replaces)
        self.change_base(resized)
        changes = {site.index: x for site, x in resized.items()}
        changes |= {site.index: x for site, x in self.tied(self.load()).items()}
        sites = [x for x in tree.sites if changes.get(x.index, x.leaf) is not x.leaf]
        if len(tree.sites) > len(self.given.sites):
            # One entry for each tied tensor again, quantised as it now is.
            now = {site.path: site.leaf for site in tree.sites}
            given = self.given
            given = Model(given.with_leaves({x: now[x.path] for x in given.sites}))
            by_path = {site.path: changes[site.index] for site in sites}
            once = ties.once_for_all_uses(by_path, given, self.path.parent)
            return adapted(given, once)
        return adapted(tree, {site: changes[site.index] for site in sites})

    def change_base(self, changes: dict[Site, Any]) -> None:
        if changes:
            self.tree = Model(self.tree.with_leaves(changes))
            self.names = Names.of_file(self.tree, self.rename, self.keys)

    def tied(self, changes: dict[Site, Any]) -> dict[Site, Any]:
        """The new leaves, tied as they were in training."""
        sites = {site.path: site for site in changes}
        paths = self.record.tied.items() if self.record else ()
        pairs = [(sites[x], sites[y]) for x, y in paths if x in sites and y in sites]
        is_ours = self.record is not None
        pairs += tokens.tied_pairs(changes, self.names, self.config, is_ours)
        for site, leader in pairs:
            is_same = identity(site.leaf) == identity(leader.leaf)
            if is_same or np.array_equal(entries(site), entries(leader)):
                changes[site] = tied(
                    replace(changes[leader], base=site.leaf), site, leader
                )
        return changes

    def add_implied_modules(self) -> None:
        """PEFT also saves modules that the config does not list, for two options."""
        config, whole, factored = self.config, set(), set()
        for key in self.tensors:
            module, is_factor, _ = key.partition(".lora_")
            if is_factor:
                factored.add(module)
            elif ".base_layer." not in key:
                whole.add(key.rpartition(".")[0])

        def is_tied(module: str) -> bool:
            named = families.is_lm_head(module) or module.endswith("embed_tokens")
            return named and config.ensure_weight_tying

        saved = list(config.modules_to_save)
        if any(has_suffix(name, "embed_tokens") for name in saved):
            saved += filter(is_tied, whole)
        if self.record is None:
            names = {name for module in whole for name in module.split(".")}
            heads = families.TASK_HEADS.get(config.task or "", ())
            saved += names.intersection(heads)
        self.config = dataclasses.replace(
            config, modules_to_save=saved, tied_targets=tuple(filter(is_tied, factored))
        )

    def error(self, message: str) -> AdapterError:
        return AdapterError(f"In {self.path}, {message}")

    def missing(self, key: str, option: str) -> AdapterError:
        return self.error(
            f'{key} is missing, though "{option}" in {self.config.path.name} calls for '
            "it. Check that this is the adapter's base model and config."
        )

    def load(self) -> dict[Site, Any]:
        bare = parameters.take_updates(self.tensors, self.names, self.config)
        updates, whole = {update.site: update for update in bare}, {}
        for key, tensor in self.tensors.items():
            if ending := next((e for e in _ENDINGS if key.endswith(f".{e}")), None):
                self.add_factor(updates, key, ending)
            else:
                whole[key] = tensor
        self.check_complete(updates)
        if self.record is None:
            self.check_peft_ran(updates)

        changes = self.adapted_weights(list(updates.values()))
        changes |= tokens.trained_tokens(
            self.rows, self.names, self.config, self.layout
        )
        expected = self.trained_in_full(updates)
        record = self.record or Record()
        for key, tensor in whole.items():
            site = self.site_of(key)
            value = as_in_model(key, tensor, site, self.config, self.record is not None)
            if site in changes:
                self.check_is_base(key, value, site, updates)
            elif key in record.in_full or (site in expected and site.is_parameter):
                changes[site] = make_trainable(site.leaf, value)
            elif key in record.frozen or site in expected:
                changes[site] = fixed(site, value)
            else:
                self.check_is_base(key, value, site, updates)
        for site, option in expected.items():
            if site not in changes:
                key = self.names.key(site)
                if any(weight.parent == site.parent for weight in updates):
                    key = ".base_layer.".join(key.rsplit(".", 1))
                raise self.missing(PREFIX + key, option)
        return changes

    def add_factor(self, updates: dict[Site, Update], key: str, ending: str) -> None:
        module = key.removesuffix(f".{ending}")
        name, is_embedding = _ENDINGS[ending]
        if (site := self.names.weight(module)) is None:
            raise self.unused(key, [site.module for site in self.tree.weights])
        if not self.config.targets(module):
            raise self.error(
                f'{PREFIX}{key} is unused: "target_modules" and the other options in '
                f"{self.config.path.name} do not select {module!r}."
            )
        if name == "magnitude" and not self.config.use_dora:
            raise self.error(f'{PREFIX}{key} is unused, as "use_dora" is not set.')
        embeds = any(f"{module}.{k}" in self.tensors for k in EMBEDDING_KEYS.values())
        update = updates.setdefault(
            site,
            Update(
                module,
                site,
                self.config.rank(module),
                self.config.alpha(module),
                embeds,
            ),
        )
        if (
            update.module != module
            or name in update.arrays
            or is_embedding == (not embeds)
        ):
            raise self.error(
                f"{PREFIX}{key} is unused: {update.key(name)} is for the same weight."
            )
        update.arrays[name] = self.tensors[key]

    def unused(self, key: str, paths: list[str]) -> AdapterError:
        remedy = (
            "Check that this is the adapter's base, or map its names with `rename`."
        )
        names = key.split(".")
        if (
            any(map(families.is_lm_head, enclosing(key)))
            or any(map(families.is_head, names))
            or {"embed_tokens", "pre_classifier", "qa_outputs"}.intersection(names)
        ):
            remedy += (
                " If it is a head, give the model that first. A module that is tied to "
                "the embedding needs an entry of its own, as in "
                'params["lm_head.weight"] = the embedding, and the forward pass must '
                "use it."
            )
        return self.error(
            f"{PREFIX}{key} is unused: the model has no tensor for it. {remedy} The "
            f"model has:{listing(paths)}"
        )

    def check_complete(self, updates: dict[Site, Update]) -> None:
        for update in updates.values():
            for name in "ab":
                if name not in update.arrays:
                    raise self.missing(update.key(name), "target_modules")
            if self.config.use_dora and "magnitude" not in update.arrays:
                raise self.missing(update.key("magnitude"), "use_dora")
        linear_only = self.config.target_modules == "all-linear"
        for site in self.tree.weights:
            module = self.names.module(site)
            if site in updates or is_outside_layers(site) or module in self.rows:
                continue
            if not self.config.targets(module):
                continue
            if not linear_only or (
                len(site.shape) == 2 and is_hidden_linear(site, None)
            ):
                embeds = families.is_embedding(module, site)
                raise self.missing(
                    Update(module, site, 0, 0, embeds).key("a"), "target_modules"
                )
        if not updates:
            raise self.error("there is no LoRA tensor. Save the adapter again.")

    def check_peft_ran(self, updates: dict[Site, Update]) -> None:
        """We apply an update wherever its weight is used, and PEFT may not have."""
        for site, update in updates.items():
            why = site.origin and site.origin.obstacle(site.torch_name)
            if why and all(update.arrays[name].any() for name in "ab"):
                raise self.error(
                    f"PEFT does not compute {update.module} as its weights with the "
                    f"update added: {why}. Merge the adapter with PEFT, and load the "
                    "merged weights."
                )

    def adapted_weights(self, updates: list[Update]) -> dict[Site, Any]:
        like = self.record if is_from_like_model(updates, self.record) else None
        layouts = orient(updates, self.layout, like, self.config, self.path)
        # Static data is part of a pytree's structure, so leave it unset where saving
        # arrives at the file's names anyway.
        usual = families.lost_prefix(self.tree, None)
        is_usual = not families.doubt_about_names(self.tree, None) and all(
            families.renamed(usual, u.site.module) == u.module for u in updates
        )
        renames = (
            None if is_usual or (like and like.default_names) else self.names.renames
        )
        loftq = self.record is not None and self.record.loftq
        return {
            update.site: replace(
                self.attached(update, layout), renames=renames, loftq=loftq
            )
            for update, layout in zip(updates, layouts)
        }

    def attached(self, update: Update, layout: Layout) -> Any:
        shape, rank, arrays = update.site.shape, update.rank, dict(update.arrays)
        if "magnitude" in arrays:
            wanted = file_shape("magnitude", shape, layout, rank)
            if arrays["magnitude"].shape != wanted:
                raise self.error(
                    f"{update.key('magnitude')} must have shape {wanted}, got "
                    f"{arrays['magnitude'].shape}."
                )
        _, before = (self.record or Record()).layouts.get(update.module, (None, layout))
        if update.is_embedding and len(shape) == 2 and before.kind == "linear":
            # It was trained as a linear layer, and resumes as one.
            layout = before
            if before == OUT_IN:
                arrays = swapped(arrays)
        arrays = {k: from_file(k, x, shape, layout, rank) for k, x in arrays.items()}
        return attach(
            update.site.leaf,
            layout,
            **arrays,
            alpha=update.alpha,
            rslora=self.config.use_rslora,
            dropout=self.config.lora_dropout,
            dora=self.config.use_dora,
        )

    def trained_in_full(self, updates: dict[Site, Update]) -> dict[Site, str]:
        """The tensors that the config says are replaced, and by which option."""
        expected = {}
        if self.config.bias != "none":
            beside = updates if self.config.bias == "lora_only" else None
            expected = dict.fromkeys(self.tree.biases(beside), "bias")
        # PEFT saves a module's statistics with it. Our record lists those that we do.
        statistics = [x for x in self.tree.sites if x.is_statistic and not self.record]
        for site in (*self.tree.parameters(), *statistics):
            if self.config.saves(self.names.key(site)):
                expected[site] = "modules_to_save"
        return expected

    def site_of(self, key: str) -> Site:
        site = self.names.tensor(key.replace(".base_layer", ""))
        if site is None:
            raise self.unused(key, [site.path for site in self.tree.parameters()])
        return site

    def check_is_base(
        self, key: str, value: np.ndarray, site: Site, updates: dict[Site, Update]
    ) -> None:
        """PEFT stores embeddings and heads beside their updates. They must be ours."""
        named = (
            is_table(site)
            or families.is_head(site.parent)
            or families.is_lm_head(site.parent)
        )
        if not (named or (site in updates and ".base_layer." in key)):
            raise self.error(
                f'{PREFIX}{key} is unused: neither "bias" nor "modules_to_save" in '
                f"{self.config.path.name} calls for it."
            )
        if not matches(site, value, entries(site)).all():
            raise self.error(
                f"{PREFIX}{key} differs from the model's {site.path!r}: the adapter "
                "was trained on another base. If only this tensor differs, copy it "
                "from the file into the model first."
            )
