"""Pytrees whose leaves may be Quantities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax

import quax

from .._quantity.value import Quantity
from .._types import Item, PyTree
from .._unit.token import ONE
from .traced_labels import Label, attach, label_of, strip


def flatten(tree: PyTree) -> tuple[list[Any], Any]:
    """A tree's leaves, with Values left whole, and its structure."""
    return jax.tree.flatten(tree, is_leaf=quax.is_value)


def dense(tree: PyTree) -> PyTree:
    """A tree with its Values, such as sparse magnitudes, as plain arrays."""
    return jax.tree.map(quax.materialise, tree, is_leaf=quax.is_value)


def paths(tree: PyTree, name: str) -> list[str]:
    """How the user would write each leaf of a tree called `name`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=quax.is_value)
    return [name + jax.tree_util.keystr(path) for path, _ in leaves]


def broadcast_prefix(
    prefix: PyTree, tree: PyTree, name: str, tree_name: str
) -> list[Any]:
    """One entry of `prefix` for each leaf of `tree`; an entry may cover a subtree."""
    entries, structure = flatten(prefix)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"`{name}` must be one value, or a pytree like `{tree_name}`. Expected "
            f"{flatten(tree)[1]}, but got {structure}."
        ) from error
    return [x for x, sub in zip(entries, subtrees) for _ in flatten(sub)[0]]


class Split(NamedTuple):
    """A tree as its magnitudes, and a label for each of their leaves."""

    magnitudes: PyTree
    labels: list[Label]

    def whole(self) -> PyTree:
        """The tree with its units back on."""
        return attach_all(self.magnitudes, self.labels)


def split(tree: PyTree, read: Callable[[Item], Label] = label_of) -> Split:
    """Take the units off every leaf of a tree."""
    leaves, structure = flatten(tree)
    labels = [read(x) if _may_have_unit(x) else ONE for x in leaves]
    magnitudes = [
        x if label is ONE and not isinstance(x, Quantity) else strip(x, label, "a leaf")
        for x, label in zip(leaves, labels)
    ]
    return Split(structure.unflatten(magnitudes), labels)


def _may_have_unit(x: object) -> bool:
    return isinstance(x, Quantity) or eqx.is_inexact_array(x)


def attach_all(magnitudes: PyTree, labels: Sequence[Label]) -> PyTree:
    """The reverse of `split`."""
    leaves, structure = flatten(magnitudes)
    pairs = zip(leaves, labels, strict=True)
    return structure.unflatten([x if u is ONE else attach(x, u) for x, u in pairs])
