"""Writing `adapter_config.json`."""

import collections
import re
from typing import Any

from .._adapt.attach import alpha_of
from .._model import families
from .._model.layout import IN_OUT
from .._model.patterns import Patterns, has_suffix, matcher, suffixes
from .._model.sites import Model, Site, enclosing
from . import experts
from .gather import Gathered
from .tensors import Rename


def config_of(adapter: Gathered) -> dict[str, Any]:
    """The options with which PEFT builds the layers that the tensors fit."""
    loras = adapter.loras()
    rslora = all(w.rslora for w in loras.values())
    rank, ranks = _with_exceptions({k: w.rank for k, w in loras.items()})
    alpha, alphas = _with_exceptions({k: alpha_of(w, rslora) for k, w in loras.items()})
    # A `weight` stored as (in, out) is in one of GPT-2's Conv1D layers.
    transposed = any(
        x.layout == IN_OUT and x.site.name == "weight" and not x.is_embedding
        for x in adapter.exports.values()
    )
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "use_rslora": rslora,
        "use_dora": adapter.dora,
        "lora_dropout": adapter.dropout,
        "fan_in_fan_out": transposed,
        **_selecting_options(adapter),
        "inference_mode": True,
    }


def _selecting_options(adapter: Gathered) -> dict[str, Any]:
    exports = adapter.exports
    modules = [module for module, x in exports.items() if not x.is_parameter]
    bias, saved = _in_full_options(
        adapter.tree,
        adapter.trained,
        [x.site for x in exports.values()],
        adapter.rename,
    )
    # Whether the head is tied is left to PEFT, which can see the torch model.
    tied_head = None
    for use, table in adapter.tied.items():
        if families.is_lm_head(use):
            tied_head = table
        else:
            (modules if table in exports else saved).append(use)
    everything = {path for name in adapter.weights for path in enclosing(name)}
    everything.update(*(x.modules for x in adapter.tree.origins.values()))
    targets = _target_modules(modules, everything)
    if isinstance(targets, list):
        targets = [*targets, *experts.joined_targets(targets)]
    result: dict[str, Any] = {}
    # Old releases of PEFT refuse options that they do not know, even unset ones.
    if bare := [x.site for x in exports.values() if x.is_parameter]:
        result["target_parameters"] = list(map(adapter.key_of_parameter, bare))
    if adapter.tokens:
        result["trainable_token_indices"] = adapter.tokens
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


def _with_exceptions(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    """The commonest value, and a pattern for each module that has another."""
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    names = [name for name in values if re.fullmatch(r"[\w.]+", name)]
    as_keys = Patterns(dict.fromkeys(names), "the modules")
    ambiguous = {
        key for name in values for key in as_keys.matching(name) if key != name
    }
    unambiguous = set(names) - ambiguous
    return usual, {
        name if name in unambiguous else _anchored(name): value
        for name, value in values.items()
        if value != usual
    }


def _anchored(module: str) -> str:
    r"""A key of `rank_pattern` that means this one module in every release of PEFT.

    PEFT 0.22 matches `(.*\.)?(key)$`. Releases 0.10 and 0.14 match `.*\.key$`, in which
    an anchor can never match, and then look for a key that equals the path.
    """
    # Old releases put no brackets round the key, so their prefix binds only to the
    # first alternative, which matches nothing.
    return f"(?!)|^{re.escape(module)}"


def _target_modules(modules: list[str], everything: set[str]) -> list[str] | str:
    """The shortest form of `target_modules` that selects just these modules."""
    others = everything - set(modules)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    # An index alone could also select a container, which holds no weight of its own.
    forms = [modules] if any(map(str.isdigit, endings)) else [endings, modules]
    for form in forms:
        if not any(map(matcher(form, "target_modules"), others)):
            return form
    return "|".join(map(re.escape, modules))


def _in_full_options(
    tree: Model, trained: set[Site], adapted: list[Site], rename: Rename
) -> tuple[str, list[str]]:
    """`bias` and `modules_to_save`, as far as they can describe what is trained."""
    parameters = tree.parameters()
    # The names that, in `modules_to_save`, would select something that is frozen.
    frozen = {
        name
        for site in parameters
        if site not in trained
        for module in enclosing(rename(site.parent))
        for name in suffixes(module)
    }
    whole = {
        site.parent: name
        for site in parameters
        if site in trained and site.parent
        if (name := rename(site.parent)) and name not in frozen
    }
    rest = {site for site in trained if site.is_bias and site.parent not in whole}
    bias = "none"
    if rest and rest == set(tree.biases(adapted)):
        bias = "lora_only"
    elif rest and trained >= set(tree.biases()):
        bias = "all"
    return bias, list(whole.values())
