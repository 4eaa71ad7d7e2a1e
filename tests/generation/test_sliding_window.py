"""Sliding-window layers keep only a ring of pages, which must not change any generated token."""

import numpy as np
import pytest
import tiny
from generation_helpers import generate, generate_uncached, run_with_preemption

import flashstream

PROMPT = tiny.make_tokens(1400)


@pytest.fixture(scope="module")
def sliding_store(store):
    """Return a store in which every layer has a sliding window."""
    return store("mistral", "none", max_position_embeddings=2048, sliding_window=70)


@pytest.fixture(scope="module")
def reference(sliding_store):
    with flashstream.load(sliding_store, draft=False) as model:
        yield model


@pytest.mark.parametrize("name", ["gemma4-e", "deepseek-v4", "muse-glimmer"])
def test_prompt_that_wraps_the_ring_matches_transformers(checkpoint, store, name):
    model = flashstream.load(store(name, "none"))
    logits = model.logits(PROMPT[:800])
    expected = tiny.compute_reference_logits(checkpoint(name), PROMPT[:800])
    assert tiny.compute_median_kl(expected[700:], logits[700:]) < 2e-5
    assert [len(pool.addresses) for pool in model.decoder.pools.page_pools] == [25, 19]

    streamed = tiny.load_streamed(store(name, "none"), 0.9, context=810, draft=False)
    assert generate(streamed, PROMPT[:800], 1).token_ids == [logits[-1].argmax()]


def test_prompt_snapshot_survives_a_long_answer(sliding_store, reference):
    model = flashstream.load(sliding_store, draft=False)
    generate(model, PROMPT[:700], 700)
    answer = generate(model, prompt := [*PROMPT[:690], 5, 6], 4)
    assert answer.stats.reused_tokens >= 640
    assert answer.token_ids == generate_uncached(reference, prompt, 4)


def test_overwritten_prefix_is_recomputed_and_then_snapshotted(sliding_store, reference):
    model, reused_counts = flashstream.load(sliding_store, draft=False), []
    for seed in (1, 2, 3):
        answer = generate(model, prompt := PROMPT[:300] + tiny.make_tokens(900, seed), 4)
        reused_counts.append(answer.stats.reused_tokens)
        assert answer.token_ids == generate_uncached(reference, prompt, 4)
    assert reused_counts == [0, 0, 288]


def test_window_is_restored_from_the_prompt_cache(sliding_store, reference, tmp_path):
    with flashstream.load(sliding_store, prompt_cache=tmp_path) as model:
        generate(model, PROMPT, 4)
    for length, reused_count in ((1300, 1280), (400, 0)):
        with flashstream.load(sliding_store, prompt_cache=tmp_path) as model:
            answer = generate(model, prompt := [*PROMPT[:length], 7], 4)
        assert answer.stats.reused_tokens == reused_count
        assert answer.token_ids == generate_uncached(reference, prompt, 4)


@pytest.mark.parametrize("has_prompt_cache", [False, True])
def test_batched_and_preempted_sequences_match_single_runs(
    sliding_store, reference, tmp_path, has_prompt_cache
):
    random, reused_count = np.random.default_rng(0), 0
    directory = tmp_path if has_prompt_cache else None
    model = flashstream.load(sliding_store, sequences=3, prompt_cache=directory)
    prompts = [PROMPT[: random.integers(500, 1400)] + tiny.make_tokens(3, n) for n in range(10)]
    for prompt, sequence in run_with_preemption(model, prompts, 8, 0.1, random):
        reused_count += sequence.stats.reused_tokens
        assert [*sequence.unread_tokens] == generate_uncached(reference, prompt, 8)
    assert reused_count > 3000
    while model.engine.prefix_cache.reclaim():
        pass
    assert model.decoder.pools.used_bytes == 0
