"""The Value for an intermediate such as `exp(a)` or `a == 0`, which is not sparse.

We put off making it dense, since a later step may bring the zeros back, as in
`exp(a) - 1`. Users never see one: it is materialised if it leaves `quaxify`.
"""

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._index.arrays import masked
from .._index.limit import check_dense
from .._pattern import Pattern
from . import hooks
from .alignment import sample
from .storage import Overlay, Storage, Wrapper, unwrap

RULES: dict[str, Callable[..., Any]] = {}
"""The work of two hooks. `_rules` adds it, since we cannot import that here."""


def defer_elementwise(
    primitive: Primitive,
    values: Sequence[ArrayLike | quax.Value],
    params: dict[str, Any],
) -> jax.Array | quax.Value | NotImplementedType:
    """The hook that `BCOO` and `DeferredOverlay` share."""
    return RULES["defer_elementwise"](primitive, values, params)


class DeferredOverlay(Wrapper, quax.Deferred):
    """A sparse array whose implicit elements are all one number other than zero.

    After `a - column` they are one number in each row: see `Overlay`.
    """

    data: jax.Array
    indices: jax.Array | None
    traced: jax.Array | None
    pattern: Pattern | None = eqx.field(static=True)
    sparse_shape: tuple[int, ...] = eqx.field(static=True)
    may_have_blanks: bool = eqx.field(static=True)
    is_implied: bool = eqx.field(static=True)
    known: bytes | None = eqx.field(static=True)
    """The background, unless it is `traced`. As bytes, so that a NaN equals itself."""

    defer_elementwise = staticmethod(defer_elementwise)

    @classmethod
    def of(cls, overlay: Overlay) -> Self:
        """The Value for these entries and this background."""
        fields, background = overlay.stored._asdict(), overlay.background
        if isinstance(background, np.generic):
            return cls(**fields, traced=None, known=background.tobytes())
        return cls(**fields, traced=background, known=None)

    def overlay(self) -> Overlay:
        """The inverse of `of`."""
        stored = Storage(*(getattr(self, name) for name in Storage._fields))
        if self.known is None:
            assert self.traced is not None
            return Overlay(stored, self.traced)
        return Overlay(stored, np.frombuffer(self.known, self.data.dtype)[0])

    def _contents(self) -> Storage | Overlay:
        return self.overlay().simplified()

    def aval(self) -> jax.core.ShapedArray:
        return hooks.aval(self.overlay().stored)

    def materialise(self) -> jax.Array:
        if not self.is_implied:
            check_dense(self.shape, self.dtype, "an operation with no sparse result")
        stored, background = self.overlay()
        is_stored = stored.stored_mask().dense()
        return jnp.where(is_stored, stored.dense(), jnp.asarray(background))

    def reduce(
        self, primitive: Primitive, params: dict[str, Any]
    ) -> jax.Array | NotImplementedType:
        return RULES["reduce"](self, primitive, params)

    def to_tangent(self, leaves: Self, *, cotangent: bool) -> Self:
        stored = self.overlay().stored.holding(leaves.data)
        change = stored.data.dtype.type(0) if leaves.traced is None else leaves.traced
        return self.of(Overlay(stored, change))

    def from_tangent(self, tangent: Any, *, cotangent: bool) -> Self:
        primal, tangent = self.overlay(), unwrap(tangent)
        stored, shape = primal.stored, np.shape(primal.background)
        data = masked(stored.merged()[1], sample(tangent, stored))
        alike = (), shape
        if primal.is_known:
            background = primal.background
        elif isinstance(tangent, Storage) or not self.size:
            background = jnp.zeros_like(primal.background)
        elif isinstance(tangent, Overlay) and np.shape(tangent.background) in alike:
            background = jnp.broadcast_to(jnp.asarray(tangent.background), shape)
        else:  # The implicit elements that share a background share its tangent.
            if isinstance(tangent, Overlay):
                tangent = self.of(tangent).materialise()
            implicit = ~stored.stored_mask().dense()
            axes = [a for a in range(self.ndim) if not shape or shape[a] == 1]
            counts = jnp.maximum(implicit.sum(axes), 1).astype(data.dtype)
            background = (masked(implicit, tangent).sum(axes) / counts).reshape(shape)
        return self.of(Overlay(stored.holding(data), background))
