"""The Value for an intermediate such as `exp(a)` or `a == 0`, which is not sparse.

We put off making it dense, since a later step may bring the zeros back, as in
`exp(a) - 1`. Users never see one: it is materialised if it leaves `quaxify`.
"""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from .._index.arrays import masked
from .._index.limit import check_dense
from .._pattern import Pattern
from . import hooks
from .alignment import sample
from .storage import Overlay, Storage, Wrapper, unwrap

RULES: dict[str, Callable[..., Any]] = {}
"""The work of two hooks. `_rules` fills this in, since we cannot import that here."""


def defer_elementwise(primitive: Any, values: Any, params: dict[str, Any]) -> Any:
    """The hook that `BCOO` and `Filled` share."""
    return RULES["defer_elementwise"](primitive, values, params)


class Filled(Wrapper, quax.Deferred):
    """A sparse array whose implicit elements are all one number other than zero.

    After `a - column` they are one number in each row: see `Overlay`.
    """

    data: jax.Array
    indices: jax.Array | None
    traced_fill: jax.Array | None
    pattern: Pattern | None = eqx.field(static=True)
    sparse_shape: tuple[int, ...] = eqx.field(static=True)
    may_have_blanks: bool = eqx.field(static=True)
    is_implied: bool = eqx.field(static=True)
    known_fill: bytes | None = eqx.field(static=True)
    """As bytes, so that a NaN equals itself."""

    defer_elementwise = staticmethod(defer_elementwise)

    @classmethod
    def of(cls, overlay: Overlay) -> Self:
        """The Value for these entries and this fill."""
        (data, indices, *static), fill = overlay
        if overlay.is_known:
            return cls(data, indices, None, *static, fill.tobytes())  # pyright: ignore[reportCallIssue]
        return cls(data, indices, fill, *static, None)  # pyright: ignore[reportCallIssue]

    def overlay(self) -> Overlay:
        """The inverse of `of`."""
        stored = Storage(*(getattr(self, name) for name in Storage._fields))
        if self.known_fill is None:
            return Overlay(stored, self.traced_fill)
        return Overlay(stored, np.frombuffer(self.known_fill, self.data.dtype)[0])

    def _contents(self) -> Any:
        return self.overlay().simplified()

    def aval(self) -> jax.core.ShapedArray:
        return hooks.aval(self.overlay().stored)

    def materialise(self) -> jax.Array:
        if not self.is_implied:
            check_dense(self.shape, self.dtype, "an operation with no sparse result")
        stored, fill = self.overlay()
        return jnp.where(stored.stored_mask().dense(), stored.dense(), fill)

    def reduce(self, primitive: Any, params: dict[str, Any]) -> Any:
        return RULES["reduce"](self, primitive, params)

    def to_tangent(self, leaves: Self, *, cotangent: bool) -> Self:
        stored = self.overlay().stored.holding(leaves.data)
        constant = self.known_fill is not None
        fill = stored.data.dtype.type(0) if constant else leaves.traced_fill
        return self.of(Overlay(stored, fill))

    def from_tangent(self, tangent: Any, *, cotangent: bool) -> Self:
        primal, tangent = self.overlay(), unwrap(tangent)
        stored, shape = primal.stored, np.shape(primal.fill)
        data = masked(stored.merged()[1], sample(tangent, stored))
        if primal.is_known:
            fill = primal.fill
        elif isinstance(tangent, Storage) or not self.size:
            fill = jnp.zeros_like(primal.fill)
        elif isinstance(tangent, Overlay) and np.shape(tangent.fill) in ((), shape):
            fill = jnp.broadcast_to(tangent.fill, shape)
        else:  # The implicit elements that share a fill share its tangent.
            if isinstance(tangent, Overlay):
                tangent = self.of(tangent).materialise()
            implicit = ~stored.stored_mask().dense()
            axes = [a for a in range(self.ndim) if not shape or shape[a] == 1]
            counts = jnp.maximum(implicit.sum(axes), 1).astype(data.dtype)
            fill = (masked(implicit, tangent).sum(axes) / counts).reshape(shape)
        return self.of(Overlay(stored.holding(data), fill))
