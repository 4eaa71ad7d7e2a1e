"""The main job on a guest, beside the native result: convert a model, and stream an answer."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flashstream.store.manifest import WEIGHTS, read_manifest
from flashstream.utils.sizes import MIB
from tools import synthetic_gguf
from tools.platforms.guests import Guest
from tools.synthetic_routing import SHAPES

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = "Tokyo, 東京, is the capital of", 6
# Past the 260 characters of a plain Windows path, and in several scripts.
LONG_PATH = Path("modèles модели 模型", *["a long name of directory"] * 9)


class MismatchError(Exception):
    pass


@dataclass(frozen=True)
class Case:
    name: str
    source: Path
    budget_mib: int  # too little for its weights


def make_cases(work_directory: Path) -> list[Case]:
    """A trained dense model in safetensors, and a synthetic mixture of experts as a 4-bit GGUF."""
    from flashstream.checkpoint.resolve import locate_checkpoint

    if not (gguf := work_directory / "moe.gguf").exists():
        shape = replace(SHAPES["30b"], layer_count=2, expert_count=16)
        synthetic_gguf.write_moe(gguf.with_suffix(".part"), shape).rename(gguf)
    return [Case("dense", locate_checkpoint(DENSE), 220), Case("MoE", gguf, 330)]


@dataclass(frozen=True)
class JobResult:
    store_content: str  # a digest of every chunk
    answer: dict[str, Any]  # as `generate --json` prints it


def _run_job(
    case: Case, store: Path, run: Callable[..., str], path: Callable[[Path], str]
) -> JobResult:
    shutil.rmtree(store, ignore_errors=True)
    run("convert", path(case.source), path(store))
    options = ["--max-tokens", TOKENS, "--ignore-eos", "--temperature", 0, "--device", "cpu"]
    options += ["--memory", f"{case.budget_mib}M", "--context", 128, "--no-draft"]
    answer = json.loads(
        run("generate", path(store), "--raw", "--prompt", PROMPT, *options, "--json")
    )
    if answer["decode_read_bytes"] < TOKENS * MIB:
        raise MismatchError(f"the {case.name} model fitted in memory, so nothing was streamed")
    return JobResult(read_manifest(store)[WEIGHTS].content_hash, answer)


def _run_command(command: list[str], environment: dict[str, str] | None) -> str:
    completed = subprocess.run(
        command, env=environment, input=b"", capture_output=True, timeout=1500
    )
    if completed.returncode:
        raise MismatchError(
            f"{' '.join(command)} failed:\n{completed.stderr.decode(errors='replace')}"
        )
    return completed.stdout.decode()


def run_natively(case: Case, work_directory: Path) -> JobResult:
    def run(*arguments: object) -> str:
        return _run_command([sys.executable, "-P", "-m", "flashstream", *map(str, arguments)], None)

    return _run_job(case, work_directory / "native" / case.name, run, str)


def compare_with_native(guest: Guest, case: Case, native: JobResult) -> str:
    """Return a line for the report. Raise MismatchError if the store or the answer differs."""

    def run(*arguments: object) -> str:
        return _run_command(
            guest.make_command("-P", "-m", "flashstream", *arguments), guest.make_environment()
        )

    started = time.monotonic()
    result = _run_job(case, guest.directory / LONG_PATH / case.name, run, guest.convert_path)
    if result.store_content != native.store_content:
        raise MismatchError(f"{guest.name} converted the {case.name} model to other bytes")
    for key in ("prompt_tokens", "token_ids", "text"):
        if (actual := result.answer[key]) != (expected := native.answer[key]):
            raise MismatchError(
                f"{guest.name}, {case.name}: {key} is {actual!r}, and not {expected!r}"
            )
    read = result.answer["decode_read_bytes"] / 1e6
    return (
        f"{guest.name}, {case.name}: the same store and answer, {result.answer['text']!r}; "
        f"{read:.0f} MB streamed, {time.monotonic() - started:.0f} s"
    )
