"""`flashstream plan`: where a model's weights would be, and how fast it would run."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.assembly import CPU_ONLY
from flashstream.errors import BudgetError
from flashstream.kernels.cpu.device import CpuDevice
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.measure import bandwidth as measured
from flashstream.measure.gpu_performance_model import GpuPerformanceModel
from flashstream.measure.gpu_rates import GpuRates, estimate_gpu_rates
from flashstream.measure.performance_model import (
    PROMPT_TOKENS,
    HardwareRates,
    PerformanceModel,
    count_bytes_by_encoding,
)
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.options import PlanOptions
from flashstream.planning.plan import Plan
from flashstream.planning.planner import (
    TYPICAL_CONTEXT,
    compute_min_budget,
    compute_min_gpu_budget,
    make_plan,
)
from flashstream.planning.requirements import compute_requirements
from flashstream.planning.stored_model import StoredModel
from flashstream.systems import machine
from flashstream.utils.sizes import MIB

MEASURED_ENCODING_COUNT = 3  # the encodings that hold most of a token's bytes


def measure_rates(
    stored: StoredModel, store: Path | None, options: PlanOptions, mirrors: Sequence[Path] = ()
) -> HardwareRates:
    """Measure median rates. `store` is None for a model that is not converted yet."""
    largest_encodings = count_bytes_by_encoding(stored).most_common(MEASURED_ENCODING_COUNT)
    encodings = [name for name, _ in largest_encodings]
    units = {f"rows_{name}" for name in ("q8", *encodings)}
    library = KernelLibrary(machine.get_kernel_directory(), units, lambda message: None)
    machine.release_startup_memory()
    mirrors = () if stored.predicts_neurons else mirrors  # neurons are read only from the store
    mirror_rate = measured.measure_mirror_rate(mirrors, store or machine.get_cache_directory())
    buffer_bytes = min(options.budget // 2, machine.get_default_budget() // 2, 1024 * MIB)
    memory = np.ones(buffer_bytes, np.uint8)
    with (
        measured.open_sample_shards(store, machine.get_cache_directory()) as shards,
        closing(CpuDevice(library, options.threads)) as device,
    ):
        disks = measured.measure_disk_profiles(shards)
        disk = disks[len(disks) // 2]
        contention_s, busy_rate = measured.measure_contention(device, memory, shards)
        return HardwareRates(
            disk=replace(disk, bytes_per_s=disk.bytes_per_s + mirror_rate),
            ram_bytes_per_s=float(np.median(measured.measure_ram(device, memory))),
            kernels={name: measured.measure_kernel(device, memory, name) for name in encodings},
            contention_s=contention_s,
            busy_disk_fraction=min(busy_rate / disk.bytes_per_s, 1),
            gpu=None if options.vram is None else estimate_gpu_rates(options.vram),
        )


def _get_memory_metrics(plan: Plan, performance: PerformanceModel) -> dict[str, Any]:
    requirements = plan.requirements
    weights = sum_table_bytes([*requirements.dense_tables, *requirements.expert_tables]) + sum(
        w.table.nbytes for w in requirements.windows
    )
    cached = int(performance.cached_expert_fraction * sum_table_bytes(requirements.expert_tables))
    cached += sum(window.slot_count * window.table.chunk_bytes for window in requirements.windows)
    return {
        "runtime_bytes": requirements.compute_heap_bytes(plan.context),
        "kv_bytes": performance.kv_bytes,
        "pinned_bytes": requirements.resident_bytes + performance.static_bytes,
        "cached_bytes": cached,
        "streamed_bytes": weights - performance.static_bytes - cached,
    }


def _get_gpu_metrics(
    plan: Plan, performance: GpuPerformanceModel, rates: GpuRates
) -> dict[str, Any]:
    assert plan.vram
    in_vram, in_ram, on_disk = performance.count_tier_bytes()
    has_experts = bool(plan.requirements.expert_tables)
    return {
        "runtime_bytes": plan.requirements.compute_heap_bytes(plan.context),
        "kv_bytes": plan.kv_layout.compute_bytes(plan.page_count),
        "pinned_bytes": plan.requirements.resident_bytes + in_ram * (not has_experts),
        "cached_bytes": in_ram * has_experts,
        "streamed_bytes": on_disk,
        "gpu": {
            "name": rates.gpu.name,
            "budget_bytes": rates.gpu.vram_bytes,
            "weight_bytes": in_vram,
            "vram_hit_rate": 1 - performance.vram_miss_rate if has_experts else None,
            "ram_hit_rate": (
                performance.vram_miss_rate - performance.miss_rate if has_experts else None
            ),
            "upload_bytes_per_token": int(performance.estimate_offload()[0]),
            "vram_bytes_per_s": rates.vram_bytes_per_s,
            "link_bytes_per_s": rates.link_bytes_per_s,
        },
    }


def _describe_device(plan: Plan, rates: GpuRates | None) -> list[str]:
    workload = f"{plan.options.threads} threads, and about {TYPICAL_CONTEXT} tokens of context"
    if not (plan.gpu and rates):
        reasons = [f"no GPU: {plan.gpu_rejection_reason}"] * bool(plan.gpu_rejection_reason)
        return [f"the CPU, {workload}", *reasons]
    return [
        f"a GPU, {workload}",
        f"rates that are not measured: {rates.vram_bytes_per_s / 2**30:,.0f} GiB/s from VRAM, "
        f"{rates.link_bytes_per_s / 2**30:.0f} GiB/s over PCIe and "
        f"{rates.gpu.multiprocessor_count} multiprocessors, {rates.source}",
        "estimates of the kernels' efficiency, which no run on a GPU has confirmed",
    ]


def _list_assumptions(
    stored: StoredModel, plan: Plan, performance: PerformanceModel | GpuPerformanceModel
) -> list[str]:
    assumptions = []
    if plan.requirements.expert_tables:
        source = "its last run here" if stored.measured_miss_rate else "real models of its shape"
        assumptions.append(
            f"experts are reused as in {source}: {performance.miss_rate:.0%} of uses miss "
            f"with {performance.cached_expert_fraction:.0%} cached"
        )
    elif plan.draft:
        assumptions.append(
            "no gain from the draft model, which drafts wherever that is faster"
            if plan.gpu
            else "the draft model is right about as often as SmolLM2-135M is for the 1.7B"
        )
    if plan.architecture.mtp_layer:
        assumptions.append(
            "no gain from multi-token prediction, which drafts wherever that is faster"
        )
    if plan.skipping.expert_tolerance:
        assumptions.append("no gain from favouring cached experts, which makes it faster still")
    return assumptions


def make_scaled_forecast(
    stored: StoredModel, options: PlanOptions, rates: HardwareRates, scale: float
) -> dict[str, Any]:
    """Forecast the same model with `scale` times the weight bytes.

    More bits are assumed to slow the kernels, and fewer not to speed them up.
    """
    requirements = compute_requirements(stored, options, CPU_ONLY)
    runtime_bytes = requirements.compute_heap_bytes(options.context or TYPICAL_CONTEXT)
    budget = runtime_bytes + int((options.budget - runtime_bytes) / scale)
    slowdown = max(scale, 1)
    disk = replace(rates.disk, bytes_per_s=rates.disk.bytes_per_s / scale)
    kernels = {
        name: measured.KernelRates(kernel.gemv / slowdown, kernel.gemm)
        for name, kernel in rates.kernels.items()
    }
    contention_s = rates.contention_s * scale
    gpu = rates.gpu and rates.gpu.scale_for_weights(scale)
    scaled_rates = replace(rates, disk=disk, kernels=kernels, contention_s=contention_s, gpu=gpu)
    min_budget = compute_min_budget(stored, options, CPU_ONLY)
    # The smallest budget hardly depends on the weights' bits.
    budget = max(budget, min_budget) if options.budget >= min_budget else options.budget
    report = make_forecast(stored, replace(options, budget=budget), scaled_rates)
    return report | {"disk_bytes": int(report["disk_bytes"] * scale)}


def make_forecast(
    stored: StoredModel, options: PlanOptions, rates: HardwareRates
) -> dict[str, Any]:
    """Return the estimates of `plan --json` for the plan that loading would make."""
    hardware, gpu = replace(CPU_ONLY, disk=rates.disk), rates.gpu.gpu if rates.gpu else None
    report = {
        "name": stored.weights.info["name"],
        "disk_bytes": sum(part.nbytes for part in stored.parts.values()),
        "smallest_budget_bytes": compute_min_budget(stored, options, hardware),
        "budget_bytes": options.budget,
        "disk_bytes_per_s": rates.disk.bytes_per_s,
        "ram_bytes_per_s": rates.ram_bytes_per_s,
    }
    try:
        plan = make_plan(stored, options, replace(hardware, gpu=gpu))
    except BudgetError:
        return report | {"runs": False, "decode_tok_s": None}
    performance: PerformanceModel | GpuPerformanceModel
    if plan.gpu and rates.gpu:
        performance = GpuPerformanceModel(stored, plan, rates)
        metrics = _get_gpu_metrics(plan, performance, rates.gpu)
        report["smallest_budget_bytes"] = compute_min_gpu_budget(
            stored, options, replace(hardware, gpu=gpu)
        )
        cpu_forecast = make_forecast(stored, options, replace(rates, gpu=None))
        metrics["cpu_decode_tok_s"] = cpu_forecast["decode_tok_s"]
    else:
        performance = PerformanceModel(stored, plan, rates)
        metrics = _get_memory_metrics(plan, performance)
    prompt_tokens = min(PROMPT_TOKENS, plan.context)
    return {
        **report,
        "runs": True,
        "context": plan.context,
        "mode": plan.skipping.description,
        **metrics,
        "read_bytes_per_token": int(performance.read_s * rates.disk.bytes_per_s),
        "decode_tok_s": performance.estimate_decode_tok_s(),
        "prompt_tokens": prompt_tokens,
        "prompt_s": performance.estimate_prefill_s(prompt_tokens),
        "assumptions": [
            *_describe_device(plan, rates.gpu),
            *_list_assumptions(stored, plan, performance),
        ],
    }
