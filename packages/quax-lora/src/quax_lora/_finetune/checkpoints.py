"""Saving and restoring the state of training."""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

import quax_lora

from .._base.types import PyTree

FORMAT = 2
# The settings that are checksums, and what it means when one differs.
CHECKSUMS = {
    "base": "other weights",
    "config": "another config.json",
    "vocabulary": "another tokenizer",
    "text": "another text or tokenizer",
    "chats": "other chats or another chat template",
}
Format: TypeAlias = Literal["int8", "nf4"]
Named: TypeAlias = Iterable[tuple[str, jax.Array]]


def checksum(tree: PyTree) -> int:
    return sum(zlib.crc32(np.ascontiguousarray(x).data) for x in jax.tree.leaves(tree))


def write(path: Path, state: PyTree, step: int, settings: dict[str, Any]) -> None:
    """Write the state, replacing the last checkpoint only once this one is whole."""
    leaves = {str(i): np.array(x) for i, x in enumerate(jax.tree.leaves(state))}
    header = json.dumps({"format": FORMAT, "step": step, "settings": settings})
    draft = path.with_suffix(".tmp")
    with draft.open("wb") as file:
        file.write(save(leaves, {"checkpoint": header}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def restore(
    path: Path, like: PyTree, settings: dict[str, Any], stored_base: Callable[[], Named]
) -> tuple[PyTree, int]:
    """The saved state, with the structure of `like`, and the number of steps done."""
    wanted, tree = jax.tree.flatten(like)
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["checkpoint"])
            leaves = [file.get_tensor(str(i)) for i in range(len(file.keys()))]
    except (KeyError, OSError, SafetensorError, ValueError) as error:
        sys.exit(f"Cannot resume from {path}, which is damaged: {error!r}")
    if header["format"] > FORMAT:
        sys.exit(f"{path} was written by a later version of quax-lora. Upgrade it.")
    if header["format"] == 1:
        base = format_1_checksum(stored_base(), settings["quantise"])
        unrecorded = dict.fromkeys(["config", "vocabulary"])
        settings = settings | {"base": base} | unrecorded
    # A setting that one side lacks is an option that its run did not use.
    for name in settings | header["settings"]:
        before, now = header["settings"].get(name), settings.get(name)
        if now != before:
            difference = CHECKSUMS.get(name, f"{name} {before}, not {now}")
            sys.exit(
                f"{path} was made with {difference}. Give the model, data and options "
                "of that run, or start a new one in another folder."
            )
    if [x.shape for x in leaves] != [x.shape for x in wanted]:
        sys.exit(f"{path} adapts other layers than this run would. Start a new one.")
    return jax.tree.unflatten(tree, leaves), header["step"]


def format_1_checksum(tensors: Named, format: Format | None) -> int:
    """Format 1 knew a base by all of the tensors in its files, used or not."""
    spared = "wte.weight", "wpe.weight", "embed_tokens.weight", "lm_head.weight"
    total = 0
    for name, x in tensors:
        x = x.astype(np.float32)
        if format and x.ndim == 2 and not name.endswith(spared):
            x = quax_lora.quantise({"weight": x}, format)
        total += checksum(x)
    return total
