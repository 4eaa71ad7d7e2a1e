"""`plan --vram`. No test here needs a GPU."""

import json
from dataclasses import replace
from unittest import mock

import pynvml
import pytest

from flashstream.cli.reports import format_plan
from flashstream.gpu import devices
from flashstream.measure import gpu_rates
from flashstream.measure.forecast import make_forecast, make_scaled_forecast
from flashstream.measure.gpu_rates import estimate_gpu_rates
from flashstream.measure.performance_model import HardwareRates
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import Table
from flashstream.store.manifest import WEIGHTS
from flashstream.systems.hardware import DiskProfile
from flashstream.utils.sizes import MIB


@pytest.fixture
def forecast(store, monkeypatch):
    """Return a function that forecasts a tiny model whose rows are widened to over 2 GiB."""
    monkeypatch.setattr(gpu_rates, "list_gpus", list)

    def widen_table(entry):
        matrices = {
            name: replace(m, vector_length=m.vector_length * 8192) if m.is_quantized else m
            for name, m in entry.table.matrices.items()
        }
        return replace(entry, table=Table.from_matrices(entry.table.key, matrices))

    def forecast(name, vram_mib, ram_mib, scale=None, **options):
        stored = StoredModel.open(store(name))
        entries = {key: widen_table(entry) for key, entry in stored.weights.entries.items()}
        stored = replace(stored, parts={WEIGHTS: replace(stored.weights, entries=entries)})
        rates = HardwareRates(DiskProfile(3e9, 1e-5), 40e9, gpu=estimate_gpu_rates(vram_mib * MIB))
        options = PlanOptions(ram_mib * MIB, 8, vram=vram_mib * MIB, **options)
        if scale:
            return make_scaled_forecast(stored, options, rates, scale)
        return make_forecast(stored, options, rates)

    return forecast


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_each_faster_tier_raises_the_speed(forecast, name):
    on_disk, in_ram, in_vram = reports = [
        forecast(name, *budgets) for budgets in ((2048, 1024), (2048, 16384), (16384, 1024))
    ]
    assert on_disk["decode_tok_s"] < in_ram["decode_tok_s"] < in_vram["decode_tok_s"]
    assert on_disk["prompt_s"] > in_ram["prompt_s"] > in_vram["prompt_s"]
    assert [bool(report["read_bytes_per_token"]) for report in reports] == [True, False, False]
    uploads = [bool(report["gpu"]["upload_bytes_per_token"]) for report in reports]
    assert uploads == [True, True, False]
    for report in reports:
        assert report["gpu"]["weight_bytes"] < report["gpu"]["budget_bytes"]
        assert report["pinned_bytes"] + report["cached_bytes"] < report["budget_bytes"]
        total = sum(report[f"{tier}_bytes"] for tier in ("pinned", "cached", "streamed"))
        assert 0.9 < (total + report["gpu"]["weight_bytes"]) / report["disk_bytes"] < 1.05


def test_smallest_budget_is_that_of_the_gpu(forecast):
    mib = forecast("granitemoe", 2048, 4096)["smallest_budget_bytes"] // MIB
    assert "gpu" in forecast("granitemoe", 2048, mib)
    assert "gpu" not in forecast("granitemoe", 2048, mib - 1)


def test_hit_rates_of_all_tiers_sum_to_one_without_reads(forecast):
    gpu = forecast("granitemoe", 2048, 16384)["gpu"]
    assert 0 < gpu["vram_hit_rate"] < 1
    assert gpu["vram_hit_rate"] + gpu["ram_hit_rate"] == pytest.approx(1)


def test_exact_run_uploads_what_the_cpu_would_compute(forecast):
    shared, exact = (forecast("granitemoe", 2048, 16384, max_kl=kl)["gpu"] for kl in (0.005, 0))
    assert exact["upload_bytes_per_token"] > 2 * shared["upload_bytes_per_token"]


def test_smaller_quant_is_faster(forecast):
    half, full = (forecast("granitemoe", 2048, 2048, scale) for scale in (0.5, 1))
    assert half["decode_tok_s"] > 2 * full["decode_tok_s"]


def test_too_little_vram_gives_the_cpu_forecast_with_the_reason(forecast):
    report = forecast("llama", 100, 4096)
    assert report["runs"]
    assert "gpu" not in report
    assert "100 MiB of VRAM is too little" in report["assumptions"][1]


def test_rates_follow_from_the_specification(monkeypatch):
    values = {"Count": 1, "Name": "RTX 4090", "MaxClockInfo": 10501, "MemoryBusWidth": 384}
    values |= {"MaxPcieLinkGeneration": 4, "MaxPcieLinkWidth": 16, "NumGpuCores": 16384}
    values["MemoryInfo"] = mock.Mock(free=1 << 34)
    nvml = mock.Mock(NVMLError=pynvml.NVMLError)
    nvml.configure_mock(**{f"nvmlDeviceGet{name}.return_value": x for name, x in values.items()})
    for module in (devices, gpu_rates):
        monkeypatch.setattr(module, "pynvml", nvml)
    rates = estimate_gpu_rates(MIB)
    assert (rates.gpu.name, rates.gpu.multiprocessor_count) == ("RTX 4090", 128)
    assert rates.vram_bytes_per_s == pytest.approx(1008e9, rel=0.001)
    assert rates.link_bytes_per_s == pytest.approx(25.6e9)
    nvml.nvmlDeviceGetNumGpuCores.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert "typical laptop" in estimate_gpu_rates(MIB).source


def test_plan_command_says_which_rates_are_assumed(run, store):
    result = run("plan", store("granitemoe"), "--memory", "600M", "--vram", "2G", "--json")
    text = format_plan(json.loads(result.stdout))
    assert "2,048 MiB of VRAM" in text
    assert "100% are in VRAM" in text
    assert "rates that are not measured" in text
