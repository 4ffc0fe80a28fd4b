"""Controlled and stochastic equations with units, against unit-free diffrax in SI.

Set QUAX_EXHAUSTIVE=1 to run every solver.
"""

import os

import diffrax as dfx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pint
import pytest
from tolerance import assert_near

from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve

pytestmark = pytest.mark.sweep

EXHAUSTIVE = bool(os.environ.get("QUAX_EXHAUSTIVE"))


def path(make, shape=(), levy_area=dfx.SpaceTimeLevyArea):
    key = jax.random.key(0)
    return dfx.VirtualBrownianTree(
        0, make(1, "s"), make(0.004, "s"), shape, key, levy_area
    )


def in_si(number, unit):
    return jnp.asarray(number, float)


def retyped(number, unit):
    units = {
        "s": "ms",
        "m": "km",
        "m/s": "mm/min",
        "1/s": "1/h",
        "m/s^1.5": "cm/min^1.5",
    }
    return Q(number, unit).to(units.get(unit, unit))


def assert_same_as_in_si(solve, units):
    got, expected = (
        jax.tree.leaves(solve(retyped), lambda x: isinstance(x, Q)),
        jax.tree.leaves(solve(in_si)),
    )
    for ours, theirs, unit in zip(got, expected, units, strict=True):
        assert_near(ours.m_as(unit), theirs, rtol=1e-3, of_largest=1e-4)


MORE_SOLVERS = [
    "Euler", "EulerHeun", "GeneralShARK", "Heun", "ItoMilstein", "ReversibleHeun",
    "SEA", "SlowRK", "SPaRK", "SRA1", "StratonovichMilstein",
]  # fmt: skip


@pytest.mark.parametrize("name", ["ShARK"] + EXHAUSTIVE * MORE_SOLVERS)
def test_noise_on_one_leaf_of_the_state(name):
    def solve(make):
        drift = dfx.ODETerm(lambda t, y, args: (y[1], -args[0] * y[1]))
        shape = (jax.ShapeDtypeStruct((), "float32"),) * 2
        noise = dfx.ControlTerm(
            lambda t, y, args: (jnp.zeros(()), args[1]), path(make, shape)
        )
        start, args = (
            (make(0, "m"), make(1, "m/s")),
            (make(2, "1/s"), make(0.5, "m/s^1.5")),
        )
        terms = dfx.MultiTerm(drift, noise)
        solver = getattr(dfx, name)()
        return diffeqsolve(
            terms, solver, 0, make(1, "s"), make(0.125, "s"), start, args
        ).ys

    assert_same_as_in_si(solve, ["m", "m/s"])


def test_multiplicative_noise_as_a_linear_operator():
    def solve(make):
        volatility = make(0.3, "s^-0.5")
        diagonal = lambda t, y, _: lx.DiagonalLinearOperator(volatility * y)
        noise = dfx.ControlTerm(diagonal, path(make, (2,), dfx.BrownianIncrement))
        terms = dfx.MultiTerm(dfx.ODETerm(lambda t, y, _: 0.0), noise)
        solver = dfx.StratonovichMilstein()
        return diffeqsolve(
            terms, solver, 0, make(1, "s"), make(0.125, "s"), make([1, 2], "m")
        ).ys

    assert_same_as_in_si(solve, ["m"])


def test_brownian_motion_is_in_the_root_of_time():
    def spread(key, sigma):
        noise = dfx.ControlTerm(lambda t, y, _: sigma, dfx.UnsafeBrownianPath((), key))
        return diffeqsolve(
            noise,
            dfx.Euler(),
            0,
            Q(1, "min"),
            Q(15, "s"),
            Q(0, "km"),
            adjoint=dfx.ForwardMode(),
        ).ys[0]

    keys = jax.random.split(jax.random.key(1), 4000)
    ends = jax.vmap(spread, (0, None))(keys, Q(2, "m/s^0.5"))
    assert_near(ends.var().m_as("m^2"), 4 * 60, rtol=0.07)
    with pytest.raises(pint.DimensionalityError, match="times the control"):
        spread(keys[0], Q(2, "m/s"))


@pytest.mark.parametrize(
    "name", ["ALIGN"] + EXHAUSTIVE * ["ShOULD", "QUICSORT", "Heun"]
)
def test_langevin_solvers(name):
    levy_area = dfx.SpaceTimeLevyArea if name == "ALIGN" else dfx.SpaceTimeTimeLevyArea

    def solve(make):
        gamma, u, width = make(2, "1/s"), make(3, "m^2/s^2"), make(0.5, "m")
        noise = path(make, levy_area=levy_area)
        terms = dfx.MultiTerm(
            dfx.UnderdampedLangevinDriftTerm(gamma, u, lambda x, width: x / width**2),
            dfx.UnderdampedLangevinDiffusionTerm(gamma, u, noise),
        )
        start, solver = (make(1, "m"), make(1, "m/s")), getattr(dfx, name)()
        return diffeqsolve(
            terms, solver, 0, make(1, "s"), make(0.125, "s"), start, width
        ).ys

    assert_same_as_in_si(solve, ["m", "m/s"])


@pytest.mark.parametrize("as_ode", [False, True])
def test_an_interpolated_control(as_ode):
    heat = dfx.LinearInterpolation(Q([0, 30, 120], "s"), Q([0, 3, 8], "kJ"))
    term = dfx.ControlTerm(lambda t, y, capacity: 1 / capacity, heat)
    term = term.to_ode() if as_ode else term
    sol = diffeqsolve(
        term, dfx.Midpoint(), 0, Q(2, "min"), Q(15, "s"), Q(20, "°C"), Q(400, "J/K")
    )
    assert_near(sol.ys.m_as("°C"), [40], rtol=1e-5)


def test_a_term_of_the_users_own():
    class Rolling(dfx.AbstractTerm):
        radius: Q

        def vf(self, t, y, args):
            return self.radius

        def contr(self, t0, t1, **kwargs):
            return (t1 - t0) * Q(60, "rpm")

        def prod(self, vf, control):
            return vf * control

    sol = diffeqsolve(
        Rolling(Q(50, "cm")), dfx.Heun(), 0, Q(2, "s"), Q(1, "s"), Q(0, "km")
    )
    assert_near(sol.ys.m_as("m"), [2 * np.pi], rtol=1e-5)
