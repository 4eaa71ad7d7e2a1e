"""Layer-major prefill: each layer runs all the batches of a prompt before the next layer begins."""

import numpy as np
import pytest
import tiny
from modelled_disk import ModelledDisk

import flashstream
from flashstream.decoder.decoder import PassAborted
from flashstream.planning import workspace

CONTEXT = 400
PROMPT = tiny.make_tokens(333)
SHAPES = {
    "llama": {"intermediate_size": 2048},
    "granitemoe": {"intermediate_size": 256, "num_local_experts": 24},
    "qwen4-moe": {"moe_intermediate_size": 256, "num_experts": 24},
    "qwen3-next": {"moe_intermediate_size": 256, "num_experts": 24},
}


@pytest.fixture(scope="module", params=SHAPES)
def deep_store(request, store):
    """A store with many layers, so that one of them is a small part of it."""
    layers = {"num_hidden_layers": 12, "max_position_embeddings": CONTEXT}
    return store(request.param, "none", **SHAPES[request.param], **layers)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(workspace, "MAX_PASS_TOKENS", 40)
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)


def prefill_logits(model, prompt, **options):
    sequence, outputs = model.create_sequence(prompt, max_tokens=1), []
    sequence.sampler = lambda logits, history: outputs.append(logits.copy()) or 0
    try:
        while not outputs:
            model.engine.step([sequence], **options)
    finally:
        model.engine.release(sequence)
    return outputs[0]


def test_model_is_read_once_and_logits_are_identical(deep_store):
    with ModelledDisk(jitter_s=1e-3).install():
        model = tiny.load_streamed(deep_store, 0.5, CONTEXT, draft=False)
        initial_bytes, logits = model.read_bytes, prefill_logits(model, PROMPT)
        assert model.decoder.pass_count == 1
        assert model.read_bytes - initial_bytes < 1.05 * model.weight_bytes
        next_logits = prefill_logits(model, [*PROMPT, 7])

    model = tiny.load_streamed(deep_store, 0.5, CONTEXT, draft=False)
    model.decoder.plan_layer_major_pass = lambda tokens: None
    np.testing.assert_array_equal(prefill_logits(model, PROMPT), logits)
    assert model.read_bytes > 3 * model.weight_bytes
    resident = flashstream.load(deep_store).logits([*PROMPT, 7])
    np.testing.assert_array_equal([logits, next_logits], resident[-2:])


@pytest.mark.parametrize("error", [PassAborted, KeyboardInterrupt])
def test_aborted_pass_leaves_the_model_usable(deep_store, error):
    model, calls = tiny.load_streamed(deep_store, 0.5, CONTEXT, draft=False), iter(range(40))

    def stop(*progress):
        if next(calls, None) is None:
            raise error

    with pytest.raises(error):
        prefill_logits(model, PROMPT, progress=stop)
    expected = flashstream.load(deep_store).logits(PROMPT)[-1]
    np.testing.assert_array_equal(prefill_logits(model, PROMPT), expected)


@pytest.mark.parametrize("deep_store", ["granitemoe"], indirect=True)
def test_cache_retains_the_experts_of_the_last_tokens(deep_store):
    model = tiny.load_streamed(deep_store, 0.5, CONTEXT, draft=False)
    prefill_logits(model, PROMPT)
    experts = model.decoder.weights.experts
    cached = model.decoder.weights.cache.experts.slot_of >= 0
    passes = experts.start_usage_log()
    prefill_logits(model, PROMPT)  # which runs only its last token again
    assert cached.mean() < 0.6
    assert cached[passes[0]].mean() > 0.9


def test_decoding_sequence_does_not_wait_for_a_whole_prefill(deep_store):
    model = tiny.load_streamed(deep_store, 0.5, CONTEXT, draft=False)
    decoding = model.create_sequence([5], max_tokens=20, ignore_eos=True)
    model.engine.step([decoding])
    model.engine.step([prefilling := model.create_sequence(PROMPT), decoding])
    assert decoding.stats.new_tokens == 2
    assert 0 < len(prefilling.kv.tokens) < 40
