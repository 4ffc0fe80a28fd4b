"""Gathering the tensors that an adapter's file must hold."""

import collections
import functools

import numpy as np

from .._adapt.notes import not_of_the_base
from .._adapt.ties import agree, leaders
from .._adapter import Adapter, depth, has_own_base, is_adapter
from .._array import LoraArray
from .._model import families
from .._model.sites import Model, Site, listing
from .._trainable import FixedArray, TokenArray, TrainableArray
from . import base, parameters, ties, tokens
from .export import export
from .names import torch_key, unique
from .processes import entries, on_host
from .tensors import (
    COUNTER_KEY,
    LINEAR_KEYS,
    TOKEN_WRAPPER,
    TOKENS_KEY,
    Record,
    Rename,
    Tensors,
    fingerprint,
    torch_axes,
)


def _is_resized(x: object) -> bool:
    return is_adapter(x) and isinstance(x, FixedArray) and x.kept > 0


class Gathered:
    """One model's adapter, under the keys and in the shapes of PEFT's file."""

    def __init__(self, given: Model, rename: Rename | None, task: str | None) -> None:
        self.given = given
        self.tree = tree = ties.with_each_use(given)
        self.task, self.record = task, Record()
        # Each reason why PEFT would not compute what the model does.
        self.doubts: list[str] = []
        adapted = self.having(LoraArray)
        if len({site.leaf.magnitude is None for site in adapted}) != 1:
            raise ValueError(
                "PEFT's format needs at least one LoraArray, and cannot mix DoRA with "
                "LoRA. Use `save_merged`, or save the two adapters apart."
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
        self.tensors: Tensors = {}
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

    def having(self, kind: type[Adapter]) -> list[Site]:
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
                has_tokens = isinstance(use.leaf, TokenArray)
                if not (has_tokens and agree(use.leaf, site.leaf)):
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
        resized = [x for x in self.having(Adapter) if has_own_base(x.leaf)]
        whole = {*self.trained, *heads, *others, *fixed, *resized}
        keyed = unique((self.key(x), x) for x in self.tree.sites if x in whole)
        for key, site in keyed.items():
            is_trained = site in self.trained
            # Under factors or trained rows, the whole tensor is their base.
            is_under = site in resized and site not in fixed
            own = site.leaf.base if is_under else site.leaf
            value = on_host(site.leaf.value) if is_trained else entries(own)
            value = value.transpose(torch_axes(site))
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
        module, dot, name = torch_key(site, self.rename).rpartition(".")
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

    def key_of_parameter(self, site: Site) -> str:
        return f"{self.rename(site.parent)}.{site.name}"

    def loras(self) -> dict[str, LoraArray]:
        """The adapted weights, by the names under which PEFT looks up their options."""
        loras = {
            self.key_of_parameter(x.site) if x.is_parameter else module: x.site.leaf
            for module, x in self.exports.items()
        }
        return loras | {
            k: loras[table] for k, table in self.tied.items() if table in loras
        }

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
