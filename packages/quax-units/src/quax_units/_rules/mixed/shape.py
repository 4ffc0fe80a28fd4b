"""Primitives that move the entries of mixed arrays. The codes move in the same way."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._convert.conversion import check_linear
from ..._quantity.value import result
from ..._types import Params, Result
from ..._unit.mixed import Entry, label_from, ranked, units_of
from .table import MixedOperation, mixed_rule

# From an operand's codes and shape, and the parameters, to the results' codes.
Move = Callable[[np.ndarray, tuple[int, ...], Params], Any]


def _moves(name: str) -> Callable[[Move], Move]:
    def add(move: Move) -> Move:
        @mixed_rule(name)
        def _(op: MixedOperation) -> Result:
            (x,) = op.operands
            codes, label = move(x.codes, x.shape, op.params), x.table
            if not op.primitive.multiple_results:
                return result(op.bind(), label_from(label, codes))
            return [result(y, label_from(label, c)) for y, c in zip(op.bind(), codes)]

        return move

    return add


def sliced(codes: np.ndarray, slices: Sequence[slice | None]) -> np.ndarray:
    """Slice codes along the axes where they vary."""
    return codes[
        tuple(s if n > 1 else slice(None) for s, n in zip(slices, codes.shape))
    ]


def _along(axis: int, part: slice) -> list[slice]:
    return [*[slice(None)] * axis, part]


@_moves("broadcast_in_dim")
def _broadcast(codes: np.ndarray, _: tuple[int, ...], params: Params) -> np.ndarray:
    axes = params["broadcast_dimensions"]
    sizes = dict(zip(axes, codes.shape))
    shape = [sizes.get(axis, 1) for axis in range(len(params["shape"]))]
    return codes.transpose(np.argsort(axes).astype(int)).reshape(shape)


@_moves("reshape")
def _reshape(codes: np.ndarray, old: tuple[int, ...], params: Params) -> np.ndarray:
    if (order := params["dimensions"]) is not None:
        codes, old = codes.transpose(order), tuple(old[axis] for axis in order)
    new = tuple(params["new_sizes"])
    # The axes at either end that keep their sizes need not be spelled out.
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    stop = len(old) - end
    head, tail = codes.shape[:start], codes.shape[stop:]
    sizes = new[start : len(new) - end]
    if math.prod(codes.shape[start:stop]) == 1:
        return codes.reshape(head + (1,) * len(sizes) + tail)
    full = np.broadcast_to(codes, head + old[start:stop] + tail)
    return full.reshape(head + sizes + tail)


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b))))


@_moves("rev")
def _reverse(codes: np.ndarray, _: tuple[int, ...], params: Params) -> np.ndarray:
    return np.flip(codes, params["dimensions"])


@_moves("slice")
def _slice(codes: np.ndarray, _: tuple[int, ...], params: Params) -> np.ndarray:
    strides = params["strides"] or itertools.repeat(1)
    bounds = params["start_indices"], params["limit_indices"], strides
    return sliced(codes, list(map(slice, *bounds)))


@_moves("split")
def _split(codes: np.ndarray, _: tuple[int, ...], params: Params) -> list[np.ndarray]:
    bounds = itertools.pairwise([0, *itertools.accumulate(params["sizes"])])
    return [sliced(codes, _along(params["axis"], slice(*pair))) for pair in bounds]


@_moves("squeeze")
def _squeeze(codes: np.ndarray, _: tuple[int, ...], params: Params) -> np.ndarray:
    return codes.squeeze(tuple(params["dimensions"]))


@_moves("tile")
def _tile(codes: np.ndarray, _: tuple[int, ...], params: Params) -> np.ndarray:
    return np.tile(
        codes, [r if n > 1 else 1 for r, n in zip(params["reps"], codes.shape)]
    )


@_moves("transpose")
def _transpose(codes: np.ndarray, _: tuple[int, ...], params: Params) -> np.ndarray:
    return codes.transpose(params["permutation"])


@_moves("unstack")
def _unstack(
    codes: np.ndarray, shape: tuple[int, ...], params: Params
) -> list[np.ndarray]:
    axis = params["axis"]
    return [codes.take(i, axis, mode="clip") for i in range(shape[axis])]


@mixed_rule("concatenate", "stack")
def _join(op: MixedOperation) -> Result:
    """Each entry keeps its unit."""
    stacks = op.name == "stack"
    axis = op.params["axis" if stacks else "dimension"]
    table: list[Entry] = []
    pieces, sizes = [], []
    for x in op.operands:
        for unit in units_of(x.label):
            if unit.kind in ("log", "packed"):
                check_linear(unit, op.name)
        wide = np.min_scalar_type(len(table) + len(x.table))
        codes = x.codes.astype(wide) + len(table)
        pieces.append(np.expand_dims(codes, axis) if stacks else codes)
        sizes.append(1 if stacks else x.shape[axis])
        table += x.table
    shape = list(np.max([piece.shape for piece in pieces], 0))
    is_symbolic = any(type(size) is not int for size in sizes)
    if is_symbolic:  # In `jax.export`. Then the units must not vary along this axis.
        sizes = [piece.shape[axis] for piece in pieces]
    pieces = [
        np.broadcast_to(piece, [*shape[:axis], size, *shape[axis + 1 :]])
        for piece, size in zip(pieces, sizes)
    ]
    label = label_from(table, np.concatenate(pieces, axis))
    if is_symbolic and ranked(label, len(shape)).codes.shape[axis] > 1:
        return NotImplemented
    return result(op.bind(), label)


@mixed_rule("pad")
def _pad(op: MixedOperation) -> Result:
    x, value = op.operands
    if value.fill is None or 0 in x.shape:
        return NotImplemented
    if 0.0 in value.fill:
        check_linear(x.label, op.name)
    codes = x.codes
    for axis, padding in enumerate(op.params["padding_config"]):
        # Along an axis of one unit, an infinity or a NaN takes that unit.
        if codes.shape[axis] > 1 or (value.table[0] is None and any(padding)):
            shape = [*codes.shape[:axis], x.shape[axis], *codes.shape[axis + 1 :]]
            codes = np.broadcast_to(codes, shape)
            codes = _padded(codes, axis, padding, len(x.table))
    return result(op.bind(), label_from([*x.table, value.table[0]], codes))


def _padded(
    codes: np.ndarray, axis: int, padding: Sequence[int], code: int
) -> np.ndarray:
    (low, high, gap), size = padding, codes.shape[axis]
    source, rest = np.divmod(
        np.arange(low + high + size + (size - 1) * gap) - low, gap + 1
    )
    source = np.where((rest == 0) & (source >= 0) & (source < size), source, size)
    extra = np.full_like(codes.take([0], axis), code, np.min_scalar_type(code))
    return np.concatenate([codes, extra], axis).take(source, axis)
