"""Whole mixtures with their experts in VRAM, RAM and on disk."""

import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import gpu_loading
import numpy as np
import pytest
import tiny
from gguf_files import WIDE, write_gguf
from gpu_drivers import open_driver
from simulated_gpu import SimulatedDriver

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.errors import StoreError
from flashstream.planning.layer_major import PassShape
from flashstream.store.roles import TableKey, TableRole

TOKENS = tiny.make_tokens(40)
PASSES = [(0, 10), (10, 11), (11, 12)]
MAX_KL = 1e-3


@pytest.fixture(autouse=True)
def usage_directory(monkeypatch, tmp_path):
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)


@pytest.fixture(scope="module")
def mixture(store):
    return store("qwen3-moe", "none")


@pytest.fixture(scope="module")
def expected(mixture):
    with (
        mock.patch("flashstream.assembly.save_usage"),
        flashstream.load(mixture, device="cpu") as model,
    ):
        return model.logits(TOKENS)


def load_on_gpu(*arguments, **options):
    """Skip the pass at startup, so that the statistics are those of the test."""
    with mock.patch("flashstream.model.Decoder.forward"):
        return gpu_loading.load_on_gpu(*arguments, **options)


def run_passes(model, passes=PASSES):
    kv, forward = KvCache(model.decoder.pools), model.decoder.forward
    rows = [forward([Span(kv, a, TOKENS[a:b])], b - a).copy() for a, b in passes]
    kv.trim(0)
    return np.concatenate(rows)


def compute_kl(expected, actual):
    return tiny.compute_mean_kl(expected[: len(actual)], actual)


@pytest.mark.parametrize(
    ("tier", "vram_fraction", "cpu_fraction", "seed"),
    [("ram", 0.5, 0, 0), ("ram", 0.5, 1, 1), ("ssd", 0.5, 0.5, 2), ("ssd", 0, 0.5, 3)],
)
def test_misses_match_the_cpu(mixture, expected, tier, vram_fraction, cpu_fraction, seed):
    with load_on_gpu(mixture, tier, vram_fraction, driver=open_driver(seed)) as model:
        selector = model.decoder.weights.experts
        selector.gpu.rates.forced_cpu_fraction = cpu_fraction
        assert compute_kl(expected, run_passes(model)) < MAX_KL
        stats = selector.tier_stats
        assert bool(stats.cpu_count) == bool(cpu_fraction)
        assert bool(stats.uploaded_count) == (cpu_fraction < 1)
        assert bool(stats.read_count) == (tier == "ssd")
        assert stats.promotion_count + stats.prefetch_count or cpu_fraction < 1
        assert not selector.vram.demotion_count or tier == "ssd"
        assert selector.usage_counts.sum() == pytest.approx(len(PASSES) * count_uses(model))


def count_uses(model):
    return sum(ffn.router.top_k for ffn in model.decoder.architecture.routed_ffns.values())


@pytest.mark.simulated
@pytest.mark.parametrize("tier", ["vram", "ram"])
def test_decode_synchronizes_once_and_at_most_once_more_per_routed_layer(mixture, expected, tier):
    with load_on_gpu(mixture, tier, 0.7, driver=(driver := SimulatedDriver())) as model:
        kv, forward = KvCache(model.decoder.pools), model.decoder.forward
        for position in range(3):
            counts = driver.counts.copy()
            logits = forward([Span(kv, position, TOKENS[position : position + 1])], 1)
        counts, layer_count = driver.counts - counts, len(model.decoder.architecture.routed_ffns)
        assert compute_kl(expected[2:], logits) < MAX_KL
        assert counts["synchronize"] == 1 + layer_count * (tier == "ram")
        assert counts["allocate"] == counts["create_event"] == 0
        assert (counts["launch_graph"] == 1) == (tier == "vram")
        assert model.decoder.device.context.mirrors_routes == (tier == "ram")


def test_repeatable_results_do_not_depend_on_the_tier(mixture):
    results = []
    for tier in ("vram", "ssd"):
        with load_on_gpu(mixture, tier, 0.3) as model:
            model.decoder.device.set_repeatable(True)
            model.decoder.device.context.rates.forced_cpu_fraction = 1
            results.append(run_passes(model, [(0, 3), (3, 4)]))
    np.testing.assert_array_equal(*results)


