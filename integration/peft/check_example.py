"""The command `quax-lora finetune`, against real transformers and PEFT.

This needs torch, so its name keeps it out of pytest's default run.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import quax
import quax_lora
from quax_lora._finetune import checkpoints, training
from quax_lora._finetune.command import main

FIXTURES = Path(__file__).parents[1] / "lora_example"
CHATS = Path(__file__).parents[2] / "docs/examples/chats.jsonl"
tiny = runpy.run_path(str(FIXTURES / "tiny_models.py"))
families = runpy.run_path(str(Path(__file__).with_name("families.py")))
GPT2, LLAMA = tiny["GPT2"], tiny["LLAMA"]
SMALL = "--rank", 1, "--batch", 2, "--learning-rate", 0.03


def write_model(folder, config, change=lambda weights: weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    config = transformers.AutoConfig.from_pretrained(folder)
    module = transformers.AutoModelForCausalLM.from_config(config)
    # As in GPT-2's own checkpoint, the names lack the prefix of the module's.
    shapes = {
        name.removeprefix("transformer."): x.shape
        for name, x in module.named_parameters()
    }
    save_file(change(tiny["weights"](shapes)), folder / "model.safetensors")
    tiny["tokenizer"]().save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def losses_in(output):
    return [*map(float, re.findall(r"held-out loss (\S+)", output))]


@pytest.fixture
def finetune(capsys):
    def finetune(*options):
        main(["finetune", *map(str, options)])
        return capsys.readouterr().out

    return finetune


def held_out_chat(model):
    """transformers' loss and answer on the last chat, from labels made here."""
    chat = json.loads(CHATS.read_text().splitlines()[-1])["messages"]
    question, answer = (message["content"] for message in chat)
    tokenizer = tiny["tokenizer"]()
    prompt = tokenizer.encode(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n")
    answer = tokenizer.encode(f"{answer}<|end|>", add_special_tokens=False)
    labels = torch.tensor([[-100] * len(prompt) + answer])
    loss = model(torch.tensor([prompt + answer]), labels=labels).loss.item()
    sample = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=48)
    return loss, tokenizer.decode(sample[0, len(prompt) :], skip_special_tokens=True)


def in_16_bits(weights):
    return {k: x.astype(np.float16).astype(np.float32) for k, x in weights.items()}


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LONG_ROPE = {
    "pad_token_id": None,
    "tie_word_embeddings": False,
    # Short enough that every sequence here takes the long factors.
    "original_max_position_embeddings": 16,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [2.0, 3.0, 4.0, 5.0],
    },
}


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (LLAMA | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 9}, "int8"),
        (LLAMA | {"model_type": "phi3"} | LONG_ROPE, None),
        (LLAMA | {"model_type": "qwen3_moe"} | EXPERTS, None),
    ],
    ids=["gemma2", "phi3", "qwen3_moe"],
)
def test_peft_and_transformers_get_the_trained_model(
    config, format, finetune, tmp_path
):
    folder, out = write_model(tmp_path / "base", config, in_16_bits), tmp_path / "out"
    # The letter "a" ends an answer too.
    ends = [258, tiny["tokenizer"]().convert_tokens_to_ids("a")]
    settings = {"eos_token_id": ends, "repetition_penalty": 1.3, "temperature": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    options = ["--model", folder, "--chats", CHATS, "--out", out, "--merged", *SMALL]
    if format:
        options += ["--quantise", format]
    with quax.strict():
        output = finetune(*options, "--steps", 9)
    before, after = losses_in(output)
    assert after < before - 0.1 and "Base bit-identical: True" in output

    base = load(folder)
    for name, weight in base.named_parameters():
        if format and name.endswith("proj.weight"):
            stored = quax_lora.quantise({"weight": weight.data.numpy()}, format)
            weight.data = torch.tensor(np.array(quax.materialise(stored["weight"])))
    loss, sample = held_out_chat(base)
    assert before == pytest.approx(loss, abs=1e-3) and repr(sample) in output
    merged = transformers.AutoModelForCausalLM.from_pretrained(out / "merged")
    for model in families["load_with_peft"](base, out / "adapter"), merged:
        loss, sample = held_out_chat(model)
        assert after == pytest.approx(loss, abs=1e-3)
        assert repr(sample) in output.split("At step 9")[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "merged")
    assert tokenizer.chat_template == tiny["TEMPLATE"]


def stop_at_second_checkpoint(monkeypatch):
    """As if by Ctrl-C, with half of the file written."""
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            os.ftruncate(descriptor, 100)
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "os", types.SimpleNamespace(fsync=fsync))


