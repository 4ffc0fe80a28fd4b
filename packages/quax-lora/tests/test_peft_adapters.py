"""The adapters that PEFT made, loaded onto each kind of model and saved again."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util
from safetensors.numpy import load_file

import quax
import quax_lora

ADAPTERS = [
    "plain",
    "rslora",
    "dora",
    "rank_alpha_pattern",
    "embedding",
    "embedding_tied",
    "bf16",
    "modules_to_save",
    "bias_lora_only",
    "conv",
    "conv_dora",
]


def load_base(fixtures, name):
    bases = {"embedding": "base_untied", "conv": "conv_base", "conv_dora": "conv_base"}
    params = load_file(fixtures / bases.get(name, "base") / "model.safetensors")
    if name in ("modules_to_save", "embedding_tied"):
        params["lm_head.weight"] = params["transformer.wte.weight"]
    return params


def conv_forward(p, x):
    for name, stride, pad in ("conv1", 2, 1), ("conv2", 1, 0):
        x = jax.lax.conv(x, p[f"{name}.weight"], (stride,) * 2, [(pad, pad)] * 2)
        x = jnp.tanh(x + p[f"{name}.bias"][:, None, None])
    return x.mean((2, 3)) @ p["fc.weight"].T + p["fc.bias"]


def equinox_layer(name, w, bias):
    """An empty layer for a checkpoint's weight, its field, and its order of axes."""
    key = jax.random.key(0)
    if w.ndim == 1:
        return eqx.nn.LayerNorm(w.shape), "weight", (0,)
    if w.ndim == 4:
        layer = eqx.nn.Conv2d(*w.shape[1::-1], w.shape[2:], key=key)
        return layer, "weight", (0, 1, 2, 3)
    if name in ("wte", "wpe"):
        return eqx.nn.Embedding(*w.shape, key=key), "weight", (0, 1)
    order = (1, 0) if name.startswith("c_") else (0, 1)
    return eqx.nn.Linear(*w.transpose(order).T.shape, bias, key=key), "weight", order


def nnx_layer(name, w, bias):
    rngs = nnx.Rngs(0)
    if w.ndim == 1:
        return nnx.LayerNorm(*w.shape, rngs=rngs), "scale", (0,)
    if w.ndim == 4:
        return nnx.Conv(*w.shape[1::-1], w.shape[2:], rngs=rngs), "kernel", (2, 3, 1, 0)
    if name in ("wte", "wpe"):
        return nnx.Embed(*w.shape, rngs=rngs), "embedding", (0, 1)
    order = (0, 1) if name.startswith("c_") else (1, 0)
    layer = nnx.Linear(*w.transpose(order).shape, use_bias=bias, rngs=rngs)
    return layer, "kernel", order


def as_layers(params, make):
    """The checkpoint as a tree of a library's layers, and a way back."""
    layers, ways_back = {}, {}
    for module in {key.rpartition(".")[0] for key in params}:
        w, bias = params[f"{module}.weight"], params.get(f"{module}.bias")
        name = module.rpartition(".")[2]
        layer, field, order = eqx.filter_eval_shape(
            lambda n=name, w=w, b=bias: make(n, w, b is not None)
        )
        arrays = {field: w.transpose(order), "bias": bias}
        layers[module] = jax.tree.map_with_path(
            lambda path, x, new=arrays: new[path[0].name].reshape(x.shape), layer
        )
        ways_back[module] = field, np.argsort(order)

    def back(tree):
        flat = {}
        for module, layer in traverse_util.flatten_dict(tree, sep=".").items():
            field, order = ways_back[module]
            flat[f"{module}.weight"] = getattr(layer, field)[...].transpose(order)
            if f"{module}.bias" in params:
                flat[f"{module}.bias"] = layer.bias[...].ravel()
        return flat

    return traverse_util.unflatten_dict(layers, sep="."), back


def without_prefix(params):
    bare = {key.removeprefix("transformer."): x for key, x in params.items()}
    return bare, lambda p: {key: p[key.removeprefix("transformer.")] for key in params}


FORMS = {
    "flat": lambda params: (params, lambda p: p),
    "flat, without the prefix": without_prefix,
    "nested": lambda params: (
        traverse_util.unflatten_dict(params, sep="."),
        lambda p: traverse_util.flatten_dict(p, sep="."),
    ),
    "equinox": lambda params: as_layers(params, equinox_layer),
    "nnx": lambda params: as_layers(params, nnx_layer),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter(name, fixtures, gpt2_forward, close, tmp_path):
    folder = fixtures / name / "adapter"
    expected = load_file(fixtures / name / "expected.safetensors")
    theirs = load_file(folder / "adapter_model.safetensors")
    config = json.loads((fixtures / "base/config.json").read_text())

    def forward(params):
        if "conv" in name:
            return conv_forward(params, expected["input"])
        return gpt2_forward(params, expected["input_ids"], config)

    for form, convert in FORMS.items():
        base, back = convert(load_base(fixtures, name))
        model = quax_lora.load_adapter(base, folder)
        merged = jax.jit(lambda model, back=back: back(quax_lora.merge(model)))(model)
        for key in filter(lambda key: key.startswith("merged."), expected):
            close(merged[key.removeprefix("merged.")], expected[key], 2e-6)
        if form in ("flat", "equinox", "nnx"):
            with quax.strict():
                out = jax.jit(quax.quaxify(lambda m, back=back: forward(back(m))))(
                    model
                )
            close(out, expected["logits"], 1e-5)

        quax_lora.save_adapter(model, tmp_path)
        ours = load_file(tmp_path / "adapter_model.safetensors")
        close(ours, {key: x.astype(np.float32) for key, x in theirs.items()}, 0)
        assert eqx.tree_equal(quax_lora.load_adapter(base, tmp_path), model)


@pytest.mark.parametrize(
    "name", ["rslora", "dora", "modules_to_save", "bias_lora_only"]
)
def test_saved_config_says_what_peft_said(name, fixtures, tmp_path):
    folder = fixtures / name / "adapter"
    model = quax_lora.load_adapter(load_base(fixtures, name), folder)
    quax_lora.save_adapter(model, tmp_path, task_type="CAUSAL_LM")
    ours, theirs = (
        json.loads((path / "adapter_config.json").read_text())
        for path in (tmp_path, folder)
    )
    for config in ours, theirs:
        for key in "target_modules", "modules_to_save":
            config[key] = {name.rpartition(".")[2] for name in config[key] or []}
    assert ours == {key: theirs[key] for key in ours}


def test_lookup_that_was_adapted_apart_from_its_head_needs_two_entries(fixtures):
    folder = fixtures / "embedding_tied/adapter"
    with pytest.raises(quax_lora.AdapterError, match="an entry for each use"):
        quax_lora.load_adapter(load_base(fixtures, "plain"), folder)


def test_loading_onto_a_quantised_base(fixtures, close):
    base, folder = load_base(fixtures, "plain"), fixtures / "plain/adapter"
    quantised = quax_lora.quantise(base, "int8", targets=["c_proj"])
    merged = quax_lora.merge(quax_lora.load_adapter(quantised, folder))
    close(
        merged,
        jax.device_put(quax_lora.merge(quax_lora.load_adapter(base, folder))),
        4e-3,
    )
