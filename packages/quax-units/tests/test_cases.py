"""Small inputs that units libraries are known to get wrong, with the right values."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from jax import lax
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q

GRAVITY = Q(9.8, "m/s^2")


def close(quantity, expected, unit):
    assert_near(quantity.m_as(unit), expected, rtol=1e-5)


def in_scan(fn):
    return quax.quaxify(lambda x: lax.scan(lambda _, x: (_, fn(x)), (), x[None])[1][0])


def test_a_module_level_constant_in_a_scan():
    close(in_scan(lambda t: GRAVITY * t)(Q(2, "s")), 19.6, "m/s")


def test_a_loop_from_a_bare_zero():
    total = quax.quaxify(lambda x: lax.fori_loop(0, 3, lambda i, c: c + x, 0.0))
    close(total(Q(2, "m")), 6, "m")


def test_a_loop_whose_unit_keeps_changing_is_refused():
    power = quax.quaxify(lambda x: lax.fori_loop(0, 3, lambda i, c: c * x, 1.0))
    with pytest.raises(pint.DimensionalityError):
        power(Q(2, "m"))


def test_writing_into_zeros():
    out = quax.quaxify(lambda x: jnp.zeros(3).at[1].set(x))(Q(2, "km"))
    assert repr(out) == "Quantity([0., 2., 0.], 'km')"


def test_dynamic_update_slice():
    update = quax.quaxify(lambda x, y: lax.dynamic_update_slice(x, y, (0,)))
    close(update(Q([1, 2], "km"), Q([500], "m")), [0.5, 2], "km")
    with pytest.raises(pint.DimensionalityError, match="km and s"):
        update(Q([1, 2], "km"), Q([500], "s"))


def test_bare_numbers():
    length = Q(1, "m")
    with pytest.raises(pint.DimensionalityError, match="bare number") as error:
        qnp.where(True, length, 20.0)
    assert __file__ in "".join(error.value.__notes__)
    with pytest.raises(pint.DimensionalityError):
        _ = length > 1.0
    assert length > 0
    assert "callback" not in str(jax.make_jaxpr(lambda x: x > 0)(length))


@pytest.mark.parametrize(("first", "metres"), [(True, 2000), (False, 3)])
def test_branches_in_two_units(first, metres):
    choose = quax.quaxify(lambda p, a, b: lax.cond(p, lambda: a, lambda: b))
    out = jax.jit(choose)(first, Q(2, "km"), Q(3, "m"))
    assert out.units == pint.Unit("m")
    close(out, metres, "m")


@pytest.mark.parametrize("jacobian", [quax_units.jacfwd, quax_units.jacrev])
def test_jacobian_blocks(jacobian):
    fn = lambda x, t: (x / t, x)
    (speed_x, speed_t), (x_x, x_t) = jacobian(fn, (0, 1))(Q(15, "m"), Q(1, "s"))
    close(speed_x, 1, "1/s")
    close(speed_t, -15, "m/s^2")
    close(x_t, 0, "m/s")
    assert isinstance(x_x, jax.Array)
    assert x_x == 1


def test_grad_outside_a_custom_vjp_on_mixed_units():
    add = jax.custom_vjp(lambda x, y: x + y)
    add.defvjp(lambda x, y: (x + y, None), lambda _, g: (g, g))
    in_km = lambda x, y: quax.quaxify(add)(x, y).m_as("km")
    dx, dy = jax.grad(in_km, (0, 1))(Q(1, "km"), Q(1, "m"))
    close(dx, 1, "km")
    close(dy, 0.001, "m")


def test_rounding():
    assert Q(5, "m") // Q(200, "cm") == 2
    assert qnp.floor(Q(1.5, "km/m")) == 1500


def test_transforms_angles_and_percent():
    close(qnp.fft.fft(Q([1, 1], "K")), [2, 0], "K")
    close(qnp.deg2rad(Q(180, "°")), np.pi, "rad")
    with pytest.raises(pint.DimensionalityError, match="quax_units.convert"):
        in_scan(jnp.deg2rad)(Q(180, "°"))
    assert_near(qnp.sin(Q(90, "°")), 1)
    total = Q(50, "%") + 1
    assert isinstance(total, jax.Array)
    assert total == 1.5


def test_temperatures():
    with pytest.raises(pint.OffsetUnitCalculusError):
        Q(20, "°C") + Q(20, "°C")
    assert repr(Q(20, "°C") - Q(10, "°C")) == "Quantity(10., 'Δ°C')"
    close(Q(20, "°C"), 293.15, "K")
    assert not Q(0, "°C") == Q(0, "K")  # noqa: SIM201
    assert repr(Q([10, 20], "°C").mean()) == "Quantity(15., '°C')"


def test_isclose_and_hypot():
    assert qnp.isclose(Q(1, "m"), Q(100.05, "cm"), atol=Q(1, "mm"))
    close(qnp.hypot(Q(3, "km"), Q(4000, "m")), 5, "km")


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_a_factor_outside_float32(run):
    out = run(lambda x: x.m_as("pc^3"))(Q(1e30, "m^3"))
    assert out.dtype == jnp.float32
    assert_near(out, 1e30 / 3.0856775814913673e16**3, rtol=1e-5)
    assert_near(run(lambda x: x.m_as("m^3"))(Q(out, "pc^3")), 1e30, 1e-5)


def test_integers_neither_truncate_nor_overflow():
    km, m = Q(np.array([1, 3_000_000]), "km"), Q(np.array([1500, 1]), "m")
    close(qnp.maximum(km, m), [1.5, 3e6], "km")
    close(qnp.concatenate([km, m]), [1e3, 3e9, 1500, 1], "m")


def test_a_second_registry_and_a_pickle():
    other = pint.UnitRegistry()
    add = jax.jit(lambda a, b: a + b)
    close(add(Q(1, "m"), Q(1, "m")), 2, "m")
    close(add(Q(1, other.m), Q(other.Quantity(1, "km"))), 1001, "m")
    close(add(pickle.loads(pickle.dumps(Q(1, "km"))), Q(1, "m")), 1001, "m")


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("µm", "micrometer"),
        ("°C", "degC"),
        ("℃", "degC"),
        ("m s^-1", "m/s"),
        ("m s⁻¹", "m/s"),
        ("kg·m²", "kg*m**2"),
    ],
)
def test_spellings(text, meaning):
    assert Q(1, text).units == pint.Unit(meaning)


def test_an_unknown_unit_gets_a_suggestion():
    with pytest.raises(pint.UndefinedUnitError, match="Did you mean.*'meter'"):
        Q(1, "metr")
