"""The mass matrix M of `M y' = f(t, y)`, and the check of a start against it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import quax

from .._bcoo import BCOO
from .._index.arrays import is_traced, raise_if
from .._jacobians.linear import LinearMap, end_to_end, in_pieces, pushforward
from .operators import host_matrix

Linear = Callable[[jax.Array], jax.Array]


def checked(mass: Any) -> Any:
    """A matrix, or the vector of a diagonal one, planned if that is possible."""
    if isinstance(mass, BCOO):
        mass = mass if is_traced(mass.indices) else mass.plan()
    elif hasattr(mass, "tocoo"):
        raise TypeError("`mass` is a scipy matrix. Convert it with `BCOO.from_scipy`.")
    elif not quax.is_value(mass):
        mass = jnp.asarray(mass)
    if mass.ndim not in (1, 2) or len(set(mass.shape)) > 1:
        raise ValueError(
            "`mass` must be a square matrix, or the vector on a diagonal one, but its "
            f"shape is {mass.shape}."
        )
    return mass


def times(mass: Any, state: Any) -> Any:
    """M times a state, whose leaves count as one vector."""
    leaves, tree = jax.tree.flatten(state)
    y = end_to_end(leaves)
    if mass.shape[0] != len(y) or (jnp.iscomplexobj(mass) and not jnp.iscomplexobj(y)):
        raise ValueError(
            f"`mass` needs a row for each of the state's {len(y)} elements, and must "
            f"be real if they are, but it is {mass.dtype}{list(mass.shape)}."
        )

    def product(mass: Any, y: jax.Array) -> jax.Array:
        mass = mass.astype(y.dtype)
        return mass * y if mass.ndim == 1 else jnp.matmul(mass, y, precision="highest")

    return tree.unflatten(in_pieces(quax.quaxify(product)(mass, y), leaves))


def lumped(mass: Any, state: Any) -> Any:
    """The sum of magnitudes in each of M's rows, as a real state. Zero is algebraic."""
    ones = jax.tree.map(lambda x: jnp.ones_like(jnp.real(x)), state)
    return lax.stop_gradient(times(abs(mass), ones))


def check_start(
    field: Linear, times_mass: Linear, rows: jax.Array, y: jax.Array
) -> Any:
    """True, or an error at run time if `y` violates the algebraic equations.

    As a linearly implicit step gets shorter, the state's change tends to zero if it is
    consistent, and otherwise to the jump that would make it so.

    Args:
        rows: The result of `lumped`.
    """
    epsilon, push = float(jnp.finfo(y.dtype).eps), pushforward(field, y)
    probes = np.random.default_rng(0).normal(size=(2, len(y))).astype(y.dtype)
    slopes = abs(jax.vmap(lambda probe: push(y, probe))(probes)).max(0)
    fastest = jnp.where(rows > 0, slopes / rows, 0).max(initial=0)
    h = epsilon ** (1 / 3) / jnp.where(fastest > 0, fastest, 1)

    def change(h: jax.Array) -> jax.Array:
        multiply = lambda point, k: times_mass(k) - point[1] * push(point[0], k)
        return host_matrix(LinearMap(multiply, (y, h), y)).solve(h * field(y))

    long, short = lax.map(change, jnp.stack([h, h / 2]))
    jump = 2 * short - long
    # An earlier solve's result satisfies the equations only to that solve's tolerance.
    slack = 1e-3 * abs(y) + max(1e-5, 100 * epsilon) * abs(y).max(initial=0)
    slack += abs(long - jump).max(initial=0) + 10 * epsilon
    return raise_if(
        jnp.array(True),
        (abs(jump) > slack).any(),
        "The initial values are inconsistent: `mass` is singular, and `y0` does not "
        "satisfy the algebraic equations that this leaves. Solve those for `y0` first.",
    )
