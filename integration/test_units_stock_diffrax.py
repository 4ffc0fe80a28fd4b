"""Unmodified diffrax under `quaxify`, on quantities."""

import diffrax as dfx
import jax
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
from quax_units import Quantity as Q

pytestmark = pytest.mark.sweep


def close(quantity, expected, unit, tolerance=1e-4):
    assert_near(quantity.m_as(unit), expected, rtol=tolerance)


def solve(field, y0, args, solver, dt0, save=None, **options):
    saveat = dfx.SaveAt(**(save or {"t1": True}))
    t0, t1 = quax.lift((Q(0, "s"), Q(1, "s")))
    term = dfx.ODETerm(field)
    return dfx.diffeqsolve(
        term, solver, t0, t1, dt0, y0, args, saveat=saveat, **options
    )


def decay(t, y, rate):
    return -rate * y


def spring(t, y, omega):
    return y[1], -(omega**2) * y[0]


def test_decay_saved_at_several_times_with_adaptive_steps():
    sol = quax.quaxify(solve)(
        decay,
        Q(1, "km"),
        Q(1, "1/s"),
        dfx.Tsit5(),
        Q(100, "ms"),
        {"ts": Q([0.25, 0.5, 1], "s")},
        stepsize_controller=dfx.PIDController(1e-5, Q(1, "mm")),
    )
    close(sol.ys, np.exp([-0.25, -0.5, -1]), "km")
    close(sol.ts, [0.25, 0.5, 1], "s")


def test_an_oscillator():
    start = (Q(1, "m"), Q(0, "m/s"))
    sol = quax.quaxify(solve)(spring, start, Q(1, "1/s"), dfx.Dopri5(), Q(0.1, "s"))
    close(sol.ys[0], [np.cos(1)], "m")
    close(sol.ys[1], [-np.sin(1)], "m/s")


def test_saving_steps():
    sol = quax.quaxify(solve)(
        decay,
        Q(1, "km"),
        Q(60, "1/min"),
        dfx.Euler(),
        Q(0.5, "s"),
        {"steps": True},
        max_steps=3,
    )
    close(sol.ys, [0.5, 0.25, np.inf], "km")


def test_a_wrong_field_is_refused():
    with pytest.raises(pint.DimensionalityError):
        quax.quaxify(solve)(
            lambda t, y, _: y, Q(1, "m"), None, dfx.Euler(), Q(0.1, "s")
        )


def end(rate, y0, dt0):
    return solve(decay, y0, rate, dfx.Heun(), dt0, max_steps=128).ys[0]


def test_grad_inside():
    slope = quax.quaxify(jax.grad(end))(Q(1, "1/s"), Q(1, "km"), Q(0.01, "s"))
    close(slope, -np.exp(-1), "km s", 1e-3)


def test_grad_outside():
    in_km = lambda rate: quax.quaxify(end)(rate, Q(1, "km"), Q(0.01, "s")).m_as("km")
    close(jax.grad(in_km)(Q(1, "1/s")), -np.exp(-1), "1/s", 1e-3)


@pytest.mark.parametrize(
    ("solver", "dt0"), [(dfx.Kvaerno3(), Q(0.1, "s")), (dfx.Bosh3(), None)]
)
def test_what_is_not_consistent_raises(solver, dt0):
    controller = dfx.PIDController(1e-5, Q(1, "mm"))
    with pytest.raises(pint.DimensionalityError, match="one dimension"):
        quax.quaxify(solve)(
            decay, Q(1, "km"), Q(1, "1/s"), solver, dt0, stepsize_controller=controller
        )
