"""The real layers of Equinox, Flax NNX and Flax Linen."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import quax
import quax_lora

IDS = np.array([3, 0, 3])
call = lambda layer, x: layer(x)
attend = lambda layer, x: layer(x, x, x)


def blank(make):
    """A layer's structure, with no time spent on compiling its initialisers."""
    rng = np.random.default_rng(0)

    def fill(x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        return jax.device_put((0.4 * rng.standard_normal(x.shape)).astype(x.dtype))

    return jax.tree.map(fill, eqx.filter_eval_shape(make, jax.random.key(0)))


def stacked_mlp(key):
    make = lambda key: eqx.nn.Sequential(
        [eqx.nn.Linear(4, 4, key=key), eqx.nn.LayerNorm(4)]
    )
    return eqx.filter_vmap(make)(jax.random.split(key, 3))


# How to make each layer and call it, its input's shape, and its values at rank 2.
MODULES = {
    "eqx.Linear": (lambda k: eqx.nn.Linear(4, 6, key=k), call, (4,), 20),
    "eqx.Linear to a scalar": (
        lambda k: eqx.nn.Linear(4, "scalar", key=k),
        call,
        (4,),
        10,
    ),
    "eqx.MLP": (
        lambda k: eqx.nn.MLP(4, 4, 6, 1, key=k),
        lambda m, x: jax.vmap(m)(x),
        (3, 4),
        40,
    ),
    "eqx.Embedding": (
        lambda k: eqx.nn.Embedding(6, 4, key=k),
        lambda m, x: jax.vmap(m)(IDS) * m(2) * m(jnp.argmax(x)),
        (4,),
        20,
    ),
    "eqx.Conv": (
        lambda k: eqx.nn.Conv2d(4, 6, 3, groups=2, key=k),
        call,
        (4, 5, 5),
        48,
    ),
    "eqx.ConvTranspose": (
        lambda k: eqx.nn.ConvTranspose1d(4, 6, 3, 2, key=k),
        call,
        (4, 5),
        36,
    ),
    "eqx.MultiheadAttention": (
        lambda k: eqx.nn.MultiheadAttention(2, 4, key=k),
        attend,
        (3, 4),
        64,
    ),
    "eqx.GRUCell": (
        lambda k: eqx.nn.GRUCell(4, 4, key=k),
        lambda m, x: m(x, x),
        (4,),
        64,
    ),
    "eqx, stacked": (
        stacked_mlp,
        lambda m, x: jax.lax.scan(lambda x, layer: (layer(x), None), x, m)[0],
        (4,),
        48,
    ),
    "nnx.Linear": (lambda k: nnx.Linear(4, 6, rngs=nnx.Rngs(k)), call, (3, 4), 20),
    "nnx.LinearGeneral": (
        lambda k: nnx.LinearGeneral((2, 4), (3, 2), axis=(1, 2), rngs=nnx.Rngs(k)),
        call,
        (5, 2, 4),
        28,
    ),
    "nnx.Einsum": (
        lambda k: nnx.Einsum("bhi,hio->bho", (2, 4, 6), rngs=nnx.Rngs(k)),
        call,
        (3, 2, 4),
        40,
    ),
    "nnx.Embed": (
        lambda k: nnx.Embed(6, 4, rngs=nnx.Rngs(k)),
        lambda m, x: m.attend(m(IDS) * x),
        (4,),
        20,
    ),
    "nnx.Conv": (
        lambda k: nnx.Conv(4, 6, (3, 2), rngs=nnx.Rngs(k)),
        call,
        (2, 5, 5, 4),
        60,
    ),
    "nnx.ConvTranspose": (
        lambda k: nnx.ConvTranspose(
            4, 6, (3,), 2, transpose_kernel=True, rngs=nnx.Rngs(k)
        ),
        call,
        (2, 5, 4),
        36,
    ),
    "nnx.MultiHeadAttention": (
        lambda k: nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(k)),
        attend,
        (3, 4),
        64,
    ),
}


@pytest.fixture
def check(key, trained, matches_dense, close, tmp_path):
    def check(base, apply, x, count, **options):
        model = trained(quax_lora.loraify(base, rank=2, key=key, **options))
        assert quax_lora.summary(model).trainable == count
        matches_dense(apply, model, x)
        quax_lora.save_adapter(model, tmp_path)
        assert eqx.tree_equal(quax_lora.load_adapter(base, tmp_path), model)

    return check


@pytest.mark.parametrize("name", MODULES)
def test_module(name, check, normal):
    make, apply, shape, count = MODULES[name]
    check(blank(make), apply, normal(*shape), count)


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        body = lambda layer, x, _: (jnp.tanh(layer(x)), None)
        scan = nn.scan(
            body, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return scan(nn.Dense(4, name="layers"), x, None)[0]


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed = nn.Embed(6, 4)
        return embed.attend(embed(IDS) * x)


partitioned = nn.with_partitioning(nn.initializers.normal(), (None, None))

# The module, its input's shape, its layout, and its values at rank 2.
LINEN = {
    "Dense": (nn.Dense(6), (3, 4), None, 20),
    "Dense with axis names": (nn.Dense(6, kernel_init=partitioned), (3, 4), None, 20),
    "DenseGeneral": (nn.DenseGeneral((2, 4)), (3, 8), {"kernel": 0}, 32),
    "Embed": (Tied(), (4,), None, 20),
    "Conv": (nn.Conv(6, (3, 2)), (2, 5, 5, 4), {"kernel": "conv_in_out"}, 60),
    "attention": (
        nn.MultiHeadDotProductAttention(2),
        (3, 4),
        {"query|key|value": 0, "out": (0, 1)},
        64,
    ),
    "scan": (Scanned(), (3, 4), {"layers": {"in_axes": 1, "batch_axes": 0}}, 48),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen(name, check, normal):
    module, shape, layout, count = LINEN[name]
    x = normal(*shape)
    check(blank(lambda k: module.init(k, x)), module.apply, x, count, layout=layout)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_layer_set_to_compute_in_float16(stored, key, normal, trained, dense, close):
    base = blank(
        lambda k: nnx.Linear(
            4, 6, dtype=jnp.float16, param_dtype=stored, rngs=nnx.Rngs(k)
        )
    )
    model = trained(quax_lora.loraify(base, rank=2, key=key))
    with quax.strict():
        out = quax.quaxify(call)(model, normal(3, 4))
    assert out.dtype == base(normal(3, 4)).dtype == jnp.float16
    close(out, dense(model)(normal(3, 4)), 2e-2)


def test_nnx_state_and_buffers(key, normal, trained, dense, close):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs)])
            self.table = nnx.Cache(jnp.eye(4))

        def __call__(self, x):
            return self.layers[0](x) @ self.table[...]

    graph, state = nnx.split(Net(nnx.Rngs(0)))
    state = trained(quax_lora.loraify(state, rank=2, key=key))
    assert list(quax_lora.summary(state).tensors) == ["layers.0.kernel"]
    apply = lambda state, x: nnx.merge(graph, state)(x)
    close(quax.quaxify(apply)(state, normal(4)), apply(dense(state), normal(4)))
