"""Nothing that a client keeps in its history, or sends with every turn, ends the conversation."""

import json
import typing
from collections.abc import Iterable

import chat_templates as t
import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from scripting import script_replies
from typing_extensions import get_type_hints, is_typeddict

from flashstream.server import limits

USER = {"role": "user", "content": "Hi"}
ROUTES = ["chat/completions", "responses", "messages"]
TEMPLATE = "{{ reasoning_effort }}" + t.AGENT


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


@pytest.fixture
def get_prompt(client, http_client):
    def post_history(route, history, template=TEMPLATE, **fields):
        history_key = "input" if route == "responses" else "messages"
        with script_replies(client.served, template) as prompts:
            response = http_client.post(route, content=json.dumps({history_key: history, **fields}))
        assert response.status_code == 200, (response.text, str(history)[:2000])
        return prompts[0]

    return post_history


def generate_examples(hint, depth=0):
    """Values of an SDK's request type, which together use each member of each union in it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hasattr(hint, "__value__"):
        return generate_examples(hint.__value__, depth)
    if origin is typing.Annotated:
        return generate_examples(arguments[0], depth)
    if origin is typing.Union:
        return [example for member in arguments for example in generate_examples(member, depth)]
    if origin is typing.Literal:
        return [arguments[0]]
    if origin in (list, Iterable):
        return [generate_examples(arguments[0], depth)]
    if is_typeddict(hint) and depth < 4:
        hints = get_type_hints(hint).items()
        fields = {key: values for key, h in hints if (values := generate_examples(h, depth + 1))}
        example_count = max(map(len, fields.values()), default=1) if depth < 3 else 1
        return [
            {key: values[index % len(values)] for key, values in fields.items()}
            for index in range(example_count)
        ]
    return {str: ["x"], int: [1], float: [1.0], bool: [False], dict: [{}]}.get(origin or hint, [])


def test_every_message_type_of_chat_completions_is_accepted(get_prompt):
    history = generate_examples(ChatCompletionMessageParam)
    assert "[input_audio, left out" in get_prompt("chat/completions", history)


def test_every_item_type_of_responses_is_accepted(get_prompt):
    examples = generate_examples(BetaResponseInputItemParam)
    history = [item for item in examples if item["type"] != "item_reference"]
    assert len({item["type"] for item in history}) > 35
    reset = {"type": "configuration_update", "text": {"format": {"type": "text"}}}
    assert "[agent_message from x" in get_prompt("responses", [*history, reset, USER])


def test_every_block_type_of_messages_is_accepted(get_prompt):
    blocks = generate_examples(BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    history = [
        {"role": "user" if block["type"] == "tool_result" else "assistant", "content": [block]}
        for block in blocks
    ]
    assert "[image, left out" in get_prompt("messages", [USER, *history, USER])


def create_tool_turn(route, content):
    if route == "responses":
        call = {"type": "function_call", "call_id": "a", "name": "look"}
        return [call, {"type": "function_call_output", "call_id": "a", "output": content}]
    if route == "messages":
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]}
    return [call, {"role": "tool", "tool_call_id": "a", "content": content}]


@pytest.mark.parametrize("route", ROUTES)
def test_images_do_not_count_towards_the_body_limit(client, get_prompt, route):
    data = "A" * 2 * limits.get_max_body_bytes(client.served.context)
    image = {
        "chat/completions": {"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}},
        "responses": {"type": "input_image", "image_url": f"data:;base64,{data}"},
        "messages": {"source": {"data": data, "type": "base64"}, "type": "image"},
    }[route]
    history = [{"role": "user", "content": [image]}, *create_tool_turn(route, [image]) * 3]
    prompt, note = get_prompt(route, history), f"[{image['type']}, left out"
    assert (prompt.count(f"user: {note}"), prompt.count(f"tool: {note}")) == (1, 3)


def test_text_past_the_body_limit_is_reported_as_an_overflow(client, http_client):
    message = {"role": "user", "content": "a" * limits.get_max_body_bytes(client.served.context)}
    response = http_client.post("chat/completions", json={"messages": [message]})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (413, "context_length_exceeded")
    assert "maximum context length is" in error["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_unpaired_surrogates_and_unknown_parts_are_replaced(get_prompt, route):
    content = [{"type": "text", "text": "😀\ud83d"}, {"type": "hologram"}]
    prompt = get_prompt(route, [USER, *create_tool_turn(route, content)])
    assert "tool: 😀\ufffd\n[hologram, left out" in prompt


def test_python_replaces_unpaired_surrogates_and_images(client):
    content = [{"type": "text", "text": "a\ud83d"}, {"type": "image_url"}]
    with script_replies(client.served, t.PLAIN) as prompts:
        client.served.chat([{"role": "user", "content": content}]).read()
    assert prompts[0].startswith("user: a\ufffd\n[image_url, left out")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r'{"a": "\ud83d"}', {"a": "\ufffd"}),
        ("{'a': 1,}", {"a": 1}),
        ("[1]", {"arguments": "[1]"}),
        ("not JSON", {"arguments": "not JSON"}),
    ],
)
def test_malformed_arguments_in_a_history_are_accepted(get_prompt, arguments, expected):
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": arguments}
    assert json.dumps(expected, ensure_ascii=False) in get_prompt("responses", [USER, call])


def test_text_documents_reach_the_model(get_prompt):
    source = {"data": "The text.", "type": "text"}
    blocks = [
        {"type": "document", "source": source, "title": "Notes", "context": "Old."},
        {"type": "document", "source": {"type": "base64", "data": "QUJD"}, "title": "Scan"},
        {"type": "search_result", "source": "b.txt", "content": [{"type": "text", "text": "B"}]},
    ]
    assert get_prompt("messages", [{"role": "user", "content": blocks}]).startswith(
        "user: [document Notes]\nOld.\nThe text.\n"
        "[document Scan, left out: only text can be read]\n[search_result b.txt]\nB</s>"
    )


def test_system_messages_change_tools_and_effort_and_can_be_cleared(get_prompt):
    tools = {name: {"name": name, "input_schema": {}} for name in ("kept", "removed", "added")}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "removed"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": tools["added"]},
        },
    ]
    history = [
        USER,
        {"role": "system", "content": changes},
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "system", "content": "cleared", "clear_at": "next_user_message"},
        USER,
        {"role": "system", "content": "current", "clear_at": "next_user_message"},
    ]
    prompt = get_prompt(
        "messages",
        history,
        tools=[tools["kept"], tools["removed"], {"type": "tool_search_tool_regex_20251119"}],
        output_config={"effort": "high", "task_budget": {"type": "tokens", "total": 64000}},
        diagnostics={"previous_message_id": None},
    )
    words = [word for word in (*tools, "cleared", "current") if word in prompt]
    assert (prompt[:3], words) == ("low", ["kept", "added", "current"])


def test_a_configuration_update_changes_tools_and_effort(get_prompt):
    tools = {name: {"type": "function", "name": name} for name in ("kept", "removed", "added")}
    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "low"},
        "tools": {"add": [{"definition": tools["added"]}], "remove": [tools["removed"]]},
    }
    prompt = get_prompt("responses", [update, USER], tools=[tools["kept"], tools["removed"]])
    assert (prompt[:3], [name for name in tools if name in prompt]) == ("low", ["kept", "added"])


def test_an_output_without_a_call_id_follows_its_call_or_becomes_a_user_message(get_prompt):
    output = {"type": "function_call_output", "name": "look", "output": "Done."}
    message = {"type": "agent_message", "author": "a", "recipient": "b", "content": "Go."}
    call = create_tool_turn("responses", "")[0]
    assert get_prompt("responses", [USER, call, message, output, output]).endswith(
        "tool: Done.</s>user: [agent_message from a to b]\nGo.</s>"
        "user: [output of look]\n<tool_response>\nDone.\n</tool_response></s>assistant: "
    )


def test_a_result_without_a_call_is_adapted_for_a_template_that_rejects_it(get_prompt):
    template = (
        "{% if messages[1] and messages[1].role == 'tool' %}{{ raise_exception('') }}{% endif %}"
    )
    history = [USER, {"role": "tool", "content": "Done."}]
    assert "<tool_response>\nDone." in get_prompt("chat/completions", history, template + t.AGENT)


def test_chat_completions_offer_only_the_allowed_tools(get_prompt):
    tools = [{"type": "function", "function": {"name": name}} for name in ("fs:read", "erase")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    prompt = get_prompt("chat/completions", [USER], tools=tools, tool_choice=choice)
    assert ("fs:read" in prompt, "erase" in prompt) == (True, False)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"reasoning_effort": "medium"}),
        ("chat/completions", {"chat_template_kwargs": {"reasoning_effort": "medium"}}),
        ("responses", {"reasoning": {"effort": "medium"}}),
        ("messages", {"output_config": {"effort": "medium"}}),
    ],
)
def test_an_unlisted_effort_maps_to_the_nearest_level(get_prompt, route, fields):
    template = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 1 / 0 }}"
    assert get_prompt(route, [USER], template, **fields) == "high"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflowing_number_in_a_schema_is_echoed_as_valid_json(client, http_client, stream):
    schema = {"properties": {"a": {"type": "number", "maximum": "INF", "default": "INF"}}}
    tool = {"type": "function", "name": "look", "parameters": schema, "strict": True}
    text_format = {"type": "json_schema", "schema": schema}
    body = {"input": "Hi", "tools": [tool], "text": {"format": text_format}, "stream": stream}
    content = json.dumps(body | {"max_output_tokens": 1}).replace('"INF"', "1e999")
    with script_replies(client.served, t.AGENT) as prompts:
        response = http_client.post("responses", content=content)
    assert response.status_code == 200
    assert "Infinity" not in response.text + prompts[0]
