"""The Responses, Messages and chat completions APIs, through their official clients."""

import json
import re
from itertools import groupby

import anthropic
import chat_templates as t
import openai
import pydantic
import pytest
from scripting import script_replies

from flashstream.server import limits
from flashstream.server.protocols import responses

USER_MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
FUNCTION = {"name": "write", "description": "Writes.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
TOOLS = [{"type": "function", **FUNCTION}]
CLAUDE_TOOLS = [{"name": "write", "description": "Writes.", "input_schema": SCHEMA}]
UNSATISFIABLE_FORMAT = {"type": "json_schema", "schema": {"$ref": "other.json"}}
FILE = 'print("é😀")\n' * 8


def format_call(text, name="write", key="text"):
    serialized = json.dumps({"name": name, "arguments": {key: text}}, ensure_ascii=False)
    return f"<tool_call>{serialized}</tool_call>"


CALL_REPLY = f"<think>Hm.</think>So.\n{format_call(FILE)}{format_call('b')}"
TRUNCATED_CALL = format_call("the quick fox jumps").partition(" jumps")[0]


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


@pytest.fixture
def client(client, monkeypatch):
    """Validate each response and event against the protocol's published schema."""
    monkeypatch.setattr(client, "_strict_response_validation", True)
    return client


@pytest.fixture
def claude(client):
    url = str(client.base_url).removesuffix("/v1/")
    options = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=url, api_key="none", **options) as claude:
        yield claude


def script_agent(client, *replies):
    return script_replies(client.served, t.AGENT, *replies)


def create_response(client, stream, **options):
    """Return the response and its events."""
    options = {"model": "any", "input": "Hi", **options}
    if not stream:
        return client.responses.create(**options), []
    with client.responses.stream(**options) as streamed:
        events = list(streamed)
    assert [item.sequence_number for item in events] == list(range(len(events)))
    return events[-1].response, events


def create_message(claude, stream, **options):
    options = {"model": "any", "messages": USER_MESSAGES, "max_tokens": 600, **options}
    if not stream:
        return claude.messages.create(**options), []
    with claude.messages.stream(**options) as streamed:
        events = [item for item in streamed if re.match("message|content_block", item.type)]
        return streamed.get_final_message(), events


def list_event_types(events):
    return [kind for kind, _ in groupby(item.type.removeprefix("response.") for item in events)]


streamed_and_not = pytest.mark.parametrize("stream", [False, True])


@streamed_and_not
def test_responses_completes_a_tool_round_trip(client, stream):
    with script_agent(client, CALL_REPLY, "Done.") as prompts:
        first, _ = create_response(client, stream, tools=TOOLS, instructions="Be brief.")
        reasoning, text, *calls = first.output
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
        ]
        items = [*USER_MESSAGES, *first.output, *results]
        second, _ = create_response(
            client, stream, tools=TOOLS, instructions="Be brief.", input=items
        )
    assert (reasoning.content[0].text, text.content[0].text) == ("Hm.", "So.")
    assert [json.loads(item.arguments)["text"] for item in calls] == [FILE, "b"]
    assert (first.status, first.model, second.output_text) == ("completed", "tiny", "Done.")
    assert prompts[1] == f"{prompts[0]}{CALL_REPLY}</s>tool: ok</s>tool: ok</s>assistant: "
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < 8


