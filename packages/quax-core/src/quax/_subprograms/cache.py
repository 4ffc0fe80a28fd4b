"""The cache of traced programs and of answers about operand specs."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._dispatch.registry import generation
from .._jax import _compat

T = TypeVar("T")


class LRUCache:
    """A small cache that forgets what was least recently used."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, Any] = (
            collections.OrderedDict()
        )
        self._lock = threading.RLock()

    def get(
        self,
        key: Hashable,
        make: Callable[[], T],
        keep: Callable[[T], bool] | None = None,
    ) -> T:
        """The entry for `key` under the current rules and JAX settings."""
        key = (key, generation(), _compat.trace_context())
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        entry = make()
        if keep is None or keep(entry):
            with self._lock:
                self._entries[key] = entry
                if len(self._entries) > self._size:
                    self._entries.popitem(last=False)
        return entry
