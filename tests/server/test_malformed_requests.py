"""A converted protocol returns 200 or 400, whichever value of a request is malformed."""

import json
import random

import chat_templates as t
import httpx2
import pytest
from scripting import script_replies

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "name": "write", "description": "Writes.", "parameters": SCHEMA}]


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


def corrupt_value(value, rng):
    """Return a copy of `value` with one member, at any depth, replaced or removed."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice([None, 0, -1, 1.5, True, "", "x", [], [None], [[]], {}, {"type": []}])
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = corrupt_value(copy[key], rng)
    return copy


VALID_BODIES = {
    "responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "write", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]},
            {"type": "agent_message", "author": "a", "content": "Hi"},
            {"type": "configuration_update", "tools": {"add": [{"definition": TOOLS[0]}]}},
        ],
        "tools": [*TOOLS, {"type": "namespace", "name": "n", "tools": TOOLS}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS},
        "text": {"format": {"type": "text"}},
    },
    "messages": {
        "system": [{"type": "text", "text": "Be."}],
        "messages": [
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "write", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": []}],
            },
            {
                "role": "system",
                "content": [
                    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "write"}},
                    {"type": "document", "source": {"type": "text", "data": "Hi"}},
                ],
            },
        ],
        "tools": [{"name": "write", "description": "Writes.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "stop_sequences": ["a"],
    },
}


@pytest.mark.parametrize("route", VALID_BODIES)
def test_malformed_request_is_answered_or_rejected(client, route):
    statuses = set()
    with (
        script_replies(client.served, t.AGENT),
        httpx2.Client(base_url=client.base_url, trust_env=False) as http,
    ):
        for seed in range(200):
            body = corrupt_value(VALID_BODIES[route], random.Random(seed))
            response = http.post(route, content=json.dumps(body))
            assert response.status_code in (200, 400), (body, response.text)
            statuses.add(response.status_code)
    assert statuses == {200, 400}
