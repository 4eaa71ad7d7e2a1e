"""Parse each reply form, with typical model errors, split into deltas at every offset."""

import json

import chat_templates as t
import pytest

from flashstream.text.chat_format import ChatFormat
from flashstream.text.reply_parser import ReplyParser, create_splitter
from flashstream.text.tool_calls.argument_types import ParameterSchema
from flashstream.text.tool_calls.syntax import ParsedCall

TOOLS = {"add": {"properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}, "now": {}}
ADD, NOW = ParsedCall("add", {"a": 1, "note": "2"}), ParsedCall("now", {})
ARGUMENTS = '{"a": 1, "note": "2"}'
JSON = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
BARE = JSON.replace("arguments", "parameters")
CALL = f"<tool_call>\n{JSON}\n</tool_call>"
UNKNOWN = CALL.replace("add", "rm")
PARAMETERS = "<parameter=a>\n1\n</parameter>\n<parameter=note>\n2\n</parameter>\n"
FUNCTION = f"<function=add>\n{PARAMETERS}</function>"
TAGGED = f"<tool_call>\n{FUNCTION}\n</tool_call>"
REASONING = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TO_ADD = f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}"
DEEPSEEK = (
    f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>add\n```json\n{ARGUMENTS}\n```"
    "<|tool_call_end|><|tool_calls_end|>"
).translate({ord("|"): "\uff5c", ord("_"): "\u2581"})
QUOTED = f"see </tool_call> {CALL} [TOOL_CALLS] </think> }} ```"


def create_note_call(note):
    return ParsedCall("add", {"a": 1, "note": note})


def parse_reply(template, text, is_truncated=False, stop_strings=(), tools=TOOLS):
    """Return reasoning, answer and calls, which must not depend on how `text` is split."""
    chat_format = ChatFormat(template, {})
    prompt, results = chat_format.render([{"role": "user", "content": "Hi"}]), []
    for text_deltas in [text, *([text[:offset], text[offset:]] for offset in range(len(text) + 1))]:
        reply = ReplyParser(
            create_splitter(chat_format.dialect, prompt, tools), tools, stop_strings
        )
        parts = [*map(reply.feed, text_deltas), reply.finish(is_truncated)]
        results.append((*map("".join, zip(*parts, strict=True)), reply.calls))
        assert results[-1] == results[0], text_deltas
    return results[0]


@pytest.mark.parametrize("tools", [TOOLS, {}])
@pytest.mark.parametrize(
    ("template", "text", "reasoning", "answer"),
    [
        (t.PLAIN, " a <think> b < c ", "", " a <think> b < c "),
        (t.PLAIN, "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (t.HERMES, "\n<think>\n\n</think>\n\nYes.", "", "Yes."),
        (t.HERMES, "</think>\n\nYes.", "", "Yes."),
        (t.HERMES, "<think>Cut sho</thi", "Cut sho</thi", ""),
        (t.HERMES, "<think>A</think><think>B</think>Yes.", "A\nB", "Yes."),
        (t.HERMES, "Well.\n<think>Hm.</think>\nYes.", "Hm.", "Well.\nYes."),
        (t.HERMES, "So:\n```\n<think>a</think>\n```\n", "", "So:\n```\n<think>a</think>\n```\n"),
        (t.THINKING, "Hm <b.\n</think>\n\nYes.", "Hm <b.", "Yes."),
        (t.THINKING, "<think>\nHm.</think>Yes.", "Hm.", "Yes."),
        (t.THINKING, "Use <tool_call> tags?</think>No.", "Use <tool_call> tags?", "No."),
        (t.MISTRAL, "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        (t.GRANITE_THINKING, "<think>Hm.</think><response>Yes.</response>", "Hm.", "Yes."),
        (t.GRANITE_PROSE, "Here is my thought process:\nA\nHere is my response:\nB", "A", "B"),
        (t.CHANNELS, f"{REASONING}<|channel|>final<|message|>Yes.", "Hm.", "Yes."),
        (t.CHANNELS, "<|channel|>analysis<|message|>A<|channel|>final<|message|>B", "A", "B"),
        (t.CHANNELS, "<|channel|>analysis to=python<|message|>1+1", "1+1", ""),
        (t.CHANNELS, "Yes.", "", "Yes."),
    ],
)
def test_reasoning_is_split_from_answer(template, text, reasoning, answer, tools):
    assert parse_reply(template, text, tools=tools) == (reasoning, answer, [])


@pytest.mark.parametrize(
    ("template", "text", "calls"),
    [
        (t.HERMES, f"{CALL}\n{CALL}", [ADD, ADD]),
        (t.HERMES, f"<tool_call>\n{JSON}\n<tool_call>\n{JSON}", [ADD, ADD]),
        (t.HERMES, f"<tool_call>\n{JSON}\n{JSON}\n</tool_call>", [ADD, ADD]),
        (t.HERMES, f"{JSON}\n</tool_call>", [ADD]),
        (t.HERMES, f"```json\n{JSON}\n```\n```\n{JSON}\n```", [ADD, ADD]),
        (t.HERMES, f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>", [ADD]),
        (t.HERMES, f"```xml\n{CALL}\n```", [ADD]),
        (t.HERMES, f"<tool_call>{JSON[:-1]}</tool_call>", [ADD]),
        (t.HERMES, f"<tool_call>{JSON}}}</tool_call>", [ADD]),
        (t.HERMES, f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "add"}}', [ADD]),
        (t.HERMES, '<tool_call>{"name": "add", "a": 1, "note": "2"}', [ADD]),
        (
            t.HERMES,
            '<tool_call>{"name": "add", "note": "add"}',
            [ParsedCall("add", {"note": "add"})],
        ),
        (t.HERMES, '<tool_call>{"name": "now"}</tool_call>', [NOW]),
        (t.HERMES, "<tool_call>{'name': 'add', arguments: {'a': 1, 'note': '2',},}", [ADD]),
        (t.HERMES, CALL.replace('"2"', "[True, None]"), [create_note_call([True, None])]),
        (t.HERMES, CALL.replace('"2"', '"a\n\\d \\"\\u00e9"'), [create_note_call('a\n\\d "é')]),
        (t.HERMES, CALL.replace('"2"', json.dumps(QUOTED)), [create_note_call(QUOTED)]),
        (t.TAGS, f"{TAGGED}\n{TAGGED}", [ADD, ADD]),
        (t.TAGS, FUNCTION, [ADD]),
        (t.TAGS, "<tool_call>\n<function=now>\n</function>\n</tool_call>", [NOW]),
        (t.TAGS, TAGGED.replace("2\n</parameter>", "2"), [ADD]),
        (t.TAGS, TAGGED.replace("2\n</parameter>", "2") + TAGGED, [ADD, ADD]),
        (t.TAGS, TAGGED.replace("</parameter>\n", ""), [ADD]),
        (t.TAGS, TAGGED.replace("</function>", ""), [ADD]),
        (t.TAGS, TAGGED.partition("2")[0] + "2", [ADD]),
        (t.TAGS, TAGGED.replace("\n", ""), [ADD]),
        (t.TAGS, TAGGED.replace("2", " x\n\n"), [create_note_call(" x\n\n")]),
        (t.TAGS, TAGGED.replace("2", QUOTED), [create_note_call(QUOTED)]),
        (
            t.TAGS,
            TAGGED.replace("2", "</parameter>. </function>"),
            [create_note_call("</parameter>. </function>")],
        ),
        (t.TAGS, CALL, [ADD]),
        (t.GRANITE, f"<|tool_call|>[{JSON}, {JSON}]", [ADD, ADD]),
        (t.GRANITE, f"<tool_call>[{JSON}", [ADD]),
        (t.PLAIN, f"<|tool_call|>[{JSON}]<|/tool_call|>", [ADD]),
        (t.PLAIN, f"functools[{JSON}]", [ADD]),
        (t.PLAIN, DEEPSEEK, [ADD]),
        (t.OLD_MISTRAL, f'[TOOL_CALLS] [{JSON[:-1]}, "id": "abcdefghi"}}]', [ADD]),
        (t.MISTRAL, f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}", [ADD, NOW]),
        (t.MISTRAL, f"[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", [ADD]),
        (t.MISTRAL, f"[TOOL_CALLS]add{ARGUMENTS}", [ADD]),
        (t.LLAMA, f"{BARE}; {BARE}", [ADD, ADD]),
        (t.LLAMA, f"<|python_tag|>{BARE}\n{BARE}", [ADD, ADD]),
        (t.LLAMA, f'{{"type": "function", {BARE[1:]}', [ADD]),
        (t.LLAMA, f'{{"type": "function", "function": {BARE}}}', [ADD]),
        (t.LLAMA, '{"name": "now"}', [NOW]),
        (t.LLAMA, f"<function=add>{ARGUMENTS}</function>", [ADD]),
        (t.CHANNELS, TO_ADD, [ADD]),
        (t.CHANNELS, f" to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}", [ADD]),
        (t.CHANNELS, f"{TO_ADD}<|call|><|start|>assistant{TO_ADD}", [ADD, ADD]),
        (t.CHANNELS, "<|channel|>commentary to=functions.now<|message|>", [NOW]),
    ],
)
def test_calls_are_parsed(template, text, calls):
    assert parse_reply(template, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (t.HERMES, f"So:\n{CALL}\nand\n{CALL}\nDone.", ("", "So:\nand\nDone.", [ADD, ADD])),
        (t.HERMES, f"```\nx\n```\n{CALL}", ("", "```\nx\n```", [ADD])),
        (t.HERMES, f"{CALL}\n{UNKNOWN}\n{CALL}", ("", UNKNOWN, [ADD, ADD])),
        (t.HERMES, f'<tool_call>{{"a</tool_call>{CALL}', ("", '<tool_call>{"a</tool_call>', [ADD])),
        (t.LLAMA, f"I will add. {BARE}", ("", "I will add.", [ADD])),
        (t.THINKING, f"Hm.\n{CALL}\n</think>", ("Hm.", "", [ADD])),
        (t.THINKING, f"Hm.\n{TAGGED}", ("Hm.", "", [ADD])),
        (t.THINKING, f"Hm.\n{CALL}\nYes.</think>{CALL}", ("Hm.\nYes.", "", [ADD])),
        (t.THINKING, f"Maybe {JSON}</think>No.", (f"Maybe {JSON}", "No.", [])),
        (t.MISTRAL, f"[THINK]Hm.[/THINK]So[TOOL_CALLS]add[ARGS]{ARGUMENTS}", ("Hm.", "So", [ADD])),
        (t.CHANNELS, REASONING + TO_ADD, ("Hm.", "", [ADD])),
    ],
)
def test_text_around_calls_is_preserved(template, text, expected):
    assert parse_reply(template, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        UNKNOWN,
        '{"answer": 42}',
        ' {"name": "Bob", "parameters": {}} \n',
        '{"name": "add", "description": "Adds", "parameters": {}}',
        "a [b] {c} ```json\n[1]\n``` <tool_call> d ",
        '<tool_call>{"name": "add", "arguments": {"a": 1e999}}',
        '<tool_call>{"name": "add", "arguments": [1]}',
        '<tool_call>{"name": "add", "arguments": {',
        "<function=add>\na is 1\n</function>",
    ],
)
def test_invalid_call_remains_text(text):
    assert parse_reply(t.LLAMA, text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "min_complete_text"),
    [
        (CALL, f"<tool_call>\n{JSON}"),
        (TAGGED, f"<tool_call>\n{FUNCTION}"),
        (f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}", f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}"),
        (BARE, BARE),
    ],
)
def test_truncated_call_never_loses_arguments(text, min_complete_text):
    for length in range(len(text) + 1):
        reply = ReplyParser(tools=TOOLS)
        answer = reply.feed(text[:length]).answer + reply.finish(is_truncated=True).answer
        assert (answer, reply.calls) == (
            ("", [ADD]) if length >= len(min_complete_text) else (text[:length], [])
        )


