"""What training needs of the data, whether that is a text or chats."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Example(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray  # True for the tokens that the loss counts.


class Task(NamedTuple):
    # A step's examples depend on its number alone, so that a run can resume.
    examples_at: Callable[[int], list[Example]]
    held_out: list[Example]
    # These bound a batch's shape: the most tokens of an example, the most that are
    # counted, and the earliest place of one that is.
    longest: int
    most_counted: int
    first_counted: int
    prompt: list[int]  # What the samples continue.
    identity: dict[str, int]  # What tells this data from other data.


class Vocabulary(NamedTuple):
    """A tokenizer of transformers, and the limits of its model."""

    tokenizer: Any
    size: int
    context: int = sys.maxsize

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokens = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        # JAX raises no error for an index that is out of range.
        if (largest := max(tokens, default=0)) >= self.size:
            raise NoEmbedding(self.tokenizer.decode(largest))
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


class NoEmbedding(ValueError):
    """The tokenizer gave a token, `args[0]`, that the model lacks."""

    def __str__(self) -> str:
        return (
            f"the model has no embedding for the token {self.args[0]!r}. Take it out, "
            "or use the model's own tokenizer"
        )


class Batch(NamedTuple):
    """Examples as arrays. Logits are computed only at the places in `positions`."""

    inputs: np.ndarray  # (rows, width)
    positions: np.ndarray  # (places,)
    targets: np.ndarray  # (rows, places): the token that follows each place.
    counted: np.ndarray  # (rows, places)


def batch_of(task: Task, examples: list[Example], rows: int) -> Batch:
    """The examples, padded with tokens and rows that the loss does not count.

    Padding goes on the right, where a causal model hides it from every real token. Each
    new shape compiles again, so the width is rounded up and decides the rest.
    """
    width = 128
    while width < max(len(example.tokens) for example in examples):
        width *= 2
    width = min(width, task.longest)
    tokens, counted = np.zeros((rows, width), np.int32), np.zeros((rows, width), bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)] = example.tokens
        counted[row, : len(example.tokens)] = example.counted

    places = min(width - task.first_counted, rows * task.most_counted)
    is_unused = ~counted[:, 1:].any(axis=0)
    positions = np.argsort(is_unused, kind="stable")[:places]
    following = positions + 1
    return Batch(tokens[:, :-1], positions, tokens[:, following], counted[:, following])
