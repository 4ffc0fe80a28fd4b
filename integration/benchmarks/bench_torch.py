"""A LoRA training step of five real models through `from_torch`, against PEFT.

Both sides train rank 8 on the same linear layers, in float32, with AdamW and no
dropout, from the same adapter on the same batch. Each runs in a process of its own,
which gives its peak memory, and they take turns. Then PEFT loads our trained adapter.

This needs torch, so run it with `python noxfile.py -s bench-torch`.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import resource
import sys
import tempfile
import time

import numpy as np

_random = np.random.default_rng(0)
_tokens = lambda *shape: _random.integers(1000, 20000, shape)
_text = {"input_ids": _tokens(4, 128), "attention_mask": np.ones((4, 128), int)}
_chat = _tokens(4, 128)

# The name on the Hub, the class, a batch, and the target for the ratio of times.
MODELS = {
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        {"input_ids": _chat, "labels": _chat},
        0.9,
    ),
    "distilbert": (
        "distilbert/distilbert-base-uncased",
        "AutoModelForSequenceClassification",
        _text | {"labels": np.arange(4) % 2},
        0.9,
    ),
    "t5": (
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        _text | {"labels": _tokens(4, 32)},
        0.9,
    ),
    "vit": (
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        {
            "pixel_values": _random.standard_normal((4, 3, 224, 224), np.float32),
            "labels": np.arange(4),
        },
        1.1,
    ),
    "whisper": (
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        {
            "input_features": _random.standard_normal((2, 80, 3000), np.float32),
            "labels": _tokens(2, 32),
        },
        1.1,
    ),
}
RATE = 1e-4


def load(name):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)  # DistilBERT gets a new head.
    path, cls, *_ = MODELS[name]
    return getattr(transformers, cls).from_pretrained(path, dtype=torch.float32)


class Ours:
    def __init__(self, name, folder):
        import jax
        import optax

        import quax_lora
        from quax_lora.torch import from_torch

        params, apply = from_torch(load(name))
        key, optimizer = jax.random.key(0), optax.adamw(RATE, weight_decay=0)
        model = quax_lora.loraify(params, rank=8, key=key, targets="all-linear")
        self.name, self.folder, self.batch = name, folder, MODELS[name][2]
        self.trainable, self.frozen = quax_lora.partition(model)
        self.state = optimizer.init(self.trainable)
        self.save()

        def loss(trainable, frozen, batch):
            return apply(quax_lora.combine(trainable, frozen), **batch)["loss"]

        def step(trainable, state, frozen, batch):
            value, grads = jax.value_and_grad(loss)(trainable, frozen, batch)
            updates, state = optimizer.update(grads, state, trainable)
            return optax.apply_updates(trainable, updates), state, value

        self.compiled = jax.jit(step, donate_argnums=(0, 1))
        self.run = jax.jit(lambda model, batch: apply(model, **batch)["logits"])

    def model(self):
        import quax_lora

        return quax_lora.combine(self.trainable, self.frozen)

    def save(self):
        import quax_lora

        quax_lora.save_adapter(
            self.model(), self.folder, base_model=MODELS[self.name][0]
        )

    def step(self):
        arguments = self.trainable, self.state, self.frozen, self.batch
        self.trainable, self.state, value = self.compiled(*arguments)
        return float(value)

    def logits(self):
        self.save()
        return np.asarray(self.run(self.model(), self.batch))


class Pefts:
    def __init__(self, name, folder):
        import peft
        import torch

        self.name, self.folder = name, folder
        self.batch = {k: torch.tensor(x) for k, x in MODELS[name][2].items()}
        self.model = peft.PeftModel.from_pretrained(
            load(name), folder, is_trainable=True
        ).eval()
        self.model.config.use_cache = False
        trainable = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, RATE, weight_decay=0)

    def step(self):
        loss = self.model(**self.batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def logits(self):
        """With the adapter that is in the folder now."""
        import peft

        model = peft.PeftModel.from_pretrained(load(self.name), self.folder)
        return model(**self.batch).logits.numpy()


# Each of the next four functions runs in a side's own process.


def start(cls, *arguments):
    global side
    side = cls(*arguments)


def timed_step():
    before = time.perf_counter(), time.process_time()
    loss = side.step()
    return loss, time.perf_counter() - before[0], time.process_time() - before[1]


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def logits():
    return side.logits()


def bench(name, rounds):
    from timing import report  # It imports JAX, which PEFT's process must not.

    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sides = []
        for cls in Ours, Pefts:
            sides.append(concurrent.futures.ProcessPoolExecutor(1, spawn))
            stack.enter_context(sides[-1]).submit(start, cls, name, folder).result()
        both = lambda fn: [side.submit(fn).result() for side in sides]
        steps = np.array([both(timed_step) for _ in range(rounds + 1)])
        memory, (ours, theirs) = both(peak_memory), both(logits)

    losses, (_, wall, cpu) = steps[..., 0], steps[1:].min(0).T
    np.testing.assert_allclose(*losses[:3].T, rtol=2e-3)
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    assert error < 1e-3, error
    print(
        f"{name}: loss {losses[0, 0]:.3f} to {losses[-1, 0]:.3f} ({losses[-1, 1]:.3f} "
        f"in PEFT); PEFT gives our adapter's logits to {error:.0e} of the largest"
    )
    for label, (x, y), target, unit in (
        ("time", wall, MODELS[name][3], "s"),
        ("CPU time", cpu, None, "s"),
        ("peak memory", np.divide(memory, 1e9), 1, "GB"),
    ):
        report(f"{label} / PEFT's", x / y, target, f"{x:.2f} vs {y:.2f} {unit}")
    print(f"  the first step, which compiles, takes {steps[0, 0, 1]:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS, help="run one model")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    for name in [args.only] if args.only else MODELS:
        bench(name, args.rounds)
