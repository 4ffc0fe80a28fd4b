"""The changes that core makes to JAX and Equinox, where they offer no hook.

None of them affects code that is outside `quaxify` and uses no Value.
"""

# pyright: reportPrivateImportUsage=false

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ._compat import api, core, dtypes, equinox_module, export, tree_util, util

T = TypeVar("T")
Function = Callable[..., Any]

_REGISTRY = type(tree_util.default_registry)
# Each function's name, and where callers look it up: at home, and as it is exported.
_PLACES: dict[str, tuple[str, list[Any]]] = {
    "tree_map": ("tree_map", [tree_util, jax.tree_util]),
    "flatten": ("flatten", [_REGISTRY]),
    "flatten_with_path": ("flatten_with_path", [_REGISTRY]),
    "jvp": ("_jvp", [api]),
    "get_mesh": ("get_mesh", [jax.sharding]),
    "set_mesh": ("__init__", [jax.set_mesh]),
    "register_module": ("generate_flatten_functions", [equinox_module]),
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


_unfinished = equinox_module._currently_initialising._dict


def allow_initialising(module: object) -> None:
    """Let an Equinox module's fields be set, without keeping the module alive.

    `Module.__new__` holds each module until its `__init__` returns. For a copy, an
    unpickled module or a constructor that raises, that is for ever.
    """
    key, forget = id(module), _unfinished.pop
    _unfinished[key] = weakref.ref(module, lambda _: forget(key, None))  # pyright: ignore[reportArgumentType]


def check_arguments_of_type(kind: type, check: Callable[[object], None]) -> None:
    """Have JAX call `check` before it takes an instance of this class for an array."""

    def checked(handler: Callable[[Any], T]) -> Callable[[object], T]:
        def handle(x: object) -> T:
            check(x)
            return handler(x)

        return handle

    if issubclass(kind, np.ndarray):
        core.pytype_aval_mappings[kind] = checked(core.pytype_aval_mappings[np.ndarray])
        canonical = lambda x: dtypes.canonicalize_value(np.asarray(x))
        dtypes.register_canonicalize_value_handler(kind, checked(canonical))


def held_weakly(kind: type[T]) -> type[T]:
    """A class decorator for a large parameter of a primitive.

    JAX caches what it has worked out for a primitive's parameters, and so keeps
    thousands of them alive. It lets go of an instance of this class.
    """
    util.weakref_cache_key_types.add(kind)
    return kind


def allow_in_exports(
    kind: type, dump: Callable[[object], bytes], load: Callable[[bytes], object]
) -> None:
    """Tell `jax.export` how to serialise a pytree class's static data.

    JAX's own function for this refuses a class that has been defined again.
    """
    name = f"{kind.__module__}.{kind.__qualname__}"

    def unflatten(static: object, children: Sequence[object]) -> object:
        leaves = [jax.tree.structure(0)] * len(children)
        structure = jax.tree_util.PyTreeDef.from_node_data_and_children(
            tree_util.default_registry, (kind, static), leaves
        )
        return structure.unflatten(children)

    export.serialization_registry[kind] = name, dump
    export.deserialization_registry[name] = kind, load, unflatten  # pyright: ignore[reportArgumentType]
