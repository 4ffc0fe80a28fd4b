"""The factorisations that the host keeps, and the thread that makes them.

A compiled program cannot hold a scipy object, so each solve sends its matrix again, and
we look the factorisation up by the matrix's bytes. The program stays a pure function:
all that a miss costs is time.

Nor can a program say that it has finished with a matrix. But a loop comes back to its
matrices at regular intervals, so we keep each until it is overdue.
"""

import concurrent.futures
import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

SPARE_BYTES, SPARE_ENTRIES = 2**28, 64
"""How much a store keeps that is overdue, in case it is wanted again."""

MOST_BYTES = 2**32
"""Past this, even what is in use goes. The newest entry stays, whatever its size."""

_VISITS = 2**14

lock = threading.Lock()
"""Hold this while using a store or what it gave, and keep no reference afterwards."""


@dataclasses.dataclass
class _Entry:
    result: Any
    nbytes: int
    due: int = 0


class Store:
    """The results of recent calls, found by the content of their arrays."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.nbytes = 0
        self._clock = 0
        """How often a call has been for other arrays than the one before."""
        self._visits: OrderedDict[Hashable, int] = OrderedDict()
        """When each place last asked for each key. This outlives the entries."""

    def get(
        self,
        label: Hashable,
        arrays: Sequence[np.ndarray],
        build: Callable[[], T],
        *,
        place: Hashable = None,
        batch: int = 1,
    ) -> T:
        """What `build` gave for these, if it is still here. That must have `nbytes`.

        Args:
            place: Where in a program the call is.
            batch: How many calls that place makes each time.
        """
        key = label, *((x.dtype, x.shape, x.tobytes()) for x in arrays)
        # Comparing bytes stops at the first difference, and is far faster than hashing.
        newest = next(reversed(self.entries), None)
        if key == newest:
            key = newest
        else:
            self._clock += 1
        visit = place, hash(key)
        interval = self._clock - self._visits.pop(visit, self._clock)
        self._visits[visit] = self._clock
        if len(self._visits) > _VISITS:
            self._visits.popitem(last=False)
        if key not in self.entries:
            nbytes = sum(x.nbytes for x in arrays)
            _on_worker(lambda: self._add(key, nbytes, build))
        self.entries.move_to_end(key)
        entry = self.entries[key]
        entry.due = max(entry.due, self._clock + 2 * max(batch, interval))
        return entry.result

    def _add(self, key: Hashable, nbytes: int, build: Callable[[], Any]) -> None:
        self._make_room(0)
        result = build()
        nbytes += result.nbytes
        self._make_room(nbytes)
        self.entries[key] = _Entry(result, nbytes)
        self.nbytes += nbytes

    def _make_room(self, nbytes: int) -> None:
        while self.entries:
            oldest, total = next(iter(self.entries.values())), self.nbytes + nbytes
            is_crowded = total > SPARE_BYTES or len(self.entries) >= SPARE_ENTRIES
            is_overdue = oldest.due <= self._clock
            if total <= MOST_BYTES and not (is_crowded and is_overdue):
                return
            self.nbytes -= self.entries.popitem(last=False)[1].nbytes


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
