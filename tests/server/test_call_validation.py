"""A strict tool's call is returned only if it fits the schema, however the model wrote it."""

import json

import chat_templates as t
import pytest
from scripting import script_replies

from flashstream.grammar.call_validation import validate_arguments

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}}]
USER_MESSAGES = [{"role": "user", "content": "Hi"}]
UNCONSTRAINED_CALLS = [
    (t.HERMES, '{"arguments": {"a": 2}, "name": "add"}'),
    (t.HERMES, "```json\n{'name': 'add', 'arguments': {'a': 2}}\n```"),
    (t.HERMES, "<|tool_call_start|>[add(a=2)]<|tool_call_end|>"),
    (t.GEMMA, "<think><|tool_call>call:add{a:2}<tool_call|></think>"),
]


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


def parse_finished_calls(client, stream):
    response = client.chat.completions.create(
        model="tiny", messages=USER_MESSAGES, tools=TOOLS, stream=stream
    )
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    arguments = "".join(call.function.arguments for m in messages for call in m.tool_calls or [])
    return choices[-1].finish_reason, json.loads(arguments) if arguments.endswith("}") else None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("template", "reply"), UNCONSTRAINED_CALLS, ids=range(4))
def test_only_a_valid_call_is_returned(client, template, reply, stream):
    with script_replies(client.served, template, reply, reply.replace("2", "7")):
        assert parse_finished_calls(client, stream) == ("tool_calls", {"a": 2})
        assert parse_finished_calls(client, stream) == ("stop", None)


def test_python_returns_an_invalid_call_as_text(client):
    valid_call = UNCONSTRAINED_CALLS[0][1]
    invalid_call = valid_call.replace("2", "7")
    with script_replies(client.served, t.HERMES, f"{invalid_call}\n{valid_call}"):
        answer = client.served.chat("Hi", tools=TOOLS)
        assert answer.read().strip() == invalid_call
    assert [call["function"]["arguments"] for call in answer.tool_calls] == ['{"a": 2}']


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^\p{L}\d$"}, "é1", "é\u0661"),
        ({"pattern": "b"}, 'a"b\n', "a"),
        ({"format": "date-time"}, "2027-01-09T10:00:00Z", "2027-01-09"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"items": [{"type": "string"}]}, ["a", 1], [1]),
        ({"type": "string", "nullable": True}, None, 1),
        ({"$ref": "#/definitions/a", "definitions": {"a": {"const": 1}}}, 1, 2),
    ],
)
def test_keywords_have_the_meaning_that_grammars_give_them(schema, valid, invalid):
    assert (validate_arguments(schema, valid), validate_arguments(schema, invalid)) == (True, False)
