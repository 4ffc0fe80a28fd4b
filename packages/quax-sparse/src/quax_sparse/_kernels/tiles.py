"""Going through a long list in tiles, to keep temporaries small."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")
Start = jax.Array | int


def typical_columns(x: jax.Array) -> int:
    """The number of columns to tune a kernel for. In `jax.export` it may be unknown."""
    return x.shape[1] if type(x.shape[1]) is int else 16


def over_tiles(
    step: Callable[[Start, int, T], T],
    state: T,
    length: int,
    columns: int,
    *,
    cpu: bool,
    parallel: bool,
) -> T:
    """Fold `step(start, length, state)` over the tiles of a list.

    Args:
        step: Takes one tile.
        state: What the first step is given.
        length: Of the list.
        columns: How many numbers a step makes of each item.
        cpu: Whether a tile should stay in cache.
        parallel: Whether an item is enough work to share a tile among a CPU's cores.
    """
    tile = 2**24 // columns
    if cpu:
        tile = min(2**13, 2**17 // columns) * (4 if parallel else 1)
    tile = max(16, tile)
    whole, left = divmod(length, tile)
    if whole < 2:
        return step(0, length, state)

    def body(i: jax.Array, state: T) -> T:
        if cpu and parallel:
            # XLA compiles a loop to one serial kernel, unless it holds a sort.
            i = lax.sort(jnp.stack([i, i + 1]))[0]
        return step(i * tile, tile, state)

    state = lax.fori_loop(0, whole, body, state)
    return step(whole * tile, left, state) if left else state


def window(x: jax.Array, start: Start, length: int) -> jax.Array:
    """`x[start : start + length]`."""
    return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)
