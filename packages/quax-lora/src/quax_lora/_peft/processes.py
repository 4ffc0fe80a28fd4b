"""Saving when a model is spread over several processes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def once(write: Callable[[], None]) -> None:
    """Write in the first process, while any others wait to hear how it went."""
    if jax.process_count() == 1:
        return write()
    written = False
    try:
        if jax.process_index() == 0:
            write()
            written = True
    finally:
        written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError("The save failed in process 0: see the error there.")
