"""The fine-tuning example's runs on a text, with its tiny model."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import quax_lora

FIXTURES = Path(__file__).parent


@pytest.mark.sweep
def test_resumed_run_matches_an_uninterrupted_one(finetune, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    output, (before, after) = finetune("--steps", 20, "--out", first, "--merged")
    assert after < 0.7 * before and "Base bit-identical: True" in output
    assert "h.0.attn.c_attn.weight" in load_file(first / "merged/model.safetensors")

    finetune("--steps", 7, "--out", second)
    assert "At step 7" in finetune("--steps", 20, "--out", second, "--resume")[0]
    for file in "checkpoint.safetensors", "adapter/adapter_model.safetensors":
        np.testing.assert_equal(load_file(second / file), load_file(first / file))

    with pytest.raises(SystemExit, match="made with rank 8, not 4"):
        finetune("--out", second, "--resume", "--rank", 4)
    with pytest.raises(SystemExit, match="2"):
        finetune("--out", second)


def test_text_that_cannot_be_used(finetune, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read"):
        finetune("--text", tmp_path / "book.txt")
    (tmp_path / "book.txt").write_text("Too short.")
    with pytest.raises(SystemExit, match="has 10 tokens"):
        finetune("--text", tmp_path / "book.txt")


def test_run_of_the_first_release_resumes(example, finetune, tmp_path):
    out = shutil.copytree(FIXTURES / "first_release", tmp_path / "run")
    _, losses = finetune("--rank", 1, "--steps", 10, "--out", out, "--resume")
    # What that release printed at step 5, and when it went on to step 10 itself.
    assert losses == pytest.approx([4.878, 4.294], abs=2e-3)
    with pytest.raises(SystemExit, match="made with quantise None, not nf4"):
        shutil.copytree(FIXTURES / "first_release", out, dirs_exist_ok=True)
        finetune("--rank", 1, "--out", out, "--resume", "--quantise")

    lm = example.language_model.tiny()
    model = quax_lora.load_adapter(lm.params, out / "adapter")
    factors = jax.tree.leaves(quax_lora.partition(model)[0])
    stored = load_file(out / "checkpoint.safetensors")
    np.testing.assert_equal(
        [*map(np.array, factors)], [stored[str(i)] for i in range(16)]
    )
