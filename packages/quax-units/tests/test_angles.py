"""Angles: the right values in any unit, and no guess at what a bare number means."""

import math

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pint
import pytest
import scipy.constants
import scipy.spatial.transform
from jax import lax
from jax.experimental import io_callback
from jax.scipy.spatial.transform import Rotation
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q

UNITS = pytest.mark.parametrize("unit", ["deg", "turn", "mrad", "rad"])
RADIANS = np.array([0.2, 0.9, 2.5], np.float32)
MASK = np.array([True, False, True])


def angles(unit):
    return Q(pint.Quantity(RADIANS, "rad").to(unit))


def everywhere(fn):
    """`fn` under `quaxify`: eagerly, jitted, and as the body of a loop."""
    in_loop = lambda x: lax.map(fn, x[None])[0]
    return quax.quaxify(fn), jax.jit(quax.quaxify(fn)), quax.quaxify(in_loop)


def refused(match):
    return pytest.raises(pint.DimensionalityError, match=match)


MEETINGS = [
    lambda x: x + 0.1,
    lambda x: x > 89,
    lambda x: x % 7,
    lambda x: x + jnp.arctan2(x, x),
    lambda x: x**2 < 2,
    lambda x: jnp.clip(x, 0, 1),
    lambda x: jnp.where(MASK, x, 10),
    lambda x: x.at[0].set(10),
    lambda x: jnp.append(x, 10).sum(),
    lambda x: jnp.isclose(x, 1.1 * x, atol=0.1),
    lambda x: jnp.unwrap(x, period=2),
    lambda x: lax.cond(x[0] > 0, lambda: x, lambda: jnp.ones(3)),
    lambda x: lax.fori_loop(0, 2, lambda _, carry: x, jnp.ones(3)),
]


@pytest.mark.parametrize("fn", MEETINGS)
def test_only_radians_meet_a_bare_number(fn):
    for wrapped in everywhere(fn):
        with refused(r"Quantity\(number, 'deg"):
            wrapped(angles("deg"))
    out = quax.quaxify(fn)(angles("rad"))
    assert_near(np.asarray(out, float), np.asarray(fn(jnp.asarray(RADIANS)), float))


@pytest.mark.parametrize("unit", ["deg", "turn", "mrad"])
def test_a_traced_or_eager_number_is_refused_too(unit):
    x = angles(unit)
    for fn in (
        lambda: jax.jit(quax.quaxify(lambda x, limit: x > limit))(x, 90),
        lambda: x + 1,
        lambda: 1 - x,
        lambda: x + Q(5, "%"),
        lambda: np.clip(x, 0, 90),
        lambda: np.interp(x, [0, 90], [0, 1]),
        lambda: np.histogram(x, [0, 90, 180]),
    ):
        with refused("a bare number meets an angle"):
            fn()


@pytest.mark.parametrize(
    "fn",
    [
        float,
        int,
        complex,
        np.asarray,
        math.radians,
        quax.quaxify(lambda x: jax.pure_callback(np.radians, jnp.zeros(()), x)),
        quax.quaxify(lambda x: io_callback(np.radians, jnp.zeros(()), x)),
        lambda x: scipy.spatial.transform.Rotation.from_euler("z", x, degrees=True),
    ],
)
def test_degrees_do_not_become_bare(fn):
    with refused("m_as"):
        fn(Q(60, "deg"))


def test_conversions_that_are_asked_for():
    assert_near(Q(180, "deg").m_as(""), np.pi)
    for wrap in (lambda f: f, quax.quaxify):
        assert_near(wrap(lambda x: quax_units.magnitude(x, "deg"))(np.pi), 180)
    assert_near(qnp.deg2rad(Q(180, "deg")).m_as("rad"), np.pi)
    with refused("takes an angle"):
        qnp.deg2rad(Q(1, "m"))


BY_HAND = [
    lambda x: x * math.pi / 180,
    lambda x: x / 180 * 3.14,
    lambda x: x * (1 / 180),
    lambda x: 180 * x / math.pi,
    lambda x: x * (math.pi / 180),
    lambda x: x * (3.14159 / 180),
    lambda x: -180 / math.pi * x,
    lambda x: x / 57.3,
    lambda x: x / 57.2958,
    lambda x: x * 0.01745,
    lambda x: x * 0.0174533,
    lambda x: x * jnp.deg2rad(1.0),
]


