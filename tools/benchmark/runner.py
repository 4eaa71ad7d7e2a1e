"""Runs each measurement in a new process, with a cold page cache and no usage records."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flashstream.systems import machine
from flashstream.utils.sizes import MIB
from tools.benchmark.models import DRAFTS, MEMORY_CAPS_MIB, ModelFiles
from tools.benchmark.processes import (
    BenchmarkError,
    Command,
    Limits,
    evict_page_cache,
    make_limiter_prefix,
    run_command,
)
from tools.benchmark.programs import FLASHSTREAM, FlashStream, Job, LlamaCpp
from tools.benchmark.report import Row, make_peer_columns

PROMPTS = [
    "Write a short story about a lighthouse keeper who finds a map.",
    "Write a Python function that merges overlapping intervals, and explain it.",
    "What caused the fall of the Western Roman Empire?",
    "Draft a polite email asking my landlord to repair the heating.",
    "A tank fills in 6 hours and drains in 9. How long with both open? Show each step.",
]

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2"}

Result = dict[str, Any]  # one run's metrics, under the keys of `generate --json`


@dataclass(frozen=True)
class Settings:
    """The command's options."""

    work: Path
    limiter: Path | None = None
    llama_cpp: Path | None = None
    ik_llama_cpp: Path | None = None
    big_moe_on_edge: Path | None = None
    avx2: bool = False
    baseline: Path | None = None
    preload_experts: bool = False
    brief: bool = False
    prompts: int = len(PROMPTS)
    tokens: int = 128
    rounds: int = 3
    line_rates: Sequence[int] = (40, 125, 1000)  # MB/s: from a home line to a data centre's
    models: Sequence[str] = tuple(MEMORY_CAPS_MIB)
    text: Path | None = None
    other_texts: Sequence[Path] = ()
    small_opt: Path | None = None
    relufied: Sequence[Path] = ()
    max_kl: Sequence[float] = (0.05, 0.06, 0.1)
    quants: Sequence[str] = ("none", "q8", "q4")
    traces: Sequence[Path] = ()
    ggufs: Sequence[Path] = ()
    families: Sequence[str] = ()
    gguf_types: Sequence[str] = ("Q8_0", "Q4_K_M")


def get_median(results: Sequence[Result], metric: str = "decode_tok_s") -> float:
    return statistics.median(result[metric] for result in results)


def get_read_mb_per_token(results: Sequence[Result], job: Job) -> float:
    """The first token comes from prefill."""
    return get_median(results, "decode_read_bytes") / (job.max_tokens - 1) / 1e6


def get_token_ids(results: Sequence[Result]) -> list[list[int]]:
    return [result["token_ids"] for result in results]


