"""JAX's solves, `lstsq` and `slogdet`, by the sparse factorisation."""

import functools
import math
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax
from jax.extend.core import Var
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._index.arrays import Shape, masked, raise_if
from .._jacobians.tape import equations
from .._pattern import Pattern
from .._solve import direct
from .._solve.factors import Kind
from .._solve.host import Source, factorise_p
from .._solve.least_squares import least_squares
from .._storage.sharding import with_automatic_sharding
from .._storage.storage import Storage, unwrap
from .factors import Factor


def _solved(
    solve: Callable[[Storage, jax.Array], jax.Array],
    a: BCOO,
    b: quax.Value | ArrayLike,
    axes: Sequence[int],
) -> jax.Array:
    """Solve with each matrix. `axes` are those of `b` for the batch, then the rows."""

    def on_storage(a: Storage, b: jax.Array) -> jax.Array:
        first = range(len(axes))
        b = jnp.moveaxis(b, axes, first)
        columns = b.reshape(*b.shape[: len(axes)], math.prod(b.shape[len(axes) :]))
        x = direct.for_each_matrix(solve, a, columns).reshape(b.shape)
        return jnp.moveaxis(x, first, axes)

    arrays = [unwrap(a), quax.materialise(b)]
    return with_automatic_sharding(on_storage, arrays, lambda: quax.typeof(b))


def _as_triangular_solve(
    a: BCOO,
    b: BCOO | ArrayLike,
    kind: Kind,
    part: Callable[[jax.Array], jax.Array],
    *,
    left_side: bool,
    transpose_a: bool,
    conjugate_a: bool,
    **_: object,
) -> jax.Array:
    """What `triangular_solve` does, but with `part(a)` in place of the triangle."""

    def solve(a: Storage, b: jax.Array) -> jax.Array:
        a = unwrap(quax.quaxify(part)(wrap(a._replace(is_implied=False)))).flattened()
        a = a.holding(a.data.conj()) if conjugate_a else a
        return direct.solve(a, b, transposed=transpose_a == left_side, kind=kind)

    rows = a.ndim - 2 if left_side else a.ndim - 1
    return _solved(solve, a, b, (*range(a.ndim - 2), rows))


@quax.register(lax.linalg.triangular_solve_p)
def triangular_solve(a: BCOO, b: BCOO | ArrayLike, **params: Any) -> jax.Array:
    def triangle(a: jax.Array) -> jax.Array:
        skip = int(params["unit_diagonal"])
        part = jnp.tril(a, -skip) if params["lower"] else jnp.triu(a, skip)
        if not params["unit_diagonal"]:
            return part
        diagonal = Pattern(np.tile(np.arange(len(a)), (2, 1)), a.shape)
        return part + wrap(Storage.planned(jnp.ones(len(a), a.dtype), diagonal))

    return _as_triangular_solve(a, b, "triangular", triangle, **params)


class _Misread(Exception):
    """A factor has been taken apart in a way that only the dense one can be."""


class _InSolve(Factor):
    """A factor inside `lu_solve` or `cho_solve`, which make two triangular solves.

    We run their own programs, since only those know the static arguments and the batch
    axes. But one of the two solves does nothing, and the other does all the work.
    """

    def materialise(self) -> jax.Array:
        raise _Misread


def _run_solve(
    call: quax.FunctionCall, factors: Sequence[Factor], b: BCOO | ArrayLike
) -> list[jax.Array] | NotImplementedType:
    try:
        return call(*(_InSolve(x.matrix, x.part) for x in factors), b)
    except _Misread:
        return NotImplemented


@quax.register_function(jax.scipy.linalg.lu_solve, batched=True)
def lu_solve(
    lu: Factor, pivots: Factor, b: BCOO | ArrayLike, *, call: quax.FunctionCall
) -> list[jax.Array] | NotImplementedType:
    if (lu.part, pivots.part) != ("lu", "pivots"):
        return NotImplemented
    ours, theirs = unwrap(lu.matrix), unwrap(pivots.matrix)
    if ours.pattern is not theirs.pattern or ours.data.shape != theirs.data.shape:
        return NotImplemented
    if ours.data is not theirs.data or ours.indices is not theirs.indices:
        data = raise_if(
            ours.data,
            _are_different(ours, theirs),
            "`lu_solve` got the factors of one sparse matrix and the pivots of "
            "another. Pass both results of one call of `lu_factor`.",
        )
        lu = Factor(wrap(ours.holding(data)), "lu")
    return _run_solve(call, [lu, pivots], b)


