"""Reading a Matrix Market file."""

import os
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from ..._bcoo import BCOO, wrap
from ..._storage.assembly import check_shape
from ..._storage.conversion import from_columns
from .text import Header, Reader, opened

_MIRRORS = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conj,
}


def read_matrix_market(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    max_entries: int = 100_000_000,
) -> BCOO:
    """Read a Matrix Market file, which may be compressed with gzip or bzip2.

    A symmetric matrix gets both of its triangles, a pattern gets ones, duplicates
    are summed and explicit zeros are kept. The text may be UTF-8 or UTF-16, with
    comments anywhere and Fortran's `1.5D+03`. So that a small compressed file cannot
    exhaust the memory, it may have 256 characters for each entry, and 2²⁵ besides.

    Args:
        path: The file.
        dtype: By default the file's kind of number, in 32 bits unless JAX has 64
            enabled. A value that does not fit is an error.
        max_entries: A file that lists more is refused before any is read. Reading
            takes about 30 bytes for each, or 60 if it is mirrored.

    Raises:
        ValueError: If the file is malformed or too large, holds more or fewer entries
            than its header says, or is symmetric and lists an entry in both triangles.
    """
    try:
        with opened(Path(path)) as text:
            reader = Reader(text)
            header = reader.header()
            _check_header(header, max_entries)
            columns = reader.columns(header)
        if header.layout == "array":
            columns = _placed(columns.pop(), header)
        if header.symmetry != "general":
            columns = _mirrored(header, *columns)
        return wrap(from_columns(columns, tuple(header.sizes[:2]), dtype))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Cannot read {os.fspath(path)}: {error}") from None


def _check_header(header: Header, max_entries: int) -> None:
    rows, cols = header.sizes[:2]
    check_shape((rows, cols))
    if header.symmetry != "general" and rows != cols:
        raise ValueError(
            f"A {header.symmetry} matrix is square, but this is {rows} by {cols}."
        )
    if header.entries > max_entries:
        raise ValueError(
            f"Its header claims {header.entries:,} entries, and the limit is "
            f"{max_entries:,}. If the size line is right and there is memory for them, "
            "at about 30 bytes each, raise `max_entries`."
        )


def _placed(values: np.ndarray, header: Header) -> list[np.ndarray]:
    """The non-zeros of the array layout, which lists column after column."""
    places, size = np.flatnonzero(values), header.sizes[0]
    if header.symmetry == "general":
        cols, rows = np.divmod(places, size)
    else:
        # Only the lower triangle is there, so each column is one shorter than the last.
        longest = size - 1 if header.symmetry == "skew-symmetric" else size
        stops = np.cumsum(np.arange(longest, 0, -1))
        cols = np.searchsorted(stops, places, "right")
        rows = size - (stops[cols] - places)
    return [rows, cols, values[places]]


def _mirrored(
    header: Header, rows: np.ndarray, cols: np.ndarray, data: np.ndarray
) -> list[np.ndarray]:
    """A matrix that was given by one triangle, with the other filled in."""
    symmetry, size = header.symmetry, header.sizes[0]
    lower, upper, off = rows > cols, rows < cols, rows != cols
    if lower.any() and upper.any():
        pair = np.minimum(rows, cols).astype(np.int64) * size + np.maximum(rows, cols)
        if len(twice := np.intersect1d(pair[lower], pair[upper])):
            i, j = (int(k) + 1 for k in divmod(twice[0], size))
            raise ValueError(
                f"It is {symmetry}, so should list one triangle, but has both "
                f"({i}, {j}) and ({j}, {i}). If it lists every entry, put `general` in "
                "its banner."
            )
    if symmetry == "skew-symmetric" and data[~off].any():
        raise ValueError("It is skew-symmetric, but has a non-zero diagonal entry.")
    if symmetry == "skew-symmetric" and data.dtype.kind == "u" and data.any():
        raise ValueError("It is skew-symmetric, so not unsigned. Call it `integer`.")
    mirror = _MIRRORS[symmetry](data[off])
    return [np.r_[rows, cols[off]], np.r_[cols, rows[off]], np.r_[data, mirror]]
