"""Reductions and sorts of mixed arrays, along axes whose entries share a dimension."""

import functools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..._convert.conversion import check_linear, rescaled_entries
from ..._quantity.value import result
from ..._types import Result
from ..._unit.algebra import product
from ..._unit.mixed import Entries, Entry, distinct_rows, label_from
from ..._unit.token import ONE
from .table import MixedOperation, Operand, mixed_rule

_LINEAR = ("cumsum", "fft", "reduce_sum")


def _along(op: MixedOperation, axes: Sequence[int]) -> Operand:
    if op.name in _LINEAR:
        check_linear(op.operands[0].label, op.name)
    return op.operands[0].merged(axes, op.name)


@mixed_rule("reduce_max", "reduce_min", "reduce_sum")
def _reduce(op: MixedOperation) -> Result:
    axes = tuple(op.params["axes"])
    x = _along(op, axes)
    return result(op.bind(x), label_from(x.table, x.codes.squeeze(axes)))


@mixed_rule("argmax", "argmin")
def _find(op: MixedOperation) -> Result:
    return op.bind(_along(op, op.params["axes"]))


@mixed_rule("cummax", "cummin", "cumsum")
def _accumulate(op: MixedOperation) -> Result:
    x = _along(op, [op.params["axis"]])
    return result(op.bind(x), x.label)


@mixed_rule("fft")
def _fft(op: MixedOperation) -> Result:
    x = _along(op, range(-len(op.params["fft_lengths"]), 0))
    return result(op.bind(x), x.label)


@mixed_rule("sort")
def _sort(op: MixedOperation) -> Result:
    operands = [x.merged([op.params["dimension"]], op.name) for x in op.operands]
    return [result(y, x.label) for y, x in zip(op.bind(*operands), operands)]


@mixed_rule("top_k")
def _top_k(op: MixedOperation) -> Result:
    x = _along(op, [op.params.get("axis", -1)])
    values, indices = op.bind(x)
    return [result(values, x.label), indices]


@mixed_rule("cumprod", "reduce_prod")
def _multiply(op: MixedOperation) -> Result:
    """A product has a unit along any axis: that of its factors, multiplied."""
    (x,) = op.operands
    check_linear(x.label, op.name)
    axes = (
        tuple(op.params["axes"]) if op.name == "reduce_prod" else (op.params["axis"],)
    )
    shape = [x.shape[a] if a in axes else n for a, n in enumerate(x.codes.shape)]
    counts = np.broadcast_to(x.codes, shape)[..., None] == np.arange(len(x.table))
    if op.name == "reduce_prod":
        counts = counts.sum(axes)
    elif op.params["reverse"]:
        counts = np.flip(np.flip(counts, axes).cumsum(axes[0]), axes)
    else:
        counts = counts.cumsum(axes[0])
    rows, codes = distinct_rows(counts)
    units, factors = zip(*map(functools.partial(_product, x.table), rows))
    out = rescaled_entries(op.bind(), Entries(factors, codes))
    return result(out, label_from(units, codes))


def _product(table: Sequence[Entry], counts: np.ndarray) -> tuple[Entry, Fraction]:
    total, factor = ONE, Fraction(1)
    for unit, count in zip(table, counts.tolist()):
        if count and unit is None:
            return None, Fraction(1)
        if count and unit is not None:
            total, step = product(total, unit**count)
            factor *= step
    return total, factor
