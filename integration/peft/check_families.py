"""`from_torch` on tiny random models of many families, against torch and PEFT."""

import copy
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import quax_lora
from quax_lora.torch import from_torch

tiny = runpy.run_path(str(Path(__file__).with_name("tiny.py")))
families = runpy.run_path(str(Path(__file__).with_name("families.py")))
load_with_peft, logits_of = families["load_with_peft"], tiny["logits_of"]

TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "T5ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "BartForConditionalGeneration": "SEQ_2_SEQ_LM",
    "MarianMTModel": "SEQ_2_SEQ_LM",
}


def assert_close(ours, theirs, name="logits"):
    assert ours.shape == theirs.shape
    tolerance = 2e-4 * np.abs(theirs).max() + 1e-6
    np.testing.assert_allclose(ours, theirs, 0, tolerance, False, err_msg=name)


# The families that CI runs: one or two of each kind.
SAMPLE = "Bart", "Bloom", "DebertaV2", "Mixtral", "ResNet", "WavLM"
# Its code reads each convolution's `stride`, which PEFT's wrapper lacks.
REFUSED = "MobileNetV2ForImageClassification"


def pefts_options(module):
    kind = module.config.model_type
    if kind == "resnet":
        return {"target_modules": ["convolution"]}
    if kind == "mamba":
        return {"target_modules": ["in_proj", "x_proj"]}
    left_out = ["classifier"]
    if kind == "wavlm":  # It never calls these, so they would not train.
        left_out += ["q_proj", "k_proj", "v_proj", "out_proj"]
    if kind == "siglip":  # Nor does torch's own attention call this.
        left_out += ["head.attention.out_proj"]
    return {"target_modules": "all-linear", "exclude_modules": left_out}


def test_family_that_peft_cannot_adapt(tmp_path):
    module, inputs = tiny["build"](REFUSED)
    params, _ = from_torch(module)
    with pytest.raises(ValueError, match="PEFT can adapt none"):
        quax_lora.loraify(params, rank=2, key=jax.random.key(0))
    config = peft.LoraConfig(target_modules=["conv_1x1.convolution"])
    with pytest.raises(AttributeError, match="stride"):
        logits_of(peft.get_peft_model(module, config), inputs)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name.startswith(SAMPLE) else pytest.mark.sweep)
        for name in tiny["FAMILIES"]
        if name != REFUSED
    ],
)
def test_family(family, tmp_path):
    module, inputs = tiny["build"](family)
    # Loading sets more than the weights, such as the kernels to use.
    module.save_pretrained(tmp_path / "base")
    module = type(module).from_pretrained(tmp_path / "base")
    before = logits_of(module, inputs)
    params, apply = from_torch(module)
    weights = np.random.default_rng(0).standard_normal(before.shape, np.float32)
    # Qwen2-VL reads the sizes and places of its images in Python.
    is_read = "image_grid_thw" in inputs
    static = {k: x for k, x in inputs.items() if is_read and k != "pixel_values"}
    traced = {k: x for k, x in inputs.items() if k not in static}
    logits = lambda model, x: apply(model, **x, **static)["logits"]

    # PEFT computes our logits, with the default targets.
    model = quax_lora.loraify(params, rank=2, alpha=3, key=jax.random.key(0))
    trainable, frozen = quax_lora.partition(tiny["trained"](model))

    def loss(trainable, frozen, x):
        result = logits(quax_lora.combine(trainable, frozen), x)
        return jnp.vdot(result, weights), result

    grads, ours = jax.jit(jax.grad(loss, has_aux=True))(trainable, frozen, traced)
    task = next((v for k, v in TASKS.items() if family.endswith(k)), None)
    options = {"base_model": "base", "task_type": task}
    quax_lora.save_adapter(quax_lora.combine(trainable, frozen), tmp_path, **options)
    theirs = load_with_peft(copy.deepcopy(module), tmp_path, is_trainable=True).eval()
    result = theirs(**tiny["as_tensors"](inputs)).logits
    assert np.abs(ours - before).max() > 1e-3 * np.abs(before).max()
    assert_close(ours, result.detach().numpy())

    # And our gradients. Tied factors are counted once, so compare their effect.
    (result * torch.tensor(weights)).sum().backward()
    factors = [x for k, x in theirs.named_parameters() if "lora_" in k]
    terms = [(x * x.grad).sum().item() for x in factors if x.grad is not None]
    effect = sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, trainable)))
    assert abs(effect - sum(terms)) <= 1e-4 * np.abs(terms).sum()

    # Training mode traces, with its dropout and LayerDrop.
    train = lambda model, x, key: apply(model, **x, **static, key=key)["logits"]
    assert jax.eval_shape(train, model, traced, jax.random.key(0)).shape == before.shape

    # We compute the logits of PEFT's own adapter.
    config = peft.LoraConfig(r=2, lora_alpha=3, task_type=task, **pefts_options(module))
    theirs = peft.get_peft_model(copy.deepcopy(module), config)
    for x in theirs.parameters():
        if x.requires_grad:
            x.data += 0.1 * torch.randn_like(x)
    # It fails to look for the embeddings of a model of sound.
    is_sound = "input_values" in inputs
    theirs.save_pretrained(
        tmp_path / "theirs", save_embedding_layers=not is_sound and "auto"
    )
    loaded = quax_lora.load_adapter(params, tmp_path / "theirs")
    assert_close(jax.jit(logits)(loaded, traced), logits_of(theirs, inputs))
