"""Reading a model's tensors and saving them, even across several processes."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

import quax

from .._adapt.merge import merged
from .._base.types import Array, Weight


def on_host(x: Array) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def entries(x: Weight, dtype: DTypeLike | None = None) -> np.ndarray:
    """The tensor that a leaf stands for, with its update if it has one."""
    return on_host(quax.materialise(merged(x, dtype)))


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
