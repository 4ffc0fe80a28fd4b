"""What `from_torch` promises of its params, and of the adapters that they give."""

import copy
import gc
import pickle
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from manual import blocks, run_in_order
from safetensors.numpy import load_file
from torch import nn

import quax_lora
from quax_lora.torch import from_torch

tiny = runpy.run_path(str(Path(__file__).with_name("tiny.py")))
families = runpy.run_path(str(Path(__file__).with_name("families.py")))
load_with_peft = families["load_with_peft"]
logits_of, trained = tiny["logits_of"], tiny["trained"]
KEY = jax.random.key(0)


def build(name="LlamaForCausalLM", **options):
    sizes = {"num_hidden_layers": 1, "tie_word_embeddings": True}
    return tiny["build"](name, **sizes | options)


def adapted(params, **options):
    return trained(quax_lora.loraify(params, rank=2, key=KEY, **options))


def our_logits(apply, model, inputs):
    return jax.jit(apply)(model, **inputs)["logits"]


def pefts_logits(module, folder, inputs):
    return logits_of(load_with_peft(copy.deepcopy(module), folder), inputs)


def assert_close(ours, theirs, tolerance=2e-4):
    atol = tolerance * np.abs(theirs).max()
    np.testing.assert_allclose(np.float32(ours), theirs, 0, atol, equal_nan=False)


def test_importing_quax_lora_loads_no_torch():
    program = "import sys, quax_lora; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_memory_is_shared_until_torch_writes():
    module = nn.Linear(64, 64)
    before = module.weight.detach().clone()
    params, apply = from_torch(module)
    address = torch._C._data_address(module.weight)
    assert params["weight"].unsafe_buffer_pointer() == address
    module.weight.data.zero_()
    np.testing.assert_array_equal(params["weight"], before)

    # Nor does a step that donates the params write to the module.
    bias = module.bias.detach().clone()
    jax.jit(lambda p: jax.tree.map(jnp.negative, p), donate_argnums=0)(params)
    assert torch.equal(module.bias, bias)

    reference = weakref.ref(module.weight)
    del module
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "options",
    [
        {"dora": True},
        {"dropout": 0.1, "rslora": True},
        {"targets": ["lm_head", "q_proj"]},
        {"targets": ["q_proj"], "trainable": ["embed_tokens", "norm"]},
        {"targets": ["q_proj"], "trainable_token_indices": [3, 40]},
        {"init": "pissa"},
    ],
    ids=lambda options: ", ".join(options),
)
def test_tied_head_in_peft_and_back(options, tmp_path):
    module, inputs = build()
    params, apply = from_torch(module)
    assert "lm_head.weight" not in params
    model = adapted(params, **options)
    quax_lora.save_adapter(model, tmp_path, task_type="CAUSAL_LM")
    theirs = pefts_logits(module, tmp_path, inputs)
    for own in model, quax_lora.load_adapter(params, tmp_path):
        assert_close(our_logits(apply, own, inputs), theirs)


@pytest.mark.parametrize(
    "copied",
    [
        lambda p: pickle.loads(pickle.dumps(p)),
        copy.deepcopy,
        jax.jit(lambda p: p),
        lambda p: dict(sorted(p.items())),
        lambda p: quax_lora.merge(adapted(p)),
    ],
)
def test_copies_of_the_params_know_their_module(copied, tmp_path):
    params, _ = from_torch(build("OPTForCausalLM")[0])
    model = adapted(copied(params))
    assert not any("positions" in name for name in quax_lora.summary(model).tensors)
    quax_lora.save_adapter(model, tmp_path, task_type="CAUSAL_LM")
    assert "base_model.model.lm_head.lora_A.weight" in load_file(
        tmp_path / "adapter_model.safetensors"
    )


def test_merged_model_loads_in_transformers(tmp_path):
    module, inputs = build("MixtralForCausalLM")
    params, apply = from_torch(module)
    model = adapted(params)
    quax_lora.save_merged(model, tmp_path / "model.safetensors")
    module.config.save_pretrained(tmp_path)
    theirs = logits_of(type(module).from_pretrained(tmp_path), inputs)
    assert_close(our_logits(apply, model, inputs), theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype, tmp_path):
    module, inputs = build("BertForMaskedLM")
    params, apply = from_torch(module.to(dtype))
    trainable, frozen = quax_lora.partition(adapted(params))

    def loss(trainable):
        model = quax_lora.combine(trainable, frozen)
        result = apply(model, **inputs, labels=inputs["input_ids"])
        return result["loss"], result["logits"]

    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(trainable)
    assert f"torch.{logits.dtype}" == str(dtype)
    assert all(0 < np.abs(x).max() < np.inf for x in jax.tree.leaves(grads))
    quax_lora.save_adapter(quax_lora.combine(trainable, frozen), tmp_path)
    assert_close(logits, pefts_logits(module.float(), tmp_path, inputs), 0.05)


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_quantised_base(family, tmp_path):
    module, inputs = build(family)
    params, apply = from_torch(module)
    base = quax_lora.quantise(params, "int8")
    assert len(jax.tree.leaves(base)) > len(params)
    model = adapted(base)
    quax_lora.save_adapter(model, tmp_path, task_type="CAUSAL_LM")
    decoded = {k: torch.tensor(np.array(x)) for k, x in quax_lora.merge(base).items()}
    module.load_state_dict(decoded, strict=False)
    loaded = quax_lora.load_adapter(params, tmp_path)
    assert_close(
        our_logits(apply, loaded, inputs), pefts_logits(module, tmp_path, inputs)
    )


