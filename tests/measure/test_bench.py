"""bench's metrics, for a simulated disk and kernels of known speed."""

import functools
import io
import itertools
import json
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tiny
from modelled_disk import ModelledDisk

from flashstream.generation import engine
from flashstream.measure import bandwidth, bench, timeline
from flashstream.measure.optimal_cache import count_optimal_misses
from flashstream.planning.requirements import compute_lookup_bytes
from flashstream.store.manifest import read_manifest
from flashstream.store.roles import TableRole
from flashstream.streaming import disk_profile as disk_profile
from flashstream.systems.hardware import DiskProfile

DISK_RATE, KERNEL_RATE, RAM_RATE = 1e7, 1e8, 1e9
PROMPT, DECODED = "the quick brown fox", 20  # tokens after the first


@pytest.mark.parametrize("seed", range(10))
def test_the_optimal_cache_equals_a_search_of_all_choices(seed):
    accesses = np.random.default_rng(seed).integers(5, size=14).tolist()

    @functools.cache
    def search(index, cached):
        if index == len(accesses):
            return 0
        candidates = cached | {accesses[index]}
        options = (
            [candidates - {item} for item in candidates] if len(candidates) > 2 else [candidates]
        )
        return (accesses[index] not in cached) + min(search(index + 1, item) for item in options)

    starts = [frozenset({a, b}) for a in range(5) for b in range(a)]
    assert count_optimal_misses(accesses, 2) == min(search(0, start) for start in starts)


@contextmanager
def simulate_disk():
    """A disk by whose clock everything is measured."""
    disk = ModelledDisk(DISK_RATE, latency_s=1e-5)
    clock = SimpleNamespace(perf_counter=lambda: disk.now)
    with disk.install(), ExitStack() as patches:
        for module in (engine, timeline, bandwidth, disk_profile):
            patches.enter_context(mock.patch.object(module, "time", clock))
        patches.enter_context(mock.patch.object(disk_profile, "open_reader", disk.open))
        yield disk


def sum_stored_bytes(directory, *roles):
    entries = read_manifest(directory)["weights"].entries.values()
    return sum(entry.table.nbytes for entry in entries if entry.table.role in roles)


def run_simulated_bench(directory, fraction):
    """bench's metrics and trace, beside what the disk and the selector saw while decoding."""
    routed, trace, start = [], io.StringIO(), SimpleNamespace()
    with simulate_disk() as disk, tiny.load_streamed(directory, fraction, draft=False) as model:
        weights = model.decoder.weights
        disk.time_kernels(model.decoder.device, KERNEL_RATE)
        step, find = model.engine.step, model.decoder.device.ops.resolve_experts

        def record_step(generations, progress):
            if generations[0].stats.new_tokens == 1:
                vars(start).update(vars(disk))
                routed.clear()
            step(generations, progress)

        def record_experts(routes, tokens, table):
            find(routes, tokens, table)
            chosen = model.decoder.device.read_bytes(
                routes.expert_indices, 8 * tokens * routes.top_k
            )
            routed.extend((id(table), expert) for expert in sorted(chosen.view(np.int64)))

        model.engine.step, model.decoder.device.ops.resolve_experts = record_step, record_experts
        with mock.patch.object(bench, "measure_ram", lambda *_: np.array([1e6, RAM_RATE])):
            profile = DiskProfile(DISK_RATE, 1e-5)
            metrics = bench.run_bench(model, profile, PROMPT, True, 1 + DECODED, trace)
        lookup_slots = sum(map(compute_lookup_bytes, model.plan.requirements.lookup_tables))
        totals = ("now", "waited_s", "computed_s", "read_bytes")
        return SimpleNamespace(
            metrics=metrics,
            events=json.loads(trace.getvalue())["traceEvents"],
            routed=routed,
            memory=weights.cache.limit - weights.reader.arena.start - lookup_slots,
            **{name: getattr(disk, name) - getattr(start, name) for name in totals},
        )


@pytest.fixture(scope="module")
def streaming(store):
    return run_simulated_bench(store(), 0.3)


def test_the_measured_disk_rate_is_the_readers(store):
    with simulate_disk():
        measured = bandwidth.measure_disk(store())
    assert [item.bytes_per_s for item in measured] == pytest.approx([DISK_RATE] * 3, rel=0.01)


def test_the_measured_ram_rate_is_the_kernels():
    with simulate_disk() as disk:

        def matmul(matrix, packed, out, start, end):
            disk.now += (end - start) * matrix.vector_length * 8.5 / 8 / KERNEL_RATE  # q8's bits

        ops = SimpleNamespace(bind_matrix=lambda matrix, _: matrix, matmul=matmul)
        device = SimpleNamespace(ops=ops, synchronize=list)
        measured = bandwidth.measure_ram(device, np.ones(1 << 20, np.uint8))
    np.testing.assert_allclose(measured, KERNEL_RATE)


def test_speed_and_times_are_those_that_the_disk_and_kernels_took(streaming):
    metrics, per_token = streaming.metrics, 1e3 / DECODED
    assert min(streaming.waited_s, streaming.computed_s) > 0
    assert metrics["decode_tok_s"] == pytest.approx(DECODED / streaming.now)
    assert metrics["read_bytes_per_token"] == streaming.read_bytes / DECODED
    assert metrics["tokens_per_pass"] == 1
    assert metrics["ms_per_token"] == pytest.approx(
        {
            "waiting for the disk": streaming.waited_s * per_token,
            "kernels": streaming.computed_s * per_token,
            "starting reads": 0,
            "Python and checksums": 0,
        },
        abs=1e-9,
    )


# Of a dense model, every pass uses all of these. It looks up only a row of its embeddings.
DENSE_ROLES = (TableRole.QKV, TableRole.OUT, TableRole.FFN, TableRole.FFN_SCALES, TableRole.HEAD)


