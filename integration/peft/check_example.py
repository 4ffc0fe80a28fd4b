"""The fine-tuning example against real transformers and PEFT.

This needs torch, so its name keeps it out of pytest's default run. Run as a program,
it writes the logits with which the default suite compares.
"""

import functools
import runpy
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import quax
import quax_lora

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
FIXTURES = Path(__file__).parents[1] / "lora_example"
sys.path[:0] = str(EXAMPLES), str(FIXTURES)

import chats  # noqa: E402
import finetune  # noqa: E402
import gpt2  # noqa: E402
import language_model  # noqa: E402
import llama  # noqa: E402
import sampling  # noqa: E402
import tiny_models  # noqa: E402
from tiny_models import CONFIGS, TOKENS  # noqa: E402

families = runpy.run_path(Path(__file__).with_name("families.py"))
load_with_peft = families["load_with_peft"]

CHATS = EXAMPLES / "chats.jsonl"


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    assert model.dtype == torch.float32
    return model


def load_base(folder):
    return load(folder, dtype=torch.float32)


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model.eval()(torch.tensor(tokens)).logits.numpy()


def run(*options):
    finetune.main(finetune.parse_arguments([*map(str, options)]))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_samples(name, tmp_path):
    lm = language_model.pretrained(tiny_models.write(tmp_path, CONFIGS[name]))
    theirs = load_base(tmp_path)
    wanted = logits_of(theirs)
    np.testing.assert_allclose(
        jax.jit(lm.forward)(lm.params, TOKENS), wanted, atol=1e-4
    )
    stored = load_file(FIXTURES / "logits.safetensors")[name]
    np.testing.assert_allclose(stored, wanted[0, -1], atol=1e-4)

    sample = theirs.generate(torch.tensor(TOKENS), max_new_tokens=8, eos_token_id=None)
    assert sampling.generate(lm, lm.params, TOKENS[0], 8) == sample[0, -8:].tolist()


@pytest.mark.parametrize(
    "config",
    [CONFIGS["gpt2"] | {"activation_function": name} for name in gpt2.ACTIVATIONS]
    + [CONFIGS["llama"] | {"hidden_act": name} for name in llama.ACTIVATIONS],
)
def test_every_activation(config, tmp_path):
    lm = language_model.pretrained(tiny_models.write(tmp_path, config))
    ours = jax.jit(lm.forward)(lm.params, TOKENS)
    np.testing.assert_allclose(ours, logits_of(load_base(tmp_path)), atol=3e-5)


def test_shards_that_transformers_wrote(tmp_path):
    folder = tiny_models.write(tmp_path / "one", CONFIGS["llama-3"])
    theirs = load_base(folder)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    assert len([*tmp_path.glob("model-*.safetensors")]) > 1
    lm = language_model.pretrained(tmp_path)
    ours = jax.jit(lm.forward)(lm.params, TOKENS)
    np.testing.assert_allclose(ours, logits_of(theirs), atol=1e-4)
    assert lm.tokenizer.chat_template == tiny_models.TEMPLATE


def compare_exports(name, out, format, tokens, atol):
    """The adapter in PEFT, and `merged/` in transformers, give our logits."""
    store = functools.partial(finetune.stored, format=format)
    lm = language_model.pretrained(name, store)
    model = quax_lora.load_adapter(lm.params, out / "adapter")
    ours = np.asarray(jax.jit(quax.quaxify(lm.forward))(model, tokens))

    base = load_base(name)
    for key, x in lm.params.items():
        if isinstance(x, quax_lora.QuantisedArray):
            key = f"transformer.{key}" if key.startswith("h.") else key
            base.get_parameter(key).data = torch.tensor(np.array(quax.materialise(x)))
    change = np.abs(logits_of(base, tokens) - ours).max()
    errors = [
        np.abs(logits_of(theirs, tokens) - ours).max()
        for theirs in (load_with_peft(base, out / "adapter"), load(out / "merged"))
    ]
    print(f"Training moved the logits by {change:.3g}. PEFT, merged/: off by {errors}")
    assert change > 100 * atol and max(errors) < atol

    before, after = map(
        transformers.AutoTokenizer.from_pretrained, [name, out / "merged"]
    )
    chat = chats.read(CHATS)[1].messages
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)


@pytest.mark.parametrize(
    ("name", "format"),
    [("gpt2", None), ("gpt2-untied", "nf4"), ("llama", None), ("llama-3", "nf4")]
    + [("qwen2", "int8"), ("qwen3", None)],
)
def test_exports(name, format, tmp_path, capsys):
    folder, out = tiny_models.write(tmp_path / "base", CONFIGS[name]), tmp_path / "out"
    options = ["--quantise", format] if format else []
    options += ["--steps", 3, "--learning-rate", 0.01, "--merged"]
    run("--model", folder, "--chats", CHATS, "--out", out, *options)
    printed = capsys.readouterr().out
    compare_exports(folder, out, format, TOKENS, 1e-4)

    # The held-out loss, as transformers takes it from labels made here.
    question, answer = (m["content"] for m in chats.read(CHATS)[-1].messages)
    prompt = f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n"
    tokens = torch.tensor(
        [tiny_models.tokenizer().encode(f"{prompt}{answer}<|end|>").ids]
    )
    labels = tokens.clone()
    labels[:, : -len(answer) - 1] = -100
    loss = load(out / "merged")(tokens, labels=labels).loss.item()
    ours = float(printed.split("At step 3: held-out loss ")[1].split()[0])
    assert ours == pytest.approx(loss, abs=1e-3)


def test_merged_tiny_model(tmp_path):
    run("--steps", 2, "--out", tmp_path, "--merged")
    lm, tokens = language_model.tiny(), TOKENS % 256
    model = quax_lora.load_adapter(lm.params, tmp_path / "adapter")
    ours = jax.jit(quax.quaxify(lm.forward))(model, tokens)
    theirs = logits_of(load(tmp_path / "merged"), tokens)
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


@pytest.mark.parametrize("format", [None, "nf4"])
def test_smollm2(format, tmp_path):
    """Downloads the model, and trains it for a few steps."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = ["--steps", 12, "--batch", 2, "--merged", *["--quantise"] * bool(format)]
    run("--model", name, "--chats", CHATS, "--out", tmp_path, *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.apply_chat_template(chats.read(CHATS)[-1].messages)["input_ids"]
    compare_exports(name, tmp_path, format, np.array([tokens]), 1e-2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        logits = {
            name: logits_of(load_base(tiny_models.write(Path(scratch), config)))[0, -1]
            for name, config in CONFIGS.items()
        }
    save_file(logits, FIXTURES / "logits.safetensors")
