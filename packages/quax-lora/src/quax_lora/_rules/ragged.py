"""`ragged_dot` with a LoraArray of experts: each group of rows meets its own weight."""

from collections.abc import Collection, Hashable
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import quax

from .._array import LoraArray, compute_dtype, parts_of, resolve
from .._base.contract import Labelled, Labels, Placement, contract
from .._base.masks import drop
from .._base.value import bind, no_gradient
from .dot import factor_precision, product_labels

ragged_dot_p: Any = quax.primitive("ragged_dot_general")


@quax.register(ragged_dot_p)
def ragged_dot(
    lhs: ArrayLike, w: LoraArray, sizes: ArrayLike, **params: Any
) -> jax.Array | NotImplementedType:
    numbers = params["ragged_dot_dimension_numbers"]
    summed, batch = numbers.dot_dimension_numbers
    if len(numbers.rhs_group_dimensions) != 1 or batch[0] or jnp.ndim(sizes) != 1:
        return NotImplemented
    w, aval = resolve(w), quax.typeof(w.base)
    (group,) = numbers.rhs_group_dimensions
    if set(w.batch_axes) - {group}:
        return NotImplemented
    x_labels, labels = product_labels(aval.ndim, jnp.ndim(lhs), 1, (summed, batch))
    labels = tuple(label for label in labels if label != group)
    rows = x_labels[numbers.lhs_ragged_dimensions[0]]

    out, _ = ragged_dot_p.abstract_eval(
        jax.typeof(lhs), aval, jax.typeof(sizes), **params
    )
    dtype = compute_dtype(w, out.dtype)
    parts = parts_of(w)
    a, b = parts["a"].astype(dtype), parts["b"].astype(dtype)
    # The sum runs over the weight's inputs or, if it is transposed, over its outputs.
    inputs, outputs = (
        {axis for axis in own.labels if axis not in other.labels} - {group}
        for own, other in ((a, b), (b, a))
    )
    forwards = set(summed[1]) == inputs
    if not forwards and set(summed[1]) != outputs:
        return NotImplemented
    placement = Placement(out.sharding.mesh, dict(zip(labels, out.sharding.spec)))

    def product(x: Labelled, part: Labelled, precision: lax.PrecisionLike) -> Labelled:
        if group not in part.labels:
            return contract(x, part, (), placement, precision=precision)
        shared = [label for label in x.labels if label in part.labels]
        kept = _without(x.labels + part.labels, {*shared, group})
        axes = tuple(tuple(map(side.labels.index, shared)) for side in (x, part))
        changes = {
            "ragged_dot_dimension_numbers": lax.RaggedDotDimensionNumbers(
                (axes, ((), ())), [x.labels.index(rows)], [part.labels.index(group)]
            ),
            "precision": precision,
            "preferred_element_type": dtype,
            "out_sharding": placement.sharding(kept),
        }
        array = ragged_dot_p.bind(x.array, part.array, sizes, **params | changes)
        return Labelled(array, kept)

    x, gain = Labelled(lhs, x_labels), None
    if w.gain is not None:
        # Each row takes the gain of its own expert. The unscaled product is kept wide.
        gain = parts["gain"].astype(dtype)
        if group in gain.labels:
            ones = Labelled(jnp.ones((x.sizes()[rows], 1), dtype), (rows, "one"))
            gain = Labelled(gain.array[None], ("one", *gain.labels))
            gain = product(ones, gain, (lax.Precision.HIGHEST, lax.Precision.HIGHEST))
        if not forwards:
            x = Labelled(x.astype(dtype).array * gain.along(x_labels), x_labels)
    wide = {} if gain is None else {"preferred_element_type": dtype}
    result = bind(ragged_dot_p, params | wide, x.array, no_gradient(w.base), sizes)

    def dropout(x: Labelled) -> Labelled:
        if w.seed is None:
            return x
        order = [*_without(x.labels, inputs), *sorted(inputs, key=a.labels.index)]
        return drop(x, w, order, forwards)

    x, precision = x.astype(dtype), factor_precision(params["precision"])
    if forwards:
        update = product(product(dropout(x), a, precision), b, precision)
    else:
        update = dropout(product(product(x, b, precision), a, precision))
    total = result.astype(dtype) + w.scale * update.along(labels)
    if gain is not None and forwards:
        total = total * gain.along(labels)
    return total.astype(out.dtype)


def _without(labels: Labels, gone: Collection[Hashable]) -> Labels:
    return tuple(label for label in labels if label not in gone)
