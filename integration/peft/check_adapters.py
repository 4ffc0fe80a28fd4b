"""Adapters go from quax-lora to PEFT and back, on small random models.

This needs torch, so its name keeps it out of pytest's default run.
"""

import copy
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import quax
import quax_lora
from quax_lora.torch import from_torch

families = runpy.run_path(Path(__file__).with_name("families.py"))
load_with_peft = families["load_with_peft"]

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
TOKENS = np.random.default_rng(0).integers(64, size=(2, 8))
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 6, 5), np.float32)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_layer=3, n_head=2, tie_word_embeddings=False
    )
    forward = runpy.run_path(EXAMPLES / "gpt2.py")["forward"]
    forward = functools.partial(forward, config=config.to_dict())
    return transformers.GPT2LMHeadModel(config), forward, TOKENS


def llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    _, apply = from_torch(copy.deepcopy(model))
    return model, lambda params, tokens: apply(params, tokens)["logits"], TOKENS


def convnet():
    def forward(p, x):
        x = jax.lax.conv(x, p["0.weight"], (1, 1), "VALID") + p["0.bias"][:, None, None]
        return jnp.tanh(x).reshape(2, -1) @ p["3.weight"].T + p["3.bias"]

    nn = torch.nn
    layers = nn.Conv2d(3, 4, (3, 2)), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5)
    return nn.Sequential(*layers), forward, IMAGES


def build(family):
    torch.manual_seed(0)
    model, forward, inputs = family()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    params = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    return model.eval(), params, forward, inputs


def logits_of(model, inputs):
    with torch.no_grad():
        out = model.eval()(torch.tensor(inputs))
    return getattr(out, "logits", out).numpy()


CONV1D = {r"c_.*": "in_out"}
PATTERNS = {"rank_pattern": {"1.mlp.*": 5}, "alpha_pattern": {"o_proj|c_attn": 0.7}}
OURS = [
    (gpt2, {"targets": "all-linear", "layout": "in_out"}),
    (gpt2, {"targets": "all-linear", "layout": CONV1D, "rslora": True, **PATTERNS}),
    (gpt2, {"layout": CONV1D | {"wte|wpe": "embedding"}, "dora": True}),
    (gpt2, {"layout": CONV1D, "dropout": 0.1}),
    (gpt2, {"targets": ["1.attn.c_proj"], "layout": CONV1D, "bias": "lora_only"}),
    (gpt2, {"targets": ["c_fc"], "layout": CONV1D, "bias": "all"}),
    (gpt2, {"targets": ["c_fc"], "layout": CONV1D, "trainable": ["ln_1", "lm_head"]}),
    (
        gpt2,
        {"targets": ["c_fc"], "layout": CONV1D, "trainable": ["attn"], "bias": "all"},
    ),
    (
        gpt2,
        {
            "targets": ["c_fc"],
            "layout": CONV1D,
            "trainable": ["ln_f.weight", "0.mlp.c_fc.bias"],
        },
    ),
    (llama, {"targets": "all-linear", "dora": True, **PATTERNS}),
    (llama, {"exclude": r".*\.0\..*", "trainable": ["embed_tokens", "norm"]}),
    (convnet, {"layout": {"0": "conv_out_in"}, "bias": "all"}),
    (convnet, {"layout": {"0": "conv_out_in"}, "dora": True}),
]


@pytest.mark.parametrize(("family", "options"), OURS)
def test_peft_loads_ours(family, options, tmp_path):
    base, params, forward, inputs = build(family)
    before = logits_of(base, inputs)
    model = quax_lora.loraify(params, rank=3, alpha=5, key=jax.random.key(0), **options)
    trainable, frozen = quax_lora.partition(model)
    rng = np.random.default_rng(0)
    trainable = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), trainable)
    model = quax_lora.combine(trainable, frozen)
    ours = jax.jit(quax.quaxify(forward))(model, inputs)
    assert np.abs(ours - before).max() > 0.01

    quax_lora.save_merged(model, tmp_path / "merged.safetensors")
    merged, weights = copy.deepcopy(base), load_file(tmp_path / "merged.safetensors")
    merged.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    np.testing.assert_allclose(logits_of(merged, inputs), ours, atol=1e-4)

    quax_lora.save_adapter(model, tmp_path)
    theirs = logits_of(load_with_peft(base, tmp_path), inputs)
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


THEIRS = [
    (gpt2, {"target_modules": "all-linear"}),
    (gpt2, {"target_modules": ["c_attn", "lm_head", "wte"], "use_dora": True}),
    (gpt2, {"target_modules": ["c_fc"], "bias": "all"}),
    (gpt2, {"target_modules": ["c_fc"], "bias": "all", "modules_to_save": ["ln_f"]}),
    (gpt2, {"target_modules": ["c_fc"], "modules_to_save": ["attn"]}),
    (gpt2, {"target_modules": ["c_fc"], "modules_to_save": ["_f", "ln_1"]}),
    (gpt2, {"target_modules": ["c_fc"], "layers_to_transform": 0}),
    (
        llama,
        {
            "target_modules": ["q_proj"],
            "layers_to_transform": [0, 2],
            "layers_pattern": "layers",
        },
    ),
    (
        llama,
        {
            "target_modules": ["q_proj", "embed_tokens", "lm_head"],
            "layers_to_transform": [1],
        },
    ),
    (llama, {"target_modules": ["embed_tokens", "lm_head", "o_proj"], **PATTERNS}),
    (llama, {"target_modules": r".*_proj", "exclude_modules": ["0.mlp.up_proj"]}),
    (
        llama,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]},
    ),
    (llama, {"target_modules": ["v_proj"], "init_lora_weights": "orthogonal"}),
    (convnet, {"target_modules": ["0"], "modules_to_save": ["3"], "lora_dropout": 0.2}),
]


@pytest.mark.parametrize(("family", "options"), THEIRS)
def test_we_load_pefts(family, options, tmp_path):
    base, params, forward, inputs = build(family)
    config = peft.LoraConfig(r=4, lora_alpha=6, **options)
    theirs = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    wanted = logits_of(theirs, inputs)

    model = quax_lora.load_adapter(params, tmp_path)
    ours = jax.jit(quax.quaxify(forward))(model, inputs)
    np.testing.assert_allclose(ours, wanted, atol=1e-4)

    quax_lora.save_adapter(model, tmp_path / "again")
    again = logits_of(load_with_peft(base, tmp_path / "again"), inputs)
    np.testing.assert_allclose(again, wanted, atol=1e-4)
