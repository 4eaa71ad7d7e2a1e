"""Attention over several blocks of keys."""

import numpy as np
import pytest
import tiny
import torch

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span


def run_passes(model, tokens, sizes):
    kv, logits, start = KvCache(model.decoder.pools), [], 0
    for size in sizes:
        span = Span(kv, start, tokens[start : start + size])
        logits.append(model.decoder.forward([span], size).copy())
        start += size
    kv.trim(0)
    return np.vstack(logits)


@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("gpt-oss", {"sliding_window": 530})])
def test_attention_spans_several_blocks_of_keys(checkpoint, store, name, changes):
    changes = {"max_position_embeddings": 2048, "num_hidden_layers": 2, **changes}
    tokens = tiny.make_tokens(1600)
    expected = tiny.compute_reference_logits(checkpoint(name, torch.float32, **changes), tokens)
    for kv_bits, max_kl in ((16, 2e-5), (8, 5e-3)):
        directory = store(name, "none", torch.float32, **changes)
        model = flashstream.load(directory, kv_bits=kv_bits, threads=3)
        logits = run_passes(model, tokens, [400] * 4)
        assert tiny.compute_mean_kl(expected[1100:], logits[1100:]) < max_kl
        sizes = [509, 1, 1, 1, 1, 500, 7, 7, 509, 1, 1, 62]
        np.testing.assert_array_equal(run_passes(model, tokens, sizes), logits)
