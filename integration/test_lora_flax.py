"""Training an adapter in Flax's own loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx, serialization
from tolerance import assert_near

import quax
import quax_lora
from quax_lora import combine, loraify, merge, partition, quantise

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)
KEY = jax.random.key(0)


class Net(nnx.Module):
    """Its two dropouts draw from one stream."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.fc, self.head = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.early = self.late = nnx.Rngs(1)

    def __call__(self, x):
        drop = nnx.Dropout(0.3)
        x = drop(self.norm(self.fc(x)), rngs=self.early)
        return drop(self.head(jnp.tanh(x)), rngs=self.late)


def loss(model):
    return jnp.mean((model(X) - X) ** 2)


def assert_same(actual, expected, of_largest=1e-4):
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_near(x, y, of_largest=of_largest)


@pytest.mark.parametrize(
    ("format", "jit"), [(None, nnx.jit), ("nf4", nnx.jit), (None, lambda f: f)]
)
def test_nnx_optimizer_on_the_trainable_half(format, jit):
    base = Net() if format is None else quantise(Net(), format)
    model = loraify(base, rank=2, key=KEY, targets=["fc"], trainable=["head.bias"])
    trainable, frozen = partition(model)
    tx = optax.adamw(0.05, weight_decay=0.1)
    optimizer = nnx.Optimizer(trainable, tx, wrt=nnx.Param)

    @jit
    def step(trainable, frozen, optimizer):
        joined = lambda t, frozen: quax.quaxify(loss)(combine(t, frozen))
        value, grads = nnx.value_and_grad(joined)(trainable, frozen)
        optimizer.update(trainable, grads)
        return value

    # The same training with a dense kernel, and no Quax.
    plain, w = Net(), model.fc.kernel.get_raw_value()
    plain.head.kernel[...] = merge(base).head.kernel[...]
    params, kernel = (w.a, w.b, plain.head.bias[...]), merge(w.base)
    state = tx.init(params)

    def by_hand(params, plain):
        plain.fc.kernel[...] = kernel + params[0] @ params[1]
        plain.head.bias[...] = params[2]
        return loss(plain)

    for _ in range(3):
        wanted, grads = nnx.value_and_grad(by_hand)(params, plain)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        assert_near(step(trainable, frozen, optimizer), wanted, rtol=1e-4)
    assert_same(trainable, params, 1e-3)
    assert_same(nnx.state(frozen, nnx.BatchStat), nnx.state(plain, nnx.BatchStat))
    assert_same(nnx.state(frozen, nnx.Param), nnx.state(base, nnx.Param), 0)
    assert not np.any(base.norm.mean[...])


def test_state_that_is_closed_over_cannot_change_unseen():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    trainable, frozen = partition(loraify(net, rank=2, key=KEY))
    closed_over = lambda trainable: quax.quaxify(loss)(combine(trainable, frozen))
    with pytest.raises(errors.TraceContextError):
        jax.jit(closed_over)(trainable)
    trainable.eval()
    frozen.eval()
    assert_near(jax.jit(closed_over)(trainable), loss(frozen), rtol=1e-5)


def test_statistics_that_moved_are_not_dropped():
    rngs = nnx.Rngs(0)
    base = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    model = quax_lora.loraify(base, rank=2, key=jax.random.key(0))
    assert not quax_lora.unload(model).layers[1].mean[...].any()
    quax.quaxify(model)(jnp.arange(8.0).reshape(2, 4))
    half, frozen = quax_lora.partition(model)
    mean = quax_lora.combine(half, frozen).layers[1].mean[...]
    assert mean.any()
    assert jnp.array_equal(mean, model.layers[1].mean[...])
    with pytest.raises(ValueError, match="updated its batch statistics"):
        quax_lora.combine(half, base)
    with pytest.raises(ValueError, match="batch statistic .* has changed"):
        quax_lora.unload(model)


def test_statistics_are_saved_and_then_belong_to_the_adapter(tmp_path):
    rngs = nnx.Rngs(0)
    base = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    run = nnx.jit(lambda t, f: quax.quaxify(loss)(combine(t, f)))
    trained = partition(loraify(base, rank=2, key=KEY))
    run(*trained)
    with pytest.raises(ValueError, match="updated its batch statistics"):
        combine(trained[0], base)
    quax_lora.save_adapter(combine(*trained), tmp_path)
    loaded = partition(quax_lora.load_adapter(base, tmp_path))
    with pytest.raises(ValueError, match="loaded with the adapter"):
        run(*loaded)
    for half in (*trained, *loaded, base):
        half.eval()
    assert_near(run(*loaded), run(*trained), rtol=1e-5)
    assert abs(run(*loaded) - loss(base)) > 1e-4


