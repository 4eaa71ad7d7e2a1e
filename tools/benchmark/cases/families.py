"""Whether every family decodes its bytes as fast as Qwen3's mixture does, on synthetic models."""

import shutil
from pathlib import Path

import numpy as np

import flashstream
from tools import family_shapes
from tools.benchmark.processes import BenchmarkError
from tools.benchmark.programs import THREADS
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner

REFERENCE = "Qwen3 30B-A3B"
ROUND_COUNT = 7


def write_checkpoint(runner: Runner, family: str) -> Path:
    return family_shapes.write_checkpoint(family, runner.make_scratch_path("synthetic"))


def _measure_bytes_per_s(model: flashstream.Model) -> float:
    answer = model.generate(list(range(128)), max_tokens=24, ignore_eos=True, temperature=1, seed=0)
    answer.read()
    return answer.stats.decode_used_bytes / answer.stats.decode_s


def benchmark_families(runner: Runner) -> Rows:
    """The machine drifts, so each family's runs alternate with those of the reference."""
    families = runner.settings.families or family_shapes.FAMILIES
    if unknown := set(families) - set(family_shapes.FAMILIES):
        raise BenchmarkError(f"tools.family_shapes has no {', '.join(unknown)}")
    reference = None
    for family in dict.fromkeys([REFERENCE, *families]):
        store = runner.make_scratch_path("converted" if reference else "reference")
        rate = runner.measure_conversion_mb_s(
            write_checkpoint(runner, family), store, "--no-calibrate"
        )
        model = flashstream.load(store, threads=THREADS, draft=False, context=512, device="cpu")
        reference = reference or model
        rates = np.array(
            [
                (_measure_bytes_per_s(model), _measure_bytes_per_s(reference))
                for _ in range(ROUND_COUNT)
            ]
        )
        yield {
            "Shapes of": family,
            "GB/s": np.median(rates[:, 0]) / 1e9,
            f"Share of {REFERENCE}'s": f"{np.median(rates[:, 0] / rates[:, 1]):.0%}",
            "Converts at, MB/s": rate,
        }
    for name in ("synthetic", "converted", "reference"):
        shutil.rmtree(runner.scratch_directory / name, ignore_errors=True)
