"""Teach a tiny GPT-2 some made-up sentences, with LoRA and optax.

The model, in gpt2.py, is ordinary JAX and knows nothing of LoRA. To fine-tune a model
from the Hugging Face Hub on your own data, use the command `quax-lora finetune`.
"""

import sys

import gpt2
import jax
import numpy as np
import optax

import quax
import quax_lora

CONFIG = {
    "vocab_size": 256,  # A token is a byte.
    "n_positions": 64,
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 2,
    "layer_norm_epsilon": 1e-5,
}
WORDS = ["the red", "the old", "a shy"], ["fox", "owl"], ["sings.", "sleeps."]
OPTIMIZER = optax.adamw(1e-2)


def sentences(rng, rows):
    """Each row is the first 64 bytes of a new text."""
    text = lambda: " ".join(rng.choice(part) for _ in range(5) for part in WORDS)
    return np.array([list(text().encode()[:64]) for _ in range(rows)])


@jax.jit
def logits(trainable, frozen, tokens):
    model = quax_lora.combine(trainable, frozen)
    return quax.quaxify(lambda params: gpt2.forward(params, tokens, CONFIG))(model)


def loss(trainable, frozen, tokens):
    guesses, targets = logits(trainable, frozen, tokens)[:, :-1], tokens[:, 1:]
    return optax.softmax_cross_entropy_with_integer_labels(guesses, targets).mean()


@jax.jit
def step(trainable, state, frozen, tokens):
    grads = jax.grad(loss)(trainable, frozen, tokens)
    updates, state = OPTIMIZER.update(grads, state, trainable)
    return optax.apply_updates(trainable, updates), state


def show(label, trainable, frozen, held_out):
    """Print the loss, and continue a text with the likeliest byte at each step."""
    tokens = held_out.copy()
    for i in range(8, 32):
        tokens[:, i] = logits(trainable, frozen, tokens)[:, i - 1].argmax(-1)
    sample = tokens[0, :32].astype(np.uint8).tobytes().decode("latin-1")
    print(f"{label}: held-out loss {loss(trainable, frozen, held_out):.3f}, {sample!a}")


def main():
    rng = np.random.default_rng(0)
    base = gpt2.init(CONFIG, rng)
    model = quax_lora.loraify(
        base, rank=8, alpha=16, targets="all-linear", key=jax.random.key(0)
    )
    trainable, frozen = quax_lora.partition(model)
    state, held_out = OPTIMIZER.init(trainable), sentences(rng, 4)

    show("Before", trainable, frozen, held_out)
    with quax.strict():  # Raises if an adapted weight is ever formed.
        for _ in range(150):
            trainable, state = step(trainable, state, frozen, sentences(rng, 4))
    show("After", trainable, frozen, held_out)

    model = quax_lora.combine(trainable, frozen)
    counts, after = quax_lora.summary(model), quax_lora.unload(model)
    state_size = sum(x.size for x in jax.tree.leaves(state))
    print(f"Trained {counts.trainable:,} values on a base of {counts.frozen:,}.")
    print(f"Optimiser state: {state_size:,} values. No adapted weight was formed.")
    is_same = all(np.array_equal(after[name], base[name]) for name in base)
    print(f"Base bit-identical: {is_same}")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit("This example takes no options. Give them to `quax-lora finetune`.")
    main()
