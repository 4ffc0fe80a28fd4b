"""`shard_map`: each device gets a Value made of its shards of the leaves."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.sharding import PartitionSpec

from .._constants.lazy import is_custom
from .._dispatch.operation import Operation, TypedResults, dense, handles
from .._dispatch.run import run
from .._errors import applying
from .._jax import _compat
from .._jax._compat import Aval, ShapedArray
from .._subprograms.axes import (
    AnyMesh,
    axes_of,
    leaf_partitions,
    reshaped_spec,
    shard_count,
)
from .._subprograms.specs import OperandSpec, build
from .._values.base import typeof
from .._values.leaves import leaves_of
from .._values.value import Item, needing_hook


def _resized(
    shape: Sequence[int], partition: PartitionSpec, mesh: AnyMesh, whole: bool
) -> tuple[int, ...]:
    """The whole's shape from a shard's, or a shard's from the whole's."""
    entries = [*partition, *[None] * (len(shape) - len(partition))]
    counts = [shard_count(entry, mesh) for entry in entries]
    return tuple(n * k if whole else n // k for n, k in zip(shape, counts))


def _across(
    x: Item, partition: PartitionSpec, mesh: AnyMesh, whole: bool
) -> tuple[OperandSpec, list[PartitionSpec]] | None:
    """A Value's spec on the other side of the boundary, and how to split its leaves."""
    if not is_custom(x):
        return None
    if (partitions := leaf_partitions(x, partition, None if whole else mesh)) is None:
        return None
    # On the way out, a leaf that the shards share could differ between devices.
    split_axes = [axis for axis, entry in enumerate(partition) if entry is not None]
    if whole and any(None in (axes_of(x, axis) or ()) for axis in split_axes):
        return None
    spec, shape = OperandSpec.of(x), _resized(typeof(x).shape, partition, mesh, whole)
    if shape == typeof(x).shape:
        return spec, partitions
    avals = [
        ShapedArray(_resized(a.shape, s, mesh, whole), a.dtype, a.weak_type)
        for a, s in zip(spec.avals, partitions)
    ]
    other = reshaped_spec(spec, avals, shape)
    return None if other is None else (other, partitions)


def _cross(
    items: Sequence[Item],
    avals: Sequence[Aval | None],
    partitions: Sequence[PartitionSpec],
    mesh: AnyMesh,
    whole: bool,
) -> tuple[list[Array], tuple[OperandSpec, ...], tuple[PartitionSpec, ...]]:
    """The leaves to send across, the specs to rebuild, and how to split each leaf."""
    leaves, specs, all_partitions = [], [], []
    for x, aval, partition in zip(items, avals, partitions):
        if (crossing := _across(x, partition, mesh, whole)) is None:
            with needing_hook(x, "`leaf_axes` and `with_shape`", "`shard_map`"):
                x = dense(x, aval)
            crossing = OperandSpec.of(x), [partition]
        leaves += leaves_of([x])
        specs.append(crossing[0])
        all_partitions += crossing[1]
    return leaves, tuple(specs), tuple(all_partitions)


@handles("shard_map", always=True)
def shard_map(op: Operation) -> TypedResults:
    scope, items, avals, params = op.scope, op.items, op.avals, dict(op.params)
    (fun,), in_specs = params.pop("functions"), params.pop("in_specs")
    debug_info = params.pop("debug_info")
    mesh, check = params["mesh"], params["check_vma"]
    leaves, inputs, partitions = _cross(items, avals, in_specs, mesh, whole=False)
    shard_avals = [
        _compat.shard_aval(mesh, params["newly_manual_axes"], check, partition, aval)
        for partition, aval in zip(in_specs, avals)
    ]

    def body(*leaves: Array) -> Any:
        returned = []

        def flat(*disguised: Array) -> list[Item]:
            outs, out_specs = fun(*disguised).unpack_aux()
            returned.extend([outs.map(lambda _: None), out_specs])
            return list(outs)

        with applying("shard_map"):
            shards = list(map(_varying_as, build(inputs, leaves), shard_avals))
            outs, out_avals = run(scope, flat, shards, shard_avals)
            tree, out_specs = returned
            leaves_out, specs, partitions = _cross(
                outs, out_avals, out_specs, mesh, whole=True
            )
        shards_out = tuple(zip(out_specs, out_avals))
        flat_out = _compat.flat_tree(leaves_out).with_aux((tree, specs, shards_out))
        return flat_out.with_aux(partitions)

    outs, (tree, specs, shards_out) = op.primitive.bind(
        *leaves,
        subfuns=(body,),
        in_specs=partitions,
        debug_info=debug_info.with_unknown_names(),
        **params,
    ).unpack_aux()
    out_avals = [
        None if aval is None else _compat.unshard_aval(mesh, check, partition, aval)
        for partition, aval in shards_out
    ]
    return TypedResults(build(specs, list(outs)), out_avals, tree)


def _varying_as(x: Item, aval: Aval) -> Item:
    """A shard whose leaves all vary over the mesh as the dense shard would."""
    if not is_custom(x):
        return x
    axes = _compat.varying_axes(aval)
    return OperandSpec.of(x).build(
        [_compat.vary(leaf, axes) for leaf in leaves_of([x])]
    )
