"""A cotangent that is held as the cotangents of its primal's leaves."""

import dataclasses
import functools
import string
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, NamedTuple, NoReturn, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._constants.lazy import allocated, is_custom
from ..._dispatch.operation import Operation, handles
from ..._jax import primitives
from ..._jax._compat import Params, Primitive, PyTree, ShapedArray
from ..._quaxify import call
from ..._subprograms.specs import OperandSpec
from ..._subprograms.tangents import from_tangent, is_inexact, is_zero_item
from ..._values.array_value import ArrayValue
from ..._values.base import is_value, typeof
from ..._values.leaves import leaves_of
from ..._values.value import Item


class CannotPull(Exception):
    """The rewritten rule has met a step that needs the dense cotangent after all."""


@dataclasses.dataclass(eq=False)
class Target:
    """The input whose gradient is wanted.

    JAX's caches may keep this object, so `value` is cleared once the rule has run.
    """

    value: Any


class Need(NamedTuple):
    """Marks an array whose only use is to be added into a target's cotangent.

    Attributes:
        axes: For each axis of the array, the axis of the target that it runs along.
    """

    target: Target
    axes: tuple[int, ...]

    def before_transpose(self, permutation: Sequence[int]) -> "Need":
        """The need for the operand of a transpose, given this one for its result."""
        pairs = sorted(zip(permutation, self.axes))
        return Need(self.target, tuple(axis for _, axis in pairs))


class Pulled(ArrayValue):
    """A term of a cotangent: one array for each inexact leaf of the target."""

    parts: list[jax.Array]
    need: Need = eqx.field(static=True)

    def aval(self) -> ShapedArray:
        value = self.need.target.value
        shape = tuple(value.shape[axis] for axis in self.need.axes)
        return ShapedArray(shape, value.dtype)

    def materialise(self) -> NoReturn:
        raise CannotPull(
            "A cotangent that was pulled back to leaves has no dense form."
        )

    def join(self, other: Item) -> tuple["Pulled", "Pulled"]:
        return self, _pull(other, self.need)

    @staticmethod
    def default(
        primitive: Primitive, values: Sequence[Any], params: Params
    ) -> "Pulled | NotImplementedType":
        need = next(x.need for x in values if isinstance(x, Pulled))
        if primitive is lax.transpose_p:
            axes = tuple(need.axes[axis] for axis in params["permutation"])
            return Pulled(values[0].parts, Need(need.target, axes))
        if primitive in (lax.mul_p, lax.div_p):
            x, scale = values
            if not isinstance(x, Pulled):
                x, scale = scale, x
            apply = jnp.multiply if primitive is lax.mul_p else jnp.divide
            return Pulled([apply(p, scale).astype(p.dtype) for p in x.parts], need)
        if primitive in SUMS:
            parts = zip(*(_pull(x, need).parts for x in values))
            return Pulled([SUMS[primitive](*same) for same in parts], need)
        return NotImplemented


SUMS = {
    **primitives.table(jnp.add, "add", "add_any"),
    lax.sub_p: jnp.subtract,
    lax.neg_p: jnp.negative,
}


def _pull(x: Item, need: Need) -> Pulled:
    """Convert a term of the target's cotangent to the cotangents of its leaves."""
    if isinstance(x, Pulled):
        if x.need != need:
            raise CannotPull("Terms of different cotangents cannot meet.")
        return x
    value = need.target.value
    if not is_zero_item(x):
        order = sorted(range(len(need.axes)), key=need.axes.__getitem__)
        x = call(lambda x: jnp.transpose(x, order), (x,), {})
    pairs = zip(leaves_of([value]), from_tangent(value, x, cotangent=True))
    parts = [
        jnp.zeros_like(leaf) if part is None else part
        for leaf, part in pairs
        if is_inexact(typeof(leaf))
    ]
    return Pulled(parts, need)


# Takes the place of a `dot_general` whose result has a `Need`.
product_p = Primitive("quax_pulled_product")
product_p.def_abstract_eval(lambda *_, aval, **__: aval)


@handles(product_p, always=True)
def _pulled_product(op: Operation) -> list[Item]:
    """Pull back `x · y` as the gradient of its inner product with the target."""
    x, y = cast(list[Array], list(map(allocated, op.items)))
    need, params = op.params["need"], dict(op.params["params"])
    if is_custom(x) or is_custom(y):
        dot = functools.partial(lax.dot_general_p.bind, **params)
        return [call(dot, (x, y), {})]
    value = need.target.value
    spec, leaves = OperandSpec.of(value).knowing(None), leaves_of([value])
    inexact, fixed = eqx.partition(leaves, [is_inexact(aval) for aval in spec.avals])
    formula = _formula(x.ndim, y.ndim, params["dimension_numbers"], need.axes)

    def paired(value: Array) -> Array:
        product = jnp.einsum(formula, value, y, precision=params["precision"])
        return jnp.sum(x * product)

    def of_leaves(inexact: PyTree) -> Array:
        total = call(paired, (spec.build(eqx.combine(inexact, fixed)),), {})
        if is_value(total):
            raise CannotPull(f"A {type(total).__name__} has no plain gradient.")
        return total

    total, pullback = jax.vjp(of_leaves, inexact)
    return [Pulled(jax.tree.leaves(pullback(jnp.ones_like(total))), need)]


def _formula(
    x_ndim: int, y_ndim: int, dimensions: lax.DotDimensionNumbers, axes: Sequence[int]
) -> str:
    """The einsum of the target and `y` that has the axes of `x`."""
    (x_sum, y_sum), (x_batch, y_batch) = dimensions
    letters = iter(string.ascii_letters)
    x, y = ([next(letters) for _ in range(ndim)] for ndim in (x_ndim, y_ndim))
    for i, j in zip((*x_sum, *x_batch), (*y_sum, *y_batch)):
        y[j] = x[i]
    product = [x[i] for i in x_batch] + [c for c in x + y if (c in x) != (c in y)]
    target = [letter for _, letter in sorted(zip(axes, product))]
    return f"{''.join(target)},{''.join(y)}->{''.join(x)}"
