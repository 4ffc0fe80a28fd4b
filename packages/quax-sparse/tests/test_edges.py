"""Which stored entries `softmax` takes for edges, after masks, branches and blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_sparse import BCOO, eye, sampled_matmul, softmax

FULL, LOWER = np.ones((2, 2), np.float32), np.tri(2, dtype=bool)
CAUSAL = [[1, 0], [0.5, 0.5]]


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("mask", [jnp.tril, lambda a: jnp.where(LOWER, a, 0)])
def test_a_constant_mask_drops_entries(prepare, mask, jit):
    a = prepare(BCOO.from_dense(FULL))
    a = a.with_data(0 * a.data)  # The scores that it keeps count, though they are zero.
    assert_near(jit(quax.quaxify(lambda a: softmax(mask(a))))(a).todense(), CAUSAL)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_sparse_mask_drops_entries(prepare, jit):
    a, mask = BCOO.from_dense(FULL), BCOO.from_dense(LOWER * 1.0, nse=9)
    got = jit(lambda a, mask: softmax(a * mask))(prepare(a), prepare(mask))
    assert_near(got.todense(), CAUSAL)


def test_a_false_entry_of_a_sparse_mask_raises():
    a = BCOO.from_dense(FULL).plan()
    with pytest.raises(RuntimeError, match="eliminate_zeros"):
        softmax(a * a.with_data(LOWER.ravel()))


MASKS = {
    "where": lambda a, mask: jnp.where(mask, a, 0),
    "product": lambda a, mask: a * mask,
    "later steps": lambda a, mask: jnp.tanh(2 * (a * mask.astype(float)).T).T,
    "branch": lambda a, mask: lax.cond(mask[0, 0], jnp.tril, lambda a: a, a),
    "block": lambda a, mask: jnp.concatenate([mask[:1] * 1.0, a[1:]]),
    "scaled by zero": lambda a, mask: a.at[0, 1].multiply(0),
    "update": lambda a, mask: a.at[0].set(mask[0] * 1.0),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_zero_that_may_be_no_edge_raises(name):
    a, mask = BCOO.from_dense(FULL).plan(), jax.jit(quax.quaxify(MASKS[name]))
    with pytest.raises(RuntimeError, match="eliminate_zeros"):
        softmax(mask(a, LOWER))
    assert_near(softmax(mask(a, LOWER).eliminate_zeros()).todense(), CAUSAL)


def test_scaling_that_leaves_no_zero_is_no_mask():
    scaled = jax.jit(lambda a, x: softmax(a * x))
    got = scaled(BCOO.from_dense(FULL).plan(), jnp.array([1.0, 2.0]))
    assert_near(got.todense(), jax.nn.softmax(FULL * jnp.array([1.0, 2.0])))


def test_sampling_at_a_masked_pattern_raises():
    scores = jax.jit(lambda a, mask: sampled_matmul(a * mask, FULL, FULL))
    with pytest.raises(RuntimeError, match="eliminate_zeros"):
        jax.block_until_ready(scores(BCOO.from_dense(FULL).plan(), LOWER))


def test_softmax_makes_no_infinity_on_the_way(prepare):
    a = prepare(BCOO.from_dense(np.float32([[1, 1], [0, 0]]), nse=3))
    with jax.debug_infs(True):
        assert_near(softmax(a).todense(), [[0.5, 0.5], [0, 0]])
        assert_near(softmax(eye(2) * -3e38).todense(), np.eye(2))


def test_an_empty_row_stays_empty_in_jaxs_softmax(prepare):
    a = prepare(BCOO.from_dense(np.float32([[1, 1], [0, 0]])))
    attend = quax.quaxify(lambda a: jax.nn.softmax(jnp.where(a != 0, a, -jnp.inf)))
    assert_near(jax.jit(attend)(a).todense(), [[0.5, 0.5], [0, 0]])


def test_a_scaled_array_as_a_carry():
    a, x = BCOO.from_dense(FULL).plan(), jnp.array([1.0, 2.0])
    outside = lambda a, x: lax.fori_loop(
        0, 2, lambda _, a: a.with_data((a * x).data), a
    )
    inside = quax.quaxify(lambda a, x: lax.fori_loop(0, 2, lambda _, a: a * x, a))
    for loop in (outside, inside):
        assert_near(jax.jit(loop)(a, x).todense(), FULL * x**2)
