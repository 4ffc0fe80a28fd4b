"""Mixed arrays that are large, or whose shape changes outside `quaxify`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_units import Quantity as Q

UNITS = ["m", "m/s", "rad", "rad/s", "kg", "K", "Pa", "A", "V", "mol", "N", "J"]


@pytest.mark.sweep
@pytest.mark.parametrize("keep", [lambda x: x, jnp.tril], ids=["full", "triangular"])
def test_a_product_with_many_units_needs_little_memory(keep):
    s = Q(np.ones(48), UNITS * 4)
    F, P = qnp.outer(s, 1 / s), qnp.outer(s, s)
    product = quax.quaxify(lambda F, P: keep(F) @ P)
    tracemalloc.start()
    try:
        jax.jit(product).trace(F, P)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    ones = np.ones((48, 48))
    assert_near(product(F, P).m_as(P.units), keep(ones) @ ones, rtol=1e-5)


def test_a_long_product():
    out = Q(np.ones(10**5), ["km", "kg"] * 50_000).prod()
    assert out.magnitude == 1 and out.units == pint.Unit("km * kg") ** 50_000


STATE = Q([1, 2], ["m", "m/s"])


@pytest.mark.parametrize("axis", [0, 1])
def test_stacking_leaves_is_right_or_raises(axis):
    stack = lambda *xs: jnp.stack(xs, axis)
    got = jax.tree.map(stack, STATE, 10 * STATE, 100 * STATE)
    rows = (got.T if axis else got).m_as(["m", "m/s"])
    assert rows.tolist() == [[1, 2], [10, 20], [100, 200]]
    with pytest.raises(ValueError, match="is_leaf"):
        jax.tree.map(stack, STATE, 10 * STATE)
    got = jax.tree.map(quax.quaxify(stack), STATE, 10 * STATE, is_leaf=quax.is_value)
    assert (got.T if axis else got).m_as(["m", "m/s"]).tolist() == [[1, 2], [10, 20]]


def test_slicing_leaves_is_right_or_raises():
    table = Q([[1, 2], [3, 4], [5, 6]], ["m", "m/s"])
    assert jax.tree.map(lambda x: x[1], table).m_as(["m", "m/s"]).tolist() == [3, 4]
    row = jax.tree.map(lambda x: x[:, 1], table.T)
    assert row.m_as(["m", "m/s"]).tolist() == [3, 4]
    with pytest.raises(ValueError, match="is_leaf"):
        jax.tree.map(lambda x: x[:, 0], table[:2])


def test_scan_takes_the_first_axis_of_a_square_array():
    table = Q([[1, 2], [3, 4]], ["m", "m/s"])
    doubled = jax.lax.map(lambda row: 2 * row, table)
    assert doubled.m_as(["m", "m/s"]).tolist() == [[2, 4], [6, 8]]
