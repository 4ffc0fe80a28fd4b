"""Temperatures on offset scales, against pint."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q


def test_temperatures():
    with pytest.raises(pint.OffsetUnitCalculusError):
        Q(20, "°C") + Q(20, "°C")
    assert repr(Q(20, "°C") - Q(10, "°C")) == "Quantity(10., 'Δ°C')"
    assert_near(Q(20, "°C").m_as("K"), 293.15, rtol=1e-5)
    assert not Q(0, "°C") == Q(0, "K")  # noqa: SIM201
    assert repr(Q([10, 20], "°C").mean()) == "Quantity(15., '°C')"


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
    assert_near(Q([50, 68], "degF").std().m_as("K"), 5, rtol=2e-5)
    assert_near(Q([50, 68], "degF").ptp().m_as("delta_degF"), 18, rtol=2e-5)
    assert_near(Q([50, 68], "degF").var().m_as("K^2"), 25, rtol=2e-5)
    assert qnp.isclose(Q(0, "degC"), Q(32, "degF"))


def test_the_mean_temperature_needs_kelvin_in_an_inner_jit():
    x = Q([10, 20], "degC")
    with pytest.raises(pint.OffsetUnitCalculusError):
        quax.quaxify(jax.jit(lambda x: jnp.mean(x)))(x)
    mean = quax.quaxify(jax.jit(lambda x: jnp.mean(quax_units.convert(x, "K"))))(x)
    np.testing.assert_allclose(mean.m_as("K"), 288.15)
