import http.client
import json
import subprocess
import sys
import threading
import time
from contextlib import closing

import openai
import psutil
import pytest
import tiny
import torch

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.grammar.matcher import GrammarMatcher
from flashstream.server import limits

LONG_REQUEST = {"prompt": [5] * 40, "max_tokens": 200, "ignore_eos": True}


def send_request(client, body=None, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def fetch_json(client, *arguments, **headers):
    with closing(send_request(client, *arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for_health(client, **expected):
    deadline = time.monotonic() + 60
    while not expected.items() <= (health := fetch_json(client, path="/health")[1]).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.01)


def block_passes(model):
    """Block each forward pass until the returned event is set."""
    resume_event, forward = threading.Event(), model.decoder.forward
    model.decoder.forward = lambda *args, **kwargs: resume_event.wait() and forward(*args, **kwargs)
    return resume_event


@pytest.fixture
def blocked_server(served_store, serve):
    model = flashstream.load(served_store, threads=1, draft=False)
    resume_event = block_passes(model)
    client = serve(model)
    yield client, resume_event
    resume_event.set()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_rejected(client, headers, status):
    assert fetch_json(client, {"prompt": "a", "max_tokens": 1}, **headers)[0] == status


def test_api_key_is_required_except_for_health(served_store, serve):
    client = serve(flashstream.load(served_store, threads=1), "s3cret")
    assert client.models.list().data
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="guess").models.list()
    assert fetch_json(client, {"prompt": "a"})[0] == 401
    assert fetch_json(client, path="/health")[0] == 200


@pytest.mark.parametrize(
    ("body", "path", "status"),
    [
        (b"{", "/v1/completions", 400),
        (b"[" * 9999, "/v1/completions", 400),
        (b'{"prompt": "\xff"}', "/v1/completions", 400),
        (b'{"prompt": [[1], 2]}', "/v1/completions", 400),
        (b'{"prompt": "a", "top_p": NaN}', "/v1/completions", 400),
        (b"{}", "/v1/embeddings", 404),
        (None, "/v1/completions", 405),
        (iter([b" " * 70_000] * 2), "/v1/completions", 413),
    ],
    ids=range(8),
)
def test_bad_requests_get_errors_in_openais_shape(client, body, path, status):
    actual_status, content = fetch_json(client, body, path)
    assert (actual_status, content["error"].keys()) == (
        status,
        {"message", "type", "param", "code"},
    )


def test_oversized_content_length_is_rejected_before_reading(client):
    assert fetch_json(client, b"{}", **{"Content-Length": str(1 << 40)})[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_rejects_requests_until_clients_disconnect(blocked_server, monkeypatch, stream):
    client, resume_event = blocked_server
    connections = []
    for waiting in range(limits.MAX_QUEUED_CHOICES + 1):
        connections.append(send_request(client, {**LONG_REQUEST, "stream": stream}))
        wait_for_health(client, running=1, waiting=waiting)
    assert fetch_json(client, LONG_REQUEST)[0] == 429
    for connection in connections:
        connection.close()
    wait_for_health(client, waiting=0)
    resume_event.set()
    wait_for_health(client, running=0)
    assert client.served.decoder.pass_count <= 2
    assert fetch_json(client, LONG_REQUEST)[0] == 200


def test_a_long_prefill_keeps_the_stream_alive(blocked_server, monkeypatch):
    client, resume_event = blocked_server
    monkeypatch.setattr(limits, "KEEP_ALIVE_INTERVAL_S", 0.01)
    with closing(send_request(client, {**LONG_REQUEST, "stream": True})) as connection:
        response = connection.getresponse()
        assert response.readline().startswith(b":")
        resume_event.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_failed_pass_ends_its_request_and_not_the_server(served_store, serve, monkeypatch):
    client = serve(tiny.load_streamed(served_store, threads=1))
    with monkeypatch.context() as patch:
        patch.setattr(client.served.decoder.weights, "stream_chunk_ranges", lambda table: 1 / 0)
        assert fetch_json(client, LONG_REQUEST)[0] == 500
    assert fetch_json(client, LONG_REQUEST)[0] == 200


OVERFLOWING_TOKEN = 7  # a token


@pytest.fixture(scope="module")
def overflowing_store(tmp_path_factory):
    model, directory = tiny.make_model("llama"), tmp_path_factory.mktemp("overflowing")
    with torch.no_grad():
        model.get_input_embeddings().weight[OVERFLOWING_TOKEN] *= 1e25
    convert(
        str(tiny.save_checkpoint(model.bfloat16(), directory / "model")),
        directory / "store",
        "none",
    )
    return directory / "store"


@pytest.mark.parametrize("overflow_index", [1, 2])
def test_an_overflow_in_a_shared_pass_ends_only_its_own_answer(
    overflowing_store, serve, overflow_index
):
    model = flashstream.load(overflowing_store, threads=1, draft=False, sequences=3)
    prompts = [[5, 6], [8, 9]]
    expected = [model.generate(prompt, max_tokens=6, ignore_eos=True).read() for prompt in prompts]
    prompts.insert(overflow_index, [10, OVERFLOWING_TOKEN])
    resume_event, client, connections = block_passes(model), serve(model), []
    try:
        for prompt in prompts:
            connections.append(
                send_request(client, {**LONG_REQUEST, "prompt": prompt, "max_tokens": 6})
            )
            wait_for_health(client, running=1, waiting=len(connections) - 1)
    finally:
        resume_event.set()
    replies = []
    for connection in connections:
        with closing(connection):
            replies.append(json.loads(connection.getresponse().read()))
    assert "not finite" in replies.pop(overflow_index)["error"]["message"]
    assert [reply.get("error") or reply["choices"][0]["text"] for reply in replies] == expected


def test_serve_command_starts_a_server(run, served_store):
    result = run("serve", served_store, "--host", "0.0.0.0")
    assert (result.returncode, "--api-key" in result.stderr) == (1, True)
    command = [
        sys.executable,
        "-m",
        "flashstream",
        "serve",
        served_store,
        "--port",
        "0",
        "--max-tokens",
        "3",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving" in line).split()[-1]
            client = openai.OpenAI(base_url=url, api_key="none")
            assert (
                client.completions.create(model="tiny", prompt="the").usage.completion_tokens == 3
            )
        finally:
            server.terminate()


@pytest.fixture
def stalled_stream(served_store, serve):
    """A stream of over a megabyte, which the client has not read."""
    client = serve(flashstream.load(served_store, threads=1, draft=False))
    body = {**LONG_REQUEST, "n": 8, "logprobs": 20, "stream": True, "temperature": 1, "seed": 1}
    with closing(send_request(client, body)) as connection:
        response = connection.getresponse()
        wait_for_health(client, running=0)
        yield client, body, response


def group_tokens_by_choice(events):
    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith(b"data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return [
        [
            token
            for choice in choices
            if choice["index"] == n
            for token in choice["logprobs"]["tokens"]
        ]
        for n in range(8)
    ]


def test_a_client_that_stops_reading_pauses_only_its_own_answers(stalled_stream):
    client, body, response = stalled_stream
    assert client.served.decoder.pass_count < 8 * 200 // 2
    assert fetch_json(client, LONG_REQUEST)[0] == 200
    assert fetch_json(client, path="/health")[1]["waiting"] > 4
    paused = group_tokens_by_choice(response.read())
    with closing(send_request(client, {**body, "n": 2})) as connection:
        assert paused[:2] == group_tokens_by_choice(connection.getresponse().read())[:2]
    assert {len(tokens) for tokens in paused} == {200}


def test_a_stream_that_stays_unread_ends_with_an_error(stalled_stream, monkeypatch):
    client, _, response = stalled_stream
    monkeypatch.setattr(limits, "STALL_TIMEOUT_S", 0)
    wait_for_health(client, running=0, waiting=0)
    assert b"the stream was not read" in response.read()[-300:]


def create_reference_chain(length, link):
    names = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**names, f"d{length}": {"type": "null"}}}


def create_nested_schema(depth):
    return (
        {"type": "array", "items": create_nested_schema(depth - 1)} if depth else {"type": "null"}
    )


def create_anchor_chain(length):
    names = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(length)}
    return {"$ref": "#a0", "$defs": names}


