"""Flax modules pass through `quaxify`, as its function or as its arguments."""

import flax.linen
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from sample_types import Sealed, assert_close, dense, normal

import quax

X = normal(0, 2, 3)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def network():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.relu
    return nnx.Sequential(
        *layers, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
    )


@EAGER_AND_JIT
def test_nnx_module(wrap):
    expected = network()(X)
    assert_close(wrap(lambda x: quax.quaxify(network())(x))(Sealed(X)).array, expected)
    apply = quax.quaxify(lambda model, x: model(x))
    assert_close(
        dense(jax.jit(apply)(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), Sealed(X))),
        nnx.Linear(3, 2, rngs=nnx.Rngs(0))(X),
    )


def test_nnx_module_that_holds_values_and_is_returned():
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    sealed = jax.tree.map(Sealed, layer)
    out, returned = quax.quaxify(
        lambda model, x: (nnx.jit(lambda m: m(x))(model), model)
    )(sealed, X)
    assert_close(out.array, layer(X))
    assert_close(quax.quaxify(returned)(X).array, layer(X))


def test_nnx_state_is_returned_as_under_jit():
    def step(model, x):
        return model(x), model

    ours, theirs = quax.quaxify(step)(network(), Sealed(X)), jax.jit(step)(network(), X)
    statistics = lambda result: dense(
        nnx.to_pure_dict(nnx.state(result[1], nnx.BatchStat))
    )
    assert_close(statistics(ours), statistics(theirs))


@EAGER_AND_JIT
def test_linen_module(wrap):
    model = flax.linen.Sequential(
        [flax.linen.Dense(4), flax.linen.LayerNorm(), jnp.tanh]
    )
    variables = model.init(jax.random.key(0), X)
    sealed = jax.tree.map(Sealed, variables)
    loss = lambda apply: lambda v: dense(apply(v, X)).sum()
    ours = jax.grad(loss(wrap(quax.quaxify(model.apply))))(sealed)
    assert_close(ours, jax.grad(loss(model.apply))(variables), 1e-4)
