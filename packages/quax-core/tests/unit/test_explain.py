"""`quax.explain` and `quax.strict`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import Bare, assert_close, low_rank, normal

import quax
from quax.examples.unitful import Unitful, meters

X, M, W = normal(0, 3), normal(1, 3, 3), low_rank()


class Multiple(quax.ArrayValue):
    array: jax.Array
    scale: float = eqx.field(static=True)

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array * self.scale


def test_strict_changes_no_gradient():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (quax.lift(Multiple(g, 10.0)),))
    gradient = jax.grad(lambda x: quax.quaxify(identity)(x).sum())
    assert_close(gradient(X), np.full(3, 10))
    with quax.strict(), pytest.raises(quax.MaterialisationError):
        gradient(X)


def test_strict_changes_nothing_that_a_callback_gets():
    show = quax.quaxify(lambda x: jax.debug.callback(print, x))
    with quax.strict(), pytest.raises(quax.MaterialisationError):
        show(Multiple(X, 2.0))


def test_explain_raises_what_quaxify_would():
    # Without `quaxify` this works on the leaves, and so seems to materialise nothing.
    each = lambda tree: jax.tree.map(jnp.exp, tree)
    with pytest.raises(ValueError, match="Refusing"):
        quax.explain(each)({"length": Unitful(X, meters)})


def test_explain_takes_code_that_needs_the_value_itself():
    assert quax.explain(lambda x: jnp.exp(x.array))(Unitful(X, meters)) == ()


def wasteful(w, x):
    return jnp.sin(w) @ x + w @ x


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize(
    "fn",
    [
        wasteful,
        quax.quaxify(wasteful),
        jax.jit(quax.quaxify(wasteful)),
        quax.quaxify(jax.jit(wasteful)),
        quax.quaxify(
            lambda w, x: lax.fori_loop(0, 3, lambda _, c: wasteful(w, c), 0 * x)
        ),
        jax.grad(lambda w, x: quax.quaxify(wasteful)(w, x).sum()),
    ],
)
def test_explain_and_strict_see_through_warm_caches(fn):
    runnable = quax.quaxify(fn) if fn is wasteful else fn
    for _ in range(2):
        runnable(W, X)
        (entry,) = quax.explain(fn)(W, X)
        assert (entry.type, entry.primitive, entry.bytes) == (type(W), "sin", 36)
        assert entry.source.startswith(
            f"{__file__}:{wasteful.__code__.co_firstlineno + 1}"
        )
        with (
            quax.strict(),
            pytest.raises(quax.MaterialisationError, match="LowRank.*`sin`"),
        ):
            runnable(W, X)


@pytest.mark.unchecked_leaks  # `error_if` holds its operand.
def test_explain_counts_each_call_and_does_not_run():
    inner = jax.jit(jnp.sin)
    report = quax.explain(
        lambda w: eqx.error_if(inner(w) + inner(w), w[0, 0] < 99, "ran")
    )(W)
    assert [entry.primitive for entry in report][:2] == ["sin", "sin"]
    assert "LowRank is materialised for `sin` (36 bytes)" in str(report)
    assert str(quax.explain(jnp.matmul)(W, X)) == "Nothing is materialised."


def test_strict_sees_a_rule_that_materialises():
    class Lazy(Bare):
        pass

    @quax.register(lax.neg_p)
    def _(x: Lazy):
        return -x.materialise()

    with quax.strict(), pytest.raises(quax.MaterialisationError, match="Lazy.*`neg`"):
        quax.quaxify(jnp.negative)(Lazy(X))


def loss(w, x):
    return jnp.sum(jnp.tanh(w @ x))


def looped(w, x):
    return lax.scan(lambda c, _: (jnp.tanh(w @ c), None), x, length=2)[0].sum()


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize(
    "gradient",
    [
        jax.grad(loss),
        jax.jit(jax.grad(loss)),
        jax.grad(jax.jit(loss)),
        jax.grad(looped),
    ],
)
def test_dense_gradient_is_reported(gradient):
    for _ in range(2):
        entries = [e for e in quax.explain(gradient)(W, X) if e.gradient]
        assert [(e.type, e.bytes) for e in entries] == [(type(W), 36)]
        with (
            quax.strict(),
            pytest.raises(quax.MaterialisationError, match="dense gradient"),
        ):
            quax.quaxify(gradient)(W, X)


def test_gradients_that_stay_factored_are_not_reported():
    assert not quax.explain(jax.grad(quax.quaxify(loss)))(W, X)
    wrt_input = quax.explain(jax.grad(loss, 1))(W, M)
    assert not any(entry.gradient for entry in wrt_input)
