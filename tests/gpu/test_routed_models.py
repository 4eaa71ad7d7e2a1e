"""The host's hooks into routing give a GPU the same results as the CPU."""

import numpy as np
import pytest
import tiny
import torch
from gpu_loading import load_on_gpu

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.probe import Probe
from flashstream.decoder.spans import Span
from flashstream.planning.expert_skipping import SkipRule

pytest.importorskip("triton")

TOKENS = tiny.make_tokens(20)


@pytest.fixture
def mixture(store):
    """It is not quantised, as rounding the inputs would change close choices of experts."""
    return store("olmoe", "none", torch.float32)


def compute_on_both_devices(store, tier, compute):
    with flashstream.load(store, context=96, threads=1) as model:
        expected = compute(model)
    with load_on_gpu(store, tier) as model:
        return expected, compute(model)


@pytest.mark.parametrize("tier", ["vram", "ram"])
def test_probes_bias_the_router_and_observe_the_experts(mixture, tier):
    def simulate_bias(logits):
        is_cached = logits < np.median(logits, 1, keepdims=True)
        return SkipRule(0.3, np.full(logits.shape[1], 0.3)).compute_bias(is_cached)

    def observe_experts(model):
        decoder, observations = model.decoder, []
        probe = Probe(
            router_biases=dict.fromkeys(decoder.architecture.routed_ffns, simulate_bias),
            on_experts=lambda layer, *arrays: observations.append(np.stack(arrays)),
        )
        decoder.forward([Span(KvCache(decoder.pools), 0, TOKENS[:4])], 4, probe=probe)
        return np.array(observations)

    expected, actual = compute_on_both_devices(mixture, tier, observe_experts)
    assert (expected[:, 0] == -1).any()
    np.testing.assert_allclose(actual, expected, 0.02)


def test_skipping_changes_the_logits_as_on_the_cpu(mixture):
    def decode_with_skipping(model):
        decoder, kv = model.decoder, KvCache(model.decoder.pools)
        decoder.forward([Span(kv, 0, TOKENS[:17])], 0)
        tiny.force_expert_skipping(model)
        spans = [Span(kv, position, [TOKENS[position]]) for position in range(17, 20)]
        return np.vstack([decoder.forward([span], 1).copy() for span in spans])

    expected, actual = compute_on_both_devices(mixture, "ram", decode_with_skipping)
    exact = flashstream.load(mixture).logits(TOKENS)[17:]
    assert tiny.compute_mean_kl(expected, actual) < tiny.compute_mean_kl(expected, exact) / 20
