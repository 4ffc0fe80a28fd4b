"""Sums and conversions that people read in two ways, and the unit that a sum keeps."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax_units
from quax_units import Quantity as Q

OUTSIDE_AND_INSIDE = pytest.mark.parametrize("how", [lambda f: f, quax.quaxify])


@OUTSIDE_AND_INSIDE
def test_a_simple_unit_beats_an_unsimplified_product(how):
    step = how(lambda x, f, m, dt: x + f / m * dt**2)
    x = step(Q(3, "angstrom"), Q(1, "kJ/mol/nm"), Q(40, "g/mol"), Q(50, "fs"))
    assert x.units == pint.Unit("angstrom")
    assert_near(x.magnitude, 3 + 1e12 / 0.04 * 50e-15**2 * 1e10, rtol=1e-6)


@OUTSIDE_AND_INSIDE
def test_kelvin_is_not_subtracted_from_celsius(how):
    subtract, air, drop = how(operator.sub), Q(15, "degC"), Q(13, "K")
    with pytest.raises(pint.OffsetUnitCalculusError, match="delta_degree_Celsius"):
        subtract(air, drop)
    assert_near(subtract(air, drop.to("delta_degree_Celsius")).m_as("degC"), 2)
    assert_near(subtract(air, drop.to("degC")).m_as("K"), 275.15)
    assert_near(subtract(Q(300, "K"), air).m_as("K"), 11.85, rtol=1e-4)


@pytest.mark.parametrize(
    "a, b, advice",
    [
        ("rpm", "Hz", "turn"),
        ("kHz", "rad/s", "turn"),
        ("Hz/s", "deg/s^2", "turn"),
        ("lm", "cd", "solid angle"),
        ("cd/m^2", "lx", "solid angle"),
        ("W/m^2/sr", "W/m^2", "solid angle"),
    ],
)
@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: Q(1, a) + Q(1, b),
        lambda a, b: Q(1, a) > Q(1, b),
        lambda a, b: Q(1, a).to(b),
        lambda a, b: Q(pint.Quantity(1, a), b),
        lambda a, b: Q([1, 1], [a, "m"]).to([b, "m"]),
        lambda a, b: Q([1, 1], [a, "m"]) + Q([1, 1], [b, "m"]),
        lambda a, b: quax.quaxify(lambda x: quax_units.convert(x, b))(Q(1, a)),
    ],
)
def test_no_turn_or_steradian_is_lost(fn, a, b, advice):
    with pytest.raises(pint.DimensionalityError, match=advice):
        fn(a, b)


def test_what_the_errors_advise_works():
    assert_near((Q(60, "rpm") + Q(1, "Hz") * Q(1, "turn")).m_as("rpm"), 120)
    assert_near((Q(60, "rpm") / Q(1, "turn")).m_as("Hz"), 1)
    assert_near((Q(1, "cd") * Q(4 * np.pi, "sr")).m_as("lm"), 4 * np.pi)


def test_a_radian_still_comes_and_goes():
    assert_near((Q(2, "rad/s") * Q(3, "m")).m_as("m/s"), 6)
    wave = lambda t, f, w: jnp.sin(2 * np.pi * f * t) + jnp.sin(w * t)
    slope = quax.quaxify(jax.grad(wave))(Q(0, "s"), Q(1, "Hz"), Q(60, "rpm"))
    assert_near(slope.m_as("1/s"), 4 * np.pi)


@pytest.mark.parametrize("unit", ["1/min", "count/min", "cps"])
def test_per_minute_is_not_taken_for_rpm(unit):
    rate = Q(1, "Hz").to(unit)
    for ambiguous in (lambda: rate.to("rpm"), lambda: rate + Q(60, "rpm")):
        with pytest.raises(pint.DimensionalityError, match="turns or radians"):
            ambiguous()
    assert_near((rate * Q(1, "turn")).m_as("rpm"), 60)
    assert_near((rate * Q(1, "rad")).m_as("rpm"), 60 / (2 * np.pi))
