"""New tokens go from quax-lora to PEFT and back, with tied and untied heads."""

import copy
import runpy
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import quax_lora
from quax_lora.torch import from_torch

families = runpy.run_path(Path(__file__).with_name("families.py"))

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = np.array([[1, 17, 5, 16, 3]])
NEW = [17, 16]
forms = pytest.mark.parametrize("form", ["untied", "one entry", "one array"])


def build(form):
    """A model of 16 tokens, and the same with two more."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=form != "untied",
    )
    small = transformers.LlamaForCausalLM(config).eval()
    large = copy.deepcopy(small)
    large.resize_token_embeddings(18, mean_resizing=False)
    return small, large


def params_of(model, form):
    params = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    if form != "untied":
        del params[HEAD]
    return params | {HEAD: params[TABLE]} if form == "one array" else params


def ours(model, base):
    config = copy.deepcopy(base.config)
    config.tie_word_embeddings = HEAD not in model
    _, apply = from_torch(transformers.LlamaForCausalLM(config))
    return apply(model, TOKENS)["logits"]


def theirs(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS)).logits.numpy()


@forms
@pytest.mark.parametrize("head", [False, True])
def test_peft_loads_ours(head, form, tmp_path):
    _, base = build(form)
    names = ["embed_tokens", "lm_head"] if form != "one entry" else ["embed_tokens"]
    model = quax_lora.loraify(
        params_of(base, form),
        rank=2,
        key=jax.random.key(0),
        targets=["q_proj"],
        trainable_token_indices=dict.fromkeys(names, NEW) if head else NEW,
    )
    half, frozen = quax_lora.partition(model)
    rng = np.random.default_rng(0)
    half = jax.tree.map(lambda x: x + 0.3 * rng.normal(size=x.shape), half)
    model = quax_lora.combine(half, frozen)
    quax_lora.save_adapter(model, tmp_path, task_type="CAUSAL_LM")
    loaded = families["load_with_peft"](base, tmp_path)
    np.testing.assert_allclose(theirs(loaded), ours(model, base), atol=1e-4)


@forms
@pytest.mark.parametrize("resized_here", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"trainable_token_indices": NEW},
        {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW}},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_we_load_pefts(options, resized_here, form, tmp_path):
    small, large = build(form)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)
    trained = peft.get_peft_model(copy.deepcopy(large), config)
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    trained.save_pretrained(tmp_path, save_embedding_layers=not resized_here)
    wanted = theirs(trained)

    base = params_of(large if resized_here else small, form)
    model = quax_lora.load_adapter(base, tmp_path)
    np.testing.assert_allclose(ours(model, large), wanted, atol=1e-4)
    quax_lora.save_adapter(model, tmp_path / "again", task_type="CAUSAL_LM")
    again = quax_lora.load_adapter(base, tmp_path / "again")
    np.testing.assert_allclose(ours(again, large), wanted, atol=1e-4)
    loaded = families["load_with_peft"](large, tmp_path / "again")
    np.testing.assert_allclose(theirs(loaded), wanted, atol=1e-4)
