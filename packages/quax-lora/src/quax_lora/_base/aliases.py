"""Containers that are one object at several paths, such as a layer that is used twice.

Rebuilding a pytree makes a new object at each path. A shared NNX layer would then train
as two, and two dropouts that drew from one stream of keys would draw the same keys.
"""

from collections.abc import Hashable, Iterable, Mapping

import jax
from jax.tree_util import KeyPath

import quax

from .types import PyTree


def dotted(keys: Iterable[object]) -> str:
    """The names in a pytree's key path, joined by dots."""
    names = []
    for key in keys:
        name = next(
            (getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key
        )
        names += map(str, name if isinstance(name, tuple) else [name])
    return ".".join(names).replace("/", ".")


def _is_container(x: object) -> bool:
    return not (x is None or quax.is_value(x) or jax.tree_util.all_leaves([x]))


def aliases(tree: PyTree) -> dict[str, str]:
    """For each later path of a container, its first one. Both end in a dot."""
    seen, result = {}, {}

    def visit(keys: KeyPath, node: PyTree) -> bool:
        if not _is_container(node):
            return True
        # Holding the node keeps its id from being used again.
        first, _ = seen.setdefault(id(node), (keys, node))
        if first != keys:
            result[f"{dotted(keys)}."] = f"{dotted(first)}."
        return False

    jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    return result


def identity(tree: PyTree) -> Hashable:
    """Equal for two pytrees of one structure that hold the very same arrays."""
    arrays, structure = jax.tree.flatten(tree)
    return structure, *map(id, arrays)


def rejoined(tree: PyTree, paths: Mapping[str, str]) -> PyTree:
    """`tree` with one container for these aliases, where they hold the same arrays."""
    firsts, made = set(paths.values()), {}

    def build(keys: KeyPath, node: PyTree) -> PyTree:
        if not _is_container(node):
            return node
        children, structure = jax.tree.flatten_with_path(node, lambda x: x is not node)
        new = structure.unflatten(build(keys + key, x) for key, x in children)
        path = f"{dotted(keys)}."
        first = paths.get(path, path)
        if first not in firsts:
            return new
        return made.setdefault((first, identity(new)), new)

    return build((), tree) if paths else tree
