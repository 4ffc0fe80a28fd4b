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
from .._adapt.partition import adapters_in, as_plain_lora, check_unscaled, merge
from .._array import LoraArray
from .._model import families
from .._model.layout import IN_OUT
from .._model.patterns import has_suffix, warn
from .._model.sites import Model, Site, enclosing, listing
from .._trainable import TrainableArray
from . import experts, options, parameters, storage, ties
from .export import export
from .names import unique
from .processes import on_host, once
from .tensors import (
    COUNTER_KEY,
    LINEAR_KEYS,
    PREFIX,
    Record,
    Rename,
    fingerprint,
    torch_axes,
    torch_name,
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

    A save that fails or is interrupted leaves the folder's previous adapter whole.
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

    Warns:
        UserWarning: If PEFT or vLLM would not compute what this model does. The file
            is still written, and [`load_adapter`][quax_lora.load_adapter] reads it.
    """
    for x in adapters_in(model, "save_adapter"):
        check_unscaled(x, "save_adapter")
    task = task_type.upper() if isinstance(task_type, str) else task_type
    if task not in (None, *families.TASKS):
        raise ValueError(
            f"PEFT has no `task_type` {task_type!r}. Leave it out, or give one of "
            f"{', '.join(families.TASKS)}."
        )
    saver = _Saver(Model(as_plain_lora(model)), rename, task)
    config = saver.config() | {
        "base_model_name_or_path": base_model and os.fspath(base_model),
        "task_type": task,
    }
    text = json.dumps(config, indent=2) + "\n"
    tensors = {PREFIX + key: value for key, value in saver.tensors.items()}
    metadata = saver.record.as_metadata()
    once(lambda: storage.write_adapter(Path(folder), text, tensors, metadata))


class _Saver:
    """Gathers the tensors and options that describe one model's adapter."""

    def __init__(self, tree: Model, rename: Rename | None, task: str | None) -> None:
        self.tree, self.task, self.record = tree, task, Record()
        adapted = [site for site in tree.sites if isinstance(site.leaf, LoraArray)]
        if len({site.leaf.magnitude is None for site in adapted}) != 1:
            raise ValueError(
                "PEFT's format needs at least one LoraArray, and cannot mix DoRA with "
                "plain LoRA. Use `save_merged`, or save the two adapters apart."
            )
        self.rename = rename or self.default_names(adapted)
        self.weights = {self.rename(site.module): site for site in tree.weights}
        self.trained = {x for x in tree.sites if isinstance(x.leaf, TrainableArray)}
        self.dora = adapted[0].leaf.magnitude is not None
        self.dropout = max(site.leaf.dropout for site in adapted)

        named = unique((self.rename(site.module), site) for site in adapted)
        # PEFT refuses these options together with `target_parameters`.
        plain = not (self.dora or self.dropout)
        self.exports = {name: export(name, site, plain) for name, site in named.items()}
        self.tensors: dict[str, np.ndarray] = {}
        self.add_factors()
        self.add_whole_tensors()
        # For each module that the model lacks, the embedding that stands for it.
        self.tied: dict[str, str] = {}
        self.add_tied_uses()
        self.warn_of_doubts()

    def default_names(self, adapted: list[Site]) -> Rename:
        loaded = [x.leaf.renames for x in adapted if x.leaf.renames is not None]
        if loaded:
            return functools.partial(families.renamed, loaded[0])
        self.record.default_names = True
        if doubt := families.doubt_about_names(self.tree, self.task):
            warn(f"PEFT may not find the adapter's modules. {doubt}")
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
            for depth, x in enumerate(exports):
                for name, array in parameters.joined(x.arrays).items():
                    key = f"{module}{'.base_layer' * depth}.{LINEAR_KEYS[name]}"
                    self.tensors[key] = array

    def add_whole_tensors(self) -> None:
        """What is trained in full, and what PEFT needs beside that."""
        heads = self.task_heads()
        statistics = self.tree.statistics(self.trained)
        whole = {*self.trained, *heads, *statistics}
        keyed = unique((self.key(x), x) for x in self.tree.sites if x in whole)
        for key, site in keyed.items():
            is_trained = site in self.trained
            value = (
                site.leaf.value if is_trained else quax.materialise(merge(site.leaf))
            )
            value = on_host(value).transpose(torch_axes(site))
            is_vector = site.is_bias and value.size in value.shape
            self.tensors[key] = value.ravel() if is_vector else value
            (self.record.in_full if is_trained else self.record.frozen).append(key)
        for site in statistics:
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
        if adapted := [site for site in heads if isinstance(site.leaf, LoraArray)]:
            raise ValueError(
                f'With task_type="{self.task}", PEFT replaces the head in full, and '
                f"cannot read the factors of {adapted[0].path!r}. Leave out "
                f"`task_type`, or adapt with trainable=[{adapted[0].module!r}]."
            )
        return heads

    def key(self, site: Site) -> str:
        """The key of a whole tensor."""
        if not site.parent:
            return self.rename(site.path)
        module, name = self.rename(site.parent), torch_name(site)
        if self.tree.at(site.parent, name):
            name = site.name
        wrappers = sum(
            other == module or (x.is_parameter and x.site.parent == site.parent)
            for other, x in self.exports.items()
        )
        return f"{module}{'.base_layer' * wrappers}.{name}"

    def add_tied_uses(self) -> None:
        for table, site in self.weights.items():
            if not families.is_token_table(table, site):
                continue
            if own := ties.tensors_of(table, self.tensors):
                for use in ties.to_repeat(table, self.weights, own, self.task):
                    self.tied[use] = table
                    repeated = ties.repeated(own, use)
                    self.tensors |= {f"{use}.{k}": x for k, x in repeated.items()}

    def warn_of_doubts(self) -> None:
        doubts = collections.defaultdict(list)
        for x in self.exports.values():
            if x.doubt:
                doubts[x.doubt].append(x.site.path)
        for doubt, paths in doubts.items():
            warn(
                f"PEFT may give other results for some weights: {doubt}. They are:"
                f"{listing(paths, most=5)}"
            )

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
        experts.warn_if_not_joinable(loras, self.weights, own)
        usual = scale_of(alpha, rank, rslora)
        if not np.allclose([w.scale for w in loras.values()], usual, atol=0):
            warn(
                "The adapter's modules have different scales. PEFT reads those from "
                '"rank_pattern" and "alpha_pattern", but vLLM gives all modules one '
                "scale. To serve it there, use `save_merged`."
            )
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
        targets = options.target_modules(modules, everything)
        if isinstance(targets, list):
            targets = [*targets, *experts.joined_targets(targets)]
        result: dict[str, Any] = {}
        # Old releases of PEFT refuse options that they do not know, even unset ones.
        if bare := [x.site for x in exports.values() if x.is_parameter]:
            result["target_parameters"] = list(map(self.key_of_parameter, bare))
        if tied_head is not None:
            result["ensure_weight_tying"] = True
            # PEFT ties only if it sees this name, which need not be any module's.
            if tied_head not in exports:
                saved += ["embed_tokens"] * (not has_suffix(tied_head, "embed_tokens"))
            elif isinstance(targets, str):
                targets += "|embed_tokens"
            elif not any(has_suffix(name, "embed_tokens") for name in targets):
                targets = [*targets, "embed_tokens"]
        return result | {
            "target_modules": targets,
            "bias": bias,
            "modules_to_save": saved or None,
        }
