"""The header and the numbers of a Matrix Market file.

`np.loadtxt` parses the numbers. scipy's reader is faster, but stops at the first
character that it does not expect, and so takes `2,5` for 2 and `1.5D+03` for 1.5.
"""

import bz2
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

_FIELDS = {
    "real": (["f8"], "a number"),
    "double": (["f8"], "a number"),
    "integer": (["i8"], "an integer"),
    "unsigned-integer": (["u8"], "an integer"),
    "complex": (["f8", "f8"], "a real and an imaginary part"),
    "pattern": ([], "no value"),
}
_SYMMETRIES = ["general", "symmetric", "skew-symmetric", "hermitian"]
_BANNER = r"%++[ \t]*+matrixmarket"

_BLOCK = 2**18
_SPARE_TEXT, _TEXT_PER_ENTRY = 2**25, 256
"""How many characters a file may have, so that endless comments are refused too."""


class Header(NamedTuple):
    """What the banner and the size line say."""

    layout: str
    field: str
    symmetry: str
    sizes: list[int]

    @property
    def entries(self) -> int:
        """How many lines of entries should follow."""
        rows, cols, *listed = self.sizes
        if listed or self.symmetry == "general":
            return listed[0] if listed else rows * cols
        return rows * (rows + (-1 if self.symmetry == "skew-symmetric" else 1)) // 2


@contextlib.contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """The file as a stream of text."""
    with path.open("rb") as file:
        unpack = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}.get(file.peek(2)[:2])
        try:
            content = unpack(file) if unpack else file
            encoding = json.detect_encoding(content.peek(4))
            with io.TextIOWrapper(content, encoding, errors="replace") as text:
                yield text
        except (EOFError, OSError, zlib.error) as error:
            if not unpack:
                raise
            raise ValueError(
                f"The compressed file is damaged or cut short ({error})."
            ) from None


class Reader:
    """Goes through a file once, counting its lines and its characters."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._allowance, self._lines = text, _SPARE_TEXT, 0
        self._unread = ""

    def header(self) -> Header:
        """Read up to the first entry."""
        line = self._next_line(rf"{_BANNER}|[^%\s]")
        if not (banner := re.match(rf"(?i)\s*{_BANNER}", line)):
            raise ValueError(
                "It does not start with a Matrix Market banner, such as "
                "`%%MatrixMarket matrix coordinate real general`. If it is an archive, "
                "unpack it, and give the .mtx file inside."
            )
        layout, field, symmetry = _banner(line[banner.end() :].lower().split())
        line = self._next_line(r"[^%\s]")
        sizes = [size.removeprefix("+") for size in line.partition("%")[0].split()]
        sparse = layout == "coordinate"
        if len(sizes) != (3 if sparse else 2) or not all(map(str.isdecimal, sizes)):
            found = _quoted(self._lines, line) if line else "The file ends"
            wanted = "rows, columns and entries" if sparse else "rows and columns"
            raise ValueError(f"{found}, where the numbers of {wanted} belong.")
        return Header(layout, field, symmetry, list(map(int, sizes)))

    def columns(self, header: Header) -> list[np.ndarray]:
        """The entries' rows and columns, if they are listed, and then their values."""
        claimed, held = header.entries, 0
        self._allowance += _TEXT_PER_ENTRY * claimed
        dtypes = [column.dtype for column in _parsed("", header)]
        # These grow in place. Joining a list of blocks would take twice the memory.
        buffers = [bytearray() for _ in dtypes]
        while block := self._read():
            try:
                columns = _parsed(block, header)
            except ValueError:
                self._blame_a_line(block, header)
                raise
            for buffer, column in zip(buffers, columns):
                buffer += column.tobytes()
            held += len(columns[0])
            if held > claimed:
                raise ValueError(
                    f"Its header claims {claimed:,} entries, but it holds {held:,} or "
                    "more. Correct the size line."
                )
        if held < claimed:
            raise ValueError(
                f"Its header claims {claimed:,} entries, but it holds {held:,}. It may "
                "be cut short."
            )
        return [np.frombuffer(*pair) for pair in zip(buffers, dtypes)]

    def _blame_a_line(self, block: str, header: Header) -> None:
        lines = block.split("\n")[:-1]
        for number, line in enumerate(lines, self._lines - len(lines) + 1):
            try:
                _parsed(line, header)
            except ValueError as error:
                raise ValueError(f"{_quoted(number, line)}, {error}") from None

    def _next_line(self, start: str) -> str:
        """Skip to the next line that starts with this pattern, if there is one."""
        while block := self._read():
            if found := re.search(rf"(?im)^[^\S\n]*+(?:{start}).*\n", block):
                self._unread = block[found.end() :]
                self._lines -= self._unread.count("\n")
                self._allowance += len(self._unread)
                return found[0]
        return ""

    def _read(self) -> str:
        """The next block of whole lines."""
        text, self._unread = self._unread, ""
        if not text:
            text = self._text.read(_BLOCK) + self._text.readline(_SPARE_TEXT)
        self._allowance -= len(text)
        if self._allowance < 0 or len(text) >= _SPARE_TEXT:
            raise ValueError(
                f"By line {self._lines + 1:,} it has far more text than its entries "
                f"need: the limit is {_TEXT_PER_ENTRY} characters for each, and "
                f"{_SPARE_TEXT:,} besides. Remove comments and blank space."
            )
        if text and not text.endswith("\n"):
            text = text.rstrip("\x1a") + "\n"  # DOS ends a file with Ctrl-Z.
        self._lines += text.count("\n")
        return text


