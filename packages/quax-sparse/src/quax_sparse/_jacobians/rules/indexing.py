"""Primitives that read or write where an index says."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from ..._index.arrays import SciPyArray, Shape
from ..factors import (
    Context,
    Term,
    as_weights,
    collapsed,
    numbered,
    picking,
    place,
    rule,
    summing,
)
from ..nodes import Step, known_columns


class _Access(NamedTuple):
    """Where in an array each element of a gather's result or a scatter's update lies.

    Attributes:
        places: Negative for an element that is dropped.
        unknown: The axes whose index is not known. The element may be anywhere along
            them, and `places` counts them as of length one.
    """

    places: np.ndarray
    shape: Shape
    unknown: Sequence[int]

    def reading(self) -> list[SciPyArray]:
        pick = picking(self.places, math.prod(collapsed(self.shape, self.unknown)))
        return [summing(self.shape, self.unknown), pick] if self.unknown else [pick]

    def writing(self) -> list[SciPyArray]:
        return [factor.T for factor in reversed(self.reading())]

    def sparing(self) -> list[SciPyArray]:
        """The factors that keep all that is not certainly overwritten."""
        if self.unknown:
            return []
        kept = numbered(self.shape).ravel()
        kept[self.places[self.places >= 0]] = -1
        return [picking(kept, len(kept))]


def _access(
    shape: Shape,
    offsets: Sequence[np.ndarray | int],
    starts: dict[int, np.ndarray | None],
    window_shape: Shape,
    *,
    clamps: bool,
) -> _Access:
    """Windows that are moved along some axes. One that sticks out is dropped whole."""
    coordinates, inside, unknown = list(offsets), np.True_, []
    for axis, start in starts.items():
        last = shape[axis] - 1 - np.max(offsets[axis], initial=0)
        if start is not None:
            inside = inside & (clamps | ((start >= 0) & (start <= last)))
            coordinates[axis] = offsets[axis] + np.clip(start.astype(int), 0, last)
        elif last or not clamps:
            coordinates[axis] = 0
            unknown.append(axis)
    places = np.where(inside, place(coordinates, collapsed(shape, unknown)), -1)
    return _Access(np.broadcast_to(places, window_shape), shape, unknown)


def _indexed(step: Step, context: Context, window_shape: Shape) -> _Access:
    """The access of a gather or a scatter, whose dimension numbers are alike."""
    shape, indices = step.inputs[0].shape, context.coefficient(1)
    windows, dropped, moved, batched, batched_at = step.params["dimension_numbers"]
    grid = np.indices(window_shape, sparse=True)
    outer = [grid[axis] for axis in range(len(grid)) if axis not in windows]
    offsets: list[Any] = [0] * len(shape)
    kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *batched)]
    for axis, window in zip(kept, windows, strict=True):
        offsets[axis] = grid[window]
    for axis, at in zip(batched, batched_at, strict=True):
        offsets[axis] = outer[at]
    if indices is None:
        columns = known_columns(step.inputs[1])
    else:
        columns = list(np.moveaxis(indices, -1, 0))
    starts = {
        axis: None if column is None else column[(*outer,)]
        for axis, column in zip(moved, columns, strict=True)
    }
    mode = step.params["mode"]
    clamps = mode == GatherScatterMode.CLIP or (
        mode == GatherScatterMode.PROMISE_IN_BOUNDS and step.name == "gather"
    )
    return _access(shape, offsets, starts, window_shape, clamps=clamps)


def _sliced(step: Step, context: Context, window_shape: Shape) -> _Access:
    shape = step.inputs[0].shape
    first = len(step.inputs) - len(shape)
    starts = {axis: context.coefficient(first + axis) for axis in range(len(shape))}
    offsets = list(np.indices(window_shape, sparse=True))
    return _access(shape, offsets, starts, window_shape, clamps=True)


@rule("dynamic_slice", "gather", operands=slice(1))
def _read(step: Step, context: Context) -> list[Term]:
    locate = _indexed if step.name == "gather" else _sliced
    return [Term(0, locate(step, context, step.outputs[0].shape).reading())]


@rule("dynamic_update_slice", operands=slice(2))
def _update_slice(step: Step, context: Context) -> list[Term]:
    access = _sliced(step, context, step.inputs[1].shape)
    return [Term(0, access.sparing()), Term(1, access.writing())]


@rule("scatter", operands=slice(0, 3, 2))
def _set(step: Step, context: Context) -> list[Term]:
    access = _indexed(step, context, step.inputs[2].shape)
    if context.is_exact:  # Of several writes to one place, the last is kept.
        places = access.places.ravel()[::-1]
        last = np.full(len(places), -1)
        unique, first = np.unique(places, return_index=True)
        last[first] = unique
        access = access._replace(places=last[::-1])
    return [Term(0, access.sparing()), Term(2, access.writing())]


@rule("scatter-add", "scatter-sub", operands=slice(0, 3, 2))
def _add(step: Step, context: Context) -> Iterator[Term]:
    yield Term(0)
    if step.inputs[2].is_linear:
        sign = [lambda matrix: -matrix] if step.name == "scatter-sub" else []
        yield Term(2, sign + _indexed(step, context, step.inputs[2].shape).writing())


@rule("scatter-mul", operands=slice(1))
def _multiply(step: Step, context: Context) -> list[Term]:
    if not context.is_exact:
        return [Term(0)]
    size, updates = step.inputs[0].size, as_weights(context.coefficient(2))
    places = _indexed(step, context, updates.shape).places
    scale = np.ones(size, updates.dtype)
    np.multiply.at(scale, places[places >= 0], updates[places >= 0])
    return [Term(0, [picking(np.arange(size), size, scale)])]


@rule("sparse_spread", "sparse_sum_by", operands=slice(1))
def _grouped(step: Step, context: Context) -> list[Term]:
    """Our own gather along one axis, and its transpose."""
    index, axis, reads = step.inputs[1], step.params["n_batch"], "spread" in step.name
    groups, terms = step.inputs[0], step.outputs[0]
    if not reads:
        groups, terms = terms, groups
    grid = np.indices(terms.shape, sparse=True)
    offsets = [*grid[:axis], 0, *grid[len(index.shape) :]]
    start = context.coefficient(1)
    starts = {axis: None if start is None else start[grid[: len(index.shape)]]}
    access = _access(groups.shape, offsets, starts, terms.shape, clamps=False)
    return [Term(0, access.reading() if reads else access.writing())]
