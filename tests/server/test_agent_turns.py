"""An agent's turn prefills only its new tokens, for each kind of sequence state."""

import json
from itertools import pairwise
from unittest import mock

import chat_templates as t
import numpy as np
import pytest
from scripting import script_replies

import flashstream
from flashstream.generation.speculation import MAX_DRAFT_DEPTH

TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
SNAPSHOT_FAMILIES = ["qwen3.5", "gemma3"]  # recurrent layers, and sliding ones


def parametrize_snapshot_families(test):
    return pytest.mark.slow(
        pytest.mark.parametrize("served_store", SNAPSHOT_FAMILIES, indirect=True)(test)
    )


@pytest.fixture(scope="module")
def served_store(request, get_marker_store):
    return get_marker_store(request.param, max_position_embeddings=32768)


@pytest.fixture
def client(served_store, serve, monkeypatch):
    """One sequence and no idle ones, so that the server keeps the fewest snapshots."""
    monkeypatch.setattr("flashstream.generation.prefix_cache.MAX_IDLE_SEQUENCES", 0)
    return serve(flashstream.load(served_store, context=24576))


def create_text(client, token_count, seed):
    """Return text of about `token_count` tokens."""
    words = np.random.default_rng(seed).choice(["the", "quick", "brown", "fox", "dog"], token_count)
    tokenizer = client.served.text.tokenizer
    return tokenizer.decode(tokenizer.encode(" ".join(words)).ids[:token_count]).strip()


def create_call_reply(client, turn, reasoning_tokens, argument_tokens, separators=None):
    call = {"name": "write", "arguments": {"text": create_text(client, argument_tokens, turn)}}
    reasoning = create_text(client, reasoning_tokens, turn + 100)
    serialized = json.dumps(call, separators=separators)
    return f"<think>{reasoning}</think>So.\n\n<tool_call>{serialized}</tool_call>"


def get_common_prefix_length(first, second):
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, len(first))


def run_agent(client, system_tokens, replies, keeps_reasoning=True, side_requests=0):
    """Return, for each later turn, its common prefix, its reused tokens and the last turn's length.

    A reply without a call is followed by a new user message.
    """
    messages = [{"role": "system", "content": create_text(client, system_tokens, 99)}]
    messages.append({"role": "user", "content": "Go."})
    model, sequences = client.served, []
    with script_replies(model, t.AGENT, *replies):
        create_sequence = model.create_sequence
        with mock.patch.object(
            model,
            "create_sequence",
            lambda *a, **k: sequences.append(create_sequence(*a, **k)) or sequences[-1],
        ):
            for _ in replies:
                response = client.chat.completions.create(
                    model="any", messages=messages, tools=TOOLS
                )
                reply = response.choices[0].message.to_dict()
                messages.append(reply | ({} if keeps_reasoning else {"reasoning_content": None}))
                role = "tool" if reply.get("tool_calls") else "user"
                messages.append({"role": role, "content": create_text(client, 40, len(messages))})
                for n in range(side_requests):
                    body = {"prompt": [20 + n] * 400, "max_tokens": 0, "echo": True, "logprobs": 0}
                    client.completions.create(model="any", **body)  # it samples no token
                    sequences.pop()
    return [
        (
            get_common_prefix_length(last.history, turn.history),
            turn.stats.reused_tokens,
            len(last.history),
        )
        for last, turn in pairwise(sequences)
    ]


@pytest.mark.parametrize("served_store", [*SNAPSHOT_FAMILIES, "llama"], indirect=True)
def test_ten_turns_reuse_all_that_was_computed(client):
    turns = run_agent(client, 2_000, [create_call_reply(client, n, 40, 60) for n in range(10)])
    for shared, reused, computed in turns:
        assert shared == computed > 2_000
        assert reused >= shared - MAX_DRAFT_DEPTH - 1  # a state may lag behind drafted tokens


@parametrize_snapshot_families
def test_short_requests_between_turns_leave_the_agent_its_prefix(client):
    replies = [create_call_reply(client, n, 20, 20) for n in range(2)]
    ((shared, reused, _),) = run_agent(client, 600, replies, side_requests=3)
    assert reused >= shared - MAX_DRAFT_DEPTH - 1


@parametrize_snapshot_families
def test_reserialized_call_reuses_the_reasoning(client):
    replies = [create_call_reply(client, n, 700, 800, separators=(",", ":")) for n in range(3)]
    for shared, reused, computed in run_agent(client, 300, replies):
        assert shared < computed - 700
        assert reused >= shared - 192


@parametrize_snapshot_families
def test_a_client_that_drops_reasoning_keeps_each_prompt(client):
    replies = [create_call_reply(client, n, 300, 400) for n in range(3)]
    for shared, reused, _ in run_agent(client, 300, replies, keeps_reasoning=False):
        assert reused >= shared - 40


@parametrize_snapshot_families
def test_a_new_question_after_many_calls_keeps_the_system_prompt(client):
    run = [*(create_call_reply(client, n, 150, 150) for n in range(6)), "<think>Hm.</think>Done."]
    turns = run_agent(client, 1000, [*run, *run, "Yes."])
    for shared, reused, computed in (turns[6], turns[13]):
        assert shared < computed - 1500  # the template dropped the reasoning
        assert reused >= shared - 40


@parametrize_snapshot_families
def test_reuse_changes_no_answer(client, served_store):
    model, sequences = client.served, []
    step = model.engine.step
    with mock.patch.object(model.engine, "step", lambda g, p: (sequences.append(g[0]), step(g, p))):
        run_agent(
            client, 300, [create_call_reply(client, n, 300, 700, (",", ":")) for n in range(2)]
        )
    prompt = sequences[-1].history[: sequences[-1].stats.prompt_tokens + 330]
    warm = model.generate(prompt, max_tokens=12, ignore_eos=True)
    with flashstream.load(served_store, context=24576) as fresh:
        assert warm.read() == fresh.generate(prompt, max_tokens=12, ignore_eos=True).read()
    assert warm.stats.reused_tokens > sequences[-1].stats.prompt_tokens
