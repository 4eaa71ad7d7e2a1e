"""The reader of Windows and macOS, forced on Linux, beside Linux's native AIO."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from tools.benchmark.models import DRAFTS, QUARTER_MIB
from tools.benchmark.processes import BenchmarkError, Limits
from tools.benchmark.programs import Job
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import PROMPTS, Result, Runner, get_median, get_token_ids

NATIVE, PORTABLE = "auto", "threads"


def _compare_readers(
    runner: Runner, name: str, store: Path, job: Job, prompts: Sequence[str]
) -> Row:
    """Alternate the two readers, and which runs first, to cancel the machine's drift."""
    results: dict[str, list[Result]] = {NATIVE: [], PORTABLE: []}
    for index, prompt in enumerate(prompts):
        for reader in (PORTABLE, NATIVE) if index % 2 else (NATIVE, PORTABLE):
            with mock.patch.dict(os.environ, FLASHSTREAM_READER=reader):
                results[reader].append(runner.generate(store, job, prompt))
    native, portable = results.values()
    if get_token_ids(native) != get_token_ids(portable):
        raise BenchmarkError(f"the reader changed an answer of {name}")
    ratios = [b["decode_tok_s"] / a["decode_tok_s"] for a, b in zip(native, portable, strict=True)]
    return {
        "Case": f"{name}, {job.limits}" + ("" if job.draft else ", no draft"),
        "Native AIO, tok/s": get_median(native),
        "Portable": get_median(portable),
        "Ratio (target 0.9)": statistics.median(ratios),
        "Lowest": min(ratios),
        "Highest": max(ratios),
    }


def benchmark_readers(runner: Runner) -> Rows:
    tokens = runner.settings.tokens
    for model, cap in runner.caps.items():
        store, prompts = runner.models.get_store(model), runner.get_chat_prompts(model)
        for draft in (True, False) if model in DRAFTS else (True,):
            yield _compare_readers(
                runner, model, store, Job(tokens, Limits(cap), draft=draft), prompts
            )
    store, prompts = runner.models.get_synthetic_store("30b"), PROMPTS[: runner.settings.prompts]
    yield _compare_readers(runner, "30B", store, Job(tokens, Limits(QUARTER_MIB)), prompts)
