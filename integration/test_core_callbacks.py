"""What Pallas kernels and debugging callbacks are given in place of a Value."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas

import quax
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

ZERO = Zero((2,), jnp.float32)


def test_a_kernel_gets_a_materialised_array():
    def kernel(x, out):
        out[...] = x[...] + 1

    struct = jax.ShapeDtypeStruct(ZERO.shape, ZERO.dtype)
    add_one = pallas.pallas_call(kernel, struct, interpret=True)
    assert quax.quaxify(add_one)(ZERO).tolist() == [1, 1]


def test_debugging_shows_the_value_itself(capsys):
    seen = []
    quax.quaxify(lambda x: jax.debug.callback(seen.append, x))(Unitful(1.0, meters))
    with quax.strict():
        quax.quaxify(lambda x: jax.debug.print("{}", x))(ZERO)
    jax.effects_barrier()
    assert [x.units for x in seen] == [{meters: 1}]
    assert "Zero((2,)" in capsys.readouterr().out