def request_with_schema(client, schema):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return fetch_json(client, {"prompt": "a", "max_tokens": 4, "response_format": response_format})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (create_reference_chain(1000, lambda link: link), "128 levels"),
        (create_reference_chain(200, lambda link: {"allOf": [link]}), "128 levels"),
        (create_anchor_chain(1000), "128 levels"),
        (create_nested_schema(150), "128 levels"),
        (create_reference_chain(30, lambda link: {"anyOf": [link, link]}), "50,000 values"),
        ({"type": "string", "pattern": "(" * 20_000 + ")" * 20_000}, "cannot be followed"),
        ({"$ref": "#"}, "cannot be followed"),
    ],
    ids=["references", "allOf", "anchors", "nesting", "doubling", "pattern", "endless"],
)
def test_schema_over_a_limit_is_rejected(client, schema, cause):
    status, content = request_with_schema(client, schema)
    assert (status, cause in content["error"]["message"]) == (400, True)


def test_recursive_and_deep_schemas_within_the_limits_are_followed(client):
    tree = {"type": "array", "items": {"$ref": "#"}}
    optional = {
        "properties": {f"field_{n}": {"type": "null"} for n in range(2000)},
        "type": "object",
    }
    for schema in (
        tree,
        optional,
        create_nested_schema(100),
        create_reference_chain(50, lambda link: link),
    ):
        assert request_with_schema(client, schema)[0] == 200


def test_answer_survives_a_crash_of_the_matcher_process(served_store, serve, monkeypatch):
    client, other_children = (
        serve(flashstream.load(served_store, threads=1)),
        set(psutil.Process().children()),
    )
    words = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 3, "maxItems": 3}
    response_format = {"type": "json_schema", "json_schema": {"schema": words}}
    body = {"prompt": "a", "max_tokens": 200, "response_format": response_format}
    expected, accept = fetch_json(client, body)[1]["choices"], GrammarMatcher.accept_token

    def accept_and_kill(grammar, token):
        accept(grammar, token)
        if len(grammar.tokens) == 3:
            (matchers,) = set(psutil.Process().children()) - other_children
            matchers.kill()

    monkeypatch.setattr(GrammarMatcher, "accept_token", accept_and_kill)
    assert fetch_json(client, body)[1]["choices"] == expected
    assert len(json.loads(expected[0]["text"])) == 3
