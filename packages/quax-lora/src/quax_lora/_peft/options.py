"""Writing the options of `adapter_config.json` that select modules."""

import collections
import re
from typing import Any

from .._model.patterns import Patterns, matcher, suffixes
from .._model.sites import Model, Site, enclosing
from .tensors import Rename


def with_exceptions(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The commonest value, and a pattern for each module that has another."""
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    names = [name for name in values if re.fullmatch(r"[\w.]+", name)]
    as_keys = Patterns(dict.fromkeys(names), "the modules")
    ambiguous = {
        key for name in values for key in as_keys.matching(name) if key != name
    }
    plain = set(names) - ambiguous
    return usual, {
        name if name in plain else _anchored(name): value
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


def target_modules(modules: list[str], everything: set[str]) -> list[str] | str:
    """The shortest form of `target_modules` that selects just these modules."""
    others = everything - set(modules)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    # An index alone could also select a container, which holds no weight of its own.
    forms = [modules] if any(map(str.isdigit, endings)) else [endings, modules]
    for form in forms:
        if not any(map(matcher(form, "target_modules"), others)):
            return form
    return "|".join(map(re.escape, modules))


def in_full_options(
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
