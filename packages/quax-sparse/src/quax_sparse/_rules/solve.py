"""`jnp.linalg.solve` and `slogdet`, by the sparse factorisation.

JAX writes a solve as `lu` followed by `custom_linear_solve`, and keeps that form under
`vmap` and `grad`. So `lu` of a sparse matrix is put off. If its results then reach
JAX's own solve, they are never computed. Any other use of them gets the dense factors.
"""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var, jaxprs_in_params
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO
from .._solve import direct
from .._solve.host import factorise_p
from .._solve.operators import Steps
from .._storage.sharding import with_automatic_sharding
from .._storage.storage import Storage, unwrap


class PendingLU(quax.ArrayValue):
    """One of the results of `lu` of a sparse matrix: factors, pivots or permutation."""

    matrix: BCOO
    result: int = eqx.field(static=True)

    def aval(self) -> jax.core.ShapedArray:
        return lax.linalg.lu_p.abstract_eval(self.matrix.aval())[0][self.result]

    def materialise(self) -> jax.Array:
        return lax.linalg.lu(self.matrix.materialise())[self.result]

    def public_form(self) -> Any:
        return quax.materialise(self)


@quax.register(lax.linalg.lu_p)
def lu(a: BCOO) -> list[PendingLU]:
    return [PendingLU(a, result) for result in range(3)]


@quax.register(lax.linear_solve_p)
def linear_solve(
    *operands: BCOO | PendingLU | ArrayLike, const_lengths: Any, jaxprs: Any
) -> Any:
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

    def on_storage(a: Storage, b: jax.Array) -> jax.Array:
        first = range(count := len(b_batch) + 1)
        b = jnp.moveaxis(b, (*b_batch, b_row), first)
        columns = b.reshape(*b.shape[:count], math.prod(b.shape[count:]))
        x = direct.for_each_matrix(solve, a, columns).reshape(b.shape)
        return jnp.moveaxis(x, first, (*b_batch, b_row))

    arrays = [unwrap(a), quax.materialise(b)]
    return [with_automatic_sharding(on_storage, arrays, lambda: quax.typeof(b))]


@functools.cache
def _lu_solves() -> set[str]:
    """Where the two functions are defined that JAX's solve passes to the primitive."""

    def search(jaxpr: Any) -> set[str]:
        found = set()
        for eqn in jaxpr.eqns:
            if eqn.primitive is lax.linear_solve_p:
                found |= {
                    x.jaxpr.debug_info.func_src_info for x in eqn.params["jaxprs"][2:]
                }
            else:
                found = found.union(*map(search, jaxprs_in_params(eqn.params)))
        return found

    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 3), (3,)))
    return search(jax.make_jaxpr(jnp.linalg.solve)(*types).jaxpr)


def _product_axes(jaxpr: Any) -> tuple[Any, ...] | None:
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
def slogdet(a: BCOO, *, call: quax.FunctionCall) -> Any:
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
def factorise(*operands: BCOO | ArrayLike, source: Any, job: str, mapped: Any) -> Any:
    """A matrix that a solver's function multiplies by goes to the host still sparse."""
    b, *rest = operands
    sparse = [
        i
        for i, x in enumerate(rest)
        if isinstance(x, BCOO) and not any(has[i] for has in mapped)
    ]
    if not isinstance(source, Steps) or not all(map(source.takes_sparse, sparse)):
        return NotImplemented
    for i in sparse:
        stored = unwrap(rest[i]).flattened()
        rest[i] = stored.data
        rest.append(stored.slot_indices())
    return factorise_p.bind(
        *map(quax.materialise, (b, *rest)),
        source=dataclasses.replace(source, sparse=(*source.sparse, *sparse)),
        job=job,
        mapped=tuple(has + (False,) * len(sparse) for has in mapped),
    )