def test_complete_calls_before_truncation_are_returned():
    assert parse_reply(t.GRANITE, f"<|tool_call|>[{JSON}, {JSON[:30]}", True) == (
        "",
        JSON[:30],
        [ADD],
    )


@pytest.mark.parametrize(
    ("template", "text", "stop_strings", "expected"),
    [
        (t.HERMES, "one two\n", ["\n"], ("", "one two", [])),
        (t.HERMES, "one two three", ["three", "two"], ("", "one ", [])),
        (t.LLAMA, '{"name": "Bob", "age": 3}', ["age"], ("", '{"name": "Bob", "', [])),
        (t.HERMES, f"{CALL}\nObservation: {CALL}", ["Observation"], ("", "", [ADD])),
        (t.HERMES, CALL + CALL, ["</tool_call>"], ("", "", [ADD])),
        (t.THINKING, "A\n\nB</think>\n\nC\n\nD", ["\n\n"], ("A\n\nB", "C", [])),
    ],
)
def test_stop_string_ends_answer(template, text, stop_strings, expected):
    assert parse_reply(template, text, stop_strings=stop_strings) == expected


def test_text_resembling_call_is_not_buffered():
    reply = ReplyParser(tools=TOOLS)
    text = "Write <tool_call> or ```json\n[1, {2}]\n``` here"
    assert "".join(reply.feed(character).answer for character in text) == text


