from functools import cache

import numpy as np
import pytest
import tiny
import torch

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.generation.prefill import prefill

TOKENS = tiny.make_tokens(75)


@cache
def get_reference_logits(directory):
    return tiny.compute_reference_logits(directory, TOKENS)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_each_family_matches_transformers(checkpoint, store, name):
    """Run one resident pass; then a prefill and single tokens, streamed."""
    expected = get_reference_logits(checkpoint(name))
    logits = flashstream.load(store(name, "none")).logits(TOKENS)
    assert logits.shape == (len(TOKENS), tiny.VOCAB_SIZE)
    assert tiny.compute_mean_kl(expected, logits) < 2e-5

    model = tiny.load_streamed(store(name, "none"), 0.1)
    kv = KvCache(model.decoder.pools)
    for end in range(60, 68):  # into a new KV page
        *_, last = prefill(model.decoder, kv, TOKENS[:end])
        np.testing.assert_array_equal(last[0], logits[end - 1])
    assert model.read_bytes > 2 * model.weight_bytes


@pytest.mark.parametrize("name", [*list(tiny.MODELS)[:9], "gemma3", "gpt-oss", "qwen3-next"])
@pytest.mark.parametrize(("quant", "limit"), [("q8", 0.02), ("q4", 0.3)])
def test_quantized_logits_are_close(checkpoint, store, name, quant, limit):
    logits = flashstream.load(store(name, quant)).logits(TOKENS)
    assert tiny.compute_mean_kl(get_reference_logits(checkpoint(name)), logits) < limit


def test_longrope_switches_as_a_sequence_grows(checkpoint, store):
    model = flashstream.load(store("phi3", "none"))
    short = tiny.compute_reference_logits(checkpoint("phi3"), TOKENS[:48])
    assert tiny.compute_mean_kl(short, model.logits(TOKENS[:48])) < 2e-5
    answer = model.generate(TOKENS[:40], max_tokens=20, ignore_eos=True)
    answer.read()
    tokens = TOKENS[:40] + answer.token_ids
    assert answer.token_ids == [model.logits(tokens[:end])[-1].argmax() for end in range(40, 60)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_float16_and_float32_checkpoints_match_transformers(checkpoint, store, dtype):
    logits = flashstream.load(store("llama", "none", dtype)).logits(TOKENS)
    expected = tiny.compute_reference_logits(checkpoint("llama", dtype), TOKENS)
    np.testing.assert_allclose(logits, expected, atol=0.03)


@pytest.mark.parametrize("name", ["llama", "llama-wide", "granitemoe", "opt-post-norm"])
@pytest.mark.parametrize("quant", ["none", "q8", "q4"])
def test_logits_do_not_depend_on_budget_threads_or_pass_size(store, name, quant):
    prompt = TOKENS if "moe" in name else TOKENS[:38]  # experts are read again less often
    expected = flashstream.load(store(name, quant), threads=1).logits(prompt)
    random = np.random.default_rng(1)
    for resident_fraction, threads in [(0.0, 2), (0.3, 3), (0.7, 1)]:
        model = tiny.load_streamed(store(name, quant), resident_fraction, threads=threads)
        decoder = model.decoder
        kv = KvCache(decoder.pools)
        while (start := len(kv.tokens)) < len(prompt):
            tokens = prompt[start : start + random.choice([1, 1, 2, 3, 5, 8])]
            logits = decoder.forward([Span(kv, start, tokens)], len(tokens))
            np.testing.assert_array_equal(logits, expected[start : start + len(tokens)])
        assert model.read_bytes > 1.5 * model.weight_bytes
        kv.trim(0)
        np.testing.assert_array_equal(model.logits(prompt), expected)


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_one_pass_serves_two_sequences_and_a_tree(store, name):
    model = flashstream.load(store(name))
    first, second = KvCache(model.decoder.pools), KvCache(model.decoder.pools)
    spans = [Span(first, 0, TOKENS[:40]), Span(first, 30, [7, 8]), Span(second, 0, [9, 10, 11])]
    logits = model.decoder.forward(spans, 45).copy()
    np.testing.assert_array_equal(logits[:40], model.logits(TOKENS[:40]))
    np.testing.assert_array_equal(logits[40:42], model.logits([*TOKENS[:30], 7, 8])[30:])
    np.testing.assert_array_equal(logits[42:], model.logits([9, 10, 11]))


@pytest.mark.parametrize("name", ["llama", "llama-wide"])
def test_8_bit_kv_cache_is_close_and_smaller(store, name):
    full, small = (flashstream.load(store(name, "none"), kv_bits=bits) for bits in (16, 8))
    logits = small.logits(TOKENS)
    assert 0 < tiny.compute_mean_kl(full.logits(TOKENS), logits) < 2e-3
    assert small.plan.kv_layout.page_bytes < 0.63 * full.plan.kv_layout.page_bytes
    streamed = tiny.load_streamed(store(name, "none"), kv_bits=8)
    np.testing.assert_array_equal(streamed.logits(TOKENS), logits)


def test_real_model_matches_transformers_and_answers(tmp_path):
    from flashstream.checkpoint.convert import convert
    from flashstream.checkpoint.resolve import locate_checkpoint

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        directory = locate_checkpoint(name)
    except flashstream.CheckpointError as error:
        pytest.skip(str(error))
    convert(name, tmp_path, "none")
    model = flashstream.load(tmp_path, "250M")
    answer = model.chat("What is the capital of France?", max_tokens=24)
    assert "Paris" in answer.read()
    assert answer.stats.decode_read_bytes > 0
    tokens = model.text.encode(answer.text, 100)
    expected = tiny.compute_reference_logits(directory, tokens)
    assert tiny.compute_mean_kl(expected, model.logits(tokens)) < 1e-4
