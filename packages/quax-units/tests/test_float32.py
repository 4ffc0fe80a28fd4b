"""The law in float32, with units far apart; the guard's literal."""

import operator
import random

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pint
import pytest
import random_programs as programs
from coherent import numbers
from jax import lax
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q
from quax_units import convert, magnitude

pytestmark = pytest.mark.usefixtures("optimised")

EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def run(fn, *args):
    return quax.quaxify(fn)(*args)


def leapfrog(x, v, gm, dt):
    pull = lambda x: -gm * x / jnp.linalg.norm(x) ** 3

    def step(carry, _):
        x, v = carry
        v = v + pull(x) * dt / 2
        x = x + v * dt
        return (x, v + pull(x) * dt / 2), x

    return lax.scan(step, (x, v), length=500)


GALAXY = (
    Q([8, 0], "kpc"),
    Q([0, 231.865], "km/s"),
    Q(4.300917e5, "kpc*km^2/s^2"),
    Q(0.211973, "Myr"),
)


@EAGER_AND_JIT
def test_galactic_orbit(wrap):
    (x, v), path = wrap(quax.quaxify(leapfrog))(*GALAXY)
    assert (x.units, v.units, path.units) == (GALAXY[0].u, GALAXY[1].u, GALAXY[0].u)
    assert_near(x.m_as("kpc"), [-8, 0], of_largest=1e-3)


def test_galactic_orbit_in_one_vector_and_its_derivative():
    def end(gm, x, v, _, dt):
        rates = lambda y: jnp.append(y[2:], -gm * y[:2] / jnp.linalg.norm(y[:2]) ** 3)
        step = lambda _, y: y + dt * rates(y + dt / 2 * rates(y))
        return lax.fori_loop(0, 500, step, jnp.append(x, v))[0]

    assert_near(run(end, GALAXY[2], *GALAXY).m_as("kpc"), -8, rtol=1e-3)
    in_kpc_myr = [
        q.m_as(u) for q, u in zip(GALAXY, ["kpc", "kpc/Myr", "kpc^3/Myr^2", "Myr"])
    ]
    expected = jax.grad(end)(in_kpc_myr[2], *in_kpc_myr)
    for grad in (quax_units.grad(end), quax.quaxify(jax.grad(end))):
        assert_near(grad(GALAXY[2], *GALAXY).m_as("Myr^2/kpc^2"), expected, rtol=1e-2)


def test_sizes_that_no_label_can_hold():
    speeds = Q([6740, 7300, 6980], "km/s")
    spread = run(lambda v, d: jnp.std(v / d), speeds, Q(100, "Mpc"))
    assert spread.units == pint.Unit("km/s/Mpc")
    assert_near(spread.m_as("km/s/Mpc"), 2.294, rtol=1e-3)
    mass = lambda n, side, m: n * side**3 * m
    cloud = Q(1, "cm^-3"), Q(1, "pc"), Q(1, "m_p")
    assert_near(run(mass, *cloud).m_as("kg"), 4.914e28, rtol=1e-3)
    assert_near(
        run(lambda *xs: convert(mass(*xs), "kg"), *cloud).magnitude, 4.914e28, 1e-3
    )
    cube = lambda x: convert(x, "m") ** 3 / x**2
    assert_near(run(cube, Q(2, "kpc")).m_as("kpc"), 2, rtol=1e-5)
    assert_near(run(jnp.add, Q(0, "Gpc"), Q(3, "fm")).m_as("fm"), 3, rtol=1e-5)


