"""Writing the options of `adapter_config.json` that select modules."""

import collections
import re
from collections.abc import Collection
from typing import Any

from .._model.patterns import has_suffix
from .._model.sites import Model, Site
from .tensors import Rename


def with_exceptions(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The commonest value, and a pattern for each module that has another."""
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    return usual, {_only(k, values): v for k, v in values.items() if v != usual}


def _only(module: str, modules: Collection[str]) -> str:
    r"""A key of `rank_pattern` that means this one module in every release of PEFT.

    PEFT 0.22 matches `(.*\.)?(key)$`. Releases 0.10 and 0.14 match `.*\.key$`, in which
    an anchor can never match, and then look for a key that equals the path.
    """
    if re.fullmatch(r"[\w.]+", module):
        regex = re.compile(rf"(.*\.)?{module}")
        if not any(regex.fullmatch(other) for other in modules if other != module):
            return module
    # Old releases put no brackets round the key, so their prefix binds only to the
    # first alternative, which matches nothing.
    return f"(?!)|^{re.escape(module)}"


def target_modules(modules: list[str], everything: set[str]) -> list[str] | str:
    """The shortest form of `target_modules` that selects just these modules."""
    others = everything - set(modules)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    # An index alone could also select a container, which holds no weight of its own.
    forms = [modules] if any(map(str.isdigit, endings)) else [endings, modules]
    for form in forms:
        if not any(has_suffix(other, suffix) for other in others for suffix in form):
            return form
    return "|".join(map(re.escape, modules))


def in_full_options(
    tree: Model, trained: set[Site], adapted: list[Site], rename: Rename
) -> tuple[str, list[str]]:
    """`bias` and `modules_to_save`, as far as they can describe what is trained."""
    parameters = tree.parameters()
    frozen = [f".{rename(site.parent)}." for site in parameters if site not in trained]
    whole = {
        site.parent: name
        for site in parameters
        if site in trained and site.parent
        if (name := rename(site.parent)) and not any(f".{name}." in x for x in frozen)
    }
    rest = {site for site in trained if site.is_bias and site.parent not in whole}
    bias = "none"
    if rest and rest == set(tree.biases(adapted)):
        bias = "lora_only"
    elif rest and trained >= set(tree.biases()):
        bias = "all"
    return bias, list(whole.values())
