"""The unit of a sum, a product, a power or a comparison, and `jax.lax`'s primitives."""

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from jax import lax
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_units import Quantity as Q


def close(quantity, expected, unit):
    assert_near(quantity.m_as(unit), expected, rtol=2e-5)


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


def test_isclose_and_hypot():
    assert qnp.isclose(Q(1, "m"), Q(100.05, "cm"), atol=Q(1, "mm"))
    assert_near(qnp.hypot(Q(3, "km"), Q(4000, "m")).m_as("km"), 5, rtol=1e-5)


def test_dynamic_update_slice():
    update = quax.quaxify(lambda x, y: lax.dynamic_update_slice(x, y, (0,)))
    assert_near(update(Q([1, 2], "km"), Q([500], "m")).m_as("km"), [0.5, 2], rtol=1e-5)
    with pytest.raises(pint.DimensionalityError, match="km and s"):
        update(Q([1, 2], "km"), Q([500], "s"))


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
