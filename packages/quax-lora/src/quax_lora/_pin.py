"""Keeping weight decay off the initial factors of a `PissaArray`.

Checkpoints hold that start as two leaves, which an optimiser decays like any others.
So a trainable half has a static copy, and `combine` puts it back. But leaves that are
restored from a checkpoint of 0.1.0 were trained with their decay, and must stand. We
tell those apart by their balance: `start_b` is no longer than `start_a`, and beside a
copy we make it 256 times as long, which leaves their product as it is.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ._adapter import Constant
from ._base.value import replace


@dataclasses.dataclass(frozen=True, eq=False)
class Pin:
    """PiSSA's start as static data. It is empty, and equals any, if that was traced."""

    start: tuple[Constant, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pin) and (
            not self.start or not other.start or self.start == other.start
        )

    def __hash__(self) -> int:
        return 0


def pinned(w: Any) -> Any:
    """A part of an adapter as an optimiser may have it."""
    if not hasattr(w, "pin") or w.pin.start:
        return w
    start = w.start_a, w.start_b
    if not all(map(_is_at_hand, start)):
        return w
    pin = Pin(tuple(map(Constant, start)))
    return replace(w, start_a=w.start_a / 16, start_b=w.start_b * 16, pin=pin)


def _is_at_hand(x: Any) -> bool:
    if isinstance(x, jax.Array) and not isinstance(x, Tracer):
        return x.is_fully_addressable
    return isinstance(x, np.ndarray)


def unpinned(w: Any) -> Any:
    """The inverse of `pinned`, whatever an optimiser did to the start meanwhile."""
    if not hasattr(w, "pin") or not w.pin.start:
        return w
    a, b = (jnp.asarray(x.array, w.start_a.dtype) for x in w.pin.start)
    is_ours = jnp.linalg.norm(w.start_b) > 2 * jnp.linalg.norm(w.start_a)
    a, b = jnp.where(is_ours, a, w.start_a), jnp.where(is_ours, b, w.start_b)
    return replace(w, start_a=a, start_b=b, pin=Pin())
