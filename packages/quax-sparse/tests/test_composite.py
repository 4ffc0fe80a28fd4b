"""Elementwise functions that keep zeros zero, though their steps do not."""

import os

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO

pytestmark = pytest.mark.sweep

MORE_SEEDS = int(os.environ.get("QUAX_SPARSE_SEEDS", "0"))
DENSE = np.array([[0, 1.5, 0], [-2, 0, 0.25]], np.float32)
# Unsorted, with a duplicate and padding.
ENTRIES = [-2, 1, 0, 0.25, 0.5], [[1, 0], [0, 1], [2, 3], [1, 2], [0, 1]]


@pytest.fixture
def a(prepare):
    return prepare(BCOO((np.float32(ENTRIES[0]), ENTRIES[1]), shape=(2, 3)))


def at_entries(dense, a):
    """Zero for padding, which may have any index that is out of range."""
    return np.pad(dense, (0, 1))[tuple(np.clip(a.indices, -1, np.array(a.shape)).T)]


@jax.custom_jvp
def exp_below_peak(x):
    return jnp.exp(x - x.max())


@exp_below_peak.defjvp
def _(primals, tangents):
    # The same function again, by dense steps.
    peak, change = jax.jvp(jnp.max, primals, tangents)
    y = jnp.exp(primals[0] - jnp.full(primals[0].shape, peak))
    return y, y * (tangents[0] - change)


@jax.custom_jvp
def with_slope(x, t):
    return x + 1


with_slope.defjvp(lambda xs, ts: (with_slope(*xs), ts[0] + ts[1]))

