"""What leaves the trace: `Value.public_form`, and stand-ins that pose as arrays."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import Bare, assert_close, normal

import quax
from quax._constants import lazy

X = normal(0, 3)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


class Signed(Bare):
    """Puts off negations until it leaves."""

    sign: int = eqx.field(static=True, default=1)

    def materialise(self):
        raise ValueError("Signed refuses.")

    def with_shape(self, shape):
        return self

    def public_form(self):
        return self if self.sign == 1 else Signed(-self.array)


@quax.register(lax.neg_p)
def _(x: Signed):
    return Signed(x.array, -x.sign)


class Holder(quax.ArrayValue):
    inner: quax.ArrayValue

    def aval(self):
        return quax.typeof(self.inner)

    def materialise(self):
        return self.inner


@quax.register(lax.neg_p)
def _(x: Holder):
    inner = quax.apply(lax.neg, x.inner)
    assert inner.sign == -1  # Only the outermost call asks.
    return Holder(inner)


@EAGER_AND_JIT
def test_asked_on_leaving(wrap):
    def fn(x, held):
        return -x, {"looped": lax.map(lax.neg, x)}, -held, Holder(-x)

    outs = wrap(quax.quaxify(fn))(Signed(X), Holder(Signed(X)))
    assert_close(outs, [-X] * 4)


@EAGER_AND_JIT
def test_asked_at_a_callback(wrap):
    got = []
    wrap(quax.quaxify(lambda x: jax.debug.callback(got.append, -x)))(Signed(X))
    jax.effects_barrier()
    assert got[0].sign == 1
    assert_close(got[0].array, -X)


@pytest.mark.unchecked_leaks
def test_a_jit_that_a_rule_called_first():
    negate = jax.jit(quax.quaxify(lambda x: -x))

    class Caller(Bare):
        @staticmethod
        def default(primitive, values, params):
            return negate(Signed(X))

    quax.quaxify(jnp.sin)(Caller(X))
    assert negate(Signed(X)).sign == 1


def test_bad_answers():
    class Short(Bare):
        def public_form(self):
            return self.array[:1]

    class Silent(Bare):
        def public_form(self):
            pass

    for kind, message in [(Short, "agree in shape"), (Silent, "returned NoneType")]:
        with pytest.raises(TypeError, match=message):
            quax.quaxify(lambda x: x)(kind(X))


def test_large_fill_in_eager_code_is_a_real_array():
    kept = []

    def fn():
        kept.append(zeros := jnp.zeros(2**20))
        assert type(jax.device_get(zeros)) is np.ndarray

    quax.quaxify(fn)()
    assert type(kept[0]) is type(X)


def test_lazy_broadcast_in_eager_code_acts_as_an_array(monkeypatch):
    monkeypatch.setattr(lazy, "EAGER_LAZY_SIZE", 2**20)
    kept = []

    def check(ones):
        assert isinstance(ones, jax.core.Tracer)
        assert ones.sharding == X.sharding
        assert pickle.loads(pickle.dumps(ones)).sum() == 2**20
        assert np.from_dlpack(ones).sum() == jnp.sum(ones) == 2**20

    def fn():
        kept.extend([jnp.ones(2**20), jnp.ones(2**20)])
        check(kept[0])

    quax.quaxify(fn)()
    check(kept[1])