ANGSTROM = Q(3.4, "angstrom")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "fn, args",
    [
        (
            lambda x, v, t: x**6 / (x + v * t) ** 6,
            [ANGSTROM, Q(1e4, "m/s"), Q(1e-15, "s")],
        ),
        (
            lambda x, y: lax.fori_loop(0, 2, lambda _, c: c + y, x) ** 6 / y**5,
            [Q(3e-10, "m"), ANGSTROM],
        ),
        (
            lambda k, T, E: jnp.std(k * T + E),
            [Q(1.38e-23, "J/K"), Q([100, 300], "K"), Q(0.01, "eV")],
        ),
        (lambda a, b: (a + b) ** 2, [Q(1.67e-27, "kg"), Q(1, "amu")]),
        (lambda x, t, u: (x - x * t / u) ** 6, [Q(2, "m"), Q(1e-15, "s"), Q(4, "fs")]),
        (lambda x, t, u: (x - x * t / u) ** 6, [Q(2, "m"), Q(1, "fs"), Q(4, "s")]),
        (lambda a, b: jnp.minimum(a, b) ** 3, [Q(1, "kpc"), Q(3, "km")]),
        (lambda a, b: b**3 / jnp.maximum(a, b) ** 2, [Q(1, "kpc"), Q(3e8, "km")]),
        (
            lambda a, b: lax.cond(a < b, lambda: a, lambda: b) ** 3,
            [Q(1, "kpc"), Q(3, "km")],
        ),
        (lambda a, b: jnp.std(b.at[0].set(a)[1:]), [Q(1, "Mpc"), Q([1, 2, 4], "km")]),
        (lambda a, b: (a + b) ** 6 / a**5, [Q(2, "kpc"), Q(1, "m")]),
        (lambda a, b: (a + b) ** 3 / a**3, [Q(2, "m"), Q(1, "fm")]),
    ],
)
def test_numbers_that_are_far_from_the_size_of_their_unit(fn, args):
    with jax.enable_x64():
        expected = np.asarray(fn(*(jnp.asarray(numbers(x), float) for x in args)))
    assert_near(numbers(jax.jit(quax.quaxify(fn))(*args)), expected, rtol=1e-4)


def test_a_factor_that_is_put_off_changes_no_rounding():
    days, hour = Q([1, 2, 3], "day"), Q(3600, "s")
    assert (days // hour).tolist() == [24, 48, 72] and (
        days % hour
    ).magnitude.max() == 0
    assert run(jnp.subtract, Q(10, "MHz"), Q(10000001, "Hz")).magnitude == -1


def test_what_sees_a_unit_sees_the_label(capsys):
    def fn(x, y):
        jax.debug.print("{}", x + y)
        return x + y

    run(fn, Q(1.5e-6, "km"), Q(1.25, "mm"))
    assert "2.75" in capsys.readouterr().out


@EAGER_AND_JIT
@pytest.mark.parametrize("how", [lambda f: f, quax.quaxify], ids=["outside", "inside"])
@pytest.mark.parametrize(
    "fn, a, b, number, unit",
    [
        (operator.add, Q(2, "kpc"), Q(3.0857e16, "km"), 3, "kpc"),
        (operator.add, Q(2, "fm"), Q(3, "Gpc"), 3, "Gpc"),
        (operator.add, Q(1.602e-19, "J"), Q(1, "eV"), 2, "eV"),
        (operator.add, Q(1, "km"), Q(1, "mm"), 1000001, "mm"),
        (operator.mul, Q(2, "km/s"), Q(3, "Myr"), 6, "km*Myr/s"),
        (operator.matmul, Q([2], "km/s"), Q([3], "Myr"), 6, "km*Myr/s"),
        (operator.truediv, Q(140, "km/s"), Q(2, "Mpc"), 70, "km/s/Mpc"),
        (qnp.minimum, Q(1, "kpc"), Q(3, "km"), 3, "km"),
        (lambda a, b: 2 * convert(a + b, "m"), Q(1, "pc"), Q(1, "km"), 6.171e16, "m"),
        (operator.add, Q(np.float16(90), "km"), Q(np.float16(500), "m"), 90.5, "km"),
        (operator.mul, Q(np.float16(900), "m/s"), Q(np.float16(2), "h"), 1800, "m*h/s"),
    ],
)
def test_a_result_stays_as_typed_if_the_factor_is_too_large(
    wrap, how, fn, a, b, number, unit
):
    out = wrap(how(fn))(a, b)
    assert out.units == pint.Unit(unit)
    assert_near(out.magnitude, number, rtol=1e-3)


