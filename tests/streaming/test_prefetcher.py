"""Reads overlap computation, and the order in which they complete does not affect the logits."""

import sys
from unittest import mock

import numpy as np
import pytest
import tiny
from modelled_disk import ModelledDisk

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.kernels.cpu.runtime import thread_pool
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.selectors.experts import ExpertSelector

TOKENS = tiny.make_tokens(40)


def decode_tokens(model, pass_sizes=(1,)):
    """Return the logits of `TOKENS`, from passes that cycle through `pass_sizes`."""
    kv, logits = KvCache(model.decoder.pools), []
    while (start := len(kv.tokens)) < len(TOKENS):
        tokens = TOKENS[start : start + pass_sizes[len(logits) % len(pass_sizes)]]
        logits.append(model.decoder.forward([Span(kv, start, tokens)], len(tokens)).copy())
    return np.concatenate(logits)


def simulate_decoding(load_model, disk_bytes_per_s):
    """Decode with kernels modelled at 1 GB/s, and return the modelled disk."""
    with ModelledDisk(disk_bytes_per_s, latency_s=2e-6).install() as disk, load_model() as model:
        disk.time_kernels(model.decoder.device, 1e9)
        disk.waited_s = disk.read_bytes = 0
        decode_tokens(model)
    return disk


def compute_overlap(disk):
    """Return the fraction of the disk's busy time that overlapped computation."""
    return 1 - disk.waited_s / (disk.read_bytes / disk.bytes_per_s)


def disable_method(name):
    return mock.patch.object(Prefetcher, name, lambda *_: None)


@pytest.fixture
def predictable_mixture(store):
    """As in a real model, a layer changes the hidden state little, so predictions are accurate."""
    shape = {"num_local_experts": 32, "intermediate_size": 128, "num_hidden_layers": 6}
    return store("granitemoe", residual_multiplier=0.02, **shape)


def test_dense_reads_overlap_computation(store):
    def load_model():
        return tiny.load_streamed(store("llama-wide"), 0.5, draft=False)

    disk = simulate_decoding(load_model, 1e9)
    assert disk.read_bytes > 0.3 * disk.computed_s * 1e9
    assert compute_overlap(disk) > 0.9
    with disable_method("schedule_block"):  # leaves one block of read-ahead
        assert simulate_decoding(load_model, 1e9).waited_s > 2 * disk.waited_s


def test_prediction_reduces_waits_for_experts(predictable_mixture):
    def load_model():
        return tiny.load_streamed(predictable_mixture, 0.5, draft=False, threads=1)

    with_prefetch = simulate_decoding(load_model, 1e9)
    with mock.patch.object(ExpertSelector, "should_prefetch", lambda *_: False):
        without_prefetch = simulate_decoding(load_model, 1e9)
    assert with_prefetch.waited_s < 0.75 * without_prefetch.waited_s


def test_a_miss_runs_no_python(predictable_mixture):
    """Python runs only for a stall that outlasts the threads' spinning."""
    with (
        mock.patch.object(thread_pool, "SPIN_TIMEOUT_S", 5),
        tiny.load_streamed(predictable_mixture, 0.5, draft=False, threads=1) as model,
    ):
        decoder, kv, call_counts, read_bytes = model.decoder, KvCache(model.decoder.pools), [], []
        for token in (5, 5, 5, 5, 9):
            calls, start_bytes = [], model.read_bytes
            sys.setprofile(lambda frame, event, _, calls=calls: calls.append(event))
            decoder.forward([Span(kv, 0, [token])], 1)
            sys.setprofile(None)
            call_counts.append(calls.count("call"))
            read_bytes.append(model.read_bytes - start_bytes)
    assert read_bytes[-1] > read_bytes[-2] + 10 * decoder.weights.experts.blocks[0].nbytes
    assert call_counts[-1] <= call_counts[-2] + 10


def test_neuron_prefetch_reduces_waits(calibrated):
    def measure_wait(min_precision):
        def load_model():
            model = tiny.load_with_predictors(calibrated(), 50, 400, draft=False, exact=True)
            for selector in model.decoder.weights.neurons.values():
                selector.min_precision = min_precision
            return model

        return simulate_decoding(load_model, 1e10).waited_s

    assert measure_wait(min_precision=0) < 0.9 * measure_wait(min_precision=2)


@pytest.mark.parametrize("name", ["llama-wide", "granitemoe", "qwen3-next", "gpt-oss", "sparse"])
def test_completion_order_does_not_affect_logits(store, calibrated, name):
    root = calibrated() if name == "sparse" else store(name)
    expected = flashstream.load(root, exact=True).logits(TOKENS)
    for seed, fraction in enumerate([0.0, 0.3, 0.7]):
        with ModelledDisk(jitter_s=1e-3, seed=seed).install() as disk:
            if name == "sparse":
                model = tiny.load_with_predictors(root, 50, int(100 + 900 * fraction), exact=True)
            else:
                model = tiny.load_streamed(root, fraction)
            if fraction < 0.5:  # otherwise its passes are replayed
                disk.time_kernels(model.decoder.device, 1e8)
            np.testing.assert_array_equal(decode_tokens(model, (1, 1, 3, 1, 6)), expected)
            model.close()
        assert disk.reordered_count > 0