@pytest.mark.slow
def test_experts_of_two_sizes_match_the_cpu(tmp_path):
    reference = tiny.make_model("mixtral", **WIDE, num_hidden_layers=3, sliding_window=None)
    source = write_gguf(
        reference, tmp_path / "m.gguf", lambda name: "Q6_K" if "1.ffn_down" in name else "Q4_K"
    )
    convert(str(source), path := tmp_path / "store")
    expected = flashstream.load(path, device="cpu").logits(TOKENS[:4])
    with load_on_gpu(path, "ssd", 0.6, 0.15) as model:
        selector = model.decoder.weights.experts
        selector.gpu.rates.forced_cpu_fraction = 0.5
        assert compute_kl(expected, run_passes(model, [(0, 3), (3, 4)])) < MAX_KL
        assert len(selector.vram.capacities) == 2
        assert selector.tier_stats.cpu_count
        assert selector.vram.demotion_count


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_store_of_format_1_gives_its_logits(tmp_path, name):
    with tarfile.open(Path(__file__).parents[1] / "store/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with load_on_gpu(tmp_path / name, "ram", pass_tokens=4, context=16) as model:
        model.decoder.device.context.rates.forced_cpu_fraction = 0.5
        assert compute_kl(np.load(tmp_path / f"{name}.npy"), model.logits([5, 80, 200])) < 3e-3


def test_layer_major_prefill_moves_each_expert_once(mixture, expected):
    with load_on_gpu(mixture, "ssd", 0.7, 0.3) as model:
        selector, kv = model.decoder.weights.experts, KvCache(model.decoder.pools)
        selector.gpu.rates.forced_cpu_fraction = 0
        with mock.patch.object(
            selector.vram, "start_upload", wraps=selector.vram.start_upload
        ) as spy:
            logits = model.decoder.forward([Span(kv, 0, TOKENS[:20])], 1, shape=PassShape(20, 10))
        assert compute_kl(expected[19:], logits) < MAX_KL
        blocks = {call.args[0] for call in spy.call_args_list}
        stats = selector.tier_stats
        assert 0 < stats.uploaded_count + stats.prefetch_count <= len(blocks)
        assert stats.read_count <= len(blocks)


def test_vram_and_then_ram_start_with_the_most_used_experts(mixture):
    with load_on_gpu(mixture, "ram", 0.4) as model:
        run_passes(model, [(0, 4)])
        usage_counts = model.decoder.weights.experts.usage_counts
    with load_on_gpu(mixture, "ssd", 0.4, 0.3) as model:
        selector = model.decoder.weights.experts
        is_in_vram = selector.vram.addresses != 0
        assert usage_counts[is_in_vram].min() >= usage_counts[~is_in_vram].max() > 0
        is_in_ram = model.decoder.weights.cache.experts.slot_of >= 0
        assert not (is_in_ram & is_in_vram).any()
        assert usage_counts[is_in_ram].min() >= usage_counts[~is_in_ram & ~is_in_vram].max()


def test_cache_aware_routing_matches_the_cpu(store):
    on_cpu = flashstream.load(path := store("granitemoe", "none"), device="cpu")
    passes = [(0, 34), (34, 35), (35, 38)]
    exact = run_passes(on_cpu, passes)[-4:]
    with load_on_gpu(path, "ssd", 0.5) as model:
        model.decoder.device.context.rates.forced_cpu_fraction = 0.5
        tiny.force_expert_skipping(on_cpu), tiny.force_expert_skipping(model)
        expected = run_passes(on_cpu, passes)[-4:]
        actual = run_passes(model, passes)[-4:]
        assert compute_kl(expected, actual) < MAX_KL < compute_kl(expected, exact)


def test_interrupted_upload_corrupts_no_expert(mixture, expected):
    with load_on_gpu(mixture, "ssd", 0.3, 0.2) as model:
        selector = model.decoder.weights.experts
        selector.gpu.rates.forced_cpu_fraction = 0
        with (
            mock.patch.object(
                selector.vram.experts, "start_loading", side_effect=KeyboardInterrupt
            ),
            pytest.raises(KeyboardInterrupt),
        ):
            run_passes(model, [(0, 3)])
        assert compute_kl(expected, run_passes(model, [(0, 2), (2, 3)])) < MAX_KL


def test_corrupt_expert_gives_an_error_and_leaves_vram(mixture, tmp_path):
    with load_on_gpu(shutil.copytree(mixture, tmp_path / "store"), "ssd", 0.1) as model:
        weights = model.decoder.weights
        weights.experts.gpu.rates.forced_cpu_fraction = 0
        source = weights.reader.sources[TableKey(TableRole.EXPERTS, 0)]
        chunks = np.memmap(source.shard.path, np.uint8, "r+", shape=source.table.nbytes)
        chunks[100 :: source.table.chunk_bytes] ^= 1
        chunks.flush()
        with pytest.raises(StoreError, match="fails its checksum"):
            run_passes(model, [(0, 6)])
        assert not weights.experts.vram.addresses.any()


@pytest.mark.simulated
def test_host_reads_routes_only_after_their_event(mixture):
    """The check fails without that wait, whether in a capture or in a replay."""
    driver, removed_caller = SimulatedDriver(), None
    synchronize = driver.synchronize_event

    def synchronize_unless_removed(event):
        if sys._getframe(2).f_code.co_name != removed_caller:
            synchronize(event)

    def check_and_compute(step):
        assert any(launch.kernel.name.startswith("moe.routing") for launch in driver.launches)
        compute_missing(step)
        driver.launches.clear()

    with load_on_gpu(mixture, "ram", 0.8, driver=driver) as model:
        selector, driver.synchronize_event = (
            model.decoder.weights.experts,
            synchronize_unless_removed,
        )
        compute_missing, selector.compute_missing = selector.compute_missing, check_and_compute
        run_passes(model, [(0, 1), (1, 2)])
        for removed_caller, token_count in (("replay", 1), ("wait_for_event", 2)):  # noqa: B007
            driver.launches.clear()
            with pytest.raises(AssertionError):
                run_passes(model, [(0, token_count)])
