"""`expm`, `det`, `lstsq` and `polyval` of mixed arrays, whose steps cross units."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax

import quax

from ..._convert.conversion import check_linear
from ..._quantity.value import labelled, result
from ..._types import Item
from ..._unit import errors
from ..._unit.algebra import product
from ..._unit.mixed import label_from, mapped, ranked
from ..._unit.token import ONE, Unit, packed_unit
from ..functions import FUNCTION_RULES, determinant
from ..products import product_result
from .matrices import Matrix
from .systems import System
from .table import Operand, as_operand, merged, mixed_function

Array = TypeVar("Array", jax.Array, np.ndarray)


def _matrices(
    x: Operand, call: quax.FunctionCall, name: str
) -> tuple[Operand, Sequence[int]]:
    """The first operand with the same units in each matrix, and the matrices' axes."""
    check_linear(x.label, name)
    ndim = len(x.shape)
    if ndim > 2 and call.is_batched is None:
        return x.merged(range(ndim), name), ()  # They could lie along any two axes.
    return x.merged(range(ndim - 2), name), (ndim - 2, ndim - 1)


def _analysed(x: Operand, name: str) -> Matrix:
    return Matrix(x.label, x.shape[-2:], System([x.label]), name)


def _along(array: Array, axes: Sequence[int], ndim: int) -> Array:
    """An array with its axes at these positions, among others of size 1."""
    sizes = dict(zip(axes, array.shape))
    return array.reshape([sizes.get(axis, 1) for axis in range(ndim)])


@mixed_function(jnp.linalg.det, jnp.linalg.slogdet)
def _det(operands: Sequence[Item], call: quax.FunctionCall) -> list[Item]:
    a, axes = _matrices(as_operand(operands[0], data=True), call, "det")
    if not axes:
        return FUNCTION_RULES[jnp.linalg.det](a.whole(), call=call)
    matrix = _analysed(a, "det")
    rows, columns = matrix.sides()
    outs = call(matrix.system.enter(a).magnitude)
    return determinant(outs, matrix.unit(rows.sum(0) - columns.sum(0)))


@mixed_function(jax.scipy.linalg.expm, zero_aware=True)
def _expm(operands: Sequence[Item], call: quax.FunctionCall) -> list[Item]:
    """With entry (i, j) in rᵢ/rⱼ, so is that of every power of the matrix."""
    a, axes = _matrices(as_operand(operands[0]), call, "expm")
    if not axes:
        return call(a.whole())
    matrix = _analysed(a, "expm")
    units, _ = matrix.of_state(rate=False)
    reached = matrix.has_unit | np.eye(matrix.n, dtype=bool)
    for _ in range(matrix.n.bit_length()):
        reached = reached.astype(np.float32) @ reached > 0

    def balanced(x: jax.Array) -> jax.Array:
        ratios = _along(_balance(x, axes).astype(x.dtype), axes, x.ndim)
        (out,) = call(x / ratios)
        return out * ratios

    out = quax.apply(balanced, matrix.system.enter(a).magnitude)
    return [result(out, matrix.ratios(units, reached))]


def _sizes(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest finite size of each entry, over all axes but these."""
    others = tuple(set(range(x.ndim)) - set(axes))
    sizes = jnp.abs(lax.stop_gradient(x))
    return jnp.max(sizes, others, where=jnp.isfinite(sizes), initial=0)


def _balance(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Ratios dᵢ/dⱼ of powers of two, by which to divide a matrix for a small norm.

    The norm decides how often `expm` squares, and so its accuracy. In seconds and
    gigahertz, say, it could be a billion times what it need be.
    """
    logs = jnp.log2(_sizes(x, axes))

    def step(_: int, d: jax.Array) -> jax.Array:
        scaled = jnp.maximum(logs - d[:, None] + d, 0)
        scaled = jnp.where(np.eye(len(d), dtype=bool), 0, scaled)
        return d + (scaled.max(1) - scaled.max(0)) / 4

    d = lax.fori_loop(0, 12 + 2 * len(logs), step, jnp.zeros_like(logs[0]))
    d = jnp.round(d).astype(int)
    return jnp.ldexp(jnp.ones_like(logs), d[:, None] - d)


@mixed_function(jnp.linalg.lstsq)
def _lstsq(operands: Sequence[Item], call: quax.FunctionCall) -> list[Item]:
    """The residuals are summed, so only the columns may differ in their units."""
    a, b, *rest = map(as_operand, operands)
    check_linear(b.label, "lstsq")
    b = b.merged(range(len(b.shape)), "lstsq")
    a, axes = _matrices(a, call, "lstsq")
    a = a.merged(axes[:1], "lstsq")
    columns, unit = (mapped(lambda u: u or ONE, x.label) for x in (a, b))
    others = [x.to(ONE, "`rcond`").magnitude for x in rest]
    if isinstance(columns, Unit):
        assert isinstance(unit, Unit)  # `b` has been merged.
        x, residuals, rank, singular = call(a.magnitude, b.magnitude, *others)
        x = product_result(x, unit, columns**-1)
        return [x, result(residuals, unit**2), rank, result(singular, columns)]
    if a.shape[axes[0]] < a.shape[axes[1]]:
        raise errors.mismatch(
            columns.units[0],
            columns.units[1],
            "`lstsq` with fewer rows than columns finds the solution of least norm, "
            "which has no meaning across units. Make the columns dimensionless first.",
        )
    out_axes = (call.batch_rank,)
    ndim = call.out_avals[0].ndim

    def scaled(a: jax.Array, *others: jax.Array) -> list[jax.Array]:
        # Else the units typed would decide which singular values `rcond` discards.
        sizes = _sizes(a, axes[1:])
        sizes = jnp.where(sizes > 0, sizes, 1).astype(a.dtype)
        x, *rest = call(a / _along(sizes, axes[1:], a.ndim), *others)
        return [x / _along(sizes, out_axes, ndim).astype(x.dtype), *rest]

    x, residuals, rank, singular = quax.apply(scaled, a.magnitude, b.magnitude, *others)
    table, codes = ranked(columns, len(a.shape))
    label = label_from(table, _along(codes.ravel(), out_axes, ndim))
    singular = labelled(singular, packed_unit("singular values across units", ()))
    return [result(x, label**-1 * unit), result(residuals, unit**2), rank, singular]


@mixed_function(jnp.polyval)
def _polyval(operands: Sequence[Item], call: quax.FunctionCall) -> list[Item]:
    """Some versions of JAX scan over the coefficients, whose units differ."""
    p, x = map(as_operand, operands)
    if len({unit.dimension for unit in x.table if unit}) == 1:
        x = x.merged(range(len(x.shape)), "polyval")
    is_batched = (False,) if len(p.shape) == 1 else call.is_batched
    if is_batched is None or not isinstance(x.label, Unit):
        return call(p.whole(), x.whole())
    axes = (call.batch_rank if is_batched[0] else 0,)
    check_linear(x.label, "polyval")
    count = p.shape[axes[0]]
    powers = [x.label ** (count - 1 - k) for k in range(count)]
    powers = label_from(powers, _along(np.arange(count), axes, len(p.shape)))
    terms = mapped(lambda a, b: a and product(a, b)[0], p.label, powers)
    table, codes = ranked(terms, len(p.shape))
    if len({unit.dimension for unit in table if unit}) != 1:
        return call(p.whole(), x.whole())
    unit = merged(table, codes, tuple(range(codes.ndim)), "polyval")
    (out,) = call(p.to(powers**-1 * unit).magnitude, x.magnitude)
    return [result(out, unit)]
