"""What the rules are written with: the matrices that move and add array elements.

An array is seen as a vector, in row-major order, and each linear primitive as a
product of a few sparse matrices, its factors.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from .._index.arrays import SciPyArray, Shape
from .nodes import Step

Transform = SciPyArray | Callable[[SciPyArray], SciPyArray]
"""A factor: a sparse matrix, or a function of one that leaves its pattern alone."""


class Term(NamedTuple):
    """What one operand adds to one result.

    Attributes:
        factors: To apply to the operand, in order.
    """

    operand: int
    factors: Sequence[Transform] = ()
    result: int = 0


class Context(NamedTuple):
    """What a rule may ask.

    Attributes:
        coefficient: The operand at a position, or `None` if the pattern must hold
            whatever it is.
        check: Call it with a number of entries before making that many.
        is_exact: Whether the values are wanted too. Then every coefficient is given.
    """

    coefficient: Callable[[int], Any]
    check: Callable[[int], None]
    is_exact: bool


Terms = Callable[[Step, Context], Iterable[Term]]


class Rule(NamedTuple):
    """How a primitive is linear.

    Attributes:
        operands: Those in which it is.
        is_product: Whether it is linear in each of those only while the rest are fixed.
        is_exact: Whether `terms` has the right values, and not only the pattern.
    """

    terms: Terms
    operands: slice
    is_product: bool
    is_exact: bool


RULES: dict[str, Rule] = {}


def rule(
    *names: str,
    operands: slice = slice(None),
    is_product: bool = False,
    is_exact: bool = True,
) -> Callable[[Terms], Terms]:
    """Use a function for the terms of these primitives."""

    def add(terms: Terms) -> Terms:
        RULES.update(dict.fromkeys(names, Rule(terms, operands, is_product, is_exact)))
        return terms

    return add


def linear_operands(step: Step) -> list[int]:
    """The positions of the operands that depend on the function's argument."""
    return [i for i, x in enumerate(step.inputs) if x.is_linear]


def numbered(shape: Shape) -> np.ndarray:
    """An array that holds the place of each of its elements."""
    return np.arange(math.prod(shape)).reshape(shape)


def picking(
    places: np.ndarray, size: int, weights: ArrayLike = 1.0
) -> scipy.sparse.csr_array:
    """The matrix of `weights * x[places]`, with zero where a place is negative."""
    weights = np.broadcast_to(weights, places.shape).ravel()
    places = places.ravel()
    starts = np.arange(len(places) + 1)
    if not (keep := places >= 0).all():
        places, weights, starts = places[keep], weights[keep], np.r_[0, keep.cumsum()]
    return scipy.sparse.csr_array((weights, places, starts), (len(starts) - 1, size))


def spreading(
    shape: Shape, onto: Shape, weights: ArrayLike = 1.0
) -> scipy.sparse.csr_array:
    """The matrix of a broadcast. Its transpose is that of a sum."""
    return picking(np.broadcast_to(numbered(shape), onto), math.prod(shape), weights)


def summing(shape: Shape, axes: Iterable[int]) -> scipy.sparse.csc_array:
    """The matrix of a sum over these axes."""
    return spreading(collapsed(shape, axes), shape).T


def collapsed(shape: Shape, axes: Iterable[int]) -> Shape:
    """`shape` with length one on these axes."""
    axes = set(axes)
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def linking(
    rows: ArrayLike, columns: ArrayLike, weights: ArrayLike, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    """The matrix with these entries, without those that have a negative place."""
    rows, columns, weights = np.broadcast_arrays(rows, columns, weights)
    keep = (rows >= 0) & (columns >= 0)
    return scipy.sparse.csr_array((weights[keep], (rows[keep], columns[keep])), shape)


def place(coordinates: Sequence[np.ndarray | int], shape: Shape) -> np.ndarray:
    """The row-major place of each element, or -1 if it lies outside `shape`."""
    flat, inside = np.zeros((), np.int64), np.True_
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
        inside = inside & (coordinate >= 0) & (coordinate < size)
    return np.where(inside, flat, -1)


def as_weights(coefficient: np.ndarray | None) -> np.ndarray:
    """A coefficient in a type that scipy has, or ones in place of an unknown one."""
    if coefficient is None:
        return np.ones(())
    return coefficient.astype(complex if coefficient.dtype.kind == "c" else float)