@streamed_and_not
def test_messages_completes_a_tool_round_trip(client, claude, stream):
    hint = {"cache_control": {"type": "ephemeral"}}
    options = {"tools": CLAUDE_TOOLS, "system": [{"type": "text", "text": "Be kind.", **hint}]}
    with script_agent(client, CALL_REPLY, "Done.") as prompts:
        first, _ = create_message(claude, stream, **options, **hint)
        thinking, text, *calls = first.content
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "ok"} for c in calls]
        reply = {"role": "assistant", "content": first.content}
        messages = [*USER_MESSAGES, reply, {"role": "user", "content": results}]
        second, _ = create_message(claude, stream, **options, messages=messages)
        counted = claude.messages.count_tokens(model="any", messages=messages, **options)
    assert (thinking.thinking, text.text, first.model) == ("Hm.", "So.", "tiny")
    assert [item.input["text"] for item in calls] == [FILE, "b"]
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert prompts[1] == f"{prompts[0]}{CALL_REPLY}</s>tool: ok</s>tool: ok</s>assistant: "
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert second.usage.input_tokens < 40


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_k": 30, "seed": 3}])
@streamed_and_not
def test_each_protocol_gives_the_same_tokens(client, claude, monkeypatch, stream, sampling):
    sequences, create_sequence = [], client.served.create_sequence
    monkeypatch.setitem(client.served.text._config, "chat_template", t.AGENT)
    monkeypatch.setattr(
        client.served,
        "create_sequence",
        lambda *a, **k: sequences.append(create_sequence(*a, **k)) or sequences[-1],
    )
    extra, messages = (
        sampling | {"ignore_eos": True},
        [{"role": "system", "content": "Be."}, *USER_MESSAGES],
    )
    chat = client.chat.completions.create(
        model="any", messages=messages, tools=CHAT_TOOLS, max_tokens=40, extra_body=extra
    )
    response, _ = create_response(
        client, stream, instructions="Be.", tools=TOOLS, max_output_tokens=40, extra_body=extra
    )
    answer, _ = create_message(
        claude, stream, system="Be.", tools=CLAUDE_TOOLS, max_tokens=40, extra_body=extra
    )
    assert response.output[-1].status == "incomplete"
    assert sequences[0].history == sequences[1].history == sequences[2].history
    assert chat.choices[0].message.content == response.output_text == answer.content[-1].text
    assert (response.incomplete_details.reason, answer.stop_reason) == (
        "max_output_tokens",
        "max_tokens",
    )


def test_the_events_of_a_response_come_in_order(client):
    with script_agent(client, CALL_REPLY):
        _, events = create_response(client, True, tools=TOOLS)

    def wrap_item(*inner_events):
        return ["output_item.added", *inner_events, "output_item.done"]

    def wrap_part(name):
        return wrap_item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    calls = wrap_item("function_call_arguments.delta", "function_call_arguments.done") * 2
    items = [*wrap_part("reasoning_text"), *wrap_part("output_text"), *calls]
    assert list_event_types(events) == ["created", "in_progress", *items, "completed"]


def test_the_events_of_a_message_come_in_order(client, claude):
    with script_agent(client, CALL_REPLY):
        answer, events = create_message(claude, True, tools=CLAUDE_TOOLS)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert list_event_types(events) == [
        "message_start",
        *block * 4,
        "message_delta",
        "message_stop",
    ]
    assert answer.content[0].signature


def stream_chat_arguments(client, **options):
    with client.chat.completions.stream(model="any", messages=USER_MESSAGES, **options) as stream:
        deltas = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
        return deltas, stream.current_completion_snapshot.choices[0]


def test_call_arguments_are_streamed_in_each_protocol(client, claude):
    with script_agent(client, *[format_call(FILE)] * 3):
        chat, choice = stream_chat_arguments(client, tools=CHAT_TOOLS)
        _, events = create_response(client, True, tools=TOOLS)
        _, message_events = create_message(claude, True, tools=CLAUDE_TOOLS)
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == (
        "tool_calls",
        "write",
    )
    for deltas in (
        chat,
        [item.delta for item in events if item.type.endswith("arguments.delta")],
        [item.delta.partial_json for item in message_events if item.type == "content_block_delta"],
    ):
        assert json.loads("".join(deltas)) == {"text": FILE}
        assert max(map(len, deltas)) < len(FILE) / 4


def test_only_the_first_call_is_streamed_without_parallel_calls(client):
    with script_agent(client, CALL_REPLY):
        _, choice = stream_chat_arguments(client, tools=CHAT_TOOLS, parallel_tool_calls=False)
    assert [json.loads(c.function.arguments) for c in choice.message.tool_calls] == [{"text": FILE}]


def test_truncated_streamed_call_is_incomplete_and_accepted_in_history(client, claude):
    with script_agent(client, TRUNCATED_CALL, TRUNCATED_CALL, TRUNCATED_CALL, "Sorry.") as prompts:
        _, choice = stream_chat_arguments(client, tools=CHAT_TOOLS)
        answer, _ = create_message(claude, True, tools=CLAUDE_TOOLS)
        response, _ = create_response(client, True, tools=TOOLS)
        broken, text = response.output
        result = {"type": "function_call_output", "call_id": broken.call_id, "output": "No JSON."}
        create_response(client, False, tools=TOOLS, input=[*USER_MESSAGES, broken, result])
    assert (
        choice.message.tool_calls[0].function.arguments
        == broken.arguments
        == '{"text": "the quick fox'
    )
    assert (
        choice.message.content == text.content[0].text == answer.content[-1].text == TRUNCATED_CALL
    )
    assert (choice.finish_reason, broken.status) == ("stop", "incomplete")
    assert answer.stop_reason == "schema_enforcement_failed"
    assert format_call("the quick fox") in prompts[-1]


