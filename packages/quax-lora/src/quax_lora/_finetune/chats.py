"""A JSONL file of chats, read and checked line by line."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import text

Message = dict[str, Any]

ROLES = ["system", "developer", "user", "assistant", "tool"]
FORM = (
    '{"messages": [{"role": "user", "content": "..."}, '
    '{"role": "assistant", "content": "..."}]}'
)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    path: Path | None = None
    line: int = 0


def read(path: Path) -> list[Chat]:
    """The file's chats. Exits with the numbers of any lines that are not chats."""
    chats, faults = [], []
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.read(path).split("\n"), 1):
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


def parse(line: str) -> tuple[list[Message], list[Any] | None]:
    """A line's messages and tools. Raises ValueError, saying what is wrong with it."""
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ValueError("nested too deeply to be a chat") from None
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


def parse_message(message: Any, number: int) -> Message:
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


def answers_in(messages: list[Message]) -> list[int]:
    """Where the turns to train on are. A chat's opening message answers nothing."""
    return [
        i
        for i, message in enumerate(messages)
        if i > 0 and message["role"] == "assistant" and message.get("weight") != 0
    ]


def first_few(items: Sequence[object], separator: str = ", ") -> str:
    more = [f"and {len(items) - 10} more"] if len(items) > 10 else []
    return separator.join(map(str, [*items[:10], *more]))
