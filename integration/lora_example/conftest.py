import importlib
import re
import types
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent


@pytest.fixture
def example(repository, monkeypatch):
    """The example's modules, and `tiny_models`."""
    monkeypatch.syspath_prepend(repository / "docs/examples")
    monkeypatch.syspath_prepend(FIXTURES)
    names = "chats", "finetune", "language_model", "sampling", "tiny_models"
    return types.SimpleNamespace(**{x: importlib.import_module(x) for x in names})


@pytest.fixture
def finetune(example, capsys):
    """Runs the program, and returns what it printed and the held-out losses in that."""

    def finetune(*options):
        options = ["--length", "16", "--batch", "2", *map(str, options)]
        example.finetune.main(example.finetune.parse_arguments(options))
        text = capsys.readouterr().out
        losses = [*map(float, re.findall(r"held-out loss (\S+)", text))]
        return text, losses

    return finetune


@pytest.fixture
def write_model(example, tmp_path):
    def write_model(name="llama", **options):
        config = example.tiny_models.CONFIGS[name]
        return example.tiny_models.write(tmp_path / "model", config, **options)

    return write_model
