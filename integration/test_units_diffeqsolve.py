"""`quax_units.diffrax.diffeqsolve` against closed forms and unit-free diffrax.

Set QUAX_EXHAUSTIVE=1 to run every solver and adjoint.
"""

import inspect
import os

import diffrax as dfx
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import optimistix as optx
import pint
import pytest
from tolerance import assert_near

import quax
import quax_units
import quax_units.diffrax as qdfx
from quax_units import Quantity as Q

EXHAUSTIVE = bool(os.environ.get("QUAX_EXHAUSTIVE"))
OMEGA = Q(1, "1/s")
START = (Q(100, "cm"), Q(0, "km/h"))
ATOL = (Q(1, "µm"), Q(1, "µm/s"))
DECAY = dfx.ODETerm(lambda t, y, rate: -rate * y)
SPRING = dfx.ODETerm(lambda t, y, omega: (y[1], -(omega**2) * y[0]))


def close(quantity, expected, unit, tolerance=1e-4):
    assert_near(quantity.m_as(unit), expected, tolerance, tolerance)


def decay(rate=OMEGA, y0=None, solver=None, dt0=0.05, **options):
    y0, dt0 = Q(1, "km") if y0 is None else y0, dt0 and Q(dt0, "s")
    return qdfx.diffeqsolve(
        DECAY, solver or dfx.Tsit5(), 0, Q(1000, "ms"), dt0, y0, rate, **options
    )


def oscillate(solver, dt0, terms=SPRING, omega=OMEGA, **options):
    return qdfx.diffeqsolve(terms, solver, 0, Q(1, "s"), dt0, START, omega, **options)


def assert_oscillated(sol, tolerance=1e-4):
    assert [y.units for y in sol.ys] == [y.units for y in START]
    close(sol.ys[0][-1], np.cos(1), "m", tolerance)
    close(sol.ys[1][-1], -np.sin(1), "m/s", tolerance)


def solvers(usual, others):
    return pytest.mark.parametrize("name", usual.split() + EXHAUSTIVE * others.split())


def test_the_signature_is_diffraxs():
    theirs = list(inspect.signature(dfx.diffeqsolve).parameters)
    ours = list(inspect.signature(qdfx.diffeqsolve).parameters)
    assert ours == [name for name in theirs if name != "discrete_terminating_event"]


def test_a_plain_problem_passes_straight_through():
    problem = (DECAY, dfx.Euler(), 0, 1, 0.1, 1.0, 1.0)
    assert eqx.tree_equal(qdfx.diffeqsolve(*problem), dfx.diffeqsolve(*problem))


@solvers(
    "Euler",
    "Heun Midpoint Ralston Bosh3 Tsit5 Dopri5 Dopri8 LeapfrogMidpoint ReversibleHeun",
)
def test_fixed_steps(name):
    assert_oscillated(oscillate(getattr(dfx, name)(), Q(1, "ms")), 1e-3)


@solvers("Kvaerno3", "Bosh3 Tsit5 Dopri5 Dopri8 Kvaerno4 Kvaerno5")
def test_adaptive_steps_with_a_tolerance_for_each_leaf(name):
    controller = dfx.PIDController(1e-6, ATOL, dtmin=Q(1, "µs"), dtmax=Q(100, "ms"))
    sol = oscillate(getattr(dfx, name)(), None, stepsize_controller=controller)
    assert_oscillated(sol)
    assert sol.stats["num_accepted_steps"] >= 10


@solvers("KenCarp3", "KenCarp4 KenCarp5 Sil3")
def test_implicit_explicit_solvers(name):
    half = dfx.ODETerm(lambda t, y, omega: (y[1] / 2, -(omega**2) * y[0] / 2))
    terms = dfx.MultiTerm(half, half)
    controller = dfx.PIDController(1e-4, (Q(0.1, "mm"), Q(0.1, "mm/s")))
    sol = oscillate(getattr(dfx, name)(), None, terms, stepsize_controller=controller)
    assert_oscillated(sol, 1e-3)


def test_a_root_finder_with_its_own_tolerances():
    solver = lambda atol: dfx.ImplicitEuler(optx.Newton(1e-4, atol))
    assert_oscillated(oscillate(solver((Q(1, "mm"), Q(1, "mm/s"))), Q(1, "ms")), 1e-3)
    with pytest.raises(pint.DimensionalityError, match="root finder's `atol`"):
        oscillate(solver(1e-6), Q(1, "ms"))


