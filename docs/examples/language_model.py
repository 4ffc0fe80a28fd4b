"""A language model, and a text to train it on. Nothing here knows of Quax."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpt2
import model_folder
import numpy as np
import sampling


class LanguageModel(NamedTuple):
    params: dict
    forward: Callable  # (params, tokens) -> logits
    encode: Callable
    decode: Callable
    layout: str  # Whether the matrices are (in, out) or (out, in).
    context: int  # The longest sequence that it takes.
    config: dict | None = None
    tokenizer: Any = None  # transformers' tokenizer, for a pretrained model.
    folder: Path | None = None  # Where a pretrained model's files are.


def tiny(store=lambda name, x: x):
    """An untrained GPT-2 over bytes. `store` is as in `pretrained`."""
    config = {
        "model_type": "gpt2",
        "vocab_size": 256,
        "n_positions": 64,
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    params = gpt2.init(config, np.random.default_rng(0))
    return LanguageModel(
        {name: store(name, x) for name, x in params.items()},
        functools.partial(gpt2.forward, config=config),
        lambda text: list(text.encode()),
        lambda tokens: bytes(tokens).decode(errors="replace"),
        gpt2.LAYOUT,
        config["n_positions"],
        config,
    )


def pretrained(name, store=lambda name, x: x):
    """A GPT-2, Llama or Qwen from a folder or from Hugging Face, in float32.

    `store` is given each tensor as it is read, with its name, and returns what to keep
    of it. If that is smaller, the whole model is never in memory in float32.
    """
    # The small files come first, so that a model is refused before its weights come.
    folder = model_folder.fetch(name, model_folder.SMALL_FILES)
    family, config = model_folder.read_config(folder)
    tokenizer = model_folder.read_tokenizer(folder)
    folder = model_folder.fetch(name, model_folder.SMALL_FILES + model_folder.WEIGHTS)

    def encode(text, **options):
        tokens = tokenizer.encode(text, verbose=False, **options)
        # JAX would look up the embedding's last row for it, and raise no error.
        if (largest := max(tokens, default=0)) >= config["vocab_size"]:
            sys.exit(
                f"{name} has no embedding for {tokenizer.decode(largest)!r}, which is "
                f"token {largest}. Take it out of the data, or use the model's own "
                "tokenizer."
            )
        return tokens

    return LanguageModel(
        model_folder.read_weights(folder, family.shapes(config), store),
        functools.partial(family.forward, config=config),
        encode,
        functools.partial(tokenizer.decode, skip_special_tokens=True),
        family.LAYOUT,
        config.get("n_positions") or config["max_position_embeddings"],
        config,
        tokenizer,
        folder,
    )


def read_text(path):
    """A text file's contents, or with no file, a few hundred made-up sentences."""
    if path is None:
        words = ["the red", "the old", "a shy"], ["fox", "owl"], ["sings.", "sleeps."]
        rng = np.random.default_rng(0)
        return " ".join(rng.choice(part) for _ in range(400) for part in words)
    try:
        data = Path(path).read_bytes()
        is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error}")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = before.count("\n") + 1
        sys.exit(f"Cannot read {path}, line {line}: {error}. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split(tokens, length):
    """Tokens to train on, and up to 8 windows from the last tenth to hold out."""
    count = min(8, max(1, len(tokens) // 10 // (length + 1)))
    held = count * (length + 1)
    if len(tokens) <= held + length:
        sys.exit(
            f"The text has {len(tokens)} tokens, and needs over {held + length}. Give "
            "a longer one, or a smaller --length."
        )
    return np.array(tokens[:-held]), np.array(tokens[-held:]).reshape(count, -1)


def batch(tokens, step, size, length):
    """Random windows that depend on the step alone, so that a run can resume."""
    starts = np.random.default_rng(step).integers(len(tokens) - length, size=size)
    return tokens[starts[:, None] + np.arange(length + 1)]


def sample(lm, params, prompt, count=24, transform=None):
    """Continue the prompt with the likeliest token at each step."""
    tokens = lm.encode(prompt)[-max(1, lm.context - count) :]
    return lm.decode(tokens + sampling.generate(lm, params, tokens, count, transform))
