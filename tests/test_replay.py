"""The benchmark that records a run, and replays it through the read queue on a virtual clock."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.systems import machine

LAYER_COUNT, TOKENS, EVENT_S = 4, tiny.make_tokens(16), 1e-4

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture
def run(store, monkeypatch):
    """A recording of a streamed model, with the same time for every event."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    recorder = importlib.import_module("tools.replay.recording").Recorder()
    simulation = importlib.import_module("tools.replay.simulation")
    root = store("granitemoe", "none", num_local_experts=12, num_hidden_layers=LAYER_COUNT)
    with recorder.install(), tiny.load_streamed(root, 0.6, draft=False) as model:
        kv, selector = KvCache(model.decoder.pools), model.decoder.weights.experts
        model.decoder.forward([Span(kv, 0, TOKENS[:1])], 1)
        used_experts = selector.start_usage_log()
        with recorder.record(model) as recording:
            for position in range(1, len(TOKENS)):
                model.decoder.forward([Span(kv, position, [TOKENS[position]])], 1)
    events = [event._replace(serial_s=EVENT_S, parallel_s=EVENT_S) for event in recording.events]
    recording = replace(recording, events=events, submit_s=0, checksum_s_per_byte=0)
    kernels = KernelLibrary(machine.get_kernel_directory(), [], print)

    def replay(*arguments, events=events, **options):
        modelled = simulation.Machine(*arguments, **options)
        return simulation.Replay(kernels, replace(recording, events=events), modelled).run()

    return SimpleNamespace(recording=recording, used_experts=used_experts, replay=replay)


def test_a_recording_has_the_experts_that_each_pass_used(run):
    lookups = [event.arrays for event in run.recording.events if event.kind.name == "LOOKUP"]
    expert_ids = [
        12 * layer + np.sort(row[0]) for arrays in lookups for layer, row in arrays.items()
    ]
    assert run.recording.pass_count == len(TOKENS) - 1
    np.testing.assert_array_equal(np.concatenate(expert_ids), np.concatenate(run.used_experts))


def test_only_parallel_time_is_divided_among_more_cores(run):
    seconds, total_s = run.replay(1e9, core_factor=4).seconds, len(run.recording.events) * EVENT_S
    assert seconds["one thread"] == pytest.approx(total_s)
    assert seconds["kernels"] == pytest.approx(total_s / 4)


def test_predictions_and_a_second_drive_each_shorten_the_wait(run):
    rate = run.recording.tables[0].chunk_bytes / (10 * EVENT_S)
    events = [
        e._replace(arrays={}) if e.kind.name == "PREDICTION" else e for e in run.recording.events
    ]
    on_demand = run.replay(rate, events=events)
    assert on_demand.elapsed_s > on_demand.read_bytes / rate > 0
    assert run.replay(rate).elapsed_s < on_demand.elapsed_s
    assert run.replay(rate, drive_count=2).elapsed_s < run.replay(rate).elapsed_s
