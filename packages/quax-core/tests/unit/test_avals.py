"""What Quax asks of `aval()`: that it is pure, and its shape static."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from sample_types import Bare, assert_close, normal

import quax

X = normal(0, 3)


def test_aval_is_read_once_and_may_bind_primitives():
    reads = []

    class Counted(Bare):
        def aval(self):
            reads.append(None)
            return jax.typeof(jnp.sin(self.array))

    out = quax.quaxify(lambda x: x.shape[0] * x.ndim * jnp.cos(x) + (x + 0.5) - 0.5)(
        Counted(X)
    )
    assert len(reads) == 1
    assert_close(out, 3 * jnp.cos(X) + X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, eqx.filter_jit])
def test_stored_shape_must_be_static(wrap):
    class Ones(quax.ArrayValue):
        dims: tuple

        def aval(self):
            return jax.core.ShapedArray(self.dims, jnp.float32)

        def materialise(self):
            return jnp.ones(self.dims)

    with pytest.raises(TypeError, match=r"field `dims`, which is not static"):
        wrap(quax.quaxify(jnp.sin))(Ones((2, 3)))


def test_stored_length_must_be_static():
    class Ones(quax.ArrayValue):
        length: int

        def aval(self):
            return jax.core.ShapedArray((self.length,), jnp.float32)

        def materialise(self):
            return jnp.ones(self.length)

    for fn in (jax.jit(quax.quaxify(jnp.sin)), quax.quaxify(jax.jit(lambda x: x + 1))):
        with pytest.raises(TypeError, match=r"field `length`, which is not static"):
            fn(Ones(3))
