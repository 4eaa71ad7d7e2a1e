"""Predicting which neurons a token uses: what it saves, and what it costs. Nothing is drafted."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest import mock

from flashstream.assembly import CPU_ONLY, assemble_decoder, load_base_kernels, load_kernels
from flashstream.calibration.corpus import tokenize
from flashstream.calibration.evaluate import EvalRequest, evaluate
from flashstream.decoder.decoder import Decoder
from flashstream.decoder.predictor import Predictor
from flashstream.model import read_text
from flashstream.planning import neuron_selection
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.neuron_selection import PredictorSpec
from flashstream.planning.options import PlanOptions
from flashstream.planning.plan import Plan
from flashstream.planning.planner import make_plan
from flashstream.planning.requirements import plan_staging
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole
from flashstream.streaming.disk_profile import measure_disk_profile
from flashstream.systems.hardware import estimate_ram_bytes_per_s
from flashstream.utils.sizes import MIB
from tools.benchmark.lossy import DecodeStepper
from tools.benchmark.processes import SLOW_DISK_MB_S, Limits, run_command
from tools.benchmark.programs import FLASHSTREAM, THREADS, Job
from tools.benchmark.report import Rows
from tools.benchmark.runner import Result, Runner

PROMPT_TOKENS, CONTEXT, BUDGET_MIB = 32, 512, 1024


def _evaluate(store: Path, text: Path, tokens: int, *options: object) -> Result:
    command = FLASHSTREAM.make_command(
        "eval", store, "--text", text, "--tokens", tokens, "--json", *options
    )
    return json.loads(run_command(command).stdout)


def _list_predictors(stored: StoredModel, layer: int, max_kl: float) -> list[PredictorSpec]:
    """List the layer's calibrated predictor, if any, and its exact gate, which has no rung."""
    level, statistics = stored.find_calibration_level(max_kl), stored.read_statistics(layer)
    rungs = dict.fromkeys([level["rungs"][layer] if level else None, None])
    return [stored.get_predictor(layer, statistics, rung) for rung in rungs]


def _plan_with_ffn_budget(stored: StoredModel, ffn_budget: int) -> Plan:
    """Give the FFNs their own budget, as a small model fits in any budget that Python does."""
    options = PlanOptions(BUDGET_MIB * MIB, THREADS, CONTEXT, draft=False)
    ffns = stored.ffn_tables
    shards = [stored.open_shard(TableRole.FFN, layer) for layer in ffns]
    disk = measure_disk_profile(load_base_kernels(), shards)
    choices = neuron_selection.choose_sparse_layers(
        [*ffns.values()],
        predictors=[_list_predictors(stored, layer, options.max_kl) for layer in ffns],
        other_bytes=0,
        available_bytes=ffn_budget - plan_staging([*ffns.values()], options.budget).nbytes,
        rates=neuron_selection.TransferRates(disk, estimate_ram_bytes_per_s(THREADS)),
    )
    return make_plan(stored, replace(options, neuron_choices=choices), replace(CPU_ONLY, disk=disk))


def _count_resident_ffn_bytes(plan: Plan) -> int:
    """An FFN without selection is fully resident here, so it counts too."""
    requirements = plan.requirements
    dense = sum_table_bytes(
        table for table in requirements.dense_tables if table.role is TableRole.FFN
    )
    vectors = sum_table_bytes(
        table for table in requirements.resident_tables if table.role is TableRole.VECTORS
    )
    windows = sum(window.slot_count * window.table.chunk_bytes for window in requirements.windows)
    return dense + windows + requirements.resident_bytes - vectors


