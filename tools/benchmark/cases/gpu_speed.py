"""The synthetic 30B on a GPU, in three budgets, beside llama.cpp's best settings for each.

Each run is a new process that reads a prompt of 4,096 tokens and then decodes greedily. Both
programs get eight threads, and a GPU whose other memory is allocated. The page cache is emptied
only for the runs with a RAM limit, as the others load everything before they start.
"""

import json
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flashstream.model import read_text
from flashstream.planning.stored_model import StoredModel
from flashstream.utils.sizes import MIB
from tools.benchmark.gpu_memory import limit_vram, track_vram
from tools.benchmark.models import QUARTER_MIB
from tools.benchmark.processes import UNCAPPED, BenchmarkError, Command, Limits, run_command
from tools.benchmark.programs import FLASHSTREAM, Job
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Result, Runner

THREADS, PROMPT_TOKENS, CONTEXT, SMALL_VRAM_MIB = 8, 4096, 4608, 6144
DECODE_TOKENS = CONTEXT - PROMPT_TOKENS - 32
AMPLE_RAM_MIB = 32768

_ONE_BATCH = ["-b", PROMPT_TOKENS, "-ub", PROMPT_TOKENS]
_EXPERT_CACHE = ["--moe-cache-fit", "--fit-target", 64]  # sizes the cache and the batch to fit


class Scenario(NamedTuple):
    name: str
    vram_mib: int | None
    limits: Limits
    target_ratio: float
    peer_settings: dict[str, Command]


SCENARIOS = [
    Scenario("All in VRAM", None, UNCAPPED, 0.8, {"-ngl": ["-ngl", 99, *_ONE_BATCH]}),
    Scenario(
        "6 GiB of VRAM, ample RAM",
        SMALL_VRAM_MIB,
        UNCAPPED,
        1.1,
        {
            "cache": _EXPERT_CACHE,
            "cache, CPU share 0.5": [*_EXPERT_CACHE, "--moe-cache-cpu-share", 0.5],
            "--n-cpu-moe": ["-ngl", 99, "--n-cpu-moe", 41, "-lm", "none", *_ONE_BATCH],
        },
    ),
    Scenario(
        "6 GiB of VRAM, 5 GiB of RAM, cold",
        SMALL_VRAM_MIB,
        Limits(QUARTER_MIB),
        2,
        {"cache": _EXPERT_CACHE},
    ),
]


def make_prompt(store: Path) -> str:
    """Return random words that make `PROMPT_TOKENS` tokens."""
    tokenizer = read_text(StoredModel.open(store)).tokenizer
    letters = np.random.default_rng(0).choice([*string.ascii_lowercase], (PROMPT_TOKENS, 3))
    text = " ".join(map("".join, letters))
    return tokenizer.decode(tokenizer.encode(text).ids[:PROMPT_TOKENS])


def _run_program(runner: Runner, command: Command, model: Path, limits: Limits) -> tuple[str, str]:
    if limits.mib:
        result = runner.run(command, model, limits)
    else:
        runner.clear_usage_records()
        result = run_command(command)
    return result.stdout, result.stderr


def measure_flashstream(runner: Runner, store: Path, scenario: Scenario, prompt: str) -> Result:
    """A store's first run in each scenario compiles and self-tests, which counts as loading."""
    memory_mib = scenario.limits.mib or AMPLE_RAM_MIB
    options = ["--threads", THREADS, "--device", "cuda", "--memory", f"{memory_mib}M"]
    options += ["--vram", f"{scenario.vram_mib}M"] if scenario.vram_mib else []
    job = Job(DECODE_TOKENS, context=CONTEXT, draft=False)
    command = [*FLASHSTREAM.make_generate_command(store, job, prompt), *options]  # the last wins
    with track_vram() as vram:
        result = json.loads(_run_program(runner, command, store, scenario.limits)[0])
    ram_mib, vram_mib = result["peak_memory_bytes"] / MIB, vram.peak_bytes / MIB
    if ram_mib > memory_mib or vram_mib > (scenario.vram_mib or vram_mib):
        raise BenchmarkError(f"a budget was exceeded: {ram_mib=:.0f}, {vram_mib=:.0f}")
    load_s = result["first_token_s"] - result["prompt_tokens"] / result["prefill_tok_s"]
    return result | {"ram_mib": ram_mib, "vram_mib": vram_mib, "load_s": load_s}


def measure_peer(
    runner: Runner, gguf: Path, scenario: Scenario, prompt: str, settings: Command
) -> Result:
    peer = runner.llama_cpp
    assert peer
    job = Job(DECODE_TOKENS, context=CONTEXT)
    command = [*peer.make_generate_command(gguf, job, prompt), "-t", THREADS, "-fa", "on"]
    with track_vram() as vram:
        _, log = _run_program(runner, [*command, *settings], gguf, scenario.limits)
    load_s = float(re.findall(r"load time = +([\d.]+) ms", log)[0]) / 1e3
    return peer.parse_speeds(log) | {"vram_mib": vram.peak_bytes / MIB, "load_s": load_s}


def _make_row(scenario: Scenario, program: str, result: Result) -> Row:
    read_bytes = result.get("decode_read_bytes")
    return {
        "Budgets": scenario.name,
        "Program": program,
        "Decode, tok/s": result["decode_tok_s"],
        "Prefill, tok/s": result["prefill_tok_s"],
        "Loading, s": result["load_s"],
        "Peak VRAM, MiB": result["vram_mib"],
        "Peak RAM, MiB": result.get("ram_mib"),
        "MB read a token": read_bytes and read_bytes / DECODE_TOKENS / 1e6,
    }


def _make_ratio_row(scenario: Scenario, result: Result, peer_results: Sequence[Result]) -> Row:
    ratios = {
        f"{name.title()} over llama.cpp's best": result[key] / max(r[key] for r in peer_results)
        for name, key in (("decode", "decode_tok_s"), ("prefill", "prefill_tok_s"))
    }
    return {"Budgets": scenario.name, **ratios, "Target": scenario.target_ratio}


def benchmark_speed(runner: Runner, scenarios: Sequence[Scenario] = SCENARIOS) -> Rows:
    gguf, store = runner.models.get_synthetic_gguf("30b"), runner.models.get_synthetic_store("30b")
    prompt, ratio_rows = make_prompt(store), []
    for scenario in scenarios:
        with limit_vram(scenario.vram_mib and scenario.vram_mib * MIB):
            result, peer_results = measure_flashstream(runner, store, scenario, prompt), []
            yield _make_row(scenario, "FlashStream", result)
            for name, settings in scenario.peer_settings.items() if runner.llama_cpp else ():
                peer_results.append(measure_peer(runner, gguf, scenario, prompt, settings))
                yield _make_row(scenario, f"llama.cpp, {name}", peer_results[-1])
        if peer_results:
            ratio_rows.append(_make_ratio_row(scenario, result, peer_results))
    yield from ratio_rows