def _parsed(text: str, header: Header) -> list[np.ndarray]:
    """The columns of some lines. An error's message goes on from a quoted line."""
    (kinds, wanted), n_indices = _FIELDS[header.field], 0
    if header.layout == "coordinate":
        kinds, wanted = ["i8", "i8", *kinds], f"a row, a column and {wanted}"
        n_indices = 2
    # Fortran writes an exponent with D, and a word processor has its own minus.
    text = re.sub("%.*", "", text).lower().replace("d", "e").replace("\u2212", "-")
    try:
        # `loadtxt` warns if it finds no line, so we put a line of zeros first.
        lines = io.StringIO("0 " * len(kinds) + "\n" + text)
        table = np.loadtxt(lines, [("", k) for k in kinds], comments=None, ndmin=1)[1:]
    except ValueError:
        raise ValueError(
            f"but an entry of a {header.field} matrix is {wanted}. Put spaces between, "
            "and write numbers like 1234.5, with a point and no commas."
        ) from None
    columns = [table[name] for name in table.dtype.names or ()]
    indices, parts = columns[:n_indices], columns[n_indices:]
    if any(((x < 1) | (x > size)).any() for x, size in zip(indices, header.sizes)):
        rows, cols = header.sizes[:2]
        raise ValueError(f"but indices run from 1 to {rows} and from 1 to {cols}.")
    if sum(np.count_nonzero(np.isinf(x)) for x in parts) > text.count("inf"):
        raise ValueError(
            "which does not fit in float64. Scale the matrix down, or write `inf` if "
            "that is meant."
        )
    values = np.stack(parts, axis=1) if parts else np.ones(len(table))
    values = values.view(complex) if header.field == "complex" else values
    return [*((x - 1).astype(np.int32) for x in indices), values.ravel()]


def _quoted(number: int, line: str) -> str:
    return f"Line {number} is {line.strip()[:80]!r}"


def _banner(words: list[str]) -> list[str]:
    """The layout, field and symmetry."""
    choices = [["matrix"], ["coordinate", "array"], [*_FIELDS], _SYMMETRIES]
    for word, allowed in zip([*words, *["nothing"] * 4], choices):
        if word not in allowed:
            raise ValueError(
                f"Its banner has {word!r} in place of: {', '.join(allowed)}."
            )
    if words[1:3] == ["array", "pattern"]:
        raise ValueError(
            "Its banner says `array pattern`, but a pattern needs coordinates."
        )
    return words[1:4]