def test_resuming_is_exact_and_devices_change_nothing(finetune, tmp_path, monkeypatch):
    options = ["--model", write_model(tmp_path / "base", GPT2), "--chats", CHATS]
    options += [*SMALL, "--batch", 3, "--steps", 6, "--out"]
    whole, parts, devices = (tmp_path / name for name in ("whole", "parts", "devices"))
    output = finetune(*options, whole, "--merged")
    stop_at_second_checkpoint(monkeypatch)
    with pytest.raises(SystemExit, match="add --resume"):
        finetune(*options, parts, "--save-every", 2)
    # A merged model from before is brought up to date, even without --merged.
    shutil.copytree(tmp_path / "base", parts / "merged")
    assert "At step 2" in finetune(*options, parts, "--resume")
    files = "checkpoint", "adapter/adapter_model", "merged/model"
    for file in (f"{name}.safetensors" for name in files):
        np.testing.assert_equal(load_file(parts / file), load_file(whole / file))

    program = "from quax_lora._finetune.command import main; main()"
    devices_and_flags = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    on_four = subprocess.check_output(
        [sys.executable, "-c", program, "finetune", *map(str, options), devices],
        env=os.environ | devices_and_flags,
        text=True,
    )
    assert "on 4 devices" in on_four
    assert losses_in(on_four) == pytest.approx(losses_in(output), abs=2e-3)
    assert_close(devices / "checkpoint.safetensors", whole / "checkpoint.safetensors")

    other_base = write_model(tmp_path / "other", GPT2, in_16_bits)
    other_chats = tmp_path / "chats.jsonl"
    other_chats.write_text(CHATS.read_text().replace("Paris", "Lyon"))
    for change, message in (
        (["--rank", 4], "rank 1, not 4"),
        (["--model", other_base], "other weights"),
        (["--chats", other_chats], "other chats"),
        (["--quantise"], "quantise None, not nf4"),
    ):
        with pytest.raises(SystemExit, match=f"made with {message}"):
            finetune(*options, parts, "--resume", *change)
    config = tmp_path / "base" / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"scale_attn_weights": False})
    )
    with pytest.raises(SystemExit, match="made with another config"):
        finetune(*options, parts, "--resume")
    (parts / "checkpoint.safetensors").write_bytes(b"Half of a file")
    with pytest.raises(SystemExit, match="damaged"):
        finetune(*options, parts, "--resume")


def test_two_runs_cannot_share_a_folder(finetune, tmp_path):
    with training.reserved(tmp_path), pytest.raises(SystemExit, match="Another run"):
        finetune("--out", tmp_path)


def test_model_saved_without_its_tokenizer(finetune, tmp_path):
    for model_type in "gpt2", "qwen2", "gemma2":
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(SystemExit, match="has no tokenizer"):
            finetune("--model", tmp_path)


def assert_close(path, wanted):
    found, wanted = load_file(path), load_file(wanted)
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-3)


def with_mask(weights):
    """GPT-2's checkpoint has tensors that transformers does not load."""
    return weights | {"h.0.attn.bias": np.tri(32, dtype=np.float32)[None, None]}


@pytest.mark.parametrize("name", ["gpt2_addd0e2", "llama_eba7bf3"])
def test_released_run_goes_on_as_it_would_have(name, finetune, tmp_path):
    if name.startswith("gpt2"):  # With enough layers that "h.10" sorts before "h.2".
        config = GPT2 | {"n_layer": 11, "n_embd": 4, "n_positions": 32}
        change, options = with_mask, ["--length", 16]
    else:
        config, change, options = LLAMA, dict, ["--chats", CHATS, "--quantise"]
    out = shutil.copytree(FIXTURES / name, tmp_path / "out")
    options += [*SMALL, "--out", out, "--resume", "--steps", 8, "--model"]
    with pytest.raises(SystemExit, match="made with other weights"):
        finetune(*options, write_model(tmp_path / "other", config, in_16_bits))
    finetune(*options, write_model(tmp_path / "base", config, change))
    assert_close(out / "checkpoint.safetensors", out / "step_8.safetensors")


def test_released_run_of_the_tiny_model_resumes(finetune, tmp_path):
    out = shutil.copytree(FIXTURES / "first_release", tmp_path / "out")
    options = "--rank", 1, "--length", 16, "--batch", 2, "--steps", 10
    output = finetune(*options, "--out", out, "--resume")
    # What that release printed at step 5, and when it went on to step 10 itself.
    assert losses_in(output) == pytest.approx([4.878, 4.294], abs=2e-3)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", "{", "Cannot read .*config.json"),
        ("config.json", {"model_type": "t5"}, "not a causal"),
        ("config.json", LLAMA | {"quantization_config": {"bits": 4}}, "already quant"),
        ("config.json", LLAMA | {"tie_word_embeddings": False}, "no lm_head.weight"),
        ("config.json", LLAMA | {"num_key_value_heads": 4}, "Cannot read the weights"),
        ("config.json", LLAMA | {"is_causal": False}, "depend on later tokens"),
        ("tokenizer.json", "{}", "Cannot read the tokenizer"),
        ("model.safetensors", "A pointer of Git LFS", "Cannot read the weights"),
    ],
)
def test_model_that_cannot_be_trained(file, content, message, finetune, tmp_path):
    folder = write_model(tmp_path / "base", LLAMA)
    (folder / file).write_text(
        content if isinstance(content, str) else json.dumps(content)
    )
    with pytest.raises(SystemExit, match=message):
        finetune("--model", folder)
