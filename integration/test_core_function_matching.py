"""Which calls the function rules of real types take: wrapped, pruned or derived."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
from quax_sparse import BCOO
from quax_units import Quantity as Q
from quax_units import magnitude

DENSE = jnp.array([1.0, -2.0, 0.0, 4.0])
A = BCOO.from_dense(DENSE)
M = np.array([[4.0, 1.0], [2.0, 3.0]], np.float32)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def run(fn, *args):
    return quax.quaxify(fn)(*args)


def test_wrappers_of_a_function_do_not_take_its_rule():
    clipped = run(jax.jit(partial(jnp.clip, max=1.0)), A)
    assert_near(clipped.todense(), [1, -2, 0, 1])
    leaky = jax.jit(partial(jax.nn.leaky_relu, negative_slope=0.2))
    assert_near(run(leaky, A).todense()[1], -0.4)
    static = jax.jit(jax.nn.leaky_relu, static_argnums=1)
    assert_near(run(lambda a: static(a, 0.2), A).todense()[1], -0.4)
    slope = jax.jit(jax.vmap(jax.grad(jax.nn.silu)))
    assert_near(quax.materialise(run(slope, A)), slope(DENSE))
    assert_near(run(jax.jit(jax.grad(jnp.hypot)), Q(3, "km"), Q(4, "km")), 0.6)
    with pytest.raises(pint.DimensionalityError):
        run(jax.jit(partial(jnp.isclose, atol=10.0)), Q(1, "m"), Q(2, "m"))
    with pytest.raises(pint.DimensionalityError):
        run(jax.jit(partial(jnp.nan_to_num, nan=5.0)), Q(np.nan, "m"))


@EAGER_AND_JIT
@pytest.mark.parametrize(
    "fn, power",
    [
        (jax.grad(jnp.hypot), 0),
        (jax.grad(jax.grad(jnp.hypot)), -1),
        (jax.grad(jnp.arctan2), -1),
        (jax.grad(lambda x, y: abs(x + 1j * y)), 0),
        (jax.grad(lambda x, y: jnp.hypot(x, 0.0) * y), 1),
        (
            lambda x, y: jax.vmap(jax.grad(jnp.hypot), (0, None))(jnp.stack([x, y]), y),
            0,
        ),
    ],
)
def test_derivatives_that_call_hypot(fn, power, wrap):
    def ours(x):
        out = wrap(quax.quaxify(wrap(fn)))(Q(x, "km"), Q(4000, "m"))
        return magnitude(out, f"km**{power}" if power else "").sum()

    theirs = lambda x: fn(x, 4.0).sum()
    assert_near(ours(3.0), theirs(3.0), rtol=1e-5)
    assert_near(jax.grad(ours)(3.0), jax.grad(theirs)(3.0), rtol=1e-4)


def test_a_wrapper_that_is_the_same_program_takes_the_rule():
    assert_near(run(jax.jit(jnp.deg2rad), Q(90, "deg")).m_as("rad"), np.pi / 2)


@EAGER_AND_JIT
def test_call_with_unused_results(wrap):
    def slope(fn):
        total = jax.jit(lambda w, m: jnp.sum(w * fn(m)))
        return wrap(quax.quaxify(jax.grad(total)))(1.0, Q(M, "km"))

    lower = slope(lambda m: jsl.lu(m)[1])
    assert not isinstance(lower, Q)
    assert_near(lower, 2.5)
    assert_near(slope(lambda m: jsl.lu(m, permute_l=True)[1]).m_as("km"), 7.5)
    assert_near(slope(lambda m: jsl.lu(m)[2]).m_as("km"), 7.5)


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12, 2),
    reason="`lstsq` now has a custom JVP, so a part of it cannot be recognised",
    raises=pint.DimensionalityError,
)
@EAGER_AND_JIT
def test_least_squares_with_unused_results(wrap):
    total = jax.jit(lambda w, m: jnp.sum(w * jnp.linalg.lstsq(m, m[:, 0])[0]))
    assert_near(wrap(quax.quaxify(jax.grad(total)))(1.0, Q(M, "km")), 1, rtol=1e-5)


def test_batched_call_with_unused_results():
    total = jax.jit(lambda w, m: jnp.sum(w * jax.vmap(jsl.lu)(m)[2]))
    slope = run(jax.grad(total), 1.0, Q(np.stack([M, M.T]), "km"))
    assert_near(slope.m_as("km"), 7.5 + 8.5)
