"""Writing an adapter, or a merged model."""

import collections
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import quax

from .. import _transformers
from .._array import LoraArray, roles_of
from .._attach import alpha_of
from .._layout import IN_OUT, OUT_IN, Layout
from .._partition import adapters_in, as_plain_lora, check_unscaled, merge
from .._patterns import has_suffix
from .._sites import Model, Site
from .._trainable import TrainableArray
from . import storage
from .tensors import (
    EMBEDDING_KEYS,
    LINEAR_KEYS,
    MAGNITUDE_KEY,
    PREFIX,
    Rename,
    fingerprint,
    to_file,
    torch_axes,
    torch_name,
    write_record,
)


def save_adapter(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    rename: Rename | None = None,
    base_model: str | None = None,
    task_type: str | None = None,
) -> None:
    """Write a model's adapter in PEFT's format.

    A save that fails or is interrupted leaves the folder's previous adapter whole.
    Under `jax.distributed`, call this in every process: the first one writes, and all
    return when it has.

    Args:
        model: An adapted model.
        folder: Where to write `adapter_config.json` and `adapter_model.safetensors`.
        rename: Gives the path in the torch model for a module's path in this one.
            By default they are the same, except that GPT-2's checkpoints get back
            the `transformer.` that they leave out.
        base_model: The base's name, for the config's `base_model_name_or_path`.
        task_type: The config's `task_type`, such as `"CAUSAL_LM"`.
    """
    for x in adapters_in(model, "save_adapter"):
        check_unscaled(x, "save_adapter")
    tree = Model(as_plain_lora(model))
    rename = rename or (lambda module: _transformers.restore_prefix(module, tree))
    adapted = _unique(
        (rename(site.module), site)
        for site in tree.sites
        if isinstance(site.leaf, LoraArray)
    )
    config = _config(
        adapted, [rename(site.module) for site in tree.weights], tree, rename
    )
    config |= {"base_model_name_or_path": base_model, "task_type": task_type}

    tensors, layouts = {}, {}
    for module, site in adapted.items():
        kind = "embedding" if site.leaf.kind == "rows" else site.leaf.kind
        layout = Layout(roles_of(site.leaf), kind)
        layouts[module] = {"weight": fingerprint(site), **layout._asdict()}
        tensors |= _factors(module, site, layout)
    in_full = _unique(
        (_key(site, tree, adapted, rename), site)
        for site in tree.sites
        if isinstance(site.leaf, TrainableArray)
    )
    for key, site in in_full.items():
        value = _on_host(site.leaf.value).transpose(torch_axes(site))
        is_vector = site.is_bias and value.size in value.shape
        tensors[key] = value.ravel() if is_vector else value

    text = json.dumps(config, indent=2) + "\n"
    tensors = {PREFIX + key: value for key, value in tensors.items()}
    record = write_record(layouts, list(in_full))
    _once(lambda: storage.write_adapter(Path(folder), text, tensors, record))


def save_merged(model: Any, file: str | os.PathLike[str]) -> None:
    """Write the whole merged model as one safetensors file.

    Each tensor keeps its layout and dtype, under its dotted path. So a model that was
    loaded from a checkpoint is written as a replacement for that checkpoint. The file
    is replaced only once it is complete. Under `jax.distributed`, call this in every
    process.
    """
    path = Path(file)
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name the file, such as {path / 'model.safetensors'}."
        )
    sites = _unique(
        (site.prefix + site.path, site)
        for site in Model(model).sites
        if not jnp.issubdtype(site.leaf.dtype, jax.dtypes.prng_key)
    )
    # One weight at a time, so that the device never holds a second model.
    tensors = {
        name: _on_host(quax.materialise(merge(site.leaf)))
        for name, site in sites.items()
    }
    _once(lambda: storage.write_tensors(path, tensors))


def _unique(named: Iterable[tuple[str, Site]]) -> dict[str, Site]:
    result: dict[str, Site] = {}
    for name, site in named:
        if not name:
            raise ValueError('A lone array has no name: save {"weight": array}.')
        if (other := result.setdefault(name, site)) is not site:
            raise ValueError(
                f"{other.path!r} and {site.path!r} would both be saved as {name!r}. "
                "Give them different names."
            )
    return result


