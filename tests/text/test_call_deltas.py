"""A call's streamed deltas must concatenate to the call that is parsed from the complete text."""

import json
import random
from collections import defaultdict
from unittest import mock

import chat_templates as t
import pytest
from call_samples import SAMPLES

from flashstream.text.chat_format import ChatFormat
from flashstream.text.markers import Tags
from flashstream.text.reply_parser import ReplyParser
from flashstream.text.tool_calls import deltas, extractor
from flashstream.text.tool_calls.deltas import CallDeltaStream
from flashstream.text.tool_calls.syntax import QWEN_TAGS, CallSyntax, ParsedCall

TYPES = {"text": "string", "count": "number", "edits": "array", "flag": "boolean"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
TOOLS = {"write": {"properties": PROPERTIES | {"maybe": {"type": ["string", "null"]}}}}
QWEN = CallSyntax(
    Tags("<tool_call>\n", "\n</tool_call>"), "<function={name}>\n", QWEN_TAGS, "</function>"
)
FORMATTERS = {
    name: ChatFormat(template, {}, [t.DEEPSEEK_CALLS]).dialect.format_calls
    for name, template in {
        **{name: sample.template for name, sample in SAMPLES.items()},
        **{"hermes": t.HERMES, "granite": t.GRANITE, "llama": t.LLAMA},
    }.items()
} | {
    "tags": QWEN.format_calls,
    "escaped": lambda calls: "".join(f"<tool_call>{json.dumps(c._asdict())}" for c in calls),
}
WORDS = [
    *("fox", " ", "\n", "\n\n", '"', "'", "\\", "\\n", "\\u00", "é", "😀", "12", "null", ","),
    *("<", ">", "<b>", "</b>", "{", "}", "[", "]", ")", "```", "\t", "ab", ": "),
]


@pytest.fixture(autouse=True)
def disable_throttle(monkeypatch):
    monkeypatch.setattr(deltas, "_MIN_GROWTH_FRACTION", 0)


def stream_calls(text, step=1, is_truncated=False):
    """Return the deltas before the end, each started call's arguments, and the completed calls."""
    reply, calls, early_deltas = ReplyParser(tools=TOOLS), CallDeltaStream(), []
    for offset in range(0, len(text), step):
        reply.feed(text[offset : offset + step])
        early_deltas += calls.advance_calls(reply.parse_partial_calls())
    reply.finish(is_truncated)
    arguments, completed = defaultdict(str), []
    for delta in early_deltas + calls.complete_calls(reply.calls):
        arguments[delta.call_index] += delta.arguments
        if delta.is_final:
            completed.append(ParsedCall(delta.name, json.loads(arguments[delta.call_index])))
    assert completed == reply.calls
    return early_deltas, [*arguments.values()], completed


def generate_call(generator):
    def generate_text():
        return "".join(generator.choices(WORDS, k=generator.randrange(8)))

    values = {
        "text": generate_text(),
        "count": generator.choice([0, -12, 3.25, 1e22]),
        "edits": [
            generator.choice([generate_text(), 7, {"old": generate_text()}, []])
            for _ in range(generator.randrange(3))
        ],
        "flag": generator.choice([True, False]),
        "maybe": generator.choice([None, "nul", "nullify", "12 m"]),
        "untyped": generator.choice([12, "plain words", [1, 2]]),
    }
    return ParsedCall("write", dict(generator.sample([*values.items()], generator.randrange(5))))


@pytest.mark.parametrize("form", FORMATTERS)
def test_sent_deltas_are_never_retracted(form):
    for seed in range(25):
        generator = random.Random(seed)
        text = FORMATTERS[form]([generate_call(generator) for _ in range(generator.choice([1, 2]))])
        _, started, completed = stream_calls(text, step=generator.choice([1, 1, 3]))
        assert len(started) == len(completed), text


@pytest.mark.parametrize("form", FORMATTERS)
@pytest.mark.parametrize("parameter", ["text", "edits"])
def test_long_arguments_stream_in_small_deltas(form, parameter):
    file = "".join(f'<p id="{index}">A line.</p>\n' for index in range(20))
    calls = [ParsedCall("write", {parameter: file if parameter == "text" else [{"new": file}]})] * 2
    early_deltas, _, completed = stream_calls(FORMATTERS[form](calls), step=4)
    assert completed == calls
    for call_index in (0, 1):
        sent = [delta.arguments for delta in early_deltas if delta.call_index == call_index]
        assert max(map(len, sent)) < 40
        assert '19\\">A line.' in "".join(sent)


@pytest.mark.parametrize("form", ["hermes", "tags", "gemma"])
def test_call_quoted_in_argument_is_not_started(form):
    quoted = (
        "</parameter> like "
        + FORMATTERS["hermes"]([ParsedCall("write", {"count": 1})])
        + " and so on"
    )
    calls = [ParsedCall("write", {"text": quoted, "count": 2})]
    _, started, completed = stream_calls(FORMATTERS[form](calls))
    assert (len(started), completed) == (1, calls)


@pytest.mark.parametrize(("ending", "is_truncated"), [("", True), ('" oops}}</tool_call>', False)])
def test_truncated_or_malformed_call_is_never_completed(ending, is_truncated):
    text = '<tool_call>{"name": "write", "arguments": {"count": 1, "text": "the quick fox'
    _, started, completed = stream_calls(text + ending, is_truncated=is_truncated)
    assert (started, completed) == (['{"count": 1, "text": "the quick fox'], [])


def test_call_that_contradicts_sent_deltas_restarts():
    text = '<tool_call>{"name": "write", "arguments": {"text": "first", "text": "second"}}'
    assert stream_calls(text)[1] == ['{"text": "first', '{"text": "second"}']


@pytest.mark.parametrize(
    "text",
    [
        '<|tool_call_start|>[write(text="""a "b"\nc""", edits=(4, 7), count=07)]',
        '<|tool_call>call:ns:write(text:<|"|>a "b"\nc<|"|>,edits:(4,7),count:07)<tool_call|>',
    ],
)
def test_python_literals_stream_as_one_call(text):
    assert stream_calls(text)[1] == [json.dumps({"text": 'a "b"\nc', "edits": [4, 7], "count": 7})]


def test_id_before_arguments_is_not_an_argument():
    text = '[TOOL_CALLS][{"name": "write", "id": "abcdefghi", "arguments": {"text": "so"}}]'
    assert stream_calls(text)[1] == ['{"text": "so"}']


def test_reparsed_length_is_linear(monkeypatch):
    monkeypatch.setattr(deltas, "_MIN_GROWTH_FRACTION", 1 / 32)
    monkeypatch.setattr(deltas, "_MAX_TIME_FRACTION", 1e-9)
    text = FORMATTERS["hermes"]([ParsedCall("write", {"text": "A line.\n" * 4000})])
    with mock.patch.object(extractor, "_CallSplitter", wraps=extractor._CallSplitter) as splitter:
        stream_calls(text, step=4)
    assert sum(len(call.args[0].text) for call in splitter.call_args_list) < 40 * len(text)
