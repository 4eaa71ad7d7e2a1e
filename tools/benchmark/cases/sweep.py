"""Decode speed from the smallest budget to the whole model, beside llama.cpp and Accelerate."""

import sys
from pathlib import Path

from tools.benchmark.models import DRAFTS, MODELS
from tools.benchmark.offload import measure_accelerate_tok_s
from tools.benchmark.processes import BenchmarkError, Limits
from tools.benchmark.programs import Job
from tools.benchmark.report import Rows
from tools.benchmark.runner import PROMPTS, Runner

BUDGETS = {"dense": [256, 550, 900, 1250, 1600, 2300], "moe": [220, 450, 700, 950, 1200, 1600]}
CONTEXT = 128

Lines = dict[str, dict[int, float | None]]  # tok/s by program, and then by budget


def _measure_accelerate(runner: Runner, model: str, prompt: str, mib: int) -> float | None:
    checkpoint, offload = runner.models.get_checkpoint(model), runner.make_scratch_path("offload")
    try:
        return runner.call_in_subprocess(
            measure_accelerate_tok_s, checkpoint, Limits(mib), prompt, mib, offload
        )
    except BenchmarkError as error:
        print(f"Accelerate did not run in {mib} MiB: {str(error)[-120:]!r}", file=sys.stderr)
        return None


def _measure_model(runner: Runner, model: str) -> Lines:
    store, (prompt,) = (
        runner.models.get_store(model),
        runner.models.apply_chat_template(model, [PROMPTS[2]]),
    )
    budgets = BUDGETS[model]
    peer_budgets = budgets[2::2] + budgets[-1:]

    def measure_tok_s(mib: int, draft: bool) -> float:
        return runner.generate(store, Job(48, Limits(mib), CONTEXT, draft), prompt)["decode_tok_s"]

    lines: Lines = {
        "FlashStream, no draft": {mib: measure_tok_s(mib, draft=False) for mib in budgets}
    }
    if model in DRAFTS:
        lines["FlashStream, 135M draft"] = {mib: measure_tok_s(mib, draft=True) for mib in budgets}
    lines["llama.cpp"] = {
        mib: runner.measure_llama_cpp(model, Job(8, Limits(mib), CONTEXT), [prompt])
        for mib in peer_budgets
    }
    lines["Accelerate, bf16"] = {
        mib: _measure_accelerate(runner, model, prompt, mib) for mib in peer_budgets
    }
    return lines


def _plot_results(results: dict[str, Lines], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, colours = Figure((9, 3.2), layout="constrained"), {}
    (panels,) = figure.subplots(1, len(results), squeeze=False)
    for axes, (model, lines) in zip(panels, results.items(), strict=True):
        for name, line in lines.items():
            if points := [(mib, rate) for mib, rate in line.items() if rate]:
                colour = colours.setdefault(name, f"C{len(colours)}")
                axes.plot(*zip(*points, strict=True), "o-", label=name, color=colour)
        axes.set(
            title=f"{MODELS[model].split('/')[1]}, 8-bit",
            xlabel="memory cap, MiB",
            ylabel="decode tok/s",
        )
        axes.set_ylim(0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path)


def benchmark_sweep(runner: Runner) -> Rows:
    results = {}
    for model in sorted(runner.caps):
        results[model] = _measure_model(runner, model)
        for name, line in results[model].items():
            yield {f"{model}, MiB": name, **{str(mib): line.get(mib) for mib in BUDGETS[model]}}
    _plot_results(results, runner.work_directory / "sweep.svg")