def test_the_disks_limit_is_set_by_the_bytes_that_do_not_fit(store, streaming):
    metrics = streaming.metrics
    min_bytes = sum_stored_bytes(store(), *DENSE_ROLES, TableRole.VECTORS) - streaming.memory
    excess = metrics["optimal_bytes_per_token"]
    assert 0 < min_bytes <= excess < min_bytes + 4096  # the slots start on a page
    assert excess <= metrics["read_bytes_per_token"]
    assert metrics["limited_by"] == "disk"
    assert metrics["limit_tok_s"] == pytest.approx(DISK_RATE / excess)
    assert metrics["share_of_limit"] == pytest.approx(DECODED * excess / DISK_RATE / streaming.now)
    assert metrics["share_of_limit"] < 1


def test_a_model_that_fits_is_limited_by_ram(store):
    metrics = run_simulated_bench(store(), 3).metrics
    assert (metrics["limited_by"], metrics["optimal_bytes_per_token"]) == ("RAM", 0)
    assert metrics["limit_tok_s"] == pytest.approx(
        RAM_RATE / sum_stored_bytes(store(), *DENSE_ROLES)
    )


def count_belady_misses(accesses, capacity):
    """The textbook's way, from the best start: drop whatever is used again last."""
    cached, misses = set([*dict.fromkeys(accesses)][:capacity]), 0
    for index, item in enumerate(accesses):
        misses += item not in cached
        cached.add(item)
        if len(cached) > capacity:
            future = [*accesses[index + 1 :], *cached]
            cached.remove(max(cached, key=future.index))
    return misses


def test_the_optimal_reads_of_experts_are_those_of_the_routers_choices(
    store, monkeypatch, tmp_path
):
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)
    directory = store("granitemoe")
    run = run_simulated_bench(directory, 0.4)
    size = sum_stored_bytes(directory, TableRole.EXPERTS) // 30
    capacity = (run.memory - sum_stored_bytes(directory, *DENSE_ROLES, TableRole.VECTORS)) // size
    assert 0 < capacity < len(set(run.routed))
    optimal = count_belady_misses(run.routed, capacity) * size
    assert run.metrics["optimal_bytes_per_token"] == optimal / DECODED
    assert 0 < optimal <= run.read_bytes


def test_the_trace_shows_each_read_and_wait(streaming):
    spans = [event for event in streaming.events if event["ph"] == "X"]
    for name, seconds in [
        ("kernels", streaming.computed_s),
        ("waiting for the disk", streaming.waited_s),
    ]:
        assert sum(e["dur"] for e in spans if e["name"] == name) == pytest.approx(seconds * 1e6)
    reads = [event for event in spans if event["args"]["bytes"]]
    assert "layers/1/ffn" in {read["name"] for read in reads}
    # Those that were made ahead, for a pass that never came, have not ended.
    unfinished = streaming.read_bytes - sum(read["args"]["bytes"] for read in reads)
    assert 0 <= unfinished < streaming.read_bytes / DECODED
    assert all(read["dur"] >= read["args"]["bytes"] / DISK_RATE * 1e6 for read in reads)
    in_lanes = sorted((read["tid"], read["ts"], read["ts"] + read["dur"]) for read in reads)
    for (lane, _, end), (next_lane, start, _) in itertools.pairwise(in_lanes):
        assert lane != next_lane or end <= start + 1e-3


def test_waits_for_experts_are_neither_kernels_nor_serial_work(store):
    with tiny.load_streamed(store("granitemoe"), 0.4, draft=False) as model:
        trace, start_time = io.StringIO(), time.perf_counter()
        recording = timeline.Timeline(model.decoder, keep_events=True)
        model.generate(tiny.make_tokens(5), max_tokens=20, ignore_eos=True).read()
        seconds, serial_s, read_service_s = recording.stop()
        elapsed_s = time.perf_counter() - start_time
        recording.write_trace(trace)
    events = [event for event in json.loads(trace.getvalue())["traceEvents"] if event["ph"] == "X"]
    expert_bytes = sum(e["args"]["bytes"] for e in events if e["name"].endswith("experts"))
    assert 0 < expert_bytes <= model.decoder.weights.cache.reads.state["read_bytes"]
    assert read_service_s["requests"] > 0
    # These bounds hold on any clock, as each sum is of disjoint intervals.
    assert serial_s + seconds[timeline.WAITING] < elapsed_s
    kernels = [event for event in events if event["name"] == timeline.KERNELS]
    stall_s = sum(event["args"]["stall_ms"] for event in kernels) / 1e3
    assert seconds[timeline.KERNELS] + stall_s <= sum(e["dur"] for e in kernels) / 1e6 + 1e-9
    assert all(0 <= event["ts"] + event["dur"] <= elapsed_s * 1e6 for event in events)


def test_bench_reports_and_traces(run, store, tmp_path):
    result = run("bench", store("granitemoe"), "--json", "--trace", "trace.json")
    metrics = json.loads(result.stdout)
    assert all(metrics[name] > 0 for name in ("disk_bytes_per_s", "decode_tok_s", "limit_tok_s"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "kernels" and event["dur"] > 0 for event in events)
    assert "of the limit" in run("bench", store("llama", "none")).stdout


def test_a_later_run_starts_with_the_experts_that_were_used(store, monkeypatch, tmp_path):
    directory = store("granitemoe")
    files = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)
    cached = []
    for _ in range(2):
        with tiny.load_streamed(directory, 0.5) as model:
            cached.append((model.decoder.weights.cache.experts.slot_of >= 0).sum())
            model.generate(tiny.make_tokens(5), max_tokens=20).read()
    assert cached[0] == 0 < cached[1]
    assert files == {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
