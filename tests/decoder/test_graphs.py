"""Short passes are captured once for each shape, and replayed for any sequences."""

from unittest import mock

import numpy as np
import pytest
import tiny

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span

TOKENS = tiny.make_tokens(70)
DENSE_MODELS = [("llama", 16), ("qwen2", 8), ("qwen3.5", 16), ("lfm2", 16), ("granite4-dense", 16)]
ROUTED_MODELS = [("gpt-oss", 16), ("qwen4-moe", 16), ("glm5", 16), ("deepseek-v4", 16)]


def count_captures(decoder):
    """Return a mock whose `call_count` is the number of passes that ran the layers' Python."""
    decoder._run_layers = mock.Mock(wraps=decoder._run_layers)
    return decoder._run_layers


def decode_tokens(decoder, tokens):
    kv = KvCache(decoder.pools)
    return [decoder.forward([Span(kv, n, [token])], 1)[0].copy() for n, token in enumerate(tokens)]


@pytest.mark.parametrize(("name", "kv_bits"), [*DENSE_MODELS, ("gpt-oss", 16), ("qwen3-next", 16)])
def test_decode_replays_a_graph(store, name, kv_bits):
    model = flashstream.load(store(name, "none"), draft=False, kv_bits=kv_bits)
    expected, captures = model.logits(TOKENS), count_captures(model.decoder)
    np.testing.assert_array_equal(decode_tokens(model.decoder, TOKENS), expected)
    assert 1 <= captures.call_count <= 3  # a new KV page moves the workspace


@pytest.mark.parametrize(("name", "kv_bits"), DENSE_MODELS + ROUTED_MODELS)
def test_one_graph_serves_any_spans_of_its_shape(store, name, kv_bits):
    options = {"draft": False, "kv_bits": kv_bits, "sequences": 2, "threads": 3}
    model, reference = (flashstream.load(store(name, "none"), **options) for _ in range(2))
    decoder, a_tokens, b_tokens = model.decoder, TOKENS[:30], TOKENS[30:60]
    a, b = KvCache(decoder.pools), KvCache(decoder.pools)
    a_logits, b_logits = reference.logits(a_tokens), reference.logits(b_tokens)
    decoder.forward([Span(a, 0, a_tokens[:9]), Span(b, 0, b_tokens[:14])], 0)
    captures = count_captures(decoder)

    # Each pass has 6 tokens in 2 spans.
    logits = decoder.forward([Span(a, 9, a_tokens[9:10]), Span(b, 14, b_tokens[14:19])], 6)
    np.testing.assert_array_equal(logits, [a_logits[9], *b_logits[14:19]])
    logits = decoder.forward([Span(b, 19, b_tokens[19:23]), Span(a, 10, a_tokens[10:12])], 6)
    np.testing.assert_array_equal(logits, [*b_logits[19:23], *a_logits[10:12]])
    tree = [Span(a, 12, a_tokens[12:15], True), Span(a, 13, [7, 8, 9], True)]
    branch_logits = reference.logits([*a_tokens[:13], 7, 8, 9])[13:]
    np.testing.assert_array_equal(decoder.forward(tree, 6), [*a_logits[12:15], *branch_logits])
    assert captures.call_count == 1


@pytest.mark.parametrize(("name", "kv_bits"), DENSE_MODELS)
def test_graph_of_a_dense_model_has_no_break(store, name, kv_bits):
    model = flashstream.load(store(name, "none"), draft=False, kv_bits=kv_bits)
    model.logits(TOKENS)  # which makes every weight resident
    device = model.decoder.device
    device.replay_graph = mock.Mock(wraps=device.replay_graph)
    decode_tokens(model.decoder, TOKENS[:5])
    assert device.replay_graph.call_count == 4  # once for each pass after the capture


def test_replayed_passes_count_the_selected_experts(store):
    model = flashstream.load(store("granitemoe"), draft=False)
    decode_tokens(model.decoder, TOKENS[:20])
    use_count = 20 * sum(
        ffn.router.top_k for ffn in model.decoder.architecture.routed_ffns.values()
    )
    assert model.decoder.weights.experts.usage_counts.sum() == use_count


def test_graphs_of_many_spans_count_twice(store):
    model = flashstream.load(store("llama", "none"), draft=False)
    decoder = model.decoder
    kv = KvCache(decoder.pools)
    decoder.forward([Span(kv, 0, TOKENS[:5])], 0)
    for span_count in range(12, 17):
        decoder.forward([Span(kv, 5, [token], True) for token in TOKENS[:span_count]], span_count)
    assert [spans for _, spans, *_ in decoder._graphs] == [15, 16]
