"""Samples of stores, and the self-test and the timed trial that run them."""

import itertools
import pickle
from collections import Counter
from dataclasses import asdict, replace
from unittest import mock

import numpy as np
import pytest
import tiny
from gpu_drivers import open_driver
from gpu_loading import load_on_gpu
from simulated_gpu import PROPERTIES
from tiny_configs import NEWER_MODELS

from flashstream.architecture.serialization import serialize_architecture
from flashstream.assembly import CPU_ONLY
from flashstream.decoder.decoder import Decoder
from flashstream.errors import BudgetError
from flashstream.gpu import sample as sample_module
from flashstream.gpu import self_test, trial
from flashstream.gpu.precompile import find_kernels
from flashstream.gpu.sample import Sample, select_layers
from flashstream.gpu.sample_run import open_sample_run
from flashstream.gpu.self_test import GpuMismatchError, compare_with_cpu
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.kernels.cuda.ops import CudaOps
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.residency import compute_residency
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import Table
from flashstream.store.manifest import WEIGHTS
from flashstream.store.roles import TableRole
from flashstream.streaming.usage import get_usage_path
from flashstream.systems.hardware import Gpu
from flashstream.utils.sizes import MIB

OPTIONS = PlanOptions(4096 * MIB, threads=2, draft=False)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(sample_module, "MIN_LAYER_COUNT", 1)
    monkeypatch.setattr(sample_module, "MIN_LAYER_BYTES", 0)
    monkeypatch.setattr("flashstream.gpu.precompile.precompile_kernels", lambda *_: [])
    monkeypatch.setattr("flashstream.assembly.open_driver", lambda names: open_driver())
    monkeypatch.setattr(self_test, "STAGES", {"prefill": [12], "decoding": [1, 1, 1]})


def make_hardware(vram_bytes=256 * MIB):
    return replace(CPU_ONLY, gpu=Gpu("test", vram_bytes, CAPABILITIES))


def make_deep_outline(shallow, scale=1):
    """Repeat two layers 24 times. Layer 37 gets a new encoding, and rows grow `scale` times."""
    entries = [entry for entry in shallow.entries.values() if entry.table.layer is None]
    for layer, (key, entry) in itertools.product(range(48), shallow.entries.items()):
        if key.layer == layer % 2:
            matrices = entry.table.matrices
            if (layer, key.role) == (37, TableRole.EXPERTS):
                matrices = matrices | {"down": replace(matrices["down"], encoding="q4z")}
            matrices = {
                name: replace(m, vector_length=m.vector_length * scale) if m.is_quantized else m
                for name, m in matrices.items()
            }
            table = Table.from_matrices(key._replace(layer=layer), matrices)
            entries.append(replace(entry, table=table))
    model = replace(shallow.architecture, layers=shallow.architecture.layers[:2] * 24)
    info, tables = {"model": serialize_architecture(model)}, {e.table.name: e for e in entries}
    return replace(shallow, parts={WEIGHTS: replace(shallow.weights, info=info, entries=tables)})


def test_sample_has_every_layer_kind_and_encoding(store):
    assert select_layers(make_deep_outline(StoredModel.open(store("qwen3-next", "q4")))) == [
        0,
        1,
        37,
    ]


@pytest.mark.parametrize(("vram_mib", "ram_mib"), [(None, 700), (600, 4096), (500, 800)])
def test_sample_caches_the_same_fractions_as_the_full_model(store, monkeypatch, vram_mib, ram_mib):
    monkeypatch.setattr(sample_module, "MIN_LAYER_COUNT", 8)
    stored = make_deep_outline(StoredModel.open(store("granitemoe", "q4")), scale=256)
    hardware = make_hardware(vram_mib * MIB) if vram_mib else CPU_ONLY
    full = make_plan(stored, replace(OPTIONS, budget=ram_mib * MIB, context=128), hardware)
    plan = Sample.from_store(stored).plan_like(full)
    assert bool(plan.vram) == bool(vram_mib)
    assert 0 < compute_residency(full, with_ram=not vram_mib).experts < 1
    assert plan.ram.arena_bytes <= full.ram.arena_bytes
    for with_ram in (False, True):
        expected = compute_residency(full, with_ram)
        np.testing.assert_allclose(compute_residency(plan, with_ram), expected, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["opt", "gpt-oss", "qwen3-next", *NEWER_MODELS])
