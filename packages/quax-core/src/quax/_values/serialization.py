"""`flax.serialization` for any Value. Flax is optional, and may be imported later."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import numpy as np
import wrapt

from .._jax._compat import PyTree
from .._state import sees_leaves
from .pytrees import overrides


def allow_in_flax(kind: type) -> None:
    """Register a Value class with Flax, now or as soon as that is imported."""

    def register(flax: Any) -> None:
        if not flax.is_serializable(kind):
            functions = (functools.partial(f, flax) for f in (_to_state, _from_state))
            flax.register_serialization_state(kind, *functions)

    wrapt.register_post_import_hook(register, "flax.serialization")


def _parts(value: Any) -> dict[str, PyTree]:
    names = (f.name for f in dataclasses.fields(value) if not f.metadata.get("static"))
    parts = {name: vars(value).get(name) for name in names}
    return {name: part for name, part in parts.items() if part is not None}


def _key(value: Any) -> dict[str, np.ndarray]:
    """The checkpoint key, as an entry's name. `flatten_dict` drops an empty entry."""
    has_key = overrides(type(value), "checkpoint_key")
    return {value.checkpoint_key(): np.array(True)} if has_key else {}


def _to_state(flax: ModuleType, value: object) -> dict[str, PyTree]:
    return flax.to_state_dict(_parts(value)) | _key(value)


@sees_leaves
def _from_state(flax: ModuleType, target: PyTree, state: PyTree) -> PyTree:
    """`target` with the saved arrays, if they mean what its own do."""
    parts, where = _parts(target), f"{type(target).__name__} at {flax.current_path()}"
    if isinstance(state, dict):
        keys = list(state.keys() - {field.name for field in dataclasses.fields(target)})
        # A checkpoint of format 1 has no key, so its reader must know what it means.
        if keys and keys != list(_key(target)):
            raise ValueError(
                f"The {where} has the key {list(_key(target))}, but the checkpoint "
                f"has {keys}. Restore into a template that is like the saved value, "
                "and convert it afterwards."
            )
        state = {name: part for name, part in state.items() if name not in keys}
    # A Value among the parts checks its own arrays.
    arrays = [k for k, part in parts.items() if jax.tree_util.all_leaves([part])]
    has_parts = isinstance(state, dict) and state.keys() == parts.keys()
    if not has_parts or any(np.shape(state[k]) != np.shape(parts[k]) for k in arrays):
        wanted, found = (
            jax.tree.map(np.shape, x) for x in (flax.to_state_dict(parts), state)
        )
        raise ValueError(
            f"The {where} has the arrays {wanted}, but the checkpoint has {found}. "
            "Restore into a template that is like the saved value."
        )
    restored = flax.from_state_dict(parts, state)
    # Unflattening, unlike copying, lets a type's descriptors see the new fields.
    named, tree = jax.tree.flatten_with_path(target, lambda x: x is not target)
    return tree.unflatten(restored.get(key.name, old) for (key,), old in named)
