"""Logarithmic units such as dB and dBm, against pint."""

import pint
import pytest
from tolerance import assert_near

import quax.numpy as qnp
from quax_units import Quantity as Q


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
    assert_near(
        Q(3, source).m_as(target), pint.Quantity(3.0, source).m_as(target), rtol=2e-5
    )


@pytest.mark.parametrize("unit", ["dB", "dBm"])
@pytest.mark.parametrize(
    "fn", [lambda x: x + x, lambda x: 2 * x, qnp.mean, lambda x: x > 0]
)
def test_logarithmic_arithmetic_refuses(fn, unit):
    with pytest.raises(pint.LogarithmicUnitCalculusError):
        fn(Q([3, 6], unit))


def test_logarithmic_values_can_be_compared_and_moved():
    assert Q(30, "dBm") > Q(0.9, "W")
    assert_near(Q([3, 6], "dB")[::-1].max().m_as("dB"), 6, rtol=2e-5)
