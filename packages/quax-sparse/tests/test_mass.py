"""`Rodas4` with a mass matrix, against scipy and closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse

from quax_sparse import BCOO, dense_limit, diags
from quax_sparse.diffrax import Rodas4


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def integrate(field, mass, y0, t1=1.0, *, t0=0.0, tolerance=1e-7, **options):
    controller = diffrax.PIDController(tolerance, tolerance / 1000)
    options = {"stepsize_controller": controller, "dt0": None} | options
    term = diffrax.ODETerm(lambda t, y, _: field(t, y))
    return diffrax.diffeqsolve(term, Rodas4(mass), t0, t1, y0=y0, **options)


def robertson(t, y):
    slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return jnp.array([-slow, slow - fast, y.sum() - 1])


def test_robertson_as_a_dae_and_its_inconsistent_starts():
    solve = jax.jit(lambda y0: integrate(robertson, diags([1.0, 1, 0]), y0, 1e4).ys[0])

    def ode(t, y):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [-slow, slow - fast, fast]

    expected = scipy.integrate.solve_ivp(
        ode, (0, 1e4), [1, 0, 0], "Radau", rtol=1e-10, atol=1e-14
    ).y[:, -1]
    np.testing.assert_allclose(solve(jnp.array([1.0, 0, 0])), expected, rtol=1e-5)
    for y0 in ([1.0, 0, 0.1], [0.999, 0, 0]):
        with pytest.raises(Exception, match="initial values are inconsistent"):
            solve(jnp.array(y0)).block_until_ready()


@pytest.mark.parametrize("planned", [True, False])
def test_heat_with_a_consistent_mass_and_its_gradient(planned):
    n, band = 300, lambda *x: diags(list(x), [-1, 0, 1], shape=(n, n))
    mass, stiffness = band(1 / 6, 4 / 6, 1 / 6) / n, band(-1.0, 2.0, -1.0) * n
    y0, c = np.sin(np.pi * np.arange(1, n + 1) / (n + 1)), np.cos(np.pi / (n + 1))
    rate = n * n * (2 - 2 * c) / ((4 + 2 * c) / 6)
    mass = mass if planned else BCOO.from_scipy(mass.to_scipy())
    end = lambda s, mass: integrate(lambda t, y: -(stiffness @ y), s * mass, y0, 0.1)
    with dense_limit(n * n * 4):
        total = jax.value_and_grad(lambda s, mass: end(s, mass).ys.sum())
        got = jax.jit(total)(1.0, mass)
    expected = y0.sum() * np.exp(-0.1 * rate)
    np.testing.assert_allclose(got, (expected, 0.1 * rate * expected), rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_mass_with_no_zero_row(dtype):
    """A capacitor between two nodes, each with a resistor to the ground."""
    mass = 1e-6 * np.array([[1, -1], [-1, 1]], dtype)
    field = lambda t, v: -v / np.array([1e3, 3e3], dtype)
    solve = jax.jit(lambda v: integrate(field, mass, v, 4e-3, tolerance=1e-4).ys[0])
    start = np.array([1, -3], dtype)
    np.testing.assert_allclose(solve(start), start / np.e, rtol=1e-3)
    with pytest.raises(Exception, match="inconsistent"):
        solve(abs(start)).block_until_ready()


@pytest.mark.sweep
def test_complex_and_real_leaves_backwards_in_time():
    def field(t, y):
        return {"a": 2j * y["a"], "b": y["b"] - y["a"].real}

    y0 = {"a": jnp.array(1 + 0j), "b": jnp.array(1.0)}
    got = integrate(field, jnp.array([2.0, 0]), y0, -1.0).ys
    np.testing.assert_allclose(got["a"], np.exp(-1j), rtol=1e-5)
    np.testing.assert_allclose(got["b"], np.cos(1), rtol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (lambda y: 2 - y / (1e-10 + y), 1),
        (lambda y: 1 - jnp.tanh(y / 1e-9) / 2, 0.5),
        (lambda y: 2 - jnp.sqrt(y + 1e-20) / (1e-5 + jnp.sqrt(y + 1e-20)), 1),
    ],
)
def test_steep_starts_with_a_small_mass(field, expected):
    both = lambda t, y: jnp.array([1e-8 * field(y[0]), y[1] - 2 * y[0]])
    got = integrate(both, jnp.array([1e-8, 0]), jnp.zeros(2), tolerance=1e-4).ys[0]
    np.testing.assert_allclose(got, [expected, 2 * expected], rtol=2e-3)


@pytest.mark.sweep
def test_a_small_mass_is_no_steady_state():
    event = diffrax.Event(diffrax.steady_state_event(1e-6, 1e-6))
    field = lambda t, y: 1e-9 * (1 - y)
    got = integrate(field, jnp.full(2, 1e-9), jnp.zeros(2), jnp.inf, event=event)
    np.testing.assert_allclose(got.ys[0], 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("mass", "error", "message"),
    [
        (np.ones((2, 3)), ValueError, r"square.*\(2, 3\)"),
        (np.eye(3), ValueError, "state's 2 elements"),
        (1j * np.eye(2), ValueError, "must be real"),
        (scipy.sparse.eye_array(2), TypeError, "from_scipy"),
    ],
)
def test_a_bad_mass(mass, error, message):
    with pytest.raises(error, match=message):
        integrate(lambda t, y: -y, mass, jnp.ones(2))
