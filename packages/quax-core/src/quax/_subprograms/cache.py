"""The cache of traced programs and of answers about operand specs."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._dispatch.registry import generation
from .._jax import _compat

T = TypeVar("T")


def full_key(key: Hashable) -> Hashable:
    """A key that also tells apart the rules and JAX's settings."""
    return key, generation(), _compat.trace_context()


class LRUCache:
    """A small cache that forgets what was least recently used."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, Any] = (
            collections.OrderedDict()
        )
        self._lock = threading.RLock()

    def find(self, key: Hashable) -> Any:
        """The entry for `key`, or `None`."""
        key = full_key(key)
        with self._lock:
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return entry

    def put(self, key: Hashable, entry: object) -> None:
        """Store an entry, which must not be `None`."""
        with self._lock:
            self._entries[full_key(key)] = entry
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The entry for `key`, made and stored if there is none."""
        if (entry := self.find(key)) is None:
            entry = make()
            self.put(key, entry)
        return entry
