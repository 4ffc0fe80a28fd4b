"""LoRA on a sparse, pruned base."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tolerance import assert_near

import quax
import quax_lora
from quax_sparse import BCOO

RNG = np.random.default_rng(0)
PRUNED = RNG.standard_normal((12, 8), np.float32) * (RNG.random((12, 8)) < 0.3)
X = RNG.standard_normal((5, 8), np.float32)


def loss(params):
    hidden = jnp.tanh(X @ params["fc.weight"].T)
    return jnp.mean((hidden @ params["fc.weight"] - X) ** 2)


def train(base, dora):
    model = quax_lora.loraify(
        {"fc.weight": base}, rank=2, key=jax.random.key(0), dora=dora
    )
    trainable, frozen = quax_lora.partition(model)
    optimizer = optax.adamw(1e-2, weight_decay=0.1)

    @jax.jit
    def step(trainable, state, frozen):
        objective = lambda t: quax.quaxify(loss)(quax_lora.combine(t, frozen))
        updates, state = optimizer.update(
            jax.grad(objective)(trainable), state, trainable
        )
        return optax.apply_updates(trainable, updates), state

    state = optimizer.init(trainable)
    with quax.strict():
        for _ in range(10):
            trainable, state = step(trainable, state, frozen)
    return quax_lora.combine(trainable, frozen)


@pytest.mark.parametrize(("planned", "dora"), [(False, False), (True, True)])
def test_training_matches_a_dense_base(planned, dora, tmp_path):
    base = BCOO.from_dense(PRUNED)
    base = base.plan() if planned else base
    model = train(base, dora)
    merged = quax_lora.merge(model)
    expected = quax_lora.merge(train(jnp.asarray(PRUNED), dora))
    assert_near(merged["fc.weight"], expected["fc.weight"], of_largest=1e-4)
    assert loss(merged) < loss({"fc.weight": PRUNED})
    assert quax_lora.unload(model)["fc.weight"] is base

    quax_lora.save_adapter(model, tmp_path)
    loaded = quax_lora.merge(quax_lora.load_adapter({"fc.weight": base}, tmp_path))
    np.testing.assert_array_equal(loaded["fc.weight"], merged["fc.weight"])


def test_base_too_large_to_be_dense():
    n = 200_000
    rows = np.arange(n, dtype=np.int32)
    shift = BCOO(
        (np.full(n, 2, np.float32), np.stack([rows, np.roll(rows, 1)], 1)), shape=(n, n)
    )
    a, b, x = RNG.standard_normal((3, n), np.float32)
    w = quax_lora.LoraArray(shift, a[:, None], b[None], scale=0.01)
    out = jax.jit(quax.quaxify(jnp.matmul))(x, w)
    assert_near(out, 2 * np.roll(x, -1) + 0.01 * (x @ a) * b, of_largest=1e-2)


def test_sparse_input():
    a, b = RNG.standard_normal((2, 8, 2), np.float32)
    w = quax_lora.LoraArray(jnp.eye(8), a, b.T)
    with quax.strict():
        out = quax.quaxify(jnp.matmul)(BCOO.from_dense(PRUNED), w)
    assert_near(out, PRUNED @ (np.eye(8) + a @ b.T), of_largest=1e-5)
