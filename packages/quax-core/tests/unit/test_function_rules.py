"""`register_function`: which calls a rule takes, and which only look like them."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import (
    Bare,
    Diagonal,
    assert_close,
    assert_matches_dense,
    dense,
    normal,
)

import quax

X, M = normal(0, 3), normal(1, 3, 3)


def solve_with(**options):
    class Ruled(Diagonal):
        pass

    @quax.register_function(jnp.linalg.solve, **options)
    def _(d: Ruled, b: ArrayLike, *, call):
        calls.append((call.batch_rank, call.is_batched))
        return [b / d.entries.reshape(-1, *[1] * (b.ndim - 1 - call.batch_rank))]

    def run(transform, b):
        fn = lambda d, b: transform(lambda b: jnp.linalg.solve(d, b))(b)
        assert_close(quax.quaxify(fn)(Ruled(X), b), fn(jnp.diag(X), b), 1e-4)
        return calls.pop() if calls else None

    calls = []
    return run


@pytest.mark.unchecked_leaks
def test_function_rule_takes_batched_calls_only_if_it_asks():
    plain, batched = solve_with(), solve_with(batched=True)
    assert plain(lambda f: f, M) == batched(lambda f: f, M) == (0, (False, False))
    assert plain(jax.vmap, M) is None
    assert batched(jax.vmap, M) == (1, (False, True))
    twice = lambda f: jax.vmap(jax.vmap(f))
    assert batched(twice, normal(2, 3, 3, 3)) == (2, (False, True))
    assert batched(lambda f: jax.vmap(f, 1), M) is None


class Marked(Bare):
    """Its function rules add 100 to each result, to show that they fired."""


def with_rule(function):
    @quax.register_function(function, batched=True)
    def _(x: Marked, *others: jax.typing.ArrayLike, call):
        return [out + 100 for out in call(x.array, *others)]

    return function


def fires(fn, x=X):
    ours, theirs = dense(quax.quaxify(fn)(Marked(x))), fn(x)
    shifts = {
        round(float(jnp.mean(a - b)))
        for a, b in zip(*map(jax.tree.leaves, (ours, theirs)))
    }
    (shift,) = shifts
    assert_close(ours, jax.tree.map(lambda y: y + shift, theirs))
    return {0: False, 100: True}[shift]


def test_closures_of_one_factory():
    power = lambda n: jax.jit(lambda x: x**n)
    square, cube, fourth = with_rule(power(2)), power(3), with_rule(power(4))
    assert fires(square) and fires(fourth) and not fires(cube)
    assert fires(jax.vmap(square)) and not fires(jax.vmap(cube))


def test_wrappers_that_share_the_source_line():
    def scale(x, by=2.0):
        return by * x

    ruled = with_rule(jax.jit(scale))
    assert fires(ruled) and fires(lambda x: ruled(x, 3.0)) and fires(jax.jit(scale))
    assert not fires(jax.jit(functools.partial(scale, by=3.0)))
    assert not fires(lambda x: jax.jit(scale, static_argnums=1)(x, 3.0))
    assert not fires(jax.jit(functools.wraps(ruled)(lambda x: -x)))
    assert not fires(jax.jit(jax.grad(scale)), X[0])
    assert not fires(lambda x: jax.jvp(ruled, (x,), (x,))[1])


def test_static_arguments_and_several_results():
    @with_rule
    @functools.partial(jax.jit, static_argnums=1)
    def powers(x, count):
        return [x ** (n + 2) for n in range(count)]

    for count in (1, 3, 2):
        assert fires(lambda x, n=count: powers(x, n))
        assert fires(jax.vmap(lambda x, n=count: powers(x, n), 1), M)
    # Differentiation prunes the results that are not used.
    second = lambda x: jax.grad(jax.jit(lambda w, x: w * powers(x, 3)[1]))(1.0, x)
    assert fires(second, X[0])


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
