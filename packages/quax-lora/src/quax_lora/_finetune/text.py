"""A text file, as windows of tokens to train on."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

from .task import Example, NoEmbedding, Task, Vocabulary


def read(path: Path | None) -> str:
    """A text file's contents, or with no file, a few hundred made-up sentences."""
    if path is None:
        words = ["the red", "the old", "a shy"], ["fox", "owl"], ["sings.", "sleeps."]
        rng = np.random.default_rng(0)
        return " ".join(rng.choice(part) for _ in range(400) for part in words)
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error}")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = before.count("\n") + 1
        sys.exit(f"Cannot read {path}, line {line}: {error}. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def task(
    vocabulary: Vocabulary, text: str, length: int, size: int, prompt: str | None
) -> Task:
    """Random windows, `size` to a step, and up to 8 from the last tenth to hold out."""
    try:
        tokens = np.array(vocabulary.encode(text, add_special_tokens=True), np.int64)
    except NoEmbedding as error:
        line = text.partition(error.args[0])[0].count("\n") + 1
        sys.exit(f"--text, line {line}: {error}.")
    count = min(8, max(1, len(tokens) // 10 // (length + 1)))
    held = count * (length + 1)
    if len(tokens) <= held + length:
        sys.exit(
            f"The text has {len(tokens)} tokens, and needs over {held + length}. Give "
            "a longer one, or a smaller --length."
        )
    train, held_out = tokens[:-held], tokens[-held:].reshape(count, -1)
    counted = np.arange(length + 1) > 0

    def examples_at(step: int) -> list[Example]:
        starts = np.random.default_rng(step).integers(len(train) - length, size=size)
        return [Example(train[i : i + length + 1], counted) for i in starts]

    prompt = prompt or vocabulary.decode(held_out[0, :8].tolist())
    try:
        opening = vocabulary.encode(prompt, add_special_tokens=True)
    except NoEmbedding as error:
        sys.exit(f"--prompt: {error}.")
    return Task(
        examples_at,
        [Example(window, counted) for window in held_out],
        longest=length + 1,
        most_counted=length,
        first_counted=1,
        prompt=opening or held_out[0, :8].tolist(),
        identity={"text": zlib.crc32(train.tobytes())},
    )
