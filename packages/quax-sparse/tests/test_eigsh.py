"""`eigsh`, against dense eigensolvers and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from tolerance import assert_near

import quax
from quax_sparse import BCOO, dense_limit, diags, eigsh


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def line(n, middle=2.0, side=-1.0):
    values = [side, middle, np.conj(side)]
    return scipy.sparse.diags_array(values, offsets=[-1, 0, 1], shape=(n, n)).tolil()


def pencil(n, dtype=float):
    side = -1 + 0.5j if dtype is complex else -1.0
    wells = np.random.default_rng(0).normal(size=n)
    return line(n, 0.0, side) + scipy.sparse.diags_array(wells), line(n, 4.0, 1.0) / 6


@pytest.mark.sweep
@pytest.mark.parametrize("n", [30, 150])
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("has_mass", [False, True])
def test_every_part_of_the_spectrum(n, dtype, has_mass):
    a, m = pencil(n, dtype)
    m = m if has_mass else scipy.sparse.eye_array(n)
    every = scipy.linalg.eigvalsh(a.toarray(), m.toarray())
    above = every[every > 0.3]
    wanted = {
        ("LM", None): every[np.argsort(-abs(every))[:3]],
        ("SM", None): every[np.argsort(abs(every))[:3]],
        ("SA", None): every[:3],
        ("BE", None): every[[0, -2, -1]],
        ("LM", 0.3): every[np.argsort(abs(every - 0.3))[:3]],
        ("LA", 0.3): above[:3],
    }
    mass = BCOO.from_scipy(m) if has_mass else None
    for (which, sigma), expected in wanted.items():
        w, v = map(np.asarray, eigsh(BCOO.from_scipy(a), 3, mass, sigma, which))
        np.testing.assert_allclose(w, np.sort(expected), atol=1e-11)
        np.testing.assert_allclose(a @ v, m @ v * w, atol=1e-9)
        np.testing.assert_allclose(v.conj().T @ m @ v, np.eye(3), atol=1e-11)


@pytest.mark.parametrize(("which", "sigma"), [("LM", 0.0), ("SA", None)])
def test_finds_every_copy_of_a_repeated_eigenvalue(which, sigma):
    """Twelve free strings: each has the eigenvalue zero, so the shift is singular."""
    free = line(25)
    free[0, 0] = free[-1, -1] = 1
    a = BCOO.from_scipy(scipy.sparse.block_diag([free] * 12))
    w, v = eigsh(a, 14, sigma=sigma, which=which)
    np.testing.assert_allclose(
        w, [0] * 12 + [2 - 2 * np.cos(np.pi / 25)] * 2, atol=1e-11
    )
    np.testing.assert_allclose(v.T @ v, np.eye(14), atol=1e-10)


@pytest.mark.parametrize(("which", "sign"), [("SA", 1), ("LA", -1)])
def test_finds_the_eigenvalue_zero(which, sign):
    entries = np.r_[0, 0, np.arange(150.0)]
    w = eigsh(diags(sign * entries), 4, which=which, return_eigenvectors=False)
    np.testing.assert_allclose(w, np.sort(sign * entries[:4]), atol=1e-10)


@pytest.mark.parametrize("n", [29, 50])
def test_supports_that_are_penalties(n):
    """They cut a string into three, so that each eigenvalue comes three times."""
    penalties = 1e20 * (np.arange(3 * n + 2) % (n + 1) == n)
    a = BCOO.from_scipy(line(3 * n + 2)) + diags(penalties)
    expected = 2 - 2 * np.cos(np.pi * np.array([1, 1, 1, 2, 2, 2]) / (n + 1))
    np.testing.assert_allclose(eigsh(a, 6, sigma=0.0)[0], expected)


def test_the_gradient_at_a_zero_matrix():
    total = lambda t: eigsh(t * BCOO.from_scipy(line(5)), 5)[0].sum()
    np.testing.assert_allclose(jax.jit(jax.grad(total))(0.0), 10)


@pytest.mark.parametrize("little", [0, 1e-16])
@pytest.mark.parametrize("n", [5, 99, 301])
def test_unknowns_without_mass(n, little):
    """Two springs in series make one of half the stiffness."""
    mass = diags(np.arange(n) % 2 + little * 1.0)
    w = eigsh(BCOO.from_scipy(line(n)), 2, mass, 0.0, return_eigenvectors=False)
    np.testing.assert_allclose(w, 1 - np.cos(np.array([2, 4]) * np.pi / (n + 1)))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [float, complex])
def test_derivatives_to_second_order(dtype, prepare, tools):
    n = 110
    a, m = (prepare(BCOO.from_scipy(x)) for x in pencil(n, dtype))
    ramp = np.linspace(0, 1, n)

    def dense(a, m):
        inverse = jnp.linalg.inv(jnp.linalg.cholesky(m.todense()))
        w, u = jnp.linalg.eigh(inverse @ a.todense() @ inverse.T)
        v = inverse.T @ u[:, :2]
        largest = v[abs(v).argmax(0), np.arange(2)]
        return w[:2], v * abs(largest) / largest

    def derivatives(solve):
        def loss(p):
            w, v = solve(a + diags(p[0] * ramp), m * p[1] + diags(p[2] * ramp))
            return w @ np.array([1.0, 2]) + (ramp @ v).real.sum() + v.imag.sum()

        return tools.to_second_order(loss, jnp.array([0.1, 1.2, 0.3]))

    with dense_limit(n * n), quax.strict():
        got = derivatives(lambda a, m: eigsh(a, 2, m, which="SA"))
    for x, y in zip(got, derivatives(dense)):
        assert_near(x, y, of_largest=1e-7)


def test_vmap_and_grad_inside_quaxify_in_float32(prepare):
    a, scales = prepare(BCOO.from_scipy(line(200), dtype="f4")), np.float32([1, 3])
    lowest = lambda a, s: eigsh(a * s, 1, sigma=-s / 100)[0][0]
    program = jax.vmap(jax.value_and_grad(lowest, 1), (None, 0))
    values, slopes = jax.jit(quax.quaxify(program))(a, scales)
    expected = 2 - 2 * np.cos(np.pi / 201)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, scales * expected, rtol=1e-6)
    np.testing.assert_allclose(slopes, expected, rtol=1e-3)


def test_a_repeated_eigenvalue_has_a_derivative_but_its_vector_has_none():
    a = BCOO.from_scipy(scipy.sparse.kronsum(line(12), line(12))).plan()
    solve = lambda s: eigsh(a * s, 2, sigma=0.0)  # The second's twin is left out.
    values = lambda s: (solve(s)[0],) * 2
    np.testing.assert_allclose(*jax.jit(jax.jacrev(values, has_aux=True))(1.0))
    bent = lambda s: eigsh(a + diags(s * np.arange(144.0)), 2, sigma=0.0)[1]
    turn = np.asarray(jax.jit(jax.jacfwd(bent))(0.0))
    assert np.isfinite(turn[:, 0]).all() and np.isnan(turn[:, 1]).all()
    slope = jax.jit(jax.grad(lambda s, column: bent(s)[0, column]))
    np.testing.assert_allclose(slope(0.0, 0), turn[0, 0])
    with pytest.raises(Exception, match="Eigenvalue 1 of `eigsh` is repeated"):
        slope(0.0, 1).block_until_ready()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a": scipy.sparse.triu(line(200))}, "symmetric.*both triangles"),
        ({"a": line(200, np.nan)}, "finite"),
        ({"M": line(200, 1.0)}, "positive definite"),
        ({"M": line(200, 1.0), "sigma": 0.0}, "positive definite"),
        ({"which": "SA", "maxiter": 1}, "did not converge"),
        ({"M": line(3)}, "square matrices of one size"),
        ({"k": 201}, "from 1 to 200"),
        ({"which": "lowest"}, "one of"),
        ({"sigma": np.zeros(2)}, "one real number"),
    ],
)
def test_failures_are_clear(options, message):
    options = {
        name: BCOO.from_scipy(x) if scipy.sparse.issparse(x) else x
        for name, x in ({"a": line(200)} | options).items()
    }
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(eigsh(**options))
