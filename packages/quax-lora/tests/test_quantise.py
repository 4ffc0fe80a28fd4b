"""Quantised bases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm
from tolerance import assert_near

import quax
import quax_lora
from quax_lora import QuantisedArray, quantise

IDS = np.array([[3, 0], [1, 5]])
formats = pytest.mark.parametrize("format", ["int8", "nf4"])


def levels(format):
    if format == "int8":
        return np.arange(-127, 128) / 127
    top = 1 - (1 / 32 + 1 / 30) / 2
    quantiles = [
        *norm.ppf(np.linspace(1 - top, 0.5, 8)),
        *norm.ppf(np.linspace(0.5, top, 9))[1:],
    ]
    return np.array(quantiles) / quantiles[-1]


@formats
@pytest.mark.parametrize("length", [128, 119])
def test_each_entry_goes_to_the_nearest_level(format, length, normal):
    w = np.array(normal(3, length))
    w[1, :64] = 0
    expected = []
    for block in np.split(w, [64], axis=1):
        scale = np.abs(block).max(1, keepdims=True)
        distances = np.abs(block[..., None] - scale[..., None] * levels(format))
        expected.append(scale * levels(format)[distances.argmin(-1)])
    decoded = quantise(w, format).materialise()
    assert_near(decoded, np.concatenate(expected, 1), of_largest=1e-5)


@pytest.mark.parametrize(
    ("format", "size", "error"), [("int8", 0.27, 0.007), ("nf4", 0.15, 0.1)]
)
@pytest.mark.parametrize("shape", [(96, 256), (64, 128, 3, 3), (1000, 10)])
def test_size_and_error(format, size, error, shape, normal):
    w = normal(*shape)
    q = quantise(w, format)
    assert sum(x.nbytes for x in jax.tree.leaves(q)) <= size * w.nbytes
    assert np.linalg.norm(q.materialise() - w) < error * np.linalg.norm(w)


def uses(w, x):
    """Of two stacked (6, 70) weights."""
    first = w[0]
    return [
        x @ first,
        w[jnp.argmax(x[0, :2])].T @ x.T,
        jnp.tanh(first[IDS]) @ first.T,
        first[:, IDS],
        first.at[IDS * 2].get(mode="fill", fill_value=3),
        jnp.tanh(first[2]),
        [x @ part for part in jnp.split(first, 2, axis=1)],
        jnp.einsum("bi,ihd->bhd", x, first.reshape(6, 7, 10)),
        x @ (first * x[0, 0])[::-1],
        lax.scan(lambda c, w: (c, x @ w), 0, w)[1],
        lax.scan(lambda c, w: (c, w @ x.T), 0, w.swapaxes(1, 2))[1],
        lax.conv(x[None], first.T[:, None].reshape(70, 3, 2), (1,), "SAME"),
    ]


@pytest.mark.parametrize(("format", "dora"), [("nf4", False), ("int8", True)])
def test_adapter_on_a_quantised_base(format, dora, weight, normal, matches_dense):
    w = quantise(weight((2, 6, 70), 1, 0, dora=dora), format)
    assert isinstance(w.base, QuantisedArray)
    matches_dense(lambda w, x: uses(w, x)[:-1], w, normal(3, 6))


@formats
def test_quantised_convolution(format, weight, normal, matches_dense):
    w = quantise(weight((5, 4, 3), (1, 2)), format)
    matches_dense(lambda w, x: lax.conv(x, w, (1,), "SAME"), w, normal(2, 4, 6))


def test_weight_with_no_adapter(normal, close):
    q, x = quantise(normal(2, 6, 70), "nf4"), normal(3, 6)
    close(jax.jit(quax.quaxify(uses))(q, x), jax.jit(uses)(q.materialise(), x))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_casts(dtype, normal, close):
    q, x = quantise(normal(6, 70, dtype=dtype), "int8"), normal(3, 6)
    fn = lambda w: (x @ w, x.astype("float16") @ w.astype("float16"))
    with quax.strict():
        out = quax.quaxify(fn)(q)
    close(out, fn(q.materialise()), 1e-3)


@formats
def test_backward_pass_does_not_hold_every_decoded_weight(format, key, normal):
    base = quantise([normal(256, 256)] * 12, format)
    trainable, frozen = quax_lora.partition(quax_lora.loraify(base, rank=2, key=key))

    @quax.quaxify
    def forward(model, x):
        for w in model:
            x = jnp.tanh(x @ w.T)
        return x.sum()

    loss = lambda t, frozen, x: forward(quax_lora.combine(t, frozen), x)
    step = jax.jit(jax.grad(loss)).lower(trainable, frozen, normal(4, 256)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * 256 * 256 * 4


def test_what_is_quantised(key, normal):
    layer = {"weight": normal(4, 4), "bias": normal(4)}
    model = quax_lora.loraify(
        dict.fromkeys("abcd", layer), rank=1, key=key, targets=["a"], trainable=["b"]
    )
    model = quantise(model, "nf4", exclude=["d"])
    frozen = quax_lora.unload(model)
    quantised = [k for k in "abcd" if isinstance(frozen[k]["weight"], QuantisedArray)]
    assert quantised == ["a", "b", "c"]
    assert frozen["a"]["bias"] is layer["bias"]
    assert jax.tree.structure(quax_lora.merge(model)) == jax.tree.structure(
        dict.fromkeys("abcd", layer)
    )


def test_refusals(normal):
    with pytest.raises(ValueError, match='"int8" or "nf4"'):
        quantise(normal(4, 4), "int4")
    with pytest.raises(TypeError, match="already stored as int8"):
        quantise(quantise(normal(4, 4), "int8"), "nf4")
    with pytest.raises(ValueError, match="'mask' holds an infinity"):
        quantise({"mask": jnp.full((4, 4), -jnp.inf)}, "int8")


def test_reloading_in_the_order_of_training(key, normal, trained, close, tmp_path):
    """Twelve small layers make the stacked axis the best for blocks, if unnamed."""
    base = {"kernel": normal(12, 8, 8)}
    layout = {"kernel": {"in_axes": 1, "batch_axes": 0}}
    model = trained(quax_lora.loraify(base, rank=1, key=key, layout=layout))
    quax_lora.save_adapter(model, tmp_path)
    loaded = quax_lora.quantise(quax_lora.load_adapter(base, tmp_path), "int8")
    assert loaded["kernel"].base.scales.shape == (12, 8, 1)
    close(quax_lora.merge(loaded), quax_lora.merge(quax_lora.quantise(model, "int8")))


@formats
def test_embeddings_and_heads_are_spared(format, normal):
    spared = {"wte.weight": normal(9, 4), "lm_head.weight": normal(9, 4, seed=1)}
    spared |= {"pos.embedding": normal(7, 4), "output.kernel": normal(4, 9)}
    base = spared | {"h.0.fc.weight": normal(9, 4, seed=2)}
    kept = lambda model: {k for k, x in model.items() if x is base[k]}
    assert kept(quantise(base, format)) == set(spared)
    assert not kept(quantise(base, format, targets=".*"))


@pytest.mark.parametrize(
    "options", [{}, {"dora": True}, {"init": "pissa"}, {"trainable": ["fc"]}]
)
def test_order_with_loraify_has_no_effect(options, key, normal, trained, close):
    base = {"stack": {"kernel": normal(64, 8, 8)}, "fc": {"kernel": normal(8, 4)}}
    layout = {"stack": {"in_axes": 1, "batch_axes": 0}}
    adapt = lambda m: quax_lora.loraify(m, rank=2, key=key, layout=layout, **options)
    before, after = adapt(quantise(base, "nf4")), quantise(adapt(base), "nf4")
    close(after, before)
    assert after["stack"]["kernel"].base.scales.shape[0] == 64


def test_loading_quantises_as_in_training(key, normal, trained, close, tmp_path):
    base = {name: {"kernel": normal(64, 6, seed=i)} for i, name in enumerate("abc")}
    mixed = quantise(quantise(base, "nf4", targets=["a"]), "int8", targets=["b"])
    model = trained(quax_lora.loraify(mixed, rank=2, key=key, targets=["a", "c"]))
    quax_lora.save_adapter(model, tmp_path)
    for given in base, mixed:
        close(quax_lora.load_adapter(given, tmp_path), model, 0)
    port = {name: {"weight": x["kernel"].T} for name, x in base.items()}
    merged = quax_lora.merge(quax_lora.load_adapter(port, tmp_path))
    close(merged["a"]["weight"].T, quax_lora.merge(model)["a"]["kernel"], 1e-6)
    for other in quantise(base, "int8"), quantise(mixed, "nf4", targets=["c"]):
        with pytest.raises(quax_lora.AdapterError, match="Pass the original weights"):
            quax_lora.load_adapter(other, tmp_path)
