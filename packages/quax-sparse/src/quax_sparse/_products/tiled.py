"""Kernels for entries in any order. They go tile by tile, to keep temporaries small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import MAX_INDEX, add_at, masked, sum_by, take


def _over_tiles(
    step: Callable[..., jax.Array], state: jax.Array, entries: int, tile: int
) -> jax.Array:
    """Fold `step(start, length, state)` over the tiles of a list."""
    whole, left = divmod(entries, tile)
    if whole < 2:
        return step(0, entries, state)
    state = lax.fori_loop(0, whole, lambda i, s: step(i * tile, tile, s), state)
    return step(whole * tile, left, state) if left else state


def _tile(columns: int, cached: bool) -> int:
    """Entries per tile: on a CPU, few enough that their terms stay in cache."""
    if cached:
        return max(16, min(2**13, 2**17 // columns))
    return max(16, 2**24 // columns)


def _window(x: jax.Array, start: jax.Array | int, length: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)


def multiply(
    values: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    n_out: int,
    transposed: bool,
    cached: bool,
) -> jax.Array:
    """The matrix of these entries, or its transpose, times the matrix `x`."""

    def sides(pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Rows and columns, with the row of padding just out of range."""
        pairs = pairs.astype(jnp.uint32)
        rows, cols = pairs[:, int(transposed)], pairs[:, int(not transposed)]
        inside = (rows < n_out) & (cols < len(x))
        return jnp.where(inside, rows.astype(jnp.int32), n_out), cols

    if x.shape[1] == 1:
        rows, cols = sides(indices)
        return _row_sums(rows, values * take(x[:, 0], cols), n_out)[:, None]

    def step(start: jax.Array | int, length: int, y: jax.Array) -> jax.Array:
        rows, cols = sides(_window(indices, start, length))
        return add_at(y, rows, _window(values, start, length)[:, None] * take(x, cols))

    y = jnp.zeros_like(x, shape=(n_out, x.shape[1]))
    return _over_tiles(step, y, len(values), _tile(x.shape[1], cached))


def _row_sums(rows: jax.Array, terms: jax.Array, n_rows: int) -> jax.Array:
    if not n_rows <= len(terms) < MAX_INDEX // 2:
        return sum_by(rows, terms, n_rows)
    # With two totals a row, neighbouring entries need not wait for each other's sum.
    turn = jnp.arange(len(terms), dtype=jnp.int32) & 1
    totals = sum_by(2 * rows + turn, terms, 2 * n_rows)
    return lax.slice_in_dim(totals, 0, None, 2) + lax.slice_in_dim(totals, 1, None, 2)


def sample(y: jax.Array, x: jax.Array, indices: jax.Array, cached: bool) -> jax.Array:
    """The elements of `y @ x.T` at these indices, and zero for padding."""

    def step(start: jax.Array | int, length: int, out: jax.Array) -> jax.Array:
        tile = _window(indices, start, length).astype(jnp.uint32)
        rows, cols = tile[:, 0], tile[:, 1]
        dots = (take(y, rows) * take(x, cols)).sum(axis=1, dtype=x.dtype)
        dots = masked((rows < len(y)) & (cols < len(x)), dots)
        return lax.dynamic_update_slice_in_dim(
            out, dots, start, 0, allow_negative_indices=False
        )

    out = jnp.zeros_like(x, shape=len(indices))
    tile = len(indices) if x.shape[1] == 1 else _tile(x.shape[1], cached)
    return _over_tiles(step, out, len(indices), tile)
