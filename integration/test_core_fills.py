"""Zeros fit any unit and stay sparse, but only while they really are zeros."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg
from tolerance import assert_near

import quax
from quax_sparse import BCOO
from quax_units import Quantity as Q

DENSE = jnp.array([1.0, -2.0, 0.0, 4.0])
A = BCOO.from_dense(DENSE)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)
S = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 5]], np.float32)


def run(fn, *args):
    return quax.quaxify(fn)(*args)


def test_applying_a_function_to_zeros_gives_no_zeros():
    fn = lambda x: x + jnp.zeros(4).at[0].apply(jnp.exp)
    assert_near(quax.materialise(run(fn, A)), [2, -2, 0, 4])
    with pytest.raises(pint.DimensionalityError):
        run(fn, Q(DENSE, "m"))


@jax.custom_jvp
def tap(x):
    return 0 * x


tap.defjvp(lambda xs, ts: (tap(*xs), ts[0]))


@jax.custom_vjp
def tap_backwards(x):
    return 0 * x


tap_backwards.defvjp(lambda x: (0 * x, None), lambda _, g: (g,))


@EAGER_AND_JIT
@pytest.mark.parametrize("tap", [tap, tap_backwards])
def test_zeros_with_a_derivative_keep_their_unit(tap, wrap):
    def total(x, unit):
        add = wrap(quax.quaxify(lambda x, y: y + tap(x)))
        return add(Q(x, unit), Q(1, "m")).m_as("m")

    assert_near(jax.grad(total)(2.0, "km"), 1000)
    with pytest.raises(pint.DimensionalityError):
        jax.grad(total)(2.0, "s")


def test_zeros_with_no_derivative_stay_zeros():
    clip = jax.custom_vjp(lambda limit, x: x)
    clip.defvjp(lambda limit, x: (x, limit), lambda c, g: (None, jnp.clip(g, -c, c)))
    fn = lambda x, k: x + clip(2.0, jax.nn.relu(k * jnp.zeros_like(x)))
    out = jax.jit(quax.quaxify(fn))(Q(DENSE, "km"), 2.0)
    assert_near(out.m_as("km"), DENSE)


@EAGER_AND_JIT
def test_huge_broadcasts_have_the_derivatives_of_arrays(wrap):
    def stopped(y):
        return jnp.mean(lax.stop_gradient(jnp.full(2**20, tap(y)))) + y

    through_rule = lambda y: jnp.mean(tap_backwards(jnp.full(2**20, 0 * y))) + y
    for fn in (stopped, through_rule):
        assert_near(jax.grad(wrap(quax.quaxify(fn)))(2.0), jax.grad(fn)(2.0))


BODIES = {
    "solve": lambda c, _: jnp.linalg.solve(S, c),
    "cg": lambda c, _: cg(lambda v: S @ v, c)[0],
    "convolve": lambda c, _: jnp.convolve(c, S[0], "same"),
    "fft": lambda c, _: jnp.fft.ifft(2 * jnp.fft.fft(c)).real,
    "sort": lambda c, _: jnp.sort(c),
    "lstsq": lambda c, _: jnp.linalg.lstsq(S, c)[0],
    "cummax": lambda c, _: lax.cummax(c),
    "norm": lambda c, _: jnp.linalg.norm(c) * S[0],
    "ratio": lambda c, x: jnp.tanh(jnp.sort(c) / x) * x + jnp.sort(c) ** 2 / x,
    "inner loop": lambda c, _: lax.fori_loop(0, 2, lambda _, d: d + jnp.sort(c), 0 * c),
    "branch": lambda c, x: lax.cond(x[0] > x[1], jnp.sort, jnp.cumsum, c),
    "custom rule": lambda c, x: eqx.error_if((jnp.sort(c), x), x[0] > x[1], "")[0],
}


@EAGER_AND_JIT
@pytest.mark.parametrize("name", BODIES)
def test_loop_from_zeros(name, wrap):
    def loop(x):
        step = lambda _, c: BODIES[name](c, x) + x
        return lax.fori_loop(0, 2, step, jnp.zeros_like(x))

    x = jnp.array([1.0, 3.0, 2.0])
    out = wrap(quax.quaxify(loop))(Q(x, "km"))
    assert out.units == Q(1, "km").units
    with jax.disable_jit():
        assert_near(out.magnitude, loop(x), rtol=1e-4)


def test_loop_whose_carries_get_their_units_in_turn():
    def loop(x, t):
        step = lambda c: (c[0] + 1, jnp.sort(c[2]) / t, jnp.sort(c[1]) * t + x)
        return lax.while_loop(lambda c: c[0] < 3, step, (0, *jnp.zeros((2, 3))))[1]

    out = run(loop, Q(S[0], "km"), Q(2, "s"))
    assert_near(out.m_as("km/s"), loop(S[0], 2.0))


@pytest.mark.parametrize(
    "body", [lambda c: jnp.exp(jnp.sort(c)), lambda c: jnp.sort(c) * c, jnp.cos]
)
def test_loop_from_zeros_is_still_checked(body):
    loop = lambda x: lax.fori_loop(0, 2, lambda _, c: body(c) + x, jnp.zeros_like(x))
    with pytest.raises(pint.DimensionalityError):
        run(loop, Q(S[0], "km"))
