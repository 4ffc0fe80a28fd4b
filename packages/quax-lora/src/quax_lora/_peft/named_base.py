"""Checking a plain dict's adapter against the torch model that `base_model` names.

A dict's paths only suggest what its weights are in torch. Where transformers and the
base's config are at hand, the model itself is built, with no memory, and asked.
"""

import importlib.util
import re
from collections.abc import Collection, Mapping

from .._model.families import in_task_head
from .._model.origin import Origin
from .._model.sites import listing
from .export import Export

# PEFT renames these as it loads them: see `experts.py`.
_CONVERTED = re.compile(r"\.experts\.\d+\.|\.block_sparse_moe\.")
_REMEDY = (
    "Adapt the params that `quax_lora.torch.from_torch` gives, or use `rename`, "
    "`exclude` or `save_merged`."
)


def doubt_about_base(
    base_model: str,
    task: str | None,
    exports: Mapping[str, Export],
    whole: Collection[str],
    present: Collection[str],
) -> str | None:
    """Why no class of this base would compute in PEFT what our model does.

    Args:
        base_model: A folder, or a name in the Hub's cache. Nothing is downloaded.
        task: PEFT's name for the task.
        exports: The adapted weights, by their modules' names in the file.
        whole: The keys of the tensors that are trained in full.
        present: The modules that our model has, or for which the file repeats a tie.
    """
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return None
    from .._torch.describe import describe_named  # torch takes seconds to import.

    first: list[str] = []
    for origin in describe_named(base_model, task):
        problems = {
            module: _problem(x, f"{module}.weight", origin, present)
            for module, x in exports.items()
            if not x.is_parameter and not _CONVERTED.search(module)
        }
        for key in whole:
            name = re.sub(r"\.base_layer(?=\.)", "", key)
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
