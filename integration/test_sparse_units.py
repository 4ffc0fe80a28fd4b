"""Sparse diagonals and solvers, with quantities."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jl
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
from quax_sparse import diags, eigsh, eye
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


def springs(n=120):
    return diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n))


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: jl.lu_solve(jl.lu_factor(a), b),
        lambda a, b: jl.cho_solve(jl.cho_factor(a), b),
        lambda a, b: jl.solve(a, b, assume_a="pos"),
        lambda a, b: jl.solve_triangular(a, b, lower=True),
        lambda a, b: jnp.linalg.lstsq(a, b)[0],
    ],
    ids=["lu", "cholesky", "positive", "triangular", "lstsq"],
)
def test_a_sparse_solve_with_units(solve):
    a, b = springs() + eye(120), jnp.linspace(0, 1, 120)
    with quax.strict():
        got = quax.quaxify(solve)(Quantity(a, "kN/m"), Quantity(b, "N"))
        of_numbers = quax.quaxify(solve)(a, Quantity(b, "N"))
    for x in (got.m_as("mm"), of_numbers.m_as("N")):
        assert_near(x, solve(a.todense(), b), of_largest=1e-5)


def test_a_sparse_determinant_with_units():
    ratio = lambda a, b: jnp.linalg.slogdet(a)[1] - jnp.linalg.slogdet(b)[1]
    with quax.strict():
        got = quax.quaxify(ratio)(Quantity(springs(), "km"), Quantity(springs(), "m"))
    assert_near(got, 120 * np.log(1000), rtol=1e-5)


def test_modes_with_units():
    def lowest(grams, sigma=0.0):
        mass = Quantity(eye(120) * grams, "g")
        return eigsh(Quantity(springs(), "kN/m"), 1, mass, sigma)

    square = 1e6 * (2 - 2 * np.cos(np.pi / 121)) / 5
    values, vectors = lowest(5.0, Quantity(1.0, "1/min^2"))
    assert_near(values.m_as("1/s^2"), [square], rtol=1e-5)
    assert_near(5 * (vectors**2).sum().m_as("1/g"), 1.0, rtol=1e-5)
    slope = jax.grad(lambda grams: lowest(grams)[0].m_as("1/s^2")[0])(5.0)
    assert_near(slope, -square / 5, rtol=1e-4)
    with pytest.raises(pint.DimensionalityError):
        lowest(5.0, 1.0)