def test_vmap_and_no_jit():
    module, inputs = build()
    params, apply = from_torch(module)
    assert_close(apply(params, **inputs)["logits"], logits_of(module, inputs))
    model = adapted(params)
    one = lambda x: apply(model, **jax.tree.map(lambda y: y[None], x))["logits"][0]
    assert_close(jax.jit(jax.vmap(one))(inputs), our_logits(apply, model, inputs))


def test_key_switches_dropout_on():
    params, apply = from_torch(nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5)).train())
    run = jax.jit(lambda key: apply(params, np.ones(4000, "f"), key=key)["output"])
    assert (run(None) == 1).all()
    assert abs((run(KEY) == 4).mean() - 0.25) < 0.03
    assert (run(KEY) != run(jax.random.key(1))).any()


def test_batch_statistics_train_and_reach_peft(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))
    x = np.random.default_rng(0).normal(3, 1, (2, 3, 5, 5)).astype("f")
    params, apply = from_torch(module)
    model = adapted(params)
    assert "batch_stats" not in apply(model, x)
    quax_lora.save_adapter(model, tmp_path / "before")
    theirs = load_with_peft(copy.deepcopy(module), tmp_path / "before").train()

    result = jax.jit(apply)(model, x, key=KEY)
    assert_close(result["output"], theirs(torch.tensor(x)).detach().numpy())
    model = model | result["batch_stats"]
    wanted = theirs.eval()(torch.tensor(x)).detach().numpy()
    assert_close(apply(model, x)["output"], wanted)

    quax_lora.save_adapter(model, tmp_path, base_model="base")
    assert_close(apply(quax_lora.load_adapter(params, tmp_path), x)["output"], wanted)
    theirs = load_with_peft(module, tmp_path).eval()
    assert_close(theirs(torch.tensor(x)).detach().numpy(), wanted)


def test_weight_decay_moves_nothing_frozen():
    module, inputs = build("ResNetForImageClassification")
    params, apply = from_torch(module)
    model = quax_lora.loraify(params, rank=2, key=KEY, trainable=["classifier.1"])
    optimizer = quax_lora.freeze(optax.adamw(0.1, weight_decay=0.5))
    loss = lambda m: apply(m, **inputs, labels=np.arange(2), key=KEY)["loss"]

    @jax.jit
    def step(model):
        grads = jax.grad(loss, allow_int=True)(model)
        updates, _ = optimizer.update(grads, optimizer.init(model), model)
        return optax.apply_updates(model, updates)

    jax.tree.map(np.testing.assert_array_equal, quax_lora.unload(step(model)), params)


@pytest.mark.parametrize(
    ("family", "target", "why"),
    [
        ("WavLMForCTC", "q_proj", "without calling their layer"),
        ("OPTForCausalLM", "embed_positions", "`forward` of its own"),
        ("ConvNextForImageClassification", "dwconv", "grouped"),
    ],
)
def test_target_that_peft_cannot_run(family, target, why, tmp_path):
    model = adapted(from_torch(build(family)[0])[0], targets=[target])
    with pytest.raises(ValueError, match=why):
        quax_lora.save_adapter(model, tmp_path, base_model="base")


def test_pefts_adapter_that_peft_itself_ignores(tmp_path):
    module, _ = build("WavLMForCTC")
    params, _ = from_torch(module)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(module, config)
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(quax_lora.AdapterError, match="without calling their layer"):
        quax_lora.load_adapter(params, tmp_path)


@pytest.mark.parametrize(
    ("family", "targets", "why"),
    [
        ("BartForConditionalGeneration", ["embed_positions"], "`forward` of its own"),
        ("DebertaV2ForSequenceClassification", ["rel_embeddings"], "without calling"),
        ("Dinov2ForImageClassification", "all-linear", "renames"),
        ("GPTNeoXForCausalLM", ["embed_out"], "no such name"),
        ("SwinForImageClassification", "all-linear", "no such name"),
        ("WavLMForCTC", ["q_proj"], "without calling"),
        ("LlamaForCausalLM", None, ""),
    ],
)
def test_checkpoint_is_checked_against_its_base(family, targets, why, tmp_path):
    module, inputs = tiny["build"](family)
    module.save_pretrained(tmp_path)
    model = adapted(load_file(tmp_path / "model.safetensors"), targets=targets)
    if why == "":
        quax_lora.save_adapter(model, tmp_path / "adapter", base_model=tmp_path)
        ours = our_logits(from_torch(module)[1], model, inputs)
        assert_close(ours, pefts_logits(module, tmp_path / "adapter", inputs))
    else:
        with pytest.raises(ValueError, match=why):
            quax_lora.save_adapter(model, tmp_path / "adapter", base_model=tmp_path)


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a torch.nn.Module"):
        from_torch("gpt2")
    with pytest.raises(ValueError, match="on the device meta"):
        from_torch(nn.Linear(2, 2, device="meta"))
    params, apply = from_torch(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="lack:\n  0.bias"):
        apply({"0.weight": params["0.weight"]}, np.ones(2, "f"))
    with pytest.raises(ValueError, match="combine"):
        apply(quax_lora.partition(adapted(params))[0], np.ones(2, "f"))


@pytest.mark.parametrize(
    "base", ["tiny", pytest.param("real", marks=pytest.mark.sweep)]
)
def test_guide(base, tmp_path, repository):
    page = blocks((repository / "docs/lora/transformers.md").read_text("utf-8"))
    if base == "real":
        page.append("assert logits.argmax(-1).tolist() == labels.tolist()")
    else:  # transformers prefers a folder to the Hub's model of the same name.
        folder = tmp_path / "distilbert/distilbert-base-uncased"
        tiny["build"]("DistilBertForMaskedLM")[0].save_pretrained(folder)
        words = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "joy", "mess", "it"
        vocabulary = {word: i for i, word in enumerate(words)}
        transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)
    run_in_order(page, tmp_path)
