"""Ragged products, tiled products, and the precision of products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quax
import quax_lora
from quax_lora import _tiles, quantise

SIZES = np.array([2, 0, 4], np.int32)  # The seventh row belongs to no expert.


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    ("in_axes", "batch_axes"), [(1, 0), (2, 0), (1, ()), ((0, 1), ())]
)
def test_ragged_dot(in_axes, batch_axes, dora, weight, normal, matches_dense):
    w = weight((3, 5, 4), in_axes, batch_axes, dora=dora)
    matches_dense(lambda w, x: lax.ragged_dot(x, w, SIZES), w, normal(7, 5))


def test_ragged_dot_on_a_quantised_base(weight, normal, matches_dense):
    w = quantise(weight((3, 70, 5), 2, 0), "nf4")
    fn = lambda w, x: lax.ragged_dot(x, w.swapaxes(1, 2), SIZES)
    matches_dense(fn, w, normal(7, 5))


def test_ragged_dot_drops_inputs(key, close):
    w = quax_lora.LoraArray(
        jnp.zeros((3, 5, 5)), *[jnp.stack([jnp.eye(5)] * 3)] * 2, dropout=0.5
    )
    fn = quax.quaxify(lambda w: lax.ragged_dot(jnp.ones((6, 5)), w, SIZES))
    out = np.asarray(fn(quax_lora.with_dropout(w, key)))
    assert set(out.ravel()) == {0, 2} and len(np.unique(out, axis=0)) > 2


@pytest.mark.parametrize(
    "precision",
    [
        "highest",
        lax.DotAlgorithmPreset.F32_F32_F32,
        lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
        lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32),
    ],
)
def test_factors_keep_the_precision(precision, weight, normal):
    def precisions(fn, w):
        eqns = jax.make_jaxpr(fn)(w).eqns
        return [eqn.params["precision"] for eqn in eqns if "precision" in eqn.params]

    x, w = normal(7, 5), weight((3, 5, 5), 1, 0)
    for fn in (
        lambda w: jnp.dot(x, w[0], precision=precision),
        lambda w: jnp.dot(w[0], x.T, precision=precision),
        lambda w: lax.ragged_dot(x, w, SIZES, precision=precision),
    ):
        assert precisions(quax.quaxify(fn), w) == 3 * precisions(fn, w.base)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(_tiles, "TILE", 256)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.sweep
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("format", "shape"),
    [("nf4", (2, 5, 331)), ("int8", (2, 6, 256)), ("nf4", (2, 201, 64))],
)
def test_tiled_products(format, shape, weight, normal, matches_dense):
    def uses(w, x, y):
        return [
            x @ w[0],
            w[0] @ y.T,
            y @ w[1].T,
            w[1].T @ x.T,
            jnp.einsum("bi,gio->gbo", x, w),
            jnp.einsum("gi,gio->go", x[:2], w),
            jax.vmap(lambda x: x @ w[0])(x),
        ]

    w = quantise(weight(shape, 1, 0), format)
    x, y = normal(3, shape[1], std=0.2), normal(3, shape[2], std=0.2)
    assert str(jax.make_jaxpr(quax.quaxify(uses))(w, x, y)).count("scan") >= 6
    matches_dense(uses, w, x, y)


@pytest.mark.usefixtures("small_tiles")
def test_tiles_are_summed_in_float32():
    q = quantise(jnp.ones((64 * 600, 4), jnp.bfloat16), "int8")
    ones = lambda n: jnp.ones(n, jnp.bfloat16)
    np.testing.assert_array_equal(ones(64 * 600) @ q, 38400 * ones(4), strict=True)
    grad = jax.grad(lambda x: (q @ x).astype(float).sum())(ones(4))
    np.testing.assert_array_equal(grad, 38400 * ones(4), strict=True)


@pytest.mark.parametrize("shape", [(2**15, 512), (512, 2**15)])
def test_a_large_weight_is_never_decoded_whole(shape):
    q = jax.eval_shape(lambda: quantise(jnp.ones(shape), "nf4"))
    loss = lambda x, q: jnp.tanh(x @ q.T).sum()
    step = jax.jit(jax.grad(loss)).lower(jnp.ones((2, shape[1])), q).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * np.prod(shape) / 2
