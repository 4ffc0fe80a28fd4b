"""The fine-tuner's chats, all of them made up."""

import json
import re

import numpy as np
import pytest

from quax_lora._finetune import answers, chats
from quax_lora._finetune.task import Example


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents)]


def write_chats(path, *lines):
    lines = [x if isinstance(x, str) else json.dumps({"messages": x}) for x in lines]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def marked(vocabulary, example):
    """An example's text, with brackets round what the loss counts."""
    edges = np.flatnonzero(np.diff(example.counted)) + 1
    parts = [
        vocabulary.tokenizer.decode(part) for part in np.split(example.tokens, edges)
    ]
    return "".join(f"«{x}»" if i % 2 else x for i, x in enumerate(parts))


# Short templates that behave as those of several families do.
EACH = "{{% for m in messages %}}{}{{% endfor %}}".format
OPEN = "{% if add_generation_prompt %}a:{% endif %}"
PLAIN = EACH("{{ m.role[0] }}:{{ m.content }}<|end|> ") + OPEN
NO_SPECIAL = EACH("{{ m.role[0] }}:{{ m.content | trim }}{{ '\n\n' }}") + OPEN
THOUGHT = "{{ m.content if loop.last else m.content.split('!')[-1] }}"
FORGETS_THOUGHTS = PLAIN.replace("{{ m.content }}", THOUGHT)
CALLS = "{{ m.content }}{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}"
TOOLS = "{{ tools[0].name }} " + PLAIN.replace("{{ m.content }}", CALLS)
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}


@pytest.mark.parametrize(
    ("template", "record", "wanted"),
    [
        (
            PLAIN,
            [{"role": "system", "content": "A"}, *turns("A", "A", "a:", "é", "Bye")],
            ["s:A<|end|> u:A<|end|> a:«A<|end|>» u:a:<|end|> a:«é<|end|>»"],
        ),
        (
            PLAIN,
            [*turns("", "Hi")[1:], *turns("Q"), turns("", "No")[1] | {"weight": 0}]
            + turns("R", "B"),
            ["a:Hi<|end|> u:Q<|end|> a:No<|end|> u:R<|end|> a:«B<|end|>»"],
        ),
        (NO_SPECIAL, turns("Q", " A ", "R", "B"), ["u:Q\n\na:«A\n\n»u:R\n\na:«B\n\n»"]),
        (
            FORGETS_THOUGHTS,
            turns("Q", "Hm!A", "R", "Oh!B"),
            [
                "u:Q<|end|> a:«Hm!A<|end|>»",
                "u:Q<|end|> a:A<|end|> u:R<|end|> a:«Oh!B<|end|>»",
            ],
        ),
        (
            TOOLS,
            {
                "messages": [*turns("Q"), CALL, {"role": "tool", "content": "1"}]
                + turns("", "A")[1:],
                "tools": [{"name": "f"}],
            },
            ["f u:Q<|end|> a:«f()<|end|>» t:1<|end|> a:«A<|end|>»"],
        ),
    ],
)
def test_loss_counts_answers_alone(vocabulary, template, record, wanted):
    words = vocabulary(template)
    chat = chats.Chat(*chats.parse(json.dumps(record)))
    assert [marked(words, x) for x in answers.examples(words, chat)] == wanted


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not JSON"),
        ('{"prompt": "Q", "completion": "A"}', 'no list of "messages"'),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        ("7", 'no list of "messages"'),
        (["Q", "A"], 'message 1 needs a "role"'),
        ([*turns("Q"), {"role": "gpt", "content": "A"}], "message 2 .* not 'gpt'"),
        (turns("Q", 4), "message 2 needs a string"),
        (turns("Q", None), "message 2 needs a string"),
        (turns("Q", " "), "message 2 is an empty answer"),
        (turns("Q"), "no answer"),
        ([*turns("Q"), CALL | {"tool_calls": "f()"}], 'the "tool_calls" of message 2'),
        ([*turns("Q"), CALL | {"tool_calls": [{"arguments": "{"}]}], 'the "tool_c'),
        (turns("Q", "\ud83d"), ".* half of a character"),
        ([m | {"weight": 0.5} for m in turns("Q", "A")], 'the "weight" of message 1'),
    ],
)
def test_bad_lines_are_named(tmp_path, line, message):
    path = write_chats(tmp_path / "a.jsonl", turns("Q", "A"), "", line, line)
    with pytest.raises(SystemExit, match=f"line 3: {message}.*\n.*line 4: "):
        chats.read(path)


NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
)
SYSTEM = [{"role": "system", "content": "S"}, *turns("Q", "A")]


@pytest.mark.parametrize(
    ("template", "line", "message"),
    [
        (None, SYSTEM, "has no chat template"),
        (NO_SYSTEM + PLAIN, SYSTEM, "line 2: .* refuses it: No"),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            SYSTEM,
            'line 2: .* leaves out the "content" of message 1',
        ),
        (PLAIN, [*turns("Q"), CALL], 'line 2: .* leaves out the "tool_calls"'),
        (
            PLAIN,
            json.dumps({"messages": SYSTEM, "tools": [{"name": "f"}]}),
            'line 2: .* leaves out "tools"',
        ),
        (PLAIN.replace("a:", "a:Hm"), SYSTEM, "line 2: cannot tell where answer 3"),
    ],
)
def test_chat_that_the_template_cannot_write(
    vocabulary, tmp_path, template, line, message
):
    path = write_chats(tmp_path / "a.jsonl", turns("Q", "A"), line)
    with pytest.raises(SystemExit, match=message):
        answers.split(vocabulary(template), chats.read(path), 99)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chats_as_people_save_them(tmp_path, encoding):
    messages, path = turns("é\u2028\x85", "A\r\nB"), tmp_path / "a.jsonl"
    line = json.dumps({"messages": messages, "id": 1}, ensure_ascii=False)
    path.write_bytes(f"{line}\r\n \r\n\ufeff{line}".encode(encoding))
    read = [(chat.messages, chat.line) for chat in chats.read(path)]
    assert read == [(messages, 1), (messages, 3)]
    path.write_bytes("\n\né".encode("cp1252"))
    with pytest.raises(SystemExit, match="line 3: .* Save the file as UTF-8"):
        chats.read(path)


def test_nulls_and_arguments_as_a_string():
    call = lambda arguments: [{"function": {"name": "f", "arguments": arguments}}]
    question = turns("Q")[0]
    written = [question | {"tool_calls": None}, CALL | {"tool_calls": call('{"x": 1}')}]
    wanted = [question, CALL | {"content": "", "tool_calls": call({"x": 1})}]
    line = json.dumps({"messages": written, "tools": None})
    assert chats.parse(line) == (wanted, None)


def test_long_chats_are_cut_and_named(vocabulary, tmp_path, capsys):
    words = vocabulary(PLAIN)
    lines = turns("Q", "ABCDEF"), turns("QRSTUV", "A"), turns("Q", "AB")
    source = chats.read(write_chats(tmp_path / "a.jsonl", *lines))
    train, held_out = answers.split(words, source, 9)
    wanted = ["u:Q<|end|> a:«ABC»", "u:Q<|end|> a:«AB<|end|>»"]
    assert [marked(words, x) for x in train + held_out] == wanted
    assert re.match(r"Cut.*line 1\.\nLeft out.*line 2\.", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="larger --length"):
        answers.split(words, source, 4)


@pytest.mark.parametrize(
    "template", [PLAIN, FORGETS_THOUGHTS], ids=["plain", "forgets"]
)
def test_long_chat_is_read_only_as_far_as_needed(vocabulary, template):
    words, chat = vocabulary(template), chats.Chat(turns(*["Q", "Hm!A"] * 12))
    whole = answers.examples(words, chat)
    for length in range(8, 60):
        assert len(answers.within_reach(words, chat, length).messages) <= 14
        cut = [Example(*(x[: length + 1] for x in example)) for example in whole]
        wanted = [marked(words, x) for x in cut if x.counted.any()]
        train, _ = answers.split(words, [chat, chat], length)
        assert [marked(words, x) for x in train] == wanted


def test_each_pass_takes_every_chat_once(vocabulary):
    vocabulary = vocabulary(PLAIN)
    source = [chats.Chat(turns("Q", letter)) for letter in "ABCDEFGH"]
    task = answers.task(vocabulary, source, 99, 2, None)
    examples = [x for step in range(7) for x in task.examples_at(step)]
    taken = "".join(vocabulary.decode(x.tokens[x.counted]) for x in examples)
    assert sorted(taken[:7]) == sorted(taken[7:]) == [*"ABCDEFG"] != [*taken[:7]]