@pytest.mark.parametrize("fn", BY_HAND)
def test_conversion_by_hand_is_refused(fn):
    for wrapped in (fn, *everywhere(fn)):
        for x in (Q(60, "deg"), Q(1, "rad/s"), Q([1, 60], ["m", "deg"])):
            with refused(r"quax_units\.convert"):
                wrapped(x)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_conversion_by_hand_in_a_narrow_dtype(dtype):
    for wrapped in everywhere(lambda x: x * (math.pi / 180)):
        with refused("convert"):
            wrapped(Q(jnp.asarray(60, dtype), "deg"))


@pytest.mark.skipif(not hasattr(lax, "sinpi"), reason="This JAX has no sinpi.")
def test_sinpi_has_one_answer():
    for sinpi in (lax.sinpi, jax.jit(lax.sinpi)):
        with refused("convert"):
            quax.quaxify(lambda x: sinpi(x / 180))(Q(90, "deg"))  # noqa: B023
        assert_near(quax.quaxify(sinpi)(Q(30, "deg")), np.sin(np.pi**2 / 6))


def test_other_factors_scale_an_angle():
    spin, x = Q(1, "rad/s") * 0.999**4000, Q(90, "deg")
    for step in range(4000, 4100):  # Both the product and the factor pass π/180.
        spin = spin * 0.999
        assert_near((x * 0.999**step).m_as("deg"), 90 * 0.999**step)
    assert_near(spin.m_as("rad/s"), 0.999**4100, rtol=1e-3)
    assert_near((x / Q(180, "")).m_as("deg"), 0.5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_count_of_180_is_no_conversion(wrap):
    def fn(x):
        spaced = jnp.linspace(0, x[-1], 181)
        return x.mean(), jnp.average(x), jnp.nanmean(x), x.std(), spaced

    numbers = jnp.arange(180.0)
    for ours, theirs in zip(wrap(quax.quaxify(fn))(Q(numbers, "deg")), fn(numbers)):
        assert_near(ours.m_as("deg"), theirs)


MEANS = {
    "by hand": lambda x: (0.5 * x.sum() / len(x), 1),
    "by a factor": lambda x: (x.sum() * (1 / len(x)), 1),
    "of rows": lambda x: (lax.map(jnp.mean, jnp.stack([x, 2 * x])), 1),
    "std": lambda x: (jax.jit(jnp.std)(x), 1),
    "cov": lambda x: (jnp.cov(x, x[::-1], bias=True), 2),
    "corrcoef": lambda x: (jnp.corrcoef(x, x[::-1]), 0),
    "gradient": lambda x: (jax.grad(lambda x: jnp.mean(x**2))(x), 1),
    "gradient of var": lambda x: (jax.grad(jnp.var)(x), 1),
    "in a loop": lambda x: (lax.fori_loop(0, 2, lambda _, y: y + x.sum(), x[0]), 1),
    "in a branch": lambda x: (lax.cond(x[0] < x[1], jnp.sum, jnp.max, x), 1),
}


@pytest.mark.parametrize(("count", "unit"), [(360, "deg"), (180, "rad/s")])
@pytest.mark.parametrize("name", MEANS)
def test_means_of_180_or_360_angles(name, count, unit):
    numbers = jnp.arange(count, dtype=float)
    expected, power = MEANS[name](numbers)
    got = quax.quaxify(lambda x: MEANS[name](x)[0])(Q(numbers, unit))
    got = quax_units.magnitude(got, f"({unit})^{power}" if power else "")
    assert_near(got, expected, of_largest=1e-5)


@pytest.mark.parametrize(
    "fn", [lambda x: x / 360, lambda x: x.mean() / 360, lambda x: x[1:].sum() / 360]
)
def test_only_the_mean_may_divide_360_angles_by_360(fn):
    for wrapped in everywhere(fn):
        with refused("convert"):
            wrapped(Q(jnp.arange(360.0), "deg"))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum() * np.pi / 180,
        lambda x: x.sum() / 180 * 3.14,
        lambda x: 2 * np.pi * jnp.tile(x, 2).sum() / 360,
        lambda x: (x + x.sum()) * np.pi / 180,
        lambda x: x * np.pi / jnp.full(x.shape, 180.0),
    ],
)
def test_a_conversion_of_180_angles_is_no_mean(fn):
    for wrapped in everywhere(fn):
        with refused("convert"):
            wrapped(Q(jnp.arange(180.0), "deg"))


