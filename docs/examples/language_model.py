"""Loading a language model and a text, and sampling. Nothing here knows of Quax."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import llama
import numpy as np
from safetensors.flax import load_file


class LanguageModel(NamedTuple):
    params: dict
    forward: Callable  # (params, tokens) -> logits
    encode: Callable
    decode: Callable
    layout: str  # Whether the matrices are (in, out) or (out, in).
    context: int  # The longest sequence that it takes.


def tiny():
    """An untrained GPT-2 over bytes."""
    config = {
        "vocab_size": 256,
        "n_positions": 64,
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
    }
    return LanguageModel(
        gpt2.init(config, np.random.default_rng(0)),
        functools.partial(gpt2.forward, config=config),
        lambda text: list(text.encode()),
        lambda tokens: bytes(tokens).decode(errors="replace"),
        "in_out",
        config["n_positions"],
    )


def pretrained(name):
    """A GPT-2 or Llama from a folder or from Hugging Face, in float32."""
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    files = ["config.json", "tokenizer.json", "model*.safetensors"]
    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=files))
    if missing := [file for file in files if not any(folder.glob(file))]:
        sys.exit(f"{name} has no {' and no '.join(missing)}.")
    config = json.loads((folder / "config.json").read_bytes())
    families = {"gpt2": (gpt2, "in_out"), "llama": (llama, "out_in")}
    if config.get("model_type") not in families:
        sys.exit(f"{name} is a {config.get('model_type')}, not one of {[*families]}.")
    family, layout = families[config["model_type"]]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # Needed from tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    params = {
        key: x.astype(jnp.float32)
        for file in folder.glob("model*.safetensors")
        for key, x in load_file(file).items()
    }
    return LanguageModel(
        params,
        functools.partial(family.forward, config=config),
        lambda text: tokenizer.encode(text).ids,
        tokenizer.decode,
        layout,
        config.get("n_positions") or config["max_position_embeddings"],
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
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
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


def sample(lm, params, prompt, count=24):
    """Continue the prompt with the likeliest token at each step."""
    tokens = lm.encode(prompt)[-(lm.context - count) :]
    width = len(tokens) + count

    @jax.jit
    def likeliest(params, padded, position):
        return lm.forward(params, padded[None])[0, position].argmax()

    while len(tokens) < width:
        padded = np.pad(tokens, (0, width - len(tokens)))
        tokens.append(int(likeliest(params, padded, len(tokens) - 1)))
    return lm.decode(tokens)
