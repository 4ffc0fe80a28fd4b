"""Primitives that change no value, and so keep any type without a rule."""

from types import NotImplementedType

from .._constants.lazy import is_custom
from .._dispatch.operation import Operation, dense, handles
from .._jax import _compat, primitives
from .._subprograms.axes import leaf_shardings
from .._subprograms.specs import build, per_leaf, specs_of
from .._values.base import is_value
from .._values.entries import wraps_one_array
from .._values.leaves import leaves_of
from .._values.value import Item, Value


@handles(*primitives.IDENTITIES)
def each_leaf(op: Operation) -> list[Item]:
    leaves = [op.bind(leaf)[0] for leaf in leaves_of(op.items)]
    return build(specs_of(op.items), leaves)


@handles("pvary")
def pvary(op: Operation) -> list[Item]:
    leaves = [_compat.vary(leaf, op.params["axes"]) for leaf in leaves_of(op.items)]
    return build(specs_of(op.items), leaves)


@handles("optimization_barrier")
def all_leaves(op: Operation) -> list[Item]:
    return build(specs_of(op.items), op.bind(*leaves_of(op.items)))


@handles("convert_element_type")
def change_weak_type(op: Operation) -> list[Item] | NotImplementedType:
    (x,), (aval,) = op.items, op.avals
    if aval.dtype != op.params["new_dtype"] or op.params["sharding"] is not None:
        return NotImplemented
    return each_leaf(op) if is_custom(x) and wraps_one_array(x) else [x]


@handles("sharding_constraint", "reshard")
def constrain(op: Operation) -> list[Item] | NotImplementedType:
    (x,) = op.items
    assert isinstance(x, Value)
    name = "sharding" if "sharding" in op.params else "dst_sharding"
    shardings = leaf_shardings(x, op.params[name])
    if shardings is None or (op.params.get("layout") and not wraps_one_array(x)):
        return NotImplemented
    leaves = [op.bind(y, **{name: s})[0] for y, s in zip(leaves_of([x]), shardings)]
    return build(specs_of([x]), leaves)


@handles("device_put")
def device_put(op: Operation) -> list[Item]:
    items, devices = [], []
    for x, aval, device in zip(op.items, op.avals, op.params["devices"]):
        placed = leaf_shardings(x, device) if is_custom(x) else None
        items.append(dense(x, aval) if placed is None else x)
        devices += [device] if placed is None else placed
    specs = specs_of(items)
    sources = [None if is_value(x) else s for x, s in zip(items, op.params["srcs"])]
    leaves = op.bind(
        *leaves_of(items),
        devices=tuple(devices),
        srcs=per_leaf(specs, sources),
        copy_semantics=per_leaf(specs, op.params["copy_semantics"]),
    )
    return build(specs, leaves)