def test_a_symplectic_solver():
    terms = (dfx.ODETerm(lambda t, v, _: v), dfx.ODETerm(lambda t, x, w: -(w**2) * x))
    assert_oscillated(oscillate(dfx.SemiImplicitEuler(), Q(1, "ms"), terms), 1e-3)


def test_tolerances_mean_the_same_in_any_unit():
    def solve(length, speed):
        start = (Q(1, "mm").to(length), Q(0, speed))
        controller = dfx.PIDController(0, (Q(10, "nm"), Q(1, "m/s")))
        return qdfx.diffeqsolve(
            SPRING,
            dfx.Bosh3(),
            0,
            Q(20, "s"),
            Q(0.1, "s"),
            start,
            OMEGA,
            stepsize_controller=controller,
        )

    coarse, fine = solve("km", "km/s"), solve("µm", "mm/h")
    assert abs(coarse.stats["num_steps"] - fine.stats["num_steps"]) <= 3
    close(coarse.ys[0], [np.cos(20)], "mm", 2e-3)


def test_a_wrong_field_names_the_leaf_and_both_units():
    slip = dfx.ODETerm(lambda t, y, omega: (y[0], -(omega**2) * y[0]))
    start = (Q(1, "m"), Q(0, "m/s"))
    with pytest.raises(
        pint.DimensionalityError, match=r"y0\[0\] must be in m/s .* is in m\."
    ):
        qdfx.diffeqsolve(slip, dfx.Tsit5(), 0, Q(1, "s"), Q(0.1, "s"), start, OMEGA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stepsize_controller": dfx.PIDController(1e-3, 1e-6)}, r"`atol`.*Quantity\("),
        ({"stepsize_controller": dfx.PIDController(1e-3, Q(1, "s"))}, "`atol`"),
        ({"stepsize_controller": dfx.PIDController(1e-3, 0, dtmax=0.1)}, "`dtmax`"),
        ({"saveat": dfx.SaveAt(ts=[0.5])}, "`saveat.ts`"),
        ({"solver_state": (True, 0.0)}, "no record of its units"),
    ],
)
def test_bare_numbers_are_refused(options, message):
    with pytest.raises(pint.DimensionalityError, match=message):
        decay(**options)


def test_diffraxs_own_constructors_take_times_with_units():
    for ts in (Q([1, 2], "s"), [Q(1, "s"), Q(2000, "ms")]):
        assert dfx.SaveAt(ts=ts).subs.ts.m_as("s").tolist() == [1, 2]
        assert dfx.StepTo(ts).ts.m_as("s").tolist() == [1, 2]
    clipped = dfx.PIDController(1e-3, Q(1, "mm"), jump_ts=Q([2, 1], "h"))
    assert clipped.jump_ts.m_as("min").tolist() == [60, 120]
    assert dfx.SaveAt(ts=[1, 2]).subs.ts.tolist() == [1, 2]


def test_a_steady_state_needs_tolerances_per_time():
    controller = dfx.PIDController(1e-3, Q(1, "mm"))
    with pytest.raises(pint.DimensionalityError, match="one dimension"):
        decay(event=dfx.Event(dfx.steady_state_event()), stepsize_controller=controller)


def test_every_saveat():
    subs = {
        "ts": dfx.SubSaveAt(t0=True, ts=Q([0.5, 1], "s").to("min")),
        "steps": dfx.SubSaveAt(steps=2),
        "fn": dfx.SubSaveAt(
            t1=True, fn=lambda t, y, rate: {"v": y * rate, "n": t * rate}
        ),
    }
    sol = decay(saveat=dfx.SaveAt(subs=subs, dense=True), max_steps=20)
    close(sol.ts["ts"], [0, 0.5, 1], "s")
    close(sol.ys["ts"], [1, np.exp(-0.5), 0.36788], "km")
    close(sol.ys["steps"], np.exp(-np.linspace(0.1, 1, 10)), "km")
    close(sol.ys["fn"]["v"], [np.exp(-1)], "km/s")
    assert_near(sol.ys["fn"]["n"], [1], rtol=1e-6)
    close(sol.t1, 1, "s")

    close(sol.evaluate(Q(0.25, "s")), np.exp(-0.25), "km")
    close(sol.evaluate(0, Q(1, "s")), np.exp(-1) - 1, "km")
    close(sol.derivative(Q(0.5, "s")), -np.exp(-0.5), "km/s")
    close(jax.vmap(sol.evaluate)(Q([0.1, 0.2], "s")), np.exp([-0.1, -0.2]), "km")
    with pytest.raises(pint.DimensionalityError):
        sol.evaluate(0.5)


