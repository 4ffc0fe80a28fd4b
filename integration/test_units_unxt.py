"""The differences from unxt that the migration page lists."""

import subprocess
import sys

import pytest

UNXT = """
import astropy.units as u, quaxed.numpy as qnp, unxt, quax_units
km, m = unxt.Quantity(1, "km"), unxt.Quantity(1, "m")
assert (km + m).unit == u.km and (km / m).unit == u.km / u.m
assert km.value.dtype.kind == "i"
assert qnp.where(qnp.array(False), 1.0 * km, 5.0) == 5 * km
assert quax_units.Quantity(unxt.Quantity(2.0, "km/s2")).m_as("m/s^2") == 2000
try:
    km + unxt.Quantity(1, "s")
except u.UnitConversionError:
    pass
else:
    raise AssertionError
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="unxt needs Python 3.12")
def test_what_unxt_does_differently():
    # In a process of its own, since importing unxt adds rules for plain arrays.
    done = subprocess.run([sys.executable, "-c", UNXT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
