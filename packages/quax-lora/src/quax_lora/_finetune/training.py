"""The training loop."""
# pyright: reportMissingImports=false, reportMissingModuleSource=false

import argparse
import contextlib
import functools
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import quax_lora

from .._base.types import PyTree
from . import answers, checkpoints, model, pretrained, text
from .chats import Chat
from .task import Batch, Example, batch_of


def finetune(args: argparse.Namespace, source: str | list[Chat]) -> None:
    lock = reserved(args.out) if args.out else contextlib.nullcontext()
    with lock, tempfile.TemporaryDirectory() as scratch:
        if not args.model:
            pretrained.write_tiny(Path(scratch))
        run(args, source, args.model or scratch, Path(scratch, "adapter"))


@contextlib.contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder, until this one ends or is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        sys.exit(f"Another run is writing to {folder}. Choose another folder.")
    with lock:
        yield


def run(
    args: argparse.Namespace, source: str | list[Chat], name: str, scratch: Path
) -> None:
    vocabulary = pretrained.read_vocabulary(name)
    length = min(args.length, vocabulary.context)
    if isinstance(source, str):
        task = text.task(vocabulary, source, length, args.batch, args.prompt)
    else:
        task = answers.task(vocabulary, source, length, args.batch, args.prompt)
    lm = model.load(name, args.quantise)
    base_checksum = checkpoints.checksum(lm.params)

    adapted = quax_lora.loraify(
        lm.params,
        rank=args.rank,
        alpha=2 * args.rank,
        targets="all-linear",
        key=jax.random.key(0),
    )
    save_adapter = functools.partial(
        quax_lora.save_adapter, base_model=args.model, task_type="CAUSAL_LM"
    )
    if args.out:  # If PEFT could not run this adapter, say so before training it.
        save_adapter(adapted, scratch)
    trainable, frozen = quax_lora.partition(adapted)
    optimizer = optax.adamw(args.learning_rate or (5e-4 if args.model else 1e-2))
    state, start = optimizer.init(trainable), 0

    # What a resumed run must share with the first.
    options = "rank", "batch", "learning_rate", "quantise"
    settings = {option: vars(args)[option] for option in options}
    settings |= {"base": lm.checksum, "length": length, **task.identity}
    if args.model:
        settings |= pretrained.checksums(name, vocabulary)
    if args.resume:
        stored_base = functools.partial(pretrained.stored_tensors, name)
        (trainable, state), start = checkpoints.restore(
            args.checkpoint, (trainable, state), settings, stored_base
        )

    # Each device has the whole model, and an equal share of a batch's rows.
    mesh = Mesh(np.array(jax.local_devices()), "rows")
    whole = NamedSharding(mesh, PartitionSpec())
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    trainable, state, frozen = jax.device_put((trainable, state, frozen), whole)
    rows = math.ceil(args.batch / mesh.size) * mesh.size
    if mesh.size > 1:
        print(f"Running on {mesh.size} devices, with each batch padded to {rows}.")

    def on_devices(examples: list[Example]) -> Batch:
        shardings = Batch(by_rows, whole, by_rows, by_rows)  # pyright: ignore
        return jax.device_put(batch_of(task, examples, rows), shardings)

    @jax.jit
    def loss(trainable: PyTree, frozen: PyTree, batch: Batch) -> jax.Array:
        params = quax_lora.combine(trainable, frozen)
        logits = lm.logits(params, batch.inputs, batch.positions)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jnp.mean(losses, where=batch.counted)

    @functools.partial(jax.jit, out_shardings=whole)
    def step(
        trainable: PyTree, state: PyTree, frozen: PyTree, batch: Batch
    ) -> tuple[PyTree, PyTree, jax.Array, jax.Array]:
        value, grads = jax.value_and_grad(loss)(trainable, frozen, batch)
        updates, state = optimizer.update(grads, state, trainable)
        is_finite = jnp.isfinite(value + optax.tree.norm(updates))
        return optax.apply_updates(trainable, updates), state, value, is_finite

    def show(steps: int, trainable: PyTree) -> None:
        params = quax_lora.combine(trainable, frozen)
        sample = model.sample(lm, params, vocabulary, task.prompt, bool(args.chats))
        starts = range(0, len(task.held_out), args.batch)
        batches = [on_devices(task.held_out[i : i + args.batch]) for i in starts]
        losses = [loss(trainable, frozen, batch) for batch in batches]
        mean = np.average(losses, weights=[batch.counted.sum() for batch in batches])
        print(f"At step {steps}: held-out loss {mean:.3f}\n  {sample!r}", flush=True)

    show(start, trainable)
    progress = tqdm(range(start, args.steps), "Training", args.steps, initial=start)
    for i in progress:
        batch = on_devices(task.examples_at(i))
        trainable, state, value, is_finite = step(trainable, state, frozen, batch)
        if not is_finite:
            progress.close()
            sys.exit(
                f"Step {i + 1} gave a loss or an update that is not finite. Start a "
                "new run with a lower --learning-rate."
            )
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
        if args.out and ((i + 1) % args.save_every == 0 or i + 1 == args.steps):
            checkpoints.write(args.checkpoint, (trainable, state), i + 1, settings)
    show(max(start, args.steps), trainable)

    adapted = quax_lora.combine(trainable, frozen)
    counts = quax_lora.summary(adapted)
    print(f"Trained {counts.trainable:,} values on a base of {counts.frozen:,}.")
    is_same = checkpoints.checksum(quax_lora.unload(adapted)) == base_checksum
    print(f"Base bit-identical: {is_same}")
    if args.out:
        save_adapter(adapted, args.out / "adapter")
        if args.merged:
            pretrained.write_merged(name, adapted, vocabulary, args.out / "merged")
        print(f"Saved in {args.out}")
        if args.quantise:
            print(
                f"The adapter was trained on the {args.quantise} base. In PEFT, on the "
                "original base, it gives other logits; --merged writes the model as "
                "trained."
            )
