"""The mass matrix M of `M y' = f(t, y)`, and the algebraic equations it leaves."""

from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO
from .._index.arrays import Linear, Pair, PyTree, is_traced, raise_if
from .._jacobians.linear import LinearMap, end_to_end, in_pieces, pushforward
from .operators import host_matrix, solver

Mass = jax.Array | quax.Operators
"""A matrix, or the vector of a diagonal one. It may be a `BCOO` or a `Quantity`."""

_Newton = tuple[ArrayLike, jax.Array, ArrayLike]
"""The number of iterations, the state, and whether it has settled."""

_MOST_ITERATIONS = 50


def checked(mass: Any) -> Mass:
    """The mass that a user gave, planned if that is possible."""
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


def times(mass: Mass, state: PyTree) -> PyTree:
    """M times a state, whose leaves count as one vector."""
    leaves, tree = jax.tree.flatten(state)
    y = end_to_end(leaves)
    if mass.shape[0] != len(y) or (jnp.iscomplexobj(mass) and not jnp.iscomplexobj(y)):
        raise ValueError(
            f"`mass` needs a row for each of the state's {len(y)} elements, and must "
            f"be real if they are, but it is {mass.dtype}{list(mass.shape)}. "
            "(`BacksolveAdjoint` makes the state longer, so use the default adjoint.)"
        )

    def product(mass: jax.Array, y: jax.Array) -> jax.Array:
        mass = mass.astype(y.dtype)
        return mass * y if mass.ndim == 1 else jnp.matmul(mass, y, precision="highest")

    return tree.unflatten(in_pieces(quax.quaxify(product)(mass, y), leaves))


def lumped(mass: Mass, state: PyTree) -> PyTree:
    """The sum of magnitudes in each of M's rows, as a real state. Zero is algebraic."""
    ones = jax.tree.map(lambda x: jnp.ones_like(jnp.real(x)), state)
    return lax.stop_gradient(times(abs(mass), ones))


def is_singular(times_mass: Linear, like: jax.Array) -> jax.Array:
    """Whether there are algebraic equations."""
    matrix = host_matrix(LinearMap(lambda _, k: times_mass(k), (), like))
    return jnp.isnan(matrix.solve(jnp.zeros_like(like))).any()


def made_consistent(
    field: Linear,
    times_mass: Linear,
    rows: jax.Array,
    y: jax.Array,
    *,
    is_needed: jax.Array,
    is_start: jax.Array,
) -> jax.Array:
    """The state whose algebraic unknowns satisfy their equations, by Newton's method.

    After a jump in the field they must move. At the start they should hardly need to,
    but their derivatives still follow from the equations, and not from those of `y`.

    Args:
        rows: The result of `lumped`.
    """
    epsilon, push = float(jnp.finfo(y.dtype).eps), pushforward(field, y)
    share = epsilon ** (1 / 3)

    def newton_step(y: jax.Array) -> Pair:
        """The limit of ever shorter implicit steps in time, and its likely error."""
        probes = np.random.default_rng(0).normal(size=(2, len(y))).astype(y.dtype)
        slopes = abs(lax.stop_gradient(jax.vmap(lambda v: push(y, v))(probes))).max(0)
        fastest = jnp.where(rows > 0, slopes / rows, 0).max(initial=0)
        h = share / jnp.where(fastest > 0, fastest, 1)
        multiply = lambda point, k: times_mass(k) - point[1] * push(point[0], k)
        change = lambda h: solver(multiply, (y, h), y)(h * field(y))
        long, short = lax.map(change, jnp.stack([h, h / 2]))
        error = 10 * share * abs(long - short) + 100 * epsilon * abs(y)
        return 2 * short - long, lax.stop_gradient(error).max(initial=0) + 10 * epsilon

    def is_settled(y: jax.Array, step: jax.Array, error: jax.Array) -> jax.Array:
        return (abs(step) <= epsilon**0.5 * abs(y) + error).all()

    def iterate(carry: _Newton) -> _Newton:
        count, y, _ = carry
        step, error = lax.stop_gradient(newton_step(y))
        return count + 1, y + step, is_settled(y, step, error)

    def solved() -> Pair:
        goes_on = lambda carry: (carry[0] < _MOST_ITERATIONS) & ~carry[2]
        given = lax.stop_gradient(y)
        near = lax.while_loop(goes_on, iterate, (0, given, False))[1]
        near += y - given
        step, error = newton_step(near)  # This one brings the derivatives.
        # An earlier solve's result is consistent only to that solve's tolerance.
        slack = 1e-2 * abs(y) + epsilon**0.5 * abs(y).max(initial=0) + error
        has_moved = is_start & (abs(near - y) > slack).any()
        return near + step, has_moved | ~is_settled(near, step, error)

    unchanged = lambda: (y, jnp.array(False))
    moved, has_failed = lax.cond(eqxi.unvmap_any(is_needed), solved, unchanged)
    return raise_if(
        jnp.where(is_needed, moved, y),
        is_needed & has_failed,
        "The initial values are inconsistent: `mass` is singular, and `y0` does not "
        "satisfy the algebraic equations that this leaves. Solve those for `y0` first. "
        "If it does satisfy them, then they fail to determine their unknowns, at the "
        "start or after a jump: `Rodas4` needs a problem of index 1.",
    )
