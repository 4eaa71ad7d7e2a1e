"""/health reports whether the store can be read."""

import shutil

import httpx2
import openai
import pytest
import tiny

import flashstream
from flashstream.errors import StoreError


def get_health(client):
    response = httpx2.get(client.base_url.join("/health"), trust_env=False, timeout=60)
    return response.status_code, response.json()["status"]


def test_an_idle_server_detects_a_failing_drive_and_its_recovery(served_store, serve, tmp_path):
    client = serve(flashstream.load(shutil.copytree(served_store, tmp_path / "store"), threads=1))
    shard_path = next(iter(client.served.decoder.weights.reader.sources.values())).shard.path
    content = shard_path.read_bytes()
    assert get_health(client) == (200, "ok")
    shard_path.write_bytes(b"")
    assert get_health(client) == (503, "store_unavailable")
    shard_path.write_bytes(content)
    assert get_health(client) == (200, "ok")


def test_a_failed_read_counts_until_a_pass_succeeds(served_store, serve, monkeypatch):
    def fail_read(read):
        raise StoreError("Input/output error")

    client = serve(tiny.load_streamed(served_store, threads=1))
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(client.served.decoder.weights.reader, "complete_read", fail_read)
        client.chat.completions.create(**request)
    assert get_health(client) == (503, "store_unavailable")
    client.chat.completions.create(**request)
    assert get_health(client) == (200, "ok")
