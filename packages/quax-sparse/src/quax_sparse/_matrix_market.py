"""Matrix Market files, through scipy.

scipy's reader stops at the first character that it does not expect, so it takes
`2,5` for 2 and `1.5D+03` for 1.5. Every line is checked, and tidied, before it.
"""

import bz2
import codecs
import gzip
import io
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from jax.typing import DTypeLike

from ._assembly import check_shape
from ._bcoo import BCOO
from ._conversion import to_coo
from ._storage import unwrap

_INDEX = rb"\+?+\d++"
_INTEGER = rb"[+-]?+\d++"
_REAL = rb"[+-]?+(?:(?:\d++\.?+\d*+|\.\d++)(?:[ed][+-]?+\d++)?+|inf(?:inity)?+|nan)"
_FIELDS = {
    "real": ([_REAL], "a number"),
    "double": ([_REAL], "a number"),
    "integer": ([_INTEGER], "an integer"),
    "unsigned-integer": ([_INDEX], "an integer"),
    "complex": ([_REAL, _REAL], "a real and an imaginary part"),
    "pattern": ([], "no value"),
}
_MIRRORS = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conj,
}
_IGNORED = rb"(?:[ \t]*+(?:%[^\n]*+)?+\n)*+"
_SPELLINGS = {"\r\n": "\n", "\r": "\n", "\u00a0": " ", "\u202f": " ", "\u2212": "-"}


