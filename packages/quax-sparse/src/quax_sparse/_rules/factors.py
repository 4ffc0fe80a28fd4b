"""Factorisations of a sparse matrix, which are put off until they are used.

A factor just holds its matrix. If it reaches a solve, we hand the matrix to the host,
which recognises one that it has factorised before. Any other use gets the dense factor.
"""

from collections.abc import Callable
from types import NotImplementedType
from typing import Any, Literal

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, Implied
from .._index.arrays import Shape, raise_if
from .._index.limit import check_bytes, fits_dense
from .._storage.alignment import is_zero
from .marks import LARGE

Part = Literal[
    "lu", "pivots", "permutation", "untrimmed", "lower", "upper", "rank", "spectrum"
]
"""A result of `lu`; a Cholesky factor, before or after JAX has cleared its other
triangle; or one of the last two results of `lstsq`."""

_LU: tuple[Part, ...] = "lu", "pivots", "permutation"


def _cholesky(a: jax.Array) -> jax.Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


_DENSE: dict[Part, Callable[[jax.Array], jax.Array]] = {
    **{part: lambda a, i=i: lax.linalg.lu(a)[i] for i, part in enumerate(_LU)},
    "untrimmed": _cholesky,
    "lower": _cholesky,
    "upper": lambda a: _cholesky(a.mT).mT,
    "rank": lambda a: jnp.linalg.matrix_rank(a).astype(int),
    "spectrum": jnp.linalg.svdvals,
}


class Factor(quax.Operators, quax.ArrayValue):
    """A part of a sparse matrix's factorisation, for `lu_solve` or `cho_solve`."""

    matrix: BCOO
    part: Part = eqx.field(static=True)

    def aval(self) -> ShapedArray:
        aval = self.matrix.aval()
        if self.part in _LU:
            return lax.linalg.lu_p.abstract_eval(aval)[0][_LU.index(self.part)]
        if self.part in ("rank", "spectrum"):
            out = jax.eval_shape(
                _DENSE[self.part], jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            )
            return ShapedArray(out.shape, out.dtype)
        return aval

    def materialise(self) -> jax.Array:
        check_bytes(
            self.matrix.size * self.matrix.dtype.itemsize,
            f"factorise a sparse matrix of shape {self.matrix.shape} densely",
            "Only hand a factor to `lu_solve` or `cho_solve`, with `grad` outside "
            "`quaxify`. For the gradient of a stiff ODE, use "
            "`quax_sparse.diffrax.Rodas4`",
        )
        return _DENSE[self.part](self.matrix.materialise())

    def public_form(self) -> "Factor | jax.Array":
        if not fits_dense(self.matrix.shape, self.matrix.dtype):
            return self
        if isinstance(self.matrix, Implied):
            return quax.materialise(self)
        # `explain` and `strict` see only what is materialised for an operation. So we
        # apply one that changes nothing, and for which a factor has no rule.
        return quax.quaxify(jnp.multiply)(self, 1)

    def to_tangent(
        self, leaves: "Factor", *, cotangent: bool
    ) -> "_Change | jax.Array | NotImplementedType":
        is_cheap = self.matrix.size < LARGE
        if is_cheap and fits_dense(self.matrix.shape, self.matrix.dtype):
            return super().to_tangent(leaves, cotangent=cotangent)
        return _Change(self, leaves, cotangent)

    def from_tangent(
        self, tangent: ArrayLike | quax.Value, *, cotangent: bool
    ) -> "Factor":
        if isinstance(tangent, _Change):
            return tangent.leaves
        return super().from_tangent(tangent, cotangent=cotangent)

    def join(self, other: object) -> "tuple[Factor, Factor] | NotImplementedType":
        if not isinstance(other, Factor) or other.part != self.part:
            return NotImplemented
        pair = self.matrix.join(other.matrix)
        if pair is NotImplemented:
            return pair
        return Factor(pair[0], self.part), Factor(pair[1], self.part)

    def changed(
        self, primitive: Primitive, **params: Any
    ) -> "Factor | NotImplementedType":
        """The same part of the matrix that a primitive makes of this one."""
        out = quax.quaxify(lambda a: primitive.bind(a, **params))(self.matrix)
        return type(self)(out, self.part) if isinstance(out, BCOO) else NotImplemented

    @property
    def n_batch(self) -> int:
        """How many leading axes run over matrices."""
        return self.matrix.ndim - 2