def test_sample_of_each_family_runs(store, name):
    stored = StoredModel.open(store(name))
    sample = Sample.from_store(stored)
    plan = sample.plan_like(make_plan(stored, OPTIONS, CPU_ONLY))
    with open_sample_run(*pickle.loads(pickle.dumps((sample.stored, plan))), 0) as run:
        assert run.forward(run.draw_tokens(20), 0).size == 0
        assert np.isfinite(run.forward(run.draw_tokens(1), 1)).all()
    assert not get_usage_path(sample.stored).exists()


def test_sample_selects_neurons_as_the_full_model_does(calibrated):
    stored = StoredModel.open(calibrated("opt"))
    full = tiny.load_with_predictors(calibrated("opt"), 40, 300, max_kl=9).plan
    with mock.patch.object(sample_module, "MIN_LAYER_COUNT", 2):
        sample = Sample.from_store(stored)
    plan = sample.plan_like(full)
    assert [*plan.skipping.neurons] == [1]
    with open_sample_run(*pickle.loads(pickle.dumps((sample.stored, plan))), 0) as run:
        assert np.isfinite(run.forward(run.draw_tokens(1), 1)).all()


@pytest.mark.parametrize("name", ["llama", "qwen3-moe-dense-layers"])
def test_sample_launches_the_kernels_of_the_full_model(store, name):
    stored = StoredModel.open(store(name, "q4"))
    sample = Sample.from_store(stored)
    full = make_plan(stored, replace(OPTIONS, context=64), make_hardware())
    expected = find_kernels(stored, full, PROPERTIES)
    assert {*find_kernels(sample.stored, sample.plan_like(full), PROPERTIES)} == {*expected}


def run_self_test(store, full=None):
    stored = StoredModel.open(store)
    sample, full = Sample.from_store(stored), full or make_plan(stored, OPTIONS, make_hardware())
    plans = sample.plan_reference(full), sample.plan_like(full, self_test.CACHE_SCALE)
    return compare_with_cpu(sample.stored, *plans, 0)


def make_tiered_plan(store, tier, vram_fraction=0.5):
    with mock.patch.object(Decoder, "forward"), load_on_gpu(store, tier, vram_fraction) as model:
        return model.plan


def test_correct_kernels_pass_with_dense_weights_in_ram(store):
    root = store("llama", "q4")
    assert 0 < run_self_test(root, make_tiered_plan(root, "ram")) < self_test.MEDIAN_TOLERANCE


def test_correct_kernels_pass_with_predicted_neurons(calibrated, monkeypatch):
    monkeypatch.setattr(sample_module, "MIN_LAYER_COUNT", 2)

    def load(store, _, **options):
        return load_on_gpu(store, "ssd", **options)

    with tiny.load_with_predictors(calibrated("opt"), 300, 800, load=load, max_kl=9) as model:
        assert model.plan.skipping.neurons
    assert 0 < run_self_test(calibrated("opt"), model.plan) < self_test.MEDIAN_TOLERANCE


@pytest.mark.parametrize("tier", ["ram", "ssd"])
def test_decoding_uses_the_cpu_and_uploads_even_if_most_experts_fit(store, monkeypatch, tier):
    monkeypatch.setattr(sample_module, "MIN_LAYER_COUNT", 3)
    root, forward, counts = store("granitemoe", "q4"), Decoder.forward, Counter()
    full = make_tiered_plan(root, tier, vram_fraction=0.8)

    def count_misses(decoder, spans, output_count):
        if not decoder.plan.gpu or len(spans[0].tokens) > 1:
            return forward(decoder, spans, output_count)
        stats = decoder.weights.experts.tier_stats
        counts.subtract(asdict(stats))
        logits = forward(decoder, spans, output_count)
        counts.update(asdict(stats))
        return logits

    monkeypatch.setattr(Decoder, "forward", count_misses)
    assert 0 < run_self_test(root, full) < self_test.MAX_TOLERANCE
    assert counts["cpu_count"] > 0 < counts["uploaded_count"]


def test_correct_kernels_pass_in_unified_memory(store):
    hardware = replace(CPU_ONLY, gpu=Gpu("test", 1 << 40, CAPABILITIES, is_integrated=True))
    stored = StoredModel.open(store("granitemoe", "q4"))
    with pytest.raises(BudgetError) as error:
        make_plan(stored, replace(OPTIONS, budget=MIB, device="cuda"), hardware)
    full = make_plan(stored, replace(OPTIONS, budget=error.value.minimum), hardware)
    assert 0 < run_self_test(stored.root, full) < self_test.MEDIAN_TOLERANCE


