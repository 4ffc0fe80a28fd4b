"""The factorisations that the host keeps, and the thread that makes them.

A compiled program cannot hold a scipy object, so each solve sends its matrix again, and
we look the factorisation up by the matrix's bytes. The program stays a pure function:
all that a miss costs is time.
"""

import concurrent.futures
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

MOST_BYTES = 2**30
"""Older entries go when a store holds more. The newest stays, whatever its size."""

lock = threading.Lock()
"""Hold this while using a store or what it gave, and keep no reference afterwards."""


class Store:
    """The results of the latest few calls, found by the content of their arrays."""

    def __init__(self) -> None:
        self.entries: list[tuple[Hashable, list[bytes], Any]] = []

    def get(
        self,
        key: Hashable,
        arrays: Sequence[np.ndarray],
        build: Callable[[], T],
        capacity: int = 8,
    ) -> T:
        """What `build` gave for these, if it is still here. That must have `nbytes`."""
        # Comparing bytes stops at the first difference, and is far faster than hashing.
        key = key, tuple((x.dtype, x.shape) for x in arrays)
        content = [x.tobytes() for x in arrays]
        # No variable may hold an old entry, or it would be freed on this thread.
        matches = (held == content and k == key for k, held, _ in self.entries)
        found = next((i for i, is_same in enumerate(matches) if is_same), None)
        if found is None:
            return _on_worker(lambda: self._add((key, content, build()), capacity))
        self.entries.insert(0, self.entries.pop(found))
        return self.entries[0][2]

    def _add(self, entry: tuple[Hashable, list[bytes], Any], capacity: int) -> Any:
        self.entries.insert(0, entry)
        sizes = [x.nbytes + sum(map(len, held)) for _, held, x in self.entries]
        fitting = int(np.searchsorted(np.cumsum(sizes), MOST_BYTES))
        del self.entries[max(1, min(capacity, fitting)) :]
        return entry[2]


_WORKER = "quax-sparse solver"
_worker = concurrent.futures.ThreadPoolExecutor(1, _WORKER)


def _on_worker(job: Callable[[], T]) -> T:
    """Run a job on the solver's thread, and wait for it.

    XLA calls back from any of its threads, but scipy leaks a factorisation that is
    freed on another thread than the one that made it.
    """
    if threading.current_thread().name.startswith(_WORKER):
        return job()
    try:
        future = _worker.submit(np.errstate(all="ignore")(job))
    except RuntimeError:  # Python is exiting, but a JAX program is still running.
        return job()
    return future.result()
