"""Handing the host the matrix of any square linear function.

If the pattern is known while tracing, the device computes the values, by colouring.
But lineax and diffrax turn the indices and matrices that a function closes over into
tracers, and the pattern that holds for all of those is nearly dense. In that case the
device sends the host each step's coefficients, such as those indices. The host builds a
sparse matrix for each step, and multiplies them together.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from .._index.arrays import Linear, PyTree, behind_barrier, take
from .._index.limit import get_dense_limit
from .._jacobians.colouring import long_rows
from .._jacobians.linear import LinearMap
from .._jacobians.matrices import TooDenseError, Walk, coefficients_of, is_exact
from .._jacobians.nodes import Node, Step, computed
from .factors import Factors
from .host import HostArray, HostMatrix, Listed

_MOST_PRODUCTS = 64
"""A widened pattern that needs more products is not worth colouring."""


def host_matrix(linear: LinearMap) -> HostMatrix:
    """The matrix of a square linear function, ready for solves."""
    try:
        products = long_rows(linear.pattern, linear.is_transposable)[1]
    except TooDenseError as error:
        if linear.was_widened and (matrix := from_steps(linear)) is not None:
            return matrix
        if names := sorted({step.name for step in linear.steps if not is_exact(step)}):
            error.add_note(
                "The host could build the matrix at run time, from any indices, but "
                f"not through these operations: {', '.join(names)}."
            )
        raise
    is_costly = linear.was_widened and products > _MOST_PRODUCTS
    if is_costly and (matrix := from_steps(linear)) is not None:
        return matrix
    values, sources = linear.products(differentiable=False)
    values = take(values, behind_barrier(sources.astype(np.uint32)))
    return HostMatrix((values,), Listed(linear.shape[0], linear.pattern))


def solver(
    multiply: Callable[[PyTree, jax.Array], jax.Array], point: PyTree, like: jax.Array
) -> Linear:
    """Solves `multiply(point, x) = b`. Derivatives use products, never the matrix."""
    matrix = host_matrix(LinearMap(multiply, point, like))
    here = lambda x: multiply(point, x)
    backward = (lambda _, b: matrix.solve(b, True)) if _transposes(here, like) else None
    return lambda b: lax.custom_linear_solve(
        here, b, lambda _, b: matrix.solve(b), backward
    )


def _transposes(linear: Linear, like: jax.Array) -> bool:
    """Whether JAX can transpose this. If not, the solve has only forward mode."""
    try:
        jax.eval_shape(jax.linear_transpose(linear, like), like)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Steps:
    """The source whose operands are the coefficients of a linear function's steps.

    Attributes:
        program: What the steps do, so that equal functions share a compilation.
    """

    size: int
    limit: int
    program: Hashable
    inputs: list[Node] = dataclasses.field(compare=False, repr=False)
    coefficients: list[Node] = dataclasses.field(compare=False, repr=False)
    steps: list[Step] = dataclasses.field(compare=False, repr=False)
    outputs: list[Node] = dataclasses.field(compare=False, repr=False)

    def __repr__(self) -> str:
        return f"Steps({len(self.steps)}, size={self.size})"

    def takes_sparse(self, i: int) -> bool:
        """Whether the rule of each step that uses a coefficient can take it sparse."""
        node = self.coefficients[i]
        return all(s.name == "dot_general" for s in self.steps if node in s.inputs)

    def prepare(self, *operands: HostArray) -> Factors:
        return Factors.of(self.matrix(*operands), "general")

    def matrix(self, *operands: HostArray) -> scipy.sparse.coo_array:
        """The function's matrix, as a COO array."""
        values: dict[Node, Any] = dict(zip(self.coefficients, operands))
        walk = Walk(self.inputs, values.__getitem__, self.limit, is_exact=True)
        return walk.matrix(self.steps, self.outputs).tocoo()


def from_steps(linear: LinearMap) -> HostMatrix | None:
    """The matrix as its steps' coefficients, or `None` if the host cannot use them."""
    if not linear.is_exact:
        return None
    given = [x for step in linear.steps for x in coefficients_of(step)]
    given = list(dict.fromkeys(given))
    if (operands := computed(given)) is None:
        return None
    # The source outlives this trace, so it gets copies of the nodes without any tracer.
    copies: dict[Node, Node] = {}
    numbers: dict[Node, int] = {}

    def copy(nodes: Sequence[Node]) -> list[Node]:
        for x in nodes:
            numbers.setdefault(x, len(numbers))
        return [copies.setdefault(x, Node(x.aval, x.is_linear)) for x in nodes]

    def names(nodes: Sequence[Node]) -> Hashable:
        return tuple((numbers[x], x.shape, x.aval.dtype, x.is_linear) for x in nodes)

    inputs, coefficients, steps, program = copy(linear.inputs), copy(given), [], []
    for step in linear.steps:
        # A scatter's rule goes by its name, and its jaxpr compares by identity.
        params = {k: v for k, v in step.params.items() if not k.startswith("update_")}
        steps.append(
            Step(step.name, params, copy(step.inputs), copy(step.outputs), None)
        )
        program.append((step.name, *params.items(), names(step.inputs + step.outputs)))
    outputs = copy(linear.outputs)
    key = *program, names(linear.inputs), names(linear.outputs)
    source = Steps(
        linear.shape[0], get_dense_limit(), key, inputs, coefficients, steps, outputs
    )
    return HostMatrix(tuple(map(jnp.asarray, operands)), source)