def test_float64_affords_the_finer_unit():
    with jax.enable_x64():
        assert (Q(1, "kpc") + Q(1, "km")).units == pint.Unit("km")


def test_each_entry_of_a_mixed_array_stays_as_typed():
    out = Q([2, 3], ["kpc", "s"]) - Q([1, 1], ["km", "s"])
    assert out.units == Q([0, 0], ["kpc", "s"]).units
    assert_near(out.magnitude, [2, 2])


@pytest.mark.parametrize("fn", [jnp.divide, lambda a, b: a[None] @ (1 / b[None])])
def test_a_ratio_that_float16_can_hold(fn):
    out = run(fn, Q(np.float16(1000), "m"), Q(np.float16(0.01), "km"))
    assert out.dtype == np.float16
    assert_near(out, 100, rtol=1e-2)


BAD_GUESSES = [(Q([0], "kpc"), Q([1], "km"), "km"), (Q([1], "m"), Q([1], "fm"), "m")]


@pytest.mark.parametrize("a, b, unit", BAD_GUESSES)
def test_eager_code_corrects_a_bad_guess(a, b, unit):
    assert_near(((a + b) ** 3).m_as(f"{unit}^3"), [1], rtol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("a, b, unit", BAD_GUESSES)
@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a + b) ** 3,
        quax.quaxify(jnp.add),
        quax.quaxify(lambda a, b: (a + b) ** 6 / b**6),
        quax.quaxify(lambda a, b: (a + b) * (a + b)),
        quax.quaxify(lambda a, b: b / (a + b) ** 2),
    ],
)
def test_compiled_code_raises_at_a_bad_guess(fn, a, b, unit):
    with pytest.raises(Exception, match="jax_enable_x64"):
        jax.block_until_ready(jax.jit(fn)(a, b))
    told = jax.jit(quax.quaxify(lambda a, b: convert(a + b, unit)))(a, b)
    assert_near(told.magnitude, [1], rtol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda small, large: (large - large) + small,
        lambda small, large: jnp.where(small > large, small, large),
        lambda small, large: convert(large, "fm^2"),
    ],
)
def test_compiled_code_raises_where_no_unit_holds_both(fn):
    with pytest.raises(Exception, match="jax_enable_x64"):
        jax.jit(quax.quaxify(fn))(Q([1], "fm^2"), Q([1], "Gpc^2")).block_until_ready()


def test_a_checked_guess_has_derivatives_and_batches():
    cube = quax.quaxify(lambda a, b: magnitude((a + b) ** 3, "kpc^3"))
    slope = jax.jit(jax.vmap(quax_units.grad(cube), (0, None)))
    assert_near(slope(Q([1, 2], "kpc"), Q(1, "km")).m_as("1/kpc"), [3, 12], rtol=1e-5)


def test_only_a_guess_is_checked_at_run_time():
    def text(fn, *args):
        return str(jax.make_jaxpr(quax.quaxify(fn))(*args))

    cube = lambda a, b: (a + b) ** 3
    assert "callback" in text(cube, Q(1, "kpc"), Q(1, "km"))
    assert "callback" not in text(cube, Q(1, "km"), Q(1, "mm")) + text(
        leapfrog, *GALAXY
    )


HBAR = Q(1.0546e-34, "J*s")


