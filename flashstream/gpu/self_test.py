"""The GPU self-test: a sample of the store must give the same logits on the GPU as on the CPU."""

import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from flashstream.decoder.decoder import ALL_OUTPUTS, NumericOverflow
from flashstream.gpu.devices import GpuUnavailableError
from flashstream.gpu.sample_run import SampleRun, open_sample_run
from flashstream.planning.plan import Plan
from flashstream.planning.stored_model import StoredModel

# The length of each pass. The prompt crosses a KV page, and repeated lengths replay a graph.
STAGES = {"prefill": [40], "decoding": [1] * 12, "draft verification": [4] * 3}
MAX_COMPARED_LOGITS = 4096  # of each token
# Of a token's relative error. Both devices round their inputs to 8 bits, which gives a few percent,
# and more if the token's experts or neurons then differ. Unrelated logits give 100% or more.
MEDIAN_TOLERANCE, MAX_TOLERANCE = 0.15, 0.75
# A sample caches this much of what the full model caches in part, so that few tokens also miss.
CACHE_SCALE = 0.5


class GpuMismatchError(GpuUnavailableError):
    """The GPU's outputs differ from the CPU's, or between repeatable runs."""


class _Mode(NamedTuple):
    description: str
    is_repeatable: bool = False  # then every weight in RAM is uploaded
    cpu_fraction: float | None = None  # of the weights in RAM; None follows the measured rates


_DEFAULT_MODE = _Mode("")
_SHARED_MODE = _Mode(", with the CPU computing a part", cpu_fraction=0.5)
_REPEATABLE_MODE = _Mode(", in repeatable mode", is_repeatable=True)


class _StageOutput(NamedTuple):
    logits: np.ndarray  # [token, compared column], centred
    checksum: int  # of every column


_Outputs = dict[str, _StageOutput]  # of each stage before any that overflows


def _run_stage(run: SampleRun, lengths: list[int]) -> _StageOutput:
    rows, checksum = [], 0
    stride = run.decoder.architecture.vocab_size // MAX_COMPARED_LOGITS + 1
    for tokens in map(run.draw_tokens, lengths):
        size = run.decoder.get_max_pass_tokens(ALL_OUTPUTS)
        for part in (tokens[n : n + size] for n in range(0, len(tokens), size)):
            for row in run.forward(part, len(part)):
                rows.append(row[::stride] - row.mean())
                checksum = zlib.crc32(row.data, checksum)
    return _StageOutput(np.stack(rows), checksum)


def _run_stages(run: SampleRun) -> _Outputs:
    outputs = {}
    run.restart()
    with suppress(NumericOverflow):
        for stage, lengths in STAGES.items():
            outputs[stage] = _run_stage(run, lengths)
    return outputs


def _set_mode(run: SampleRun, mode: _Mode) -> None:
    from flashstream.kernels.cuda.device import CudaDevice

    device = run.decoder.device
    assert isinstance(device, CudaDevice)
    device.set_repeatable(mode.is_repeatable)
    device.context.rates.forced_cpu_fraction = mode.cpu_fraction


def _check_errors(expected: _Outputs, actual: _Outputs, mode: _Mode) -> float:
    """Return the largest relative error of a token, or raise for the first stage that fails."""
    max_error = 0.0
    for stage, (reference, _) in expected.items():
        location = f"in {stage}{mode.description}"
        if stage not in actual:
            raise GpuMismatchError(f"its logits for this model are not finite {location}")
        distances = np.linalg.norm(actual[stage].logits - reference, axis=1)
        errors = distances / np.maximum(np.linalg.norm(reference, axis=1), 1e-30)
        if not (np.median(errors) <= MEDIAN_TOLERANCE and errors.max() <= MAX_TOLERANCE):
            raise GpuMismatchError(
                f"its logits for this model differ from the CPU's by a median of "
                f"{np.median(errors):.0%} and a maximum of {errors.max():.0%} {location}"
            )
        max_error = max(max_error, float(errors.max()))
    return max_error


def _check_repeats(first: _Outputs, second: _Outputs) -> None:
    """The caches differ between the two runs, so this finds stale slots as well as races."""
    for stage, (_, checksum) in first.items():
        if stage not in second or second[stage].checksum != checksum:
            raise GpuMismatchError(f"two repeatable runs give different logits in {stage}")


def compare_with_cpu(stored: StoredModel, cpu_plan: Plan, gpu_plan: Plan, max_bytes: int) -> float:
    """Return the largest relative error of a token, or raise `GpuMismatchError`."""
    assert gpu_plan.vram
    with open_sample_run(stored, cpu_plan, max_bytes) as run:
        expected = _run_stages(run)
    del run  # which holds the CPU's arena
    max_error, shared_modes = 0.0, [] if gpu_plan.vram.has_all_weights else [_SHARED_MODE]
    with open_sample_run(stored, gpu_plan, max_bytes) as run:
        for mode in (*shared_modes, _DEFAULT_MODE, _REPEATABLE_MODE):
            _set_mode(run, mode)
            max_error = max(max_error, _check_errors(expected, actual := _run_stages(run), mode))
        _check_repeats(actual, _run_stages(run))
    return max_error
