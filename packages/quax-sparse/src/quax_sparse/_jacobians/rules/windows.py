"""Convolutions and pooling."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from ..factors import Context, Term, as_weights, linear_operands, linking, place, rule
from ..nodes import Node, Step


def _under_window(
    outs: Sequence[np.ndarray], taps: Sequence[np.ndarray], *geometry: Sequence[Any]
) -> list[np.ndarray]:
    """The operand's coordinates under each tap of each window; -1 between elements."""
    coordinates = []
    for out, tap, stride, (low, _), gap, tap_gap in zip(outs, taps, *geometry):
        position = out * stride + tap * tap_gap - low
        coordinates.append(np.where(position % gap == 0, position // gap, -1))
    return coordinates


def _pooling(
    step: Step, context: Context, wide: Node, narrow: Node
) -> scipy.sparse.csr_array:
    """The matrix that sums each window of `wide` into an element of `narrow`."""
    p, ndim = step.params, len(wide.shape)
    context.check(narrow.size * math.prod(p["window_dimensions"]))
    grid = np.indices((*narrow.shape, *p["window_dimensions"]), sparse=True)
    gaps = (p.get(name, [1] * ndim) for name in ("base_dilation", "window_dilation"))
    outs, taps = grid[:ndim], grid[ndim:]
    under = _under_window(outs, taps, p["window_strides"], p["padding"], *gaps)
    rows, columns = place(outs, narrow.shape), place(under, wide.shape)
    return linking(rows, columns, 1.0, (narrow.size, wide.size))


@rule("reduce_window_sum")
@rule("select_and_gather_add", operands=slice(1), is_exact=False)
def _pool(step: Step, context: Context) -> list[Term]:
    return [Term(0, [_pooling(step, context, step.inputs[0], step.outputs[0])])]


@rule("select_and_scatter_add", operands=slice(1), is_exact=False)
def _unpool(step: Step, context: Context) -> list[Term]:
    return [Term(0, [_pooling(step, context, step.outputs[0], step.inputs[0]).T])]


@rule("conv_general_dilated", is_product=True)
def _convolve(step: Step, context: Context) -> Iterator[Term]:
    p, arrays = step.params, [*step.inputs, *step.outputs]
    specs = p["dimension_numbers"]
    _, (features, depth, *window), (batch, _, *space) = (
        [x.shape[axis] for axis in spec] for x, spec in zip(arrays, specs)
    )
    context.check(math.prod((batch, features, depth, *space, *window)))
    n, o, i, *grid = np.indices((batch, features, depth, *space, *window), sparse=True)
    outs, taps = grid[: len(space)], grid[len(space) :]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    under = _under_window(outs, taps, *(p[name] for name in names))
    member = n + batch * (o // (features // p["batch_group_count"]))
    channel = i + depth * (o // (features // p["feature_group_count"]))
    coordinates = (member, channel, *under), (o, i, *taps), (n, o, *outs)
    *places, rows = (
        place([along[k] for k in np.argsort(spec)], x.shape)
        for along, spec, x in zip(coordinates, specs, arrays)
    )
    rows = np.where(places[0] >= 0, rows, -1)
    for k in linear_operands(step):
        other = context.coefficient(1 - k)
        weights = 1.0 if other is None else as_weights(other).ravel()[places[1 - k]]
        shape = arrays[2].size, arrays[k].size
        yield Term(k, [linking(rows, places[k], weights, shape)])