@dataclass(frozen=True)
class Comparison:
    """A result for each prompt, from this version and from any baseline."""

    current: list[Result]
    baseline: list[Result]

    def make_columns(self, figure: str = "decode_tok_s") -> Row:
        row: Row = {"tok/s": (speed := get_median(self.current, figure))}
        if self.baseline:
            row |= make_peer_columns("baseline", get_median(self.baseline, figure), speed)
            row["Same tokens"] = (
                "yes" if get_token_ids(self.current) == get_token_ids(self.baseline) else "NO"
            )
        return row


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.work_directory, self.models = (
            settings,
            settings.work,
            ModelFiles(settings.work),
        )
        self.caps = {model: MEMORY_CAPS_MIB[model] for model in settings.models}
        self.baseline = FlashStream(settings.baseline) if settings.baseline else None
        self.llama_cpp = LlamaCpp(settings.llama_cpp) if settings.llama_cpp else None
        self.scratch_directory = self.work_directory / "benchmark-scratch"
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        os.environ["FLASHSTREAM_CACHE"] = str(self.work_directory / "cache")
        if settings.avx2:
            os.environ |= AVX2

    def get_chat_prompts(self, model: str, max_count: int = len(PROMPTS)) -> list[str]:
        return self.models.apply_chat_template(
            model, PROMPTS[: min(max_count, self.settings.prompts)]
        )

    def read_prose(self, character_count: int | None = None) -> str:
        """Return the start of `--text`."""
        assert self.settings.text
        return self.settings.text.read_text("utf-8")[:character_count]

    def make_scratch_path(self, name: str) -> Path:
        """Return a path in the scratch directory, after deleting what an earlier run left there."""
        shutil.rmtree(path := self.scratch_directory / name, ignore_errors=True)
        return path

    def clear_usage_records(self) -> None:
        shutil.rmtree(machine.get_usage_directory(), ignore_errors=True)

    def prepare_command(self, command: Command, model: Path, limits: Limits) -> list[str]:
        """Evict `model` from the page cache, and return the command that runs within `limits`."""
        evict_page_cache(model)
        self.clear_usage_records()
        prefix = make_limiter_prefix(limits, model, self.settings.limiter)
        return [str(argument) for argument in (*prefix, *command)]

    def run(
        self, command: Command, model: Path, limits: Limits
    ) -> subprocess.CompletedProcess[str]:
        return run_command(self.prepare_command(command, model, limits))

    def run_json(self, command: Command, model: Path, limits: Limits) -> Any:
        """Run `command`, and parse its output as JSON."""
        return json.loads(self.run(command, model, limits).stdout)

    def time_command(self, command: Command, model: Path, limits: Limits) -> float:
        """Return the seconds from start to exit."""
        prepared, started = self.prepare_command(command, model, limits), time.perf_counter()
        run_command(prepared)
        return time.perf_counter() - started

    def call_in_subprocess(
        self, function: Callable, model: Path, limits: Limits, *arguments: object
    ) -> Any:
        """Return `function(model, *arguments)` from a new process. Paths arrive as strings."""
        name = f"{function.__module__}:{function.__name__}"
        encoded = json.dumps([model, *arguments], default=str)
        command = [sys.executable, "-m", "tools.benchmark.call", name, encoded]
        return self.run_json(command, model, limits)

    def generate(self, store: Path, job: Job, prompt: str) -> Result:
        result = self.run_json(
            FLASHSTREAM.make_generate_command(store, job, prompt), store, job.limits
        )
        if job.limits.mib and result["peak_memory_bytes"] > job.limits.mib * MIB:
            raise BenchmarkError(f"{store.name} went over its budget of {job.limits.mib} MiB")
        return result

    def _get_baseline_store(self, store: Path, baseline: FlashStream) -> Path:
        """The baseline converts the real models itself, as it may not read this store format."""
        if store.parent != self.work_directory:
            return store
        return ModelFiles(self.work_directory / "baseline", baseline).get_store(
            *store.name.split("-")
        )

    def compare_with_baseline(self, store: Path, job: Job, prompts: Sequence[str]) -> Comparison:
        """Alternate the two versions, and which runs first, to cancel the machine's drift."""
        results = Comparison([], [])

        def run_current(prompt: str) -> None:
            results.current.append(self.generate(store, job, prompt))

        def run_baseline(prompt: str) -> None:
            if self.baseline:
                baseline_store = self._get_baseline_store(store, self.baseline)
                command = self.baseline.make_generate_command(baseline_store, job, prompt)
                results.baseline.append(self.run_json(command, baseline_store, job.limits))

        for index, prompt in enumerate(prompts):
            for measure in (
                (run_baseline, run_current) if index % 2 else (run_current, run_baseline)
            ):
                measure(prompt)
        return results

    def measure_conversion_mb_s(
        self, source: Path, store: Path, *options: object, mib: int = 2048
    ) -> float:
        """Return the source's weight MB a second, including start-up."""
        files = [source] if source.is_file() else source.iterdir()
        weights = (path for path in files if path.suffix in (".safetensors", ".bin", ".gguf"))
        size = sum(path.stat().st_size for path in weights)
        command = FLASHSTREAM.make_command("convert", source, store, *options)
        return size / 1e6 / self.time_command(command, source, Limits(mib))

    def get_gguf(self, model: str, gguf_type: str = "Q8_0") -> Path:
        assert self.llama_cpp
        return self.models.get_gguf(self.llama_cpp, model, gguf_type)

    def measure_llama_cpp(
        self,
        model: str,
        job: Job,
        prompts: Sequence[str],
        gguf_type: str = "Q8_0",
        metric: str = "decode_tok_s",
    ) -> float | None:
        """Return the median `metric` with no draft, or None without llama.cpp."""
        if not (peer := self.llama_cpp):
            return None
        gguf = self.get_gguf(model, gguf_type)
        runs = (
            self.run(peer.make_generate_command(gguf, job, item), gguf, job.limits)
            for item in prompts
        )
        return get_median([peer.parse_speeds(item.stderr) for item in runs], metric)

    def measure_llama_cpp_speculative(
        self, model: str, job: Job, prompts: Sequence[str]
    ) -> float | None:
        """Return the median tok/s with the model's draft, or None without a draft or llama.cpp."""
        if not ((peer := self.llama_cpp) and model in DRAFTS):
            return None
        gguf, draft = self.get_gguf(model), self.get_gguf(DRAFTS[model])
        commands = (peer.make_speculative_command(gguf, draft, job, prompt) for prompt in prompts)
        runs = (self.run(command, gguf, job.limits) for command in commands)
        return get_median([peer.parse_speculative_speeds(completed.stderr) for completed in runs])
