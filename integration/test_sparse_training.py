"""Training models that hold sparse arrays, beside their dense twins."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO, prune, read_matrix_market, sampled_matmul, softmax


@pytest.fixture(autouse=True)
def never_dense():
    with quax.strict():
        yield


def train(loss, params, optimiser, steps, *args):
    @jax.jit
    def step(params, state, *args):
        value, gradient = jax.value_and_grad(loss)(params, *args)
        updates, state = optimiser.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimiser.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state, *args)
        losses.append(float(value))
    return params, losses


def graph_convolution(weights, adjacency):
    """Two layers on one-hot features, with self-loops and normalised degrees."""
    scale = jax.lax.rsqrt(adjacency.sum(axis=1) + 1)
    normalised = scale[:, None] * adjacency * scale[None, :]
    spread = lambda h: normalised @ h + scale[:, None] ** 2 * h
    return spread(jnp.tanh(spread(weights[0])) @ weights[1])


@pytest.fixture(params=["karate", "two cliques"])
def graph(request, repository):
    """A graph whose first and last nodes lead two camps, and some members of each."""
    if request.param == "two cliques":
        dense = np.kron(np.eye(2), np.ones((5, 5))) - np.eye(10)
        dense[4, 5] = dense[5, 4] = 1
        return BCOO.from_dense(dense).plan(), [1, 2, 3], [6, 7, 8]
    path = repository.parent / "shared" / "matrices" / "karate.mtx"
    if not path.exists():
        pytest.skip("the SuiteSparse matrices are not beside this checkout")
    a = read_matrix_market(path)
    first, last = np.asarray(a.todense())[[0, -1]] > 0
    # Those who know one leader and not the other.
    return a, np.flatnonzero(first & ~last), np.flatnonzero(last & ~first)


def test_graph_convolution(graph):
    adjacency, first_camp, second_camp = graph
    rng = np.random.default_rng(0)
    shapes = (adjacency.shape[0], 8), (8, 2)
    start = [0.1 * rng.standard_normal(shape, np.float32) for shape in shapes]

    def loss(weights, adjacency):
        scores = jax.nn.log_softmax(graph_convolution(weights, adjacency))
        return -(scores[0, 0] + scores[-1, 1])

    weights, losses = train(quax.quaxify(loss), start, optax.adam(0.02), 40, adjacency)
    twin, dense_losses = train(loss, start, optax.adam(0.02), 40, adjacency.todense())
    assert_near(losses, dense_losses, rtol=1e-3, of_largest=1e-5)
    assert losses[-1] < losses[0] / 10
    camps = np.asarray(quax.quaxify(graph_convolution)(weights, adjacency)).argmax(1)
    assert_array_equal(camps, graph_convolution(twin, adjacency.todense()).argmax(1))
    assert camps[first_camp].mean() < 0.1
    assert camps[second_camp].mean() > 0.9


def graph_attention(weights, adjacency, h):
    z, ones = h @ weights[0], jnp.ones(len(h))
    own, other = weights[1] @ z.T
    factors = jnp.stack([own, ones], axis=1), jnp.stack([ones, other])
    return softmax(jax.nn.leaky_relu(sampled_matmul(adjacency, *factors)), 1) @ z


def dense_attention(weights, adjacency, h):
    z = h @ weights[0]
    own, other = weights[1] @ z.T
    scores = jax.nn.leaky_relu(own[:, None] + other)
    return jax.nn.softmax(scores, 1, where=adjacency != 0) @ z


def attention_problem(n):
    """Starting weights; and a graph whose last node has no neighbour, with features."""
    rng = np.random.default_rng(0)
    edges = np.c_[np.repeat(np.arange(n - 1), 6), rng.integers(n, size=6 * n - 6)]
    shapes = (4, 4), (2, 4), (n, 4)
    *weights, h = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return weights, BCOO((np.ones(len(edges)), edges), shape=(n, n)), h


def attention_loss(layer):
    return lambda weights, a, h: ((layer(weights, a, h) - h) ** 2).mean()


def test_graph_attention():
    start, a, h = attention_problem(20)
    loss, adam = quax.quaxify(attention_loss(graph_attention)), optax.adam(0.05)
    weights, losses = train(loss, start, adam, 30, a.plan(), h)
    twin, want = train(attention_loss(dense_attention), start, adam, 30, a.todense(), h)
    assert_near(losses, want, rtol=1e-3)
    assert_near(weights[0], twin[0], of_largest=1e-3)
    assert losses[-1] < losses[0] / 2


def test_graph_attention_takes_memory_in_proportion_to_the_edges():
    weights, a, h = attention_problem(100_000)
    gradient = jax.jit(jax.grad(quax.quaxify(attention_loss(graph_attention))))
    memory = gradient.lower(weights, a, h).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 200 * a.nse


@pytest.mark.sweep
def test_pruned_mlp_under_adamw():
    mlp = eqx.nn.MLP(6, 2, 16, depth=2, key=jax.random.key(0))
    x = np.random.default_rng(0).standard_normal((32, 6), np.float32)
    params, static = eqx.partition(prune(mlp, 0.7), eqx.is_array)
    loss = lambda p: ((jax.vmap(eqx.combine(p, static))(x) - x[:, :2]) ** 2).mean()

    dense = jax.tree.map(
        quax.materialise, params, is_leaf=lambda w: isinstance(w, BCOO)
    )
    masks = jax.tree.map(lambda w: w != 0, dense)
    masked_loss = lambda p: loss(jax.tree.map(jnp.multiply, p, masks))
    assert_near(
        optax.tree.norm(jax.jit(jax.grad(quax.quaxify(loss)))(params)),
        optax.tree.norm(jax.jit(jax.grad(masked_loss))(dense)),
        rtol=1e-5,
    )

    optimiser = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(0.01, weight_decay=0.1)
    )
    trained, losses = train(quax.quaxify(loss), params, optimiser, 30)
    twin, _ = train(masked_loss, dense, optimiser, 30)
    assert losses[-1] < losses[0] / 2
    for before, after, want in zip(params.layers, trained.layers, twin.layers):
        assert after.weight.nse == round(0.3 * after.weight.size)
        assert_array_equal(after.weight.indices, before.weight.indices)
        assert_near(after.weight.todense(), want.weight, of_largest=1e-4)


def test_pruned_flax_layer():
    layer = nnx.LinearGeneral(4, (2, 3), rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)
    pruned, x = prune(state, 0.5, targets="kernel"), jnp.ones((5, 4))
    got = quax.quaxify(lambda state: nnx.merge(graph, state)(x))(pruned)
    kernel = np.asarray(layer.kernel[...])
    kernel = kernel * (abs(kernel) > np.median(abs(kernel)))
    assert_near(got, np.tensordot(x, kernel, 1), of_largest=1e-6)
