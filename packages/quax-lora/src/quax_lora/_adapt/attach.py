"""Putting an adapter's arrays on a weight, sharded as the weight is."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

import quax

from .._adapter import Adapter, covered, depth, root_of
from .._array import LoraArray, axes_with, dense, extent, labels_of, norm, roles_of
from .._base.types import Array, PyTree, Weight
from .._base.value import replace, training_dtype
from .._model.layout import Layout
from .._model.sites import Model, Site
from .._quantised import QuantisedArray
from .._trainable import TokenArray, TrainableArray
from .notes import noted
from .ties import ties_in


def scale_of(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


def alpha_of(w: LoraArray, rslora: bool) -> float:
    """The alpha that gives the scale of `w`, as the user wrote it if that is exact."""
    exact = w.scale / scale_of(1, w.rank, rslora)
    tidy = float(f"{exact:.12g}")
    alpha = tidy if scale_of(tidy, w.rank, rslora) == w.scale else exact
    return int(alpha) if alpha.is_integer() else alpha


def attach(
    base: Weight,
    layout: Layout,
    a: Array,
    b: Array,
    *,
    alpha: float,
    rslora: bool,
    dropout: float,
    dora: bool,
    magnitude: Array | None = None,
) -> LoraArray:
    """Adapt `base`. DoRA's magnitude starts at the weight's norm unless given."""
    aval, roles = quax.typeof(base), layout.roles

    def placed(name: str, array: Array) -> jax.Array:
        array = jnp.asarray(array).astype(training_dtype(aval.dtype))
        return _follow(array, base, labels_of(name, roles))

    w = LoraArray(
        base,
        placed("a", a),
        placed("b", b),
        scale=scale_of(alpha, a.shape[-1], rslora),
        in_axes=axes_with(roles, "i"),
        batch_axes=axes_with(roles, "b"),
        dropout=0.0 if layout.kind == "embedding" else dropout,
    )
    w = replace(w, kind=layout.kind, rslora=rslora)
    if not dora:
        return w
    magnitude = placed("magnitude", norm(w) if magnitude is None else magnitude)
    return replace(w, magnitude=magnitude, dora_inputs=extent(aval.shape, roles, "i"))


def placed_like(array: jax.Array, w: LoraArray, name: str) -> jax.Array:
    """`array`, sharded to serve as the part of `w` that has this name."""
    return _follow(array, w.base, labels_of(name, roles_of(w)))


def make_trainable(base: Weight, value: Array | None = None) -> TrainableArray:
    """A trainable copy of `base`, or `value` in its place."""
    aval = quax.typeof(base)
    value = dense(base) if value is None else value
    # A copy, so that donating the adapter to a training step leaves the base alive.
    value = jnp.array(value, copy=True).astype(training_dtype(aval.dtype))
    return TrainableArray(base, _follow(value, base, range(aval.ndim)))


def train_tokens(
    base: Weight, tokens: Sequence[int], axis: int, value: Array | None = None
) -> TokenArray:
    """A trainable copy of some rows of `base`, or `value` in their place."""
    if value is None:
        table = jnp.moveaxis(dense(base), axis, 0)
        value = table[np.array(tokens)]
    value = jnp.asarray(value).astype(training_dtype(quax.typeof(base).dtype))
    value = _follow(value, base, ("tokens", 1 - axis))
    return TokenArray(base, value, tuple(tokens), axis)


def adapted(tree: Model, changes: Mapping[Site, Weight]) -> PyTree:
    """The model with a new adapter, on top of any that it has."""
    level = depth(tree.leaves)

    def at_level(x: Weight, base: Weight) -> Weight:
        if x is base or not isinstance(x, Adapter):
            return x
        return replace(x, level=level, base=at_level(x.base, base))

    leaves = {site: covered(site.leaf) for site in tree.sites}
    leaves |= {site: at_level(x, site.leaf) for site, x in changes.items()}
    return noted(tree.with_leaves(leaves), ties_in(tree), is_new=True)


def _follow(array: jax.Array, base: Weight, labels: Iterable[Any]) -> jax.Array:
    """Split each axis of `array` as the axis of `base` that its label names."""
    base = root_of(base)
    leaf = base.codes if isinstance(base, QuantisedArray) else base
    if not isinstance(leaf, jax.Array):
        return array
    traced = isinstance(leaf, Tracer)
    sharding = jax.typeof(leaf).sharding if traced else leaf.sharding
    if not isinstance(sharding, NamedSharding):
        return array
    splits = dict(enumerate(sharding.spec))
    target = NamedSharding(sharding.mesh, PartitionSpec(*map(splits.get, labels)))
    if not traced:
        return jax.device_put(array, target)
    return jax.sharding.reshard(array, target) if sharding.mesh.explicit_axes else array
