"""Checking the text of a Matrix Market file on its way to scipy.

scipy's parser stops at the first character that it does not expect, so it takes `2,5`
for 2 and `1.5D+03` for 1.5. Matching every line against a pattern would cost ten times
the parsing. But with each run of digits written as 0, a block of lines has only a few
different forms, and those are all that we match.
"""

import bz2
import codecs
import collections
import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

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
_SYMMETRIES = ["general", "symmetric", "skew-symmetric", "hermitian"]
_IGNORED = rb"(?:[ \t\n]*\n|[ \t]*+%[^\n]*+\n)*+"
_BANNER = rb"(?:[ \t]*+(?:%[^\n]*+)?+\n)*?[ \t]*%%?[ \t]*matrixmarket[ \t]+([^\n]*)\n"
_TYPESET = {"\u00a0": " ", "\u202f": " ", "\u2212": "-"}
_DIGITS = bytes([*range(48, 58), *range(128 + 48, 128 + 58)])
_TO_SCIPY = bytes.maketrans(b"dD", b"ee")

_BLOCK = 2**18
_SPARE_TEXT, _TEXT_PER_ENTRY = 2**25, 256
"""How many characters a file may have, so that endless comments are refused too."""


class Header(NamedTuple):
    """What the banner and the size line say, and the number of the latter."""

    layout: str
    field: str
    symmetry: str
    sizes: list[int]
    line: int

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
            wide = content.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            encoding = "utf-16" if wide else "utf-8-sig"
            with io.TextIOWrapper(content, encoding, errors="replace") as text:
                yield text
        except (EOFError, OSError, zlib.error) as error:
            if not unpack:
                raise
            raise ValueError(
                f"The compressed file is damaged or cut short ({error})."
            ) from None


def quoted(number: int, line: str) -> str:
    """The start of a complaint about a line."""
    return f"Line {number} is {line.strip()[:80]!r}"


