"""The matvec kernels that add up each row with unrolled gathers, not a scatter.

XLA's scatter runs on one core, an element at a time. A sum of a fixed number of
gathers is one fused loop, split over all cores.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import add_at, opaque, take
from .._layout import by_row_length, chunk_width, chunks
from .._positions import host_sort


def _unsigned(index: np.ndarray) -> np.ndarray:
    """An index that XLA need clamp on one side only."""
    return index.astype(np.uint32)


class _RowSums(NamedTuple):
    """How to add up terms that come as a few blocks of equally wide chunks.

    Attributes:
        blocks: The start, stop and chunk width of each block.
        first: Each row's first chunk, counting from one; 0 for an empty row.
            `None` if the chunks are the rows.
        rest: The further chunks of long rows.
        rest_rows: Their rows.
    """

    blocks: list[tuple[int, int, int]]
    first: np.ndarray | None
    rest: np.ndarray
    rest_rows: np.ndarray

    @staticmethod
    def recognise(rows: np.ndarray, n_rows: int) -> "_RowSums | None":
        starts, widths = chunks(rows)
        heads = np.flatnonzero(np.r_[True, widths[1:] != widths[:-1]])
        if len(heads) > 3 * chunk_width(len(rows)):
            return None
        bounds = [*starts[heads].tolist(), len(rows)]
        blocks = list(zip(bounds, bounds[1:], widths[heads].tolist()))
        owners, numbers = rows[starts], np.arange(1, len(starts) + 1)
        first = np.zeros(n_rows, np.int32)
        first[owners] = numbers
        rest = first[owners] != numbers
        in_order = np.array_equal(first, numbers)
        return _RowSums(
            blocks,
            None if in_order else _unsigned(first),
            _unsigned(numbers[rest]),
            _unsigned(owners[rest]),
        )

    def add(self, term: Callable[[Callable[..., jax.Array]], jax.Array]) -> jax.Array:
        """Sum each row. `term(lane)` gives the terms that `lane(array)` picks out."""
        sums = []
        for start, stop, width in self.blocks:
            lanes = [
                term(
                    lambda a, k=k, stop=stop, w=width: lax.slice(a, (k,), (stop,), (w,))
                )
                for k in range(start, start + width)
            ]
            sums.append(sum(lanes[1:], lanes[0]))
        if self.first is None:
            return jnp.concatenate(lax.optimization_barrier(sums))
        # Without the barriers XLA fuses the blocks into one serial loop.
        sums = [jnp.zeros_like(sums[0], shape=1), *lax.optimization_barrier(sums)]
        sums = lax.optimization_barrier(jnp.concatenate(sums))
        y = take(sums, opaque(self.first))
        return add_at(y, opaque(self.rest_rows), take(sums, opaque(self.rest)))


class Rows(NamedTuple):
    """A matrix whose slots hold chunks of rows, those of equal width together."""

    sums: _RowSums
    cols: np.ndarray

    @staticmethod
    def recognise(rows: np.ndarray, cols: np.ndarray, n_rows: int) -> "Rows | None":
        """This kernel, if it suits the order of these entries."""
        sums = _RowSums.recognise(rows, n_rows)
        if sums is None or len(sums.rest) > len(rows) // 4:
            return None
        return Rows(sums, _unsigned(cols))

    def multiply(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """The product with the vector `x`."""
        cols, x = opaque(self.cols), lax.optimization_barrier(x)
        return self.sums.add(lambda lane: lane(values) * take(x, lane(cols)))


class GatheredRows(NamedTuple):
    """A matrix in any order, such as a transpose: form each term, then fetch them."""

    sums: _RowSums
    cols: np.ndarray
    order: np.ndarray

    @staticmethod
    def of(
        slots: np.ndarray, rows: np.ndarray, slot_cols: np.ndarray, n_rows: int
    ) -> "GatheredRows":
        """The kernel for entries in these slots and rows, given every slot's column."""
        rows, order = host_sort(rows)
        chunked = by_row_length(rows)
        sums = _RowSums.recognise(rows[chunked], n_rows)
        assert sums is not None
        return GatheredRows(
            sums, _unsigned(slot_cols), _unsigned(slots[order[chunked]])
        )

    def multiply(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """The product with the vector `x`."""
        order, x = opaque(self.order), lax.optimization_barrier(x)
        terms = lax.optimization_barrier(values * take(x, opaque(self.cols)))
        return self.sums.add(lambda lane: take(terms, lane(order)))
