"""Fine-tune a language model with LoRA and optax.

python finetune.py
python finetune.py --model distilbert/distilgpt2 --text book.txt --out run

The models, in gpt2.py and llama.py, are ordinary JAX.
"""

import argparse
import sys
import zlib
from pathlib import Path

import checkpoints
import jax
import language_model
import numpy as np
import optax
from tqdm import tqdm

import quax
import quax_lora


def main(args):
    lm = language_model.pretrained(args.model) if args.model else language_model.tiny()
    tokens = lm.encode(language_model.read_text(args.text))
    length = min(args.length, lm.context)
    train_tokens, held_out = language_model.split(tokens, length)
    prompt = args.prompt or lm.decode(held_out[0, :8].tolist())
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
    def loss(trainable, frozen, tokens):
        model = quax_lora.combine(trainable, frozen)
        logits = quax.quaxify(lm.forward)(model, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean()

    @jax.jit
    def step(trainable, state, frozen, tokens):
        value, grads = jax.value_and_grad(loss)(trainable, frozen, tokens)
        updates, state = optimizer.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, value

    def show(label, trainable):
        merged = quax_lora.merge(quax_lora.combine(trainable, frozen))
        print(f"{label}: held-out loss {loss(trainable, frozen, held_out):.3f}")
        print(f"  {language_model.sample(lm, merged, prompt)!r}", flush=True)

    # What a resumed run must share with the first.
    settings = {name: vars(args)[name] for name in ("rank", "batch", "learning_rate")}
    settings |= {
        "length": length,
        "base": base_checksum,
        "text": checksum(train_tokens),
    }
    start = 0
    if args.resume:
        (trainable, state), start = checkpoints.restore(
            args.checkpoint, (trainable, state), settings
        )
    show(f"At step {start}", trainable)

    progress = tqdm(range(start, args.steps), "Training", args.steps, initial=start)
    for i in progress:
        batch = language_model.batch(train_tokens, i, args.batch, length)
        with quax.strict():  # Raises if an adapted weight is ever formed.
            trainable, state, value = step(trainable, state, frozen, batch)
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
        print(f"Saved in {args.out}")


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
    add("--model", help="a GPT-2 or Llama: a Hugging Face name or a folder")
    add("--text", help="the text file to train on")
    add("--prompt", help="what the samples continue")
    add("--steps", type=count, default=150)
    add("--batch", type=count, default=4, help="sequences in a step")
    add("--length", type=count, default=64, help="tokens in a sequence")
    add("--rank", type=count, default=8)
    add("--learning-rate", type=float, help="5e-4, or 1e-2 for the tiny model")
    add("--out", type=Path, help="the folder for checkpoints and the adapter")
    add("--save-every", type=count, default=25, help="steps between checkpoints")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--merged", action="store_true", help="also write the merged model to --out")
    args = parser.parse_args(argv)
    if (args.resume or args.merged) and not args.out:
        parser.error("--resume and --merged need --out")
    args.checkpoint = args.out and args.out / "checkpoint.safetensors"
    if args.out and args.checkpoint.exists() and not args.resume:
        parser.error(f"{args.out} holds a run: add --resume, or choose another folder")
    return args


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample can hold anything.
    main(parse_arguments())