def test_steps_and_jumps_at_given_times():
    pulse = dfx.ODETerm(lambda t, y, _: jnp.where(t < Q(30, "min"), Q(1, "m/s"), 0))
    controller = dfx.PIDController(
        1e-5, Q(1, "mm"), step_ts=[Q(900, "s")], jump_ts=Q([0.5], "h")
    )
    sol = qdfx.diffeqsolve(
        pulse,
        dfx.Heun(),
        0,
        Q(1, "h"),
        None,
        Q(0, "km"),
        stepsize_controller=controller,
        saveat=dfx.SaveAt(steps=True),
        max_steps=32,
    )
    last = sol.stats["num_accepted_steps"] - 1
    close(sol.ys[last], 1.8, "km")
    assert np.isclose(sol.ts.m_as("min"), 15).any()

    sol = decay(
        dt0=None,
        solver=dfx.Euler(),
        stepsize_controller=dfx.StepTo(Q([0, 0.5, 1], "s")),
    )
    close(sol.ys, [0.25], "km")


def test_conversion_does_not_add_a_step():
    for seconds in (3, 5, 6, 12, 15, 20):
        sol = qdfx.diffeqsolve(
            DECAY, dfx.Euler(), 0, Q(1, "h"), Q(seconds, "s"), Q(1, "m"), 0 * OMEGA
        )
        assert sol.stats["num_steps"] == 3600 // seconds


def test_resuming_in_other_units():
    saveat = dfx.SaveAt(t1=True, solver_state=True)
    first = decay(solver=dfx.Heun(), saveat=saveat, dt0=0.01)
    second = qdfx.diffeqsolve(
        DECAY,
        dfx.Heun(),
        Q(1, "s"),
        Q(2, "s"),
        Q(0.01, "s"),
        first.ys[0].to("mm"),
        OMEGA,
        solver_state=first.solver_state,
    )
    close(second.ys, [np.exp(-2)], "km")


def test_cooling_in_celsius_backwards_in_time():
    cool = dfx.ODETerm(lambda t, y, room: (room - y) / Q(10, "min"))
    sol = qdfx.diffeqsolve(
        cool, dfx.Heun(), Q(600, "s"), 0, Q(-1, "s"), Q(30, "°C"), Q(68, "°F")
    )
    close(sol.ys, [20 + 10 * np.e], "°C")


@pytest.mark.sweep
def test_an_event_with_root_finding():
    def landing(gravity):
        fall = dfx.ODETerm(lambda t, y, g: (y[1], -g))
        event = dfx.Event(
            lambda t, y, args, **_: y[0] - Q(1, "m"), optx.Newton(1e-5, 1e-5)
        )
        start = (Q(0.021, "km"), Q(0, "m/s"))
        sol = qdfx.diffeqsolve(
            fall, dfx.Heun(), 0, jnp.inf, Q(0.3, "s"), start, gravity, event=event
        )
        return sol.ts[-1]

    time, slope = quax_units.value_and_grad(landing)(Q(10, "m/s^2"))
    close(time, 2, "s")
    close(slope, -0.1, "s^3/m")


