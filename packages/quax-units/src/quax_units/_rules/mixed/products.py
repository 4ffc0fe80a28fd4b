"""Matrix products of mixed arrays. The terms of each sum must share a dimension."""

import functools
import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

import quax

from ... import _errors
from ..._algebra import product
from ..._angles import is_non_radian
from ..._conversion import check_linear, common_unit, rescaled_entries
from ..._limits import COHERENT
from ..._mixed import Entries, Entry, Units, distinct_rows, each, label_from, ranked
from ..._quantity import result
from ..._unit import Unit
from .systems import System
from .table import MixedOperation, mixed_rule


@mixed_rule("dot_general")
def _dot(op: MixedOperation) -> Any:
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
    is_default = op.params["preferred_element_type"] in (
        None,
        quax.typeof(a.magnitude).dtype,
    )
    if is_default and any(system.too_far(x, COHERENT) for x in (a, b)):
        return quax.apply(
            functools.partial(_term_by_term, numbers), a.whole(), b.whole()
        )
    return system.leave(op.bind(system.enter(a), system.enter(b)), label)


def _term_by_term(numbers: Any, a: Any, b: Any) -> Any:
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
    a: Units, b: Units, a_ndim: int, b_ndim: int, numbers: Any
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

    def indicator(codes: np.ndarray, size: int) -> np.ndarray:
        """Axes: the batch, each free position with each unit, and the sum."""
        codes = np.broadcast_to(codes, (len(codes), *shared))
        codes = codes.reshape(len(codes), math.prod(batch), -1).swapaxes(0, 1)
        flags = codes[:, :, None] == np.arange(size)[:, None]
        return flags.reshape(len(flags), -1, flags.shape[-1]).astype(np.float32)

    # Which pairs of units meet in the sum for each entry of the result.
    pairs = indicator(left, len(a_table)) @ indicator(right, len(b_table)).mT > 0
    pairs = pairs.reshape(-1, len(left), len(a_table), len(right), len(b_table))
    pairs = pairs.swapaxes(2, 3).reshape(*batch, *a_free, *b_free, -1)

    def total(row: np.ndarray) -> tuple[Entry, Fraction | None]:
        found = (divmod(k, len(b_table)) for k in np.flatnonzero(row))
        terms = [(a_table[i], b_table[j]) for i, j in found]
        return _sum([(u, v) for u, v in terms if u is not None and v is not None])

    rows, codes = distinct_rows(pairs)
    totals, codes = each(lambda k: total(rows[k]), Entries(range(len(rows)), codes))
    units, factors = zip(*totals)
    return label_from(units, codes), Entries(factors, codes)


def _grouped(
    codes: np.ndarray, batch: Any, summed: Any
) -> tuple[np.ndarray, list[int]]:
    """Codes with the free axes first, as one; and the sizes that those axes had."""
    free = [axis for axis in range(codes.ndim) if axis not in (*batch, *summed)]
    codes = codes.transpose(*free, *batch, *summed) if codes.ndim else codes
    return codes.reshape(-1, *codes.shape[len(free) :]), list(codes.shape[: len(free)])


def _sum(terms: list[tuple[Unit, Unit]]) -> tuple[Entry, Fraction | None]:
    if not terms:
        return None, Fraction(1)
    units = [product(*term)[0] for term in terms]
    for unit, (u, v) in zip(units, terms):
        if unit.dimension != units[0].dimension:
            raise _errors.mismatch(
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
