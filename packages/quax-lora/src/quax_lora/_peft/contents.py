"""What an adapter's folder holds, with the repeats and wrappers of PEFT taken out."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import jax.numpy as jnp

from .._model import families
from .._model.patterns import has_suffix
from .._model.sites import Model, enclosing, listing
from . import storage, ties
from .config import Config, read_config
from .names import Names
from .storage import AdapterError
from .tensors import (
    COUNTER_KEY,
    PREFIX,
    TOKEN_WRAPPER,
    TOKENS_KEY,
    Record,
    Rename,
    Tensors,
    read_record,
)


@dataclasses.dataclass(frozen=True)
class Contents:
    """One adapter's two files. The keys here lack `PREFIX`."""

    path: Path  # That of the tensors' file.
    config: Config
    # Whether `save_adapter` wrote it. PEFT's own files have an empty record.
    is_ours: bool
    record: Record
    keys: list[str]  # All that the file has.
    rows: Tensors  # The trained rows of some tokens, by their modules.
    tensors: Tensors  # The factors, and the whole tensors.

    def error(self, message: str) -> AdapterError:
        return AdapterError(f"In {self.path}, {message}")

    def missing(self, key: str, option: str) -> AdapterError:
        return self.error(
            f'{key} is missing, though "{option}" in {self.config.path.name} calls for '
            "it. Check that this is the adapter's base model and config."
        )

    def unused(self, key: str, paths: Iterable[str]) -> AdapterError:
        remedy = (
            "Check that this is the adapter's base, or map its names with `rename`."
        )
        if (
            any(map(families.is_lm_head, enclosing(key)))
            or families.in_task_head(key)
            or {"embed_out", "embed_tokens"}.intersection(key.split("."))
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


def read_contents(
    folder: Path, tree: Model, rename: Rename | None
) -> tuple[Contents, Names]:
    """A folder's contents, and the model's tensors under its names."""
    config, path, (stored, metadata) = storage.read_pair(
        folder,
        lambda config, path: (read_config(config), path, storage.read_tensors(path)),
    )
    tensors = _checked(stored, path)
    record, keys = read_record(metadata, path), list(tensors)
    is_ours = record is not None
    names = Names.of_file(tree, rename, keys)
    rows, tensors = _unwrapped(tensors)
    tensors = {key: x for key, x in tensors.items() if not _is_spare(key, tensors)}
    tensors = ties.without_repeats(tensors, names.weights(), config, is_ours)
    config = _with_implied_modules(config, tensors, is_ours)
    file = Contents(path, config, is_ours, record or Record(), keys, rows, tensors)
    return file, names


def _checked(stored: Tensors, path: Path) -> Tensors:
    tensors = {k: x for k, x in stored.items() if not has_suffix(k, COUNTER_KEY)}
    for key, tensor in tensors.items():
        where = f"In {path}, {key}"
        if not key.startswith(PREFIX):
            raise AdapterError(f"{where} is unused: every key must start with {PREFIX}")
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise AdapterError(f"{where} must be floating-point, got {tensor.dtype}.")
    return {key.removeprefix(PREFIX): x for key, x in tensors.items()}


def _unwrapped(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """A file's trained rows, and its other tensors with no token wrapper in a key."""
    rows, others = {}, {}
    for key, tensor in tensors.items():
        if key.endswith(f".{TOKENS_KEY}"):
            rows[key.removesuffix(f".{TOKENS_KEY}")] = tensor
        else:
            others[key.replace(f".{TOKEN_WRAPPER}.base_layer.", ".")] = tensor
    return rows, others


def _is_spare(key: str, keys: Collection[str]) -> bool:
    """Some options make PEFT write each tensor of `modules_to_save` three times."""
    used = re.sub(r"\.(modules_to_save|original_module)\.", ".", key)
    return used != key and used in keys


def _with_implied_modules(config: Config, keys: Iterable[str], is_ours: bool) -> Config:
    """For two options, PEFT also saves modules that the config does not list."""
    whole, factored = set(), set()
    for key in keys:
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
    if not is_ours:
        names = {name for module in whole for name in module.split(".")}
        saved += names.intersection(families.TASK_HEADS.get(config.task or "", ()))
    return dataclasses.replace(
        config, modules_to_save=saved, tied_targets=tuple(filter(is_tied, factored))
    )
