"""A linear function, traced once, and the sparse matrix that it stands for."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._index.arrays import MAX_INDEX, PyTree, behind_barrier
from .._index.limit import check_bytes, get_dense_limit
from .._pattern import Pattern
from .colouring import colour, count
from .matrices import Walk, is_exact
from .nodes import Node, detached, known_value
from .tape import Tape, needed, uses

_AT_ONCE = 64
"""More products than this are formed in turns, to bound their temporaries."""


class LinearMap:
    """A function from a pytree of arrays to another, linear in it.

    Its matrix has a column for each element of the argument and a row for each of the
    result, leaf after leaf.

    Args:
        function: Called as `function(point, vector)`.
        point: Arrays for all of whose values the pattern must hold. Those that the
            function closes over count as fixed, unless they are traced.
        vector: The shapes and dtypes of the argument.
    """

    def __init__(
        self,
        function: Callable[[PyTree, PyTree], PyTree],
        point: PyTree,
        vector: PyTree,
    ) -> None:
        self._program = jax.make_jaxpr(function)(point, vector)
        self._point = jax.tree.leaves(point)
        avals = self._program.in_avals
        given = [Node(a, value=x, varies=True) for a, x in zip(avals, self._point)]
        self.inputs = [Node(aval, is_linear=True) for aval in avals[len(given) :]]
        tape = Tape()
        self.outputs = tape.inline(self._program, given + self.inputs)
        self.steps = needed(tape.steps, self.outputs)
        self.shape = sum(x.size for x in self.outputs), sum(x.size for x in self.inputs)
        self.is_exact = all(map(is_exact, self.steps))
        """Whether the host can build the matrix from the steps' coefficients."""
        self._walk = Walk(self.inputs, known_value, get_dense_limit(), is_exact=False)

    @functools.cached_property
    def pattern(self) -> Pattern:
        """Every entry that can be other than zero, row by row."""
        matrix = self._walk.matrix(self.steps, self.outputs).tocoo()
        return Pattern(np.array(matrix.coords), self.shape)

    @property
    def was_widened(self) -> bool:
        """Whether finding `pattern` met indices or matrices that are not known."""
        return self._walk.was_widened

    @property
    def is_transposable(self) -> bool:
        """Whether rows can be read off products with the transpose."""
        dtypes = (x.aval.dtype for x in self.inputs + self.outputs)
        is_real = all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
        return is_real and self.is_exact

    def products(self, *, differentiable: bool) -> tuple[jax.Array, np.ndarray]:
        """A vector that holds every entry, and the place there of each of `pattern`."""
        columns, rows, sources = colour(self.pattern, self.is_transposable)
        size = count(columns) * self.shape[0] + count(rows) * self.shape[1]
        action = f"form {count(columns) + count(rows):,} products of a sparse matrix"
        remedy = "Its long rows need them. Differentiate the part with those rows apart"
        if size > min(8 * self.pattern.slots, MAX_INDEX):
            check_bytes(4 * size, action, remedy)
        if size > MAX_INDEX:
            raise ValueError(f"Cannot {action}: int32 cannot index them. {remedy}.")
        consts, point = list(self._program.consts), self._point
        if not differentiable:
            consts, point = list(map(detached, consts)), list(map(detached, point))

        def forward(*vector: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(self._program.jaxpr, consts, *point, *vector)

        def backward(*vector: jax.Array) -> tuple[jax.Array, ...]:
            zeros = [jnp.zeros(x.shape, x.aval.dtype) for x in self.inputs]
            return jax.vjp(forward, *zeros)[1](list(vector))

        parts = [_by_colour(forward, columns, self.inputs)] if count(columns) else []
        parts += [_by_colour(backward, rows, self.outputs)] if count(rows) else []
        return end_to_end(parts), sources


def _by_colour(
    function: Callable[..., Sequence[jax.Array]],
    colours: np.ndarray,
    arguments: Sequence[Node],
) -> jax.Array:
    parts = np.split(colours, np.cumsum([x.size for x in arguments])[:-1])
    parts = [behind_barrier(part.reshape(x.shape)) for part, x in zip(parts, arguments)]

    def product(k: jax.Array) -> jax.Array:
        seeds = ((part == k).astype(x.aval.dtype) for part, x in zip(parts, arguments))
        return end_to_end(function(*seeds))

    each = jnp.arange(count(colours), dtype=colours.dtype)
    if len(each) <= _AT_ONCE:
        return jax.vmap(product)(each)
    return jax.lax.map(product, each, batch_size=_AT_ONCE)


def end_to_end(arrays: Sequence[ArrayLike]) -> jax.Array:
    """The elements of all these arrays in one vector, of a dtype that holds them."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.concatenate([jnp.ravel(x) for x in arrays] or [jnp.zeros(0)])


def in_pieces(
    vector: jax.Array, like: Sequence[jax.Array | jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """The inverse of `end_to_end`, given the arrays' shapes and dtypes."""
    pieces = jnp.split(vector, np.cumsum([x.size for x in like])[:-1])
    return [
        converted(piece, x.dtype).reshape(x.shape) for piece, x in zip(pieces, like)
    ]


def converted(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` back in a dtype that it was promoted from."""
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


def pushforward(
    function: Callable[[PyTree], PyTree], point: PyTree
) -> Callable[[PyTree, PyTree], PyTree]:
    """`(x, dx) -> dy`, the JVP of a function, even one that has only a custom VJP."""

    def forward(x: PyTree, dx: PyTree) -> PyTree:
        return jax.jvp(function, (x,), (dx,))[1]

    def transposed_twice(x: PyTree, dx: PyTree) -> PyTree:
        y, pullback = jax.vjp(function, x)
        return jax.linear_transpose(pullback, y)((dx,))[0]

    program = jax.make_jaxpr(forward)(point, point)
    return transposed_twice if uses(program.jaxpr, "custom_lin") else forward
