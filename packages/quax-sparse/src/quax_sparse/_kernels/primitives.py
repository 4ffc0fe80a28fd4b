"""Two primitives, each the transpose of the other, and so closed under derivatives.

`multiply(values, x)` is `A @ x`; `sample(y, x)` is `y @ x.T` at the entries of A.
Differentiating the kernels instead would save a term for every entry and column.
Both take A's indices as a last operand, or a `PlannedMatrix` as a parameter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._index.arrays import MAX_INDEX, behind_barrier
from .._index.limit import check_bytes
from .._index.primitives import batch_size, lowering, result_type, varying_alike
from .._index.sums import is_long
from . import listed
from .planned import PlannedMatrix

Matrix = jax.Array | PlannedMatrix
"""The positions of a matrix's entries: an array of (row, column) pairs, or a plan."""
_Batched = tuple[jax.Array, int]

multiply_p = Primitive("sparse_multiply")
sample_p = Primitive("sparse_sample")


def multiply(
    values: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    n_out: int,
    transposed: bool = False,
) -> jax.Array:
    """`A @ x`, or `A.T @ x`, for a matrix `x` of the same dtype as A's values."""
    return _bind(multiply_p, values, x, matrix, n_out=n_out, transposed=transposed)


def sample(y: jax.Array, x: jax.Array, matrix: Matrix) -> jax.Array:
    """`y @ x.T` at the entries of A, and zero in padding."""
    return _bind(sample_p, y, x, matrix)


def _bind(
    primitive: Primitive, a: jax.Array, b: jax.Array, matrix: Matrix, **params: Any
) -> jax.Array:
    planned = matrix if isinstance(matrix, PlannedMatrix) else None
    operands = [a, b] if planned else [a, b, matrix]
    return primitive.bind(*varying_alike(operands), planned=planned, **params)


def _indices(indices: Sequence[jax.Array], planned: PlannedMatrix | None) -> jax.Array:
    return indices[0] if planned is None else behind_barrier(planned.indices)


def _run_multiply(
    values: jax.Array,
    x: jax.Array,
    *indices: jax.Array,
    planned: PlannedMatrix | None,
    n_out: int,
    transposed: bool,
    cpu: bool,
) -> jax.Array:
    if not (values.size and x.size and n_out):
        return jnp.zeros_like(x, shape=(n_out, x.shape[1]))
    if planned and (y := planned.multiply(values, x, transposed, cpu)) is not None:
        return y
    longest = planned.longest_row(transposed) if planned else len(values)
    pairs, long = _indices(indices, planned), is_long(longest, x.dtype)
    return listed.multiply(values, x, pairs, n_out, transposed, cpu, long)


def _run_sample(
    y: jax.Array,
    x: jax.Array,
    *indices: jax.Array,
    planned: PlannedMatrix | None,
    cpu: bool,
) -> jax.Array:
    if planned and x.shape[1] == 1 and x.size and y.size:
        return planned.outer(y[:, 0], x[:, 0])
    pairs = _indices(indices, planned)
    if not (pairs.size and x.size and y.size):
        return jnp.zeros_like(x, shape=len(pairs))
    return listed.sample(y, x, pairs, cpu)


@multiply_p.def_abstract_eval
def _multiply_type(
    values: ShapedArray, x: ShapedArray, *_: object, n_out: int, **__: object
) -> ShapedArray:
    return result_type(x, (n_out, x.shape[1]))


@sample_p.def_abstract_eval
def _sample_type(
    y: ShapedArray, x: ShapedArray, *indices: ShapedArray, planned: PlannedMatrix | None
) -> ShapedArray:
    return result_type(x, (planned.slots if planned else indices[0].shape[0],))


def _transpose_multiply(
    ct: jax.Array, values: Any, x: Any, matrix: Matrix, n_out: int, transposed: bool
) -> list[jax.Array | None]:
    if ad.is_undefined_primal(values):
        return [sample(x, ct, matrix) if transposed else sample(ct, x, matrix), None]
    return [None, multiply(values, ct, matrix, x.aval.shape[0], not transposed)]


def _transpose_sample(
    ct: jax.Array, y: Any, x: Any, matrix: Matrix
) -> list[jax.Array | None]:
    if ad.is_undefined_primal(y):
        return [multiply(ct, x, matrix, y.aval.shape[0]), None]
    return [None, multiply(ct, y, matrix, x.aval.shape[0], transposed=True)]


def _batch_multiply(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    planned: PlannedMatrix | None,
    n_out: int,
    transposed: bool,
) -> _Batched:
    values, x, *indices = operands
    size = batch_size(operands, axes)
    if axes[1] is not None and all(axis is None for axis in (axes[0], *axes[2:])):
        x = jnp.moveaxis(x, axes[1], 1)
        columns = x.reshape(len(x), size * x.shape[2])
        _check_columns(columns, n_out)
        y = multiply(values, columns, planned or indices[0], n_out, transposed)
        return y.reshape(n_out, size, x.shape[2]), 1
    x, x_side = _stacked_rows(x, axes[1])
    sides = [x_side, (n_out, n_out)] if transposed else [(n_out, n_out), x_side]
    pairs = _block_diagonal(_indices(indices, planned), axes[2:], size, sides)
    values = batching.bdim_at_front(values, axes[0], size).ravel()
    y = multiply(values, x, pairs, size * n_out, transposed)
    return y.reshape(size, n_out, x.shape[1]), 0


