"""Media are discarded from a body as it arrives, and nothing else is."""

import json
import random

import pytest

from flashstream.server.request_body import MediaFilter

TEXT = 'a\\"}],\\\\:é{["\\'


def create_body(media):
    image = {"type": "image", "source": {"type": "base64", "data": media}}
    document = {"type": "document", "source": {"type": "text", "data": TEXT}}
    client_json = {"url": TEXT, "content": [{"type": "image", "data": TEXT, "image_url": TEXT}]}
    parts = [
        *(image, document, {"type": "text", "text": TEXT}),
        {"type": "image_url", "image_url": {"url": media, "detail": "low"}},
        {"type": "file", "file": {"file_data": media, "filename": TEXT}},
        {"type": "input_audio", "input_audio": {"data": media}},
        {"type": "tool_result", "content": [image, document]},
        {"type": "tool_use", "input": client_json},
    ]
    calls = [{"function": {"arguments": client_json}}]
    return {
        "messages": [{"content": parts, "images": [media, media], "tool_calls": calls}],
        "input": [
            {"type": "function_call_output", "output": [{"image_url": media}]},
            {"type": "image_generation_call", "result": media},
            {"content": [{"type": "encrypted_content", "encrypted_content": TEXT}]},
        ],
        "tools": [client_json],
        "chat_template_kwargs": client_json,
    }


def shuffle_keys(value, rng):
    if isinstance(value, dict):
        return {key: shuffle_keys(value[key], rng) for key in rng.sample([*value], len(value))}
    return [shuffle_keys(item, rng) for item in value] if isinstance(value, list) else value


def test_only_media_are_discarded_for_any_key_order_and_chunking():
    for seed in range(100):
        rng, media_filter, offset = random.Random(seed), MediaFilter(1 << 20), 0
        body = shuffle_keys(create_body("QUJD" + TEXT), rng)
        encoded = json.dumps(body, indent=rng.choice([None, 1]), ensure_ascii=False).encode()
        while offset < len(encoded):
            length = rng.choice([1, 2, 7, 300])
            media_filter.feed(encoded[offset : offset + length])
            offset += length
        assert json.loads(media_filter.body) == create_body("")


@pytest.mark.parametrize(("source_type", "exceeds_limit"), [(b"base64", False), (b"text", True)])
def test_data_that_precedes_its_type_is_buffered_up_to_the_limit(source_type, exceeds_limit):
    media_filter = MediaFilter(1000)
    media_filter.feed(b'{"messages": [{"content": [{"source": {"data": "')
    for _ in range(1000):
        media_filter.feed(b"A" * 100)
    assert media_filter.buffered_bytes < 1200
    media_filter.feed(b'", "type": "%s"}}]}]}' % source_type)
    assert (len(media_filter.body) > 1000) == exceeds_limit
