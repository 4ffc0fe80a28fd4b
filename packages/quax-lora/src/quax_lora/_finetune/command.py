"""The command line. It reads the options and the data before it imports torch."""

import argparse
import importlib.util
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from . import chats, text

NEEDS = "torch", "torchax", "transformers", "optax"


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        sys.exit(
            f"quax-lora finetune needs {', '.join(missing)}. In a clone of Quax, run:\n"
            '  pip install ./packages/quax-core "./packages/quax-lora[torch,optax]"'
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A sample can hold anything.
    source = chats.read(args.chats) if args.chats else text.read(args.text)

    # Slow to import, and part of an extra.
    from .training import finetune

    try:
        finetune(args, source)
    except OSError as error:  # Such as a full disk.
        sys.exit(str(error))
    except KeyboardInterrupt:
        has_run = args.out and args.checkpoint.exists()
        sys.exit("Stopped. To go on, add --resume." if has_run else "Stopped.")


def count(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(value)


def rate(value: str) -> float:
    if not 0 < float(value) < math.inf:
        raise argparse.ArgumentTypeError("must be a finite number above 0")
    return float(value)


def utf8(value: str) -> str:
    """Python passes on the bytes of an argument that it cannot decode."""
    return value.encode().decode()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    program = argparse.ArgumentParser("quax-lora")
    about = "Fine-tune a causal language model with LoRA, on a text or on chats."
    parser = program.add_subparsers(dest="command", required=True).add_parser(
        "finetune", help=about, description=about
    )
    add = parser.add_argument
    add("--model", help="a Hugging Face name or a folder; by default a tiny GPT-2")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--text", type=Path, help="the text file to train on")
    data.add_argument("--chats", type=Path, help="the JSONL file of chats to train on")
    add("--prompt", type=utf8, help="what samples continue, or with --chats, answer")
    add(
        "--quantise",
        nargs="?",
        const="nf4",
        choices=["nf4", "int8"],
        help="keep the base's linear layers in 4 bits (the default) or 8",
    )
    add("--steps", type=count, default=150, help="steps in all: 150")
    add("--batch", type=count, default=4, help="sequences in a step: 4")
    add("--length", type=count, help="tokens in a sequence: 64, or 1024 for chats")
    add("--rank", type=count, default=8, help="the rank of each update: 8")
    add("--learning-rate", type=rate, help="5e-4, or 1e-2 for the tiny model")
    add("--out", type=Path, help="the folder for checkpoints and the adapter")
    add("--save-every", type=count, default=25, help="steps between checkpoints: 25")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--merged", action="store_true", help="also write the merged model to --out")
    args = program.parse_args(argv)
    args.length = args.length or (1024 if args.chats else 64)
    if args.model == "":  # As from a shell variable that is not set.
        parser.error("--model is empty: give a name or a folder")
    if args.chats and not args.model:
        parser.error("--chats needs a --model that has a chat template")
    if (args.resume or args.merged) and not args.out:
        parser.error("--resume and --merged need --out")
    if args.out:
        args.checkpoint = args.out / "checkpoint.safetensors"
        if problem := problem_with_folder(args):
            parser.error(problem)
        # An earlier merged model would no longer match the adapter beside it.
        args.merged = args.merged or (args.out / "merged").exists()
    return args


def problem_with_folder(args: argparse.Namespace) -> str | None:
    """A run may write over its own files alone."""
    if args.resume:
        if not args.checkpoint.exists():
            return f"{args.checkpoint} does not exist: to start, leave out --resume"
    elif args.checkpoint.exists():
        return f"{args.out} holds a run: add --resume, or choose another folder"
    else:
        for path in args.out / "adapter", args.out / "merged":
            if path.exists():
                return f"{path} exists already: move it, or choose another folder"
    return None
