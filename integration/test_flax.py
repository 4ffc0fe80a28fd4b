"""Flax modules pass through `quaxify`, as its function or as its arguments."""

import subprocess
import sys

import flax.errors
import flax.linen
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax
from sample_types import Sealed, assert_close, dense, normal

import quax
from quax_units import Quantity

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


def state_of(model):
    keyless = lambda x: (
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    )
    return jax.tree.map(keyless, dense(nnx.to_pure_dict(nnx.state(model))))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: quax.quaxify(model)(x),
        quax.quaxify(lambda model, x: model(x)),
        quax.quaxify(nnx.jit(lambda model, x: model(x))),
        nnx.jit(quax.quaxify(lambda model, x: model(x))),
        quax.quaxify(lambda model, x: quax.quaxify(model)(x)),
        quax.quaxify(lambda model, x: model(x), (False, True, False)),
    ],
)
def test_nnx_dropout_and_batch_statistics_reach_the_caller(call):
    ours, theirs = network(), network()
    for _ in range(3):
        assert_close(dense(call(ours, Sealed(X))), theirs(X), 1e-4)
    assert_close(state_of(ours), state_of(theirs))


def test_nnx_cache():
    def decoded(wrap):
        layer = nnx.MultiHeadAttention(1, 3, decode=True, rngs=nnx.Rngs(0))
        wrap(lambda layer: layer.init_cache((1, 2, 3)))(layer)
        return [wrap(layer)(x[None, None]) for x in X], state_of(layer)

    assert_close(decoded(quax.quaxify), decoded(lambda f: f))


class Twice(nnx.Module):
    def __init__(self, weight=1.0):
        self.first = self.second = nnx.Rngs(0)
        self.weight = nnx.data(weight)

    def __call__(self):
        assert self.first is self.second
        draws = [jax.random.normal(rngs()) for rngs in (self.first, self.second)]
        self.latest = nnx.Variable(draws[0])
        self.calls = getattr(self, "calls", 0) + 1
        return lax.mul(jnp.stack(draws), self.weight)


def test_nnx_shared_objects_stay_shared():
    ours, theirs = Twice(Sealed(jnp.array(2.0))), Twice(jnp.array(2.0))
    for _ in range(2):
        out, returned = quax.quaxify(lambda m: (m(), m))(ours)
        assert_close(out.array, theirs())
    assert returned is ours and ours.first is ours.second and ours.calls == 2
    assert_close(state_of(ours), state_of(theirs))


def test_nnx_training_step():
    def trained(wrap):
        model = network()
        optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

        def step(model, optimiser):
            optimiser.update(model, nnx.grad(lambda m: (m(X) ** 2).sum())(model))

        for _ in range(2):
            wrap(step)(model, optimiser)
        return state_of(model), state_of(optimiser)

    assert_close(trained(quax.quaxify), trained(lambda f: f), 1e-4)


def test_nnx_state_of_an_enclosing_trace():
    model = network()
    with pytest.raises(flax.errors.TraceContextError):
        jax.jit(lambda x: quax.quaxify(model)(x))(X)
    model.eval()
    assert_close(jax.jit(lambda x: quax.quaxify(model)(x))(X), model(X))


def test_nnx_state_that_is_written_back_unchanged():
    layer = nnx.Linear(X.shape[-1], 2, rngs=nnx.Rngs(0))
    call = quax.quaxify(nnx.remat(lambda layer, x: layer(x)))
    slope = jax.grad(lambda x: call(layer, x).sum())(X)
    assert_close(slope, jax.grad(lambda x: layer(x).sum())(X))


def test_flax_is_not_imported_by_us():
    code = "import quax, sys; quax.quaxify(abs)(1.0); assert 'flax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("is_pytree", [True, False])
def test_graph_with_a_cycle_and_a_shared_variable(is_pytree):
    class Counter(nnx.Module, pytree=is_pytree):
        def __init__(self, weight):
            self.count = nnx.BatchStat(jnp.zeros(()))
            self.alias, self.me = self.count, nnx.data(self)
            self.weight = nnx.Param(weight)

        def __call__(self, x):
            self.count[...] += 1
            self.me.alias[...] += 1
            self.last = nnx.Intermediate(self.weight[...] * x)
            return self

    counter = Counter(Quantity(2, "m"))
    assert quax.quaxify(counter)(Quantity(3, "s")) is counter
    assert counter.count[...] == 2 and counter.me is counter
    assert counter.last.get_value().m_as("m*s") == 6
    counter.last.set_value(0)  # It belongs to the caller's trace.


def test_closed_over_module_in_a_result_stays_tied():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    assert quax.quaxify(lambda: nnx.Sequential(layer))().layers[0] is layer
