"""A sparsity pattern as static metadata."""

import collections
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from ._index.arrays import Shape
from ._index.positions import Positions, sorted_order

T = TypeVar("T")

_REMEMBERED = 32
_interned: weakref.WeakValueDictionary[bytes, "Pattern"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Pattern:
    """The position of each slot of a planned array, hashed once, by content.

    No two slots share a position. Equal patterns are one object, so they compare by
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
            self = _interned.get(digest.digest())
            if self is None:
                self = _interned[digest.digest()] = super().__new__(cls)
                coords.flags.writeable = False
                self.coords, self.shape, self._digest = coords, shape, digest.digest()
                self._derived = collections.OrderedDict()
        return self

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, Shape]]:
        return Pattern, (self.coords, self.shape)

    def __deepcopy__(self, memo: object) -> "Pattern":
        return self

    def __repr__(self) -> str:
        return f"Pattern({self.shape}, nse={self.slots}, id={self.digest[:8]})"

    @property
    def digest(self) -> str:
        """A name for the positions and their order. Checkpoints store it."""
        return self._digest.hex()[:16]

    @staticmethod
    def of(positions: Positions) -> "Pattern":
        """The pattern with a slot for each of these distinct positions, in order."""
        coords = np.array(positions.coords, np.int32)
        return Pattern(coords.reshape(len(coords), positions.length), positions.shape)

    @property
    def slots(self) -> int:
        """The number of stored values."""
        return self.coords.shape[1]

    @functools.cached_property
    def positions(self) -> Positions:
        """Where each slot lies."""
        return Positions(tuple(self.coords), np.ones(self.slots, bool), self.shape)

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """A row of indices for each slot."""
        return np.ascontiguousarray(self.coords.T)

    @functools.cached_property
    def row_major(self) -> np.ndarray | None:
        """The slots in row-major order, or `None` if they are in it already."""
        order = np.asarray(sorted_order(self.positions))
        return None if (order[1:] > order[:-1]).all() else order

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
