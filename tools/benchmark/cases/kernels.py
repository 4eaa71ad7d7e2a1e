"""The CPU kernels on a GGUF file's own bits, with everything in RAM and no drafting."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import flashstream
from flashstream.assembly import load_kernels
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.measure.bandwidth import measure_ram
from flashstream.planning.stored_model import StoredModel
from flashstream.systems import machine
from flashstream.utils.sizes import MIB
from tools.benchmark.peers import Throughput, Workload, list_peers
from tools.benchmark.processes import UNCAPPED, BenchmarkError, run_command
from tools.benchmark.programs import FLASHSTREAM, THREADS
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Runner

SHORT, DEEP = (
    Workload(prompt_tokens=400, decode_tokens=64),
    Workload(prompt_tokens=512, decode_tokens=32, depth=8192),
)
STATE_SLACK = 64  # tokens: a recurrent model resumes from a state a little before the depth
DRAFTED_TOKENS = 8
MIN_PEER_RATIO = 0.8  # a peer under this fraction of the fastest in both speeds gets one round


def _load_model(store: str, context: int) -> flashstream.Model:
    return flashstream.load(store, context=context, threads=THREADS, draft=False, device="cpu")


def measure_throughput(store: str, *counts: int) -> Throughput:
    """Time as llama-bench does: after a warm-up, and from the workload's depth."""
    workload, random = Workload(*counts), np.random.default_rng(0)
    with _load_model(
        store, workload.depth + workload.prompt_tokens + workload.decode_tokens
    ) as model:

        def make_tokens(count: int) -> list[int]:
            return random.integers(model.decoder.architecture.vocab_size, size=count).tolist()

        def generate(prompt: list[int], max_tokens: int) -> flashstream.Answer:
            result = model.generate(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
            result.read()
            return result

        generate((start := make_tokens(workload.depth)) or make_tokens(workload.prompt_tokens), 2)
        prefill = generate(start + make_tokens(workload.prompt_tokens), 1).stats
        decode = generate(start + make_tokens(1), workload.decode_tokens + 1).stats
        if (
            min(prefill.reused_tokens, decode.reused_tokens) < workload.depth - STATE_SLACK
            or decode.decode_missed_bytes > 64 * MIB
        ):
            raise BenchmarkError(f"{store} did not stay in memory")
        return Throughput(prefill.prefill_tok_s, decode.decode_tok_s)


def _convert_gguf(gguf: Path, runner: Runner) -> Path:
    run_command(
        FLASHSTREAM.make_command(
            "convert", gguf, store := runner.work_directory / gguf.stem, "--no-calibrate"
        )
    )
    return store


def _iterate_ggufs(runner: Runner) -> Iterator[Path]:
    settings = runner.settings
    real = (
        runner.get_gguf(model, gguf_type)
        for model in runner.caps
        for gguf_type in settings.gguf_types
    )
    return iter(settings.ggufs) if settings.ggufs else real


def _compare_with_peers(runner: Runner, gguf: Path, workload: Workload) -> Row:
    """Alternate the programs, and take each ratio within a round, to cancel the machine's drift."""
    settings, store = runner.settings, _convert_gguf(gguf, runner)
    peers = list_peers(settings.llama_cpp, settings.ik_llama_cpp)
    programs: dict[str, Callable[[], Throughput]] = {
        peer.name: partial(peer.measure_throughput, gguf, workload) for peer in peers
    }
    programs["FlashStream"] = lambda: Throughput(
        *runner.call_in_subprocess(measure_throughput, store, UNCAPPED, *workload)
    )
    results = {name: list[Throughput]() for name in programs}
    ratios, names = [], list(programs)
    for _ in range(settings.rounds):
        speeds = {name: programs[name]() for name in names}
        for name, sample in speeds.items():
            results[name].append(sample)
        fastest = np.max([sample for name, sample in speeds.items() if name != "FlashStream"], 0)
        ratios.append(np.divide(speeds["FlashStream"], fastest))
        names = [
            name
            for name in names[::-1]
            if max(speeds[name] / fastest) >= MIN_PEER_RATIO or name == "FlashStream"
        ]
    row: Row = {"File": gguf.stem}
    for index, phase in enumerate(("Prefill", "Decode")):
        for name in ("FlashStream", *(peer.name for peer in peers)):
            row[f"{phase}: {name}"] = statistics.median(sample[index] for sample in results[name])
        row[f"{phase}: over the fastest"] = statistics.median(sample[index] for sample in ratios)
    return row | {"Rounds": ", ".join(f"{a:.2f} / {b:.2f}" for a, b in ratios)}


def benchmark_resident(runner: Runner) -> Rows:
    for gguf in _iterate_ggufs(runner):
        yield _compare_with_peers(runner, gguf, SHORT)


def benchmark_deep(runner: Runner) -> Rows:
    for gguf in _iterate_ggufs(runner):
        yield _compare_with_peers(runner, gguf, DEEP)


def time_passes(store: str) -> list[float]:
    """Return the seconds for one token and for a draft, RAM's bandwidth, and the weight bytes."""
    with _load_model(store, 512) as model:
        decoder, times = model.decoder, {1: list[float](), DRAFTED_TOKENS: list[float]()}
        kv, arena = KvCache(decoder.pools), decoder.device.host_memory
        decoder.forward([Span(kv, 0, list(range(1000, 1064)))], 1)
        for _ in range(40):
            for count, seconds in times.items():
                started = time.perf_counter()
                decoder.forward([Span(kv, 64, list(range(2000, 2000 + count)))], count)
                seconds.append(time.perf_counter() - started)
        ram = measure_ram(decoder.device, arena.view(arena.start, model.weight_bytes))
        return [*map(statistics.median, times.values()), float(np.median(ram)), model.weight_bytes]


def benchmark_drafted(runner: Runner) -> Rows:
    store = _convert_gguf(runner.get_gguf("dense", "Q4_K_M"), runner)
    single_s, draft_s, ram, nbytes = runner.call_in_subprocess(time_passes, store, UNCAPPED)
    yield {
        "One token, ms": 1e3 * single_s,
        f"{DRAFTED_TOKENS} tokens, ms": 1e3 * draft_s,
        "Ratio": draft_s / single_s,
        "RAM, GB/s": ram / 1e9,
        "One token's fraction of that": nbytes / single_s / ram,
    }


def time_compilation(store: str) -> float:
    shutil.rmtree(machine.get_kernel_directory(), ignore_errors=True)
    stored, started = StoredModel.open(Path(store)), time.perf_counter()
    load_kernels(stored)
    return time.perf_counter() - started


def benchmark_compilation(runner: Runner) -> Rows:
    for gguf in _iterate_ggufs(runner):
        seconds = runner.call_in_subprocess(time_compilation, _convert_gguf(gguf, runner), UNCAPPED)
        yield {"File": gguf.stem, "Compiling, s": seconds}