def _are_different(a: Storage, b: Storage) -> jax.Array:
    """Whether two copies of a matrix differ by more than conjugation and rounding."""
    x, y = (lax.stop_gradient(masked(v.occupied(), v.data)) for v in (a, b))
    y = y.astype(x.dtype)
    differ = (jnp.minimum(abs(x - y), abs(x - y.conj())) > 1e-4 * abs(x)).any()
    return differ if a.indices is None else differ | jnp.any(a.indices != b.indices)


@quax.register(lax.linalg.lu_pivots_to_permutation_p)
def no_exchanges(pivots: _InSolve, **_: object) -> jax.Array:
    return lax.broadcasted_iota(pivots.dtype, pivots.shape, pivots.ndim - 1)


@quax.register_function(jax.scipy.linalg.cho_solve, batched=True)
def cho_solve(
    factor: Factor, b: BCOO | ArrayLike, *, call: quax.FunctionCall
) -> list[jax.Array] | NotImplementedType:
    is_cholesky = factor.part in ("lower", "upper")
    return _run_solve(call, [factor], b) if is_cholesky else NotImplemented


@quax.register(lax.linalg.triangular_solve_p)
def half_of_solve(a: _InSolve, b: BCOO | ArrayLike, **params: Any) -> BCOO | ArrayLike:
    if a.part == "lu":
        if params["unit_diagonal"]:
            return b
        return _as_triangular_solve(a.matrix, b, "general", lambda a: a, **params)
    if params["lower"] != (a.part == "lower"):
        raise _Misread
    if params["lower"] != params["transpose_a"]:
        return b

    def hermitian(matrix: jax.Array) -> jax.Array:
        """Cholesky reads one triangle, and the real part of the diagonal."""
        part = jnp.tril if params["lower"] else jnp.triu
        skip = -1 if params["lower"] else 1
        whole = part(matrix) + part(matrix, skip).T.conj()
        return (whole + whole.T.conj()) / 2 if jnp.iscomplexobj(whole) else whole

    as_given = params | {"transpose_a": False, "conjugate_a": False}
    return _as_triangular_solve(a.matrix, b, "positive", hermitian, **as_given)


@quax.register_function(jnp.linalg.lstsq, batched=True)
def lstsq(
    a: BCOO, b: BCOO | ArrayLike, *, call: quax.FunctionCall
) -> list[jax.Array | Factor] | NotImplementedType:
    """With an `rcond`, which asks for a truncated SVD, this rule does not match."""
    if not a.size or not call.in_avals[1].size or call.is_batched is None:
        return NotImplemented
    has_batched_a, has_batched_b = a.ndim > 2, call.is_batched[1]
    dtype, batch = call.out_avals[0].dtype, call.out_avals[0].shape[: call.batch_rank]
    a = a.astype(dtype)

    def member(a: Storage, b: jax.Array) -> list[jax.Array]:
        columns = b.reshape(len(b), math.prod(b.shape[1:]))
        x = least_squares(a, columns)
        squares = (abs(columns - wrap(a) @ x) ** 2).sum(0)
        return [x.reshape(len(x), *b.shape[1:]), squares]

    def on_storage(a: Storage, b: jax.Array) -> list[jax.Array]:
        b = b if has_batched_b else lax.broadcast(b, batch)
        solve = member
        if not has_batched_a:
            for _ in batch:
                solve = jax.vmap(solve, (None, 0))
        return direct.for_each_matrix(solve, a, b)

    arrays = [unwrap(a), jnp.asarray(quax.materialise(b), dtype)]
    outs = with_automatic_sharding(on_storage, arrays, lambda: list(call.out_avals))
    return [*outs, Factor(a, "rank"), Factor(a, "spectrum")]


@quax.register(lax.linear_solve_p)
def linear_solve(
    *operands: BCOO | Factor | ArrayLike, const_lengths: Any, jaxprs: Any
) -> list[jax.Array] | NotImplementedType:
    """`jnp.linalg.solve`, which keeps this form under `vmap` and `grad`."""
    a, b = operands[0], operands[-1]
    is_lu_solve = jaxprs.solve.jaxpr.debug_info.func_src_info in _lu_solves()
    if not (is_lu_solve and const_lengths.matvec == 1 and isinstance(a, BCOO)):
        return NotImplemented
    if (axes := _product_axes(jaxprs.matvec.jaxpr)) is None:
        return NotImplemented
    a_batch, a_row, a_column, b_batch, b_row = axes
    order = (*a_batch, *sorted((a_row, a_column)))
    if order != tuple(range(a.ndim)):
        a = a.transpose(order)
    solve = functools.partial(direct.solve, transposed=a_row > a_column)
    return [_solved(solve, a, b, (*b_batch, b_row))]


