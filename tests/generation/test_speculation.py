"""Speculative decoding saves passes, and must not change any generated token."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from generation_helpers import generate, generate_uncached, patch_pass_time

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.generation.drafters import NgramDrafter

PROMPT = tiny.make_tokens(10)


@pytest.fixture(scope="module")
def draft_store(checkpoint, store, tmp_path_factory):
    """Return a store whose draft is its target with noisy weights, so they often agree."""
    directory, model = tmp_path_factory.mktemp("draft"), tiny.make_model("llama")
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1 + 0.02 * torch.randn_like(weight)
    draft = tiny.save_checkpoint(model, directory / "draft")
    convert(str(checkpoint()), shutil.copytree(store(), directory / "store"), draft=str(draft))
    return directory / "store"


@pytest.fixture(scope="module")
def reference(draft_store):
    with flashstream.load(draft_store, draft=False) as model:
        yield model


@pytest.mark.parametrize("per_token_s", [0.0, 0.1])
@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.3}, {"temperature": 0.8, "top_k": 20, "seed": 5}]
)
def test_draft_model_saves_passes_and_changes_no_token(
    draft_store, reference, per_token_s, options
):
    expected = generate(reference, PROMPT, 60, **options)
    assert expected.stats.decode_passes == 59
    longer_prompt = [*PROMPT, *expected.token_ids[:30], 5]
    expected_continuation = generate_uncached(reference, longer_prompt, 20, **options)
    for model in (flashstream.load(draft_store), tiny.load_streamed(draft_store, 1.9)):
        assert model.drafting == "model"
        with patch_pass_time(1, per_token_s):
            answer = generate(model, PROMPT, 60, **options)
            assert generate(model, longer_prompt, 20, **options).token_ids == expected_continuation
        assert answer.token_ids == expected.token_ids
        assert answer.stats.decode_passes < 35


def test_drafting_stops_if_pass_time_is_proportional_to_tokens(draft_store):
    with patch_pass_time(0, 1.0):
        assert generate(flashstream.load(draft_store), PROMPT, 60).stats.decode_passes == 59


def test_draft_tokens_stay_within_the_context(draft_store, reference):
    with patch_pass_time(1, 0.0):
        answer = generate(flashstream.load(draft_store, context=32), PROMPT, 60)
    assert answer.token_ids == generate_uncached(reference, PROMPT, 23)


@pytest.mark.parametrize("name", ["granitemoe", "gpt2"])
def test_ngram_drafter_saves_passes_on_repetitive_text(store, name):
    expected = generate(flashstream.load(store(name), draft=False), PROMPT, 200)
    with patch_pass_time(1, 0.01):
        answer = generate(flashstream.load(store(name)), PROMPT, 200)
    assert answer.token_ids == expected.token_ids
    assert answer.stats.decode_passes < 190


def test_ngram_drafter_continues_the_latest_longest_match(monkeypatch):
    def find_expected(recent):
        for length, confidence in ((6, 0.8), (4, 0.6), (3, 0.45), (2, 0.3)):
            for end in range(len(recent) - 1, length - 1, -1):
                if recent[end - length : end] == recent[-length:]:
                    return [(recent[end], confidence)]
        return []

    monkeypatch.setattr("flashstream.generation.drafters.NGRAM_WINDOW", 60)
    drafter, generator, histories = NgramDrafter(), np.random.default_rng(0), ([], [])
    for step in range(300):
        history = histories[step // 50 % 2]
        history += generator.integers(1, 4, generator.integers(1, 4)).tolist()
        expected = find_expected(history[-60:])
        assert drafter.prepare_history(None, history, None) == bool(expected)
        assert drafter.propose_tokens([()]) == [expected]


def test_speculative_sampling_preserves_the_distribution(draft_store):
    """Run a chi-squared test on four tokens, of which the last two come from draft trees."""
    model, sample_count, top_k = flashstream.load(draft_store, threads=1), 600, 2
    probabilities = {(): 1.0}
    for _ in range(4):
        parents, probabilities = probabilities, {}
        for path, parent_probability in parents.items():
            logits, tokens = torch.tensor(model.logits([*PROMPT, *path])[-1]).topk(top_k)
            for token, probability in zip(tokens.tolist(), logits.softmax(0).tolist(), strict=True):
                probabilities[*path, token] = parent_probability * probability
    counts, pass_count = dict.fromkeys(probabilities, 0), 0
    with patch_pass_time(1, 0.0):
        for seed in range(sample_count):
            answer = generate(model, PROMPT, 4, temperature=1, top_k=top_k, seed=seed)
            counts[tuple(answer.token_ids)] += 1
            pass_count += answer.stats.decode_passes
    assert pass_count < 2 * sample_count
    expected = sample_count * np.array([*probabilities.values()])
    chi_squared = ((np.array([*counts.values()]) - expected) ** 2 / expected).sum()
    assert chi_squared < 37.7  # 15 degrees of freedom, p = 0.001


def test_draft_model_is_unused_if_the_budget_is_too_small(draft_store):
    assert tiny.load_streamed(draft_store, 0.1).drafting == "n-grams"


def test_draft_with_another_vocabulary_is_rejected(checkpoint, checkpoint_copy, store_copy):
    path = checkpoint_copy / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    token_ids = tokenizer["model"]["vocab"]
    token_ids["a"], token_ids["b"] = token_ids["b"], token_ids["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(flashstream.CheckpointError, match="another vocabulary"):
        convert(str(checkpoint()), store_copy, draft=str(checkpoint_copy))
