"""The fine-tuner's texts, batches and command line, and the demo."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import quax_lora
from quax_lora._finetune import text
from quax_lora._finetune.command import main
from quax_lora._finetune.task import Example, Task, batch_of

FIRST_RELEASE = Path(__file__).parent / "first_release"


def test_windows_do_not_reach_the_held_out_text(vocabulary):
    vocabulary = vocabulary()
    task = text.task(vocabulary, "a" * 179 + "b" * 20, 9, 50, None)
    assert [vocabulary.decode(x.tokens) for x in task.held_out] == ["b" * 10] * 2
    windows = [x for step in range(20) for x in task.examples_at(step)]
    assert {*"".join(vocabulary.decode(x.tokens) for x in windows)} == {"a"}
    assert {len(x.tokens) for x in windows} == {10}


def test_text_that_cannot_be_used(vocabulary, tmp_path):
    vocabulary = vocabulary()
    with pytest.raises(SystemExit, match="Cannot read"):
        text.read(tmp_path / "book.txt")
    with pytest.raises(SystemExit, match="has 11 tokens"):
        text.task(vocabulary, "Too short.", 16, 2, None)
    vocabulary.tokenizer.add_tokens(["<new>"])
    with pytest.raises(SystemExit, match="line 2: .* no embedding for .*'<new>'"):
        text.task(vocabulary, "One\nand a <new> word", 2, 2, None)
    with pytest.raises(SystemExit, match="--prompt: .* no embedding"):
        text.task(vocabulary, "Long enough.", 2, 2, "<new>")


def test_tokenizer_saved_with_truncation_and_padding(vocabulary):
    vocabulary = vocabulary()
    vocabulary.tokenizer.backend_tokenizer.enable_truncation(512)
    vocabulary.tokenizer.backend_tokenizer.enable_padding(length=64)
    for words in "Hi .", "word " * 200:
        assert len(vocabulary.encode(words, add_special_tokens=False)) == len(words)


@pytest.mark.parametrize("seed", range(5))
def test_batch_has_each_counted_token_once(seed):
    rng = np.random.default_rng(seed)
    examples = [
        Example(
            rng.integers(1, 999, size), np.arange(size) >= size - rng.integers(1, 9)
        )
        for size in rng.integers(10, 200, 3)
    ]
    batch = batch_of(Task(None, [], 300, 8, 2, [], {}), examples, rows=4)
    assert batch.inputs.shape[1] in (127, 255) and batch.targets.shape == (4, 32)
    assert not batch.counted[3].any()
    for row, (tokens, counted) in enumerate(examples):
        chosen = batch.counted[row]
        assert [*batch.positions[chosen] + 1] == [*np.flatnonzero(counted)]
        assert [*batch.targets[row, chosen]] == [*tokens[counted]]
        assert [*batch.inputs[row, : len(tokens) - 1]] == [*tokens[:-1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--chats", "a.jsonl"], "needs a --model"),
        (["--merged"], "need --out"),
        (["--model", ""], "--model is empty"),
        (["--prompt", "caf\udce9"], "invalid utf8"),
        (["--steps", "0"], "1 or more"),
        (["--learning-rate", "0"], "above 0"),
        (["--learning-rate", "nan"], "above 0"),
        (["--out", str(FIRST_RELEASE)], "holds a run"),
        (["--out", str(FIRST_RELEASE / "none"), "--resume"], "leave out --resume"),
    ],
)
def test_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["finetune", *options])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["adapter", "merged"])
def test_files_of_another_program_are_not_written_over(name, tmp_path, capsys):
    (tmp_path / name).mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(["finetune", "--out", str(tmp_path)])
    assert f"{name} exists already" in capsys.readouterr().err


def test_without_torch(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit, match="0"):
        main(["finetune", "--help"])
    assert "--chats" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"needs torch.*\n.*pip install .*\[torch"):
        main(["finetune"])


@pytest.mark.sweep
def test_demo(repository):
    program = [sys.executable, repository / "docs/examples/finetune.py"]
    output = subprocess.check_output(program, text=True)
    before, after = map(float, re.findall(r"held-out loss ([\d.]+)", output))
    assert after < 0.3 * before and "Base bit-identical: True" in output
    done = subprocess.run([*program, "--model", "gpt2"], capture_output=True, text=True)
    assert done.returncode and "quax-lora finetune" in done.stderr


def test_adapter_of_the_first_release_opens(repository):
    init = runpy.run_path(repository / "docs/examples/gpt2.py")["init"]
    config = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2}
    base = init(config, np.random.default_rng(0))
    model = quax_lora.load_adapter(base, FIRST_RELEASE / "adapter")
    factors = jax.tree.leaves(quax_lora.partition(model)[0])
    stored = load_file(FIRST_RELEASE / "checkpoint.safetensors")
    np.testing.assert_equal(
        [*map(np.array, factors)], [stored[str(i)] for i in range(16)]
    )
