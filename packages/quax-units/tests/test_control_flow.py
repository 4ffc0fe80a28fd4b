"""Units through loops and branches."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import pint
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_units import Quantity as Q

GRAVITY = Q(9.8, "m/s^2")


def in_scan(fn):
    return quax.quaxify(lambda x: lax.scan(lambda _, x: (_, fn(x)), (), x[None])[1][0])


def test_a_module_level_constant_in_a_scan():
    assert_near(in_scan(lambda t: GRAVITY * t)(Q(2, "s")).m_as("m/s"), 19.6, rtol=1e-5)


def test_a_loop_from_a_bare_zero():
    total = quax.quaxify(lambda x: lax.fori_loop(0, 3, lambda i, c: c + x, 0.0))
    assert_near(total(Q(2, "m")).m_as("m"), 6, rtol=1e-5)


def test_a_loop_whose_unit_keeps_changing_is_refused():
    power = quax.quaxify(lambda x: lax.fori_loop(0, 3, lambda i, c: c * x, 1.0))
    with pytest.raises(pint.DimensionalityError):
        power(Q(2, "m"))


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
    assert_near(out.m_as("V"), 5 * 0.95**30, rtol=2e-5)


@pytest.mark.parametrize(("first", "metres"), [(True, 2000), (False, 3)])
def test_branches_in_two_units(first, metres):
    choose = quax.quaxify(lambda p, a, b: lax.cond(p, lambda: a, lambda: b))
    out = jax.jit(choose)(first, Q(2, "km"), Q(3, "m"))
    assert out.units == pint.Unit("m")
    assert_near(out.m_as("m"), metres, rtol=1e-5)


def test_a_closed_over_quantity_is_lifted_for_lax():
    g = Q(2, "m")

    @quax.quaxify
    def fn(flag):
        x = lax.fori_loop(0, 2, lambda _, x: 2 * x, quax.lift(g))
        return lax.cond(flag, lambda: quax.lift(g), lambda: x) + lax.neg(quax.lift(g))

    assert fn(jnp.array(False)).m_as("m") == 6