@contextmanager
def _start_decoding(
    store: str, text: str
) -> Iterator[tuple[Plan, Decoder, DecodeStepper, list[int]]]:
    """With half the FFNs' size for their windows, buffers, scales and predictors.

    The last item is the text's tokens after the prompt.
    """
    stored = StoredModel.open(Path(store))
    plan = _plan_with_ffn_budget(stored, sum_table_bytes(stored.ffn_tables.values()) // 2)
    tokens = tokenize(read_text(stored), text)[:CONTEXT]
    with ExitStack() as cleanup:
        decoder = assemble_decoder(stored, plan, load_kernels(stored), cleanup)
        decoder.weights.preload()
        yield plan, decoder, DecodeStepper(decoder, tokens[:PROMPT_TOKENS]), tokens[PROMPT_TOKENS:]


def measure_ffn_reads(store: str, text: str) -> dict[str, float]:
    ffn_bytes = sum_table_bytes(StoredModel.open(Path(store)).ffn_tables.values())
    with _start_decoding(store, text) as (plan, decoder, stepper, tokens):
        before = decoder.weights.reader.read_bytes
        for token in tokens:
            stepper.step(token)
        read = (decoder.weights.reader.read_bytes - before) / len(tokens)
    return {
        "resident": _count_resident_ffn_bytes(plan) / ffn_bytes,
        "read": read,
        "dense": ffn_bytes / 2,
    }


def measure_audit_time(store: str, text: str) -> dict[str, float]:
    """Audit every other token, and compare the time that the two kinds spend in predictors."""
    predict, predictor_seconds, token_seconds = Predictor.__call__, list[float](), list[float]()

    def time_prediction(*arguments: Any, audit: bool = True) -> None:
        start = time.perf_counter()
        predict(*arguments, audit=audit and len(token_seconds) % 2 == 0)
        predictor_seconds[-1] += (time.perf_counter() - start) * audit

    with (
        _start_decoding(store, text) as (plan, _, stepper, tokens),
        mock.patch.object(Predictor, "__call__", time_prediction),
    ):
        for token in tokens:
            predictor_seconds.append(0)
            start = time.perf_counter()
            stepper.step(token)
            token_seconds.append(time.perf_counter() - start)
    audited_s, unaudited_s = (median(predictor_seconds[i::2]) for i in (0, 1))
    choices, token_s = plan.skipping.neurons.values(), median(token_seconds[1::2])
    return {
        "Audited layers": sum(not choice.predictor.is_exact for choice in choices),
        "A token, ms": 1e3 * token_s,
        "The audit, ms": 1e3 * (audited_s - unaudited_s),
        "Percent (target 2)": 100 * (audited_s - unaudited_s) / token_s,
    }


def benchmark_audit(runner: Runner) -> Rows:
    store = runner.work_directory / "small-opt-q8"
    run_command(FLASHSTREAM.make_command("convert", runner.settings.small_opt, store))
    no_audit = mock.patch.object(StoredModel, "get_audit_table", return_value=None)
    for path in (runner.settings.text, *runner.settings.other_texts):
        for name, context in {"Off": no_audit, "On": nullcontext()}.items():
            with context:
                metrics = evaluate(store, EvalRequest(path.read_text("utf-8"), max_tokens=2048))
            yield {
                "Text": path.name,
                "Audit": name,
                "Lowest recall": f"{min(layer['recall'] for layer in metrics['layers']):.2%}",
                "Density": mean(layer["density"] for layer in metrics["layers"]),
                "KL": metrics["kl"],
            }
    for limits in (Limits(BUDGET_MIB), Limits(BUDGET_MIB, SLOW_DISK_MB_S)):
        metrics = runner.call_in_subprocess(
            measure_audit_time, store, limits, runner.read_prose(20_000)
        )
        yield {"Limits": str(limits), **metrics}


def benchmark_small_opt(runner: Runner) -> Rows:
    store = runner.work_directory / "small-opt-q8"
    run_command(FLASHSTREAM.make_command("convert", runner.settings.small_opt, store))
    quality = _evaluate(store, runner.settings.text, 2048)
    reads = runner.call_in_subprocess(
        measure_ffn_reads, store, Limits(BUDGET_MIB, SLOW_DISK_MB_S), runner.read_prose(20_000)
    )
    metrics = {
        "Lowest recall of a layer": f"{min(layer['recall'] for layer in quality['layers']):.1%}",
        "Perplexity, predicted": f"{quality['perplexity']:.2f}",
        "Perplexity, exact": f"{quality['reference_perplexity']:.2f}",
        "KL": quality["kl"],
        "Fraction of the FFNs' size in RAM": reads["resident"],
        "FFN MB read a token, predicted": reads["read"] / 1e6,
        "FFN MB read a token, dense": reads["dense"] / 1e6,
    }
    for name, value in metrics.items():
        yield {"Trained small OPT": name, "Value": value}


def benchmark_swiglu(runner: Runner) -> Rows:
    store, (prompt,) = runner.models.get_store("dense"), runner.get_chat_prompts("dense", 1)
    if not StoredModel.open(store).predictors:
        command = FLASHSTREAM.make_command("calibrate", store, "--memory", "2G")
        yield {"Calibrating in 2 GiB, s": runner.time_command(command, store, Limits(2048))}
    for job in (
        Job(24, Limits(1200), draft=False),
        Job(10, Limits(1200, SLOW_DISK_MB_S), draft=False),
    ):
        exact = runner.generate(store, replace(job, options=["--exact"]), prompt)["decode_tok_s"]
        for max_kl in (0.06, 0.1):
            result = runner.generate(store, replace(job, options=["--max-kl", max_kl]), prompt)
            yield {
                "Case": f"{job.limits}, --max-kl {max_kl}",
                "tok/s": result["decode_tok_s"],
                "--exact": exact,
                "Over --exact": result["decode_tok_s"] / exact,
                "Mode": result["mode"],
            }
    for text in (runner.settings.text, *runner.settings.other_texts):
        metrics = _evaluate(store, text, 1024, "--max-kl", 0.06)
        yield {
            "Text, at --max-kl 0.06": text.name,
            "KL": metrics["kl"],
            "Perplexity": metrics["perplexity"],
            "Exact perplexity": metrics["reference_perplexity"],
        }
