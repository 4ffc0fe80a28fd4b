"""Training an adapter with optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tolerance import assert_near

import quax
import quax_lora
from quax_lora import LoraArray

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 16, 4), np.float32)


@pytest.fixture(scope="module")
def base():
    shapes = {
        "in.weight": (6, 4),
        "in.bias": (6,),
        "out.weight": (4, 6),
        "out.bias": (4,),
    }
    params = {k: RNG.standard_normal(shape, np.float32) for k, shape in shapes.items()}
    params["in.weight"][0, 0] = params["in.bias"][0] = -0.0
    return jax.device_put(params)


@pytest.fixture(scope="module")
def model(base):
    return quax_lora.loraify(base, rank=2, key=jax.random.key(0), targets=["in"])


def dense_loss(p):
    hidden = jnp.tanh(X @ p["in.weight"].T + p["in.bias"])
    return jnp.mean((hidden @ p["out.weight"].T + p["out.bias"] - Y) ** 2)


loss = quax.quaxify(dense_loss)


def train(loss, optimizer, params, steps):
    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def test_gradient_is_a_lora_array(base, model):
    w = model["in.weight"]
    grad = jax.grad(loss)(model)["in.weight"]
    assert isinstance(grad, LoraArray)
    assert (grad.scale, grad.in_axes) == (w.scale, w.in_axes)
    dense_grad = jax.grad(dense_loss)(base)["in.weight"]
    assert_near(grad.b, (dense_grad @ w.a).T, of_largest=1e-6)
    assert np.any(grad.b) and not np.any(grad.base)


def test_gradient_inside_quaxify_is_dense_and_reported(model):
    with pytest.raises(Exception, match="gradient"), quax.strict():
        quax.quaxify(jax.grad(dense_loss))(model)


def test_weight_decay_moves_the_adapter_alone(base, model):
    chain = optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(1e-2, weight_decay=0.1)
    )
    trainable, frozen = quax_lora.partition(model)
    partial_loss = lambda trainable: loss(quax_lora.combine(trainable, frozen))
    trainable, state = train(partial_loss, chain, trainable, 1000)
    by_partition = quax_lora.combine(trainable, frozen)
    by_freeze, freeze_state = train(loss, quax_lora.freeze(chain), model, 1000)

    w = model["in.weight"]
    by_hand = lambda ab: dense_loss(base | {"in.weight": w.base + (ab[0] @ ab[1]).T})
    (a, b), _ = train(by_hand, chain, (w.a, w.b), 1000)

    for trained, moments in (by_partition, state), (by_freeze, freeze_state):
        assert bits(quax_lora.unload(trained)) == bits(base)
        assert sum(x.size for x in jax.tree.leaves(moments)) == 2 * (8 + 12) + 1
        assert_near(loss(trained), by_hand((a, b)), rtol=1e-2)
        assert loss(trained) < 0.7 * loss(model)
    for x, y in zip(jax.tree.leaves(by_partition), jax.tree.leaves(by_freeze)):
        assert_near(x, y, of_largest=1e-3)


def test_freeze_eagerly_with_trainable_biases(base):
    model = quax_lora.loraify(base, rank=2, key=jax.random.key(0), bias="all")
    optimizer = quax_lora.freeze(optax.sgd(0.5))
    updates, _ = optimizer.update(jax.grad(loss)(model), optimizer.init(model))
    model = optax.apply_updates(model, updates)
    assert bits(quax_lora.unload(model)) == bits(base)
    wanted = base["out.bias"] - 0.5 * jax.grad(dense_loss)(base)["out.bias"]
    assert_near(quax_lora.merge(model)["out.bias"], wanted, of_largest=1e-6)


def test_freeze_around_a_line_search(base, model):
    optimizer = quax_lora.freeze(optax.lbfgs())

    @jax.jit
    def step(model):
        value, grad = jax.value_and_grad(loss)(model)
        updates, _ = optimizer.update(
            grad, optimizer.init(model), model, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(model, updates)

    stepped = step(model)
    assert loss(stepped) < loss(model)
    assert bits(quax_lora.unload(stepped)) == bits(base)


def test_freeze_with_equinox_filters():
    mlp = eqx.nn.MLP(4, 4, 6, 1, key=jax.random.key(0))
    model = quax_lora.loraify(mlp, rank=2, key=jax.random.key(1))
    loss = quax.quaxify(lambda m: jnp.mean((jax.vmap(m)(X) - Y) ** 2))
    optimizer = quax_lora.freeze(optax.adamw(1e-2, weight_decay=0.1))

    @eqx.filter_jit
    def step(model):
        grads = eqx.filter_grad(loss)(model)
        updates, _ = optimizer.update(grads, optimizer.init(model), model)
        return eqx.apply_updates(model, updates)

    stepped = step(model)
    assert loss(stepped) < loss(model)
    assert eqx.tree_equal(quax_lora.unload(stepped), mlp)


def test_freeze_in_an_nnx_optimizer():
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    before = bits(layer)
    model = quax_lora.loraify(layer, rank=2, key=jax.random.key(1))
    tx = quax_lora.freeze(optax.adamw(1e-2, weight_decay=0.1))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    loss = quax.quaxify(lambda m: jnp.mean((m(X) - Y) ** 2))

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    losses = [step(model, optimizer) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert bits(quax_lora.unload(model)) == before == bits(layer)


def test_freeze_refuses(base, model):
    optimizer = quax_lora.freeze(optax.sgd(0.1))
    with pytest.raises(ValueError, match="no LoraArray"):
        optimizer.init(base)
    with pytest.raises(TypeError, match="Use `partition`"):
        optimizer.init(quax_lora.quantise(model, "int8"))
