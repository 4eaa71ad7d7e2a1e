import numpy as np
import pytest
import torch
import transformers as hf

from flashstream import FlashStreamError
from flashstream.generation.sampling import Sampler, SamplingParams


@pytest.mark.parametrize("seed", range(20))
def test_probabilities_match_transformers(seed):
    random = np.random.default_rng(seed)
    params = SamplingParams(
        repetition_penalty=float(random.choice([1, 1.3])),
        temperature=float(random.uniform(0.3, 2)),
        top_k=int(random.choice([5, 40, 1000])),
        top_p=float(random.choice([0.3, 0.9, 1])),
        min_p=float(random.choice([0, 0.1])),
        typical_p=float(random.choice([0.6, 0.9, 1])),
        epsilon_cutoff=float(random.choice([1e-9, 0.02])),
        eta_cutoff=float(random.choice([1e-9, 0.05])),
    )
    logits, history = random.normal(0, 3, 500).astype(np.float32), random.integers(500, size=99)
    processors = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
            hf.TemperatureLogitsWarper(params.temperature),
            hf.TopKLogitsWarper(params.top_k),
            hf.TopPLogitsWarper(params.top_p),
            hf.MinPLogitsWarper(params.min_p),
            *([hf.TypicalLogitsWarper(params.typical_p)] if params.typical_p < 1 else []),
            hf.EpsilonLogitsWarper(params.epsilon_cutoff),
            hf.EtaLogitsWarper(params.eta_cutoff),
        ]
    )
    expected = processors(torch.tensor(history)[None], torch.tensor(logits)[None]).softmax(-1)[0]
    tokens, probabilities = Sampler(params).compute_probabilities(logits, history)
    np.testing.assert_allclose(np.bincount(tokens, probabilities, 500), expected, atol=1e-5)


def test_top_k_keeps_ties_and_tokens_at_the_end_of_a_large_vocabulary():
    logits = np.random.default_rng(0).normal(0, 1, 10_000).astype(np.float32)
    logits[[7, 7 + 2048, 5000, 9999]] = 9, 8, 8, 10
    sampler = Sampler(SamplingParams(temperature=1, top_k=3))
    tokens, probabilities = sampler.compute_probabilities(logits, [])
    assert tokens[probabilities > 0].tolist() == [7, 2055, 5000, 9999]


@pytest.mark.parametrize("seed", [None, 3])
def test_a_drafter_with_other_candidates_shares_the_noise(seed):
    sampler = Sampler(SamplingParams(temperature=1, top_k=2, seed=seed))
    logits = np.array([[0, 5, 5, 0, 0], [0, 0, 5, 0, 5]], np.float32)
    target, draft = (sampler.compute_scores(row, [1, 2]) for row in logits)
    assert target[2] == pytest.approx(draft[2])
    assert sampler(logits[0], [1, 2]) == target.argmax()


def test_a_seed_draws_from_numpys_exponential_sequence():
    logits = np.random.default_rng(0).normal(0, 1, 5000).astype(np.float32)
    sampler = Sampler(SamplingParams(temperature=1, top_k=20, seed=4))
    weights = np.exp(logits) * (logits >= np.sort(logits)[-20])
    for position in range(20):
        noise = np.random.default_rng([4, position]).standard_exponential(5000)
        assert sampler(logits, range(position)) == (weights / noise).argmax()


@pytest.mark.parametrize("seed", [None, 0])
def test_samples_follow_the_probabilities(monkeypatch, seed):
    monkeypatch.setattr("secrets.randbits", lambda bit_count: 5)
    sampler, probabilities = (
        Sampler(SamplingParams(temperature=1, top_k=3, seed=seed)),
        np.array([0.5, 0.3, 0.2], np.float32),
    )
    samples = [sampler(np.log(probabilities), range(position)) for position in range(4000)]
    np.testing.assert_allclose(np.bincount(samples) / 4000, probabilities, atol=0.025)


@pytest.mark.parametrize("setting", ["temperature", "top_p", "top_k", "min_p", "seed"])
def test_out_of_range_setting_is_named_in_the_error(setting):
    with pytest.raises(FlashStreamError, match=setting):
        SamplingParams(**{setting: -1})
