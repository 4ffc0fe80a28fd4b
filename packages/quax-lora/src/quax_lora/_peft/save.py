"""Writing an adapter in PEFT's format."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

import quax

from .._adapt.attach import alpha_of, scale_of
from .._adapt.partition import adapters_in, check_unscaled, map_tensors
from .._adapter import is_adapter
from .._array import as_lora
from .._base.types import PyTree
from .._model import families
from .._model.patterns import warn
from .._model.sites import Model
from .._trainable import ChoiceArray
from . import storage
from .experts import doubt_about_joining
from .gather import Gathered
from .named_base import doubt_about_base
from .options import config_of
from .processes import once
from .tensors import PREFIX, Rename


@quax.sees_leaves
def save_adapter(
    model: PyTree,
    folder: str | os.PathLike[str],
    *,
    rename: Rename | None = None,
    base_model: str | os.PathLike[str] | None = None,
    task_type: str | None = None,
) -> None:
    """Write a model's adapter in PEFT's format.

    A save that fails or is interrupted leaves the folder's previous adapter whole,
    perhaps in hidden `.previous` files, which `load_adapter` reads and the next save
    clears away. Other files, and a replaced file's permissions, stay as they are.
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
        task_type: One of `"CAUSAL_LM"`, `"SEQ_2_SEQ_LM"`, `"SEQ_CLS"`, `"TOKEN_CLS"`,
            `"QUESTION_ANS"` and `"FEATURE_EXTRACTION"`. For one that classifies or
            answers questions, the model's head is saved too.

    Raises:
        ValueError: Unless the base is known to be as it was when the model was
            adapted. With `base_model` or `task_type`, which say that the file is
            meant for PEFT, also if PEFT would not compute what this model does: as
            for stacked layers, grouped convolutions, or DoRA on a tied embedding.
    """
    for x in adapters_in(model, "save_adapter"):
        check_unscaled(x, "save_adapter")
        x.aval()  # Refuses a trainable half, and a stack of adapters.
        if isinstance(x, ChoiceArray) or isinstance(getattr(x, "dropout", 0), tuple):
            raise ValueError(
                "`save_adapter` got one of several stacked adapters. Pick it with "
                "`select_adapter` and an index that is not traced."
            )
    task = task_type.upper() if isinstance(task_type, str) else task_type
    if task not in (None, *families.TASKS):
        raise ValueError(
            f"PEFT has no `task_type` {task_type!r}. Leave it out, or give one of "
            f"{', '.join(families.TASKS)}."
        )
    tree = Model(map_tensors(lambda x: as_lora(x) if is_adapter(x) else x, model))
    adapter = Gathered(tree, rename, task)
    name = base_model and os.fspath(base_model)
    config = config_of(adapter) | {"base_model_name_or_path": name, "task_type": task}
    if task or name:
        _check_for_peft(adapter, config)
    text = json.dumps(config, indent=2) + "\n"
    tensors = {PREFIX + key: value for key, value in adapter.tensors.items()}
    metadata = adapter.record.as_metadata()
    once(lambda: storage.write_adapter(Path(folder), text, tensors, metadata))


def _check_for_peft(adapter: Gathered, config: dict[str, Any]) -> None:
    """Raise an error if PEFT would not compute what the model does."""
    loras, rslora = adapter.loras(), config["use_rslora"]
    rank, alpha = config["r"], config["lora_alpha"]
    unusual = [
        k for k, w in loras.items() if (w.rank, alpha_of(w, rslora)) != (rank, alpha)
    ]
    doubts = [*adapter.doubts, doubt_about_joining(loras, adapter.weights, unusual)]
    name = config["base_model_name_or_path"]
    if name and not adapter.tree.origins:
        doubts.append(doubt_about_base(name, adapter))
    if doubt := next(filter(None, doubts), None):
        raise ValueError(
            f"{doubt}\nIf the adapter is not for PEFT, leave out `task_type` and "
            "`base_model`."
        )
    scales = [w.scale for w in loras.values()]
    if not np.allclose(scales, scale_of(alpha, rank, rslora), atol=0):
        warn(
            "The adapter's modules have different scales. PEFT reads those from "
            '"rank_pattern" and "alpha_pattern", but vLLM gives all modules one '
            "scale. To serve it there, use `save_merged`."
        )
