"""Matrix products of mixed arrays. The terms of each sum must share a dimension."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import quax

from ..._convert.conversion import check_linear, common_unit, rescaled_entries
from ..._quantity.value import result
from ..._types import Result
from ..._unit import errors
from ..._unit.algebra import product
from ..._unit.angles import is_non_radian
from ..._unit.limits import COHERENT
from ..._unit.mixed import (
    Entries,
    Entry,
    Units,
    distinct_rows,
    each,
    label_from,
    ranked,
    tidied,
)
from ..._unit.token import Unit
from .systems import System
from .table import MixedOperation, mixed_rule

DimensionNumbers = tuple[tuple[tuple[int, ...], ...], ...]
"""The axes that `dot_general` sums, then its batch axes, each for both operands."""

Terms = tuple[tuple[Unit, Unit], ...]
"""The distinct pairs of units that are multiplied in one sum."""


@mixed_rule("dot_general")
def _dot(op: MixedOperation) -> Result:
    a, b = op.operands
    for x in op.operands:
        check_linear(x.label, op.name)
    if 0 in a.shape or 0 in b.shape:
        return NotImplemented
    numbers = op.params["dimension_numbers"]
    numbers = tuple(tuple(map(tuple, pair)) for pair in numbers)
    label, factors = dot_labels(a.label, b.label, len(a.shape), len(b.shape), numbers)
    if None not in factors.table:
        return result(rescaled_entries(op.bind(), factors), label)
    # Some sum has terms in units of different sizes, such as km and m.
    system = System([a.label, b.label])
    dtype = quax.typeof(a.magnitude).dtype
    is_default = op.params["preferred_element_type"] in (None, dtype)
    if is_default and any(system.too_far(x, COHERENT) for x in (a, b)):
        return quax.apply(
            functools.partial(_term_by_term, numbers), a.whole(), b.whole()
        )
    return system.leave(op.bind(system.enter(a), system.enter(b)), label)


def _term_by_term(numbers: DimensionNumbers, a: jax.Array, b: jax.Array) -> jax.Array:
    """`dot_general` as products and a sum, so that each term is converted by itself."""
    (a_sum, b_sum), (a_batch, b_batch) = numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_sum, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_sum, *b_batch)]
    start, middle = len(a_batch), len(a_batch) + len(a_free)
    end = middle + len(b_free)
    a = jnp.expand_dims(a.transpose([*a_batch, *a_free, *a_sum]), range(middle, end))
    b = jnp.expand_dims(b.transpose([*b_batch, *b_free, *b_sum]), range(start, middle))
    return (a * b).sum(tuple(range(end, a.ndim)))


@functools.lru_cache(256)
def dot_labels(
    a: Units, b: Units, a_ndim: int, b_ndim: int, numbers: DimensionNumbers
) -> tuple[Units, Entries[Any]]:
    """The label of a `dot_general`, and the factors for its plain result.

    A factor is `None` where the terms of a sum cannot be added as they are.
    """
    (a_table, left), (b_table, right) = ranked(a, a_ndim), ranked(b, b_ndim)
    (a_sum, b_sum), (a_batch, b_batch) = numbers
    left, a_free = _grouped(left, a_batch, a_sum)
    right, b_free = _grouped(right, b_batch, b_sum)
    shared = np.broadcast_shapes(left.shape[1:], right.shape[1:])
    batch = shared[: len(a_batch)]

    def distinct(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows, with the batch axis first, and which one each row is."""
        codes = np.broadcast_to(codes, (len(codes), *shared))
        rows, which = distinct_rows(codes.reshape(len(codes), -1))
        return np.reshape(rows, (len(rows), math.prod(batch), -1)).swapaxes(0, 1), which

    (left, rows), (right, columns) = distinct(left), distinct(right)
    terms, codes = _terms(Entries(a_table, left), Entries(b_table, right))
    codes = codes[:, rows[:, None], columns].reshape((*batch, *a_free, *b_free))
    totals, codes = each(_sum, tidied(terms, codes))
    units, factors = zip(*totals)
    return label_from(units, codes), Entries(factors, codes)


def _terms(a: Entries[Entry], b: Entries[Entry]) -> Entries[Terms]:
    """Which pairs of units meet in the sum for each entry of a product.

    Both operands' axes are the batch, the free positions and the sum. We take one pair
    of units at a time, on only the rows that hold them, so that no array is larger than
    an operand or the result.
    """
    a_units, a_rows, a_places = _occurrences(a)
    b_units, b_rows, b_places = _occurrences(b)
    batch = np.arange(len(a.codes))
    table: list[Terms] = [()]
    codes = np.zeros((len(batch), a.codes.shape[1], b.codes.shape[1]), np.int32)
    for i, j in np.argwhere(a_places @ b_places.T):
        places = np.flatnonzero(a_places[i] & b_places[j])
        left = a.codes[np.ix_(batch, a_rows[i], places)] == a_units[i]
        right = b.codes[np.ix_(batch, b_rows[j], places)] == b_units[j]
        meets = left.astype(np.float32) @ right.astype(np.float32).mT > 0
        # Each sum in which this pair meets gains a term, and so gets a new code.
        index = np.ix_(batch, a_rows[i], b_rows[j])
        block = codes[index]
        old, new = np.unique(block[meets], return_inverse=True)
        block[meets] = new + len(table)
        codes[index] = block
        term = a.table[a_units[i]], b.table[b_units[j]]
        table += [(*table[code], term) for code in old]
    return Entries(table, codes)


def _occurrences(x: Entries[Entry]) -> tuple[list[int], list[np.ndarray], np.ndarray]:
    """Each unit's code, the rows that hold it, and a mask of its places in the sum."""
    units = [code for code, unit in enumerate(x.table) if unit is not None]
    rows, places = [], np.zeros((len(units), x.codes.shape[2]), bool)
    for i, code in enumerate(units):
        holds = (x.codes == code).any(0)
        rows.append(np.flatnonzero(holds.any(1)))
        places[i] = holds.any(0)
    return units, rows, places


def _grouped(
    codes: np.ndarray, batch: Sequence[int], summed: Sequence[int]
) -> tuple[np.ndarray, list[int]]:
    """Codes with the free axes first, as one; and the sizes that those axes had."""
    free = [axis for axis in range(codes.ndim) if axis not in (*batch, *summed)]
    codes = codes.transpose(*free, *batch, *summed) if codes.ndim else codes
    return codes.reshape(-1, *codes.shape[len(free) :]), list(codes.shape[: len(free)])


def _sum(terms: Terms) -> tuple[Entry, Fraction | None]:
    if not terms:
        return None, Fraction(1)
    units = [product(*term)[0] for term in terms]
    for unit, (u, v) in zip(units, terms):
        if unit.dimension != units[0].dimension:
            raise errors.mismatch(
                units[0],
                unit,
                f"a matrix product adds a term in {terms[0][0]} × {terms[0][1]} to one "
                f"in {u} × {v}. Its terms need one dimension. A zero fits any, if it "
                "is a literal, in a NumPy array, or marked `None` in a list of units.",
            )
    if any(map(is_non_radian, units)):
        # A term whose units cancel, like a gain in 1/m times a length, is no bare
        # number of the user's. It is in radians, and takes the unit of the others.
        units = [
            unit for unit, (u, _) in zip(units, terms) if u.is_number or unit.roots
        ]
    unit = common_unit([(unit, None) for unit in units], "dot_general")
    sizes = {u.scale * v.scale for u, v in terms}
    return unit, sizes.pop() / unit.scale if len(sizes) == 1 else None