@functools.cache
def _lu_solves() -> set[str]:
    """Where the two functions are defined that JAX's solve passes to the primitive."""
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 3), (3,)))
    return {
        solve.jaxpr.debug_info.func_src_info
        for eqn in equations(jax.make_jaxpr(jnp.linalg.solve)(*types).jaxpr)
        if eqn.primitive is lax.linear_solve_p
        for solve in eqn.params["jaxprs"][2:]
    }


def _product_axes(jaxpr: Any) -> tuple[list[int], int, int, list[int], int] | None:
    """Read which axis is which from the program of `a @ x`, however it was batched.

    Returns:
        The batch axes of `a`, the axes of its rows and its columns, the matching batch
        axes of `x`, and the axis of `x` that is summed. `None` for any other program.
    """
    a, x = jaxpr.invars
    labels = {v: [(v, axis) for axis in range(v.aval.ndim)] for v in (a, x)}
    products = []
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        given = [labels[v] for v in eqn.invars if isinstance(v, Var) and v in labels]
        if not given or len(given) < len(eqn.invars):
            return None
        if name == "transpose":
            out = [given[0][axis] for axis in params["permutation"]]
        elif name == "reduce_sum" and not params["axes"]:
            out = given[0]
        elif name == "dot_general":
            # Each is a list of {operand: its axis}.
            summed, batch = (
                [dict([given[0][i], given[1][j]]) for i, j in zip(*pairs)]
                for pairs in params["dimension_numbers"]
            )
            if len(summed) != 1 or len(summed[0]) != 2:
                return None
            paired = {item for pair in summed + batch for item in pair.items()}
            out = [(x, pair[x]) for pair in batch]
            out += [label for label in given[0] + given[1] if label not in paired]
            products.append((summed[0], batch))
        else:
            return None
        labels[eqn.outvars[0]] = out
    if len(products) != 1:
        return None
    (summed, batch), out = products[0], labels[jaxpr.outvars[0]]
    row = out[summed[x]]
    if row[0] is not a or out != [row if k == (x, summed[x]) else k for k in labels[x]]:
        return None
    a_batch, x_batch = ([pair[v] for pair in batch] for v in (a, x))
    return a_batch, row[1], summed[a], x_batch, summed[x]


@quax.register_function(jnp.linalg.slogdet, batched=True)
def slogdet(
    a: BCOO, *, call: quax.FunctionCall
) -> list[jax.Array] | NotImplementedType:
    if not a.size or (a.ndim > 2 and call.is_batched is None):
        return NotImplemented

    def on_storage(a: Storage) -> list[jax.Array]:
        return list(direct.for_each_matrix(direct.slogdet, a))

    if not jnp.issubdtype(a.dtype, jnp.inexact):
        a = a.astype(call.out_avals[0].dtype)
    return with_automatic_sharding(
        on_storage, [unwrap(a)], lambda: list(call.out_avals)
    )


@quax.register(factorise_p)
def factorise(
    *operands: BCOO | ArrayLike,
    source: Source,
    mapped: tuple[tuple[bool, ...], ...],
    sparse: tuple[tuple[int, Shape], ...],
    **params: Any,
) -> jax.Array | NotImplementedType:
    """A sparse matrix among the host's operands goes there still sparse."""
    b, *rest = operands
    for i, x in enumerate(operands[1:]):
        depth = sum(has[i] for has in mapped)
        if isinstance(x, BCOO) and x.ndim == depth + 2 and source.takes_sparse(i):
            stored = direct.by_matrix(unwrap(x))
            rest[i] = stored.data
            rest.append(stored.slot_indices())
            sparse += ((i, stored.sparse_shape),)
            mapped = tuple((*has, has[i] and stored.pattern is None) for has in mapped)
    if len(rest) < len(operands):
        return NotImplemented
    arrays = map(quax.materialise, (b, *rest))
    return factorise_p.bind(
        *arrays, source=source, mapped=mapped, sparse=sparse, **params
    )
