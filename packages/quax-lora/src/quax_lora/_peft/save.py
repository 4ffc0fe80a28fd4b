"""Writing an adapter in PEFT's format."""

import collections
import functools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

import quax

from .._adapt.attach import alpha_of, scale_of
from .._adapt.merge import merged
from .._adapt.notes import not_of_the_base
from .._adapt.partition import adapters_in, check_unscaled, map_tensors
from .._adapt.ties import agree, leaders
from .._adapter import depth, has_own_base, is_adapter
from .._array import LoraArray, plain
from .._model import families
from .._model.layout import IN_OUT
from .._model.patterns import has_suffix, warn
from .._model.sites import Model, Site, enclosing, listing
from .._trainable import ChoiceArray, FixedArray, TokenArray, TrainableArray
from . import base, experts, options, parameters, storage, ties, tokens
from .export import export
from .named_base import doubt_about_base
from .names import plain_key, unique
from .processes import on_host, once
from .tensors import (
    COUNTER_KEY,
    LINEAR_KEYS,
    PREFIX,
    TOKEN_WRAPPER,
    TOKENS_KEY,
    Record,
    Rename,
    fingerprint,
    torch_axes,
)


@quax.sees_leaves
def save_adapter(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    rename: Rename | None = None,
    base_model: str | os.PathLike[str] | None = None,
    task_type: str | None = None,
) -> None:
    """Write a model's adapter in PEFT's format.

    A save that fails or is interrupted leaves the folder's previous adapter whole,
    perhaps in hidden `.previous` files, which `load_adapter` reads and the next save
    clears away. Other files, and a replaced file's permissions, stay as they are.
    Under `jax.distributed`, call this in every process: the first one writes, and all
    return when it has.

    Args:
        model: An adapted model.
        folder: Where to write `adapter_config.json` and `adapter_model.safetensors`.
        rename: Gives the path in the torch model for a module's path in this one. By
            default a loaded adapter keeps its file's names, and any other has the
            model's own, with a first part such as `transformer.` put back where the
            checkpoint is known to lack it.
        base_model: The base's name or folder, for `base_model_name_or_path`.
        task_type: One of PEFT's tasks, such as `"CAUSAL_LM"`. For one that classifies
            or answers questions, the model's head is saved too.

    Raises:
        ValueError: Unless the base is known to be as it was when the model was
            adapted. With `base_model` or `task_type`, which say that the file is
            meant for PEFT, also if PEFT would not compute what this model does: as
            for stacked layers, grouped convolutions, or DoRA on a tied embedding.
    """
    for x in adapters_in(model, "save_adapter"):
        check_unscaled(x, "save_adapter")
        x.aval()  # Refuses a trainable half, and a stack of adapters.
        if isinstance(x, ChoiceArray) or isinstance(getattr(x, "dropout", 0), tuple):
            raise ValueError(
                "`save_adapter` got one of several stacked adapters. Pick it with "
                "`select_adapter` and an index that is not traced."
            )
    task = task_type.upper() if isinstance(task_type, str) else task_type
    if task not in (None, *families.TASKS):
        raise ValueError(
            f"PEFT has no `task_type` {task_type!r}. Leave it out, or give one of "
            f"{', '.join(families.TASKS)}."
        )
    saver = _Saver(Model(map_tensors(_as_saved, model)), rename, task)
    config = saver.config() | {
        "base_model_name_or_path": base_model and os.fspath(base_model),
        "task_type": task,
    }
    if base_model and not saver.tree.origins:
        saver.check_against(os.fspath(base_model))
    if task or base_model:
        if saver.doubts:
            raise ValueError(
                f"{saver.doubts[0]}\nIf the adapter is not for PEFT, leave out "
                "`task_type` and `base_model`."
            )
        if saver.has_several_scales:
            warn(
                "The adapter's modules have different scales. PEFT reads those from "
                '"rank_pattern" and "alpha_pattern", but vLLM gives all modules one '
                "scale. To serve it there, use `save_merged`."
            )
    text = json.dumps(config, indent=2) + "\n"
    tensors = {PREFIX + key: value for key, value in saver.tensors.items()}
    metadata = saver.record.as_metadata()
    once(lambda: storage.write_adapter(Path(folder), text, tensors, metadata))


