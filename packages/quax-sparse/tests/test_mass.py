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


@pytest.mark.sweep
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
def test_derivatives_within_the_first_step_follow_the_constraint():
    times = np.array([0, 0.001, 1])

    def second(k, first):
        field = lambda t, y: jnp.array([-y[0], y[0] + y[1] - k])
        saveat, y0 = diffrax.SaveAt(ts=times), jnp.array([first, 0])
        return integrate(field, [1.0, 0], y0, saveat=saveat).ys[:, 1]

    by_k, by_first = jax.jit(jax.jacrev(second, (0, 1)))(1.0, 1.0)
    np.testing.assert_allclose(by_k, 1, rtol=1e-5)
    np.testing.assert_allclose(by_first, -np.exp(-times), rtol=1e-5)


@pytest.mark.sweep
def test_a_start_is_mended_if_near_and_refused_if_far_and_a_jump_is_followed():
    def field(t, y):
        source = jnp.where(t < 0.5, 2.0, 10.0)
        return jnp.array([1e6 * y[1] - y[0], y[1] ** 3 + y[1] - source])

    controller = diffrax.PIDController(1e-6, 1e-6, jump_ts=[0.5])
    options = {"stepsize_controller": controller}
    solve = jax.vmap(
        lambda z: integrate(field, [1.0, 0], jnp.array([1e6, z]), **options)
    )
    got = jax.jit(solve)(jnp.array([1, 1.003])).ys[:, 0]
    np.testing.assert_allclose(got, [[1e6 * (2 - np.exp(-0.5)), 2]] * 2, rtol=1e-5)
    with pytest.raises(Exception, match="inconsistent"):
        jax.block_until_ready(jax.jit(solve)(jnp.array([1.0, 0.0])))


@pytest.mark.sweep
def test_a_nearly_singular_mass_takes_any_start():
    mass = np.array([[1 + 1e-6, -1], [-1, 1 + 1e-6]])
    got = integrate(lambda t, y: -y, mass, jnp.array([1.0, 0])).ys[0]
    expected = scipy.linalg.expm(-np.linalg.inv(mass))[:, 0]
    np.testing.assert_allclose(got, expected, rtol=1e-5)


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
