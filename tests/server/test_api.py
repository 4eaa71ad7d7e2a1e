"""The completion routes, through the official client over a real socket."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from unittest import mock

import numpy as np
import openai
import pydantic
import pytest
import tiny
import torch

import flashstream
from flashstream.generation.sampling import Sampler

HELLO = [{"role": "user", "content": "the quick fox"}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/small"}},
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"small": {"enum": [1, 2]}},
}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("add", "sub")
]


def create_chat(client, messages=HELLO, **options):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": messages, "max_tokens": 30, **options}
    )


def force_reply(text):
    """Make the sampler return the tokens of `text`, whatever the logits."""
    tokens = iter([*tiny.make_tokenizer().encode(text, add_special_tokens=False), *[1] * 99])
    return mock.patch.object(Sampler, "__call__", lambda *_: next(tokens))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_p": 0.8, "seed": 4}])
def test_chat_matches_the_python_api_streamed_or_not(client, served_store, options):
    expected = flashstream.load(served_store, threads=1).chat(HELLO, max_tokens=30, **options)
    completion = create_chat(client, **options)
    assert completion.choices[0].message.content == expected.read()
    assert completion.choices[0].finish_reason == expected.finish_reason
    counts = (completion.usage.prompt_tokens, completion.usage.completion_tokens)
    assert counts == (expected.stats.prompt_tokens, expected.stats.new_tokens)
    *chunks, last = create_chat(
        client, stream=True, stream_options={"include_usage": True}, **options
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (last.choices, last.usage.total_tokens) == ([], sum(counts))
    assert last.usage.prompt_tokens_details.cached_tokens == counts[0] - 1


def test_model_list_has_the_served_model(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_span_tokens(client, stream):
    with force_reply("the fox jumps over the dog"):
        response = client.completions.create(
            model="tiny", prompt="a", stop=["fox jumped", "s ov"], stream=stream, max_tokens=50
        )
        choices = [item.choices[0] for item in (response if stream else [response])]
    assert "".join(choice.text for choice in choices) == "the fox jump"
    assert choices[-1].finish_reason == "stop"


def test_echo_gives_the_log_probabilities_of_transformers(client, served_store):
    prompts = [tiny.make_tokens(40), tiny.make_tokens(7, 1)]
    response = client.completions.create(
        model="tiny", prompt=prompts, echo=True, logprobs=3, max_tokens=1
    )
    for prompt, choice in zip(prompts, response.choices, strict=True):
        logits = tiny.compute_reference_logits(served_store.with_name("tiny"), prompt)
        expected, logprobs = torch.tensor(logits).log_softmax(-1), choice.logprobs
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        next_tokens = [*prompt[1:], expected[-1].argmax()]
        expected_logprobs = expected[range(len(prompt)), next_tokens]
        np.testing.assert_allclose(logprobs.token_logprobs[1:], expected_logprobs, atol=0.02)
        max_logprobs = [max(top.values()) for top in logprobs.top_logprobs[1:]]
        np.testing.assert_allclose(max_logprobs, expected.max(-1).values, atol=0.02)
    echo_only = client.completions.create(
        model="tiny", prompt="é the fox", echo=True, logprobs=0, max_tokens=0
    )
    logprobs = echo_only.choices[0].logprobs
    assert (echo_only.choices[0].text, echo_only.usage.completion_tokens) == ("é the fox", 0)
    assert logprobs.tokens == ["<s>", "bytes:\\xc3", "bytes:\\xa9", " the", " fox"]
    assert logprobs.text_offset == [0, 0, 1, 1, 5]


def test_chat_logprob_bytes_concatenate_to_the_content(client):
    choice = create_chat(client, logprobs=True, top_logprobs=2).choices[0]
    token_bytes = b"".join(
        bytes(item.bytes) for item in choice.logprobs.content if item.token != "<s>"
    )
    assert token_bytes.decode(errors="replace") == choice.message.content
    assert all(item.logprob == item.top_logprobs[0].logprob for item in choice.logprobs.content)


def test_choices_biases_and_penalties_affect_sampling(client):
    choices = create_chat(client, n=3, temperature=1, seed=5).choices
    assert len({choice.message.content for choice in choices}) == 3
    assert choices[0].message == create_chat(client, temperature=1, seed=5).choices[0].message
    fox = str(tiny.make_tokenizer().encode(" fox")[1])
    assert create_chat(client, logit_bias={fox: 20}).choices[0].message.content == " fox" * 30
    assert (
        5
        < create_chat(client, logit_bias={fox: 20}, frequency_penalty=2)
        .choices[0]
        .message.content.count("fox")
        < 20
    )


def test_a_schema_is_followed(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["fox", "dog"]
        lazy: bool

    for seed in range(4):
        response = client.chat.completions.parse(
            model="tiny", messages=HELLO, response_format=Pet, temperature=1, seed=seed
        )
        assert isinstance(response.choices[0].message.parsed, Pet)
    spaces = {str(tiny.make_tokenizer().encode(" ")[1]): 100}
    padded = create_chat(
        client,
        response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        logit_bias=spaces,
        max_tokens=200,
    )
    assert json.loads(padded.choices[0].message.content)["a"] in (1, 2)
    content = (
        create_chat(client, response_format={"type": "json_object"}).choices[0].message.content
    )
    assert content.startswith("{")


def test_tool_calls_and_reasoning_have_their_own_fields(client):
    reply = "<think>\nthe fox\n</think>\n\nso\n<tool_call>\n"
    reply += '{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
    with (
        force_reply(reply),
        client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream,
    ):
        streamed = stream.get_final_completion().choices[0]
    with force_reply(reply):
        completion = create_chat(client, tools=TOOLS, max_tokens=200).choices[0]
    for choice in (streamed, completion):
        message, (call,) = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.reasoning_content, message.content) == (
            "tool_calls",
            "the fox",
            "so\n",  # this template puts no line break there itself
        )
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2})
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "4"}]}
    with mock.patch.object(
        client.served, "create_sequence", wraps=client.served.create_sequence
    ) as create_sequence:
        create_chat(client, [*HELLO, completion.message, result], tools=TOOLS)
    prompt = client.served.text.decode(create_sequence.call_args.args[0])
    assert prompt == "addsub <tool_call>2user: the quick foxassistant: so\ntool: 4assistant: "


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "sub"}}]
)
def test_a_forced_call_follows_its_schema(client, tool_choice):
    choice = create_chat(client, tools=TOOLS, tool_choice=tool_choice, max_tokens=100).choices[0]
    (call,) = choice.message.tool_calls
    assert call.function.name in (("add", "sub") if tool_choice == "required" else ("sub",))
    assert json.loads(call.function.arguments) in ({"a": 1}, {"a": 2})
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize(
    ("options", "status", "expected_text"),
    [
        ({"audio": {"voice": "alloy"}}, 400, "audio"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"n": 99}, 400, "n:"),
        ({"stop": ["a"] * 17}, 400, "17 strings, and the limit is 16"),
        ({"stop": "a" * 257}, 400, "256"),
        ({"top_k": -2}, 400, "top_k"),
        ({"typical_p": 0.5}, 400, "typical_p is supported only as 1"),
        ({"mirostat": 2}, 400, "mirostat"),
        ({"grammar": "root ::= 'a'"}, 400, "grammar"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, 400, "prefix"),
        ({"top_logprobs": 2}, 400, "logprobs"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"chat_template_kwargs": {"mood": 1}}, 400, "mood"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "content.0.text"),
        ({"messages": [{"role": "user", "content": "é" * 9999}]}, 400, "context holds 256"),
        ({"n": 16, "logprobs": True, "top_logprobs": 20, "max_tokens": 200}, 400, "limit"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"not": {"type": "null"}}},
                }
            },
            400,
            "schema",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"$ref": "other.json"}},
                }
            },
            400,
            "schema",
        ),
    ],
)
def test_unsupported_parameters_are_rejected_by_name(client, options, status, expected_text):
    with pytest.raises(openai.APIStatusError) as error_info:
        create_chat(client, extra_body=options)
    assert error_info.value.status_code == status
    assert expected_text in error_info.value.body["message"]
    assert error_info.value.body.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": -1, "temperature": 0, "seed": -1, "stop": ""},
        {"stop": [""], "cache_prompt": True, "verbosity": "low", "store": True},
        {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}},
        {"repeat_penalty": 1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "min_tokens": 0},
        {"repeat_penalty": 3, "repeat_last_n": 0},
        {"max_tokens": None, "n_predict": 30},
        {"messages": [{**HELLO[0], "reasoning": "Hm.", "provider_specific_fields": {}}]},
    ],
)
def test_neutral_parameters_do_not_change_the_answer(client, options):
    assert create_chat(client, extra_body=options).choices == create_chat(client).choices


def test_parameters_have_llama_cpps_meaning(client):
    def get_content(**options):
        return create_chat(client, extra_body=options).choices[0].message.content

    assert (
        get_content(repeat_penalty=3, repeat_last_n=-1)
        == get_content(repetition_penalty=3)
        != get_content()
    )
    assert get_content(repeat_penalty=3, repeat_last_n=1) != get_content(repetition_penalty=3)
    unlimited_options = {"max_tokens": -1, "extra_body": {"ignore_eos": True}}
    usage = client.completions.create(
        model="tiny", prompt=tiny.make_tokens(230), **unlimited_options
    ).usage
    assert usage.total_tokens == client.served.context + 1


@pytest.mark.parametrize("length", [300, 20_000])
def test_context_overflow_error_has_the_text_that_frameworks_match(client, length):
    with pytest.raises(openai.BadRequestError) as error_info:
        create_chat(client, [{"role": "user", "content": "z" * length}])
    assert "exceeds the available context size" in error_info.value.message  # LiteLLM's
    assert "prompt is too long" in error_info.value.message  # LangChain's
    assert error_info.value.code == "context_length_exceeded"


def test_batched_requests_match_serial_ones_when_kv_pages_are_scarce(served_store, serve):
    def complete_prompt(seed):
        options = {"max_tokens": 45, "extra_body": {"ignore_eos": True}}
        return (
            client.completions.create(model="tiny", prompt=tiny.make_tokens(60, seed), **options)
            .choices[0]
            .text
        )

    client = serve(
        tiny.load_streamed(served_store, 0.1, threads=1, context=192, sequences=4, draft=False)
    )
    assert client.served.plan.page_count < 4 * 4
    expected, serial_pass_count = (
        list(map(complete_prompt, range(6))),
        client.served.decoder.pass_count,
    )
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(complete_prompt, range(6))) == expected
    assert client.served.decoder.pass_count - serial_pass_count < 0.8 * serial_pass_count
