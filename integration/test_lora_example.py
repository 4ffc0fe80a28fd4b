"""The fine-tuning example, on its tiny model."""

import re
import runpy

import numpy as np
import pytest
from safetensors.numpy import load_file


@pytest.fixture
def finetune(repository, monkeypatch, capsys):
    monkeypatch.syspath_prepend(repository / "docs/examples")
    program = runpy.run_path(repository / "docs/examples/finetune.py")

    def finetune(*options):
        options = [*map(str, options), "--length", "16", "--batch", "2"]
        program["main"](program["parse_arguments"](options))
        return capsys.readouterr().out

    return finetune


def test_resumed_run_matches_an_uninterrupted_one(finetune, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    output = finetune("--steps", 20, "--out", first, "--merged")
    before, after = map(float, re.findall(r"held-out loss (\S+)", output))
    assert after < 0.7 * before and "Base bit-identical: True" in output
    assert "h.0.attn.c_attn.weight" in load_file(first / "merged/model.safetensors")

    finetune("--steps", 7, "--out", second)
    assert "At step 7" in finetune("--steps", 20, "--out", second, "--resume")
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
