"""`softmax` and `sampled_matmul`, and which stored entries they take for edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_sparse import BCOO, diags, eye, sampled_matmul, softmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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


def test_scores_that_are_scaled_to_zero_share_the_weight_equally():
    """As at infinite temperature, or behind a gate that starts at zero."""
    got = jax.jit(lambda a, s: softmax(s * a))(BCOO.from_dense(LOWER * 3.0).plan(), 0.0)
    assert_near(got.todense(), CAUSAL)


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


def stored(a):
    """A dense mask of the stored entries."""
    coo = a.to_scipy().tocoo()
    mask = np.zeros(a.shape, bool)
    mask[coo.coords] = True
    return mask


@pytest.mark.parametrize("shape", [(4, 5), (2, 4, 5)])
def test_sampled_matmul(tools, rng, prepare, shape):
    a = prepare(tools.pair(rng, shape, n_batch=len(shape) - 2)[0])
    x, y = rng.normal(size=(*shape[:-1], 3)), rng.normal(size=(3, 5))
    for got in (sampled_matmul(a, x, y), jax.jit(sampled_matmul)(a, x, y)):
        assert got.is_planned == a.is_planned
        assert_near(tools.densify(got), x @ y * stored(a), of_largest=1e-6)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
def test_softmax(tools, rng, prepare, axis):
    a, dense = tools.pair(rng, (3, 4, 2), nse=9)
    a = prepare(a)
    want = jax.nn.softmax(400 * dense, axis, where=stored(a))
    got = jax.jit(lambda a: softmax(400 * a, axis))(a)
    assert_near(tools.densify(got), np.where(stored(a), want, 0), of_largest=1e-6)


def test_dense_arrays_have_no_pattern():
    with pytest.raises(TypeError, match="needs a BCOO"):
        softmax(jnp.eye(2))
    with pytest.raises(TypeError, match="no pattern"):
        jax.jit(softmax)(jnp.eye(2))
    with pytest.raises(ValueError, match="pass `y.T`"):
        sampled_matmul(eye(3), jnp.ones((3, 2)), jnp.ones((3, 2)))


def attention(w, a, h):
    """Two heads, each with a projection in `w`."""

    def head(w):
        z = h @ w
        return softmax(jax.nn.leaky_relu(sampled_matmul(a, z, z.T)), 1) @ z

    return jnp.sin(jax.vmap(head)(w)).sum()


GRADIENTS = {
    "no quaxify": jax.grad(
        lambda w, a, h: sum(
            jnp.sin(
                softmax(quax.quaxify(jax.nn.leaky_relu)(sampled_matmul(a, z, z.T))) @ z
            ).sum()
            for z in h @ w
        )
    ),
    "grad outside": jax.grad(quax.quaxify(attention)),
    "grad inside": quax.quaxify(jax.grad(attention)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_attention_gradient(tools, rng, prepare, name):
    a = prepare(tools.pair(rng, (6, 6), nse=8)[0])
    w, h, mask = rng.normal(size=(2, 3, 2)), rng.normal(size=(6, 3)), stored(a)

    def dense(w):
        z = h @ w
        weights = jax.nn.softmax(jax.nn.leaky_relu(z @ z.mT), where=mask[None])
        return jnp.sin(jnp.where(mask, weights, 0) @ z).sum()

    want = jax.jit(jax.grad(dense))(w)
    assert_near(jax.jit(GRADIENTS[name])(w, a, h), want, of_largest=1e-4)


@pytest.mark.parametrize("name", ["no quaxify", "grad outside"])
def test_attention_builds_nothing_dense(name):
    n = 40_000
    a = diags([1.0, 1.0], [-1, 1], (n, n))
    with quax.strict():
        program = jax.jit(GRADIENTS[name]).lower(
            jnp.ones((2, 3, 2)), a, jnp.ones((n, 3))
        )
    assert f"{n}x{n}" not in program.as_text()


@pytest.mark.parametrize(
    "mask", [lambda a: a - jnp.triu(a, 1), lambda a: jnp.minimum(a, jnp.tril(a))]
)
def test_softmax_of_entries_that_another_pattern_has_cancelled(mask):
    masked = quax.quaxify(mask)(BCOO.from_dense(np.ones((2, 2))).plan())
    with pytest.raises(Exception, match="eliminate_zeros"):
        jax.block_until_ready(softmax(masked))
    assert softmax(masked.eliminate_zeros()).todense().tolist() == [[1, 0], [0.5, 0.5]]
