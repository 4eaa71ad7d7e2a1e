"""The timed trial: a sample of the store runs on each device, to predict the full model's time."""

import time
from collections.abc import Callable

import numpy as np

from flashstream.gpu.sample import Sample
from flashstream.gpu.sample_run import SampleRun, open_sample_run
from flashstream.planning.plan import Plan

PROMPT_TOKENS = 64
PHASE_SECONDS, MIN_PASS_COUNT, MAX_PASS_COUNT = 0.4, 4, 48


def _measure_pass_s(run_pass: Callable[[], object], min_count: int, max_count: int) -> float:
    """Return the mean time of the later half of the passes. The earlier half warms the caches."""
    times = [time.perf_counter()]
    while len(times) <= min_count or (
        len(times) <= max_count and times[-1] - times[0] < PHASE_SECONDS
    ):
        run_pass()
        times.append(time.perf_counter())
    durations = np.diff(times)
    return float(durations[len(durations) // 2 :].mean())


def _estimate_token_s(run: SampleRun, layer_ratio: float) -> float:
    """Return the full model's time to read one token of a prompt and to generate one."""

    def run_pass(token_count: int, output_count: int) -> Callable[[], object]:
        return lambda: run.forward(run.draw_tokens(token_count), output_count)

    count = min(PROMPT_TOKENS, run.decoder.get_max_pass_tokens(), run.decoder.plan.context)
    prefill_s = _measure_pass_s(run_pass(count, 0), 2, MIN_PASS_COUNT) / count
    layers_s, total_s = (
        _measure_pass_s(run_pass(1, output_count), MIN_PASS_COUNT, MAX_PASS_COUNT)
        for output_count in (0, 1)
    )
    return (prefill_s + layers_s) * layer_ratio + max(total_s - layers_s, 0)  # one head


def measure_speedup(sample: Sample, cpu_plan: Plan, gpu_plan: Plan, max_bytes: int) -> float:
    """Return the full model's predicted time on the CPU over that on the GPU."""
    layer_ratio = len(sample.stored.architecture.layers) / len(sample.layers)

    def estimate_token_s(plan: Plan) -> float:
        with open_sample_run(sample.stored, plan, max_bytes) as run:
            return _estimate_token_s(run, layer_ratio)

    return estimate_token_s(cpu_plan) / estimate_token_s(gpu_plan)
