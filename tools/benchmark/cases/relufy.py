"""What turning the 135M's gates into ReLUs costs, and what it saves on a slow disk."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle
from transformers import AutoModelForCausalLM

from flashstream.assembly import CPU_ONLY
from flashstream.calibration.quality import QualityAccumulator
from flashstream.measure.forecast import make_forecast
from flashstream.measure.performance_model import HardwareRates
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.options import PlanOptions
from flashstream.planning.requirements import compute_requirements
from flashstream.planning.stored_model import StoredModel
from flashstream.systems.hardware import DiskProfile
from flashstream.utils.sizes import MIB
from tools.benchmark.lossy import (
    SLOW_DISK_CONTEXT,
    get_held_out_windows,
    make_slow_disk_job,
    measure_speeds,
)
from tools.benchmark.processes import SLOW_DISK_MB_S, BenchmarkError, run_command
from tools.benchmark.programs import FLASHSTREAM, THREADS
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Runner

Hook = Callable[[torch.nn.Module], RemovableHandle]  # changes one FFN


def _zero_smallest(values: torch.Tensor, sizes: torch.Tensor, fraction: float) -> torch.Tensor:
    """Zero the smallest `fraction` of values, except the first token's, which all others
    attend to.
    """
    mask = sizes > sizes[:, 1:].flatten()[::31].quantile(fraction)
    mask[:, 0] = True
    return values * mask


def _threshold_gate(fraction: float, ffn: torch.nn.Module) -> RemovableHandle:
    """This skips the same rows and columns as a ReLU's zeros do."""
    return ffn.act_fn.register_forward_hook(lambda _, x, y: _zero_smallest(y, y.abs(), fraction))


def _threshold_contribution(fraction: float, ffn: torch.nn.Module) -> RemovableHandle:
    norms = ffn.down_proj.weight.norm(dim=0)
    return ffn.down_proj.register_forward_pre_hook(
        lambda _, x: _zero_smallest(x[0], x[0].abs() * norms, fraction)
    )


class _Evaluator:
    def __init__(self, original: torch.nn.Module, texts: dict[str, list[list[int]]]) -> None:
        self._texts = {kind: torch.tensor(windows) for kind, windows in texts.items()}
        self._exact = {
            kind: original(tokens).logits.numpy() for kind, tokens in self._texts.items()
        }

    def _format_loss(self, model: torch.nn.Module, kind: str) -> str:
        quality, windows = QualityAccumulator(), self._texts[kind]
        for p, q, tokens in zip(self._exact[kind], model(windows).logits, windows, strict=True):
            quality.add_logits(p, q.numpy(), tokens[1:].tolist())
        metrics = quality.compute_metrics()
        increase = metrics["perplexity"] / metrics["reference_perplexity"] - 1
        return f"{increase:+.0%}, {metrics['kl']:.2f}"

    def evaluate(self, method: str, model: torch.nn.Module, hook: Hook | None = None) -> Row:
        zeros = []

        def count_zeros(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
            zeros.append(float((inputs[0] == 0).float().mean()))

        with ExitStack() as hooks:
            for layer in model.model.layers:
                if hook:
                    hooks.enter_context(hook(layer.mlp))
                hooks.enter_context(layer.mlp.down_proj.register_forward_pre_hook(count_zeros))
            costs = {
                f"{kind}: perplexity, KL": self._format_loss(model, kind) for kind in self._texts
            }
        return {"Method": method, "Share of zeros": float(np.mean(zeros)), **costs}


@torch.no_grad()
def benchmark_quality(runner: Runner) -> Rows:
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    original = load(runner.models.get_checkpoint("small"))
    evaluator = _Evaluator(original, get_held_out_windows(runner, runner.models.get_store("small")))
    for directory in runner.settings.relufied:
        yield (row := evaluator.evaluate("relufy", load(directory)))
        fraction = row["Share of zeros"]
        yield evaluator.evaluate(
            "Thresholding the gate", original, partial(_threshold_gate, fraction)
        )
        yield evaluator.evaluate("Oracle", original, partial(_threshold_contribution, fraction))


def _find_half_ffn_budget(store: Path) -> int:
    """Return the largest budget in MiB at which resident neurons and predictors take half
    the FFNs.
    """
    stored, rates = (
        StoredModel.open(store),
        HardwareRates(DiskProfile(SLOW_DISK_MB_S * 1e6, 2e-6), 40e9),
    )
    options = PlanOptions(0, THREADS, SLOW_DISK_CONTEXT, draft=False)
    dense_bytes = sum_table_bytes(compute_requirements(stored, options, CPU_ONLY).dense_tables)
    max_bytes = dense_bytes - sum_table_bytes(stored.ffn_tables.values()) // 2
    for mib in range(400, 0, -1):
        plan = make_forecast(stored, replace(options, budget=mib * MIB), rates)
        if plan["runs"] and plan["pinned_bytes"] + plan["cached_bytes"] <= max_bytes:
            return mib
    raise BenchmarkError(f"every budget that {store.name} runs in holds over half of its FFNs")


def benchmark_speed(runner: Runner) -> Rows:
    source = runner.settings.relufied[0]
    dense, sparse = (
        runner.work_directory / f"{source.name}-{kind}" for kind in ("dense", "sparse")
    )
    run_command(FLASHSTREAM.make_command("convert", source, dense, "--no-calibrate"))
    run_command(FLASHSTREAM.make_command("convert", source, sparse))
    sparse_job = make_slow_disk_job(_find_half_ffn_budget(sparse))
    runs = {
        "Dense streaming": (dense, make_slow_disk_job(_find_half_ffn_budget(dense))),
        "Selecting": (sparse, sparse_job),
        "Dense, at the same budget": (dense, sparse_job),
    }
    yield from measure_speeds(runner, "small", runs)
