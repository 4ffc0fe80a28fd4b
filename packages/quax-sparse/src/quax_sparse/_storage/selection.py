"""Keeping some of an array's entries: a batch of rows, or those that are not zero."""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._index.arrays import (
    MAX_INDEX,
    Index,
    add_at,
    is_traced,
    masked,
    namespace,
    on_device,
    on_host,
    padding_row,
    raise_if,
    take,
)
from .._index.limit import check_bytes
from .._index.positions import Positions, sorted_order
from .._index.sums import serial_sum_by, spread
from .assembly import GatherPlan, Route
from .construction import Numbers, as_array, check_counts, narrowed
from .storage import Storage, listed, remembered


class _RowIndex(NamedTuple):
    """An array's entries in order of their rows, as in the CSR format.

    Attributes:
        starts: Where each row's entries begin, and then where the last row's end.
        places: Each entry's place among the stored values.
        others: Each entry's coordinates on the other axes.
        longest: The most entries in a row; `None` if the indices are traced.
    """

    starts: Index
    places: Index
    others: tuple[Index, ...]
    longest: int | None

    @staticmethod
    def of(entries: Positions) -> "_RowIndex":
        rows, n_rows = entries.along([0]), entries.shape[0]
        places = sorted_order(rows)
        if entries.is_known:
            counts = np.bincount(rows.flat(), minlength=n_rows)[:n_rows]
            longest = int(counts.max(initial=0))
        else:
            counts = serial_sum_by(rows.flat(), jnp.ones(rows.length, np.int32), n_rows)
            longest = None
        xp = namespace(counts)
        starts = xp.pad(xp.cumsum(counts, dtype=np.int32), (1, 0))
        return _RowIndex(starts, places, entries.pick(places).coords[1:], longest)


def take_rows(array: Storage, rows: Numbers, nse: int | None) -> Storage:
    """The storage of `BCOO.take_rows`."""
    rows = _checked_rows(array, rows)
    check_counts(0, nse, 0, 0)
    index = remembered([array], "rows", lambda: _RowIndex.of(array.positions()))
    most = None if index.longest is None else len(rows) * index.longest
    if most is not None and not is_traced(rows):
        most = int((index.starts[rows + 1] - index.starts[rows]).sum(dtype=np.int64))
        if nse is not None and nse < most:
            raise ValueError(
                f"nse={nse} is too small: these rows have {most:,} entries. Raise it, "
                "or leave it out."
            )
    nse = most if nse is None else operator.index(nse)
    if nse is None:
        raise TypeError(
            "`take_rows` cannot count the entries, since the indices are traced. "
            "Give it `nse`, the most that the rows can have, or `plan()` the array."
        )
    shape = (len(rows), *array.shape[1:])
    check_bytes(
        nse * (array.data.dtype.itemsize + 4 * len(shape)),
        f"make room for {nse:,} entries in {len(rows):,} rows",
        "Give `take_rows` a smaller `nse`",
    )
    if not len(rows) or not array.data.size:
        padding = on_device(np.tile(np.array(shape, np.int32), (nse, 1)))
        return Storage(jnp.zeros(nse, array.data.dtype), padding, None, shape)

    firsts = take(index.starts, rows)
    counts = take(index.starts, rows + 1) - firsts
    stops = jnp.cumsum(counts, dtype=np.int32)
    if most is None or nse < most:
        # A total that overflows turns negative on its way.
        stops = raise_if(
            stops,
            (stops.astype(np.uint32) > min(nse, MAX_INDEX)).any(),
            f"nse={nse} is too small for the rows given to `take_rows`. Raise it.",
        )
    # A slot belongs to the row that comes after all those that have stopped by then.
    ends = add_at(jnp.zeros_like(stops, shape=nse), stops, jnp.ones_like(stops))
    owners = lax.cumsum(ends)
    found = jnp.arange(nse, dtype=np.int32) + take(firsts - (stops - counts), owners)
    coords = (owners, *(take(coord, found) for coord in index.others))
    positions = Positions(coords, owners < len(rows), shape)
    data = spread(array.data.reshape(-1), take(index.places, found))
    return listed(masked(positions.valid, data), positions)


def _checked_rows(array: Storage, rows: Numbers) -> Index:
    """Row numbers as int32, with the negative ones counted from the end."""
    if not array.shape:
        raise ValueError("A sparse scalar has no rows to take.")
    rows, n_rows = on_host(as_array(rows)), array.shape[0]
    if rows.ndim != 1 or (rows.size and not jnp.issubdtype(rows.dtype, jnp.integer)):
        raise TypeError(
            f"`take_rows` needs a vector of row numbers, not {rows.dtype.name}"
            f"{list(rows.shape)}. For a mask, use `np.flatnonzero(mask)`."
        )
    if is_traced(rows):
        rows = narrowed(rows)
        outside = ((rows < -n_rows) | (rows >= n_rows)).any()
        rows = raise_if(rows, outside, f"A row is out of range for {n_rows:,} rows.")
    elif (outside := (rows < -n_rows) | (rows >= n_rows)).any():
        raise IndexError(f"Row {rows[outside][0]} is out of range for {n_rows:,} rows.")
    rows = rows.astype(np.int32)
    return namespace(rows).where(rows < 0, rows + n_rows, rows)


def eliminate_zeros(array: Storage) -> Storage:
    """The storage of `BCOO.eliminate_zeros`."""
    data, live = array.merged()
    data = masked(live, data)
    if array.pattern is not None and not is_traced(data):
        nonzero = np.asarray(data).ravel() != 0
        gathers = GatherPlan(Route(array.positions()._replace(valid=nonzero)))
        return gathers.apply_on_host([np.asarray(data).ravel()])
    array = array.holding(data).unplanned()
    if not array.sparse_shape:
        array = array.flattened()
    axis, data = array.n_batch, array.data
    nonzero = (data != 0).any(axis=tuple(range(axis + 1, data.ndim)))
    padding = padding_row(array.sparse_shape, nonzero.ndim + 1)
    assert array.indices is not None
    indices = jnp.where(nonzero[..., None], array.indices, padding)
    if is_traced(data, indices):
        return array._replace(indices=indices)
    nse = np.asarray(nonzero).sum(axis=-1).max(initial=0)
    order = np.argsort(~np.asarray(nonzero), axis=-1, kind="stable")[..., :nse]

    def kept(leaf: jax.Array) -> jax.Array:
        places = order.reshape(order.shape + (1,) * (leaf.ndim - order.ndim))
        return on_device(np.take_along_axis(np.asarray(leaf), places, axis))

    return array._replace(data=kept(data), indices=kept(indices))
