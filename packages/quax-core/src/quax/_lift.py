"""Putting a Value on the running trace, from inside any JAX transformation."""

import dataclasses
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from ._constants.lazy import allocated
from ._dispatch.operation import Operation, handles, lift_p
from ._jax import _compat
from ._jax._compat import ShapedArray
from ._state import LIFTING, sees_leaves
from ._subprograms.axes import stacked_spec
from ._subprograms.linearity import holds_entries
from ._subprograms.specs import OperandSpec
from ._values.base import is_static, is_value, materialise
from ._values.checks import aval_of, check_nesting
from ._values.entries import wraps_one_array
from ._values.leaves import leaves_of, struct
from ._values.value import Item, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Assembly:
    """How `lift_p` makes a Value of its operands.

    Attributes:
        batches: For each `vmap` around it, innermost first, the size and which
            operands have that axis.
    """

    spec: OperandSpec
    aval: ShapedArray
    batches: tuple[tuple[int, tuple[bool, ...]], ...] = ()

    def __repr__(self) -> str:
        return str(self.spec)

    @sees_leaves
    def holds(self, test: Callable[[Value], bool]) -> bool:
        """Whether a test of structure holds for the Value, without its batch axes."""
        return test(self.spec.build(list(map(struct, self.spec.avals))))

    def dense(self, *leaves: Item) -> Array:
        """The Value's plain array."""
        fn = lambda *xs: materialise(self.spec.build(xs))
        for size, flags in self.batches:
            fn = jax.vmap(
                fn, tuple(0 if flag else None for flag in flags), axis_size=size
            )
        return fn(*leaves)


# It is staged like any primitive, so it reaches the trace from inside jit or grad.
lift_p.def_abstract_eval(lambda *_, assembly: assembly.aval)
# Where no trace sees it, as in a reducer's body, the Value is materialised.
lift_p.def_impl(lambda *leaves, assembly: assembly.dense(*leaves))
mlir.register_lowering(lift_p, mlir.lower_fun(lift_p.impl, multiple_results=False))


def _lift_jvp(
    leaves: Sequence[Array], tangents: Sequence[Array], *, assembly: _Assembly
) -> tuple[Array, Array]:
    out = lift_p.bind(*leaves, assembly=assembly)
    if assembly.holds(holds_entries):
        # The tangent is the same Value around the leaf's tangent. JAX cannot transpose
        # `lift_p`, so we write that as the leaf's tangent times the Value of ones.
        ones = lift_p.bind(jnp.ones_like(leaves[0]), assembly=assembly)
        return out, tangents[0] * ones
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return out, jax.jvp(assembly.dense, tuple(leaves), tangents)[1]


def _lift_batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, assembly: _Assembly
) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes) if axis is not None)
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes)]
    assembly = dataclasses.replace(
        assembly,
        aval=_compat.stacked_aval(size, assembly.aval),
        batches=(*assembly.batches, (size, tuple(axis is not None for axis in axes))),
    )
    return lift_p.bind(*leaves, assembly=assembly), 0


ad.primitive_jvps[lift_p] = _lift_jvp
batching.primitive_batchers[lift_p] = _lift_batch


@handles(lift_p, always=True)
def _rebuild(op: Operation) -> list[Item] | NotImplementedType:
    assembly, items = op.params["assembly"], list(map(allocated, op.items))
    nested, outer_held = any(map(is_value, items)), op.scope.outer_held
    if not nested and outer_held is not None and assembly.spec.kind not in outer_held:
        return NotImplemented  # It belongs with the Values of the enclosing call.
    value = (
        _stacked(assembly, items) if assembly.batches else assembly.spec.build(items)
    )
    if isinstance(value, Value) and nested:
        check_nesting(value)
    return [value]


def _stacked(assembly: _Assembly, items: Sequence[Any]) -> Item:
    """Rebuild a Value whose leaves `vmap` has batched; dense if it cannot stack."""
    if is_value(items[0]) and assembly.holds(wraps_one_array):
        stale = assembly.spec.build(items)
        return stale.with_shape(assembly.aval.shape)
    spec, leaves = assembly.spec, list(items)
    for position, (size, _) in enumerate(assembly.batches):
        if (spec := stacked_spec(spec, size)) is None:
            return assembly.dense(*items)
        # Give every leaf this axis, behind those of the outer batches that it has.
        for i, flag in enumerate(assembly.batches[position][1]):
            if not flag:
                axis = sum(flags[i] for _, flags in assembly.batches[position + 1 :])
                shape = list(jnp.shape(leaves[i]))
                shape.insert(axis, size)
                leaves[i] = jnp.broadcast_to(jnp.expand_dims(leaves[i], axis), shape)
    return spec.build(leaves)


def lift(tree: T) -> T:
    """Inside quaxified code, disguise every Value in a pytree as an array.

    Operators, `jax.numpy` and whatever takes pytrees do this for a Value that is closed
    over or built there. Call it for an operand of a `jax.lax` function such as
    `lax.mul`. Outside quaxified code, and inside a rule, it changes nothing.

    Examples:
        >>> import jax, quax
        >>> from quax.examples.unitful import Unitful, meters
        >>> width = Unitful(3.0, meters)
        >>> area = lambda length: jax.lax.mul(length, quax.lift(width))
        >>> quax.quaxify(area)(Unitful(2.0, meters)).units
        {m: 2}
    """
    if is_static(tree) and jax.tree_util.all_leaves([tree]):
        raise TypeError(
            f"`quax.lift` takes Values and arrays, not {type(tree).__name__}."
        )
    if LIFTING.value is None:
        return tree
    held = LIFTING.value.held
    return jax.tree.map(
        lambda x: lift_value(x) if is_value(x) and type(x) not in held else x,
        tree,
        is_leaf=is_value,
    )


@sees_leaves
def lift_value(value: Value) -> Array:
    """Bind one Value's leaves to the primitive that the trace turns back into it."""
    assembly = _Assembly(OperandSpec.of(value).knowing(None), aval_of(value))
    with _compat.constant_folding(False):
        return lift_p.bind(*leaves_of([value]), assembly=assembly)
