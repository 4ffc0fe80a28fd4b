"""A function's true derivative in its arguments, whatever `stop_gradient` says."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.typing import ArrayLike

import quax

from .linear import pushforward
from .tape import uses


class _Moving(quax.ArrayValue):
    """An array that depends on the arguments."""

    array: jax.Array

    def aval(self) -> jax.core.ShapedArray:
        return jax.typeof(self.array)

    def materialise(self) -> jax.Array:
        return self.array

    def join(self, other: ArrayLike | quax.Value) -> "tuple[_Moving, _Moving]":
        return self, _Moving(quax.materialise(other))

    @staticmethod
    def default(
        primitive: Primitive,
        values: Sequence[ArrayLike | quax.Value],
        params: dict[str, Any],
    ) -> Any:
        out = primitive.bind(*map(quax.materialise, values), **params)
        follow = lambda x: _Moving(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x
        return list(map(follow, out)) if primitive.multiple_results else follow(out)


@quax.register(quax.primitive("stop_gradient") or ())
def _pass(x: _Moving) -> _Moving:
    return x


def unstopped(
    function: Callable[..., jax.Array], *args: jax.Array
) -> Callable[..., jax.Array]:
    """The function of arrays to an array, with no `stop_gradient` on their paths.

    One on what the function closes over, such as a frozen weight, stays.
    """
    program = jax.make_jaxpr(function)(*args)
    if not uses(program.jaxpr, "stop_gradient"):
        return function

    def through(*args: jax.Array) -> jax.Array:
        (out,) = quax.quaxify(jaxpr_as_fun(program))(*map(_Moving, args))
        return quax.materialise(out)

    try:
        pushforward(lambda xs: through(*xs), args)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        # Solvers and callbacks stop what has no derivative, and give their own.
        return function
    return through
