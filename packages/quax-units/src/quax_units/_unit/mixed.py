"""The static label of an array whose entries have different units.

It is a small table of units, and an integer array that says which one each entry has.
That array broadcasts against the magnitude, and has size 1 wherever the units do not
vary. All work on units is done once for each distinct combination, never per entry.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, Generic, NamedTuple, TypeVar, final

import jax
import numpy as np
import pint
from numpy.typing import ArrayLike

from .token import ONE, Unit

T = TypeVar("T", covariant=True)

Entry = Unit | None
"""The unit of one entry. `None` is that of a literal zero, which fits any unit."""


class Entries(NamedTuple, Generic[T]):
    """An object for each entry of an array, stored as `table[codes[index]]`."""

    table: Sequence[T]
    codes: np.ndarray

    def array(self, fn: Callable[[T], object]) -> np.ndarray:
        """A NumPy array of `fn` applied to each entry's object."""
        return np.array([fn(x) for x in self.table])[self.codes]


@final
@jax.tree_util.register_static
class Mixed:
    """The units of an array's entries, where no one `Unit` describes them all.

    Make one with `label_from`. It has those of `Unit`'s attributes and operators that
    make sense entry by entry.

    Attributes:
        exposed: Whether the numbers stored at the `None` entries may be nonzero. Those
            entries mean zero, but outside the trace an optimiser, say, can write to the
            magnitude. `conversion.zero_unitless_entries` zeroes them before any use.
        shape: The shape of the magnitude that this label was last put on, if any.
            `restacking.py` uses it to notice a `vmap` outside `quaxify`. Equality and
            hashing ignore it.
    """

    __slots__ = ("_hash", "_key", "codes", "exposed", "shape", "table")
    kind, is_number = "mixed", False

    def __init__(
        self,
        table: tuple[Entry, ...],
        codes: np.ndarray,
        exposed: bool,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.table, self.codes, self.shape = table, codes, shape
        self.exposed = exposed and None in table
        # `_tidied` makes `codes` a view of a `bytes`, which caches its own hash.
        self._key = table, codes.shape, codes.base.base, self.exposed  # pyright: ignore[reportOptionalMemberAccess]
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Mixed and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def on(self, shape: tuple[int, ...] | None) -> "Mixed":
        """This label, as put on a magnitude of this shape."""
        return Mixed(self.table, self.codes, self.exposed, shape)

    def exposing(self, exposed: bool) -> "Mixed":
        """This label, with `exposed` set."""
        return Mixed(self.table, self.codes, exposed)

    @property
    def units(self) -> list[Unit]:
        """The distinct units."""
        return [unit for unit in self.table if unit is not None]

    @property
    def multiplicative(self) -> bool:
        """Whether every entry can be summed and multiplied."""
        return all(unit.multiplicative for unit in self.units)

    @property
    def difference(self) -> "Units":
        """The units of a difference between two such arrays."""
        return mapped(lambda unit: unit and unit.difference, self)

    def __mul__(self, other: "Units") -> "Units":
        return mapped(lambda a, b: a and b and a * b, self, other)

    __rmul__ = __mul__

    def __pow__(self, power: int | Fraction) -> "Units":
        return mapped(lambda unit: unit and unit**power, self)

    def __str__(self) -> str:
        shown = {"int": lambda code: repr(self.table[code])}
        text = np.array2string(self.codes, separator=", ", formatter=shown)  # pyright: ignore[reportArgumentType]
        return " ".join(text.split())

    __repr__ = __str__


Units = Unit | Mixed
_SCALAR = np.zeros((), np.uint8)


def entries_of(label: Units | Entries[T]) -> Entries[Entry | T]:
    """Any label as a table and codes."""
    if isinstance(label, Unit):
        return Entries((label,), _SCALAR)
    return Entries(label.table, label.codes)


def units_of(label: Units) -> list[Unit]:
    """The distinct units of any label."""
    return [label] if isinstance(label, Unit) else label.units


def mark_zeros_untrusted(label: Units) -> Units:
    """Set `Mixed.exposed`, for a magnitude that other code has had, or will have."""
    return label.exposing(True) if type(label) is Mixed else label


def ranked(label: Units, ndim: int) -> Entries[Entry]:
    """A label's entries, with an axis of `codes` for each of the magnitude's."""
    table, codes = entries_of(label)
    return Entries(table, codes.reshape((1,) * (ndim - codes.ndim) + codes.shape))


def label_from(
    table: Sequence[Entry], codes: ArrayLike, exposed: bool = False
) -> Units:
    """The one label for these entries: a `Unit`, if they all have the same."""
    if not np.size(codes):
        return next(filter(None, table), ONE)
    table, codes = tidied(table, codes)
    if len(table) == 1 and table[0] is not None:
        return table[0]
    return Mixed(tuple(table), codes, exposed)


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """Shrink to size 1 each axis along which NumPy has broadcast an array."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def tidied(table: Sequence[T], codes: ArrayLike) -> Entries[T]:
    """The canonical form of some entries, so that equal labels compare equal.

    The table holds each object once, in order of first appearance. The codes have size
    1 along each axis on which they do not vary, and no such axis in front.
    """
    codes = unbroadcast(np.asarray(codes))
    first: dict[Hashable, int] = {}
    merge = tuple([first.setdefault(thing, i) for i, thing in enumerate(table)])
    order, codes = _tidied(codes.shape, codes.dtype, codes.tobytes(), merge)
    return Entries([table[i] for i in order], codes)


@functools.lru_cache(128)
def _tidied(
    shape: tuple[int, ...], dtype: np.dtype, raw: bytes, merge: tuple[int, ...]
) -> tuple[list[int], np.ndarray]:
    small = np.min_scalar_type(len(merge))
    codes = np.asarray(np.array(merge, small)[np.frombuffer(raw, dtype).reshape(shape)])
    for axis in range(codes.ndim):
        head = codes.take([0], axis)
        if (codes == head).all():
            codes = head
    leading = next((i for i, n in enumerate(codes.shape) if n > 1), codes.ndim)
    shape, flat = codes.shape[leading:], codes.ravel()
    first = np.full(len(merge), flat.size)
    np.minimum.at(first, flat, np.arange(flat.size))
    order = np.argsort(first, kind="stable")
    count = int((first < flat.size).sum())
    renamed = np.argsort(order).astype(np.min_scalar_type(count))[flat]
    codes = np.frombuffer(renamed.tobytes(), renamed.dtype).reshape(shape)
    return order[:count].tolist(), codes


def together(*labels: Units | Entries[object]) -> Entries[tuple[Any, ...]]:
    """The combinations of units that meet when some labels are broadcast."""
    rows, codes = [()], _SCALAR
    for table, others in map(entries_of, labels):
        if not others.ndim:
            rows = [(*row, table[int(others)]) for row in rows]
        elif not codes.ndim:
            rows, codes = [(*rows[int(codes)], x) for x in table], others
        elif others is codes:
            rows = [(*row, x) for row, x in zip(rows, table)]
        else:
            pairs = [(*row, x) for row in rows for x in table]
            wide = np.min_scalar_type(len(pairs))
            rows, codes = tidied(pairs, codes.astype(wide) * len(table) + others)
    return Entries(rows, codes)


def each(fn: Callable[..., T], *labels: Units | Entries[object]) -> Entries[T]:
    """Call a function on the units that meet at each entry. Errors name the entry."""
    rows, codes = together(*labels)
    results = []
    for code, row in enumerate(rows):
        try:
            results.append(fn(*row))
        except (pint.PintError, TypeError) as error:
            if codes.ndim:
                _name_entry(error, position(codes == code))
            raise
    return Entries(results, codes)


def mapped(fn: Callable[..., Entry], *labels: Units | Entries[object]) -> Units:
    """The label whose entries are a function of these labels' entries."""
    entries = each(fn, *labels)
    return label_from(entries.table, entries.codes)


def position(mask: np.ndarray) -> str:
    """How to index the first true entry, with `:` along each axis of size 1."""
    index = np.unravel_index(mask.argmax(), mask.shape)
    parts = [":" if n == 1 else str(i) for i, n in zip(index, mask.shape)]
    while len(parts) > 1 and parts[0] == ":":
        del parts[0]
    return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"


def _name_entry(error: Exception, where: str) -> None:
    if isinstance(error, pint.DimensionalityError):
        error.extra_msg = f": at entry {where}, {error.extra_msg.removeprefix(': ')}"
    else:
        error.add_note(f"That is the unit of entry {where}.")


def distinct_rows(matrix: np.ndarray) -> Entries[np.ndarray]:
    """The distinct vectors along the last axis of a boolean or an integer array."""
    *shape, width = matrix.shape
    rows = matrix.reshape(math.prod(shape), width)
    keys = np.packbits(rows, axis=1) if rows.dtype == bool else rows
    keys = np.ascontiguousarray(keys).view(np.uint8)
    keys = keys if keys.shape[1] == 1 else keys.view(f"V{keys.shape[1]}")
    _, first, codes = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    return Entries(list(rows[first]), codes.reshape(shape))


def with_zeros(label: Units, mask: np.ndarray | None) -> Units:
    """A label whose entries have no unit where a mask is true."""
    if mask is None:
        return label
    flags = tidied((False, True), mask.view(np.uint8))
    # Zero on a scale such as °C is a temperature like any other.
    zeroed = lambda u, zero: None if zero and u and u.multiplicative else u
    return mapped(zeroed, label, flags)


NO_UNIT = label_from((None,), _SCALAR)
"""The label of an array that holds only literal zeros."""
