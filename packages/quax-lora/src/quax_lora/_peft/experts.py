"""Experts that are layers in a checkpoint, and that transformers joins as it loads.

PEFT converts an adapter of such layers into one of the joined tensors. It finds those
by changing the last part of each name in `target_modules`.
"""

import collections
import re
from collections.abc import Collection, Mapping

from .._array import LoraArray

# For each joined tensor, the layers of one expert that make up its outputs.
JOINED = [
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
]
_TENSOR_OF = {x: name for own in JOINED for name, xs in own.items() for x in xs}


def _by_joined_tensor(modules: Collection[str]) -> dict[tuple[str, str], set[str]]:
    groups = collections.defaultdict(set)
    for module in modules:
        found = re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)", module)
        if found and found[2] in _TENSOR_OF:
            groups[found[1], _TENSOR_OF[found[2]]].add(module)
    return groups


def joined_targets(targets: list[str]) -> list[str]:
    """More names for `target_modules`, which only the joined model has a use for."""
    names = {
        f"{experts}.{module.rpartition('.')[2]}"
        for (experts, _), modules in _by_joined_tensor(targets).items()
        for module in modules
    }
    names.update(name for name in targets if name.endswith(".block_sparse_moe.gate"))
    return sorted(name.replace(".block_sparse_moe.", ".mlp.") for name in names)


def doubt_about_joining(
    loras: Mapping[str, LoraArray],
    weights: Collection[str],
    own_options: Collection[str],
) -> str | None:
    """Why PEFT's conversion would not keep the updates of these modules.

    Args:
        loras: The adapted weights, by their modules' names.
        weights: The names of all modules with a weight.
        own_options: The modules whose rank or alpha is not the config's usual one.
    """
    everything = _by_joined_tensor(weights)
    for (experts, tensor), modules in _by_joined_tensor(loras).items():
        adapted = [loras[module] for module in modules]
        if modules != everything[experts, tensor]:
            problem = "adapt some of the layers in a joined tensor and not the others"
        elif not modules.isdisjoint(own_options):
            problem = "give them ranks or alphas of their own"
        elif any(w.magnitude is not None or w.dropout for w in adapted):
            problem = "give them DoRA or dropout"
        # It doubles the rank and alpha of two joined layers, to keep their ratio.
        elif tensor == "gate_up_proj" and all(w.rslora for w in loras.values()):
            problem = "keep the scale that rsLoRA gives them"
        else:
            continue
        return (
            f"PEFT with transformers 5 joins a layer's experts, such as {experts}, and "
            f"cannot {problem}. Adapt the loaded model's state_dict, in which they are "
            "joined, or use `save_merged`."
        )
    return None
