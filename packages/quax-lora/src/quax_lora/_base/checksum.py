"""A checksum of an array, by which to tell that it has changed."""

import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer, eval_context

from .types import Array

_TYPES = {"float32": jnp.uint32, "bfloat16": jnp.uint16, "float16": jnp.uint16}
# The share of its norm by which float32's rounding may move an array, over many steps.
_ROUNDING = 1e-5


class Checksum(NamedTuple):
    """What we remember of a floating-point array."""

    shape: tuple[int, ...]
    # Which of the hashes is that of the array in its own type.
    kind: int
    # A hash of the entries, as they would be in each of `_TYPES`.
    hashes: tuple[int, ...]
    # Its norm, and products with random signs, which change by about a change's norm.
    norm: float
    projections: tuple[float, ...]

    def is_of(self, x: Array) -> jax.Array:
        """Whether `x`, which may be traced, has these very entries, or their cast."""
        hashes, _ = _digest(lax.stop_gradient(x))
        return hashes[_kind(x)] == np.uint32(self.hashes[_kind(x)])

    def has_become(self, later: "Checksum") -> bool:
        """Whether `later` differs by more than a cast or an average's rounding."""
        if later.hashes[later.kind] == self.hashes[later.kind]:
            return False
        changes = (abs(x - y) for x, y in zip(self.projections, later.projections))
        return not all(x <= _ROUNDING * self.norm for x in changes)


# By the id of an array, for as long as that lives. A loop then reads its base once.
_known: dict[int, Checksum] = {}


def checksum(x: object, reread: bool = True) -> Checksum | None:
    """The checksum of `x`, or None unless it is a known array of floats.

    Args:
        x: A leaf.
        reread: Whether to allow for a NumPy array that was changed in place.
    """
    if id(x) in _known and not (reread and isinstance(x, np.ndarray)):
        return _known[id(x)]
    if isinstance(x, Tracer) or not isinstance(x, jax.Array | np.ndarray):
        return None
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return None
    with eval_context():
        hashes, sizes = _digest(x)
    norm, *projections = sizes.tolist()
    if id(x) not in _known:
        weakref.finalize(x, _known.pop, id(x), None)
    own = Checksum(x.shape, _kind(x), tuple(hashes.tolist()), norm, tuple(projections))
    _known[id(x)] = own
    return own


def _kind(x: Array) -> int:
    return list(_TYPES).index(x.dtype.name) if x.dtype.name in _TYPES else 0


@jax.jit
def _digest(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sums of integers are exact, so the hashes are the same on any devices."""
    x = jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x
    x = x.astype(jnp.float32)
    hashes = []
    for name, integer in _TYPES.items():
        # Adding a step of zero may flush a subnormal number, or lose the sign of zero.
        rounded = x.astype(name)
        is_zero = jnp.abs(rounded) < jnp.finfo(name).tiny
        bits = jnp.where(is_zero, 0, lax.bitcast_convert_type(rounded, integer))
        # Scrambled, or else a step up in one entry could cancel a step down in another.
        bits = bits.astype(jnp.uint32) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
        hashes.append(jnp.sum(bits, dtype=jnp.uint32))
    axes = range(x.ndim)
    sizes, rng = [jnp.sqrt(jnp.sum(x * x))], np.random.RandomState(0)
    for _ in range(4):
        signed = x
        for axis, length in enumerate(x.shape):
            signs = rng.choice(np.array([-1, 1], np.float32), length)
            signed *= np.expand_dims(signs, tuple(np.delete(axes, axis)))
        sizes.append(jnp.sum(signed))
    return jnp.stack(hashes), jnp.stack(sizes)