def test_optimizer_on_a_kernel_with_a_sharding():
    mesh = jax.make_mesh((4,), ("m",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "m"))
        base = nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
        trainable, _ = partition(loraify(base, rank=2, key=KEY))
        optimizer = nnx.Optimizer(trainable, optax.adam(0.5), wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(
                trainable, jax.tree.map(jnp.ones_like, nnx.state(trainable))
            )
    assert_near(np.asarray(trainable.kernel.get_value().b), -np.ones((2, 8)), rtol=1e-4)


def test_merge_under_jit_keeps_a_shared_layer_in_half_precision():
    layer = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = loraify(nnx.Sequential(layer, layer), rank=2, key=KEY)
    merged = nnx.jit(lambda *halves: merge(combine(*halves)))(*partition(model))
    first, second = merged.layers
    assert first is second
    np.testing.assert_array_equal(first.kernel[...], layer.kernel[...])


def test_layer_that_is_used_twice_stays_one():
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    trainable, frozen = partition(
        loraify(nnx.Sequential(layer, layer), rank=2, key=KEY)
    )
    optimizer = nnx.Optimizer(trainable, optax.adam(0.1), wrt=nnx.Param)
    total = lambda t, f: quax.quaxify(combine(t, f))(jnp.ones(4)).sum()
    for _ in range(2):
        optimizer.update(trainable, nnx.grad(total)(trainable, frozen))
    first, second = quax_lora.merge(combine(trainable, frozen)).layers
    assert first is second
    for plain in frozen, quax_lora.unload(combine(trainable, frozen)):
        assert plain.layers[0] is plain.layers[1]
    assert not np.allclose(first.kernel[...], layer.kernel[...])


def test_adapter_dropout_keeps_the_models_state():
    model, plain = loraify(Net(), rank=2, key=KEY, dropout=0.5), Net()
    for _ in range(2):
        noisy = quax_lora.with_dropout(model, KEY)
        assert_near(quax.quaxify(loss)(noisy), loss(plain), rtol=1e-5)


def test_nnx_optimizer_on_the_whole_model_raises():
    model = loraify(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rank=2, key=KEY)
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    with pytest.raises(ValueError, match="would train its base"):
        optimizer.update(model, nnx.grad(quax.quaxify(loss))(model))


@pytest.mark.parametrize("format", [None, "nf4"])
def test_kv_cache(format):
    base = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
    base.init_cache((1, 3, 4))
    base = base if format is None else quantise(base, format)
    trainable, frozen = partition(loraify(base, rank=2, key=KEY))
    trainable = jax.tree.map(lambda x: x + 0.1, trainable)
    plain = merge(combine(trainable, frozen))
    wanted = plain(X[None, :3], mask=np.tri(3, dtype=bool), decode=False)
    decode = nnx.jit(lambda t, frozen, x: quax.quaxify(combine(t, frozen))(x))
    with quax.strict():
        steps = [decode(trainable, frozen, x[None, None]) for x in X[:3]]
    assert_near(jnp.concatenate(steps, 1), wanted, of_largest=1e-5)


def test_forgetting_quaxify_names_the_remedy():
    for model in loraify(Net(), rank=2, key=KEY), quantise(Net(), "int8"):
        with pytest.raises(TypeError, match="through `quax.quaxify`"):
            nnx.jit(loss)(model)


@pytest.mark.parametrize("options", [{"dora": True}, {"init": "pissa"}])
def test_to_bytes(options):
    base = quantise({"fc": {"kernel": jnp.asarray(X), "bias": jnp.ones(4)}}, "nf4")
    model = loraify(base, rank=2, key=KEY, bias="all", **options)
    half = partition(model)[0]
    for tree in model, half, optax.adam(0.1).init(half):
        saved = jax.tree.map(lambda x: x + 1, tree)
        restored = serialization.from_bytes(tree, serialization.to_bytes(saved))
        assert jax.tree.structure(restored) == jax.tree.structure(tree)
        assert_same(restored, saved, 0)
    other = partition(loraify(base, rank=3, key=KEY, bias="all", **options))[0]
    with pytest.raises(ValueError, match="fc/kernel has the arrays"):
        serialization.from_bytes(other, serialization.to_bytes(half))


def test_statistics_stay_as_they_were_in_evaluation_mode():
    trainable, frozen = partition(loraify(Net(), rank=2, key=KEY))
    frozen.eval()
    with pytest.raises(ValueError, match="on both halves"):
        combine(trainable, frozen)
    trainable.eval()
    joined = lambda t, frozen: quax.quaxify(loss)(combine(t, frozen))
    grads = nnx.jit(nnx.grad(joined))(trainable, frozen)
    assert np.any(grads.fc.kernel.get_raw_value().b)
    assert not np.any(frozen.norm.mean[...])
