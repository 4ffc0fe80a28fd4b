"""Checking a plain dict's adapter against the torch model that `base_model` names.

A dict's paths only suggest what its weights are in torch. Where transformers and the
base's config are at hand, the model itself is built, with no memory, and asked.
"""

import importlib.util
import re
from collections.abc import Collection

from .._model.families import in_task_head
from .._model.origin import Origin
from .._model.sites import listing
from .export import Export
from .gather import Gathered
from .tensors import without_wrappers

# PEFT renames these as it loads them: see `experts.py`.
_CONVERTED = re.compile(r"\.experts\.\d+\.|\.block_sparse_moe\.")
_REMEDY = (
    "Adapt the params that `quax_lora.torch.from_torch` gives, or use `rename`, "
    "`exclude` or `save_merged`."
)


def doubt_about_base(base_model: str, adapter: Gathered) -> str | None:
    """Why no class of this base would compute in PEFT what our model does.

    `base_model` is a folder, or a name in the Hub's cache. Nothing is downloaded.
    """
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return None
    from .._torch.describe import describe_named  # torch takes seconds to import.

    # The modules that our model has, or for which the file repeats a tie.
    present = {*adapter.weights, *adapter.tied}
    first: list[str] = []
    for origin in describe_named(base_model, adapter.task):
        problems = {
            module: _problem(x, f"{module}.weight", origin, present)
            for module, x in adapter.exports.items()
            if not x.is_parameter and not _CONVERTED.search(module)
        }
        for key in adapter.record.in_full:
            name = without_wrappers(key)
            if not _CONVERTED.search(name):
                problems[name] = _problem(None, name, origin, present)
        lines = [f"{name}: {why}" for name, why in problems.items() if why]
        if not lines:
            return None
        first = first or lines
    if not first:
        return None
    return (
        f"PEFT would not compute this adapter on {base_model}. {_REMEDY} The weights "
        f"at fault are:{listing(first, most=5)}"
    )


def _problem(
    x: Export | None, name: str, origin: Origin, present: Collection[str]
) -> str | None:
    if (facts := origin.tensors.get(name)) is None:
        # The user may load the base with a new head.
        return None if in_task_head(name) else "transformers has no such name"
    for use in facts.ties:
        if facts.is_weight and use.removesuffix(".weight") not in present:
            return f"they also serve as {use}, which the adapter lacks"
    if x is None:
        return None
    if facts.obstacle:
        return facts.obstacle
    if x.is_embedding != (facts.kind == "embedding"):
        return f"their layer's kind is {facts.kind!r}, and they were adapted as another"
    is_torchs = x.site.name == "weight" and facts.kind == "linear"
    if is_torchs and x.layout.roles == facts.roles[::-1]:
        return "they were adapted the other way round. Give `loraify` their `layout`"
    return None
