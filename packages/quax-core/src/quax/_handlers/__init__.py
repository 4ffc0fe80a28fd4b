"""Core's own treatment of primitives that hold sub-programs or change no value."""

from . import (
    branches,
    calls,
    custom_vmap,
    debug,
    derivatives,
    expand,
    identity,
    linear,
    loops,
    shard_map,
    warm,
)

__all__ = [
    "branches",
    "calls",
    "custom_vmap",
    "debug",
    "derivatives",
    "expand",
    "identity",
    "linear",
    "loops",
    "shard_map",
    "warm",
]
