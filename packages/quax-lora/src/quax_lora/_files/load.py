"""Loading an adapter onto its base."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

import quax

from .. import _transformers
from .._attach import attach, make_trainable
from .._layout import OUT_IN, Layout, LayoutOption, check_layout, of_layer, of_name
from .._loraify import is_hidden_linear
from .._quantised import QuantisedArray
from .._sites import Model, Site, is_adapter, listing
from . import storage
from .config import read_config
from .names import Names
from .orient import Update, orient
from .storage import AdapterError
from .tensors import (
    EMBEDDING_KEYS,
    LINEAR_KEYS,
    MAGNITUDE_KEY,
    PREFIX,
    Rename,
    file_shape,
    from_file,
    read_record,
    torch_axes,
)

_Model = TypeVar("_Model")

# For each ending of a key: which array it is, and whether of an embedding.
_ENDINGS = {
    **{key: (name, False) for name, key in LINEAR_KEYS.items()},
    **{key: (name, True) for name, key in EMBEDDING_KEYS.items()},
    MAGNITUDE_KEY: ("magnitude", None),
    f"{MAGNITUDE_KEY}.weight": ("magnitude", None),
}


def load_adapter(
    model: _Model,
    folder: str | os.PathLike[str],
    *,
    layout: LayoutOption = None,
    rename: Rename | None = None,
) -> _Model:
    """Put an adapter in PEFT's format on its base model.

    Args:
        model: The base, plain or quantised. It is not changed.
        folder: Holds `adapter_config.json` and `adapter_model.safetensors`.
        layout: As in [`loraify`][quax_lora.loraify]. It is needed only for a square
            weight of which nothing else tells the orientation.
        rename: Gives the path in the file for a module's path in this model. A
            model whose paths only lack the file's first part needs none.

    Returns:
        The adapted model.

    Raises:
        AdapterError: If a file is damaged, uses an unsupported option, lacks a
            tensor, or has one that does not fit the model.
        FileNotFoundError: If a file is missing.
    """
    tree = Model(model)
    if adapted := [site for site in tree.sites if is_adapter(site.leaf)]:
        raise ValueError(
            f"`load_adapter` takes the base model, and {adapted[0].path!r} is already "
            "adapted. Call `unload` or `merge` first."
        )
    check_layout(layout, tree)
    return tree.with_leaves(_Loader(tree, Path(folder), layout, rename).load())


class _Loader:
    """Matches one adapter's files with one model."""

    def __init__(
        self, tree: Model, folder: Path, layout: LayoutOption, rename: Rename | None
    ) -> None:
        config_path, self.path = storage.locate(folder)
        self.tree, self.layout, self.config = tree, layout, read_config(config_path)
        tensors, metadata = storage.read_tensors(self.path)
        for key, tensor in tensors.items():
            if not key.startswith(PREFIX):
                raise self.error(f"{key} is unused: every key must start with {PREFIX}")
            if not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise self.error(f"{key} must be floating-point, got {tensor.dtype}.")
        self.tensors = {key.removeprefix(PREFIX): x for key, x in tensors.items()}
        self.record = read_record(metadata, self.path)
        self.names = Names(tree, rename, self.tensors)

    def error(self, message: str) -> AdapterError:
        return AdapterError(f"In {self.path}, {message}")

    def missing(self, key: str, option: str) -> AdapterError:
        return self.error(
            f'{key} is missing, though "{option}" in {self.config.path.name} calls for '
            "it. Check that this is the adapter's base model and config."
        )

    def load(self) -> dict[Site, Any]:
        updates: dict[Site, Update] = {}
        whole = {}
        for key, tensor in self.tensors.items():
            if ending := next((e for e in _ENDINGS if key.endswith(f".{e}")), None):
                self.add_factor(updates, key, ending)
            elif not self.is_spare_bias(key):
                whole[key] = tensor
        self.check_complete(updates)

        saved = self.record["layouts"] if self.record else {}
        layouts = orient(
            list(updates.values()), self.layout, saved, self.config, self.path
        )
        changes: dict[Site, Any] = {
            update.site: self.adapted(update, layout, saved)
            for update, layout in zip(updates.values(), layouts)
        }
        expected = self.trained_in_full(updates)
        for key, tensor in whole.items():
            site = self.site_of(key)
            value = self.as_in_model(key, tensor, site)
            listed = self.record is not None and key in self.record["in_full"]
            if (site in expected or listed) and site not in changes:
                changes[site] = make_trainable(site.leaf, value)
            else:
                self.check_is_base(key, value, site, updates)
        for site, option in expected.items():
            if site not in changes:
                key = self.names.key(site)
                if any(weight.parent == site.parent for weight in updates):
                    key = ".base_layer.".join(key.rsplit(".", 1))
                raise self.missing(PREFIX + key, option)
        return changes

    def is_spare_bias(self, key: str) -> bool:
        """With `bias="all"`, PEFT writes each bias in `modules_to_save` thrice."""
        used = re.sub(r"\.(modules_to_save|original_module)\.", ".", key)
        spare = used != key and used in self.tensors
        return spare and self.config.bias == "all" and self.config.saves(used)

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
            site, Update(module, site, self.config.rank(module), embeds)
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
        if any(map(_transformers.is_head, key.split("."))):
            remedy = (
                "Give the model that head first. One that is tied to the embedding "
                'needs an entry of its own, as in params["lm_head.weight"] = the '
                "embedding, and the forward pass must use it."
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
            if site in updates or not self.config.targets(module):
                continue
            if not linear_only or (
                len(site.shape) == 2 and is_hidden_linear(site, None)
            ):
                embeds = _transformers.is_embedding(module, site)
                raise self.missing(
                    Update(module, site, 0, embeds).key("a"), "target_modules"
                )
        if not updates:
            raise self.error("there is no LoRA tensor. Save the adapter again.")

    def adapted(self, update: Update, layout: Layout, saved: dict[str, Any]) -> Any:
        shape, rank, arrays = update.site.shape, update.rank, dict(update.arrays)
        if "magnitude" in arrays:
            wanted = file_shape("magnitude", shape, layout, rank)
            if arrays["magnitude"].shape != wanted:
                raise self.error(
                    f"{update.key('magnitude')} must have shape {wanted}, got "
                    f"{arrays['magnitude'].shape}."
                )
        _, before = saved.get(update.module, (None, layout))
        if update.is_embedding and len(shape) == 2 and before.kind == "linear":
            # It was trained as a linear layer, and resumes as one.
            layout = before
            if before == OUT_IN:
                arrays = {"a": arrays["b"].T, "b": arrays["a"].T}
        arrays = {k: from_file(k, x, shape, layout, rank) for k, x in arrays.items()}
        return attach(
            update.site.leaf,
            layout,
            **arrays,
            alpha=self.config.alpha(update.module),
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
        for site in self.tree.parameters():
            if self.config.saves(self.names.key(site)):
                expected[site] = "modules_to_save"
        return expected

    def site_of(self, key: str) -> Site:
        site = self.names.tensor(key.replace(".base_layer.", "."))
        if site is None:
            raise self.unused(key, [site.path for site in self.tree.parameters()])
        return site

    def as_in_model(self, key: str, tensor: np.ndarray, site: Site) -> np.ndarray:
        """A whole tensor from the file, in the model's own order of axes."""
        shape = site.shape
        if site.is_bias and tensor.ndim == 1 and tensor.size == np.prod(shape):
            return tensor.reshape(shape)
        value = tensor
        if tensor.ndim == len(shape) and key.endswith(".weight"):
            value = tensor.transpose(np.argsort(torch_axes(site)))
            known = of_layer(site) or of_name(site)
            if len(shape) == 2 and known and known.kind == "linear" and not self.record:
                # The file may hold one of GPT-2's Conv1D layers, which are (in, out).
                if shape[0] != shape[1]:
                    value = value if value.shape == shape else value.T
                elif self.config.fan_in_fan_out:
                    raise self.error(
                        f"{PREFIX}{key} is square, and nothing says whether it is (in, "
                        "out) or (out, in). Load the adapter onto the checkpoint's own "
                        "dict, and convert that to your model."
                    )
        if value.shape != shape:
            raise self.error(
                f"{PREFIX}{key} has shape {tensor.shape}, which does not fit "
                f"{site.path!r}, of shape {shape}. Check that this is the adapter's "
                "base model, with the same vocabulary."
            )
        return value

    def check_is_base(
        self, key: str, value: np.ndarray, site: Site, updates: dict[Site, Update]
    ) -> None:
        """PEFT stores embeddings and heads beside their updates. They must be ours."""
        is_table = _transformers.is_embedding(site.module, site)
        named = is_table or _transformers.is_head(site.parent)
        if not (named or (site in updates and ".base_layer." in key)):
            raise self.error(
                f'{PREFIX}{key} is unused: neither "bias" nor "modules_to_save" in '
                f"{self.config.path.name} calls for it."
            )
        ours = np.asarray(quax.materialise(site.leaf), np.float32)
        theirs = value.astype(np.float32)
        # Either side may have been rounded to bfloat16, and ours may be quantised.
        slack = 2**-7 * np.abs(theirs) + 1e-7
        if isinstance(site.leaf, QuantisedArray):
            step = 0.16 if site.leaf.format == "nf4" else 0.004
            slack = slack + step * np.abs(theirs).max()
        if not np.all(np.abs(ours - theirs) <= slack):
            raise self.error(
                f"{PREFIX}{key} differs from the model's {site.path!r}: the adapter "
                "was trained on another base. If only this tensor differs, as when "
                "tokens were added, copy it from the file into the model first."
            )
