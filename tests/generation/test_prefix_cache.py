"""Batching, prefix reuse and the prompt cache must not change any generated token."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
import tiny
from generation_helpers import generate, generate_uncached, patch_pass_time, run_with_preemption

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.decoder.decoder import PassAborted
from flashstream.generation import prefix_cache
from flashstream.generation.prompt_cache import DIRECTORY_NAME

PROMPT = tiny.make_tokens(150)
FAMILIES = ["llama", "qwen3-next"]


def generate_reference(store, prompt, max_tokens=12):
    with flashstream.load(store, draft=False) as model:
        return generate(model, prompt, max_tokens).token_ids


@pytest.mark.parametrize("name", [*FAMILIES, "phi3", "gemma3"])
def test_batched_and_preempted_sequences_match_single_runs(store, monkeypatch, name):
    monkeypatch.setattr(prefix_cache, "LONG_PREFIX_TOKENS", 40)
    random, model = np.random.default_rng(0), flashstream.load(store(name), sequences=3)
    reference, reused_count = flashstream.load(store(name), draft=False), 0
    prompts = [PROMPT[: random.integers(1, 150)] + tiny.make_tokens(3, seed) for seed in range(12)]
    for prompt, sequence in run_with_preemption(model, prompts, 12, 0.05, random):
        reused_count += sequence.stats.reused_tokens
        assert [*sequence.unread_tokens] == generate_uncached(reference, prompt, 12)
    assert reused_count > (0 if name == "qwen3-next" else 200)  # it resumes only at snapshots
    model.engine.prefix_cache.clear()
    assert model.decoder.pools.used_bytes == 0
    assert len(model.decoder.pools.state_pool.free_addresses) == model.plan.state_count


def test_four_sequences_share_each_pass(store):
    model = flashstream.load(store(), sequences=4)
    prompts = [tiny.make_tokens(9, seed) for seed in range(4)]
    sequences = [model.create_sequence(prompt, 20, ignore_eos=True) for prompt in prompts]
    while not sequences[0].finish_reason:
        model.engine.step(sequences)
    assert [len(sequence.unread_tokens) for sequence in sequences] == [20] * 4
    assert model.decoder.pass_count == 20


def test_recurrent_state_survives_speculation(store, checkpoint, tmp_path):
    draft_store = shutil.copytree(store("qwen3.5"), tmp_path / "store")
    convert(str(checkpoint("qwen3.5")), draft_store, draft=str(checkpoint("llama")))
    model, reference = flashstream.load(draft_store), flashstream.load(draft_store, draft=False)
    expected = generate_uncached(reference, PROMPT[:20], 60)
    history, drafter = PROMPT[:20] + expected, model.engine._speculator._drafter

    def propose_tokens(paths):
        """Usually include the correct token, and always with a wrong one ranked above it."""
        correct_tokens = (history[min(len(drafter._history) + len(path), 79)] for path in paths)
        return [
            [(7, 0.5), (token if token % 5 else 8, 0.45), (9, 0.1)][: 1 + 2 * (token != 7)]
            for token in correct_tokens
        ]

    with patch_pass_time(1, 0.0), mock.patch.object(drafter, "propose_tokens", propose_tokens):
        answer = generate(model, PROMPT[:20], 60)
    assert answer.token_ids == expected
    assert answer.stats.decode_passes < 30
    continuation = generate(model, [*history, 5], 12)
    assert continuation.stats.reused_tokens > 60
    assert continuation.token_ids == generate_uncached(reference, [*history, 5], 12)


@pytest.mark.parametrize("name", FAMILIES)
def test_long_prefix_is_not_evicted_by_a_short_request(store, monkeypatch, name):
    monkeypatch.setattr(prefix_cache, "LONG_PREFIX_TOKENS", 100)
    model = tiny.load_streamed(store(name), 0.3, context=256)
    generate(model, [*PROMPT, 5, 6], 12)
    generate(model, [9, 8, 7], 12)
    answer = generate(model, [*PROMPT, 7], 12)
    assert answer.stats.reused_tokens == (150 if name == "llama" else 128)
    assert answer.token_ids == generate_reference(store(name), [*PROMPT, 7])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("error", [PassAborted, KeyboardInterrupt])
def test_aborted_pass_leaves_the_cache_valid(store, name, error):
    model = tiny.load_streamed(store(name), 1.5, context=256)
    generate(model, PROMPT[:50], 1)
    with pytest.raises(error):
        model.generate(PROMPT, progress=mock.Mock(side_effect=[None, error])).read()
    assert generate(model, PROMPT, 12).token_ids == generate_reference(store(name), PROMPT)


@pytest.mark.parametrize("name", FAMILIES)
def test_prompt_cache_persists_and_replaces_corrupt_pages(store, tmp_path, name):
    def count_reused_tokens():
        model = tiny.load_streamed(store(name), 0.5, context=256, prompt_cache=tmp_path)
        answer = generate(model, [*PROMPT, 7], 12)
        assert answer.token_ids == expected
        return answer.stats.reused_tokens

    expected, directory = generate_reference(store(name), [*PROMPT, 7]), tmp_path / DIRECTORY_NAME
    assert (count_reused_tokens(), count_reused_tokens()) == (0, 128)
    paths = sorted(directory.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    if os.name == "posix":
        assert not any(path.stat().st_mode & 0o77 for path in (*paths, directory))
    third_page = [path for path in paths if path.suffix == ".page"][2]
    third_page.write_bytes(third_page.read_bytes()[:-9] + b"123456789")
    assert (count_reused_tokens(), count_reused_tokens()) == (64 if name == "llama" else 0, 128)


def test_prompt_cache_is_keyed_by_weights_and_options(store, tmp_path):
    def count_reused_tokens(quant="q8", **options):
        model = flashstream.load(store("llama", quant), prompt_cache=tmp_path, **options)
        return generate(model, PROMPT, 1).stats.reused_tokens

    count_reused_tokens()
    for change in ({"kv_bits": 8}, {"max_kl": 0.1}, {"quant": "q4"}):
        assert count_reused_tokens(**change) == 0, change
    assert count_reused_tokens() == 128


def test_prompt_cache_evicts_the_oldest_pages_beyond_its_size(store, tmp_path):
    (tmp_path / "unrelated.txt").write_text("a file of the user's")
    max_bytes = 6 * (flashstream.load(store()).plan.kv_layout.page_bytes + 4)

    def count_reused_tokens(seed):
        model = flashstream.load(store(), prompt_cache=tmp_path, prompt_cache_size=max_bytes)
        answer = generate(model, tiny.make_tokens(130, seed), 12)
        paths = (tmp_path / DIRECTORY_NAME).iterdir()
        assert sum(path.stat().st_size for path in paths) <= max_bytes
        return answer.stats.reused_tokens

    assert [count_reused_tokens(seed) for seed in (1, 2, 2, 1)] == [0, 0, 128, 64]
    assert (tmp_path / "unrelated.txt").exists()
