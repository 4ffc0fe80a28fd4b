"""Which Values keep their type in a solver's buffer of saved states."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tolerance import assert_near

import quax
from quax.examples.unitful import Unitful, meters
from quax_units import Quantity as Q


class Boxed(quax.ArrayValue):
    """Keeps its type through arithmetic and broadcasting, and materialises."""

    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array


def _keep_box(primitive):
    @quax.register(primitive)
    def _(*operands: Boxed | jax.typing.ArrayLike, **params):
        return Boxed(primitive.bind(*map(quax.materialise, operands), **params))


for _primitive in (
    jax.lax.add_p,
    jax.lax.mul_p,
    jax.lax.neg_p,
    jax.lax.broadcast_in_dim_p,
):
    _keep_box(_primitive)


def decay(y0, t1=1.0, dt0=0.1, rate=1.0):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    saveat = diffrax.SaveAt(t0=True, t1=True)
    return quax.quaxify(diffrax.diffeqsolve)(
        term, diffrax.Tsit5(), 0.0, t1, dt0, y0, rate, saveat=saveat
    )


def test_a_materialising_state_comes_back_plain():
    ys = decay(Boxed(jnp.array([1.0, 2.0]))).ys
    assert isinstance(ys, jax.Array)
    assert_near(ys, np.outer([1, np.exp(-1)], [1, 2]), rtol=1e-5)


def test_a_refusing_state_stops():
    with pytest.raises(ValueError, match="Refusing to materialise Unitful array"):
        decay(Unitful(jnp.array([1.0]), meters))


def test_a_broadcast_buffer_keeps_the_type():
    def euler(y0):
        def step(i, ys):
            return jax.lax.dynamic_update_index_in_dim(ys, 0.5 * ys[i], i + 1, 0)

        return jax.lax.fori_loop(0, 2, step, jnp.broadcast_to(y0, (3, 2)))

    ys = quax.quaxify(euler)(Unitful(jnp.array([4.0, 8.0]), meters))
    assert ys.units == {meters: 1}
    np.testing.assert_array_equal(ys.array, [[4, 8], [2, 4], [1, 2]])


def test_a_quantity_comes_back_in_its_units():
    sol = decay(Q([1, 2], "km"), Q(1, "s"), Q(0.1, "s"), Q(1, "1/s"))
    assert (str(sol.ys.units), str(sol.ts.units)) == ("kilometer", "second")
    expected = np.outer([1, np.exp(-1)], [1, 2])
    assert_near(sol.ys.magnitude, expected, rtol=1e-5)
    assert_near(sol.ts.magnitude, [0, 1])
