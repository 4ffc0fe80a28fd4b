"""A large `jnp.eye` or `jnp.diag` beside quantities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tolerance import assert_near

import quax
from quax_sparse import eye
from quax_units import Quantity

N = 100_000


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("diagonal", "want"),
    [
        (lambda k: k[0] * jnp.eye(N), 2000),
        (jnp.diag, 2000),
        (lambda k: jax.jacfwd(lambda x: k * x**2)(jnp.ones(N)), 4000),
    ],
    ids=["eye", "diag", "jacfwd"],
)
def test_a_huge_diagonal_with_a_unit_stays_sparse(diagonal, want, jit):
    stiffness, springs = Quantity(eye(N), "N/m"), Quantity(np.full(N, 2.0), "kN/m")
    total = jit(quax.quaxify(lambda a, k: a + diagonal(k)))(stiffness, springs)
    assert_near(total.m_as("N/m").data, np.full(N, want + 1), rtol=1e-6)


@pytest.mark.parametrize(
    "doubling", [lambda x: 2 * jnp.eye(1024), lambda x: jnp.diag(x + 1)]
)
def test_the_zeros_of_a_large_diagonal_fit_any_unit(doubling):
    units = ["m", "s"] * 512
    double = jax.jit(quax.quaxify(lambda state, x: doubling(x) @ state))
    got = double(Quantity(np.arange(1024.0), units), jnp.ones(1024))
    assert_near(got.m_as(units), 2 * np.arange(1024.0))


@pytest.mark.parametrize(
    ("program", "units", "want"),
    [
        (lambda q: jnp.linalg.inv(jnp.diag(q)).diagonal(), ["1/m", "1/s"], 0.5),
        (lambda q: jnp.linalg.solve(2 * jnp.eye(len(q)), q), ["m", "s"], 1),
    ],
    ids=["inv", "solve"],
)
def test_a_large_eye_is_a_plain_array_to_several_units(program, units, want):
    out = jax.jit(quax.quaxify(program))(Quantity(np.full(1024, 2.0), ["m", "s"] * 512))
    assert_near(out.m_as(units * 512), np.full(1024, want), rtol=1e-6)
