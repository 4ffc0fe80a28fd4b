"""One array at several paths, which an adapter must change alike at each.

In a model each path has a copy of the first one's Value, with a `tie` that leads
there. A trainable half has the arrays once, so that their gradients add up.
"""

import collections
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context

import quax

from .._adapter import Adapter, is_adapter, rebased
from .._base import aliases
from .._base.types import PyTree, Weight
from .._base.value import recast, replace
from .._model.sites import LAYER_WEIGHTS, Model, Site
from .._trainable import TiedArray
from .notes import recalled


def identity(x: Weight) -> Hashable:
    """Equal for two leaves that are one array, or Values that hold the same arrays."""
    return aliases.identity(_untied(x))


def _untied(x: Weight) -> Weight:
    return replace(x, tie=None, base=_untied(x.base)) if isinstance(x, Adapter) else x


def shared(sites: Iterable[Site]) -> list[list[Site]]:
    """The sites, grouped by the tensor that they hold."""
    identities = {site: identity(site.leaf) for site in sites}
    counts = collections.Counter(identities.values())

    def owner(site: Site) -> Hashable:
        """One array of zeros may start many biases, so those follow their layers."""
        if site.is_weight or isinstance(site.leaf, Adapter):
            return None
        for name in LAYER_WEIGHTS:
            weight = site.model.at(site.parent, name)
            if weight and counts[identities.get(weight)] > 1 and weight.is_weight:
                return site.name, identities[weight]
        if site.variable is not None:
            return id(site.variable)
        is_flat = isinstance(site.layer, Mapping) and site.name not in site.layer
        return site.path if is_flat else (site.name, id(site.layer))

    groups = collections.defaultdict(list)
    for site, own in identities.items():
        groups[own, owner(site)].append(site)
    return list(groups.values())


def ties_in(tree: Model) -> dict[str, str]:
    """What a note holds of a base's ties. Its adapted tensors hold their own."""
    groups = shared(x for x in tree.sites if not isinstance(x.leaf, Adapter))
    ties = {x.full_path: first.full_path for first, *others in groups for x in others}
    return ties | tree.aliases


def retied(
    model: PyTree,
    *,
    even_if_traced: bool = False,
    then: Callable[[PyTree], PyTree] = lambda x: x,
) -> PyTree:
    """The model with one array and one layer again wherever `jit` has made copies.

    Copies that have come to differ stay apart. Traced ones cannot be compared.

    Args:
        model: Any pytree.
        even_if_traced: Whether to take the word of the adapter for traced parameters.
        then: Takes the adapter off, after which adapted layers can be one again too.
    """
    parts = [x for x in jax.tree.leaves(model, quax.is_value) if isinstance(x, Adapter)]
    if not any(x.tie or x.note.ties for x in parts):
        return then(model)

    def is_copy(x: Any, y: Any) -> bool | None:
        """None if that cannot be told."""
        if not (eqx.is_array(x) and eqx.is_array(y)) or jax.typeof(x) != jax.typeof(y):
            return False
        if x is y:
            return True
        if isinstance(x, Tracer) or isinstance(y, Tracer):
            return None
        with eval_context():
            return bool(jnp.array_equal(x, y, equal_nan=eqx.is_inexact_array(x)))

    tree, changes = Model(model), {}
    ties = recalled(tree, lambda x: isinstance(x, Adapter)).ties
    bare = {x.full_path: x for x in tree.sites if not isinstance(x.leaf, Adapter)}
    pairs = {bare[x]: bare.get(first) for x, first in ties.items() if x in bare}
    # A note that has not seen this base may be that of another.
    is_sure = all(x.note.digest is not None for x in parts)
    adapted = leaders(tree, lambda x: isinstance(x, Adapter))
    for site, leader in (pairs | adapted).items():
        ours, structure = jax.tree.flatten(site.leaf)
        theirs = jax.tree.leaves(leader and leader.leaf)
        if len(ours) != len(theirs) or all(map(operator.is_, ours, theirs)):
            continue
        found = set(map(is_copy, ours, theirs))
        if even_if_traced and (site in adapted or (is_sure and site.is_parameter)):
            found.discard(None)
        if found <= {True}:
            changes[site] = structure.unflatten(theirs)
    return aliases.rejoined(then(tree.with_leaves(changes)), ties)


def tied(x: Weight, site: Site, leader: Site) -> Weight:
    """`x`, which is the adapter of `leader`, to serve at `site` too."""
    if isinstance(site.leaf, Adapter):  # An earlier adapter has a tie of its own.
        x = replace(x, base=site.leaf)
    # The tie holds the ends of the paths, so that it outlasts wrapping the model.
    start = os.path.commonprefix([site.path, leader.path]).rfind(".") + 1
    return replace(x, tie=(site.path[start:], leader.path[start:]))


def leaders(
    tree: Model, among: Callable[[object], bool] = is_adapter
) -> dict[Site, Site | None]:
    """For each tied site the one that it follows, or None if that was left behind."""
    adapted = {site.path: site for site in tree.sites if among(site.leaf)}
    result = {}
    for path, site in adapted.items():
        if site.leaf.tie is not None:
            own, other = site.leaf.tie
            leader = adapted.get(path.removesuffix(own) + other)
            is_there = leader and path.endswith(own) and leader.leaf.tie is None
            result[site] = leader if is_there else None
    return result


def agree(x: Adapter, leader: Adapter) -> bool:
    """Whether a tied Value still holds what its leader does, as far as is known."""
    ours, theirs = (jax.tree.leaves(rebased(w, None)) for w in (x, leader))
    return len(ours) == len(theirs) and all(
        a is b
        or isinstance(a, Tracer | jax.ShapeDtypeStruct)
        or np.array_equal(a, b, equal_nan=True)
        for a, b in zip(ours, theirs)
    )


def _has_ties(model: PyTree) -> bool:
    return any(is_adapter(x) and x.tie for x in jax.tree.leaves(model, quax.is_value))


def folded(half: PyTree, *, add: bool = False) -> PyTree:
    """An adapter with each tied tensor's arrays once. With `add`, they are summed."""
    if not _has_ties(half):
        return half
    tree, changes = Model(half), {}
    for site, leader in leaders(tree).items():
        x = replace(site.leaf, tie=None)
        if leader is None:
            changes[site] = x
            continue
        if add:
            total = changes.get(leader, leader.leaf)
            changes[leader] = jax.tree.map(operator.add, total, x)
        changes[site] = recast(site.leaf, TiedArray, base=None)
    return tree.with_leaves(changes)


def unfolded(half: PyTree) -> PyTree:
    """The inverse of `folded`."""
    if not _has_ties(half):
        return half
    tree, changes = Model(half), {}
    for site, leader in leaders(tree).items():
        if not isinstance(site.leaf, TiedArray):
            continue
        if leader is None:
            raise ValueError(
                f"{site.path!r} is tied to a tensor that this adapter lacks. Pass the "
                "whole trainable half, with the names that `partition` gave it."
            )
        changes[site] = replace(leader.leaf, tie=site.leaf.tie, note=site.leaf.note)
    return tree.with_leaves(changes)


def check_ties(model: PyTree) -> None:
    if not _has_ties(model):
        return
    for site, leader in leaders(Model(model)).items():
        if leader is not None and not agree(site.leaf, leader.leaf):
            raise ValueError(
                f"{site.path!r} and {leader.path!r} are one array, and their adapters "
                "have come to differ. Give the optimiser the trainable half from "
                "`partition`, or wrap it in `freeze`."
            )
