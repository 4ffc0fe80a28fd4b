"""Primitives that move elements to places that their parameters fix, and sums."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..factors import (
    Context,
    Term,
    collapsed,
    linear_operands,
    linking,
    numbered,
    picking,
    place,
    rule,
    spreading,
    summing,
)
from ..nodes import Step


def _broadcast(x: np.ndarray, p: dict[str, Any]) -> np.ndarray:
    axes = p["broadcast_dimensions"]
    new = tuple(axis for axis in range(len(p["shape"])) if axis not in axes)
    x = np.expand_dims(x.transpose(np.argsort(axes)), new)
    return np.broadcast_to(x, p["shape"])


def _slice(x: np.ndarray, p: dict[str, Any]) -> np.ndarray:
    strides = p["strides"] or [1] * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


# Each does to an array of places what the primitive does to its operand.
_MOVES = {
    "broadcast_in_dim": _broadcast,
    "rev": lambda x, p: np.flip(x, p["dimensions"]),
    "slice": _slice,
    "split": lambda x, p: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "tile": lambda x, p: np.tile(x, p["reps"]),
    "transpose": lambda x, p: x.transpose(p["permutation"]),
    "unstack": lambda x, p: list(np.moveaxis(x, p["axis"], 0)),
}


@rule(*_MOVES)
def _move(step: Step, _: Context) -> Iterator[Term]:
    (x,) = step.inputs
    moved = _MOVES[step.name](numbered(x.shape), step.params)
    for i, places in enumerate(moved if isinstance(moved, list) else [moved]):
        yield Term(0, [picking(np.asarray(places), x.size)], i)


@rule("reshape", "squeeze")
def _reshape(step: Step, _: Context) -> list[Term]:
    (x,), order = step.inputs, step.params["dimensions"]
    if step.name == "squeeze" or order is None:
        return [Term(0)]
    return [Term(0, [picking(numbered(x.shape).transpose(order), x.size)])]


@rule("concatenate", "stack")
def _join(step: Step, _: Context) -> Iterator[Term]:
    (out,), is_stack = step.outputs, step.name == "stack"
    axis = step.params["axis" if is_stack else "dimension"]
    lengths = [1 if is_stack else x.shape[axis] for x in step.inputs]
    parts = np.split(numbered(out.shape), np.cumsum(lengths)[:-1], axis)
    for i in linear_operands(step):
        yield Term(i, [picking(parts[i], out.size).T])


@rule("pad")
def _pad(step: Step, _: Context) -> Iterator[Term]:
    (x, padding), (out,) = step.inputs, step.outputs
    grid = zip(np.indices(x.shape, sparse=True), step.params["padding_config"])
    targets = place([low + i * (gap + 1) for i, (low, _, gap) in grid], out.shape)
    if x.is_linear:
        yield Term(0, [picking(targets, out.size).T])
    if padding.is_linear:
        places = np.zeros(out.size, int)
        places[targets[targets >= 0]] = -1
        yield Term(1, [picking(places, 1)])


@rule("reduce_sum")
def _sum(step: Step, _: Context) -> list[Term]:
    return [Term(0, [summing(step.inputs[0].shape, step.params["axes"])])]


@rule("cumsum")
def _running_sum(step: Step, context: Context) -> list[Term]:
    (x,) = step.inputs
    places = np.moveaxis(numbered(x.shape), step.params["axis"], 0)
    context.check(x.size * (len(places) + 1) // 2)
    pairs = np.triu_indices if step.params["reverse"] else np.tril_indices
    rows, columns = pairs(len(places))
    return [Term(0, [linking(places[rows], places[columns], 1.0, (x.size, x.size))])]


@rule("fft", "triangular_solve", "tridiagonal_solve", is_exact=False)
def _batched(step: Step, _: Context) -> Iterator[Term]:
    """Only the members of the leading batch axes are known to stay apart."""
    (out,) = step.outputs
    count = len(step.params["fft_lengths"]) if step.name == "fft" else 2
    n_batch = len(out.shape) - count
    batch = collapsed(out.shape, range(n_batch, len(out.shape)))
    for i in linear_operands(step):
        shape = step.inputs[i].shape
        total = summing(shape, range(n_batch, len(shape)))
        yield Term(i, [total, spreading(batch, out.shape)])
