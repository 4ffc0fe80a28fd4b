"""Saving and restoring a pytree of training state. Nothing here knows of Quax."""

import json
import os
import sys

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

FORMAT = 1


def save(path, state, step, settings):
    """Write the state, replacing the last checkpoint only once this one is whole."""
    leaves = {str(i): np.array(x) for i, x in enumerate(jax.tree.leaves(state))}
    header = json.dumps({"format": FORMAT, "step": step, "settings": settings})
    draft = path.with_suffix(".tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(leaves, draft, {"checkpoint": header})
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def restore(path, like, settings):
    """The saved state, with the structure of `like`, and the number of steps done."""
    tree = jax.tree.structure(like)
    try:
        with safe_open(path, "flax") as file:
            header = json.loads(file.metadata()["checkpoint"])
            if header["format"] > FORMAT:
                sys.exit(f"{path} was written by a later version of this program.")
            # A setting that one side lacks is an option that its run did not use.
            for name in settings | header["settings"]:
                before, now = header["settings"].get(name), settings.get(name)
                if now != before:
                    sys.exit(f"{path} was made with {name} {before}, not {now}.")
            leaves = [file.get_tensor(str(i)) for i in range(tree.num_leaves)]
    except (OSError, SafetensorError) as error:
        sys.exit(f"Cannot resume from {path}: {error}")
    return jax.tree.unflatten(tree, leaves), header["step"]