def _as_saved(x: Any) -> Any:
    return plain(x) if is_adapter(x) else x


def _is_resized(x: Any) -> bool:
    return is_adapter(x) and isinstance(x, FixedArray) and x.kept > 0


class _Saver:
    """Gathers the tensors and options that describe one model's adapter."""

    def __init__(self, tree: Model, rename: Rename | None, task: str | None) -> None:
        self.given, tree = tree, ties.with_each_use(tree)
        self.tree, self.task, self.record = tree, task, Record()
        # Each reason why PEFT would not compute what the model does.
        self.doubts: list[str] = []
        self.has_several_scales = False
        adapted = self.having(LoraArray)
        if len({site.leaf.magnitude is None for site in adapted}) != 1:
            raise ValueError(
                "PEFT's format needs at least one LoraArray, and cannot mix DoRA with "
                "plain LoRA. Use `save_merged`, or save the two adapters apart."
            )
        self.rename = rename or self.default_names(adapted)
        self.weights = {self.rename(site.module): site for site in tree.weights}
        self.trained = set(self.having(TrainableArray))
        self.dora = adapted[0].leaf.magnitude is not None
        self.dropout = max(site.leaf.dropout for site in adapted)

        named = unique((self.rename(site.module), site) for site in adapted)
        # PEFT refuses these options together with `target_parameters`.
        allowed = not (self.dora or self.dropout)
        self.exports = {
            name: export(name, site, allowed) for name, site in named.items()
        }
        # How many times PEFT wraps each module.
        self.wrappers = collections.Counter(
            self.rename(x.site.parent) if x.is_parameter else module
            for module, x in self.exports.items()
        )
        self.tensors: dict[str, np.ndarray] = {}
        self.add_factors()
        self.record.tied = {
            site.path: leader.path
            for site, leader in leaders(tree).items()
            if leader is not None and agree(site.leaf, leader.leaf)
        }
        self.tokens: dict[str, list[int]] = {}
        self.add_tokens()
        self.add_whole_tensors()
        # For each module that the model lacks, the embedding that stands for it.
        self.tied: dict[str, str] = {}
        self.add_tied_uses()
        self.add_doubts()
        self.record.quantised = base.quantisation(tree, self.rename)
        self.record.loftq = all(site.leaf.loftq for site in adapted)
        self.record.earlier = base.earlier_adapter(tree, self.rename)

    def having(self, kind: type) -> list[Site]:
        """The sites at which the adapter has a Value of this type."""
        sites = self.tree.sites
        return [x for x in sites if is_adapter(x.leaf) and isinstance(x.leaf, kind)]

    def default_names(self, adapted: list[Site]) -> Rename:
        loaded = [x.leaf.renames for x in adapted if x.leaf.renames is not None]
        if loaded:
            return functools.partial(families.renamed, loaded[0])
        self.record.default_names = True
        if doubt := families.doubt_about_names(self.tree, self.task):
            self.doubts.append(f"PEFT may not find the adapter's modules. {doubt}")
        renames = families.lost_prefix(self.tree, self.task)
        return functools.partial(families.renamed, renames)

    def add_factors(self) -> None:
        wrapped = collections.defaultdict(list)
        for module, x in self.exports.items():
            self.record.layouts[module] = fingerprint(x.site), x.layout
            if x.is_parameter:
                wrapped[self.rename(x.site.parent)].append(x)
            else:
                self.tensors |= {f"{module}.{k}": v for k, v in x.keyed().items()}
        for module, exports in wrapped.items():
            # PEFT wraps `gate_up_proj` first, so `down_proj` has the outer wrapper.
            exports.sort(key=lambda x: x.site.name != "down_proj")
            for wrappers, x in enumerate(exports):
                for name, array in parameters.joined(x.arrays).items():
                    key = f"{module}{'.base_layer' * wrappers}.{LINEAR_KEYS[name]}"
                    self.tensors[key] = array

    def add_tokens(self) -> None:
        for site in self.having(TokenArray):
            module = self.rename(site.module)
            self.tokens[module] = list(site.leaf.tokens)
            # PEFT reads nothing for a head that is tied to the embedding.
            if not (site.path in self.record.tied and families.is_lm_head(module)):
                self.tensors[f"{module}.{TOKENS_KEY}"] = on_host(site.leaf.value)
            for use in tokens.tied_uses(site):
                if not isinstance(use.leaf, TokenArray) or not agree(
                    use.leaf, site.leaf
                ):
                    self.doubts.append(
                        f"{use.path!r} equals {site.path!r}, so PEFT would train the "
                        "same tokens in both. Give both entries one array."
                    )

    def add_whole_tensors(self) -> None:
        """What is trained in full, and what PEFT needs beside that."""
        heads = self.task_heads()
        fixed = self.having(FixedArray)
        paths = {site.full_path for site in not_of_the_base(self.given)}
        others = {site for site in self.tree.sites if site.full_path in paths}
        others.update(self.tree.statistics(self.trained))
        resized = [x for x in self.having(object) if has_own_base(x.leaf)]
        whole = {*self.trained, *heads, *others, *fixed, *resized}
        keyed = unique((self.key(x), x) for x in self.tree.sites if x in whole)
        for key, site in keyed.items():
            is_trained = site in self.trained
            # Under factors or trained rows, the whole tensor is their base.
            is_under = site in resized and site not in fixed
            own = site.leaf.base if is_under else site.leaf
            value = site.leaf.value if is_trained else quax.materialise(merged(own))
            value = on_host(value).transpose(torch_axes(site))
            is_vector = site.is_bias and value.size in value.shape
            self.tensors[key] = value.ravel() if is_vector else value
            if is_trained:
                self.record.in_full.append(key)
            elif not is_under and not _is_resized(own):
                self.record.frozen.append(key)
        for site in (x for x in others if x.is_statistic):
            counter = self.tree.at(site.parent, COUNTER_KEY)
            count = on_host(counter.leaf) if counter else np.zeros(())
            key = f"{self.rename(site.parent)}.{COUNTER_KEY}"
            self.tensors[key] = count.astype(np.int64)

    def task_heads(self) -> list[Site]:
        """The tensors that PEFT looks for in the file because of its `task_type`."""
        names = families.TASK_HEADS.get(self.task or "", ())
        heads = [
            site
            for site in self.tree.parameters()
            if set(self.rename(site.parent).split(".")) & set(names)
        ]
        if names and not heads:
            raise ValueError(
                f'With task_type="{self.task}", PEFT reads the head from the adapter, '
                f"and this model has no module named {' or '.join(names)}. Add the "
                "head, give its name with `rename`, or leave out `task_type`."
            )
        if adapted := [site for site in self.having(LoraArray) if site in heads]:
            raise ValueError(
                f'With task_type="{self.task}", PEFT replaces the head in full, and '
                f"cannot read the factors of {adapted[0].path!r}. Leave out "
                f"`task_type`, or adapt with trainable=[{adapted[0].module!r}]."
            )
        return heads

    def key(self, site: Site) -> str:
        """The key of a whole tensor."""
        module, dot, name = plain_key(site, self.rename).rpartition(".")
        if module in self.tokens:
            return f"{module}.{TOKEN_WRAPPER}.base_layer.{name}"
        wrappers = self.wrappers[module] if site.parent else 0
        return f"{module}{'.base_layer' * wrappers}{dot}{name}"

    def add_tied_uses(self) -> None:
        for table, site in self.weights.items():
            if not families.is_token_table(table, site):
                continue
            # PEFT ties trained rows itself, and loads a frozen table into every use.
            if table not in self.exports and site not in self.trained:
                continue
            own = ties.tensors_of(table, self.tensors)
            uses, doubt = ties.to_repeat(table, self.weights, own, self.task)
            if doubt:
                self.doubts.append(doubt)
            for use in uses:
                self.tied[use] = table
                repeated = ties.repeated(own, use)
                self.tensors |= {f"{use}.{k}": x for k, x in repeated.items()}

    def add_doubts(self) -> None:
        if depth(self.tree.leaves) > 1:
            self.doubts.append(
                "This adapter lies on another, which PEFT's model would lack. Join the "
                "two with `add_adapters`, or use `save_merged`."
            )
        doubts = collections.defaultdict(list)
        for x in self.exports.values():
            if x.doubt:
                doubts[x.doubt].append(x.site.path)
        for doubt, paths in doubts.items():
            self.doubts.append(
                f"PEFT may give other results for some weights: {doubt}. They are:"
                f"{listing(paths, most=5)}"
            )

    def check_against(self, base_model: str) -> None:
        own = self.exports, self.record.in_full, {*self.weights, *self.tied}
        if doubt := doubt_about_base(base_model, self.task, *own):
            self.doubts.append(doubt)

    def config(self) -> dict[str, Any]:
        exports = self.exports
        # A `weight` stored as (in, out) is in one of GPT-2's Conv1D layers.
        transposed = any(
            x.layout == IN_OUT and x.site.name == "weight" and not x.is_embedding
            for x in exports.values()
        )
        return {
            "peft_type": "LORA",
            **self.scale_options(),
            "use_dora": self.dora,
            "lora_dropout": self.dropout,
            "fan_in_fan_out": transposed,
            **self.selecting_options(),
            "inference_mode": True,
        }

    def scale_options(self) -> dict[str, Any]:
        loras = {
            self.key_of_parameter(x.site) if x.is_parameter else module: x.site.leaf
            for module, x in self.exports.items()
        }
        loras |= {
            use: loras[table] for use, table in self.tied.items() if table in loras
        }
        rslora = all(w.rslora for w in loras.values())
        rank, ranks = options.with_exceptions({k: w.rank for k, w in loras.items()})
        alpha, alphas = options.with_exceptions(
            {name: alpha_of(w, rslora) for name, w in loras.items()}
        )
        own = [
            k
            for k, w in loras.items()
            if (w.rank, alpha_of(w, rslora)) != (rank, alpha)
        ]
        if doubt := experts.doubt_about_joining(loras, self.weights, own):
            self.doubts.append(doubt)
        usual = scale_of(alpha, rank, rslora)
        scales = [w.scale for w in loras.values()]
        self.has_several_scales = not np.allclose(scales, usual, atol=0)
        return {
            "r": rank,
            "lora_alpha": alpha,
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
            "use_rslora": rslora,
        }

    def key_of_parameter(self, site: Site) -> str:
        return f"{self.rename(site.parent)}.{site.name}"

    def selecting_options(self) -> dict[str, Any]:
        exports = self.exports
        modules = [module for module, x in exports.items() if not x.is_parameter]
        bias, saved = options.in_full_options(
            self.tree, self.trained, [x.site for x in exports.values()], self.rename
        )
        # Whether the head is tied is left to PEFT, which can see the torch model.
        tied_head = None
        for use, table in self.tied.items():
            if families.is_lm_head(use):
                tied_head = table
            else:
                (modules if table in exports else saved).append(use)
        everything = {path for name in self.weights for path in enclosing(name)}
        everything.update(*(x.modules for x in self.tree.origins.values()))
        targets = options.target_modules(modules, everything)
        if isinstance(targets, list):
            targets = [*targets, *experts.joined_targets(targets)]
        result: dict[str, Any] = {}
        # Old releases of PEFT refuse options that they do not know, even unset ones.
        if bare := [x.site for x in exports.values() if x.is_parameter]:
            result["target_parameters"] = list(map(self.key_of_parameter, bare))
        if self.tokens:
            result["trainable_token_indices"] = self.tokens
        if tied_head is not None:
            result["ensure_weight_tying"] = True
            # PEFT ties only if it sees this name, which need not be any module's.
            if tied_head not in exports:
                if not has_suffix(tied_head, "embed_tokens"):
                    saved.append("embed_tokens")
            elif isinstance(targets, str):
                targets += "|embed_tokens"
            elif not any(has_suffix(name, "embed_tokens") for name in targets):
                targets = [*targets, "embed_tokens"]
        return result | {
            "target_modules": targets,
            "bias": bias,
            "modules_to_save": saved or None,
        }