def test_weights_may_add_up_to_180():
    x, weights = Q(jnp.arange(200.0), "deg"), jnp.array([60.0, 90, 30])
    assert_near(x.mean(where=np.arange(200) < 180).m_as("deg"), 89.5)
    assert_near(qnp.average(x[:3], weights=weights).m_as("deg"), 150 / 180)


@pytest.mark.parametrize("unit", ["rpm", "krpm", "kiloturn/s"])
def test_turns_of_any_size_are_not_multiplied_by_two_pi(unit):
    with refused("convert"):
        quax.quaxify(lambda f: 2 * np.pi * f)(Q(0.06, unit))


PROGRAMS = [
    lambda x: jnp.sin(x) + 1,
    lambda x: jnp.exp(1j * x),
    lambda x: jnp.where(x > 0, x, 0) + jnp.zeros(3),
    lambda x: jnp.minimum(x, jnp.inf),
    lambda x: jnp.hypot(x, x[::-1]),
    lambda x: jnp.where(x == 0, 1, jnp.sin(x) / jnp.where(x == 0, 1, x)),
    lambda x: jnp.unwrap(3 * x),
    lambda x: 2 * jnp.pi * x**2,
    lambda x: jax.grad(lambda x: jnp.sum(x * jnp.sin(x)))(x),
    lambda x: jax.jacfwd(lambda x: x * jnp.sin(x))(x),
]


@pytest.mark.parametrize("fn", PROGRAMS)
def test_the_result_does_not_depend_on_the_unit(fn):
    expected = fn(jnp.asarray(RADIANS))
    for wrapped, unit in zip(everywhere(fn), ["turn", "mrad", "deg"]):
        assert_near(
            quax_units.magnitude(wrapped(angles(unit)), ""), expected, rtol=1e-4
        )


@pytest.mark.parametrize("degrees", [False, True])
def test_a_rotation_goes_by_the_unit(degrees):
    turn = quax.quaxify(lambda x: Rotation.from_euler("z", x, degrees).as_matrix())
    if degrees and jax.__version_info__ >= (0, 12, 2):  # It divides by 360 itself.
        with refused("bare numbers"):
            turn(Q(60, "deg"))
    else:
        assert_near(turn(Q(60, "deg"))[0, 0], 0.5)


def test_sine_of_mixed_angles():
    assert_near(qnp.sin(Q([30, 0.5], ["deg", ""])), [0.5, np.sin(0.5)])


def test_sums_of_mixed_arrays():
    variances = Q([1, 4], ["m^2", "deg^2"]) + Q([1, 1e-3], ["m^2", ""])
    assert_near(variances.m_as(["m^2", "deg^2"]), [2, 4 + 1e-3 * np.degrees(1) ** 2])
    with refused("a bare number meets an angle"):
        Q([1, 4], ["m", "deg"]) + Q([1, 10], ["m", ""])


def test_matrix_product_with_a_term_whose_units_cancel():
    gain, error = Q([0.5, 2], ["1/m", ""]), Q([10, 30], ["cm", "deg"])
    assert_near((Q(1, "deg") + gain @ error).m_as("deg"), 61 + np.degrees(0.05))
    with refused("a bare number meets an angle"):
        Q([10, 30], ["", "deg"]) @ jnp.ones(2)


@UNITS
def test_speed_of_a_rim(unit):
    speed = angles(unit) / Q(1, "s") * Q(2, "m") + Q(1, "m/s")
    assert speed.units == pint.Unit("m/s")
    assert_near(speed.magnitude, 2 * RADIANS + 1)
    assert_near(qnp.cos(Q(30, "rpm") * Q(1, "s")), -1)


