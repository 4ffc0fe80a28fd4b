"""Fine-tune a language model with LoRA and optax.

python finetune.py
python finetune.py --model distilbert/distilgpt2 --text book.txt --out run
python finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --chats a.jsonl --out run

The models, in gpt2.py and llama.py, are ordinary JAX.
"""

import argparse
import functools
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import chats
import checkpoints
import jax
import language_model
import model_folder
import numpy as np
import optax
from tqdm import tqdm

import quax
import quax_lora

# NF4 is too coarse for the head, and an embedding is often the head too.
NOT_QUANTISED = "wte.weight", "wpe.weight", "embed_tokens.weight", "lm_head.weight"


def main(args):
    # Read before the model, so that a bad file is named before any download.
    source = (
        chats.read(args.chats) if args.chats else language_model.read_text(args.text)
    )
    store = functools.partial(stored, format=args.quantise)
    if args.model:
        lm = language_model.pretrained(args.model, store)
    else:
        lm = language_model.tiny(store)
    length = min(args.length, lm.context)
    task = (chat_task if args.chats else text_task)(lm, source, length, args)
    base_checksum = checksum(lm.params)

    model = quax_lora.loraify(
        lm.params,
        rank=args.rank,
        alpha=2 * args.rank,
        targets="all-linear",
        layout=lm.layout,
        key=jax.random.key(0),
    )
    trainable, frozen = quax_lora.partition(model)
    optimizer = optax.adamw(args.learning_rate or (5e-4 if args.model else 1e-2))
    state = optimizer.init(trainable)

    @jax.jit
    def loss(trainable, frozen, tokens, counted):
        model = quax_lora.combine(trainable, frozen)
        logits = quax.quaxify(lm.forward)(model, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=counted[:, 1:])

    @jax.jit
    def step(trainable, state, frozen, batch):
        value, grads = jax.value_and_grad(loss)(trainable, frozen, *batch)
        updates, state = optimizer.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, value

    def show(label, trainable):
        losses = [loss(trainable, frozen, *batch) for batch in task.held_out]
        sizes = [counted[:, 1:].sum() for _, counted in task.held_out]
        print(f"{label}: held-out loss {np.average(losses, weights=sizes):.3f}")
        print(f"  {task.sample(quax_lora.combine(trainable, frozen))!r}", flush=True)

    # What a resumed run must share with the first.
    options = "rank", "batch", "learning_rate", "quantise"
    settings = {name: vars(args)[name] for name in options}
    settings |= {"base": base_checksum, **task.settings, "length": length}
    start = 0
    if args.resume:
        (trainable, state), start = checkpoints.restore(
            args.checkpoint, (trainable, state), settings
        )
    show(f"At step {start}", trainable)

    progress = tqdm(range(start, args.steps), "Training", args.steps, initial=start)
    for i in progress:
        with quax.strict():  # Raises if an adapted weight is ever formed.
            trainable, state, value = step(trainable, state, frozen, task.batch(i))
        if not np.isfinite(value):
            sys.exit(f"The loss is {value} at step {i + 1}. Lower --learning-rate.")
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
        if args.out and ((i + 1) % args.save_every == 0 or i + 1 == args.steps):
            checkpoints.save(args.checkpoint, (trainable, state), i + 1, settings)
    show(f"At step {max(start, args.steps)}", trainable)

    model = quax_lora.combine(trainable, frozen)
    counts = quax_lora.summary(model)
    state_size = sum(x.size for x in jax.tree.leaves(state))
    print(f"Trained {counts.trainable:,} values on a base of {counts.frozen:,}.")
    print(
        f"Optimiser state: {state_size:,} values. No adapted weight formed in training."
    )
    print(f"Base bit-identical: {checksum(quax_lora.unload(model)) == base_checksum}")
    if args.out:
        quax_lora.save_adapter(
            model, args.out / "adapter", base_model=args.model, task_type="CAUSAL_LM"
        )
        if args.merged:
            quax_lora.save_merged(model, args.out / "merged" / "model.safetensors")
            model_folder.write_small_files(args.out / "merged", lm.config, lm.folder)
        print(f"Saved in {args.out}")
        if args.quantise:
            print(
                f"The adapter was trained on the {args.quantise} base. In PEFT, on the "
                "original base, it gives other logits; --merged writes the model as "
                "trained."
            )


