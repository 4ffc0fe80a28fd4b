"""A LoRA training step of distilgpt2's size, against hand-written JAX and PEFT.

The step has rank 8 on 24 matrices, 2 x 64 tokens and adamw. The weights are random.
Quantised bases are also measured on a model of two layers that is mostly its head.
"""

import argparse
import functools
import gc
import runpy
import subprocess
import tempfile
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import race, report

import quax
import quax_lora

ROOT = Path(__file__).parents[2]
GPT2 = runpy.run_path(ROOT / "docs/examples/gpt2.py")
CONFIG = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 6,
    "layer_norm_epsilon": 1e-5,
}
# The head has the shape of Qwen3-0.6B's.
LARGE_HEAD = CONFIG | {"vocab_size": 151936, "n_embd": 1024, "n_head": 16, "n_layer": 2}
TOKENS = np.random.default_rng(0).integers(50257, size=(2, 65), dtype=np.int32)
ADAMW = optax.adamw(1e-4)


class HandWritten(NamedTuple):
    """What a model's author would write in place of `x @ w`."""

    w: jax.Array
    a: jax.Array
    b: jax.Array

    def __rmatmul__(self, x):
        return x @ self.w + (2.0 * (x @ self.a)) @ self.b


def loss(params, tokens, config, wrap_block):
    logits = GPT2["forward"](params, tokens[:, :-1], config, wrap_block)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class Step:
    """One compiled training step, which donates its parameters and state."""

    def __init__(self, loss, optimizer, params, frozen):
        def step(params, state, frozen, tokens):
            value, grads = jax.value_and_grad(loss)(params, frozen, tokens)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, value

        self.params = jax.tree.map(jnp.copy, params)
        self.state, self.frozen = optimizer.init(params), frozen
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*self.arguments())
        self.compiled = lowered.compile()
        self.flops = self.compiled.cost_analysis()["flops"]
        self.temporaries = self.compiled.memory_analysis().temp_size_in_bytes

    def arguments(self):
        return self.params, self.state, self.frozen, TOKENS

    def __call__(self):
        self.params, self.state, value = self.compiled(*self.arguments())
        return value


def make_model(config):
    return quax_lora.loraify(
        GPT2["init"](config, np.random.default_rng(0)),
        rank=8,
        alpha=16,
        targets="all-linear",
        layout="in_out",
        key=jax.random.key(0),
    )


def make_step(way, model, wrap_block=lambda block: block, config=CONFIG):
    plain = functools.partial(loss, config=config, wrap_block=wrap_block)
    quaxified = quax.quaxify(plain)
    trainable, frozen = quax_lora.partition(model)
    if way == "freeze":
        whole = lambda model, _, tokens: quaxified(model, tokens)
        return Step(whole, quax_lora.freeze(ADAMW), model, None)
    if way == "partition":
        joined = lambda t, frozen, x: quaxified(quax_lora.combine(t, frozen), x)
        return Step(joined, ADAMW, trainable, frozen)

    def by_hand(factors, frozen, tokens):
        adapted = {k: HandWritten(frozen[k], *pair) for k, pair in factors.items()}
        return plain(frozen | adapted, tokens)

    factors = {k: (w.a, w.b) for k, w in trainable.items() if w is not None}
    return Step(by_hand, ADAMW, factors, frozen)


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def compare(label, ours, theirs, target=None, unit=(1e6, "MB")):
    note = f"{ours / unit[0]:.1f} vs {theirs / unit[0]:.1f} {unit[1]}"
    report(label, ours / theirs, target, note)


def bench_step(model, args):
    steps = {way: make_step(way, model) for way in ("hand", "partition", "freeze")}
    losses = [[step() for _ in range(2)] for step in steps.values()]
    np.testing.assert_allclose(losses, [losses[0]] * 3, rtol=1e-5)
    times, hand = race(steps, rounds=args.rounds), steps["hand"]
    for way in "partition", "freeze":
        step = steps[way]
        compare(f"{way}: time", times[way], times["hand"], 1.03, (1e-3, "ms"))
        compare(f"{way}: FLOPs", step.flops, hand.flops, 1.01, (1e9, "GFLOP"))
        compare(f"{way}: temporaries", step.temporaries, hand.temporaries, 1.05)
        compare(f"{way}: optimiser state", nbytes(step.state), nbytes(hand.state), 1)


def bench_checkpoint(model, args):
    hand = make_step("hand", model, jax.checkpoint)
    for way in "partition", "freeze":
        step = make_step(way, model, jax.checkpoint)
        label = f"{way}: temporaries with a checkpoint per block"
        compare(label, step.temporaries, hand.temporaries, 1.05)


