"""Chats as tokens, with the assistant's answers marked for the loss."""
# pyright: reportMissingImports=false, reportMissingModuleSource=false

import json
import os
import sys
import zlib
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tqdm import tqdm

from .chats import Chat, answers_in, first_few
from .task import Example, Task, Vocabulary


def task(
    vocabulary: Vocabulary,
    chats: list[Chat],
    length: int,
    size: int,
    prompt: str | None,
) -> Task:
    """Passes over the chats, `size` examples to a step, each pass in a new order."""
    train, held_out = split(vocabulary, chats, length)

    def examples_at(step: int) -> list[Example]:
        passes, places = np.divmod(step * size + np.arange(size), len(train))
        orders = {
            n: np.random.default_rng(n).permutation(len(train)) for n in {*passes}
        }
        return [train[orders[n][place]] for n, place in zip(passes, places)]

    if prompt:
        opening = question(vocabulary, prompt)
    else:
        opening = held_out[0].tokens[: held_out[0].counted.argmax()].tolist()
    # Not the tokens, since some templates write today's date.
    content = [
        vocabulary.tokenizer.chat_template,
        [(c.messages, c.tools) for c in chats],
    ]
    masks = [example.counted for example in train + held_out]
    return Task(
        examples_at,
        held_out,
        longest=max(map(len, masks)),
        most_counted=max(mask.sum() for mask in masks),
        first_counted=min(int(mask.argmax()) for mask in masks),
        prompt=opening,
        identity={"chats": zlib.crc32(json.dumps(content, sort_keys=True).encode())},
    )


def question(vocabulary: Vocabulary, text: str) -> list[int]:
    """The tokens of a prompt that asks the model to answer a user's text."""
    chat = Chat([{"role": "user", "content": text}])
    try:
        prompt = render(vocabulary, chat, as_prompt=True)
        tokens = vocabulary.encode(prompt, add_special_tokens=False)
    except ValueError as error:
        sys.exit(f"--prompt: {error}.")
    if len(tokens) >= vocabulary.context:
        sys.exit(
            f"--prompt has {len(tokens)} tokens. Keep it under {vocabulary.context}."
        )
    return tokens


