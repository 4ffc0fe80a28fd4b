"""A sparse direct solver for lineax, and so for optimistix and diffrax."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx

import quax

from ._index.arrays import PyTree
from ._jacobians.linear import LinearMap, end_to_end, in_pieces
from ._solve.host import HostMatrix
from ._solve.operators import host_matrix

__all__ = ["SparseLU"]


class _State(eqx.Module):
    """The operator's matrix, and the leaves and tree of its argument and its result."""

    matrix: HostMatrix
    structures: tuple[PyTree, PyTree] = eqx.field(static=True)
    is_transposed: bool = eqx.field(static=True, default=False)
    is_conjugated: bool = eqx.field(static=True, default=False)


class SparseLU(lx.AbstractLinearSolver[_State]):
    """Solves with any square operator, by finding its sparse matrix and factorising it.

    The factorisation is that of `quax_sparse.spsolve`. A singular operator gives
    `lineax.RESULTS.singular`. A derivative with respect to the `BCOO` in a
    `MatrixLinearOperator` needs `quaxify`.

    If the operator uses traced indices, the host builds its matrix at run time. It
    cannot do so through a `while_loop`, an FFT, a max pool or a dense solve: with
    those, close over the indices.

    Examples:
        >>> import jax.numpy as jnp, optimistix as optx
        >>> from quax_sparse.lineax import SparseLU
        >>> def residual(u, _):
        ...     return jnp.diff(jnp.pad(u, 1), 2) - u**3 + 1
        >>> newton = optx.Newton(rtol=1e-5, atol=1e-5, linear_solver=SparseLU())
        >>> solution = optx.root_find(residual, newton, jnp.full(10_000, 0.5))
        >>> print(round(float(solution.value[5000]), 4))
        1.0
    """

    def init(
        self, operator: lx.AbstractLinearOperator, options: dict[str, object]
    ) -> _State:
        if operator.in_size() != operator.out_size():
            raise ValueError(
                "`SparseLU` needs a square operator, but this one has "
                f"{operator.out_size()} rows and {operator.in_size()} columns. For "
                "least squares, use `lineax.Normal(SparseLU())`."
            )
        multiply = lambda operator, x: operator.mv(x)
        is_matrix = lambda x: isinstance(x, lx.MatrixLinearOperator)
        parts = filter(is_matrix, jax.tree.leaves(operator, is_leaf=is_matrix))
        if any(quax.is_value(part.matrix) for part in parts):
            multiply = quax.quaxify(multiply)
        linear = LinearMap(
            lambda _, x: multiply(operator, x), (), operator.in_structure()
        )
        structures = operator.in_structure(), operator.out_structure()
        flat = [jax.tree.flatten(structure) for structure in structures]
        return _State(host_matrix(linear), tuple((tuple(x), tree) for x, tree in flat))

    def compute(
        self, state: _State, vector: PyTree, options: dict[str, object]
    ) -> tuple[PyTree, lx.RESULTS, dict[str, object]]:
        leaves, tree = state.structures[1 if state.is_transposed else 0]
        with jax.numpy_dtype_promotion("standard"):
            b = end_to_end(jax.tree.leaves(vector))
            b = b.astype(jnp.result_type(b, *(x.dtype for x in leaves)))
        flip = jnp.conj if state.is_conjugated else lambda x: x
        x = flip(state.matrix.solve(flip(b), state.is_transposed))
        return tree.unflatten(in_pieces(x, leaves)), lx.RESULTS.successful, {}

    def transpose(
        self, state: _State, options: dict[str, object]
    ) -> tuple[_State, dict[str, object]]:
        state = dataclasses.replace(state, is_transposed=not state.is_transposed)
        return state, options

    def conj(
        self, state: _State, options: dict[str, object]
    ) -> tuple[_State, dict[str, object]]:
        state = dataclasses.replace(state, is_conjugated=not state.is_conjugated)
        return state, options

    def assume_full_rank(self) -> bool:
        return True
