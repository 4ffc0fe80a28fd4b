"""The kernels for values stored as blocks of equally wide chunks of rows.

XLA's scatter runs on one core, an element at a time. A sum of a fixed number of
gathers is one fused loop, split over all cores.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._index.arrays import PyTree, add_at, add_up, behind_barrier, masked, take
from .._index.ordering import chunk_width, chunks
from .._index.sums import LONG, has_long_sum, most_repeats, narrow, wide_sum_by, widen
from .tiles import Start, over_tiles, typical_columns, window

_STRANDS = 4
"""How many independent scatters share a transposed product, to run side by side."""

_PIECE = 2**19
"""The slots that one of them takes at a time. Larger temporaries cost page faults."""

_CACHE = 2**20
"""With totals of more bytes, fewer strands and shorter pieces keep them in cache."""


class _Block(NamedTuple):
    """Consecutive chunks of one width."""

    first_slot: int
    first_chunk: int
    chunks: int
    width: int

    @property
    def stop(self) -> int:
        return self.first_slot + self.chunks * self.width

    def lane(self, x: jax.Array, k: int) -> jax.Array:
        """The k-th slot of each chunk. A reshape would make XLA copy the block."""
        return lax.slice(x, (self.first_slot + k,), (self.stop,), (self.width,))

    def cut(self, most_slots: int) -> Iterator["_Block"]:
        step = max(1, most_slots // self.width)
        for at in range(0, self.chunks, step):
            slot, count = self.first_slot + at * self.width, min(step, self.chunks - at)
            yield _Block(slot, self.first_chunk + at, count, self.width)


class Rows(NamedTuple):
    """A matrix whose slots hold chunks of rows, those of equal width together.

    Attributes:
        blocks: The runs of equally wide chunks.
        cols: Each slot's column.
        owners: Each chunk's row.
        first: One chunk of each row, counting from one; 0 for an empty row. `None`
            if the chunks are the rows.
        rest: The other chunks, of long rows, also counting from one.
        shape: The matrix's.
    """

    blocks: list[_Block]
    cols: np.ndarray
    owners: np.ndarray
    first: np.ndarray | None
    rest: np.ndarray
    shape: tuple[int, ...]

    @staticmethod
    def recognise(
        rows: np.ndarray, cols: np.ndarray, shape: tuple[int, ...]
    ) -> "Rows | None":
        """This kernel, if it suits the order of these entries."""
        starts, widths = chunks(rows)
        heads = np.flatnonzero(np.r_[True, widths[1:] != widths[:-1]])
        if len(heads) > 3 * chunk_width(len(rows)):
            return None
        counts = np.diff(heads, append=len(starts))
        columns = starts[heads], heads, counts, widths[heads]
        blocks = [_Block(*block) for block in np.stack(columns, axis=1).tolist()]
        # XLA clamps an unsigned index on one side only.
        owners = rows[starts].astype(np.uint32)
        numbers = np.arange(1, len(starts) + 1, dtype=np.uint32)
        first = np.zeros(shape[0], np.uint32)
        first[owners] = numbers
        rest = numbers[first[owners] != numbers]
        if len(rest) > len(rows) // 4:
            return None
        first = None if np.array_equal(first, numbers) else first
        return Rows(blocks, cols.view(np.uint32), owners, first, rest, shape)

    def multiply(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """The product with the vector `x`."""
        cols, x = behind_barrier(self.cols), lax.optimization_barrier(x)
        sums = []
        for block in self.blocks:
            terms = [
                block.lane(values, k) * take(x, block.lane(cols, k))
                for k in range(block.width)
            ]
            sums.append(add_up(terms))
        # Without the barriers XLA fuses the blocks into one serial loop.
        sums = lax.optimization_barrier(sums)
        if self.first is None:
            return jnp.concatenate(sums)
        before_last = self.blocks[-1].first_chunk
        if 0 < before_last <= len(self.owners) // 16 and not self.rest.size:
            return self._mostly_last(sums)
        zero = jnp.zeros_like(sums[0], shape=1)
        sums = lax.optimization_barrier(jnp.concatenate([zero, *sums]))
        y = take(sums, behind_barrier(self.first))
        rows, rest = self.owners[self.rest - 1], take(sums, behind_barrier(self.rest))
        if has_long_sum(rows, len(y), y.dtype):
            rows, places = np.unique(rows, return_inverse=True)
            rest = wide_sum_by(behind_barrier(places.astype(np.int32)), rest, len(rows))
        return add_at(y, behind_barrier(rows.view(np.int32)), rest)

    def _mostly_last(self, sums: list[jax.Array]) -> jax.Array:
        """The rows in order, without copying the last block, which has nearly all."""
        assert self.first is not None
        *others, last = sums
        before = self.blocks[-1].first_chunk
        # JAX 0.10 fuses the sums into the gather, unless a scatter comes between.
        last = add_at(last, np.arange(2, dtype=np.int32), jnp.zeros_like(last, shape=2))
        places = np.where(self.first > before, self.first - (before + 1), len(last))
        places = behind_barrier(places.astype(np.uint32))
        y = masked(places < len(last), take(last, places))
        rows = behind_barrier(self.owners[:before].view(np.int32))
        return add_at(y, rows, jnp.concatenate(others))

    def multiply_columns(self, values: jax.Array, x: jax.Array, cpu: bool) -> jax.Array:
        """The product with the matrix `x`."""
        cols, x = behind_barrier(self.cols), lax.optimization_barrier(x)
        # The few rows of many chunks are summed apart from the others, with more bits.
        long = (np.bincount(self.owners) > LONG) & jnp.issubdtype(x.dtype, jnp.inexact)
        long_rows, apart = np.flatnonzero(long).astype(np.int32), long[self.owners]
        for block in self.blocks:
            # There are few blocks, so one chunk from each makes a short sum.
            span = slice(block.first_chunk, block.first_chunk + block.chunks)
            apart[span] &= most_repeats(self.owners[span][apart[span]]) > 1
        owners = behind_barrier(np.where(apart, -1, self.owners.view(np.int32)))
        places_apart = np.where(apart, np.cumsum(long)[self.owners] - 1, -1)
        places_apart = behind_barrier(places_apart.astype(np.int32))

        def step(block: _Block, start: Start, count: int, totals: PyTree) -> PyTree:
            span = block.first_slot + start * block.width, count * block.width
            factors, places = lax.optimization_barrier(
                (window(values, *span), window(cols, *span))
            )
            rows = window(owners, block.first_chunk + start, count)
            lane = _Block(0, 0, count, block.width).lane
            terms = [
                lane(factors, k)[:, None] * take(x, lane(places, k))
                for k in range(block.width)
            ]
            (y, z), sums = totals, lax.optimization_barrier(add_up(terms))
            if apart[block.first_chunk :][: block.chunks].any():
                at = window(places_apart, block.first_chunk + start, count)
                z = add_at(z, at, widen(sums))
            return add_at(y, rows, sums), z

        zeros = lambda rows: jnp.zeros_like(x, shape=(rows, x.shape[1]))
        long_totals = widen(zeros(len(long_rows))) if long.any() else ()
        totals: PyTree = zeros(self.shape[0]), long_totals
        for block in self.blocks:
            each = functools.partial(step, block)
            totals = over_tiles(
                each, totals, block.chunks, typical_columns(x), cpu=cpu, parallel=True
            )
        y, z = totals
        if not long.any():
            return y
        return add_at(y, behind_barrier(long_rows), narrow(z, y.dtype))

    def multiply_transposed(
        self, values: jax.Array, y: jax.Array, long: bool
    ) -> jax.Array:
        """The transpose times the vector `y`, with more bits if a column is `long`."""
        dtype, wide = y.dtype, widen if long else lambda x: x
        slots, n_cols = len(self.cols), self.shape[1]
        strands, piece = _STRANDS, _PIECE
        if n_cols * dtype.itemsize > _CACHE:
            strands, piece = strands // 2, piece // 4
        strands = strands if slots >= strands * n_cols else 1
        share = min(-(-slots // strands), max(piece, slots // 64))
        # Their lengths differ so that XLA does not merge them into one buffer.
        totals = [wide(jnp.zeros_like(y, shape=n_cols + i)) for i in range(strands)]
        loads = [0] * strands
        pieces = itertools.chain(
            *(block.cut(share + block.width) for block in self.blocks)
        )
        for block in sorted(pieces, key=lambda block: -block.chunks * block.width):
            strand = loads.index(min(loads))
            owners = behind_barrier(self.owners[block.first_chunk :][: block.chunks])
            factors, total = lax.optimization_barrier(take(y, owners)), totals[strand]
            if loads[strand] >= piece:
                # Waiting for the total lets the strand's pieces share one buffer.
                factors, total = lax.optimization_barrier((factors, total))
            terms = values[block.first_slot : block.stop].reshape(-1, block.width)
            terms = (terms * factors[:, None]).ravel()
            cols = behind_barrier(
                self.cols[block.first_slot : block.stop].view(np.int32)
            )
            totals[strand] = add_at(total, cols, wide(terms))
            loads[strand] += len(terms)
        total = add_up([total[:n_cols] for total in totals])
        return narrow(total, dtype) if long else total
