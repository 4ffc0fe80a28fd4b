"""Arrays with several units in diffrax and optax, and the cart and pole example."""

import runpy
import types

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pint
import pytest
import scipy.integrate
import scipy.linalg
from coherent import numbers
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_sparse import BCOO
from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve
from quax_units.optax import scaled

G, LENGTH = Q(9.8, "m/s^2"), Q(100, "cm")
ATOL = Q([1e-4, 1e-6], ["deg/s", "rad"])


def pendulum(t, y, args):
    return jnp.array([-G / LENGTH * jnp.sin(y[1]), y[0]])


def reference(times, start=(0, 0.5)):
    field = lambda t, y: [-9.8 * np.sin(y[1]), y[0]]
    solution = scipy.integrate.solve_ivp(
        field, (0, times[-1]), start, t_eval=times, rtol=1e-10, atol=1e-12
    )
    return solution.y.T


def swing(y0, solver=None, field=pendulum, **options):
    options.setdefault("stepsize_controller", diffrax.PIDController(1e-6, ATOL))
    term, solver = diffrax.ODETerm(field), solver or diffrax.Tsit5()
    return diffeqsolve(term, solver, 0, Q(4, "s"), Q(10, "ms"), y0, **options)


START = qnp.array([Q(0, "rad/min"), Q(0.5, "rad").to("deg")])


@pytest.mark.sweep
@pytest.mark.parametrize("solver", [diffrax.Tsit5(), diffrax.Kvaerno5()])
def test_pendulum(solver):
    saveat = diffrax.SaveAt(ts=Q([1000, 4000], "ms"), dense=True)
    solution = swing(START, solver, saveat=saveat)
    assert solution.ys.units == START.units
    assert_near(numbers(solution.ys), reference([1, 4]), of_largest=1e-3)
    halfway = reference([2])[0]
    assert_near(numbers(solution.evaluate(Q(2, "s"))), halfway, of_largest=1e-3)
    rates = [-9.8 * np.sin(halfway[1]), halfway[0]]
    assert_near(numbers(solution.derivative(Q(2, "s"))), rates, of_largest=1e-2)


def test_wrong_rate_or_tolerance_names_the_entry():
    swapped = lambda t, y, args: pendulum(t, y, args)[::-1]
    with pytest.raises(
        pint.DimensionalityError, match=r"entry 0.*rad/\(min·s\).*rad/min"
    ):
        swing(START, field=swapped)
    with pytest.raises(pint.DimensionalityError, match=r"entry 0.*atol"):
        swing(START, stepsize_controller=diffrax.PIDController(1e-6, Q(1e-6, "rad")))
    with pytest.raises(pint.DimensionalityError, match="Give that zero a unit"):
        swing(
            Q([1, 0], ["rad/s", None]), stepsize_controller=diffrax.ConstantStepSize()
        )


def test_event_and_saved_function():
    event = diffrax.Event(lambda t, y, args, **_: y[1], optimistix.Newton(1e-5, 1e-5))
    saveat = diffrax.SaveAt(t0=True, t1=True, fn=lambda t, y, _: y * jnp.array([t, 1]))
    solution = swing(START, event=event, saveat=saveat)
    period = 4 * scipy.special.ellipk(np.sin(0.25) ** 2) / np.sqrt(9.8)
    assert_near(solution.ts[-1].m_as("s"), period / 4, rtol=1e-4)
    speed = -np.sqrt(2 * 9.8 * (1 - np.cos(0.5)))
    assert_near(
        numbers(solution.ys), [[0, 0.5], [speed * period / 4, 0]], of_largest=1e-3
    )


@pytest.mark.sweep
@pytest.mark.parametrize("wrap", [lambda f: f, quax.quaxify], ids=["outside", "inside"])
def test_batches_and_derivatives_of_a_solve(wrap):
    end = lambda y0: swing(y0).ys[-1]
    starts = qnp.stack([START, START / 2])
    expected = [reference([4], (0, angle))[0] for angle in (0.5, 0.25)]
    assert_near(numbers(wrap(jax.vmap(end))(starts)), expected, of_largest=1e-3)
    steps = 1e-5 * np.eye(2)
    ends = [reference([4], (0, 0.5) + step)[0] for step in [*steps, *-steps]]
    slopes = (np.array(ends[:2]) - ends[2:]).T / 2e-5
    jacobian = wrap(quax_units.jacrev(end))(START)
    assert_near(jacobian.m_as([["", "1/s"], ["s", ""]]), slopes, of_largest=2e-3)


