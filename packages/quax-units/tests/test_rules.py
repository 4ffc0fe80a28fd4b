"""Fills, the guard, loops, temperatures, linear algebra and other special cases."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
from jax import lax
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_units import Quantity as Q
from quax_units import convert, magnitude

MATRIX = np.array([[4, 1, 0, 0], [2, 5, 1, 0], [0, 1, 3, 1], [1, 0, 2, 6.0]])


def close(quantity, expected, unit):
    assert_near(quantity.m_as(unit), expected, rtol=2e-5)


@pytest.mark.parametrize("fill", [0, 0.0, jnp.inf, -jnp.inf, jnp.nan])
def test_fills_take_any_unit(fill):
    mask = np.array([True, False])
    pick = quax.quaxify(jax.jit(lambda x: jnp.where(mask, x, jnp.full(2, fill))))
    close(pick(Q([1, 2], "km")), [1, fill], "km")


def test_what_is_no_fill():
    x = Q(1, "m")
    with pytest.raises(pint.DimensionalityError):
        x + Q(0, "s")
    with pytest.raises(pint.DimensionalityError):
        quax.quaxify(lambda x: x + Q(jnp.zeros(()), "s"))(x)
    with pytest.raises(pint.DimensionalityError):
        x + jnp.zeros(())


def test_a_fill_times_a_quantity():
    close(quax.quaxify(lambda t, x: 0 * t + x)(Q(1, "s"), Q(2, "m")), 2, "m")
    assert (0 * Q(1, "s")).units == pint.Unit("s")


def test_the_guard():
    d, t = Q([0, 2], "km"), Q([0, 2], "s")
    run = lambda fn: quax.quaxify(fn)(d, t)
    close(run(lambda d, t: jnp.where(d == 0, 1, d)), [1, 2000], "m")
    close(run(lambda d, t: jnp.where(d != 0, d, 1.0)), [1, 2000], "m")
    for not_a_guard in (
        lambda d, t: jnp.where(d == 0, 2, d),
        lambda d, t: jnp.where(d == 0, d, 1),
        lambda d, t: jnp.where(d <= 0, 1, d),
        lambda d, t: jnp.where(t == 0, 1, d),
        lambda d, t: jnp.where(jnp.isnan(d), 1, d),
    ):
        with pytest.raises(pint.DimensionalityError):
            run(not_a_guard)


def test_operands_convert_to_the_finer_unit():
    km, m = Q([0.3, 0.7, 1.1], "km"), Q([500, 500, 500], "m")
    assert (km + m).units == (m + km).units == pint.Unit("m")
    for pick in (jnp.maximum, lambda a, b: jnp.maximum(b, a)):
        gradient = quax.quaxify(jax.grad(lambda a, b, f=pick: f(a, b).sum()))(km, m)
        np.testing.assert_array_equal(gradient, [0, 1, 1])


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("N/m", "mm", "Quantity(0.001, 'N')"),
        ("km/s", "min", "Quantity(60., 'km')"),
        ("N", "m", "Quantity(1., 'N·m')"),
        ("km", "m", "Quantity(1., 'km·m')"),
        ("%", "m", "Quantity(0.01, 'm')"),
        ("GB/s", "min", "Quantity(60., 'GB')"),
    ],
)
def test_products_cancel_and_otherwise_keep_their_spelling(a, b, expected):
    assert repr(Q(1, a) * Q(1, b)) == expected


def test_an_extreme_factor_waits_for_the_conversion():
    mass = Q(1e-24, "g/cm^3") * Q(1, "kpc") ** 3
    close(mass, 1e-24 * 3.0856776e21**3 / 1e24, "Yg")


@pytest.mark.parametrize("unroll", [False, True])
def test_units_do_not_pile_up_in_a_loop(unroll):
    def discharge(v, dt, r, c):
        step = lambda _, v: v - v * dt / (r * c)
        if not unroll:
            return lax.fori_loop(0, 30, step, v)
        for i in range(30):
            v = step(i, v)
        return v

    out = quax.quaxify(discharge)(Q(5, "V"), Q(1e8, "ns"), Q(2, "MΩ"), Q(0.001, "mF"))
    close(out, 5 * 0.95**30, "V")


def test_powers():
    x = Q([4, 9], "m^2")
    close(x ** np.array([0.5, 0.5]), [2, 3], "m")
    close(qnp.linalg.norm(Q([3, 4], "m"), ord=3), 91 ** (1 / 3), "m")
    slope = jax.grad(lambda x: (x**1.3).sum())
    close(quax.quaxify(jax.jit(slope))(x), 1.3 * np.array([4, 9]) ** 0.3, "m^0.6")
    assert_near((x ** np.array([1, 2.0])).m_as(["m^2", "m^4"]), [4, 81])
    for traced in (2.0, jnp.array([1, 2.0])):
        with pytest.raises(pint.DimensionalityError, match="exponent must be"):
            jax.jit(pow)(x, traced)


@pytest.mark.parametrize("unit", ["nm", "m", "Gm"])
def test_isclose_has_no_hidden_length(unit):
    a = Q([1e-9, 0, 5, np.inf], "m").to(unit)
    b = Q([2e-9, 0, 5.00001, np.inf], "m").to(unit)
    np.testing.assert_array_equal(qnp.isclose(a, b), [False, True, True, True])
    with pytest.raises(pint.DimensionalityError, match="atol"):
        qnp.isclose(a, b, atol=1e-3)


TEMPERATURES = [
    "c - f", "f - c", "c + d", "d + c", "c - d", "k - c", "k + d", "c < f",
    "c >= k", "np.maximum(c, f)", "np.diff(c)", "np.sort(c)", "np.mean(f)",
    "np.median(c)", "np.concatenate([c, f])", "c.max()", "(c - f) * k",
    "np.percentile(c, 30)", "np.linspace(c[0], f[1], 3)",
    "np.interp(0.25, np.arange(2.0), c)", "(f + d / 7).round()",
    "np.average(c, weights=np.arange(1.0, 3))", "np.clip(c, f[0], f[1])",
    "np.searchsorted(c, f)",
]  # fmt: skip


def temperatures(make, np_):
    units = {"c": "degC", "f": "degF", "k": "K", "d": "delta_degF"}
    return {"np": np_} | {n: make(np.array([10.0, 70.0]), u) for n, u in units.items()}


@pytest.mark.parametrize("operation", TEMPERATURES)
def test_temperatures_as_in_pint(operation):
    got = eval(operation, temperatures(Q, qnp))
    expected = eval(operation, temperatures(pint.Quantity, np))
    if isinstance(expected, pint.Quantity):
        got, expected = got.m_as(expected.units), expected.magnitude
    assert_near(got, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "operation",
    [
        "c + k", "2 * c", "c / c", "-c", "abs(c)", "c ** 2", "c.sum()", "c > 0",
        "d - c", "np.sign(c)", "np.pad(c, 1)", "np.where(c > f, c, 0)", "np.exp(c)",
        "c.to(d.units)", "d.to(c.units)", "c < d", "np.hypot(c, c)", "np.nan_to_num(c)",
        "np.fft.fft(c)", "bool(c[0])", "np.linalg.norm(c)", "c % c",
    ],
)  # fmt: skip
def test_ambiguous_temperatures_refuse(operation):
    with pytest.raises((pint.OffsetUnitCalculusError, pint.DimensionalityError)):
        eval(operation, temperatures(Q, qnp))


def test_the_spread_of_temperatures_is_a_difference():
    close(Q([50, 68], "degF").std(), 5, "K")
    close(Q([50, 68], "degF").ptp(), 18, "delta_degF")
    close(Q([50, 68], "degF").var(), 25, "K^2")
    assert qnp.isclose(Q(0, "degC"), Q(32, "degF"))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("dBm", "W"),
        ("mW", "dBW"),
        ("dBm", "dBW"),
        ("dB", ""),
        ("", "Np"),
        ("octave", "decade"),
    ],
)
def test_logarithmic_conversions_as_in_pint(source, target):
    close(Q(3, source), pint.Quantity(3.0, source).m_as(target), target)


@pytest.mark.parametrize("unit", ["dB", "dBm"])
@pytest.mark.parametrize(
    "fn", [lambda x: x + x, lambda x: 2 * x, qnp.mean, lambda x: x > 0]
)
def test_logarithmic_arithmetic_refuses(fn, unit):
    with pytest.raises(pint.LogarithmicUnitCalculusError):
        fn(Q([3, 6], unit))


def test_logarithmic_values_can_be_compared_and_moved():
    assert Q(30, "dBm") > Q(0.9, "W")
    close(Q([3, 6], "dB")[::-1].max(), 6, "dB")


def test_det_under_vmap_along_any_axis():
    stack = np.stack([MATRIX, 2 * MATRIX, MATRIX.T], axis=2)
    out = quax.quaxify(jax.vmap(jnp.linalg.det, in_axes=2))(Q(stack, "km"))
    close(out, np.linalg.det(MATRIX) * np.array([1, 16, 1]), "km^4")


def test_scipy_factorisations():
    a, b = Q(MATRIX, "N/mm"), Q([1, 2, 3, 4], "kN")
    expected = np.linalg.solve(MATRIX, [1, 2, 3, 4])
    factors = quax.quaxify(jsl.lu_factor)(a)
    close(quax.quaxify(jsl.lu_solve)(factors, b), expected, "m")
    with pytest.raises(TypeError, match="packed LU"):
        factors[0].sum()
    triangles = np.where(np.tri(4, k=-1), "", "N/mm").tolist()
    packed = jsl.lu_factor(jnp.asarray(MATRIX, float))[0]
    np.testing.assert_allclose((factors[0] * 2).m_as(triangles), 2 * packed, rtol=1e-5)
    p, lower, upper = quax.quaxify(jsl.lu)(a)
    close(p @ lower @ upper, MATRIX, "N/mm")
    normal = quax.quaxify(lambda a, b: jsl.cho_solve(jsl.cho_factor(a.T @ a), a.T @ b))
    close(normal(a, b), expected, "m")
    with pytest.raises(pint.DimensionalityError, match="unit diagonal"):
        quax.quaxify(jsl.solve_triangular)(a, b, unit_diagonal=True)


def test_lax_primitives():
    x = Q([1, 5, 2, 4], "km")
    run = lambda fn, *more: quax.quaxify(fn)(x, *more)
    close(
        run(lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (2,), "VALID")),
        [6, 6],
        "km",
    )
    pool = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID")
    close(run(pool), [5, 4], "km")
    np.testing.assert_array_equal(run(jax.grad(lambda x: pool(x).sum())), [0, 1, 0, 1])
    close(run(lambda x: lax.associative_scan(jnp.maximum, x)), [1, 5, 5, 5], "km")
    close(run(lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + 0, (0,))), 12, "km")
    close(
        run(lambda x, t: lax.sort_key_val(x, t)[1], Q([1, 2, 3, 4], "s")),
        [1, 3, 4, 2],
        "s",
    )
    close(run(lambda x, y: lax.clamp(0.0, x, y), Q(3000, "m")), [1, 3, 2, 3], "km")
    close(
        run(lambda x: jax.ops.segment_sum(x, jnp.array([0, 0, 1, 1]), 2)), [6, 6], "km"
    )
    close(run(lambda x: jax.nn.relu(x - x[2])), [0, 3, 0, 2], "km")
    for meaningless in (
        lambda x: lax.reduce(x, 0.0, lambda a, b: a * b + 0, (0,)),
        lambda x: lax.bitcast_convert_type(x, jnp.int32),
        lambda x: jax.pure_callback(np.sin, jnp.ones(4), x),
    ):
        with pytest.raises(pint.DimensionalityError):
            run(meaningless)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, quax.quaxify, lambda f: quax.quaxify(jax.jit(jax.vmap(f)))]
)
def test_convert_and_magnitude(wrap):
    x = Q([20, 30], "degC")
    assert repr(wrap(lambda x: convert(x, "degF"))(x)) == "Quantity([68., 86.], '°F')"
    assert_near(wrap(lambda x: magnitude(x, "K"))(x), [293.15, 303.15])
    close(wrap(lambda x: convert(x, "deg"))(jnp.array([np.pi])), [180], "deg")
    assert_near(wrap(lambda x: magnitude(x, "%"))(jnp.arange(2)), [0, 100])
    with pytest.raises(pint.DimensionalityError, match="magnitude"):
        wrap(lambda x: magnitude(x, "m"))(x)
    with pytest.raises(pint.DimensionalityError, match="has no unit"):
        wrap(lambda x: convert(x, "m"))(jnp.ones(2))


def test_printing_shows_the_unit(capsys):
    jax.jit(quax.quaxify(lambda x: jax.debug.print("{}", x)))(Q(2, "km"))
    jax.effects_barrier()
    assert "kilometer" in capsys.readouterr().out
