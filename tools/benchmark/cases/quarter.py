"""The synthetic mixtures of experts, in a quarter of their size."""

import re
import time
from pathlib import Path

import numpy as np

import flashstream
from flashstream.systems import machine
from flashstream.utils.sizes import MIB
from tools.benchmark.cases.overheads import measure_time_breakdown
from tools.benchmark.models import QUARTER_MIB
from tools.benchmark.peers import Throughput, Workload, list_peers
from tools.benchmark.processes import SLOW_DISK_MB_S, BenchmarkError, Limits, evict_page_cache
from tools.benchmark.programs import THREADS, Job
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import PROMPTS, Runner, get_median, get_read_mb_per_token, get_token_ids
from tools.synthetic_routing import SHAPES

FAST, MEDIUM, SLOW = (Limits(QUARTER_MIB, disk) for disk in (None, 2000, SLOW_DISK_MB_S))
PROMPT_TOKENS, LONG_PROMPT_TOKENS = 2048, 8192
PAGING_TOKENS = 16  # for peers that rely on the page cache, at about a second a token
IDLE_S = 15
BIG_MOE_OPTIONS = ["--moe-stream", "--overlap", "--cache-mb", 3900, "--ubatch", 64]


def _load_model(store: str, mib: int, context: int) -> flashstream.Model:
    options = {"context": context, "threads": THREADS, "draft": False, "device": "cpu"}
    return flashstream.load(store, mib * MIB, **options)


def measure_prefill(store: str, mib: int, tokens: int) -> tuple[float, float]:
    """Return tok/s, and the bytes read since loading as a fraction of the store."""
    with _load_model(store, mib, tokens) as model:
        # Random tokens, as the peers take.
        prompt = np.random.default_rng(0).integers(
            model.decoder.architecture.vocab_size, size=tokens
        )
        answer = model.generate(prompt.tolist(), max_tokens=1)
        answer.read()
        if machine.get_peak_memory() > model.budget:
            raise BenchmarkError(f"{store} went over its budget")
        return answer.stats.prefill_tok_s, model.read_bytes / model.weight_bytes


def _measure_resident_peers(runner: Runner, gguf: Path) -> tuple[Throughput, Row]:
    """Return the best speeds of the peers with no cap, and a row with each peer's."""
    settings, workload = runner.settings, Workload(PROMPT_TOKENS, runner.settings.tokens)
    peers = list_peers(settings.llama_cpp, settings.ik_llama_cpp)
    speeds = {peer.name: peer.measure_throughput(gguf, workload) for peer in peers}
    evict_page_cache(gguf)
    row = {
        f"{name}: {k}": v
        for name, throughput in speeds.items()
        for k, v in throughput._asdict().items()
    }
    return Throughput(*np.max([*speeds.values()], 0)), row


def _make_decode_row(
    limits: object, tok_s: float, mb: float, mb_per_s: int | None, resident: float
) -> Row:
    return {
        "Decode": str(limits),
        "tok/s": tok_s,
        "Over resident": tok_s / resident,
        "MB read a token": round(mb),
        "Share of what the disk allows": tok_s * mb / mb_per_s if mb_per_s else None,
    }


def benchmark_quarter(runner: Runner) -> Rows:
    store, tokens = runner.models.get_synthetic_store("30b"), runner.settings.tokens
    resident, peers = _measure_resident_peers(runner, runner.models.get_synthetic_gguf("30b"))
    yield peers

    first_answer = None
    for limits in (FAST, MEDIUM, SLOW):
        job = Job(tokens, limits)
        prompts = PROMPTS[: runner.settings.prompts if limits is FAST else 1]
        results = [runner.generate(store, job, prompt) for prompt in prompts]
        if get_token_ids(results)[0] != (first_answer := first_answer or get_token_ids(results)[0]):
            raise BenchmarkError("the disk's speed changed an answer")
        mb = get_read_mb_per_token(results, job)
        yield _make_decode_row(limits, get_median(results), mb, limits.disk_mb_s, resident.decode)

    for limits, count in ((FAST, PROMPT_TOKENS), (SLOW, PROMPT_TOKENS), (FAST, LONG_PROMPT_TOKENS)):
        tok_s, read = runner.call_in_subprocess(measure_prefill, store, limits, limits.mib, count)
        yield {
            "Prefill": f"{count:,} tokens, {limits}",
            "tok/s": tok_s,
            "Over resident": tok_s / resident.prefill if count == PROMPT_TOKENS else None,
            "Bytes read over the store": read,
        }

    # A virtual machine may give free memory back to its host, and is then slow to map it again.
    for name, pause in (("right after another run", 0), (f"after {IDLE_S} idle seconds", IDLE_S)):
        time.sleep(pause)
        result = runner.generate(store, Job(2, FAST), PROMPTS[0])
        yield {"Start to first token": name, "s": result["first_token_s"]}


def benchmark_capped_peers(runner: Runner) -> Rows:
    """Run each peer with the options that its documentation advises for a model that does
    not fit.
    """
    settings, gguf = runner.settings, runner.models.get_synthetic_gguf("30b")
    for limits in (FAST, SLOW):
        job, row = Job(PAGING_TOKENS, limits), {"Decode, tok/s": str(limits)}
        if peer := runner.llama_cpp:
            log = runner.run(peer.make_generate_command(gguf, job, PROMPTS[0]), gguf, limits).stderr
            row["llama.cpp"] = peer.parse_speeds(log)["decode_tok_s"]
        common = ["-m", gguf, "-p", PROMPTS[0], "-c", job.context, "-t", THREADS]
        if tree := settings.ik_llama_cpp:
            command = [tree / "build/bin/llama-cli", *common, "-n", job.max_tokens, "--temp", 0]
            command += ["--defer-experts", "--prefetch-experts"]
            log = runner.run(command, gguf, limits).stderr
            row["ik_llama.cpp"] = float(re.findall(r"eval time =.*?([\d.]+) tokens per", log)[-1])
        if program := settings.big_moe_on_edge:
            command = [program, *common, "-n", settings.tokens, *BIG_MOE_OPTIONS]
            log = runner.run(command, gguf, limits).stdout
            row["BigMoeOnEdge"] = float(re.findall(r"\(([\d.]+) tok/s\)", log)[0])
            mib = float(re.findall(r"([\d.]+) MiB/token", log)[0])
            row["Its MB read a token"] = mib * MIB / 1e6
        yield row


def benchmark_bookkeeping(runner: Runner) -> Rows:
    job = Job(runner.settings.tokens, FAST, draft=False)
    for shape in SHAPES:
        prompts = PROMPTS[: runner.settings.prompts]
        yield measure_time_breakdown(runner, runner.models.get_synthetic_store(shape), job, prompts)
