"""Function rules, `explain`, `strict`, `quax.testing` and the `Zero` example."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import (
    Bare,
    HookedScaled,
    Scaled,
    assert_matches_dense,
    low_rank,
    normal,
)

import quax
import quax.testing
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

X, M, W = normal(0, 3), normal(1, 3, 3), low_rank()


class Doubled(quax.ArrayValue):
    half: jax.Array

    def aval(self):
        return jax.typeof(self.half)

    def materialise(self):
        return 2 * self.half


@quax.register_function(jnp.hypot)
def _(x: Doubled, y: Doubled, *, call):
    assert call.names == ("x1", "x2")
    return [Doubled(*call(x.half, y.half))]


@quax.register_function(jnp.linalg.det, batched=True)
def _(x: Doubled, *, call):
    size = round((call.in_avals[0].size / call.out_avals[0].size) ** 0.5)
    return [Doubled(call(x.half)[0] * 2 ** (size - 1))]


@quax.register_function(jnp.interp)
def _(x: jax.Array, xp: jax.Array, fp: Doubled, *, call):
    return [Doubled(*call(x, xp, fp.half))]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.hypot(x, x),
        jax.jit(lambda x: jnp.hypot(x, x)),
        lambda x: lax.map(lambda y: jnp.hypot(y, y), x),
        jax.vmap(jnp.linalg.det, in_axes=2),
        lambda x: lax.map(
            lambda m: lax.map(lambda y: jnp.interp(X, jnp.arange(4.0)[: len(y)], y), m),
            x,
        ),
    ],
)
def test_function_rule(fn):
    assert isinstance(assert_matches_dense(fn, Doubled(normal(0, 4, 4, 2))), Doubled)


def test_function_rule_skips_namesakes_and_derivatives():
    @jax.jit
    def hypot(x1, x2):
        return x1 * x2

    assert isinstance(assert_matches_dense(hypot, Doubled(X), Doubled(X)), jax.Array)
    assert_matches_dense(jax.grad(lambda x: jnp.hypot(x, x).sum()), Doubled(X))
    assert_matches_dense(lambda x: jax.jvp(jnp.hypot, (x, x), (x, X)), Doubled(X))


def test_function_rule_needs_a_jitted_function():
    with pytest.raises(TypeError, match="not a `jax.jit` function"):
        quax.register_function(lambda x: x)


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


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("value", [W, HookedScaled(M, X), Zero((2, 3), jnp.float32)])
def test_check_value_accepts_sound_types(value):
    quax.testing.check_value(value, [lambda x: x @ X])


@pytest.mark.unchecked_leaks
def test_check_value_accepts_refusals():
    quax.testing.check_value(Unitful(X, meters), dense=lambda x: x.array)


@pytest.mark.unchecked_leaks
def test_check_value_catches_a_wrong_rule_and_a_wrong_hook():
    class Wrong(Scaled):
        def leaf_axes(self, axis):
            return (axis, axis)

    @quax.register(lax.neg_p)
    def _(x: Wrong):
        return x

    with pytest.raises(AssertionError, match=r"(?s)minus: off by.*scan xs: off by"):
        quax.testing.check_value(Wrong(M, X), {"minus": jnp.negative})


@pytest.mark.parametrize(
    ("fn", "stays"),
    [
        (lambda z: (z @ M).T[1:].reshape(-1).astype(jnp.float16) * 3, True),
        (lambda z: -z + z - z, True),
        (lambda z: z - X, False),
        (lambda z: 1.0 + z, False),
        (jnp.cos, False),
    ],
)
def test_zero(fn, stays):
    assert (
        isinstance(assert_matches_dense(fn, Zero((2, 3), jnp.float32)), Zero) == stays
    )


@pytest.mark.unchecked_leaks
def test_check_value_catches_wrong_tangent_hooks():
    class Logarithm(Bare):
        def materialise(self):
            return jnp.exp(self.array)

        def to_tangent(self, leaves, *, cotangent):
            return leaves

        def from_tangent(self, tangent, *, cotangent):
            return Logarithm(quax.materialise(tangent))

    with pytest.raises(AssertionError, match="custom_jvp, jvp outside: off by"):
        quax.testing.check_value(Logarithm(X), [])