STRING, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [STRING, NULL]}, "3.10", "3.10"),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"oneOf": [NULL, {"$ref": "#/$defs/name"}]}, "true", "true"),
        ({"allOf": [{"description": "A"}, {"$ref": "#/$defs/name"}]}, "[1]", "[1]"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "7", 7),
        ({"type": ["integer", "string"]}, "7", "7"),
        ({"type": ["string", "array"]}, "['a']", ["a"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["auto", 1]}, "1", 1),
        ({"enum": ["auto", 1]}, '"auto"', "auto"),
        ({"const": "null"}, "null", "null"),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/$defs/loop"}, "3.10", "3.10"),
        ({}, "3.10", "3.10"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
@pytest.mark.parametrize("keyword", ["properties", "additionalProperties", "$ref", "allOf"])
def test_argument_type_is_inferred_from_schema(schema, text, expected, keyword):
    plain = {"properties": {"x": schema}}
    loop = {"anyOf": [STRING, {"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/loop"}]}
    value = {"properties": {"x": schema}, "$ref": "#/$defs/plain", "allOf": [{}, plain]}
    root = {
        keyword: value.get(keyword, schema),
        "$defs": {"name": STRING, "plain": plain, "loop": loop},
    }
    actual = ParameterSchema(root).parse_argument("x", text)
    assert (actual, type(actual)) == (expected, type(expected))