def test_reactor_with_a_temperature_and_a_rate_of_zero():
    def field(t, y, k):
        return jnp.array([-k * y[0], k * y[0] * Q(2, "K*L/mol"), 0])

    y0 = Q([3, 20, 1], ["mol/L", "degC", "bar"])
    term, k = diffrax.ODETerm(field), Q(1, "1/min")
    end = diffeqsolve(term, diffrax.Tsit5(), 0, Q(60, "s"), Q(1, "s"), y0, k).ys[-1]
    assert_near(end.m_as(y0.units), [3 / np.e, 26 - 6 / np.e, 1], rtol=1e-4)


def test_optimiser_steps_a_mixed_vector_alike_in_any_units():
    times, sizes = Q([1, 2, 3], "s"), Q([1, 2], ["m/s", "m"])
    loss = lambda p: jnp.sum((p[0] * times + p[1] - Q([3, 5, 7], "m")) ** 2)

    def fit(p, optimiser, grad):
        state = optimiser.init(p)
        for _ in range(4):
            updates, state = optimiser.update(grad(p), state, p)
            p = optax.apply_updates(p, updates)
        return p

    times_in_s, data = np.array([1, 2, 3]), np.array([3, 5, 7])
    bare = lambda u: jnp.sum((u[0] * times_in_s + 2 * u[1] - data) ** 2) / 4
    expected = fit(jnp.array([1.0, 0.0]), optax.adamw(0.1), jax.grad(bare)) * np.array(
        [1, 2]
    )
    for units in (["m/s", "m"], ["km/h", "mm"]):
        optimiser = scaled(optax.adamw(0.1), sizes, Q(4, "m^2"))
        start = Q([1, 0], ["m/s", "m"]).to(units)
        assert_near(
            numbers(fit(start, optimiser, quax_units.grad(loss))), expected, 1e-4
        )


def test_optimiser_leaves_zeros_with_no_unit_alone():
    A = qnp.diag(Q([2, 3], ["m", "s"]))
    loss = lambda A: A[0].sum() * A[1].sum()
    optimiser = scaled(optax.sgd(1.0), Q(1, [["m"], ["s"]]), Q(1, "m*s"))
    outside = quax_units.grad(loss)(A)
    for gradient in (outside, quax.quaxify(jax.grad(loss))(A)):
        updates, _ = optimiser.update(gradient, optimiser.init(A), A)
        assert optax.apply_updates(A, updates).magnitude.tolist() == [[-1, 0], [0, 1]]


def test_sparse_magnitude():
    matrix = Q(BCOO.from_dense(jnp.array([[2.0, 0], [0, 3]])), [["km"], ["s"]])
    with quax.strict():
        assert_near((matrix @ Q([1, 2], "kg")).m_as(["kg*m", "kg*s"]), [2000, 6])


@pytest.mark.sweep
def test_cart_and_pole(repository, tmp_path):
    example = runpy.run_path(str(repository / "docs/examples/cart_pole.py"))
    example = types.SimpleNamespace(**example)
    gain, states, estimates = example.main(tmp_path / "picture.png")

    # The linearised motion in SI, by hand, and its midpoint step.
    rates = np.zeros((5, 5))
    rates[0, 1], rates[1, 2], rates[2, 3], rates[3, 2] = 1, -0.981, 1, 1.1 * 9.81 / 0.5
    rates[1, 4], rates[3, 4] = 1, -2
    step = np.eye(5) + 0.02 * rates + 0.02**2 / 2 * rates @ rates
    A, B = step[:4, :4], step[:4, 4:]
    costs = np.diag(np.array([0.1, 0.5, np.radians(5), np.radians(50)]) ** -2.0)
    P = scipy.linalg.solve_discrete_are(A, B, costs, np.eye(1) / 4)
    expected = np.linalg.solve(1 / 4 + B.T @ P @ B, B.T @ P @ A)
    assert_near(gain.m_as(["N/m", "N*s/m", "N", "N*s"]), expected, rtol=1e-3)

    late, errors = numbers(states[-50:]), numbers((estimates - states)[-50:])
    # Within what the controller was told to tolerate.
    assert abs(late[:, 2]).max() < np.radians(5) and abs(late[:, 0]).max() < 0.1
    assert errors[:, 2].std() < np.radians(0.5)  # Better than the sensor.
    assert (tmp_path / "picture.png").stat().st_size > 10_000
