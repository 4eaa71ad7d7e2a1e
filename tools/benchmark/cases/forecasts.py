"""The speed that `flashstream plan` estimates, beside the measured one."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median

from flashstream.measure.performance_model import PROMPT_TOKENS
from tools.benchmark.cases.quarter import measure_prefill
from tools.benchmark.models import MODELS
from tools.benchmark.processes import Limits, make_limiter_prefix, run_command
from tools.benchmark.programs import FLASHSTREAM, Job
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import PROMPTS, Runner
from tools.synthetic_routing import SHAPES

RUN_S, MIN_TOKENS, MAX_TOKENS = 16, 5, 128


def _make_error_columns(planned: list[float], measured: list[float]) -> Row:
    ratios = (a / b for a, b in zip(planned, measured, strict=True))
    return {
        "Planned": median(planned),
        "Measured": median(measured),
        "Error": f"{median(ratios) - 1:+.0%}",
    }


def _get_store(runner: Runner, model: str) -> Path:
    return (
        runner.models.get_synthetic_store(model)
        if model in SHAPES
        else runner.models.get_store(model)
    )


def _measure_decode_error(runner: Runner, model: str, job: Job) -> Row:
    """With no draft, a real model is planned from the Hub's description, as for a download."""
    store, planned, measured = _get_store(runner, model), [], []
    command = FLASHSTREAM.make_job_command(
        "plan", store if job.draft else MODELS.get(model, store), job, "--json"
    )
    prompts = PROMPTS if model in SHAPES else runner.get_chat_prompts(model)
    count = 1 if job.limits.disk_mb_s else runner.settings.prompts
    for prompt in prompts[:count]:  # alternating, to cancel drift
        planned.append(runner.run_json(command, store, job.limits)["decode_tok_s"])
        tokens = min(max(int(RUN_S * planned[-1]), MIN_TOKENS), job.max_tokens)
        measured.append(
            runner.generate(store, replace(job, max_tokens=tokens), prompt)["decode_tok_s"]
        )
    case = f"{model}, {job.limits}" + ", draft" * job.draft
    row = {"Decode, tok/s": case, **_make_error_columns(planned, measured)}
    if model in SHAPES:  # with the last run's usage record
        prefix = make_limiter_prefix(job.limits, store, runner.settings.limiter)
        informed = json.loads(run_command([*prefix, *command]).stdout)["decode_tok_s"]
        row["Error after a run"] = f"{informed / median(measured) - 1:+.0%}"
    return row


def _measure_prefill_error(runner: Runner, model: str, limits: Limits) -> Row:
    store, job = _get_store(runner, model), Job(1, limits, context=PROMPT_TOKENS, draft=False)
    planned = runner.run_json(
        FLASHSTREAM.make_job_command("plan", store, job, "--json"), store, limits
    )["prompt_s"]
    tok_s, _ = runner.call_in_subprocess(measure_prefill, store, limits, limits.mib, PROMPT_TOKENS)
    return {
        "A prompt, s": f"{model}, {limits}",
        **_make_error_columns([planned], [PROMPT_TOKENS / tok_s]),
    }


def benchmark_forecasts(runner: Runner) -> Rows:
    for model, limits, draft in (
        ("moe", Limits(600), False),
        ("moe", Limits(850, 1500), False),
        ("dense", Limits(1100), False),
        ("dense", Limits(1500), True),
        ("dense", Limits(1300), True),
        ("30b", Limits(4000), False),
        ("30b", Limits(7000, 1000), False),
        ("wide", Limits(4200, 700), False),
    ):
        yield _measure_decode_error(runner, model, Job(MAX_TOKENS, limits, draft=draft))
    for model, limits in (
        ("moe", Limits(500)),
        ("dense", Limits(1300)),
        ("30b", Limits(7000, 1000)),
    ):
        yield _measure_prefill_error(runner, model, limits)
