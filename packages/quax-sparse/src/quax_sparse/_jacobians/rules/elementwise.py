"""Primitives whose every result element comes from the same element of the operands."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..factors import (
    Context,
    Term,
    Transform,
    as_weights,
    linear_operands,
    numbered,
    picking,
    rule,
    spreading,
)
from ..nodes import Step


def _scaled(step: Step, operand: int, weights: Any = 1, *then: Transform) -> Term:
    shape, onto = step.inputs[operand].shape, step.outputs[0].shape
    if np.ndim(weights) or weights == 0:
        return Term(operand, [spreading(shape, onto, weights), *then])
    factors = [] if shape == onto else [spreading(shape, onto)]
    scale = [] if weights == 1 else [lambda matrix: matrix * weights]
    return Term(operand, [*scale, *factors, *then])


@rule("add", "add_any", "complex", "sub")
def _sum(step: Step, _: Context) -> list[Term]:
    weights = 1, {"complex": 1j, "sub": -1}.get(step.name, 1)
    return [_scaled(step, i, weights[i]) for i in linear_operands(step)]


# The matrices hold the response to real vectors, so that these act on their entries.
_UNARY = {
    "conj": lambda matrix: matrix.conj(),
    "imag": lambda matrix: matrix.imag,
    "neg": lambda matrix: -matrix,
    "real": lambda matrix: matrix.real,
    "reduce_precision": lambda matrix: matrix,
}


@rule(*_UNARY)
def _unary(step: Step, _: Context) -> list[Term]:
    return [Term(0, [_UNARY[step.name]])]


@rule("convert_element_type")
def _convert(step: Step, _: Context) -> list[Term]:
    stays_complex = np.dtype(step.params["new_dtype"]).kind == "c"
    return [Term(0, [] if stays_complex else [_UNARY["real"]])]


@rule("mul", is_product=True)
def _multiply(step: Step, context: Context) -> list[Term]:
    return [
        _scaled(step, i, as_weights(context.coefficient(1 - i))[()])
        for i in linear_operands(step)
    ]


@rule("div", operands=slice(1))
def _divide(step: Step, context: Context) -> list[Term]:
    divisor = as_weights(context.coefficient(1) if context.is_exact else None)
    return [_scaled(step, 0, 1 / divisor)]


@rule("select_n", operands=slice(1, None))
def _select(step: Step, context: Context) -> Iterator[Term]:
    which, (out,) = context.coefficient(0), step.outputs
    for i in linear_operands(step):
        if which is None:
            yield Term(i)
        else:
            chosen = np.clip(which.astype(int), 0, len(step.inputs) - 2) == i - 1
            places = np.where(chosen, numbered(out.shape), -1)
            yield Term(i, [picking(places, out.size)])