def _check_columns(x: jax.Array, n_out: int) -> None:
    """Refuse a batch of products that is as large as a huge A would be.

    An implicit solver finds its Jacobian by `vmap` of `a @ x` over an identity matrix.
    """
    if type(x.shape[1]) is int and x.shape[1] >= len(x):
        check_bytes(
            n_out * len(x) * x.dtype.itemsize,
            f"multiply a sparse matrix by {len(x):,} vectors or more, under `vmap`",
            "For a sparse Jacobian, put `jacfwd` or the solver inside `quax.quaxify`",
        )


def _batch_sample(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    planned: PlannedMatrix | None,
) -> _Batched:
    size = batch_size(operands, axes)
    (y, y_side), (x, x_side) = map(_stacked_rows, operands[:2], axes[:2])
    indices = _indices(operands[2:], planned)
    pairs = _block_diagonal(indices, axes[2:], size, [y_side, x_side])
    return sample(y, x, pairs).reshape(size, len(pairs) // max(size, 1)), 0


def _stacked_rows(x: jax.Array, axis: int | None) -> tuple[jax.Array, tuple[int, int]]:
    """A batch of matrices as one, with the rows of each and the step between them."""
    if axis is None:
        return x, (len(x), 0)
    x = jnp.moveaxis(x, axis, 0)
    size, rows, columns = x.shape
    return x.reshape(size * rows, columns), (rows, rows)


def _block_diagonal(
    indices: jax.Array,
    axes: Sequence[int | None],
    size: int,
    sides: list[tuple[int, int]],
) -> jax.Array:
    """The indices of a batch of matrices, as blocks of one matrix."""
    lengths, steps = np.array(sides, np.int32).T[:, None, None]
    if size * int(steps.max()) > MAX_INDEX:
        raise ValueError(
            f"A batch of {size:,} sparse products has more than {MAX_INDEX:,} rows in "
            "all. Use `jax.lax.map` with a `batch_size`."
        )
    indices = batching.bdim_at_front(indices, axes[0] if axes else None, size)
    moved = indices + jnp.arange(size, dtype=np.int32)[:, None, None] * steps
    inside = (indices >= 0) & (indices < lengths)
    return jnp.where(inside, moved, -1).reshape(size * indices.shape[1], 2)


def _compiled_for(
    planned: PlannedMatrix, primitive: Primitive, params: dict[str, Any]
) -> Callable[..., jax.Array]:
    """The jitted primitive, kept for as long as the matrix's pattern lives.

    JAX's traces of it refer to `planned`, so that could never let go of it.
    """
    make = lambda: jax.jit(functools.partial(primitive.bind, planned=planned, **params))
    if (pattern := planned.pattern()) is None:
        return make()
    return pattern.derived((primitive, planned, *params.items()), make)


def _define(
    primitive: Primitive,
    run: Callable[..., jax.Array],
    transpose: Callable[..., list[jax.Array | None]],
    batch: Callable[..., _Batched],
) -> None:
    """Give a primitive that is linear in each of its first two operands its rules."""

    @functools.lru_cache(256)
    def unplanned(**params: Any) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def eagerly(
        *operands: jax.Array, planned: PlannedMatrix | None, **params: Any
    ) -> jax.Array:
        if planned is None:
            compiled = unplanned(planned=None, **params)
        else:
            compiled = _compiled_for(planned, primitive, params)
        with jax.disable_jit(False):
            return compiled(*operands)

    def jvp(
        primals: Sequence[jax.Array],
        tangents: Sequence[jax.Array | ad.Zero],
        **params: Any,
    ) -> tuple[jax.Array, jax.Array | ad.Zero]:
        terms = [
            primitive.bind(*primals[:i], tangent, *primals[i + 1 :], **params)
            for i, tangent in enumerate(tangents[:2])
            if type(tangent) is not ad.Zero
        ]
        out = primitive.bind(*primals, **params)
        if not terms:
            return out, ad.Zero(jax.typeof(out).to_tangent_aval())
        return out, functools.reduce(ad.add_tangents, terms)

    def transposed(
        ct: jax.Array | ad.Zero,
        a: object,
        b: object,
        *indices: jax.Array,
        planned: PlannedMatrix | None,
        **kw: Any,
    ) -> Sequence[jax.Array | None]:
        if type(ct) is ad.Zero:
            return [None] * (2 + len(indices))
        return transpose(ct, a, b, planned or indices[0], **kw) + [None] * len(indices)

    primitive.def_impl(eagerly)
    for platform in ("cpu", None):
        kernel = functools.partial(run, cpu=platform == "cpu")
        mlir.register_lowering(primitive, lowering(kernel), platform)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batch


_define(multiply_p, _run_multiply, _transpose_multiply, _batch_multiply)
_define(sample_p, _run_sample, _transpose_sample, _batch_sample)
