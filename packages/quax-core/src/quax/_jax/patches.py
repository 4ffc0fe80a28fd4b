"""The changes that core makes to JAX and Equinox, where they offer no hook.

None of them affects code that is outside `quaxify` and uses no Value.
"""

# pyright: reportPrivateImportUsage=false

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from . import _compat

Function = Callable[..., Any]

_REGISTRY = type(_compat.tree_util.default_registry)
# Each function's name, and where callers look it up: at home, and as it is exported.
_PLACES: dict[str, tuple[str, list[Any]]] = {
    "tree_map": ("tree_map", [_compat.tree_util, jax.tree_util]),
    "flatten": ("flatten", [_REGISTRY]),
    "flatten_with_path": ("flatten_with_path", [_REGISTRY]),
    "jvp": ("_jvp", [_compat.api]),
    "get_mesh": ("get_mesh", [jax.sharding]),
    "set_mesh": ("__init__", [jax.set_mesh]),
    "register_module": ("generate_flatten_functions", [_compat.equinox_module]),
}


def around(*functions: str) -> Callable[[Function], None]:
    """Have calls of these functions go to one that takes the original first."""

    def install(wrapper: Function) -> None:
        for name, owners in map(_PLACES.__getitem__, functions):
            replacement = _replacement(getattr(owners[0], name), wrapper)
            for owner in owners:
                setattr(owner, name, replacement)

    return install


def _replacement(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replacement


_unfinished = _compat.equinox_module._currently_initialising._dict


def allow_initialising(module: Any) -> None:
    """Let an Equinox module's fields be set, without keeping the module alive.

    `Module.__new__` holds each module until its `__init__` returns. For a copy, an
    unpickled module or a constructor that raises, that is for ever.
    """
    key, forget = id(module), _unfinished.pop
    _unfinished[key] = weakref.ref(module, lambda _: forget(key, None))  # pyright: ignore[reportArgumentType]
