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
from .._base.value import replace
from .._model.sites import WEIGHT_NAMES, Model, Site, different_starts
from .._trainable import TiedArray


def identity(x: Any) -> Hashable:
    """Equal for two leaves that are one array, or Values that hold the same arrays."""
    if isinstance(x, Adapter):
        x = _untied(x)
    arrays, structure = jax.tree.flatten(x)
    return structure, *map(id, arrays)


def _untied(x: Any) -> Any:
    return replace(x, tie=None, base=_untied(x.base)) if isinstance(x, Adapter) else x


def shared(sites: Iterable[Site]) -> list[list[Site]]:
    """The sites, grouped by the tensor that they hold."""
    identities = {site: identity(site.leaf) for site in sites}
    counts = collections.Counter(identities.values())

    def owner(site: Site) -> Hashable:
        """One array of zeros may start many biases, so those follow their layers."""
        if site.is_weight or isinstance(site.leaf, Adapter):
            return None
        for name in (*WEIGHT_NAMES, "w"):
            weight = site.model.at(site.parent, name)
            if weight and weight.is_weight and counts[identities.get(weight)] > 1:
                return site.name, identities[weight]
        if site.variable is not None:
            return id(site.variable)
        is_flat = isinstance(site.layer, Mapping) and site.name not in site.layer
        return site.path if is_flat else (site.name, id(site.layer))

    groups = collections.defaultdict(list)
    for site, own in identities.items():
        groups[own, owner(site)].append(site)
    return list(groups.values())


def retied(model: Any, *, even_if_traced: bool = False) -> Any:
    """The model with one array again for each tied tensor, of which `jit` made copies.

    Copies that have come to differ stay apart. Traced ones cannot be compared.
    """
    leaves = jax.tree.leaves(model, is_leaf=quax.is_value)
    if not any(isinstance(x, Adapter) and (x.tie or x.note.ties) for x in leaves):
        return model

    def is_copy(x: Any, y: Any) -> bool:
        if not (eqx.is_array(x) and eqx.is_array(y)) or jax.typeof(x) != jax.typeof(y):
            return False
        if x is y or isinstance(x, Tracer) or isinstance(y, Tracer):
            return x is y or even_if_traced
        with eval_context():
            return bool(jnp.array_equal(x, y, equal_nan=True))

    tree, changes = Model(model), {}
    pairs = _noted_ties(tree) | leaders(tree, lambda x: isinstance(x, Adapter))
    for site, leader in pairs.items():
        ours, structure = jax.tree.flatten(site.leaf)
        theirs = jax.tree.leaves(leader and leader.leaf)
        if len(ours) != len(theirs) or all(map(operator.is_, ours, theirs)):
            continue
        if all(map(is_copy, ours, theirs)):
            changes[site] = structure.unflatten(theirs)
    return tree.with_leaves(changes) if changes else model


def _noted_ties(tree: Model) -> dict[Site, Site | None]:
    """As `leaders`, for the weights that no adapter changes."""
    notes = {
        (x.leaf.note.ties, *different_starts(x.leaf.note.path, x.path))
        for x in tree.sites
        if isinstance(x.leaf, Adapter)
    }
    result = {}
    for ties, old, new in notes:
        for paths in ties:
            site, leader = (tree.at(new + x.removeprefix(old)) for x in paths)
            if site and all(x.startswith(old) for x in paths):
                result[site] = leader
    return result


def tied(x: Any, site: Site, leader: Site) -> Any:
    """`x`, which is the adapter of `leader`, to serve at `site` too."""
    if isinstance(site.leaf, Adapter):  # An earlier adapter has a tie of its own.
        x = replace(x, base=site.leaf)
    # The tie holds the ends of the paths, so that it outlasts wrapping the model.
    start = os.path.commonprefix([site.path, leader.path]).rfind(".") + 1
    return replace(x, tie=(site.path[start:], leader.path[start:]))


def leaders(
    tree: Model, among: Callable[[Any], bool] = is_adapter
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


def agree(x: Any, leader: Any) -> bool:
    """Whether a tied Value still holds what its leader does, as far as is known."""
    ours, theirs = (jax.tree.leaves(rebased(w, None)) for w in (x, leader))
    return len(ours) == len(theirs) and all(
        a is b
        or isinstance(a, Tracer | jax.ShapeDtypeStruct)
        or np.array_equal(a, b, equal_nan=True)
        for a, b in zip(ours, theirs)
    )


def _each_tie(change: Callable[..., None], model: Any) -> Any:
    leaves = jax.tree.leaves(model, is_leaf=quax.is_value)
    if not any(is_adapter(x) and x.tie for x in leaves):
        return model
    tree, changes = Model(model), {}
    for site, leader in leaders(tree).items():
        change(changes, site, leader)
    return tree.with_leaves(changes)


def folded(half: Any, *, add: bool = False) -> Any:
    """An adapter with each tied tensor's arrays once. With `add`, they are summed."""

    def fold(changes: dict[Site, Any], site: Site, leader: Site | None) -> None:
        x = replace(site.leaf, tie=None)
        if leader is None:
            changes[site] = x
            return
        if add:
            total = changes.get(leader, leader.leaf)
            changes[leader] = jax.tree.map(operator.add, total, x)
        changes[site] = TiedArray(None, level=x.level, tie=site.leaf.tie)

    return _each_tie(fold, half)


def unfolded(half: Any) -> Any:
    """The inverse of `folded`."""

    def unfold(changes: dict[Site, Any], site: Site, leader: Site | None) -> None:
        if not isinstance(site.leaf, TiedArray):
            return
        if leader is None:
            raise ValueError(
                f"{site.path!r} is tied to a tensor that this adapter lacks. Pass the "
                "whole trainable half, with the names that `partition` gave it."
            )
        changes[site] = replace(leader.leaf, tie=site.leaf.tie)

    return _each_tie(unfold, half)


def check_ties(model: Any) -> None:
    def check(_: Any, site: Site, leader: Site | None) -> None:
        if leader is not None and not agree(site.leaf, leader.leaf):
            raise ValueError(
                f"{site.path!r} and {leader.path!r} are one array, and their adapters "
                "have come to differ. Give the optimiser the trainable half from "
                "`partition`, or wrap it in `freeze`."
            )

    _each_tie(check, model)
