"""The conditions for using a GPU, in the order of their cost."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flashstream.assembly import CPU_ONLY, load_kernels, measure_and_plan
from flashstream.errors import BudgetError
from flashstream.gpu.checks import (
    CheckResult,
    describe_environment,
    find_module_path,
    get_cached_result,
    measure_resident_bytes,
    run_check,
)
from flashstream.gpu.devices import GpuUnavailableError, summarize_error
from flashstream.gpu.sample import Sample
from flashstream.gpu.self_test import CACHE_SCALE, compare_with_cpu
from flashstream.gpu.trial import measure_speedup
from flashstream.gpu.worker import query_device
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.planning.options import PlanOptions
from flashstream.planning.plan import Plan
from flashstream.planning.planner import make_plan
from flashstream.planning.residency import compute_residency
from flashstream.planning.stored_model import StoredModel
from flashstream.systems import machine
from flashstream.systems.hardware import Gpu
from flashstream.utils.sizes import MIB, format_size

MIN_CAPABILITY = 75
MIN_CHECK_BYTES = 640 * MIB  # a check's process and Triton's compiler
RESIDENCY_STEPS = 4  # a trial holds for budgets that cache the same quarters of the weights
LOST_TRIAL_TTL_S = 7 * 86400  # as another program may have been using the GPU

_INSTALL_HINT = 'run pip install ".[cuda]" in the clone'
_NO_WINDOWS_TRITON = (
    "Triton, which compiles its kernels, has no wheel for Windows. Run FlashStream in WSL2, or "
    "install the triton-windows fork, with which it is untested"
)


def _require_libraries() -> None:
    """Triton is only needed until the kernels are cached."""
    if not find_module_path("cuda.bindings"):
        raise GpuUnavailableError(f"cuda-bindings is missing: {_INSTALL_HINT}")
    if not (find_module_path("triton") or any(machine.get_kernel_directory().glob("sm_*/*.cubin"))):
        is_windows = sys.platform == "win32"
        raise GpuUnavailableError(
            _NO_WINDOWS_TRITON if is_windows else f"Triton is missing: {_INSTALL_HINT}"
        )


def _choose_vram_budget(free_bytes: int, options: PlanOptions, is_integrated: bool) -> int:
    if is_integrated:
        return min(options.budget, options.budget if options.vram is None else options.vram)
    if options.vram is None:
        if not free_bytes:
            raise GpuUnavailableError("NVML does not report its free memory, so it needs --vram")
        return free_bytes * 9 // 10
    if 0 < free_bytes < options.vram:
        raise GpuUnavailableError(
            f"--vram is more than the {format_size(free_bytes)} that are free"
        )
    return options.vram


def _round_residency(plan: Plan, step_count: int) -> list[int]:
    """None and all are steps of their own."""
    fractions = *compute_residency(plan, with_ram=False), *compute_residency(plan)
    return [math.ceil(fraction * step_count) + (fraction == 1) for fraction in fractions]


@dataclass(frozen=True)
class _Qualifier:
    stored: StoredModel
    options: PlanOptions
    environment: str
    notify: Callable[[str], None]

    def _get_available_bytes(self) -> int:
        """The RSS may be mostly the caller's, which the budget does not cover."""
        budget = self.options.budget
        return max(budget - measure_resident_bytes(), min(budget, MIN_CHECK_BYTES))

    def _get_value(self, name: str, key: object, compute: Callable[[], CheckResult]) -> Any:
        """Return the value of the check `name`, or raise with the reason for its failure."""

        def compute_or_fail() -> CheckResult:
            try:
                return compute()
            except (OSError, BudgetError) as error:
                return CheckResult.from_failure(summarize_error(error))

        retry = self.options.device == "cuda"
        result = get_cached_result([name, self.environment, key], compute_or_fail, retry)
        if result.error_message:
            hint = " (--device cuda tries again)" if result.ttl_s and not retry else ""
            raise GpuUnavailableError(f"{name} failed: {result.error_message}{hint}")
        return result.value

    def identify_gpu(self, gpus: list[Gpu]) -> Gpu:
        """Return the one of `gpus` that CUDA uses, with its budget as `vram_bytes`."""
        fields = self._get_value(
            "starting CUDA", None, lambda: run_check(query_device, MIN_CHECK_BYTES)
        )
        device = DeviceProperties(**fields)
        if device.capability < MIN_CAPABILITY:
            raise GpuUnavailableError(
                f"the {device.name} has compute capability {device.capability / 10}, and the "
                f"kernels need {MIN_CAPABILITY / 10} or later"
            )
        listed = (gpu for gpu in gpus if gpu.uuid.endswith(device.uuid))
        gpu = next(listed, replace(gpus[0], vram_bytes=0))
        return replace(
            gpu,
            name=device.name,
            vram_bytes=_choose_vram_budget(gpu.vram_bytes, self.options, device.is_integrated),
            multiprocessor_count=device.multiprocessor_count,
            is_integrated=device.is_integrated,
        )

    def _describe_run(self) -> list[object]:
        parts = sorted((part.key, part.content_hash) for part in self.stored.parts.values())
        return [parts, self.options.kv_bits, self.options.max_kl]

    def _plan_full_model(self, gpu: Gpu | None) -> Plan:
        """Subtract this process's RSS from the budget, if the model then still fits."""
        hardware = replace(CPU_ONLY, gpu=gpu)
        options = replace(self.options, device="cuda" if gpu else "auto")
        try:
            smaller = replace(options, budget=self._get_available_bytes())
            return measure_and_plan(self.stored, smaller, hardware)
        except BudgetError:
            return measure_and_plan(self.stored, options, hardware)

    def run_self_test(self, plan: Plan) -> None:
        def compute() -> CheckResult:
            load_kernels(self.stored, self.options.kv_bits, self.notify)  # with its own notice
            self.notify("Compiling kernels and testing the GPU; later runs reuse the results.")
            sample, full = Sample.from_store(self.stored), self._plan_full_model(plan.gpu)
            plans = sample.plan_reference(full), sample.plan_like(full, CACHE_SCALE)
            max_bytes = self._get_available_bytes()
            return run_check(partial(compare_with_cpu, sample.stored, *plans, max_bytes), max_bytes)

        key = self._describe_run(), _round_residency(plan, 1)
        self._get_value("the self-test", key, compute)

    def run_trial(self, gpu_plan: Plan, cpu_plan: Plan) -> None:
        def compute() -> CheckResult:
            self.notify("Timing the GPU against the CPU; later runs reuse the result.")
            sample = Sample.from_store(self.stored)
            on_cpu, on_gpu = map(self._plan_full_model, (None, gpu_plan.gpu))
            plans = sample.plan_like(on_cpu), sample.plan_like(on_gpu)
            max_bytes = self._get_available_bytes()
            result = run_check(partial(measure_speedup, sample, *plans, max_bytes), max_bytes)
            is_lost = not result.error_message and result.value <= 1
            return result._replace(ttl_s=LOST_TRIAL_TTL_S) if is_lost else result

        tiers = [_round_residency(plan, RESIDENCY_STEPS) for plan in (gpu_plan, cpu_plan)]
        key = self._describe_run(), self.options.threads, tiers
        if (speedup := self._get_value("the timed trial", key, compute)) <= 1:
            raise GpuUnavailableError(
                f"the CPU was {1 / speedup:.1f} times as fast in a timed trial "
                "(--device cuda skips the trial)"
            )


def qualify_gpu(
    stored: StoredModel, options: PlanOptions, gpus: list[Gpu], notify: Callable[[str], None]
) -> Gpu:
    """Return the GPU with its budget, or raise `GpuUnavailableError` with the reason."""
    _require_libraries()
    qualifier = _Qualifier(stored, options, describe_environment(gpus), notify)
    gpu = qualifier.identify_gpu(gpus)
    plan = make_plan(stored, options, replace(CPU_ONLY, gpu=gpu))
    if plan.gpu_rejection_reason:
        raise GpuUnavailableError(plan.gpu_rejection_reason)
    qualifier.run_self_test(plan)
    if options.device == "auto":
        try:
            cpu_plan = make_plan(stored, options, CPU_ONLY)
        except BudgetError:  # the KV cache fits only in VRAM
            return gpu
        qualifier.run_trial(plan, cpu_plan)
    return gpu
