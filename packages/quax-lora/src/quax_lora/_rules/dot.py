"""`dot_general` with a LoraArray on either side."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import quax

from .._array import (
    RANK,
    LoraArray,
    compute_dtype,
    drop_rows,
    parts_of,
    placement_of,
    resolve,
)
from .._base.contract import Labelled, Labels, Placement, contract
from .._base.masks import drop
from .._base.types import Params, Weight
from .._base.value import no_gradient, replace


# The low precedences give way to another type's rule for any ArrayValue.
@quax.register(lax.dot_general_p, precedence=-1)
def weight_on_right(
    x: ArrayLike | quax.ArrayValue, w: LoraArray, **params: Any
) -> Weight:
    return _product(resolve(w), x, 1, params)


@quax.register(lax.dot_general_p, precedence=-2)
def weight_on_left(
    w: LoraArray, x: ArrayLike | quax.ArrayValue, **params: Any
) -> Weight:
    return _product(resolve(w), x, 0, params)


@quax.register(lax.reduce_sum_p)
def reduce_sum(w: LoraArray, *, axes: tuple[int, ...], **params: Any) -> Weight:
    """A sum is a product with ones. `einsum` takes one for an index used only once."""
    aval = quax.typeof(w.base)
    ones = lax.full([aval.shape[axis] for axis in axes], 1, aval.dtype)
    kept = [axis for axis in range(aval.ndim) if axis not in axes]
    dot = {
        "dimension_numbers": ((tuple(axes), tuple(range(len(axes)))), ((), ())),
        "precision": (lax.Precision.HIGHEST,) * 2,
        "preferred_element_type": None,
        "out_sharding": placement_of(w).sharding(kept),
    }
    return _product(resolve(w), ones, 0, dot)


def product_labels(
    w_ndim: int, x_ndim: int, side: int, numbers: lax.DotDimensionNumbers
) -> tuple[Labels, Labels]:
    """Label the axes of `x` and of the result. The weight's are 0, 1, ..."""
    summed, batch = numbers
    pairs = {
        x_axis: w_axis
        for group in (summed, batch)
        for x_axis, w_axis in zip(group[1 - side], group[side])
    }
    x_labels = tuple(pairs.get(axis, f"x{axis}") for axis in range(x_ndim))
    x_free = [label for label in x_labels if isinstance(label, str)]
    w_free = [axis for axis in range(w_ndim) if axis not in x_labels]
    free = x_free + w_free if side else w_free + x_free
    return x_labels, (*batch[side], *free)


def _product(
    w: LoraArray, x: ArrayLike | quax.ArrayValue, side: int, params: Params
) -> Weight:
    """The product of `x` and `w`, which is operand number `side`."""
    w_aval, x_aval = quax.typeof(w.base), quax.typeof(x)
    x_labels, labels = product_labels(
        w_aval.ndim, x_aval.ndim, side, params["dimension_numbers"]
    )

    def dot(x: jax.Array, base: jax.Array, **changes: Any) -> Labelled:
        operands = (x, base) if side else (base, x)
        return Labelled(lax.dot_general(*operands, **params | changes), labels)

    def add_update(result: Labelled, x: jax.Array, w: LoraArray) -> jax.Array:
        dtype = compute_dtype(w, result.array.dtype)
        inputs = Labelled(x, x_labels).astype(dtype)
        precision = params["precision"]
        if type(precision) is tuple and not side:
            precision = precision[::-1]  # `x` is on the left of each factor.
        update = _update(inputs, w, result, precision)
        return result.astype(dtype).array + update

    def factored(x: jax.Array, base: jax.Array) -> jax.Array:
        result = dot(x, base)
        return add_update(result, x, w).astype(result.array.dtype)

    def with_gain(x: jax.Array, base: jax.Array) -> jax.Array:
        avals = (x_aval, w_aval) if side else (w_aval, x_aval)
        out_dtype = lax.dot_general_p.abstract_eval(*avals, **params)[0].dtype
        # The unscaled product may not fit in half precision, so it is kept wide.
        dtype = compute_dtype(w, out_dtype)
        parts = parts_of(w)
        gain, scaled, after = parts["gain"].astype(dtype), w, 1
        if set(gain.labels) <= set(labels):
            after = gain.along(labels)
        elif set(gain.labels) <= set(x_labels):
            x = x.astype(dtype) * gain.along(x_labels)
        else:
            # The sum runs over only some outputs: the gain fits neither x nor result.
            base = base.astype(dtype) * gain.along(range(w_aval.ndim))
            scaled = replace(w, b=w.b.astype(dtype) * gain.along(parts["b"].labels))
        result = dot(x, base, preferred_element_type=dtype)
        return (add_update(result, x, scaled) * after).astype(out_dtype)

    return quax.apply(factored if w.gain is None else with_gain, x, no_gradient(w.base))


def _update(
    x: Labelled, w: LoraArray, result: Labelled, precision: lax.PrecisionLike
) -> jax.Array:
    """What the factors add to `result`, the product of `x` and the base."""
    parts = parts_of(w)
    a, b = (parts[name].astype(x.array.dtype) for name in "ab")

    mask_result = None
    if w.seed is not None:
        inputs = [axis for axis in a.labels if axis not in b.labels]
        if order := _mask_order(x, inputs):
            x = drop(x, w, order, is_input=True)
        elif order := _mask_order(result, inputs):
            mask_result = order
        else:
            a = drop_rows(a, w)

    sizes = x.sizes() | a.sizes() | b.sizes()

    def cost(order: tuple[Labelled, Labelled]) -> int:
        first, second = (set(factor.labels) for factor in order)
        middle = (first | set(x.labels)) & (second | set(result.labels))
        steps = (first | set(x.labels), middle | second)
        return sum(math.prod(sizes[label] for label in step) for step in steps)

    first, second = min((a, b), (b, a), key=cost)
    placement = Placement.of(result)
    options = {"precision": factor_precision(precision)}
    keep = {*second.labels, *result.labels, RANK}
    middle = contract(x, first, keep, placement, **options)
    if w.scale != 1:
        middle = Labelled(middle.array * w.scale, middle.labels)
    update = contract(middle, second, result.labels, placement, **options)
    if mask_result:
        update = drop(update, w, mask_result, is_input=False)
    return update.along(result.labels)


def factor_precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """The precision of the factors' products, given that of the base's.

    An algorithm for 8-bit floats needs operands of that type, which factors never are.
    """
    if isinstance(precision, lax.DotAlgorithm):
        types = precision.lhs_precision_type, precision.rhs_precision_type
        return None if any(jnp.dtype(t).itemsize == 1 for t in types) else precision
    is_preset = isinstance(precision, lax.DotAlgorithmPreset)
    return None if is_preset and "F8" in precision.name else precision


def _mask_order(x: Labelled, inputs: list[Hashable]) -> list[Hashable] | None:
    """The labels of `x` with the weight's inputs last, if it has them all."""
    if not set(inputs) <= set(x.labels):
        return None
    return [label for label in x.labels if label not in inputs] + inputs