def render(vocabulary: Vocabulary, chat: Chat, as_prompt: bool = False) -> str:
    """The chat as the model's template writes it. A prompt also opens an answer."""
    try:
        return vocabulary.tokenizer.apply_chat_template(
            chat.messages, chat.tools, add_generation_prompt=as_prompt, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses it: {error}") from None


def check_nothing_is_dropped(vocabulary: Vocabulary, chat: Chat) -> None:
    """A template skips what it does not know of, such as a role, without a word."""
    whole = render(vocabulary, chat)

    def is_ignored(**change: Any) -> bool:
        try:
            return render(vocabulary, chat._replace(**change)) == whole
        except ValueError:  # The template objects to the change, so it reads that part.
            return False

    if chat.tools and is_ignored(tools=None):
        raise ValueError('the model\'s chat template leaves out "tools"')
    for i, message in enumerate(chat.messages):
        changes = {
            "content": message["content"] + " and more",
            "tool_calls": 2 * message.get("tool_calls", []),
        }
        for field in filter(message.get, changes):
            messages = list(chat.messages)
            messages[i] = message | {field: changes[field]}
            if is_ignored(messages=messages):
                raise ValueError(
                    f'the model\'s chat template leaves out the "{field}" of message '
                    f"{i + 1}, whose role is {message['role']}"
                )


def within_reach(vocabulary: Vocabulary, chat: Chat, length: int) -> Chat:
    """The chat up to the first answer to a user that starts beyond `length` tokens.

    Later answers would be cut off whole, and finding each takes a pass over the chat.
    """
    for i in answers_in(chat.messages)[:-1]:
        # Between tool calls, a template may write thoughts that it later drops.
        if chat.messages[i - 1]["role"] == "user":
            before = chat._replace(messages=chat.messages[:i])
            prompt = render(vocabulary, before, as_prompt=True)
            if len(vocabulary.encode(prompt, add_special_tokens=False)) > length + 1:
                return chat._replace(messages=chat.messages[: i + 1])
    return chat


def examples(vocabulary: Vocabulary, chat: Chat) -> list[Example]:
    """The sequences that teach the chat's answers: usually one, the whole chat.

    Few templates mark the assistant's text. So an answer is found as what the template
    writes beyond the prompt for it, which is what the model must generate. Some
    templates, such as Qwen 3's, write an answer differently once others follow it.
    Such an answer gets a sequence of its own.
    """
    check_nothing_is_dropped(vocabulary, chat)
    # The template has written the special tokens, so the tokenizer must add none.
    encode = lambda text: vocabulary.encode(text, add_special_tokens=False)
    special = tuple(vocabulary.tokenizer.get_added_vocab())
    result = []
    for i in reversed(answers_in(chat.messages)):
        prompt = render(
            vocabulary, chat._replace(messages=chat.messages[:i]), as_prompt=True
        )
        text = render(vocabulary, chat._replace(messages=chat.messages[: i + 1]))
        # The model stops at the token that ends its turn, before any newline after it.
        if text.rstrip().endswith(special):
            text = text.rstrip()
        if not text.startswith(prompt) or text == prompt:
            raise ValueError(
                f"cannot tell where answer {i + 1} starts: the model's chat template "
                f"writes it as {text[-80:]!r}, which does not continue its prompt, "
                f"{prompt[-80:]!r}. Change the template in a copy of the model's folder"
            )
        tokens = encode(text)
        # The prompt's last characters can share a token with the answer's first.
        start = len(os.path.commonprefix([encode(prompt), tokens]))
        if not (result and result[-1].tokens[: len(tokens)].tolist() == tokens):
            result.append(Example(np.array(tokens), np.zeros(len(tokens), bool)))
        result[-1].counted[max(start, 1) : len(tokens)] = True
    return result[::-1]


def split(
    vocabulary: Vocabulary, chats: list[Chat], length: int
) -> tuple[list[Example], list[Example]]:
    """Examples to train on, and those of the last tenth of the chats, up to 8 chats.

    An example is cut so that the model reads at most `length` tokens of it.
    """
    if not vocabulary.tokenizer.chat_template:
        sys.exit(
            "The model has no chat template. Choose an instruction-tuned one, or put a "
            "chat_template.jinja in a copy of its folder."
        )
    kept, cut, left_out, faults = [], [], [], []
    for chat in tqdm(chats, "Reading chats", delay=2):
        try:
            whole = examples(vocabulary, within_reach(vocabulary, chat, length))
        except ValueError as error:
            faults.append(f"{chat.path}, line {chat.line}: {error}")
            continue
        short = [Example(*(x[: length + 1] for x in example)) for example in whole]
        if short := [example for example in short if example.counted.any()]:
            kept.append(short)
        if any(len(example.tokens) > length + 1 for example in whole):
            (cut if short else left_out).append(chat.line)
    if faults:
        sys.exit(first_few(faults, "\n"))

    limit = "the model's context" if length == vocabulary.context else "--length"
    for lines, fate in (cut, "Cut short"), (left_out, "Left out, with no answer"):
        if lines:
            print(f"{fate} at {length} tokens ({limit}): line {first_few(lines)}.")
    if len(kept) < 2:
        sys.exit(
            f"It takes 2 chats, one to train on and one to hold out, and {len(kept)} "
            f"have an answer within {length} tokens. Give more, or a larger --length."
        )
    count = min(8, max(1, len(kept) // 10))
    train, held_out = (
        [example for chat in part for example in chat]
        for part in (kept[:-count], kept[-count:])
    )
    counted = sum(example.counted.sum() for example in train)
    print(
        f"Training on {len(kept) - count:,} chats, with {counted:,} tokens of the "
        f"assistant's. Holding out {count}."
    )
    return train, held_out