def test_any_prefix_of_arguments_is_accepted_in_history(client):
    def send_back(arguments):
        call_item = {
            "type": "function_call",
            "call_id": "a",
            "name": "write",
            "arguments": arguments,
        }
        create_response(client, False, input=[*USER_MESSAGES, call_item], max_output_tokens=0)

    serialized_arguments = json.dumps({"a": [-1.5, True], "b": '"\x01'})
    for length in range(len(serialized_arguments)):
        send_back(serialized_arguments[:length])


@streamed_and_not
def test_custom_and_namespaced_tools_round_trip(client, stream):
    inner = [{"type": "custom", "name": "patch"}, *TOOLS]
    tools = [{"type": "namespace", "name": "fs", "description": "Files.", "tools": inner}]
    tools += [{"type": "web_search"}]
    reply = format_call(FILE, "fs__patch", "input") + format_call("b", "fs__write")
    with script_agent(client, reply, "Done.") as prompts:
        first, events = create_response(client, stream, tools=tools)
        patch, write = first.output
        image = [{"type": "input_image", "image_url": "data:"}]
        result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": image}
        create_response(client, False, tools=tools, input=[*USER_MESSAGES, patch, write, result])
    assert (patch.type, patch.namespace, patch.name, patch.input) == (
        "custom_tool_call",
        "fs",
        "patch",
        FILE,
    )
    assert (write.type, write.namespace, write.name) == ("function_call", "fs", "write")
    assert prompts[1].startswith(f"{prompts[0]}{reply}</s>tool: [input_image, left out")
    assert "web_search" not in prompts[0]
    deltas = [item.delta for item in events if item.type.endswith("call_input.delta")]
    assert not stream or ("".join(deltas), len(deltas) > 8) == (FILE, True)


class Note(pydantic.BaseModel):
    count: bool


def test_formats_and_forced_tools_follow_their_schemas(client, claude):
    with script_agent(client, "no JSON"):
        assert isinstance(
            client.responses.parse(model="any", input="Hi", text_format=Note).output_parsed, Note
        )
    with script_agent(client, "no JSON"):
        parsed = claude.messages.parse(
            model="any", messages=USER_MESSAGES, max_tokens=99, output_format=Note
        )
    assert isinstance(parsed.parsed_output, Note)
    flag = {
        "name": "flag",
        "input_schema": Note.model_json_schema() | {"additionalProperties": False},
    }
    with script_agent(client, "no call"):
        choice = {"type": "tool", "name": "flag"}
        answer, _ = create_message(claude, False, tools=[*CLAUDE_TOOLS, flag], tool_choice=choice)
    Note.model_validate(answer.content[0].input)
    with script_agent(client, "no call"):
        tool = {"type": "function", "name": "flag"}
        tools = [*TOOLS, tool | {"parameters": flag["input_schema"]}]
        response, _ = create_response(client, False, tools=tools, tool_choice=tool)
    Note.model_validate_json(response.output[0].arguments)


def test_only_the_allowed_tools_are_offered(client):
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "write"}],
    }
    with script_agent(client, "") as prompts:
        create_response(
            client, False, tools=[*TOOLS, TOOLS[0] | {"name": "erase"}], tool_choice=allowed
        )
    assert ("write" in prompts[0], "erase" in prompts[0]) == (True, False)


