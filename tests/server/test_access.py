"""Origins, keys, model names and the log."""

import logging
import socket
import threading
import time

import anthropic
import httpx2
import pytest

import flashstream
from flashstream.errors import FlashStreamError
from flashstream.server.access import bind_socket, normalize_origin
from flashstream.server.request_log import MAX_PENDING_LINES, RequestLog

APP = "app://notes.example"
SECRET = "my secret plan"
BODY = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 2}


@pytest.fixture
def keyed_client(served_store, serve):
    client = serve(flashstream.load(served_store, threads=1), "s3cret", [APP])
    with httpx2.Client(base_url=str(client.base_url).removesuffix("/v1/"), trust_env=False) as http:
        http.log = client.log
        yield http


def wait_for_log_lines(log, count):
    deadline = time.monotonic() + 30
    while len(log) < count and time.monotonic() < deadline:
        time.sleep(0.01)
    return [line.partition(" ")[2] for line in log]


def test_accepted_connections_disable_nagles_algorithm():
    with (
        bind_socket("127.0.0.1", 0, None) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_any_model_name_selects_the_served_model(client):
    assert client.completions.create(model="gpt-4", prompt="a", max_tokens=1).model == "tiny"
    assert client.models.retrieve("gpt-4").id == "tiny"


@pytest.mark.parametrize(("origin", "is_allowed"), [(APP, True), (APP + ".test", False)])
def test_cors_allows_only_listed_origins(keyed_client, origin, is_allowed):
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    for method, headers, expected_status in (
        ("OPTIONS", preflight_headers, 200),
        ("POST", {"x-api-key": "s3cret"}, 200),
        ("POST", {}, 401),
    ):
        response = keyed_client.request(
            method, "/v1/messages", json=BODY, headers={"Origin": origin, **headers}
        )
        assert (response.status_code == expected_status) is is_allowed
        assert response.headers.get("access-control-allow-origin") == (APP if is_allowed else None)


def test_origins_are_normalized_as_browsers_send_them():
    origins = [
        "HTTP://Localhost:3000/",
        "https://a.example:443",
        "http://[::1]:80",
        "tauri://localhost",
    ]
    expected = ["http://localhost:3000", "https://a.example", "http://[::1]", "tauri://localhost"]
    assert list(map(normalize_origin, origins)) == expected
    for invalid_origin in (
        "*",
        "null",
        "localhost:3000",
        "http://a.example/app",
        "https://*.example",
    ):
        with pytest.raises(FlashStreamError, match="--allow-origin"):
            normalize_origin(invalid_origin)


def test_anthropic_client_authenticates_with_key_or_token(keyed_client):
    for key in ({"api_key": "s3cret"}, {"auth_token": "s3cret"}):
        with anthropic.Anthropic(base_url=keyed_client.base_url, **key) as claude:
            assert claude.messages.create(model="any", **BODY).usage.output_tokens
    with (
        anthropic.Anthropic(base_url=keyed_client.base_url, api_key="guess") as claude,
        pytest.raises(anthropic.AuthenticationError, match="type: authentication_error"),
    ):
        claude.messages.count_tokens(model="any", messages=BODY["messages"])
    assert keyed_client.post("/v1/responses", json={"input": "a"}).status_code == 401
    assert keyed_client.get("/").status_code == 200  # the page asks for the key itself


def test_log_has_one_line_per_request_and_no_prompt_text(keyed_client):
    key = {"x-api-key": "s3cret"}
    keyed_client.post(f"/v1/messages?{SECRET}", json=BODY, headers=key)
    keyed_client.post("/v1/chat/completions", json=BODY | {"stream": True}, headers=key)
    keyed_client.post("/v1/responses", json={"input": [{"role": SECRET}]}, headers=key)
    keyed_client.post("/v1/responses", json={"input": "a", SECRET: 1}, headers=key)
    keyed_client.post("/v1/messages", json=BODY)
    keyed_client.get("/health", headers={"Origin": "http://other.example"})
    keyed_client.get("/a%0Ab")
    expected = [
        ("POST /v1/messages 200", "reused), answer 2 at"),
        ("POST /v1/chat/completions 200", "reused), answer 2 at"),
        ("POST /v1/responses 400", "invalid_request_error input.0"),
        ("POST /v1/responses 400", "unsupported_parameter"),
        ("POST /v1/messages 401", "API key"),
        ("GET /health 403", "http://other.example"),
        ("GET /a%0Ab 404", ""),
    ]
    for line, (start, detail) in zip(
        wait_for_log_lines(keyed_client.log, 7), expected, strict=True
    ):
        assert line.startswith(start) and detail in line, line
        assert "secret" not in line and "s3cret" not in line


def test_unread_log_drops_lines_without_blocking():
    resume_event, written = threading.Event(), []
    log = RequestLog(lambda line: (resume_event.wait(), written.append(line)))
    for _ in range(3 * MAX_PENDING_LINES):
        log.emit(logging.makeLogRecord({"msg": "Exceeded concurrency limit."}))
    resume_event.set()
    assert len(wait_for_log_lines(written, MAX_PENDING_LINES)) <= MAX_PENDING_LINES + 1
    log.close()
