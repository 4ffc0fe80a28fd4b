"""Where a list of entries lies in an array, and how to sort and search such lists.

Everything here works alike on known indices, with NumPy, and on traced ones.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .arrays import MAX_INDEX, Index, Shape, behind_barrier, namespace, take
from .limit import check_bytes
from .sums import most_repeats, serial_sum_by


class Positions(NamedTuple):
    """One coordinate vector per axis. Those of entries not `valid` mean nothing."""

    coords: tuple[Index, ...]
    valid: Index
    shape: Shape

    @property
    def length(self) -> int:
        """The number of entries, valid or not."""
        return self.valid.shape[0]

    @property
    def is_known(self) -> bool:
        """Whether these positions are on the host."""
        return namespace(self.valid, *self.coords) is np

    def along(self, axes: Sequence[int]) -> "Positions":
        """The same entries with only these axes, in this order."""
        coords = tuple(self.coords[axis] for axis in axes)
        return Positions(coords, self.valid, tuple(self.shape[axis] for axis in axes))

    def pick(self, index: Index) -> "Positions":
        """The entries at these places in the list."""
        if self.is_known and namespace(index) is np:
            valid, *coords = (x[index] for x in (self.valid, *self.coords))
        else:
            valid, *coords = (
                take(behind_barrier(x), index) for x in (self.valid, *self.coords)
            )
        return Positions(tuple(coords), valid, self.shape)

    def inside(self) -> "Positions":
        """Invalidate the entries that lie outside `shape`."""
        valid = self.valid
        for coord, size in zip(self.coords, self.shape):
            valid = valid & (coord >= 0) & (coord < size)
        return self._replace(valid=valid)

    def flat(self) -> Index:
        """Row-major int32 offsets; the array's size for an invalid entry."""
        xp = namespace(self.valid, *self.coords)
        size = math.prod(self.shape)
        if size > MAX_INDEX:
            raise ValueError(
                f"Axes of lengths {self.shape} have {size:,} elements between them, "
                f"more than the {MAX_INDEX:,} that an int32 index can count. Work on "
                "slices of the array."
            )
        offset = xp.zeros(self.length, np.int32)
        for coord, length in zip(self.coords, self.shape):
            offset = offset * length + coord
        return xp.where(self.valid, offset, np.int32(size))

    def mask(self) -> Index:
        """For each element of the array, in row-major order, whether it is listed."""
        size = math.prod(self.shape)
        if self.is_known:
            return np.bincount(self.flat(), minlength=size)[:size] > 0
        return serial_sum_by(self.flat(), jnp.ones(self.length, bool), size)

    def matrix(self) -> Index:
        """A row of indices per entry. An invalid entry's row is `shape`."""
        xp = namespace(self.valid, *self.coords)
        if not self.shape:
            return xp.zeros((self.length, 0), np.int32)
        columns = [
            xp.where(self.valid, coord.astype(np.int32), np.int32(size))
            for coord, size in zip(self.coords, self.shape)
        ]
        return xp.stack(columns, axis=1)


def from_matrix(indices: Index, shape: Shape) -> Positions:
    """The positions in a matrix of indices; those out of range are invalid."""
    coords = tuple(indices[:, axis] for axis in range(len(shape)))
    return Positions(coords, np.ones(indices.shape[0], bool), shape).inside()


def everywhere(shape: Shape) -> Positions:
    """Every position of an array, in row-major order."""
    size = math.prod(shape)
    coords = np.indices(shape, np.int32).reshape(len(shape), size)
    return Positions(tuple(coords), np.ones(size, bool), shape)


def chain(parts: Sequence[Positions]) -> Positions:
    """Several lists of entries of one array, end to end."""
    xp = np if all(part.is_known for part in parts) else jnp
    columns = zip(*((part.valid, *part.coords) for part in parts))
    valid, *coords = (xp.concatenate(column) for column in columns)
    return Positions(tuple(coords), valid, parts[0].shape)