def test_a_steady_state_with_the_implicit_adjoint():
    def level(inflow):
        tank = dfx.ODETerm(lambda t, y, inflow: inflow - y / Q(2, "min"))
        event = dfx.Event(dfx.steady_state_event(Q(0, "1/s"), Q(1, "µL/s"), jnp.abs))
        return qdfx.diffeqsolve(
            tank, dfx.Euler(), 0, jnp.inf, Q(30, "s"), Q(0, "L"), inflow,
            event=event, adjoint=dfx.ImplicitAdjoint(),
        ).ys.m_as("L")[0]  # fmt: skip

    value, slope = jax.value_and_grad(level)(Q(3, "L/min"))
    assert_near([value, slope.magnitude], [6, 2], rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("adjoint", "derivative"),
    [
        (dfx.RecursiveCheckpointAdjoint(), quax_units.grad),
        (dfx.BacksolveAdjoint(dt0=Q(-10, "ms")), quax_units.grad),
        (dfx.ForwardMode(), quax_units.jacfwd),
        *EXHAUSTIVE * [(dfx.DirectAdjoint(), quax_units.grad)],
    ],
    ids=lambda x: type(x).__name__,
)
def test_adjoints(adjoint, derivative):
    def position(omega):
        controller = dfx.PIDController(1e-5, (Q(10, "µm"), Q(10, "µm/s")))
        options = {
            "adjoint": adjoint,
            "stepsize_controller": controller,
            "max_steps": 256,
        }
        return oscillate(dfx.Bosh3(), Q(0.1, "s"), omega=omega, **options).ys[0][-1]

    close(derivative(position)(Q(60, "1/min")), -np.sin(1), "m s", 1e-3)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.vmap(f)),
        lambda f: quax.quaxify(jax.vmap(f)),
        lambda f: quax.quaxify(lambda rates: jax.lax.map(f, rates)),
    ],
    ids=["outside", "vmap inside", "scan inside"],
)
def test_transformations(transform):
    out = transform(lambda rate: decay(rate, solver=dfx.Heun(), dt0=0.005).ys[0])(
        Q([1, 2], "Hz")
    )
    close(out, np.exp([-1, -2]), "km")


def test_grad_inside_quaxify():
    slope = jax.grad(lambda rate: decay(rate, solver=dfx.Euler(), max_steps=32).ys[0])
    close(quax.quaxify(slope)(Q(1, "Hz")), -(0.95**19), "km s")


def test_a_solve_has_no_callbacks_of_ours():
    run = lambda y0: decay(y0=y0, throw=False).ys
    plain = lambda y0: (
        dfx.diffeqsolve(
            DECAY, dfx.Tsit5(), 0, 1.0, jnp.array(0.05), y0, 1.0, throw=False
        ).ys
    )
    count = lambda fn, x: str(jax.make_jaxpr(fn)(x)).count("callback[")
    assert count(run, Q(1, "km")) <= count(plain, 1.0)


def test_a_tolerance_on_degrees_needs_a_unit():
    def solve(atol):
        controller = dfx.PIDController(rtol=1e-6, atol=atol)
        return decay(y0=Q(60, "deg"), stepsize_controller=controller).ys

    close(solve(Q(1e-4, "deg")), [60 / np.e], "deg")
    with pytest.raises(pint.DimensionalityError, match="`atol`.*a bare number"):
        solve(1e-4)


def test_the_readme_s_rocket_without_its_mass_is_refused():
    thrust, g = Q(7.5, "MN"), Q(9.81, "m/s^2")
    term = dfx.ODETerm(lambda t, y, _: jnp.array([y[1], thrust - g]))
    y0 = Q([0, 0], ["km", "km/h"])
    with pytest.raises(pint.DimensionalityError, match="MN"):
        qdfx.diffeqsolve(term, dfx.Euler(), 0, Q(2, "s"), Q(1, "s"), y0)


class OwnController(dfx.AbstractStepSizeController):
    def wrap(self, direction):
        return self

    def init(self, terms, t0, t1, y0, dt0, *_):
        return t0 + dt0, dt0

    def adapt_step_size(self, t0, t1, y0, y1, args, error, order, dt):
        return True, t1, t1 + dt, False, dt, dfx.RESULTS.successful


def test_a_controller_of_the_user_s_own_needs_a_dimensionless_problem():
    def solve(y0):
        term, own = dfx.ODETerm(lambda t, y, _: -y), OwnController()
        return qdfx.diffeqsolve(
            term, dfx.Euler(), 0, 1.0, 0.5, y0, stepsize_controller=own
        )

    with pytest.raises(pint.DimensionalityError, match="OwnController"):
        solve(Q(1, "m"))
    np.testing.assert_allclose(quax_units.magnitude(solve(Q(100, "%")).ys, ""), 0.25)
