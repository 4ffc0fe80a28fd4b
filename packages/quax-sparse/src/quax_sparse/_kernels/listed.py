"""Kernels for a list of entries in any order."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._index import ordering
from .._index.arrays import MAX_INDEX, add_at, add_up, masked, take
from .._index.sums import LONG, narrow, serial_sum_by, widen
from .tiles import Start, over_tiles, typical_columns, window

T = TypeVar("T")

_WIDE = 32
"""From this many columns on, an entry is enough work to be worth a second core."""


def multiply(
    values: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    n_out: int,
    transposed: bool,
    cpu: bool,
    long: bool,
) -> jax.Array:
    """The matrix of these entries, or its transpose, times the matrix `x`.

    `long` says that a row may have too many entries to sum in the dtype of `x`.
    """

    def sides(pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Rows and columns, with the row of padding just out of range."""
        pairs = pairs.astype(jnp.uint32)
        rows, cols = pairs[:, int(transposed)], pairs[:, int(not transposed)]
        inside = (rows < n_out) & (cols < len(x))
        return jnp.where(inside, rows.astype(jnp.int32), n_out), cols

    def matvec(part: slice, spare: int) -> jax.Array:
        rows, cols = sides(indices[part])
        terms = values[part] * take(x[:, 0], cols)
        return _row_sums(rows, widen(terms) if long else terms, n_out + spare)[:n_out]

    if x.shape[1] == 1:
        half = len(values) // 2
        if not cpu or half < max(2 * n_out, 8 * ordering.SMALL):
            y = matvec(slice(None), 0)
        else:
            # Two scatters run on two cores. The spare row gives their totals different
            # shapes, so that XLA does not merge them into one buffer.
            y = matvec(slice(half), 0) + matvec(slice(half, None), 1)
        return (narrow(y, x.dtype) if long else y)[:, None]

    columns = typical_columns(x)
    wide = columns >= _WIDE

    def fold(add: Callable[[T, jax.Array, jax.Array], T], totals: T) -> T:
        def step(start: Start, length: int, totals: T) -> T:
            rows, cols = sides(window(indices, start, length))
            terms = window(values, start, length)[:, None] * take(x, cols)
            return add(totals, rows, terms)

        return over_tiles(step, totals, len(values), columns, cpu=cpu, parallel=wide)

    def zeros(n_rows: int) -> jax.Array:
        return jnp.zeros_like(x, shape=(n_rows, x.shape[1]))

    def scatter() -> jax.Array:
        together = lambda: fold(add_at, zeros(n_out))
        if not long:
            return together()
        rows = sides(indices)[0]
        is_long = serial_sum_by(rows, jnp.ones_like(rows), n_out) > LONG
        apart = lambda: _with_long_rows(fold, zeros, is_long, len(values))
        return lax.cond(is_long.any(), apart, together)

    width = -(-len(values) // n_out)
    repays = len(values) * columns >= 1024 * ordering.SMALL
    if not (cpu and wide and repays and 1 < width <= 16):
        return scatter()
    rows = indices[:, int(transposed)].astype(np.uint32)
    short = (rows[:-width] != rows[width:]) | (rows[width:] >= n_out)
    even = (rows[:-1] <= rows[1:]).all() & short.all()
    gather = lambda: _even_rows(values, x, *sides(indices), n_out, width)
    return lax.cond(even, gather, scatter)


def _with_long_rows(
    fold: Callable[..., Any],
    zeros: Callable[[int], jax.Array],
    is_long: jax.Array,
    entries: int,
) -> jax.Array:
    """The product, with its long rows summed apart from the others, with more bits.

    Few rows can be long, so this takes far less memory than widening every row.
    """
    n_rows = len(is_long)
    most = min(n_rows, entries // LONG)
    places = jnp.where(is_long, jnp.cumsum(is_long, dtype=np.int32) - 1, most)
    long_rows = jnp.full_like(places, n_rows, shape=most)
    long_rows = long_rows.at[places].set(lax.iota(np.int32, n_rows), mode="drop")
    places = jnp.pad(places, (0, 1), constant_values=most)

    def add(
        totals: tuple[jax.Array, jax.Array], rows: jax.Array, terms: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        (y, z), at, terms = totals, take(places, rows), lax.optimization_barrier(terms)
        y = add_at(y, jnp.where(at < most, n_rows, rows), terms)
        return y, add_at(z, at, widen(terms))

    y, z = fold(add, (zeros(n_rows), widen(zeros(most))))
    return add_at(y, long_rows, narrow(z, y.dtype))


def _even_rows(
    values: jax.Array,
    x: jax.Array,
    rows: jax.Array,
    cols: jax.Array,
    n_rows: int,
    width: int,
) -> jax.Array:
    """The product for sorted rows of at most `width` entries, as in a stencil or mesh.

    Unlike a scatter, it writes each row of the result once.
    """
    starts = jnp.full_like(rows, len(rows), shape=n_rows)
    places = jnp.arange(len(rows), dtype=np.int32)
    starts = starts.at[rows].min(places, mode="drop", wrap_negative_indices=False)
    slots = starts[:, None] + jnp.arange(width, dtype=np.int32)
    own = take(rows, slots) == jnp.arange(n_rows, dtype=np.int32)[:, None]
    cols = jnp.where(own & (slots < len(rows)), take(cols, slots), np.uint32(len(x)))
    values, cols, x = lax.optimization_barrier((take(values, slots), cols, x))
    return add_up(
        [
            masked(cols[:, k, None] < len(x), values[:, k, None] * take(x, cols[:, k]))
            for k in range(width)
        ]
    )


def _row_sums(rows: jax.Array, terms: jax.Array, n_rows: int) -> jax.Array:
    if not n_rows <= len(terms) < MAX_INDEX // 2:
        return serial_sum_by(rows, terms, n_rows)
    # With two totals a row, neighbouring entries need not wait for each other's sum.
    turn = jnp.arange(len(terms), dtype=jnp.int32) & 1
    totals = serial_sum_by(2 * rows + turn, terms, 2 * n_rows)
    return lax.slice_in_dim(totals, 0, None, 2) + lax.slice_in_dim(totals, 1, None, 2)


def sample(y: jax.Array, x: jax.Array, indices: jax.Array, cpu: bool) -> jax.Array:
    """The elements of `y @ x.T` at these indices, and zero for padding."""

    def step(start: Start, length: int, out: jax.Array) -> jax.Array:
        tile = window(indices, start, length).astype(jnp.uint32)
        rows, cols = tile[:, 0], tile[:, 1]
        dots = (take(y, rows) * take(x, cols)).sum(axis=1, dtype=x.dtype)
        dots = masked((rows < len(y)) & (cols < len(x)), dots)
        return lax.dynamic_update_slice_in_dim(
            out, dots, start, 0, allow_negative_indices=False
        )

    out = jnp.zeros_like(x, shape=len(indices))
    if (columns := typical_columns(x)) == 1:
        return step(0, len(indices), out)
    wide = columns >= _WIDE
    return over_tiles(step, out, len(indices), columns, cpu=cpu, parallel=wide)