@streamed_and_not
def test_matched_stop_sequence_is_reported(client, claude, stream):
    with script_agent(client, "one two three"):
        answer, _ = create_message(claude, stream, stop_sequences=["six", " two"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        "one",
        "stop_sequence",
        " two",
    )


def test_prefilled_reply_is_continued(client, claude):
    with script_replies(client.served, t.THINKING, " fox") as prompts:
        answer, _ = create_message(
            claude, False, messages=[*USER_MESSAGES, {"role": "assistant", "content": "A"}]
        )
    assert (prompts[0].endswith("</think>\n\nA"), answer.content[0].text) == (True, " fox")


def test_thinking_is_switched_and_any_effort_is_accepted(client, claude):
    template, effort = "{{ enable_thinking }}." + t.PLAIN, {"output_config": {"effort": "max"}}
    with script_replies(client.served, template, "", "", "", "") as prompts:
        create_message(claude, False)
        create_message(claude, False, thinking={"type": "enabled", "budget_tokens": 1024})
        create_message(claude, False, thinking={"type": "disabled"}, **effort)
        create_response(client, False, reasoning={"effort": "none"})
    assert [item.partition(".")[0] for item in prompts] == ["", "True", "False", "False"]
    with script_replies(client.served, t.PLAIN, "Yes.", "Yes."):
        assert create_message(claude, False, **effort)[0].content[0].text == "Yes."
        assert create_response(client, False, reasoning={"effort": "high"})[0].output_text == "Yes."


def test_billing_header_is_removed_from_the_prompt(client, claude):
    system = [{"type": "text", "text": item} for item in ("x-anthropic-billing-header: 1", "Be.")]
    with script_agent(client, "") as prompts:
        create_message(claude, False, system=system)
    assert prompts[0].startswith("system: Be.</s>")


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "stores nothing"),
        ({"background": True}, "background", "only as false"),
        ({"input": []}, "input", "at least 1"),
        ({"tools": [{"type": "file_search"}]}, "tools.0", "file_search"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        (
            {"input": [{**USER_MESSAGES[0], "content": [{"type": "text"}]}]},
            "input.0.content.0.text",
            "string",
        ),
        ({"input": [{"role": "robot", "content": "a"}]}, "input.0.role", "assistant"),
        ({"input": [{"type": "function_call", "call_id": "a"}]}, "input.0.name", "required"),
        ({"input": [{"role": "assistant", "content": ""}]}, "input", "no content"),
        (
            {"input": [*USER_MESSAGES, {"type": "compaction_trigger"}]},
            "input",
            "compaction_trigger",
        ),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools.0.name", "pattern"),
        ({"tool_choice": {"type": "function", "name": 1}}, "tool_choice.name", "string"),
        ({"text": {"format": UNSATISFIABLE_FORMAT}}, "text.format", "schema"),
        ({"tools": [{"type": "namespace", "name": "n" * 128, "tools": TOOLS}]}, "tools", "128"),
        ({"multi_agent": {"enabled": True}}, "multi_agent", "only as"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"wings": 2}, "wings", "not supported"),
    ],
)
def test_responses_errors_name_the_parameter(client, options, param, cause):
    with pytest.raises(openai.BadRequestError) as error_info:
        create_response(client, False, extra_body=options)
    assert (error_info.value.param, cause in error_info.value.message) == (param, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"messages": [{**USER_MESSAGES[0], "content": [{"type": "tool_result"}]}]},
            "content.0.tool_use_id",
        ),
        ({"output_config": {"format": UNSATISFIABLE_FORMAT}}, "output_config.format: "),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"thread": {"type": "create"}}, "stores nothing"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "no thinking"),
        ({"messages": [{"role": "user", "content": "a b " * 70_000}]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"tool_choice": {"type": "tool"}}, "name"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"system": 3}, "system"),
    ],
    ids=range(11),
)
def test_messages_errors_have_anthropics_shape(claude, options, cause):
    with pytest.raises(anthropic.BadRequestError) as error_info:
        create_message(claude, False, extra_body=options)
    body = anthropic.types.ErrorResponse.model_validate(error_info.value.body)
    assert (body.error.type, cause in body.error.message) == ("invalid_request_error", True)


def test_tokens_are_counted_past_the_context(client, claude):
    messages = [{"role": "user", "content": "a b " * 70_000}]
    counted = claude.messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens > client.served.context


def test_failed_pass_ends_each_stream_with_its_protocols_error(client, claude, monkeypatch):
    monkeypatch.setattr(client.served.engine, "step", lambda *arguments: 1 / 0)
    response, _ = create_response(client, True)
    assert (response.status, response.error.message) == ("failed", "division by zero")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        create_message(claude, True)


def test_long_prefill_sends_keep_alive_events(client, claude, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_INTERVAL_S", 0.001)
    monkeypatch.setattr(responses, "MAX_EVENT_INTERVAL_S", 0)
    with script_agent(client, "Yes.", "Yes."):
        response, events = create_response(client, True, input="b a " * 2000)
        with claude.messages.with_streaming_response.create(
            model="any",
            messages=[{"role": "user", "content": "c a " * 2000}],
            max_tokens=9,
            stream=True,
        ) as raw:
            assert "event: ping" in raw.iter_lines()
    assert response.output_text == "Yes."
    assert sum(item.type == "response.in_progress" for item in events) > 1
