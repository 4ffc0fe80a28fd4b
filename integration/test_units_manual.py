"""What the manual's pages on units promise in prose, where no other test covers it."""

import math
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pint
import pytest
import scipy.constants
from jax import lax

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve


@pytest.mark.parametrize(
    ("name", "unit", "value"),
    [
        ("c", "m/s", scipy.constants.c),
        ("k_B", "J/K", scipy.constants.k),
        ("hbar", "J*s", scipy.constants.hbar),
        ("m_p", "kg", scipy.constants.m_p),
        ("gravitational_constant", "m^3/kg/s^2", scipy.constants.G),
        ("G", "gauss", 1),
    ],
)
def test_constants(name, unit, value):
    np.testing.assert_allclose(Q(1, name).m_as(unit), value, rtol=1e-5)


def test_bare_numbers_beside_radians_are_radians():
    np.testing.assert_allclose(Q(1, "1/s").m_as("rad/s"), 1)
    np.testing.assert_allclose(Q(180, "deg").to("rad") + 10, math.pi + 10, rtol=1e-6)


def test_zeros_made_outside_are_dimensionless():
    with pytest.raises(pint.DimensionalityError):
        Q([1, 2], "m") + jnp.zeros(2)


def test_the_mean_temperature_needs_kelvin_in_an_inner_jit():
    x = Q([10, 20], "degC")
    with pytest.raises(pint.OffsetUnitCalculusError):
        quax.quaxify(jax.jit(lambda x: jnp.mean(x)))(x)
    mean = quax.quaxify(jax.jit(lambda x: jnp.mean(quax_units.convert(x, "K"))))(x)
    np.testing.assert_allclose(mean.m_as("K"), 288.15)


def test_a_closed_over_quantity_is_lifted_for_lax():
    g = Q(2, "m")

    @quax.quaxify
    def fn(flag):
        x = lax.fori_loop(0, 2, lambda _, x: 2 * x, quax.lift(g))
        return lax.cond(flag, lambda: quax.lift(g), lambda: x) + lax.neg(quax.lift(g))

    assert fn(jnp.array(False)).m_as("m") == 6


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


COVARIANCE = Q([[4, 1], [1, 9]], [["m^2", "m*s"], ["m*s", "s^2"]])


def test_what_has_no_unit_in_a_mixed_factorisation_cannot_be_used():
    with pytest.raises(TypeError, match="LU"):
        quax.quaxify(lambda a: jax.scipy.linalg.lu_factor(a)[0] * 2)(COVARIANCE)
    design = Q([[1, 2], [3, 5], [4, 1]], ["m", "s"])
    singular = qnp.linalg.lstsq(design, Q([1, 2, 3], "kg"))[3]
    with pytest.raises(pint.DimensionalityError, match="singular values"):
        singular * 2


@pytest.mark.parametrize(
    "fn",
    [
        jnp.linalg.det,
        lambda a: jax.scipy.linalg.expm(a)[0, 0],
        lambda a: jnp.linalg.eigvals(a).real.max(),
    ],
)
def test_grad_differentiates_functions_of_a_mixed_matrix(fn):
    numbers = jnp.array([[0.5, 0.2], [0.3, 0.1]])
    got = quax_units.grad(fn)(Q(numbers, [["", "s"], ["1/s", ""]]))
    got = got.m_as([["", "1/s"], ["s", ""]])
    np.testing.assert_allclose(got, jax.grad(fn)(numbers), rtol=1e-4)


def test_the_readme_s_rocket_without_its_mass_is_refused():
    thrust, g = Q(7.5, "MN"), Q(9.81, "m/s^2")
    term = diffrax.ODETerm(lambda t, y, _: jnp.array([y[1], thrust - g]))
    y0 = Q([0, 0], ["km", "km/h"])
    with pytest.raises(pint.DimensionalityError, match="MN"):
        diffeqsolve(term, diffrax.Euler(), 0, Q(2, "s"), Q(1, "s"), y0)


class OwnController(diffrax.AbstractStepSizeController):
    def wrap(self, direction):
        return self

    def init(self, terms, t0, t1, y0, dt0, *_):
        return t0 + dt0, dt0

    def adapt_step_size(self, t0, t1, y0, y1, args, error, order, dt):
        return True, t1, t1 + dt, False, dt, diffrax.RESULTS.successful


def test_a_controller_of_the_user_s_own_needs_a_dimensionless_problem():
    def solve(y0):
        term, own = diffrax.ODETerm(lambda t, y, _: -y), OwnController()
        return diffeqsolve(
            term, diffrax.Euler(), 0, 1.0, 0.5, y0, stepsize_controller=own
        )

    with pytest.raises(pint.DimensionalityError, match="OwnController"):
        solve(Q(1, "m"))
    np.testing.assert_allclose(quax_units.magnitude(solve(Q(100, "%")).ys, ""), 0.25)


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
