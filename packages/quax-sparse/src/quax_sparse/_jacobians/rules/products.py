"""Matrix products: JAX's, and those of our own sparse matrices."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse

from ..._index.arrays import Shape
from ..factors import (
    Context,
    Term,
    as_weights,
    collapsed,
    linear_operands,
    linking,
    numbered,
    place,
    rule,
    spreading,
    summing,
)
from ..nodes import Step


@rule("dot_general", is_product=True)
def _dot(step: Step, context: Context) -> Iterator[Term]:
    summed, batch = step.params["dimension_numbers"]
    shapes = [x.shape for x in step.inputs]
    free = [
        [axis for axis in range(len(shape)) if axis not in (*s, *b)]
        for shape, s, b in zip(shapes, summed, batch)
    ]
    length = lambda i, axes: math.prod(shapes[i][axis] for axis in axes[i])
    # The result, with its axes merged: batch, then each operand's free axes.
    out = length(0, batch), length(0, free), length(1, free)
    for i in linear_operands(step):
        j, other = 1 - i, context.coefficient(1 - i)
        order = *batch[i], *summed[i], *free[i]
        columns = numbered(shapes[i]).transpose(order)
        columns = columns.reshape(out[0], length(i, summed), out[1 + i])
        size = math.prod(out), columns.size
        if other is None or not (context.is_exact or (other == 0).any()):
            # By way of the sum, this has far fewer entries than the product's matrix.
            sums = numbered((out[0], 1, out[1 + i]))
            total = linking(sums, columns, 1.0, (sums.size, columns.size))
            yield Term(i, [total, spreading(collapsed(out, [1 + j]), out)])
            continue
        coordinates, weights = _entries(other, context)
        context.check(len(weights) * out[1 + i])
        member, inner, outer = (
            _merged(coordinates, shapes[j], axes[j], len(weights))
            for axes in (batch, summed, free)
        )
        rows = np.moveaxis(numbered(out), 1 + j, 1)[member, outer]
        yield Term(i, [linking(rows, columns[member, inner], weights[:, None], size)])


def _entries(
    x: np.ndarray | scipy.sparse.coo_array, context: Context
) -> tuple[Sequence[np.ndarray], np.ndarray]:
    if isinstance(x, scipy.sparse.coo_array):
        return x.coords, as_weights(np.asarray(x.data))
    context.check(int(np.count_nonzero(x)))
    x = np.atleast_1d(x)
    coordinates = np.nonzero(x)
    return coordinates, as_weights(x[coordinates])


def _merged(
    coordinates: Sequence[np.ndarray], shape: Shape, axes: Sequence[int], count: int
) -> np.ndarray:
    flat = place([coordinates[k] for k in axes], tuple(shape[k] for k in axes))
    return np.broadcast_to(flat, count)


@rule("sparse_multiply", "sparse_sample", operands=slice(2), is_product=True)
def _sparse_product(step: Step, context: Context) -> Iterator[Term]:
    """Each is a sum of `a * b` over the matrix's entries and the columns of `b`."""
    planned, (out,), operands = step.params["planned"], step.outputs, step.inputs[:2]
    indices = planned.indices if planned else context.coefficient(2)
    if indices is None:
        for i in linear_operands(step):
            shape = operands[i].shape
            yield Term(i, [summing(shape, range(len(shape))), spreading((), out.shape)])
        return
    width = operands[1].shape[1]
    context.check(len(indices) * width)
    slot, k = np.indices((len(indices), width), sparse=True)
    row, column = indices.T[..., None]
    if step.params.get("transposed"):
        row, column = column, row
    right = place([column, k], operands[1].shape)
    if step.name == "sparse_multiply":
        left, rows = slot, place([row, k], out.shape)
    else:
        left, rows = place([row, k], operands[0].shape), slot
    places = left, right
    rows = np.where((left >= 0) & (right >= 0), rows, -1)
    for i in linear_operands(step):
        # A stored zero is part of the pattern, so that it does not change with values.
        other = context.coefficient(1 - i) if context.is_exact else None
        weights = 1.0 if other is None else as_weights(other).ravel()[places[1 - i]]
        yield Term(i, [linking(rows, places[i], weights, (out.size, operands[i].size))])