def _factors(module: str, site: Site, layout: Layout) -> dict[str, np.ndarray]:
    w = site.leaf
    arrays = {
        name: to_file(name, _on_host(array), site.shape, layout, w.rank)
        for name, array in (("a", w.a), ("b", w.b), ("magnitude", w.magnitude))
        if array is not None
    }
    keys = EMBEDDING_KEYS if layout.kind == "embedding" else LINEAR_KEYS
    if layout in (IN_OUT, OUT_IN) and _transformers.is_embedding(module, site):
        # PEFT would ignore a linear layer's keys on an embedding.
        keys = EMBEDDING_KEYS
        if layout == OUT_IN and w.magnitude is not None:
            raise ValueError(
                f"{site.path!r} is named as an embedding but was adapted as a linear "
                "layer, and DoRA differs between the two. Adapt it with "
                f'layout={{{site.module!r}: "embedding"}}, or `rename` it.'
            )
        if layout == OUT_IN:
            arrays = {"a": arrays["b"].T, "b": arrays["a"].T}
    keys = {**keys, "magnitude": MAGNITUDE_KEY}
    return {f"{module}.{keys[name]}": array for name, array in arrays.items()}


def _key(site: Site, tree: Model, adapted: dict[str, Site], rename: Rename) -> str:
    """The key of a fully trained tensor."""
    if not site.parent:
        return rename(site.path)
    module, name = rename(site.parent), torch_name(site)
    if any(other.path == f"{site.parent}.{name}" for other in tree.sites):
        name = site.name
    return f"{module}.base_layer.{name}" if module in adapted else f"{module}.{name}"


def _config(
    adapted: dict[str, Site], weights: list[str], tree: Model, rename: Rename
) -> dict[str, Any]:
    loras: dict[str, LoraArray] = {name: site.leaf for name, site in adapted.items()}
    if len({w.magnitude is None for w in loras.values()}) != 1:
        raise ValueError(
            "PEFT's format needs at least one LoraArray, and cannot mix DoRA with "
            "plain LoRA. Use `save_merged`, or save the two adapters apart."
        )
    rslora = all(w.rslora for w in loras.values())
    rank, rank_pattern = _with_exceptions({k: w.rank for k, w in loras.items()})
    alpha, alpha_pattern = _with_exceptions(
        {name: alpha_of(w, rslora) for name, w in loras.items()}
    )
    # A `weight` stored as (in, out) is in one of GPT-2's Conv1D layers.
    transposed = [
        roles_of(site.leaf) == "io"
        for name, site in adapted.items()
        if site.name == "weight" and site.leaf.kind == "linear"
        if not _transformers.is_embedding(name, site)
    ]
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        **_target_options(list(loras), weights),
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "use_rslora": rslora,
        "use_dora": any(w.magnitude is not None for w in loras.values()),
        "lora_dropout": max(w.dropout for w in loras.values()),
        "fan_in_fan_out": any(transposed),
        **_in_full_options(tree, list(adapted.values()), rename),
        "inference_mode": True,
    }


def _with_exceptions(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The commonest value, and an exact pattern for each module with another."""
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    return usual, {f"^{re.escape(k)}": v for k, v in values.items() if v != usual}


def _target_options(modules: list[str], weights: list[str]) -> dict[str, Any]:
    """The shortest form of `target_modules` that selects just these modules."""
    others = set(weights) - set(modules)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    # An index alone could also select a container, which holds no weight of its own.
    forms = [modules] if any(map(str.isdigit, endings)) else [endings, modules]
    for form in forms:
        if not any(has_suffix(other, suffix) for other in others for suffix in form):
            return {"target_modules": form}
    return {"target_modules": "|".join(map(re.escape, modules))}


def _in_full_options(
    tree: Model, adapted: list[Site], rename: Rename
) -> dict[str, Any]:
    """`bias` and `modules_to_save`, as far as they can describe what is trained."""
    parameters = tree.parameters()
    trained = {site for site in parameters if isinstance(site.leaf, TrainableArray)}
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
    return {"bias": bias, "modules_to_save": list(whole.values()) or None}


def _on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _once(write: Callable[[], None]) -> None:
    """Write in the first process, while any others wait to hear how it went."""
    if jax.process_count() == 1:
        return write()
    written = False
    try:
        if jax.process_index() == 0:
            write()
            written = True
    finally:
        written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError("The save failed in process 0: see the error there.")
