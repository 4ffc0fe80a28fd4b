"""A JSONL file of chats, as batches of tokens. Nothing here knows of Quax."""

import json
import os
import sys
import zlib
from typing import NamedTuple

import language_model
import numpy as np
import sampling

ROLES = ["system", "developer", "user", "assistant", "tool"]
FORM = (
    '{"messages": [{"role": "user", "content": "..."}, '
    '{"role": "assistant", "content": "..."}]}'
)


class Chat(NamedTuple):
    messages: list
    tools: list | None = None
    path: str = ""
    line: int = 0


class Example(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray  # True for the assistant's tokens, which the loss counts.


def read(path):
    """The file's chats. Exits with the numbers of any lines that are not chats."""
    chats, faults = [], []
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(language_model.read_text(path).split("\n"), 1):
        # Joining files can leave a byte order mark at the start of any line.
        if line := line.removeprefix("\ufeff").rstrip():
            try:
                chats.append(Chat(*parse(line), path, number))
            except ValueError as error:
                faults.append(f"{path}, line {number}: {error}")
    if faults:
        sys.exit(first_few(faults, "\n") + f"\nEach line is one chat: {FORM}")
    if not chats:
        sys.exit(f"{path} has no chats. Each line is one chat: {FORM}")
    return chats


def parse(line):
    """A line's messages and tools. Raises ValueError, saying what is wrong with it."""
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno})") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ValueError(f"{half} is only half of a character") from None
    record = record if isinstance(record, dict) else {"messages": record}
    if not isinstance(messages := record.get("messages"), list):
        raise ValueError('no list of "messages"')
    messages = [parse_message(x, number) for number, x in enumerate(messages, 1)]
    if not (answers := answers_in(messages)):
        raise ValueError("no answer of the assistant's to train on")
    for i in answers:
        if not (messages[i].get("tool_calls") or messages[i]["content"].strip()):
            raise ValueError(f"message {i + 1} is an empty answer")
    return messages, record.get("tools") or None


def parse_message(message, number):
    """The message in the form that transformers' chat templates expect."""
    role = message.get("role") if isinstance(message, dict) else None
    if role not in ROLES:
        raise ValueError(f'message {number} needs a "role" in {ROLES}, not {role!r}')
    # A table saved as JSON has a null for each absent field, which a template would
    # print as "None".
    message = {name: value for name, value in message.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        message = {"content": ""} | message | {"tool_calls": calls}
        try:
            for call in calls:
                # OpenAI's format holds the arguments as a string of JSON, which a
                # template would quote a second time.
                function = call.get("function", call)
                if isinstance(function.get("arguments"), str):
                    function["arguments"] = json.loads(function["arguments"])
        except (AttributeError, TypeError, json.JSONDecodeError):
            raise ValueError(
                f'the "tool_calls" of message {number} must be a list of calls, each '
                'with JSON as its "arguments"'
            ) from None
    if not isinstance(message.get("content"), str):
        raise ValueError(f'message {number} needs a string as its "content"')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'the "weight" of message {number} is not 0 or 1')
    return message


def answers_in(messages):
    """Where the turns to train on are. A chat's opening message answers nothing."""
    return [
        i
        for i, message in enumerate(messages)
        if i > 0 and message["role"] == "assistant" and message.get("weight") != 0
    ]


def first_few(items, separator=", "):
    more = [f"and {len(items) - 10} more"] if len(items) > 10 else []
    return separator.join(map(str, items[:10] + more))


def render(lm, chat, as_prompt=False):
    """The chat as the model's template writes it. A prompt also opens an answer."""
    from jinja2 import TemplateError

    try:
        return lm.tokenizer.apply_chat_template(
            chat.messages, chat.tools, add_generation_prompt=as_prompt, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses it: {error}") from None


def check_nothing_is_dropped(lm, chat):
    """A template skips what it does not know of, such as a role, without a word."""
    whole = render(lm, chat)

    def is_ignored(**change):
        try:
            return render(lm, chat._replace(**change)) == whole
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


def examples(lm, chat):
    """The sequences that teach the chat's answers: usually one, the whole chat.

    Few templates mark the assistant's text. So an answer is found as what the template
    writes beyond the prompt for it, which is what the model must generate. Some
    templates, such as Qwen 3's, write an answer differently once others follow it.
    Such an answer gets a sequence of its own.
    """
    check_nothing_is_dropped(lm, chat)
    # The template has written the special tokens, so the tokenizer must add none.
    encode = lambda text: lm.encode(text, add_special_tokens=False)
    special = tuple(lm.tokenizer.get_added_vocab())
    result = []
    for i in reversed(answers_in(chat.messages)):
        prompt = render(lm, chat._replace(messages=chat.messages[:i]), as_prompt=True)
        text = render(lm, chat._replace(messages=chat.messages[: i + 1]))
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


def split(lm, chats, length):
    """Examples to train on, and those of the last tenth of the chats, up to 8 chats.

    An example is cut so that the model reads at most `length` tokens of it.
    """
    if not lm.tokenizer.chat_template:
        sys.exit(
            f"{lm.folder} has no chat template. Choose an instruction-tuned model, or "
            "put a chat_template.jinja in a copy of that folder."
        )
    kept, cut, left_out, faults = [], [], [], []
    for chat in chats:
        try:
            whole = examples(lm, chat)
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

    limit = "the model's context" if length == lm.context else "--length"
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


def choose(examples, step, size):
    """A step's examples. They depend on its number alone, so that a run can resume.

    Each pass over the examples takes every one once, in a new order.
    """
    passes, places = np.divmod(step * size + np.arange(size), len(examples))
    return [
        examples[np.random.default_rng(number).permutation(len(examples))[place]]
        for number, place in zip(passes, places)
    ]


def pad(examples, longest):
    """The examples as one batch, no wider than `longest`.

    Padding goes on the right, where causal attention hides it from every real token.
    The width is rounded up, since each new width compiles the step again.
    """
    width = 128
    while width < max(len(example.tokens) for example in examples):
        width *= 2
    width = min(width, longest)
    return tuple(
        np.stack([np.pad(x, (0, width - len(x))) for x in field])
        for field in zip(*examples)
    )


def checksum(lm, chats):
    """Of the chats and the template. Not of the tokens, which may hold today's date."""
    content = [lm.tokenizer.chat_template, [(c.messages, c.tools) for c in chats]]
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def question(lm, text):
    """The tokens of a prompt that asks the model to answer a user's text."""
    try:
        prompt = render(lm, Chat([{"role": "user", "content": text}]), as_prompt=True)
    except ValueError as error:
        sys.exit(f"--prompt: {error}")
    if len(tokens := lm.encode(prompt, add_special_tokens=False)) >= lm.context:
        sys.exit(f"--prompt has {len(tokens)} tokens. Keep it under {lm.context}.")
    return tokens


def answer(lm, params, prompt, count=48, transform=None):
    """The model's answer to the tokens of a prompt, up to the end of its turn."""
    stop = {lm.tokenizer.eos_token_id, *np.ravel(lm.config["eos_token_id"])}
    return lm.decode(sampling.generate(lm, params, prompt, count, transform, stop))
