"""With a seed or `exact`, a GPU's logits are identical whatever is cached or runs beside them."""

import numpy as np
import pytest
import tiny
from generation_helpers import patch_pass_time
from gpu_loading import load_on_gpu

from flashstream.generation.drafters import NgramDrafter
from flashstream.generation.sampling import Sampler
from flashstream.store.buffers import PAGE_TOKENS

PROMPT, NEW_TOKEN_COUNT = tiny.make_tokens(PAGE_TOKENS + 10), 4
FEW_LAYERS = {
    "llama": {"num_hidden_layers": 1},
    "qwen3.5-moe": {"num_hidden_layers": 2, "full_attention_interval": 2},
}


class RecordingSampler(Sampler):
    def __init__(self, settings):
        super().__init__(settings)
        self.logits = []

    def __call__(self, logits, history):
        self.logits.append(logits.copy())
        return super().__call__(logits, history)


def create_sequence(model, prompt=PROMPT, max_tokens=NEW_TOKEN_COUNT, seed=1):
    sequence = model.create_sequence(prompt, max_tokens, True, temperature=1.0, seed=seed)
    sequence.sampler = RecordingSampler(sequence.sampler.settings)
    return sequence


def run_sequences(model, *sequences):
    while running := [sequence for sequence in sequences if not sequence.finish_reason]:
        model.engine.step(running)
    for sequence in sequences:
        model.engine.release(sequence)
    return sequences[-1]


def generate(model, **options):
    return run_sequences(model, create_sequence(model, **options))


def assert_same_logits(sequence, expected):
    np.testing.assert_array_equal(sequence.sampler.logits, expected.sampler.logits)


@pytest.fixture(scope="module", params=FEW_LAYERS)
def reference(request, store):
    """Return a store, and a seeded sequence that ran alone with all weights in VRAM."""
    with load_on_gpu(
        path := store(request.param, **FEW_LAYERS[request.param]), draft=False
    ) as model:
        return path, generate(model)


def test_a_seeded_sequence_reuses_only_repeatable_prefixes(reference):
    path, expected = reference
    with load_on_gpu(path, draft=False) as model:
        unseeded = generate(model, max_tokens=2, seed=None)  # it also captures a decode graph
        assert not np.array_equal(unseeded.sampler.logits[0], expected.sampler.logits[0])
        for is_warm in (False, True):
            assert_same_logits(sequence := generate(model), expected)
            assert bool(sequence.stats.reused_tokens) == is_warm
        assert generate(model, max_tokens=1, seed=None).stats.reused_tokens


def test_budgets_and_a_concurrent_sequence_change_no_logit(reference):
    path, expected = reference
    with load_on_gpu(path, "ssd", pass_tokens=16, draft=False, sequences=2) as model:
        other = create_sequence(model, PROMPT[:-12:-1], seed=None)
        assert_same_logits(run_sequences(model, other, create_sequence(model)), expected)


def test_a_tree_of_draft_tokens_changes_no_logit(reference, monkeypatch):
    path, expected = reference

    def propose_tokens(self, paths):
        tokens = [expected.history[len(self._history) + len(path)] for path in paths]
        return [[(token ^ 1, 0.5), (token, 0.4)] for token in tokens]

    monkeypatch.setattr(NgramDrafter, "propose_tokens", propose_tokens)
    monkeypatch.setattr("flashstream.generation.estimators.PassTimeEstimator.has_samples", True)
    with patch_pass_time(100.0, 0.0), load_on_gpu(path, "ram") as model:
        assert_same_logits(sequence := generate(model), expected)
    assert sequence.stats.decode_passes < expected.stats.decode_passes


def test_the_prompt_cache_keeps_repeatable_pages_apart(store, tmp_path):
    def generate_in_new_model(seed):
        with load_on_gpu(store(num_hidden_layers=1), draft=False, prompt_cache=tmp_path) as model:
            return generate(model, max_tokens=1, seed=seed)

    _, cold, warm, _ = sequences = [*map(generate_in_new_model, (None, 1, 1, None))]
    assert [s.stats.reused_tokens for s in sequences] == [0, 0, PAGE_TOKENS, PAGE_TOKENS]
    assert_same_logits(warm, cold)


def test_an_exact_model_is_repeatable_without_a_seed(store):
    with load_on_gpu(store(num_hidden_layers=1), exact=True) as model:
        np.testing.assert_array_equal(model.logits(PROMPT[:12])[:3], model.logits(PROMPT[:3]))
