"""Checking the text of a Matrix Market file on its way to scipy.

scipy's parser stops at the first character that it does not expect, so it takes `2,5`
for 2 and `1.5D+03` for 1.5. Matching every line against a pattern would cost ten times
the parsing. But with every digit turned into a zero, a block of lines has only a few
different forms, and those are all that we match.
"""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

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
_TO_FORM = bytes.maketrans(b"123456789ADEFINTY", b"000000000adefinty")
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
        """The lines that are read and not yet dealt with, and the first one's number."""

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
        lines = block.translate(_TO_FORM).split(b"\n")[:-1]
        forms = set(lines)
        sample = b"\n".join(forms) + b"\n"
        if not re.fullmatch(pattern, sample):
            self._match(pattern)
            raise ValueError(
                f"{self._quoted()}, but an entry of a {header.field} matrix is "
                f"{'a row, a column and ' * sparse}{wanted}. Put spaces between, and "
                "write numbers like 1234.5, with a point and no commas."
            )
        if b"d" in sample or sample.count(b"+") > sample.count(b"e+"):
            block = block.translate(_TO_SCIPY, delete=b"+")
        long_exponents = re.search(rb"[de]\+?000", sample)
        if b"0" * 200 in sample or (
            long_exponents and re.search(rb"e\+?0*+\d\d\d", block.lower())
        ):
            self._check_range(block)
        blank = {form for form in forms if not form.strip()}
        blanks = sum(map(blank.__contains__, lines)) if blank else 0
        return block, len(lines), len(lines) - blanks

    def _check_range(self, block: bytes) -> None:
        """scipy reads a number that is too large as infinity."""
        for number, line in enumerate(block.split(b"\n"), self._line):
            if any(
                math.isinf(float(x)) and b"n" not in x for x in line.lower().split()
            ):
                raise ValueError(
                    f"{quoted(number, line.decode())}, which does not fit in float64. "
                    "Scale the matrix down, or write `inf` if that is meant."
                )

    def _read(self) -> bool:
        """Move on to the next block, if there is one."""
        text = self._text.read(_BLOCK) + self._text.readline(_SPARE_TEXT)
        self._allowance -= len(text)
        if self._allowance < 0 or len(text) > _SPARE_TEXT:
            raise ValueError(
                f"By line {self._line:,} it has far more text than its entries need: the "
                f"limit is {_TEXT_PER_ENTRY} characters for each, and {_SPARE_TEXT:,} "
                "besides. Remove comments and blank space."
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
