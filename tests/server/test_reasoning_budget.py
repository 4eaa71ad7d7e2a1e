"""Reasoning ends at the request's token budget, in every dialect."""

from unittest import mock

import chat_templates as t
import pytest
from scripting import script_replies

import flashstream

USER_MESSAGES = [{"role": "user", "content": "Hi"}]
REASONING = "the quick fox"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"name": "add", "input_schema": SCHEMA, "strict": True}]
FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}
# A template, the text that opens its reasoning, and the text that precedes its answer.
DIALECTS = {
    "think": (t.HERMES, "<think>", ""),
    "opened by the prompt": (t.THINKING, "", ""),
    "mistral": (t.MISTRAL, "[THINK]", ""),
    "gemma": (t.GEMMA, "<|channel>thought", ""),
    "gpt-oss": (t.CHANNELS, "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    "muse": (t.MUSE, " to=self<|message|>", " to=user<|message|>"),
}


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


@pytest.fixture
def create_message(client, http_client):
    def post_message(template, script, reasoning, **fields):
        """The budget is the token count of `reasoning`."""
        budget = len(client.served.text.encode_continuation(reasoning))
        thinking = {"type": "enabled", "budget_tokens": budget}
        body = {"messages": USER_MESSAGES, "max_tokens": 200, "thinking": thinking, **fields}
        with script_replies(client.served, template, script):
            blocks = http_client.post("messages", json=body).json()["content"]
        return [(block["type"], block.get(block["type"])) for block in blocks]

    return post_message


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "output_config": FORMAT}])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_answer_starts_at_the_budget(create_message, dialect, fields):
    template, opener, header = DIALECTS[dialect]
    blocks = create_message(template, opener + REASONING + header + '{"a": 1}', REASONING, **fields)
    assert blocks == [("thinking", REASONING), ("text", '{"a": 1}')]


def test_reasoning_that_ends_within_the_budget_is_unchanged(create_message):
    blocks = create_message(t.THINKING, f"a</think>{REASONING * 3}", REASONING)
    assert blocks == [("thinking", "a"), ("text", REASONING * 3)]


def test_a_reopened_analysis_channel_is_closed_for_the_answer(create_message):
    template, opener, _ = DIALECTS["gpt-oss"]
    blocks = create_message(template, f"{opener}{REASONING}{opener}Yes.", REASONING)
    assert blocks == [("thinking", REASONING + "\n"), ("text", "Yes.")]


def test_a_character_is_not_split(create_message):
    assert create_message(t.THINKING, "😀Yes.", "a") == [("thinking", "😀"), ("text", "Yes.")]


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_that_the_budget_truncates_is_not_returned(create_message, strict):
    reasoning = '<tool_call>{"name": "add", "arguments": {"a": 1'
    tools = [TOOLS[0] | {"strict": strict}]
    blocks = create_message(t.THINKING, reasoning + "Yes.", reasoning, tools=tools)
    assert blocks == [("thinking", reasoning), ("text", "Yes.")]


def test_drafting_does_not_change_where_reasoning_ends(client, serve, served_store):
    token = client.served.text.encode_continuation("a")[0]
    options = {"max_tokens": 60, "logit_bias": {str(token): 100}}  # repetition, so drafts match
    for server in (client, serve(flashstream.load(served_store, threads=1, draft=False))):
        with mock.patch.dict(server.served.text._config, chat_template=t.THINKING):
            completion = server.chat.completions.create(
                model="tiny",
                messages=USER_MESSAGES,
                extra_body={"thinking_budget_tokens": 37},
                **options,
            )
        message = completion.choices[0].message
        assert (message.reasoning_content, {*message.content}) == ("a" * 37, {"a"})