def stored(name, x, format):
    """A tensor of the base. With a `format`, a linear layer's matrix is quantised."""
    if format and x.ndim == 2 and not name.endswith(NOT_QUANTISED):
        return quax_lora.quantise({"weight": x}, format)["weight"]
    return x


class Task(NamedTuple):
    """What to train on. A batch is tokens, and a mask of those that the loss counts."""

    batch: Callable  # step -> batch
    held_out: list  # Batches that are never trained on.
    sample: Callable  # model -> text
    settings: dict  # What tells this data from other data.


def text_task(lm, text, length, args):
    train, held_out = language_model.split(lm.encode(text), length)
    prompt = args.prompt or lm.decode(held_out[0, :8].tolist())
    count_all = lambda tokens: (tokens, np.ones(tokens.shape, bool))
    return Task(
        lambda step: count_all(language_model.batch(train, step, args.batch, length)),
        [count_all(held_out)],
        lambda model: language_model.sample(lm, model, prompt, transform=quax.quaxify),
        {"text": checksum(train)},
    )


def chat_task(lm, source, length, args):
    train, held_out = chats.split(lm, source, length)
    if args.prompt:
        prompt = chats.question(lm, args.prompt)
    else:
        prompt = held_out[0].tokens[: held_out[0].counted.argmax()]
    longest = max(len(example.tokens) for example in train + held_out)
    starts = range(0, len(held_out), args.batch)
    return Task(
        lambda step: chats.pad(chats.choose(train, step, args.batch), longest),
        [chats.pad(held_out[i : i + args.batch], longest) for i in starts],
        lambda model: chats.answer(lm, model, prompt, transform=quax.quaxify),
        {"chats": chats.checksum(lm, source)},
    )


def checksum(tree):
    return sum(zlib.crc32(np.ascontiguousarray(x)) for x in jax.tree.leaves(tree))


def parse_arguments(argv=None):
    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", help="a GPT-2, Llama or Qwen: a Hugging Face name or a folder")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--text", help="the text file to train on")
    data.add_argument("--chats", help="the JSONL file of chats to train on")
    add("--prompt", help="what the samples continue, or with --chats, answer")
    add(
        "--quantise",
        nargs="?",
        const="nf4",
        choices=["nf4", "int8"],
        help="keep the base's linear layers in 4 bits (the default) or 8",
    )
    add("--steps", type=count, default=150)
    add("--batch", type=count, default=4, help="sequences in a step")
    add("--length", type=count, help="tokens in a sequence: 64, or 1024 for chats")
    add("--rank", type=count, default=8)
    add("--learning-rate", type=float, help="5e-4, or 1e-2 for the tiny model")
    add("--out", type=Path, help="the folder for checkpoints and the adapter")
    add("--save-every", type=count, default=25, help="steps between checkpoints")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--merged", action="store_true", help="also write the merged model to --out")
    args = parser.parse_args(argv)
    args.length = args.length or (1024 if args.chats else 64)
    if args.chats and not args.model:
        parser.error("--chats needs a --model that has a chat template")
    if (args.resume or args.merged) and not args.out:
        parser.error("--resume and --merged need --out")
    args.checkpoint = args.out and args.out / "checkpoint.safetensors"
    if args.out and args.checkpoint.exists() and not args.resume:
        parser.error(f"{args.out} holds a run: add --resume, or choose another folder")
    return args


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample can hold anything.
    main(parse_arguments())
