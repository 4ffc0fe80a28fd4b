"""The Value for an intermediate such as `exp(a)` or `a == 0`, which is not sparse.

We put off making it dense, since a later step may bring the zeros back, as in
`exp(a) - 1`. Users never see one: it is materialised if it leaves `quaxify`.
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from . import _hooks
from ._alignment import sample
from ._arrays import masked
from ._limit import check_dense
from ._pattern import Pattern
from ._storage import Overlay, Storage, Wrapper, unwrap


class Filled(Wrapper, quax.Deferred):
    """A sparse array whose implicit elements are all one number other than zero."""

    data: jax.Array
    indices: jax.Array | None
    traced_fill: jax.Array | None
    pattern: Pattern | None = eqx.field(static=True)
    sparse_shape: tuple[int, ...] = eqx.field(static=True)
    known_fill: bytes | None = eqx.field(static=True)
    """As bytes, so that a NaN equals itself."""

    @classmethod
    def of(cls, overlay: Overlay) -> Self:
        """The Value for these entries and this fill."""
        (data, indices, pattern, shape), fill = overlay
        if overlay.is_known:
            return cls(data, indices, None, pattern, shape, fill.tobytes())
        return cls(data, indices, fill, pattern, shape, None)

    def overlay(self) -> Overlay:
        """The inverse of `of`."""
        stored = Storage(self.data, self.indices, self.pattern, self.sparse_shape)
        if self.known_fill is None:
            return Overlay(stored, self.traced_fill)
        return Overlay(stored, np.frombuffer(self.known_fill, self.data.dtype)[0])

    def _contents(self) -> Any:
        return self.overlay().simplified()

    def aval(self) -> jax.core.ShapedArray:
        return _hooks.aval(self.overlay().stored)

    def materialise(self) -> jax.Array:
        check_dense(self.shape, self.dtype, "an operation with no sparse result")
        stored, fill = self.overlay()
        return jnp.where(stored.stored_mask().dense(), stored.dense(), fill)

    def to_tangent(self, leaves: Self, *, cotangent: bool) -> Self:
        stored = self.overlay().stored.holding(leaves.data)
        constant = self.known_fill is not None
        fill = stored.data.dtype.type(0) if constant else leaves.traced_fill
        return self.of(Overlay(stored, fill))

    def from_tangent(self, tangent: Any, *, cotangent: bool) -> Self:
        primal, tangent = self.overlay(), unwrap(tangent)
        stored = primal.stored
        data = masked(stored.merged()[1], sample(tangent, stored))
        if primal.is_known:
            fill = primal.fill
        elif isinstance(tangent, Overlay):
            fill = jnp.asarray(tangent.fill)
        elif isinstance(tangent, Storage) or not self.size:
            fill = jnp.zeros((), data.dtype)
        else:  # All implicit elements have the same tangent.
            fill = jnp.ravel(tangent)[jnp.argmin(stored.stored_mask().dense())]
        return self.of(Overlay(stored.holding(data), fill))