def host_key(positions: Positions) -> np.ndarray:
    """Exact row-major offsets of known positions; the array's size if invalid."""
    size = math.prod(positions.shape)
    dtype = np.int64 if size < 2**63 else object
    key = np.zeros(positions.length, dtype)
    for coord, length in zip(positions.coords, positions.shape):
        key *= length
        key += coord
    key[~positions.valid] = size
    return key


def host_sort(
    key: np.ndarray, *, overwrite: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Non-negative keys in ascending order, and the stable order that gives it."""
    if np.all(key[1:] >= key[:-1]):
        return key, np.arange(len(key), dtype=np.int32)
    bits = len(key).bit_length()
    if key.dtype == object or int(key.max()).bit_length() + bits > 63:
        order = np.argsort(key, kind="stable").astype(np.int32)
        return key[order], order
    # Sorting keys with their places packed in is several times faster than argsort.
    packed = key.astype(np.int64, copy=not overwrite)
    packed <<= bits
    order = np.arange(len(key), dtype=np.int32)
    packed |= order
    packed.sort()
    np.bitwise_and(packed, (1 << bits) - 1, out=order, casting="unsafe")
    packed >>= bits
    return packed, order


def _keys(positions: Positions) -> list[Index]:
    """As few int32 keys as order these positions, with the invalid ones last."""
    groups: list[list[int]] = [[]]
    for axis, size in enumerate(positions.shape):
        if math.prod(positions.along(groups[-1]).shape) * size > MAX_INDEX:
            groups.append([])
        groups[-1].append(axis)
    return [positions.along(group).flat() for group in groups]


def _precedes(a: Sequence[Index], b: Sequence[Index], or_equal: bool) -> Index:
    result = jnp.asarray(or_equal)
    for x, y in zip(reversed(a), reversed(b)):
        result = (x < y) | ((x == y) & result)
    return result


@jax.jit
def _traced_sort(keys: list[jax.Array]) -> list[jax.Array]:
    """The sorted keys, followed by the stable order that gives them."""
    order = jnp.zeros_like(keys[0]) + jnp.arange(len(keys[0]), dtype=np.int32)
    # XLA's sort is slow, and most matrices come sorted.
    ordered = _precedes([k[:-1] for k in keys], [k[1:] for k in keys], True).all()
    sort = lambda *columns: tuple(lax.sort(columns, num_keys=len(keys)))
    return list(lax.cond(ordered, lambda *columns: columns, sort, *keys, order))


@functools.partial(jax.jit, static_argnames="right")
def _traced_search(
    table: list[jax.Array], queries: list[jax.Array], right: bool
) -> jax.Array:
    """`searchsorted`, for keys that span several arrays."""
    length = len(table[0])
    bits = length.bit_length()

    def step(i: jax.Array, count: jax.Array) -> jax.Array:
        more = count + (np.int32(1) << (bits - 1 - i).astype(np.int32))
        probe = [take(column, more - 1) for column in table]
        return jnp.where(
            (more <= length) & _precedes(probe, queries, right), more, count
        )

    # Built from both operands, so that it varies as they do under `shard_map`.
    start = jnp.zeros_like(queries[0]) + jnp.zeros_like(table[0], shape=())
    return lax.fori_loop(0, bits, step, start)


def sorted_order(positions: Positions) -> Index:
    """The stable order that sorts these entries, with the invalid ones last."""
    if positions.is_known:
        return host_sort(host_key(positions))[1]
    return _traced_sort(_keys(positions))[-1]


def _matches(table: Positions, queries: Positions) -> tuple[Index, Index, Index]:
    """The table's sorted order, and each query's first match in it and their count."""
    if table.is_known and queries.is_known:
        keys, order = host_sort(host_key(table))
        # A search for sorted queries stays in cache.
        wanted, places = host_sort(host_key(queries))
        start, stop = np.empty((2, queries.length), np.int32)
        start[places] = np.searchsorted(keys, wanted, "left")
        stop[places] = np.searchsorted(keys, wanted, "right")
        return order, start, np.where(queries.valid, stop - start, 0)
    if table.is_known:
        order = host_sort(host_key(table))[1]
        keys = [behind_barrier(key[order]) for key in _keys(table)]
        order = behind_barrier(order)
    else:
        *keys, order = _traced_sort(_keys(table))
    wanted = [behind_barrier(key) for key in _keys(queries)]
    start, stop = (_traced_search(keys, wanted, right) for right in (False, True))
    return order, start, jnp.where(queries.valid, stop - start, 0)


def find(table: Positions, queries: Positions) -> Index:
    """For each query, the first table entry at its position, or the table's length."""
    if not table.length or not queries.length:
        return np.full(queries.length, table.length, np.int32)
    order, start, count = _matches(table, queries)
    xp = namespace(start)
    first = order[xp.minimum(start, table.length - 1)]
    return xp.where(count > 0, first, np.int32(table.length))


def leaders(positions: Positions) -> Index:
    """`find(positions, positions)`: the first of each entry's duplicates."""
    if positions.is_known or not positions.length:
        return find(positions, positions)
    return _traced_leaders(_keys(positions), positions.valid)


@jax.jit
def _traced_leaders(keys: list[jax.Array], valid: jax.Array) -> jax.Array:
    *keys, order = _traced_sort(keys)
    new = _precedes([k[:-1] for k in keys], [k[1:] for k in keys], False)
    places = jnp.arange(len(order), dtype=np.int32)
    starts = lax.cummax(jnp.where(jnp.pad(new, (1, 0)), places, 0))
    first = jnp.zeros_like(order).at[order].set(take(order, starts))
    return jnp.where(valid, first, len(order))


def pairs(
    a: Positions, b: Positions, most_per_a: int, most_per_b: int
) -> tuple[Index, Index, Index]:
    """Every pair of an entry of `a` and an entry of `b` at the same position.

    Args:
        a: Positions, which may repeat.
        b: Positions in an array of the same shape.
        most_per_a: How many entries of `b` can lie at one position.
        most_per_b: The same for `a`. If any positions are traced, the pairs cannot be
            counted, and these two bounds set the length of the results.

    Returns:
        Each pair's place in `a`, its place in `b`, and whether it is valid.
    """
    if a.is_known and b.is_known:
        order, start, count = _matches(b, a)
        total = int(count.sum(dtype=np.int64))
        _check_pairs(total, "form", "Work on slices of the array")
        in_a = np.repeat(np.arange(a.length, dtype=np.int32), count)
        shift = (start - (np.cumsum(count) - count)).astype(np.int32)
        in_b = order[np.arange(total, dtype=np.int32) + shift[in_a]]
        return in_a, in_b, np.ones(total, bool)

    total = min(
        a.length * min(most_per_a, _most_repeats(b)),
        b.length * min(most_per_b, _most_repeats(a)),
    )
    _check_pairs(
        total,
        "make room, since the indices are traced, for up to",
        "Call `.plan()` on the operands outside `jit` to get exactly the needed ones",
    )
    if not total:
        return np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, bool)
    order, start, count = _matches(b, a)
    stop = jnp.cumsum(count, dtype=np.int32)
    places = jnp.arange(total, dtype=np.int32)
    in_a = _traced_search([stop], [places], True)
    in_b = take(order, places + take(start - (stop - count), in_a))
    return in_a, in_b, places < stop[-1]


def _most_repeats(positions: Positions) -> int:
    if not positions.is_known:
        return positions.length
    return most_repeats(host_key(positions)[positions.valid])


def _check_pairs(total: int, verb: str, remedy: str) -> None:
    action = f"{verb} {total:,} pairs of sparse entries"
    check_bytes(12 * total, action, remedy)
    if total > MAX_INDEX:
        raise ValueError(f"Cannot {action}: int32 cannot count them. {remedy}.")
