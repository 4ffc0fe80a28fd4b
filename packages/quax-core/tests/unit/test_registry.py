"""Registering rules, and finding JAX's primitives by name."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, assert_close, dense, normal

import quax
from quax._jax import primitives

X, M = normal(0, 3), normal(1, 3, 3)


@pytest.mark.unchecked_leaks
def test_new_rule_reaches_a_compiled_function():
    class Mine(Bare):
        pass

    fn = jax.jit(quax.quaxify(jnp.sin))
    assert_close(fn(Mine(X)), jnp.sin(X))
    for factor in (2, 3):

        @quax.register(lax.sin_p)
        def _(x: Mine, factor=factor, **params):
            return factor * x.array

        assert_close(fn(Mine(X)), factor * X)


def test_one_rule_for_a_family():
    class Tagged(Bare):
        pass

    @quax.register(quax.families.ELEMENTWISE, quax.families.REARRANGING, lax.cumsum_p)
    def _(*xs: Tagged | ArrayLike, primitive, **params):
        return jax.tree.map(Tagged, primitive.bind(*dense(xs), **params))

    fn = lambda x: jnp.cumsum(jnp.split(jnp.tanh(x.T) * 2, 3)[1])
    assert_close(quax.quaxify(fn)(Tagged(M)).array, fn(M))
    with pytest.raises(TypeError, match="JAX primitive"):
        quax.register(lax.sin_p, "cos")


def test_primitive_is_not_one_of_pallas():
    program = """if True:
        import jax, jax.experimental.pallas.tpu_sc, quax
        assert quax.primitive("gather") is jax.lax.gather_p
        assert quax.primitive("scatter") is jax.lax.scatter_p
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_primitive_that_jax_has_renamed():
    with pytest.raises(ImportError, match="no primitive named 'plus'"):
        primitives.named("add", "plus")