@pytest.mark.parametrize(("stage", "row_count"), [("prefill", 12), ("decoding", 1)])
def test_broken_kernel_fails_with_its_stage(store, monkeypatch, stage, row_count):
    matmul = CudaOps.matmul

    def clear_output(ops, weights, x, y, *arguments, **options):
        matmul(ops, weights, x, y, *arguments, **options)
        if x.row_count == row_count:
            ops.clear(y.slice_columns(0, 32))

    monkeypatch.setattr(CudaOps, "matmul", clear_output)
    with pytest.raises(GpuMismatchError, match=rf"differ from the CPU's by .*% in {stage}"):
        run_self_test(store())


def inject_fault(monkeypatch, is_faulty, corrupt):
    """Call `corrupt(logits)` after each pass on the GPU for which `is_faulty(device, span)`."""
    forward = Decoder.forward

    def forward_with_fault(decoder, spans, output_count):
        logits = forward(decoder, spans, output_count)
        if decoder.plan.gpu and is_faulty(decoder.device, spans[0]):
            corrupt(logits)
        return logits

    monkeypatch.setattr(Decoder, "forward", forward_with_fault)


def shuffle_last_row(logits):
    np.random.default_rng(0).shuffle(logits[-1])


def test_one_wrong_token_fails(store, monkeypatch):
    inject_fault(monkeypatch, lambda device, span: span.start == 0, shuffle_last_row)
    with pytest.raises(GpuMismatchError, match=r"median of \d% and a maximum of 1\d\d% in prefill"):
        run_self_test(store())


def test_moderate_error_in_most_tokens_fails(store, monkeypatch):
    def scale_most_rows(logits):
        logits[5:] *= 1.25

    inject_fault(monkeypatch, lambda device, span: True, scale_most_rows)
    with pytest.raises(GpuMismatchError, match=r"median of 2\d% and a maximum of 2\d% in prefill"):
        run_self_test(store())


def test_one_bit_that_differs_between_repeatable_runs_fails(store, monkeypatch):
    pass_indices = itertools.count()

    def flip_one_bit(logits):
        logits.view(np.int32)[0, 1] ^= next(pass_indices) == 1

    inject_fault(monkeypatch, lambda device, span: device.is_repeatable, flip_one_bit)
    with pytest.raises(GpuMismatchError, match="repeatable runs give different logits in decoding"):
        run_self_test(store())


@pytest.mark.parametrize(
    ("counter", "location"),
    [("cpu_count", "with the CPU computing a part"), ("uploaded_count", "in decoding")],
)
def test_fault_only_in_a_miss_path_fails(store, monkeypatch, counter, location):
    root, forward = store("granitemoe", "q4"), Decoder.forward
    full = make_tiered_plan(root, "ram")

    def corrupt_after_miss(decoder, spans, output_count):
        stats = getattr(decoder.weights.experts, "tier_stats", None)
        count = getattr(stats, counter, 0)
        logits = forward(decoder, spans, output_count)
        if output_count == 1 and getattr(stats, counter, 0) > count:
            shuffle_last_row(logits)
        return logits

    monkeypatch.setattr(Decoder, "forward", corrupt_after_miss)
    # Half of one missing expert rounds to none, so it takes a token with two at once.
    monkeypatch.setitem(self_test.STAGES, "decoding", [1] * 12)
    with pytest.raises(GpuMismatchError, match=location):
        run_self_test(root, full)


def test_non_finite_logits_fail(store, monkeypatch):
    monkeypatch.setattr(
        "flashstream.kernels.cuda.device.CudaDevice.read_bytes",
        lambda device, address, nbytes: np.full(nbytes, 255, np.uint8),
    )
    with pytest.raises(GpuMismatchError, match="not finite in prefill"):
        run_self_test(store())


def test_trial_scales_the_layers_and_not_the_head(store, monkeypatch):
    stored, clock = StoredModel.open(store()), mock.Mock(seconds=0.0)
    sample = Sample.from_store(stored)
    plans = [sample.plan_like(make_plan(stored, OPTIONS, h)) for h in (CPU_ONLY, make_hardware())]

    def advance_clock(decoder, spans, output_count):
        layer_ms, head_ms = (2, 1) if decoder.plan.gpu else (1, 20)
        clock.seconds += (layer_ms * len(spans[0].tokens) + head_ms * output_count) / 1000

    monkeypatch.setattr(Decoder, "forward", advance_clock)
    monkeypatch.setattr(trial, "time", mock.Mock(perf_counter=lambda: clock.seconds))
    layer_count = len(stored.architecture.layers)
    assert len(sample.layers) == 1 < layer_count
    expected = (2 * layer_count + 20) / (4 * layer_count + 1)
    assert trial.measure_speedup(sample, *plans, 0) == pytest.approx(expected)
