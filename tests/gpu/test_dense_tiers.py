"""Dense models and predicted neurons through VRAM, RAM and disk, and the waits between them."""

import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import tiny
from ffn_harness import Ffn, make_mask, open_gpu
from gpu_drivers import open_driver
from gpu_loading import load_on_gpu
from simulated_gpu import SimulatedDriver

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.gpu.precompile import find_kernels
from flashstream.kernels.ops import SelectionJob
from flashstream.planning.stored_model import StoredModel

pytest.importorskip("triton")

TOKENS = tiny.make_tokens(16)
PASSES = [(0, 12), (12, 13), (13, 14), (14, 16)]
MAX_KL = 1e-3


def run_passes(model, passes=PASSES):
    kv, forward = KvCache(model.decoder.pools), model.decoder.forward
    rows = [forward([Span(kv, a, TOKENS[a:b])], b - a).copy() for a, b in passes]
    kv.trim(0)
    return np.concatenate(rows)


def load_predicted(store, tier, vram_fraction=0.6, driver=None, **options):
    def load(store, _, **options):
        return load_on_gpu(store, tier, vram_fraction, driver=driver, **options)

    return tiny.load_with_predictors(store, 0, 0 if tier == "ssd" else 1100, load=load, **options)


def check_division(model, cpu_fraction):
    device = model.decoder.device
    assert bool(device.ops.cpu_neurons.computed_bytes) == (cpu_fraction > 0)
    assert device.context.uploads.uploaded_bytes or cpu_fraction == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quant", "tier", "vram_fraction", "cpu_fraction"),
    [
        ("llama-biased", "none", "ssd", 0.1, 0),
        ("llama-biased", "q8", "ram", 0.6, 0.5),
        ("opt-post-norm", "none", "ssd", 0.6, 1),
    ],
)
def test_dense_model_matches_the_cpu(store, name, quant, tier, vram_fraction, cpu_fraction):
    expected = flashstream.load(store(name, quant)).logits(TOKENS)
    with load_on_gpu(store(name, quant), tier, vram_fraction, driver=open_driver(1)) as model:
        model.decoder.device.context.rates.forced_cpu_fraction = cpu_fraction
        model.decoder.device.ops.cpu_neurons.computed_bytes = 0
        missed_bytes = (stats := model.decoder.weights.prefetcher.stats).missed_bytes
        assert tiny.compute_mean_kl(expected, run_passes(model)) < MAX_KL
        assert (stats.missed_bytes > missed_bytes) == (tier == "ssd")
        check_division(model, cpu_fraction)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quant", "tier", "cpu_fraction"), [("none", "ssd", 0.5), ("q8", "ssd", 0), ("q8", "ram", 1)]
)
def test_predicted_neurons_match_the_cpu(calibrated, quant, tier, cpu_fraction):
    on_cpu = tiny.load_with_predictors(calibrated("opt", quant), 40, 300, max_kl=9)
    with load_predicted(calibrated("opt", quant), tier, max_kl=9) as model:
        model.decoder.device.context.rates.forced_cpu_fraction = cpu_fraction
        model.decoder.device.ops.cpu_neurons.computed_bytes = 0
        assert model.mode == on_cpu.mode != "exact"
        assert tiny.compute_mean_kl(on_cpu.logits(TOKENS), run_passes(model)) < 3 * MAX_KL
        assert all(0 < len(hot) < 1100 for hot, _ in model.plan.vram.neurons.values())
        check_division(model, cpu_fraction)


@pytest.mark.slow
def test_exact_logits_do_not_depend_on_the_tiers(store, calibrated):
    passes = [(0, 2), (2, 3)]
    for load in (
        partial(load_on_gpu, store("llama", "q8"), exact=True),
        partial(load_predicted, calibrated("opt", "q8"), exact=True),
    ):
        results = []
        for tier, vram_fraction in (("ram", 0.8), ("ssd", 0.3)):
            with load(tier, vram_fraction) as model:
                model.decoder.device.set_repeatable(True)
                results.append(run_passes(model, passes))
        np.testing.assert_array_equal(*results)


@pytest.mark.slow
@pytest.mark.simulated
def test_dry_run_finds_the_kernels_of_predicted_neurons(calibrated):
    store, driver = calibrated("opt", "q8"), SimulatedDriver()
    with load_predicted(store, "ram", driver=driver, max_kl=9) as model:
        model.decoder.device.context.rates.forced_cpu_fraction = 0
        run_passes(model, PASSES[:2])
        found = find_kernels(StoredModel.open(store), model.plan, driver.properties)
    launched = {launch.kernel for launch in driver.launches if "ffn." in launch.kernel.name}
    assert len(launched) > 5
    assert launched <= {*found}


def omit_wait(context, function_name, stream_name):
    """Make the driver ignore a function's waits: those of a stream, or with None, the host's."""
    driver, stream = context.driver, stream_name and getattr(context, stream_name).handle

    def wrap(wait):
        def wait_unless_omitted(handle, *event):
            is_omitted = sys._getframe(2).f_code.co_name == function_name
            if not (is_omitted and (stream is None or handle is stream)):
                wait(handle, *event)

        return wait_unless_omitted

    for name in ["wait_event"] if stream_name else ["synchronize_event", "synchronize_stream"]:
        setattr(driver, name, wrap(getattr(driver, name)))


def run_selection_and_ffn(gpu):
    """Upload more neurons than the ring holds, and overwrite their RAM as a disk read would."""
    ffn, x = Ffn(gpu, "f32"), gpu.make_values(1, 256)
    expected_mask, mask = make_mask(1, ffn.count, density=0.9), np.zeros((1, ffn.count), bool)
    cutoffs = gpu.retain(np.repeat(np.float32([0.5, 0]), ffn.count))
    scores = gpu.upload(expected_mask)
    gpu.ops.select_neurons(SelectionJob(scores, scores.slice_columns(0, 0), cutoffs, mask))
    np.testing.assert_array_equal(mask, expected_mask)

    def overwrite_weights():
        gpu.device.synchronize()
        gpu.device.host_memory.view(int(ffn.addresses[1].min()), ffn.table.nbytes)[:] = 0

    ffn.context.rates.forced_cpu_fraction = 0.9
    ffn.check(ffn.run_predicted(x, mask, hot_fraction=0), x, mask)
    ffn.context.rates.forced_cpu_fraction, ffn.on_queued = 0, overwrite_weights
    ffn.check(ffn.run_predicted(x, mask, hot_fraction=0), x, mask)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "omitted",
    [
        None,
        ("upload_chunks", "stream"),
        ("upload_chunks", "upload_stream"),
        ("_fill_slot", None),
        ("wait_for_uploads", None),
        ("_get_host_job", None),
        ("select_neurons", None),
    ],
    ids=str,
)
def test_omitting_any_wait_gives_a_wrong_result(omitted):
    with open_gpu() as gpu:
        if omitted:
            omit_wait(gpu.device.context, *omitted)
        with pytest.raises(AssertionError, match="equal") if omitted else nullcontext():
            run_selection_and_ffn(gpu)
