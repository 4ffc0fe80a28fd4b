import runpy
from pathlib import Path

import pytest


@pytest.fixture
def vocabulary():
    """Makes a vocabulary with a token for each byte, and a given chat template."""
    from quax_lora._finetune.task import Vocabulary

    tiny_models = runpy.run_path(Path(__file__).with_name("tiny_models.py"))
    return lambda template=None: Vocabulary(
        tiny_models["tokenizer"](template), tiny_models["VOCABULARY"]
    )