@pytest.mark.parametrize("rate", ["deg/s", "rad/s", "rpm"])
def test_pendulum_stepped_by_hand(rate):
    def step(angle, spin, stiffness, dt):
        spin = spin - stiffness * qnp.sin(angle) * dt
        return angle + spin * dt, spin

    def swing(angle, spin, *constants):
        return lax.fori_loop(0, 20, lambda _, y: step(*y, *constants), (angle, spin))

    expected, _ = swing(np.pi / 3, 0.0, 9.81, 0.01)
    state, constants = (Q(60, "deg"), Q(0, rate)), (Q(9.81, "1/s^2"), Q(10, "ms"))
    assert_near(quax.quaxify(swing)(*state, *constants)[0].m_as("rad"), expected)
    for _ in range(20):
        state = step(*state, *constants)
    assert_near(state[0].m_as("rad"), expected)


@UNITS
@pytest.mark.parametrize(
    "fn", [np.mean, np.median, np.sort, np.diff, lambda x: np.concatenate([x, x])]
)
def test_numpy_keeps_the_unit(fn, unit):
    out = fn(angles(unit))
    assert out.units == pint.Unit(unit)
    assert_near(out.m_as("rad"), fn(RADIANS))


def test_rounding_and_unwrapping_in_degrees():
    assert Q(10.4, "deg").round().m_as("deg") == 10
    x = Q([0, 350], "deg")
    for out in (qnp.unwrap(x), np.unwrap(x, period=Q(360, "deg"))):
        assert_near(out.m_as("deg"), [0, -10])


def test_transforms_angles_and_percent():
    assert_near(qnp.fft.fft(Q([1, 1], "K")).m_as("K"), [2, 0], rtol=1e-5)
    assert_near(qnp.deg2rad(Q(180, "°")).m_as("rad"), np.pi, rtol=1e-5)
    with pytest.raises(pint.DimensionalityError, match="quax_units.convert"):
        quax.quaxify(lambda x: lax.map(jnp.deg2rad, x))(Q([180], "°"))
    assert_near(qnp.sin(Q(90, "°")), 1)
    total = Q(50, "%") + 1
    assert isinstance(total, jax.Array)
    assert total == 1.5


def test_bare_numbers_beside_radians_are_radians():
    np.testing.assert_allclose(Q(1, "1/s").m_as("rad/s"), 1)
    np.testing.assert_allclose(Q(180, "deg").to("rad") + 10, math.pi + 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("unit", "fn"),
    [
        ("deg", lambda x: jnp.sin(2 * math.pi * x / 360)),
        ("deg", lambda x: jnp.sin(x / 360 * 2 * math.pi)),
        ("rpm", lambda f: jnp.sin(2 * math.pi * f * Q(1, "s"))),
        ("rpm", lambda f: f * math.pi / 30),
        ("rpm", lambda f: f * (2 * math.pi / 60)),
        ("turn*Hz", lambda f: f * 2 * math.pi),
        ("turn", lambda x: 360 * x),
    ],
)
def test_conversion_by_a_whole_turn_is_refused(unit, fn):
    for wrapped in everywhere(fn):
        with refused(r"quax_units\.convert"):
            wrapped(Q(30, unit))


def test_pi_and_360_scale_an_angle_that_they_would_not_convert():
    area = math.pi * Q(2, "deg") * Q(3, "deg")
    assert_near(area.m_as("deg^2"), 6 * math.pi)
    assert_near((Q(2 * math.pi, "rad") / 360).m_as("deg"), 1)
    assert_near((360 * Q(1, "deg")).m_as("turn"), 1)
    assert_near((Q(1, "turn") / 360).m_as("deg"), 1)
    frequencies = quax.quaxify(lambda step: jnp.fft.fftfreq(360, step))(Q(1, "deg"))
    assert_near(frequencies.m_as("1/deg"), np.fft.fftfreq(360))
    assert_near(Q(np.arange(360), "deg").mean().m_as("deg"), 179.5)
    assert_near(qnp.linspace(0, Q(360, "deg"), 361).m_as("deg"), np.arange(361))