def read_matrix_market(
    path: str | os.PathLike[str], *, dtype: DTypeLike | None = None
) -> BCOO:
    """Read a Matrix Market file, which may be compressed with gzip or bzip2.

    A symmetric matrix gets both of its triangles, a pattern gets ones, duplicates
    are summed and explicit zeros are kept.

    Args:
        path: The file.
        dtype: By default the file's kind of number, in 32 bits unless JAX has 64
            enabled. A value that does not fit is an error.

    Raises:
        ValueError: If the file is malformed, or holds more or fewer entries than its
            header says. The message names the file and the line.
    """
    content = Path(path).read_bytes()
    try:
        return BCOO.from_scipy(_parse(_as_text(content)), dtype=dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Cannot read {os.fspath(path)}: {error}") from None


def _as_text(content: bytes) -> bytes:
    """The lines of a file in lower-case UTF-8, each ending in a line feed."""
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        elif content.startswith(b"BZh"):
            content = bz2.decompress(content)
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise ValueError(
            f"The compressed file is damaged or cut short ({error})."
        ) from None
    if content.startswith(b"PK\x03\x04") or content[257:262] == b"ustar":
        raise ValueError("It is an archive. Unpack it, and give the .mtx file inside.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16").encode()
    content = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a").lower()
    for old, new in _SPELLINGS.items():
        content = content.replace(old.encode(), new.encode())
    return content + b"\n"


def _parse(text: bytes) -> Any:
    layout, field, symmetry, start = _banner(text)
    sparse = layout == "coordinate"
    sizes, start = _sizes(text, start, 3 if sparse else 2)
    shape = rows, cols = sizes[0], sizes[1]
    check_shape(shape)
    if symmetry != "general" and rows != cols:
        raise ValueError(
            f"A {symmetry} matrix is square, but this is {rows} by {cols}."
        )
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    claimed = sizes[2] if sparse else rows * cols if symmetry == "general" else triangle

    body = _entries(text, start, sparse, field)
    # scipy would allocate what the header claims before it read a line.
    if (held := body.count(b"\n")) != claimed:
        raise ValueError(
            f"Its header claims {claimed:,} entries, but it holds {held:,}. "
            + ("It may be cut short." if held < claimed else "Correct the size line.")
        )
    if not held:
        dtype = {"complex": complex, "integer": int}.get(field, float)
        return scipy.sparse.coo_array(shape, dtype=dtype)
    banner = (
        f"%%MatrixMarket matrix {layout} {field} {'general' if sparse else symmetry}"
    )
    header = f"{banner}\n{' '.join(map(str, sizes))}\n".encode()
    try:
        matrix = scipy.io.mmread(io.BytesIO(header + body), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise ValueError(_relocated(str(error), text, start, shape)) from None
    matrix = scipy.sparse.coo_array(matrix)
    return _mirrored(matrix, symmetry) if sparse and symmetry != "general" else matrix


def _banner(text: bytes) -> tuple[str, str, str, int]:
    """The layout, field and symmetry, and where the next line starts."""
    pattern = rb"^[ \t]*%%?[ \t]*matrixmarket[ \t]+([^\n]*)\n"
    found = re.search(pattern, text[:65536], re.MULTILINE)
    if found is None or not re.fullmatch(_IGNORED, text[: found.start()]):
        raise ValueError(
            "It does not start with a Matrix Market banner, such as "
            "`%%MatrixMarket matrix coordinate real general`."
        )
    words = found[1].decode(errors="replace").split()
    choices = [["matrix"], ["coordinate", "array"], [*_FIELDS], ["general", *_MIRRORS]]
    for word, allowed in zip([*words, *["nothing"] * 4], choices):
        if word not in allowed:
            raise ValueError(
                f"Its banner has {word!r} in place of: {', '.join(allowed)}."
            )
    if words[1:3] == ["array", "pattern"]:
        raise ValueError(
            "Its banner says `array pattern`, but a pattern needs coordinates."
        )
    return words[1], words[2], words[3], found.end()


def _skip(pattern: bytes, text: bytes, start: int) -> int:
    """Where a pattern that may match nothing stops."""
    found = re.compile(pattern).match(text, start)
    assert found is not None
    return found.end()


def _line(items: list[bytes]) -> bytes:
    return rb"[ \t]*+" + rb"[ \t]++".join(items) + rb"[ \t]*+(?:%[^\n]*+)?+\n"


def _quoted(text: bytes, start: int) -> str:
    if start >= len(text):
        return "The file ends"
    number = text.count(b"\n", 0, start) + 1
    content = text[start : text.index(b"\n", start)].decode(errors="replace").strip()
    return f"Line {number} is {content[:80]!r}"


def _sizes(text: bytes, start: int, count: int) -> tuple[list[int], int]:
    start = _skip(_IGNORED, text, start)
    found = re.compile(_line([b"(%b)" % _INDEX] * count)).match(text, start)
    if found is None:
        wanted = "rows, columns and entries" if count == 3 else "rows and columns"
        raise ValueError(
            f"{_quoted(text, start)}, where the numbers of {wanted} belong."
        )
    return list(map(int, found.groups())), found.end()


def _entries(text: bytes, start: int, sparse: bool, field: str) -> bytes:
    """The rest of the file, checked, as one entry a line in scipy's spelling."""
    values, wanted = _FIELDS[field]
    line = _line([_INDEX, _INDEX] * sparse + values)
    stop = _skip(b"%b(?:%b%b)*+" % (_IGNORED, line, _IGNORED), text, start)
    if stop < len(text):
        raise ValueError(
            f"{_quoted(text, stop)}, but an entry of a {field} matrix is "
            f"{'a row, a column and ' * sparse}{wanted}. Put spaces between, and "
            "write numbers like 1234.5, with a point and no commas."
        )
    body = text[start - 1 :]
    if b"%" in body:
        body = re.sub(rb"%[^\n]*", b"", body)
    body = re.sub(rb"\n[ \t\n]*\n", b"\n", body)
    return body[1:].translate(bytes.maketrans(b"d", b"e"), delete=b"+")


def _relocated(message: str, text: bytes, start: int, shape: tuple[int, int]) -> str:
    """scipy's complaint about the tidied text, told of the user's own line."""
    if (found := re.match(r"Line (\d+): (.*)", message)) is None:
        return message
    entries = re.compile(rb"^[ \t]*[^ \t%\n]", re.MULTILINE).finditer(text, start)
    for number, entry in enumerate(entries, 3):
        if number == int(found[1]):
            hint = f" Indices run from 1 to {shape[0]} and from 1 to {shape[1]}."
            reason = found[2].rstrip(".")
            return (
                f"{_quoted(text, entry.start())}: {reason}.{hint * ('index' in reason)}"
            )
    return message


def _mirrored(matrix: Any, symmetry: str) -> Any:
    """A matrix that was given by one triangle, with the other filled in."""
    (rows, cols), data, size = matrix.coords, matrix.data, matrix.shape[0]
    off = rows != cols
    pair = np.minimum(rows, cols).astype(np.int64) * size + np.maximum(rows, cols)
    if len(twice := np.intersect1d(pair[rows > cols], pair[rows < cols])):
        i, j = (int(k) + 1 for k in divmod(twice[0], size))
        raise ValueError(
            f"It is {symmetry}, so should list one triangle, but has both ({i}, {j}) "
            f"and ({j}, {i}). If it lists every entry, put `general` in its banner."
        )
    if symmetry == "skew-symmetric" and data[~off].any():
        raise ValueError("It is skew-symmetric, but has a non-zero diagonal entry.")
    coords = np.r_[rows, cols[off]], np.r_[cols, rows[off]]
    data = np.r_[data, _MIRRORS[symmetry](data[off])]
    return scipy.sparse.coo_array((data, coords), shape=matrix.shape)


def write_matrix_market(path: str | os.PathLike[str], a: BCOO) -> None:
    """Write a matrix in coordinate form, with enough digits to read it back exactly.

    A name that ends in `.gz` or `.bz2` is compressed. A file that is already there
    is replaced only once the new one is complete.
    """
    if not isinstance(a, BCOO):
        raise TypeError(
            f"`write_matrix_market(path, a)` needs a BCOO, not {type(a).__name__}. "
            "Convert it with `BCOO.from_dense` or `BCOO.from_scipy`."
        )
    if a.ndim != 2:
        raise ValueError(
            f"Matrix Market holds matrices, not the shape {a.shape}. Reshape it."
        )
    matrix = to_coo(unwrap(a))
    kind = matrix.dtype.kind
    if kind in "biu" and matrix.dtype != np.uint64:
        matrix = matrix.astype(np.int64)
    text = io.BytesIO()
    field = {"f": "real", "c": "complex"}.get(kind) if not matrix.nnz else None
    scipy.io.mmwrite(text, matrix, field=field, symmetry="general")
    target = Path(path).resolve()
    compress = {".gz": gzip.compress, ".bz2": bz2.compress}.get(
        Path(path).suffix.lower(), bytes
    )
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: there is no folder {target.parent}."
        )
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(compress(text.getvalue()))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