@pytest.mark.parametrize(
    "compute",
    [
        lambda: HBAR**2,
        lambda: HBAR * HBAR,
        lambda: HBAR[None] @ HBAR[None],
        lambda: HBAR / Q(2e30, "kg"),
        lambda: Q(2e30, "kg") * Q(6e24, "kg"),
        lambda: Q(1e36, "km") + Q(1, "m"),
        lambda: run(lambda h, m: h * h / m, HBAR, Q(9.1e-31, "kg")),
        lambda: jax.jit(lambda m: HBAR * HBAR / m)(Q(9.1e-31, "kg")),
        lambda: jax.jit(quax.quaxify(lambda m: HBAR**2 / m))(Q(9.1e-31, "kg")),
        lambda: Q(1, "Mpc^3").to("m^3"),
        lambda: Q([0, 1], "fm^3").m_as("m^3"),
        lambda: Q([1, 1], ["Mpc^3", "s"]).to(["m^3", "s"]),
        lambda: Q([1, 1], ["fm^3", "s"]).to(["m^3", "s"]),
        lambda: magnitude(Q(1, "Mpc^3"), "m^3"),
        lambda: run(lambda x: convert(x, "m^3"), Q(1, "Mpc^3")),
        lambda: jax.jit(lambda: HBAR.to("Mpc^2*kg/s"))(),
        lambda: jax.jit(quax.quaxify(lambda m: Q(1e-34, "J*s") ** 2 / m))(Q(1, "kg")),
        lambda: jax.jit(quax.quaxify(lambda m: (2 * HBAR) ** 2 / m))(Q(1, "kg")),
    ],
)
def test_known_numbers_that_leave_the_range_raise(compute):
    with pytest.raises(FloatingPointError, match="jax_enable_x64"):
        compute()


def test_true_zeros_and_infinities_and_decay_are_fine():
    x, rate, dt = Q(1e-30, "m"), Q(0.25, "1/s"), Q(3, "s")
    for _ in range(30):
        x = x - rate * x * dt
    assert x.m_as("km") < 1e-36 and (x * 1e-30).magnitude == 0
    assert (Q(0, "m") * dt).magnitude == 0 and (dt / Q(0, "m")).magnitude == np.inf
    assert abs((Q(0, "degC") - Q(32, "degF")).magnitude) < 1e-5
    assert (Q([1, -1], "m") @ Q([1, 1], "m")).magnitude == 0
    assert Q([np.inf, 1, 1e-37], "m").m_as("km")[0] == np.inf


# Units near the sizes of three systems, for length, time and speed. In each system the
# sizes of the three are consistent, but their spellings are up to 10²⁰ apart.
SYSTEMS = [
    (
        (3.1e19, 3.2e13),
        ["kpc", "klightyear", "Em"],
        ["Myr", "Ts", "kyr"],
        ["km/s", "Mm/s"],
    ),
    ((1e-15, 1e-22), ["fm", "pm", "am"], ["zs", "ys"], ["c", "Mm/s", "km/ms"]),
    ((3.1e25, 3.2e16), ["Gpc", "Mpc", "Ym"], ["Gyr", "Ps"], ["c", "Gm/s"]),
]
NUMBERS = ["%", "cm/m", "rad", "ppm", "km/m"]
STEPS = [
    lambda x, t, v, r, T, n: (x + v * t, t, v, r, T),
    lambda x, t, v, r, T, n: (x, t + x / v, v, r, T),
    lambda x, t, v, r, T, n: (x, t, jnp.hypot(v, x / t), r, T),
    lambda x, t, v, r, T, n: (((v * t) ** n + x**n) ** (1 / n), t, v, r, T),
    lambda x, t, v, r, T, n: (x, t, v + (x / t) ** n / v ** (n - 1), r, T),
    lambda x, t, v, r, T, n: (x, 1 / jnp.std(v / x * np.array([1, 5, 9])) + t, v, r, T),
    lambda x, t, v, r, T, n: (x * (1.5 + jnp.sin(r)), t, v, r + v * t / (x + v * t), T),
    lambda x, t, v, r, T, n: (x, t, v, r, T + (T - T[::-1]) * r / 8),
    lambda x, t, v, r, T, n: (jnp.where(x > 1.0137 * v * t, x, v * t), t, v, r, T),
    lambda x, t, v, r, T, n: (jnp.sort(jnp.append(x, v * t))[::2], t, v, r, T),
    lambda x, t, v, r, T, n: (lax.cond(r[0] > 1, lambda: x, lambda: v * t), t, v, r, T),
    lambda x, t, v, r, T, n: (x, t, jnp.full(3, jnp.linalg.norm(x / t, n)), r, T),
    lambda x, t, v, r, T, n: (
        jax.grad(lambda t: jnp.sum((x + v * t) ** 2 / v))(t),
        t,
        v,
        r,
        T,
    ),
]