class Reader:
    """Goes through a file once, in blocks of whole lines."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._allowance = text, _SPARE_TEXT
        self._block, self._line = b"", 1
        """The lines that are still to be checked, and the first one's number."""
        self.infinities = 0
        """How many have been spelled out. scipy also reads `1e400` as one."""

    def header(self) -> Header:
        """Read up to the first entry."""
        self._read()
        if (found := self._match(_BANNER)) is None:
            raise ValueError(
                "It is an archive. Unpack it, and give the .mtx file inside."
                if self._block.startswith(b"PK\x03\x04")
                or self._block[257:262] == b"ustar"
                else "It does not start with a Matrix Market banner, such as "
                "`%%MatrixMarket matrix coordinate real general`."
            )
        layout, field, symmetry = _banner(found[1].decode().lower().split())
        while self._match(_IGNORED) and not self._block and self._read():
            pass
        sparse = layout == "coordinate"
        if (found := self._match(_line([b"(%b)" % _INDEX] * (2 + sparse)))) is None:
            wanted = "rows, columns and entries" if sparse else "rows and columns"
            raise ValueError(f"{self._quoted()}, where the numbers of {wanted} belong.")
        sizes = list(map(int, found.groups()))
        return Header(layout, field, symmetry, sizes, self._line - 1)

    def body(self, header: Header) -> Iterator[bytes]:
        """The remaining lines, checked and in scipy's spelling. None is left out."""
        claimed, held = header.entries, 0
        self._allowance += _TEXT_PER_ENTRY * claimed
        while self._block or self._read():
            block, lines, entries = self._checked(header)
            if (held := held + entries) > claimed:
                raise ValueError(
                    f"Its header claims {claimed:,} entries, but it holds {held:,} or "
                    "more. Correct the size line."
                )
            self._block, self._line = b"", self._line + lines
            yield block
        if held < claimed:
            raise ValueError(
                f"Its header claims {claimed:,} entries, but it holds {held:,}. It may "
                "be cut short."
            )

    def _checked(self, header: Header) -> tuple[bytes, int, int]:
        """The block as scipy needs it, and its numbers of lines and of entries."""
        (values, wanted), sparse = _FIELDS[header.field], header.layout == "coordinate"
        line = _line([_INDEX, _INDEX] * sparse + values)
        pattern = b"(?:%b|%b)*+" % (line, _IGNORED)
        block = self._block
        if b"%" in block:
            block = re.sub(rb"%[^\n]*", b"", block)
        forms = _forms(block) if block.isascii() else {b"?": 1}
        sample = b"".join(forms).lower()
        if not re.fullmatch(pattern, sample):
            self._match(pattern)
            raise ValueError(
                f"{self._quoted()}, but an entry of a {header.field} matrix is "
                f"{'a row, a column and ' * sparse}{wanted}. Put spaces between, and "
                "write numbers like 1234.5, with a point and no commas."
            )
        if b"d" in sample or sample.count(b"+") > sample.count(b"e+"):
            block = block.translate(_TO_SCIPY, delete=b"+")
        if b"inf" in sample:
            self.infinities += block.lower().count(b"inf")
        entries = sum(count for form, count in forms.items() if form.strip())
        return block, sum(forms.values()), entries

    def _read(self) -> bool:
        """Move on to the next block, if there is one."""
        text = self._text.read(_BLOCK) + self._text.readline(_SPARE_TEXT)
        self._allowance -= len(text)
        if self._allowance < 0 or len(text) > _SPARE_TEXT:
            raise ValueError(
                f"By line {self._line:,} it has far more text than its entries need: "
                f"the limit is {_TEXT_PER_ENTRY} characters for each, and "
                f"{_SPARE_TEXT:,} besides. Remove comments and blank space."
            )
        for old, new in _TYPESET.items():
            text = text.replace(old, new)
        if text and not text.endswith("\n"):
            text = text.rstrip("\x1a") + "\n"  # DOS ends a file with Ctrl-Z.
        self._block = text.encode()
        return bool(text)

    def _match(self, pattern: bytes) -> re.Match[bytes] | None:
        """Pass over the lines at the start of the block, if they match."""
        if found := re.match(pattern, self._block, re.IGNORECASE):
            self._line += self._block.count(b"\n", 0, found.end())
            self._block = self._block[found.end() :]
        return found

    def _quoted(self) -> str:
        line = self._block.partition(b"\n")[0].decode()
        return quoted(self._line, line) if self._block else "The file ends"


def _forms(block: bytes) -> dict[bytes, int]:
    """How often each line of ASCII occurs, once every run of digits is written as 0."""
    # Drop the digits, and set the top bit of each character that came after one.
    codes = np.frombuffer(block, np.uint8)
    marked = codes.copy()
    marked[1:] |= (codes[:-1] - 48 < 10) * np.uint8(128)
    short = marked.tobytes().translate(None, _DIGITS)
    ends = np.flatnonzero(np.frombuffer(short, np.uint8) & 127 == ord("\n"))
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > 8:
        counts = collections.Counter(re.findall(rb"[^\n\x8a]*+.", short, re.DOTALL))
    else:
        # Each line now fits in an integer, and NumPy counts those far faster.
        windows = np.ndarray(len(short), "<u8", bytes(7) + short, strides=(1,))
        words = windows[ends] >> (64 - 8 * lengths).astype(np.uint64)
        counts = {
            int(word).to_bytes(8, "little").rstrip(b"\0"): int(count)
            for word, count in zip(*np.unique(words, return_counts=True))
        }
    spelled = lambda code: b"0" * (code >> 7) + bytes([code & 127])
    return {b"".join(map(spelled, form)): count for form, count in counts.items()}


def _line(items: list[bytes]) -> bytes:
    return rb"[ \t]*+" + rb"[ \t]++".join(items) + rb"[ \t]*+(?:%[^\n]*+)?+\n"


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


class Stream:
    """Blocks of bytes as the file that scipy reads."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        # scipy allocates what the header claims before it reads an entry. By looking
        # ahead, we refuse a short file that claims much before that.
        self._blocks = itertools.chain(list(itertools.islice(blocks, 4)), blocks)
        self._current = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, and none only at the end."""
        while not (part := self._current.read(size)):
            if (block := next(self._blocks, None)) is None:
                break
            self._current = io.BytesIO(block)
        return part
