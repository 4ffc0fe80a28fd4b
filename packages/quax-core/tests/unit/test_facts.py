"""Fills, literals and equality tests, as rules see them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, Box, Length, assert_close, normal

import quax
from quax.examples.zero import Zero

X = normal(0, 3)
INF, NAN = math.inf, math.nan
seen = []


class Probe(Bare):
    """Records what a rule can learn of the operand beside it."""


@quax.register(lax.max_p)
def _(probe: Probe, x: ArrayLike | quax.ArrayValue):
    seen.append((quax.known_fill(x), quax.known_literal(x)))
    return probe


@quax.register(lax.select_n_p)
def _(which: ArrayLike, a: ArrayLike, b: Probe):
    seen.append((quax.known_equality(which), quax.known_literal(a)))
    return b


def learn(fn, wrap, *args):
    seen.clear()
    wrap(quax.quaxify(lambda probe, *xs: lax.max(probe, fn(*xs))))(Probe(X), *args)
    return seen[-1]


EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)
zeros = lambda: jnp.zeros(3)


@EAGER_AND_JIT
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: 0.0, {0}),
        (lambda x: jnp.zeros_like(x), {0}),
        (lambda x: jnp.full((2, 3), -jnp.inf)[1], {-INF}),
        (lambda x: jnp.full(3, jnp.nan, jnp.float16).astype(x.dtype), {NAN}),
        (lambda x: jnp.zeros(3, int).astype(x.dtype), {0}),
        (lambda x: jnp.where(x > 0, 0.0, jnp.inf), {0, INF}),
        (lambda x: -jnp.full(3, jnp.inf), {-INF}),
        (lambda x: 2 * zeros() + zeros(), {0}),
        (lambda x: x * zeros(), {0, NAN}),
        (lambda x: jax.jit(zeros)(), {0}),
        (lambda x: jax.jit(jnp.flip)(zeros()), {0}),
        (lambda x: lax.cond(x[0] > 0, zeros, zeros), {0}),
        (
            lambda x: lax.fori_loop(0, 2, lambda i, c: c.at[i].set(jnp.inf), zeros()),
            {0, INF},
        ),
        (lambda x: lax.map(lambda _: 0.0, x), {0}),
        (lambda x: x, None),
        (lambda x: x - x, None),
        (lambda x: jnp.ones(3), None),
        (lambda x: jnp.array([0.0, 0.0, 0.0]), None),
        (lambda x: zeros().at[0].set(1), None),
        (lambda x: jnp.exp(zeros()), None),
        (lambda x: jnp.full(3, 1e-30).astype(jnp.float16).astype(x.dtype), None),
        (
            lambda x: jnp.take(zeros(), jnp.arange(3) + 2, mode="fill", fill_value=5),
            None,
        ),
        (lambda x: lax.cond(x[0] > 0, zeros, lambda: x), None),
        (lambda x: lax.fori_loop(0, 2, lambda i, c: c + 1, zeros()), None),
    ],
)
def test_fills(make, expected, wrap):
    assert learn(make, wrap, 0 * X)[0] == expected


def test_fill_is_forgotten_when_quaxify_returns():
    assert learn(lambda x: x, lambda f: f, quax.quaxify(zeros)()) == (None, None)


def test_product_with_a_fill_is_a_fill_but_keeps_its_type():
    assert learn(lambda box: box * 0.0, lambda f: f, Box(X))[0] == {0, NAN}
    assert isinstance(quax.quaxify(lambda box: box * 0.0)(Box(X)), Box)
    assert learn(lambda: quax.lift(Box(zeros())), lambda f: f)[0] is None


def test_fill_that_shifts_through_many_carries():
    def fn(x):
        return lax.fori_loop(0, 20, lambda _, c: (x, *c[:-1]), (zeros(),) * 12)[-1]

    assert_close(quax.quaxify(fn)(Length(X, 1.0)).array, X)


@EAGER_AND_JIT
def test_literals(wrap):
    assert learn(lambda: jnp.full(3, 2.5), wrap) == (None, 2.5)
    assert learn(lambda: jnp.full(3, 2.5) - 1.0, wrap) == (None, 1.5)
    assert learn(lambda: jax.jit(jnp.flip)(jnp.ones(3)), wrap) == (None, 1)


@EAGER_AND_JIT
def test_guard_under_an_equality_test(wrap):
    def guard(test):
        jax.clear_caches()
        wrap(quax.quaxify(lambda p, d: jnp.where(test(d), p, 1.0)))(Probe(X), Bare(X))
        return seen[-1]

    equality, literal = guard(lambda d: d == 0)
    assert equality.equal and literal == 1
    assert isinstance(equality.operands[0], Bare)
    assert not guard(lambda d: d[0] * 0 + 1 != quax.lift(Bare(X)))[0].equal
    assert guard(lambda d: d > 0)[0] is None


HUGE = Zero((10**6, 10**6), jnp.float32)


@pytest.mark.parametrize(
    "fn",
    [
        lambda z: z * jnp.zeros_like(z),
        lambda z: z * (2 * jnp.ones_like(z).T.astype(jnp.float16)).astype(z.dtype),
        lambda z: z * jax.jit(jnp.zeros_like)(z),
        lambda z: lax.cond(True, lambda: z, lambda: jnp.zeros_like(z)),
        lambda z: lax.fori_loop(0, 2, lambda _, c: c * z, jnp.zeros_like(z)),
    ],
)
def test_huge_fills_are_never_allocated(fn):
    with quax.strict():
        out = quax.quaxify(fn)(HUGE)
    assert isinstance(out, Zero) and out.shape == HUGE.shape


@EAGER_AND_JIT
def test_huge_fills_act_as_plain_arrays(wrap):
    def fn(x):
        big = jnp.full((1024, 1024), 2.0)
        loop = lax.fori_loop(0, 2, lambda _, c: c + 1, big)
        return big, Box(big), (big * x).sum(), big[:2, 0], loop, lax.map(jnp.sum, big)

    with quax.strict():
        big, box, total, corner, loop, sums = wrap(quax.quaxify(fn))(
            Box(jnp.array(3.0))
        )
    assert type(big) is type(box.array) is type(X)
    assert_close(
        [big.mean(), box.array.mean(), total.array, corner, loop.mean(), sums.mean()],
        [2, 2, 6 * 2**20, np.full(2, 2), 4, 2048],
    )


def test_huge_fill_outlives_its_call():
    kept = []
    quax.quaxify(lambda: kept.append(jnp.ones(2**20)))()
    assert jnp.sum(kept[0]) == quax.quaxify(jnp.sum)(kept[0]) == 2**20


def test_huge_fill_is_concrete_in_eager_code():
    def fn():
        big = jnp.ones(2**20)
        return np.asarray(big).sum(), big.tolist()[0], float(big[3]), bool(big.any())

    assert quax.quaxify(fn)() == (2**20, 1, 1, True)


def test_literal_that_wraps_around():
    found = quax.quaxify(lambda: quax.known_literal(-jnp.ones(2, jnp.uint8)))()
    assert found in (255, None)