@pytest.mark.parametrize("seed", programs.seeds(9))
def test_random_program(seed):
    source = random.Random(seed)
    (length, time), *spellings = SYSTEMS[seed % 3]
    sizes = [length, time, length / time, 1, 300]
    si, spellings = (
        ["m", "s", "m/s", "", "K"],
        [*spellings, NUMBERS, ["degC", "degF", "K"]],
    )
    values = np.random.default_rng(seed).uniform(0.8, 1.25, (5, 3))
    plan = [
        (source.choice(STEPS), source.randint(2, 6), source.random() < 0.3)
        for _ in range(4)
    ]

    def program(*state):
        for step, power, loops in plan:
            if loops:
                state = lax.fori_loop(0, 2, lambda _, s: step(*s, power), state)  # noqa: B023
            else:
                state = step(*state, power)
        return state

    with jax.enable_x64():
        expected = jax.jit(program)(*(x * size for x, size in zip(values, sizes)))
    typed = [
        Q(pint.Quantity(x * size, unit).to(source.choice(options)))
        for x, size, unit, options in zip(values, sizes, si, spellings)
    ]
    results = programs.eager_or_jit(seed)(quax.quaxify(program))(*typed)
    for ours, theirs in zip(results, expected):
        assert_near(numbers(ours), np.asarray(theirs), rtol=1e-3)


def guarded(x):
    return jnp.where(x == 0, 1, x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.prod(x, where=x != 0),
        lambda x: guarded(x).sum(),
        lambda x: jnp.mean(2 * guarded(x)[::-1] + x),
        lambda x: jnp.linalg.norm(guarded(x)),
        lambda x: jnp.cumsum(jnp.sqrt(guarded(x))),
        lambda x: guarded(x) @ x,
        lambda x: guarded(x).min(),
    ],
)
def test_the_guard_s_literal_reaches_no_sum(fn):
    with pytest.raises(pint.DimensionalityError, match="bare 1"):
        run(fn, Q([1, 2, 0], "km"))


def test_the_guard_still_guards():
    def fn(x):
        roots = jnp.where(x == 0, 0, jnp.sqrt(guarded(x)))
        return jnp.sum(x / guarded(x)), roots.sum(), jnp.sum((x != 0) * guarded(x))

    count, roots, total = run(fn, Q([1, 4, 0], "km"))
    assert_near([count, magnitude(roots, "km^0.5"), total.m_as("km")], [2, 3, 5])


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("power", [4, 6, 12])
def test_a_compiled_power_of_a_ratio_of_distant_units(power, shape):
    ratio = jax.jit(quax.quaxify(lambda a, b: (a / b) ** power))
    out = ratio(Q(3.4, "angstrom"), Q(np.full(shape, 4e-10), "m"))
    assert_near(out, np.full(shape, 0.85**power), rtol=1e-5)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_a_factor_outside_float32(run):
    out = run(lambda x: x.m_as("pc^3"))(Q(1e30, "m^3"))
    assert out.dtype == jnp.float32
    assert_near(out, 1e30 / 3.0856775814913673e16**3, rtol=1e-5)
    assert_near(run(lambda x: x.m_as("m^3"))(Q(out, "pc^3")), 1e30, 1e-5)


def test_the_limits_of_float32():
    far, near = Q(1000, "kpc"), Q(1, "km")
    square = lambda a, b: (a + b) ** 2
    np.testing.assert_allclose(quax.quaxify(square)(far, near).m, 1e6, rtol=1e-5)
    kept = quax.quaxify(lambda a, b: quax_units.convert(square(a, b), "kpc^2"))
    np.testing.assert_allclose(kept(far, near).magnitude, 1e6, rtol=1e-5)
    cube = quax.quaxify(lambda a, b: quax_units.magnitude((a + b) ** 3, "km^3"))
    with pytest.raises(FloatingPointError, match="jax_enable_x64"):
        cube(Q(0, "kpc"), near)
    assert cube(Q(0, "km"), near) == 1
