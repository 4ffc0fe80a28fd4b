"""A bare number is dimensionless, unless it is a fill or guards a divisor."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_units import Quantity as Q


def test_bare_numbers():
    length = Q(1, "m")
    with pytest.raises(pint.DimensionalityError, match="bare number") as error:
        qnp.where(True, length, 20.0)
    assert __file__ in "".join(error.value.__notes__)
    with pytest.raises(pint.DimensionalityError):
        _ = length > 1.0
    assert length > 0
    assert "callback" not in str(jax.make_jaxpr(lambda x: x > 0)(length))


@pytest.mark.parametrize("fill", [0, 0.0, jnp.inf, -jnp.inf, jnp.nan])
def test_fills_take_any_unit(fill):
    mask = np.array([True, False])
    pick = quax.quaxify(jax.jit(lambda x: jnp.where(mask, x, jnp.full(2, fill))))
    assert_near(pick(Q([1, 2], "km")).m_as("km"), [1, fill], rtol=2e-5)


def test_what_is_no_fill():
    x = Q(1, "m")
    with pytest.raises(pint.DimensionalityError):
        x + Q(0, "s")
    with pytest.raises(pint.DimensionalityError):
        quax.quaxify(lambda x: x + Q(jnp.zeros(()), "s"))(x)
    with pytest.raises(pint.DimensionalityError):
        x + jnp.zeros(())


def test_a_fill_times_a_quantity():
    assert_near(
        quax.quaxify(lambda t, x: 0 * t + x)(Q(1, "s"), Q(2, "m")).m_as("m"),
        2,
        rtol=2e-5,
    )
    assert (0 * Q(1, "s")).units == pint.Unit("s")


def test_writing_into_zeros():
    out = quax.quaxify(lambda x: jnp.zeros(3).at[1].set(x))(Q(2, "km"))
    assert repr(out) == "Quantity([0., 2., 0.], 'km')"


def test_zeros_made_outside_are_dimensionless():
    with pytest.raises(pint.DimensionalityError):
        Q([1, 2], "m") + jnp.zeros(2)


def test_the_guard():
    d, t = Q([0, 2], "km"), Q([0, 2], "s")
    run = lambda fn: quax.quaxify(fn)(d, t)
    assert_near(
        run(lambda d, t: jnp.where(d == 0, 1, d)).m_as("m"), [1, 2000], rtol=2e-5
    )
    assert_near(
        run(lambda d, t: jnp.where(d != 0, d, 1.0)).m_as("m"), [1, 2000], rtol=2e-5
    )
    for not_a_guard in (
        lambda d, t: jnp.where(d == 0, 2, d),
        lambda d, t: jnp.where(d == 0, d, 1),
        lambda d, t: jnp.where(d <= 0, 1, d),
        lambda d, t: jnp.where(t == 0, 1, d),
        lambda d, t: jnp.where(jnp.isnan(d), 1, d),
    ):
        with pytest.raises(pint.DimensionalityError):
            run(not_a_guard)
