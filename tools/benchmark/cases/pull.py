"""`pull`, beside the slower of fetching alone and converting alone, and beside a baseline's."""

import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from flashstream.store.manifest import WEIGHTS, StorePart, read_manifest
from flashstream.utils.files import get_directory_bytes
from flashstream.utils.sizes import MIB
from tools.benchmark.paced_hub import serve_paced_hub
from tools.benchmark.processes import UNCAPPED, BenchmarkError, evict_page_cache, run_command
from tools.benchmark.programs import FLASHSTREAM, FlashStream
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Runner

_POLL_S = 0.25


class _PullResult(NamedTuple):
    seconds: float
    source_bytes: int
    fetched_bytes: int
    max_working_bytes: int
    part: StorePart


def _time_pull(runner: Runner, program: FlashStream, source: Path, mb_per_s: int) -> _PullResult:
    cache, max_working_bytes = runner.make_scratch_path("pulled"), 0
    with serve_paced_hub(source, mb_per_s * 1e6) as hub, ThreadPoolExecutor(1) as pool:
        evict_page_cache(source)
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        with mock.patch.dict(os.environ, settings, FLASHSTREAM_CACHE=str(cache)):
            started = time.perf_counter()
            pulling = pool.submit(
                lambda: (
                    run_command(program.make_command("pull", "paced/model")),
                    time.perf_counter(),
                )
            )
            while not pulling.done():
                max_working_bytes = max(max_working_bytes, get_directory_bytes(cache / "downloads"))
                time.sleep(_POLL_S)
        seconds = pulling.result()[1] - started
    part = read_manifest(*(cache / "stores").iterdir())[WEIGHTS]
    shutil.rmtree(cache)
    source_bytes = sum(path.stat().st_size for path in hub.files.values())
    return _PullResult(seconds, source_bytes, hub.sent_bytes, max_working_bytes, part)


def _measure_line(
    runner: Runner, source: Path, mb_per_s: int, converting_s: float, content: str
) -> Row:
    """With a baseline, the two programs alternate for `--rounds`, and the times are medians."""
    results, baseline_times = [], []
    for _ in range(runner.settings.rounds if runner.baseline else 1):
        if runner.baseline:
            baseline_times.append(_time_pull(runner, runner.baseline, source, mb_per_s).seconds)
        results.append(result := _time_pull(runner, FLASHSTREAM, source, mb_per_s))
        if result.part.content_hash != content or not result.part.info["verification"]:
            raise BenchmarkError(f"pulling {source.name} gave an unverified or different store")
    seconds = statistics.median(result.seconds for result in results)
    fetching_s = result.source_bytes / 1e6 / mb_per_s
    row: Row = {
        "Line, MB/s": mb_per_s,
        "Fetching alone, s": fetching_s,
        "Converting alone": converting_s,
        "Pull": seconds,
        "Over the slower (target 0.9)": max(fetching_s, converting_s) / seconds,
        "Bytes fetched, over the files'": result.fetched_bytes / result.source_bytes,
        "Most MiB beside the store": max(result.max_working_bytes for result in results) // MIB,
    }
    if baseline_times:
        baseline_s = statistics.median(baseline_times)
        row |= {"Baseline's pull": baseline_s, "Over the baseline's": seconds / baseline_s}
    return row


def benchmark_pull(runner: Runner) -> Rows:
    sources = {model: runner.models.get_checkpoint(model) for model in runner.caps}
    for name, source in (sources | {path.name: path for path in runner.settings.ggufs}).items():
        store = runner.make_scratch_path("converted")
        converting_s = runner.time_command(
            FLASHSTREAM.make_command("convert", source, store), source, UNCAPPED
        )
        content = read_manifest(store)[WEIGHTS].content_hash
        shutil.rmtree(store)
        for mb_per_s in runner.settings.line_rates:
            yield {"Model": name} | _measure_line(runner, source, mb_per_s, converting_s, content)
