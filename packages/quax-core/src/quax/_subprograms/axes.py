"""Slicing, stacking and sharding a Value by way of its leaves."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from .._constants.facts import fact_of, remember
from .._dispatch.operation import Scope
from .._dispatch.run import run
from .._jax import _compat
from .._jax._compat import Aval
from .._values.array_value import ArrayValue
from .._values.base import children, is_static, is_value, materialise, typeof
from .._values.leaves import leaves_of
from .._values.refusal import attempt
from .._values.value import Item, Value
from .cache import LRUCache
from .retrace import trace
from .specs import OperandSpec

AnyMesh = Mesh | AbstractMesh
Placement = jax.sharding.Sharding | jax.Device | _compat.Unspecified | None
"""Where a `jit` or a `device_put` is asked to put an array."""

_reshaped = LRUCache(256)


def axes_of(value: Value, axis: int) -> list[int | None] | None:
    """The axis of each traceable leaf that runs along `axis`; `None` if unknown."""
    axes = type(value).leaf_axes(value, axis)
    if axes is NotImplemented:
        return None
    leaves = jax.tree.leaves(value)
    if len(axes) != len(leaves):
        name = f"{type(value).__name__}.leaf_axes({axis})"
        raise TypeError(
            f"{name} must give one entry for each of the {len(leaves)} leaves, but "
            f"gave {axes}."
        )
    return [a for a, leaf in zip(axes, leaves) if not is_static(leaf)]


def with_shape(value: Value, stale: Value, shape: Sequence[int]) -> Value | None:
    """Update a Value's static fields to suit new leaves; `None` if it cannot.

    `stale` has the new leaves, and the static fields of `value`.
    """
    if _may_go_stale(value) and not _rules_keep_fields(value, shape):
        return None
    mended = type(stale).with_shape(stale, tuple(shape))
    if not isinstance(mended, ArrayValue) or mended.shape != tuple(shape):
        return None
    return remember(mended, fact_of(stale))


def _may_go_stale(value: Value) -> bool:
    """Whether a Value holds static data, such as axis names, and has no hook for it."""
    parts = children(value)
    if any(is_value(part) and _may_go_stale(part) for part in parts):
        return True
    fields = dataclasses.fields(value)
    has_data = any(field.metadata.get("static") for field in fields)
    has_hook = type(value).with_shape is not Value.with_shape
    return not has_hook and (has_data or any(map(is_static, parts)))


def _rules_keep_fields(value: Value, shape: Sequence[int]) -> bool:
    """Whether a type's own rules leave its static data alone in a change like this."""

    def change(x: jax.Array) -> list[jax.Array]:
        if len(shape) > x.ndim:
            return [jnp.broadcast_to(x, shape)]
        return [x[0] if len(shape) < x.ndim else x[(0,) * x.ndim]]

    outs, _ = attempt(lambda: run(Scope(None), change, [value], [None])[0])
    if outs is None or not is_value(outs[0]):
        return False
    before, after = OperandSpec.of(value), OperandSpec.of(outs[0])
    return (before.tree, before.statics) == (after.tree, after.statics)


def reshaped_spec(
    spec: OperandSpec, avals: Sequence[Aval], shape: Sequence[int]
) -> OperandSpec | None:
    """The spec of a Value once its leaves have these types; `None` if it has none."""
    stale = dataclasses.replace(spec, avals=tuple(avals))

    def mend(value: Value, resized: Value) -> list[Value]:
        mended = with_shape(value, resized, shape)
        return [] if mended is None else [mended]

    key = (spec, stale, tuple(shape))
    outputs = _reshaped.get(key, lambda: trace(mend, [spec, stale]).outputs)
    return outputs[0] if outputs and outputs[0].avals == stale.avals else None


def stacked_spec(spec: OperandSpec, length: int) -> OperandSpec | None:
    """The spec of `length` Values stacked leaf by leaf; `None` if that is unsound."""

    def stack_one(value: Value, stale: Value) -> list[Value]:
        if not isinstance(value, ArrayValue) or not _may_stack(value):
            return []
        stacked = with_shape(value, stale, (length, *value.shape))
        if stacked is None or axes_of(stacked, 0) != [0] * len(spec.avals):
            return []
        return [stacked]

    def make() -> tuple[OperandSpec, ...]:
        avals = tuple(_compat.stacked_aval(length, aval) for aval in spec.avals)
        return trace(stack_one, [spec, dataclasses.replace(spec, avals=avals)]).outputs

    outputs = _reshaped.get((spec, length), make)
    return outputs[0] if outputs else None


def stack(
    spec: OperandSpec, leaves: Sequence[Array], batched: Sequence[bool], size: int
) -> Item:
    """One array or Value from leaves of which some have a leading batch axis."""
    if spec.tree is None:
        return leaves[0]
    if (stacked := stacked_spec(spec, size)) is None:
        axes = [0 if flag else None for flag in batched]
        return jax.vmap(lambda xs: materialise(spec.build(xs)), (axes,))(list(leaves))
    full = [
        x if flag else jax.lax.broadcast(x, (size,)) for x, flag in zip(leaves, batched)
    ]
    return stacked.build(full)


def _may_stack(value: Value) -> bool:
    """Without a hook of its own, a type's `aval` may fail on stacked leaves."""
    kind = type(value)
    hooked = kind.leaf_axes is not Value.leaf_axes
    return hooked or kind.leaf_axes(value, 0) is not NotImplemented


def is_batched(value: Value, num_axes: int) -> bool:
    """Whether every leaf leads with the value's first `num_axes` axes."""
    count = len(leaves_of([value]))
    return all(axes_of(value, axis) == [axis] * count for axis in range(num_axes))


def shard_count(entry: str | tuple[str, ...] | None, mesh: AnyMesh) -> int:
    """Into how many shards one entry of a partition spec cuts its axis."""
    names = entry if isinstance(entry, tuple) else (entry,)
    return math.prod(mesh.shape.get(name, 1) for name in names)


def leaf_partitions(
    value: Value, partition: PartitionSpec, mesh: AnyMesh | None
) -> list[PartitionSpec] | None:
    """A Value's partition spec as one for each leaf; `None` if it has no such.

    Given a mesh, every leaf must also divide evenly over it.
    """
    shapes = [typeof(leaf).shape for leaf in leaves_of([value])]
    entries: list[list[Any]] = [[None] * len(shape) for shape in shapes]
    for axis, names in enumerate(getattr(partition, "partitions", partition)):
        if names is None:
            continue
        if (axes := axes_of(value, axis)) is None:
            return None
        for entry, shape, leaf_axis in zip(entries, shapes, axes):
            if leaf_axis is None:
                continue
            if mesh is not None and shape[leaf_axis] % shard_count(names, mesh):
                return None
            entry[leaf_axis] = names
    return [partition.update(partitions=tuple(entry)) for entry in entries]


def leaf_shardings(value: Value, sharding: Placement) -> list[Placement] | None:
    """A Value's sharding, or device, as one for each leaf; `None` if it has no such."""
    if isinstance(sharding, NamedSharding):
        partitions = leaf_partitions(value, sharding.spec, sharding.mesh)
        if partitions is None:
            return None
        return [sharding.update(spec=partition) for partition in partitions]
    leaves = leaves_of([value])
    splits = (
        isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_replicated
    )
    if splits and any(x.shape != typeof(value).shape for x in leaves):
        return None
    return [sharding] * len(leaves)
