"""Values closed over or built in quaxified code; operators; `quax.numpy`."""

import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import (
    Bare,
    Box,
    LowRank,
    Pair,
    Sealed,
    assert_close,
    dense,
    low_rank,
    normal,
)

import quax
import quax.numpy as qnp
from quax.examples.unitful import Unitful, meters, seconds

X, M = normal(0, 3), normal(1, 3, 3)
G = Unitful(9.8, {meters: 1, seconds: -2})
T = Unitful(X, seconds)
SPEED = {meters: 1, seconds: -1}


@jax.custom_jvp
def fall(t):
    return G * t


fall.defjvp(lambda p, t: (fall(*p), G * t[0]))

WRAPPERS = {
    "top level": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda t: lax.map(f, t),
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda t: lax.cond(True, f, f, t),
    "nested quaxify": quax.quaxify,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "fn",
    [
        lambda t: G * t,
        lambda t: t * G,
        lambda t: jnp.multiply(G, t),
        lambda t: qnp.multiply(G, t),
        lambda t: lax.mul(quax.lift(G), t),
        lambda t: Unitful(jnp.full(t.shape, 9.8), G.units) * t,
        fall,
    ],
)
def test_closed_over_value_joins_the_trace(fn, wrapper):
    for wrap in (lambda f: f, jax.jit):
        out = wrap(quax.quaxify(WRAPPERS[wrapper](fn)))(T)
        assert out.units == SPEED
        assert_close(out.array, 9.8 * X)


def test_lifting_needs_no_value_among_the_arguments():
    out = quax.quaxify(lambda x: lax.map(lambda y: y * G, x))(X)
    assert out.units == G.units
    assert_close(out.array, 9.8 * X)


def test_type_without_operators_is_lifted_by_jnp():
    assert_close(
        quax.quaxify(lambda x: x * Bare(X) + jnp.sin(Bare(X)))(X), X * X + np.sin(X)
    )


def test_type_with_its_own_operators_keeps_them():
    class Own(Bare):
        def __mul__(self, other):
            return "mine"

        __rmul__ = __mul__

    assert quax.quaxify(lambda x: x * Own(X))(Box(X)) == "mine"


@pytest.mark.unchecked_leaks
def test_one_jitted_function_inside_and_outside():
    double = jax.jit(lambda x: x + x)
    for _ in range(2):
        assert isinstance(double(T), Unitful)
        assert quax.quaxify(lambda: isinstance(double(T), jax.Array))()


def test_value_built_from_differentiated_data():
    energy = lambda x, t: jnp.sum(Unitful(x, meters) * Unitful(x, meters) * t)
    gradient = quax.quaxify(jax.grad(energy))(X, T)
    assert gradient.units == {meters: 2, seconds: 1}
    assert_close(gradient.array, 2 * X * X)
    w = low_rank()
    loss = lambda a: jnp.sum(LowRank(w.base, a, w.b) @ X)
    assert_close(quax.quaxify(jax.grad(loss))(w.a), jax.grad(loss)(w.a))


def test_gradient_outside_reaches_a_closed_over_value():
    loss = lambda g: quax.quaxify(lambda t: lax.map(lambda s: s * g, t).sum())(T).array
    assert_close(jax.grad(loss)(G).array, X.sum())


def test_value_built_under_two_vmaps():
    build = lambda a, b: Pair(a, b) * 2.0
    out = quax.quaxify(jax.vmap(jax.vmap(build, (0, None)), (None, 0)))(X, M[0, :2])
    assert isinstance(out, Pair)
    assert_close(dense(out), 2 * (X + M[0, :2, None]))
    w = low_rank(3)
    apply = jax.vmap(lambda a: LowRank(w.base, a, w.b) @ X)
    assert_close(quax.quaxify(apply)(jnp.stack([M, -M])), apply(jnp.stack([M, -M])))


FORGETFUL = {
    "carry": lambda lift, t: lax.fori_loop(0, 2, lambda _, c: c + t, lift(T)),
    "branch": lambda lift, t: lax.cond(False, lambda: lift(T), lambda: 3 * t),
    "lax": lambda lift, t: lax.add(lift(T), 2 * t),
    "grad": lambda lift, t: (
        jax.grad(lambda s: jnp.sum(s * t))(lift(Unitful(X, meters))) * 3
    ),
}


@pytest.mark.parametrize("place", FORGETFUL)
def test_only_lax_needs_lift(place):
    run = lambda lift: quax.quaxify(lambda t: FORGETFUL[place](lift, t))(T)
    for lift in [quax.lift] if place == "lax" else [quax.lift, lambda x: x]:
        assert run(lift).units == {seconds: 1}
        assert_close(run(lift).array, 3 * X)
    if place == "lax":
        with pytest.raises((TypeError, ValueError), match="quax.lift"):
            run(lambda x: x)


def test_value_built_round_another_type():
    out = quax.quaxify(lambda pair: Unitful(pair, meters))(Pair(X, X))
    assert isinstance(out.array, Pair)


def test_lifting_is_off_outside_in_rules_and_when_held_back():
    class Asking(Bare):
        pass

    answers = []

    @quax.register(lax.neg_p)
    def _(x: Asking):
        answers.append(quax.is_lifting(G))
        return x

    def fn(x, held):
        answers.extend(
            [quax.is_lifting(G), quax.is_lifting(held), isinstance(held * 2.0, Pair)]
        )
        return -x

    quax.quaxify(fn, (False, (True, False), False))(Asking(X), Pair(X, X))
    assert answers == [True, False, True, False]
    assert quax.lift(G) is G and not eqx.is_array_like(G)


@pytest.mark.parametrize(
    "op",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_binary_operators(op):
    fn, x, y = getattr(operator, op), abs(M), abs(M.T) + 1
    for args in ((Sealed(x), y), (x, Sealed(y)), (np.asarray(x), Sealed(y))):
        assert_close(dense(fn(*args)), fn(x, y))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: -abs(+x),
        lambda x: x.T[1:, ::-1][..., None],
        lambda x: x[jnp.array([2, 0])],
        lambda x: x.at[0].set(x[1]).at[:, 1].add(2.0).at[2].get(),
        lambda x: x.reshape(-1).astype("float16").clip(0, 1),
        lambda x: x.sum(axis=0) + x.mean() + x.max(1, keepdims=True) + x.std(),
        lambda x: [len(x), *x],
        lambda x: x**2,
        lambda x: bool(x[0, 0]),
    ],
)
def test_indexing_and_methods(fn):
    assert_close(dense(fn(Sealed(M))), fn(M), 1e-3)


def test_values_pickle():
    copy = pickle.loads(pickle.dumps(T))
    assert_close((copy + T).array, 2 * X)


def test_quax_numpy():
    import quax.numpy.linalg

    assert (qnp.pi, qnp.float32) == (jnp.pi, jnp.float32)
    assert "concatenate" in dir(qnp) and qnp.sin.__name__ == "sin"
    assert_close(qnp.concatenate([Sealed(X), X]).array, np.tile(X, 2))
    assert_close(qnp.add.reduce(Sealed(X)).array, X.sum())
    assert_close(quax.numpy.linalg.norm(Sealed(X)).array, np.linalg.norm(X))
    assert_close(qnp.fft.fft(Sealed(X)).array, np.fft.fft(X))
    with pytest.raises(AttributeError):
        _ = qnp.no_such_function