SPARSE = {
    "1 - cos": lambda a, t: 1 - jnp.cos(a),
    "gelu": lambda a, t: jax.nn.gelu(a) + jax.nn.gelu(a, approximate=False),
    "shifted softplus": lambda a, t: jax.nn.softplus(a) - np.log(2),
    "shifted relu": lambda a, t: jax.nn.relu(a - 0.5) + jax.nn.relu6(4 * a),
    "entropy": lambda a, t: special.entr(abs(a)) + special.xlogy(a, 3 + a),
    "reciprocal": lambda a, t: jnp.where(a == 0, 0, 1 / jnp.where(a == 0, 1, a)),
    "hard threshold": lambda a, t: jnp.where(abs(a) > t, a, 0) + a * (a < t),
    "soft threshold": lambda a, t: jnp.sign(a) * jax.nn.relu(abs(a) - t),
    "tangent": lambda a, t: jax.jvp(jnp.tanh, (a,), (t * a,))[1],
    "softsign": lambda a, t: a / (t + abs(a)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_stays_sparse_with_the_dense_gradient(a, name):
    fn, weights = SPARSE[name], np.cos(np.arange(6, dtype=np.float32)).reshape(2, 3)

    def loss(data, t):
        out = quax.quaxify(fn)(a.with_data(data), t)
        return (out * weights).sum(), out

    with quax.strict():
        (to_data, to_t), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
            a.data, 1.0
        )
    assert isinstance(out, BCOO)
    assert out.is_planned == a.is_planned
    assert_near(out.todense(), fn(DENSE, 1.0), of_largest=1e-6)
    want = jax.grad(lambda a, t: (fn(a, t) * weights).sum(), (0, 1))(DENSE, 1.0)
    assert_near(to_data, at_entries(want[0], a), of_largest=1e-5)
    assert_near(to_t, want[1], of_largest=1e-5)


DENSE_RESULTS = {
    "traced fill": lambda a, t: jnp.exp(a * t) + t * jnp.cos(a - t),
    "through a rule": lambda a, t: jax.nn.softplus(a + t),
    "through a dense rule": lambda a, t: exp_below_peak(a * t),
    "from a rule alone": with_slope,
}


@pytest.mark.parametrize("name", DENSE_RESULTS)
def test_implicit_elements_keep_their_derivative(a, name):
    fn = DENSE_RESULTS[name]
    staged = jax.jit(lambda data, t: quax.quaxify(fn)(a.with_data(data), t))
    assert_near(staged(a.data, 0.5), fn(DENSE, 0.5), rtol=1e-6)
    got = jax.grad(lambda *xs: staged(*xs).sum(), (0, 1))(a.data, 0.5)
    want = jax.grad(lambda *xs: fn(*xs).sum(), (0, 1))(DENSE, 0.5)
    assert_near(got[0], at_entries(want[0], a), rtol=1e-5)
    assert_near(got[1], want[1], rtol=1e-5)


def test_full_array_has_no_implicit_element_to_differentiate(prepare):
    a = prepare(BCOO.from_dense(np.float32([[1, 2], [4, 8]])))
    total = lambda t, a: quax.quaxify(lambda a: jnp.log(a + t).sum())(a)
    assert jax.jit(jax.grad(total))(0.0, a) == 1 + 1 / 2 + 1 / 4 + 1 / 8


def test_gradient_inside_quaxify_has_every_element(a):
    gradient = jax.grad(lambda a: (jnp.exp(a) - 1).sum())
    assert_near(quax.quaxify(gradient)(a), np.exp(DENSE), rtol=1e-6)


def test_dense_step_is_reported_once_and_where_it_began(a):
    def softmax(a):
        scores = jnp.exp(a)
        return scores / scores.sum()

    (entry,) = quax.explain(softmax)(a)
    assert (entry.type, entry.primitive, entry.bytes) == (BCOO, "exp", 24)
    assert f":{softmax.__code__.co_firstlineno + 1} " in entry.source
    assert_near(quax.quaxify(softmax)(a), softmax(DENSE), rtol=1e-6)


def test_dense_step_acts_as_a_plain_array(a):
    def fn(a):
        one, mask = a + 1, a == 0
        looped = lax.fori_loop(0, 2, lambda _, c: c * one, jnp.cos(a))
        chosen = lax.cond(mask[0, 0], lambda: a - 1, lambda: one)
        return looped, chosen, np.asarray(a - 2), jnp.ones((2, 3))[a >= 0], mask

    for got, want in zip(quax.quaxify(fn)(a), fn(jnp.asarray(DENSE))):
        assert not isinstance(got, quax.Value)
        assert got.dtype == want.dtype
        assert_near(got, want, rtol=1e-6)


def test_sign_of_a_literal_zero_counts(a):
    fn = lambda a: ((a + 3) / -0.0 < 0, (a + 3) / 0.0 < 0)
    for got, want in zip(jax.jit(quax.quaxify(fn))(a), fn(jnp.asarray(DENSE))):
        assert_array_equal(quax.materialise(got), want)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_huge_array(prepare, jit):
    a = prepare(BCOO(([1.0, -0.5], [[5, 5], [0, 999_999]]), shape=(10**6, 10**6)))
    fn = lambda x: jnp.where(x >= 0, 1 - jnp.cos(x), jax.nn.gelu(x))
    out = jit(quax.quaxify(fn))(a).to_scipy()
    assert out.nnz == 2
    assert_near([out[5, 5], out[0, 999_999]], fn(jnp.array([1.0, -0.5])), rtol=1e-5)


UNARY = [
    jnp.cos,
    jnp.tanh,
    jnp.negative,
    jax.nn.relu,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jax.checkpoint(jnp.cos),
    lambda x: x - 1,
    lambda x: x.T.T + 0.5,
    lambda x: (x >= 0).astype(np.float32),
    lambda x: lax.scan(lambda c, _: (1 - jnp.cos(c), None), x, length=2)[0],
]
BINARY = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.logaddexp,
    lambda x, y: x / (1 + y * y),
    lambda x, y: jnp.where(x > 0.3, x, y),
    lambda x, y: jnp.where(x < 0.3, 0, y),
]


@pytest.mark.parametrize("seed", range(4 + 100 * MORE_SEEDS))
def test_random_expression(seed, tools):
    rng = np.random.default_rng(seed)
    (a, dense_a), (b, dense_b) = (tools.pair(rng, (3, 4), nse=5) for _ in range(2))
    a, b = (x.plan() if rng.random() < 0.6 else x for x in (a, b))
    weights, draws = rng.standard_normal((3, 4), np.float32), rng.random((8, 3))

    def loss(a, b, t):
        pool = [weights, t, b, a]
        for i, j, k in draws:
            fn = (UNARY + 2 * BINARY)[int(i * (len(UNARY) + 2 * len(BINARY)))]
            x, y = pool[-1 - int(2 * j)], pool[int(k**0.5 * len(pool))]
            pool.append(fn(x) if fn in UNARY else fn(x, y))
        return ((pool[-1] + pool[-2]) * weights).sum()

    sparse = lambda x, y, t: quax.quaxify(loss)(a.with_data(x), b.with_data(y), t)
    got = jax.jit(jax.value_and_grad(jax.jit(sparse), (0, 1, 2)))(a.data, b.data, 0.7)
    total, grads = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(dense_a, dense_b, 0.7)
    want = total, (at_entries(grads[0], a), at_entries(grads[1], b), grads[2])
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert_near(x, y, rtol=1e-4, of_largest=1e-4)
