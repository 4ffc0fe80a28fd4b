"""JAX's upgrade flags change nothing in quaxified code, and stay set after it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_sparse import BCOO
from quax_units import Quantity as Q
from quax_units import magnitude

DENSE = jnp.array([1.0, -2.0, 0.0, 4.0])
A = BCOO.from_dense(DENSE)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def run(fn, *args):
    return quax.quaxify(fn)(*args)


FLAGS = ["jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"]


@pytest.fixture
def upgraded():
    before = {
        name: getattr(jax.config, name) for name in FLAGS if hasattr(jax.config, name)
    }
    for name in before:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        assert getattr(jax.config, name)
        jax.config.update(name, value)


@EAGER_AND_JIT
def test_upgrade_flags(upgraded, wrap):
    total = lambda a: run(lambda a: jax.checkpoint(jax.nn.relu)(a), a).sum()
    with quax.strict():
        assert_near(wrap(jax.grad(total))(A.plan()).todense(), [1, 0, 0, 1])
    walk = lambda x: lax.scan(lambda c, y: (c + y, c), jnp.zeros(()), x)
    end, history = wrap(quax.quaxify(walk))(Q(DENSE, "km"))
    assert_near([magnitude(end, "km"), *history.m_as("km")], [3, 0, 1, -1, -1])