class _Change(quax.ArrayValue):
    """A factor's tangent or cotangent, kept as those of its matrix's leaves."""

    factor: Factor
    leaves: Factor
    is_cotangent: bool = eqx.field(static=True)

    def aval(self) -> ShapedArray:
        return self.factor.aval().to_tangent_aval()

    def materialise(self) -> jax.Array:
        if self.is_cotangent:
            raise TypeError(
                "A custom backward rule needs the cotangent of a sparse matrix's "
                "factor. Have its function return the matrix, and factorise that."
            )
        return quax.Value.to_tangent(self.factor, self.leaves, cotangent=False)


@quax.register(lax.linalg.lu_p)
def lu(a: BCOO) -> list[Factor]:
    return [Factor(a, part) for part in _LU]


@quax.register(lax.linalg.cholesky_p)
def cholesky(a: BCOO) -> Factor:
    return Factor(a, "untrimmed")


@quax.register(lax.select_n_p)
def trim(
    mask: ArrayLike, zeros: ArrayLike, factor: Factor
) -> Factor | NotImplementedType:
    """JAX binds `cholesky_p` in one place, and at once takes the lower triangle."""
    if factor.part != "untrimmed" or not is_zero(zeros):
        return NotImplemented
    return Factor(factor.matrix, "lower")


@quax.register(lax.select_n_p)
def choose(
    which: jax.Array, first: Factor, second: Factor
) -> Factor | NotImplementedType:
    """Under `vmap`, a loop or a branch chooses whole factors by this."""
    which, count = quax.unbroadcast(which), first.n_batch
    if first.part != second.part:
        return NotImplemented
    if first.part == "pivots" and first.matrix.size >= LARGE and np.ndim(which):
        # Their mask is too small for core to have noted that it is a broadcast.
        is_mixed = (which != which[..., :1]).any()
        which = raise_if(which[..., :1], is_mixed, "Two factors' pivots were mixed.")
    if set(np.shape(which)[count:]) - {1}:
        return NotImplemented

    def select(which: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.reshape(which, (*np.shape(which)[:count], 1, 1)), b, a)

    out = quax.quaxify(select)(which, first.matrix, second.matrix)
    return Factor(out, first.part) if isinstance(out, BCOO) else NotImplemented


@quax.register(lax.conj_p)
def conjugate(factor: Factor, **params: Any) -> Factor | NotImplementedType:
    is_square = factor.ndim == factor.matrix.ndim
    return factor.changed(lax.conj_p, **params) if is_square else NotImplemented


@quax.register(lax.convert_element_type_p)
def widen(factor: Factor, **params: Any) -> Factor | NotImplementedType:
    is_wider = np.can_cast(factor.dtype, params["new_dtype"])
    if factor.ndim != factor.matrix.ndim or not is_wider:
        return NotImplemented
    return factor.changed(lax.convert_element_type_p, **params)


@quax.register(lax.transpose_p)
def transpose(
    factor: Factor, *, permutation: tuple[int, ...]
) -> Factor | NotImplementedType:
    count = factor.n_batch
    batch, own = permutation[:count], permutation[count:]
    if own == tuple(range(count, factor.ndim)):
        return factor.changed(lax.transpose_p, permutation=(*batch, count, count + 1))
    if own != (count + 1, count) or factor.part not in ("lower", "upper"):
        return NotImplemented
    other = "upper" if factor.part == "lower" else "lower"
    flipped = type(factor)(factor.matrix, other)
    return flipped.changed(lax.transpose_p, permutation=permutation)


@quax.register(lax.broadcast_in_dim_p)
def broadcast(
    factor: Factor,
    *,
    shape: Shape,
    broadcast_dimensions: tuple[int, ...],
    **params: Any,
) -> Factor | NotImplementedType:
    count = len(shape) - (factor.ndim - factor.n_batch)
    first = factor.n_batch
    keeps_own = broadcast_dimensions[first:] == tuple(range(count, len(shape)))
    if not keeps_own or shape[count:] != factor.shape[first:]:
        return NotImplemented
    return factor.changed(
        lax.broadcast_in_dim_p,
        shape=(*shape[:count], *factor.matrix.shape[-2:]),
        broadcast_dimensions=(*broadcast_dimensions[:first], count, count + 1),
        **params | {"sharding": None},
    )