def bench_quantised(model, args, config=CONFIG):
    base = quax_lora.unload(model)
    steps = {"float32": make_step("partition", model, config=config)}
    for format, target, in_all in ("int8", 0.27, 0.55), ("nf4", 0.15, 0.45):
        quantised = quax_lora.quantise(model, format, targets=".*")
        steps[format] = step = make_step("partition", quantised, config=config)
        decoded = quax_lora.merge(step.frozen)
        error = optax.tree.norm(optax.tree.sub(decoded, base)) / optax.tree.norm(
            {name: x for name, x in base.items() if x.ndim > 1}
        )
        compare(f"{format} / float32: base", nbytes(step.frozen), nbytes(base), target)
        report(f"{format}: norm of the error / norm of the weights", float(error))
        totals = [
            nbytes(step.frozen) + step.temporaries for step in (step, steps["float32"])
        ]
        compare(f"{format} / float32: base and temporaries", *totals, in_all)
    times = race(steps, rounds=max(1, args.rounds // 4))
    for format in "int8", "nf4":
        pair = times[format], times["float32"]
        compare(f"{format} / float32: time", *pair, unit=(1e-3, "ms"))


def bench_large_head(_, args):
    print("The same step on two layers and a head of 151,936 x 1,024")
    bench_quantised(make_model(LARGE_HEAD), args, LARGE_HEAD)


def bench_peft(model, args):
    if args.peft_python is None:
        print("  PEFT is not timed: pass --peft-python.")
        return
    command = [args.peft_python, ROOT / "integration/peft/step_server.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as peft:

        def peft_step():
            print(file=peft.stdin, flush=True)
            return float(peft.stdout.readline())

        steps = {"quax": make_step("partition", model), "peft": peft_step}
        times = race(steps, rounds=args.rounds)
    compare(
        "PEFT on torch / partition: time",
        times["peft"],
        times["quax"],
        unit=(1e-3, "ms"),
    )


def bench_loop(_, args):
    """Memory over 1,000 steps that call `combine` outside `jit`."""
    gc.collect()
    others = nbytes(jax.live_arrays())
    base = {f"{i}.weight": jnp.full((64, 64), 0.01 * i) for i in range(4)}
    model = quax_lora.loraify(base, rank=8, key=jax.random.key(0))
    trainable, frozen = quax_lora.partition(model)
    total = lambda m: sum(jnp.sum(jnp.tanh(w @ jnp.ones(64))) for w in m.values())
    evaluate = jax.jit(quax.quaxify(total))
    move = jax.jit(lambda t: jax.tree.map(lambda x: 0.999 * x, t))
    held = []
    tracemalloc.start()
    for steps in 100, 1000:
        for _ in range(steps):
            trainable = move(trainable)
            evaluate(quax_lora.combine(trainable, frozen)).block_until_ready()
        gc.collect()
        arrays = nbytes(jax.live_arrays()) - others
        held.append((arrays, tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    for label, before, after in zip(("arrays", "Python objects"), *held):
        compare(f"{label}, 1,000 steps later", after, before, 1.05, (1e3, "kB"))


def bench_patterns(_, args):
    """Loading an adapter whose every module has a key in `alpha_pattern`."""
    with tempfile.TemporaryDirectory() as scratch:
        loads = {}
        for count in 250, 1000:
            names = [f"model.layers.{i}.q_proj" for i in range(count)]
            base = {f"{name}.weight": jnp.ones((8, 8)) for name in names}
            alphas = {name: i + 1 for i, name in enumerate(names)}
            key, folder = jax.random.key(0), Path(scratch, str(count))
            model = quax_lora.loraify(base, rank=2, key=key, alpha_pattern=alphas)
            quax_lora.save_adapter(model, folder)
            loads[count] = functools.partial(quax_lora.load_adapter, base, folder)
        times = race(loads, rounds=5)
    pair = times[1000] / 1000, times[250] / 250
    compare("load per module, of 1,000 / of 250", *pair, 1.25, (1e-6, "us"))


PARTS = {
    "step": bench_step,
    "checkpoint": bench_checkpoint,
    "quantised": bench_quantised,
    "peft": bench_peft,
    "large-head": bench_large_head,
    "loop": bench_loop,
    "patterns": bench_patterns,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft-python", help="a Python that has peft and torch")
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    model = make_model(CONFIG)
    print(f"LoRA step on distilgpt2's shapes / hand-written JAX {jax.__version__}")
    for name in [args.only] if args.only else PARTS:
        PARTS[name](model, args)


if __name__ == "__main__":
    main()
