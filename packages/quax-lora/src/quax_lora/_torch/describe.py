"""Finding out from a torch module what each of its tensors is."""
# pyright: reportMissingImports=false

import collections
import copy
import dataclasses
from collections.abc import Iterator

import torch
import transformers
from torch import nn

from .._model.families import in_task_head
from .._model.origin import Facts, Kind, Origin
from .._model.sites import STATISTICS
from .watch import INPUT_ERRORS, Watcher, try_calls

_CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_MATRICES: dict[type, tuple[Kind, str]] = {
    nn.Linear: ("linear", "oi"),
    transformers.Conv1D: ("linear", "io"),
    nn.Embedding: ("embedding", "io"),
}
# PEFT refuses two layers of these models by name, whatever they compute.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def skeleton_of(module: nn.Module, experts: str) -> nn.Module:
    """A copy of a module whose tensors hold no memory.

    Args:
        module: It is not changed.
        experts: Which of transformers' implementations of experts to use.
    """
    memo = {
        id(x): nn.Parameter(x.to("meta"), False)
        if isinstance(x, nn.Parameter)
        else x.to("meta")
        for x in named_tensors(module).values()
    }
    skeleton = copy.deepcopy(module, memo)
    for part in skeleton.modules():
        # `from_pretrained` may put in compiled kernels, which JAX cannot run.
        if isinstance(part, transformers.PreTrainedModel) and getattr(
            part, "use_kernels", False
        ):
            part._kernels_device = torch.device("cpu")  # It refuses "meta".
            part.reset_kernels()
        if hasattr(part, "is_transposed") and hasattr(part, "config"):
            part.config._experts_implementation = experts
    return skeleton.eval()


def describe(module: nn.Module) -> Origin:
    """What adapting and exporting need to know of a module."""
    skeleton = skeleton_of(module, "batched_mm")
    tensors, heads = named_tensors(skeleton), _heads(skeleton)
    model_type = getattr(getattr(module, "config", None), "model_type", None)
    facts, uses = {}, collections.defaultdict(list)
    for name in [name for name in module.state_dict() if name in tensors]:
        path, _, own = name.rpartition(".")
        layer = module.get_submodule(path)
        x = _facts(layer, path, own, tensors[name])
        if model_type in _MAMBAS and path.endswith((".out_proj", ".conv1d")):
            x = dataclasses.replace(x, obstacle="it refuses them in Mamba's family")
        facts[name] = dataclasses.replace(x, is_head=path in heads)
        uses[id(tensors[name])].append(name)

    changes = collections.defaultdict(dict)
    for names in uses.values():
        # A dict holds a tied tensor once, and an embedding's name comes first.
        first, *others = sorted(names, key=lambda x: facts[x].kind != "embedding")
        changes[first]["ties"] = tuple(others)
        layers = {id(skeleton.get_submodule(x.rpartition(".")[0])) for x in names}
        if len(layers) < len(names) and facts[first].is_weight:
            changes[first]["obstacle"] = "their layer is in several places"
    watcher = watcher_of(skeleton, facts, {})
    try_calls(skeleton, watcher)
    for name, why in watcher.found.items():
        changes[name]["obstacle"] = why
    return Origin(
        {name: dataclasses.replace(x, **changes[name]) for name, x in facts.items()},
        frozenset(name for name, _ in module.named_modules()),
    )


def describe_named(name: str, task: str | None) -> Iterator[Origin]:
    """Each model that PEFT may be given for a base, if its config is at hand."""
    try:
        config = transformers.AutoConfig.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return
    for_task = _AUTO_CLASSES.get(task or "", "AutoModel")
    for cls in dict.fromkeys([*(config.architectures or ()), for_task]):
        try:
            with torch.device("meta"):
                build = getattr(transformers, cls)
                module = getattr(build, "from_config", build)(config)
        except (AttributeError, ImportError, ValueError):  # It has no such class here.
            continue
        yield describe(module)


def watcher_of(
    skeleton: nn.Module, facts: dict[str, Facts], found: dict[str, str]
) -> Watcher:
    """Watches each layer that PEFT could adapt, as far as is known."""
    layers = {
        name: skeleton.get_submodule(name.rpartition(".")[0])
        for name, x in facts.items()
        if x.roles and not x.obstacle
    }
    return Watcher(layers, found)


def _heads(module: nn.Module) -> set[str]:
    """The names of the modules that give logits."""
    is_model = isinstance(module, transformers.PreTrainedModel)
    output = module.get_output_embeddings() if is_model else None
    return {
        name
        for name, part in module.named_modules()
        if part is output or in_task_head(name)
    }


def _facts(layer: nn.Module, path: str, name: str, tensor: torch.Tensor) -> Facts:
    if not isinstance(tensor, nn.Parameter):
        return Facts("statistic" if name in STATISTICS.values() else "buffer")
    is_norm = "Norm" in type(layer).__name__
    if tensor.ndim < 2 or is_norm or name.endswith("bias"):
        return Facts("other")
    if name == "weight" and isinstance(layer, _CONVS):
        # PEFT makes its factors of the layer's own class.
        is_supported = type(layer) in _CONVS and layer.groups == 1
        why = (
            None
            if is_supported
            else "they are grouped convolutions, or of their own class"
        )
        return Facts("conv", True, "o" + "i" * (tensor.ndim - 1), obstacle=why)
    for cls, (kind, roles) in _MATRICES.items():
        if name == "weight" and isinstance(layer, cls):
            return Facts(kind, True, roles, obstacle=_matrix_obstacle(layer, cls))
    if tensor.ndim == 3 and path.rpartition(".")[2] == "experts":
        roles = "bio" if getattr(layer, "is_transposed", False) else "boi"
        return Facts("experts", True, roles)
    if tensor.ndim == 2 and name == "weight" and "Router" in type(layer).__name__:
        return Facts("router", True, "oi")
    return Facts(
        "other", True, obstacle="they are in no layer of a kind that it adapts"
    )


def _matrix_obstacle(layer: nn.Module, cls: type[nn.Module]) -> str | None:
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "torch's attention reads them without calling their layer"
    if getattr(layer, "max_norm", None) is not None:
        return "their layer has `max_norm`"
    if type(layer).forward is cls.forward or _acts_as(layer, cls):
        return None
    return "their layer has a `forward` of its own"


def _acts_as(layer: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether a subclass computes what PEFT assumes, tried with a small weight."""
    weight = torch.arange(12.0, device="cpu").reshape(4, 3).sin()
    is_table = cls is nn.Embedding
    x = torch.tensor([[3, 0, 2]], device="cpu") if is_table else weight.cos()[None]
    small = copy.copy(layer)
    small._parameters = {"weight": weight, "bias": None}
    small._buffers = {k: torch.tensor(2.0, device="cpu") for k in layer._buffers}
    small.padding_idx = None
    try:
        # PEFT knows that some embeddings are scaled.
        scale = getattr(small, "embed_scale", 1) if is_table else 1
        ours, usual = small.forward(x), cls.forward(small, x) * scale
        return ours.shape == usual.shape and torch.allclose(ours, usual)
    except INPUT_ERRORS:  # Such as a table of positions, which takes other arguments.
        return False
