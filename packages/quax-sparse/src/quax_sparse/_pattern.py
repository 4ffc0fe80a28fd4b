"""A sparsity pattern as static metadata."""

import collections
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from ._arrays import Shape
from ._positions import Positions

T = TypeVar("T")

_REMEMBERED = 32
_interned: weakref.WeakValueDictionary[bytes, "Pattern"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Pattern:
    """The position of each slot of a planned array, hashed once, by content.

    No two slots share a position. A slot that is a hole has the coordinates `shape`:
    what it holds is never read. Equal patterns are one object, so they compare by
    identity and share what has been planned for them.
    """

    coords: np.ndarray
    shape: Shape
    _digest: bytes
    _derived: collections.OrderedDict[Hashable, Any]

    def __new__(cls, coords: np.ndarray, shape: Shape) -> "Pattern":
        # Pickles call this: int32 coordinates of shape (axes, slots), and the shape.
        coords = np.ascontiguousarray(coords, np.int32)
        shape = tuple(map(int, shape))
        digest = hashlib.sha256(repr((shape, coords.shape)).encode())
        digest.update(coords.ravel().data)
        with _lock:
            if (self := _interned.get(digest.digest())) is None:
                self = _interned[digest.digest()] = super().__new__(cls)
                coords.flags.writeable = False
                self.coords, self.shape, self._digest = coords, shape, digest.digest()
                self._derived = collections.OrderedDict()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.coords, self.shape)

    def __deepcopy__(self, memo: Any) -> "Pattern":
        return self

    def __repr__(self) -> str:
        return f"Pattern({self.shape}, nse={self.nse}, id={self.digest[:8]})"

    @property
    def digest(self) -> str:
        """A name for the positions and their order. Checkpoints store it."""
        return self._digest.hex()[:16]

    @staticmethod
    def of(positions: Positions) -> "Pattern":
        """The pattern with a slot for each of these distinct positions, in order."""
        coords = np.empty((len(positions.shape), positions.length), np.int32)
        holes = np.flatnonzero(~positions.valid)
        for row, coord, size in zip(coords, positions.coords, positions.shape):
            row[:] = coord
            row[holes] = size
        return Pattern(coords, positions.shape)

    @property
    def slots(self) -> int:
        """The number of stored values, holes included."""
        return self.coords.shape[1]

    @functools.cached_property
    def positions(self) -> Positions:
        """Where each slot lies; holes are invalid."""
        valid = (
            self.coords[0] < self.shape[0] if self.shape else np.ones(self.slots, bool)
        )
        return Positions(tuple(self.coords), valid, self.shape)

    @functools.cached_property
    def nse(self) -> int:
        """The number of entries."""
        return int(np.count_nonzero(self.positions.valid))

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """A row of indices for each slot, with the holes as padding."""
        return np.ascontiguousarray(self.coords.T)

    @functools.cached_property
    def occupied(self) -> np.ndarray | None:
        """Which slots are not holes, or `None` if that is all of them."""
        return None if self.nse == self.slots else self.positions.valid

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, kept under `key` in this pattern's own small LRU cache."""
        with _lock:
            if key in self._derived:
                self._derived.move_to_end(key)
                return self._derived[key]
        result = compute()
        with _lock:
            self._derived[key] = result
            if len(self._derived) > _REMEMBERED:
                self._derived.popitem(last=False)
        return result
