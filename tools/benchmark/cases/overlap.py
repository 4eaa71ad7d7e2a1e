"""How much of its limit streaming reaches, on disks paced to a laptop's balance.

The *balance* is a token's reading time on one drive over its computing time with everything in RAM.
The *limit* is the lower of the resident speed and the drives' rate over the bytes read.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flashstream.measure.bandwidth import measure_disk
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import CRC_BYTES
from flashstream.store.mirror import Mirror
from flashstream.store.roles import TableRole
from flashstream.store.shard import Shard
from tools.benchmark.cases import overlap_runs as runs
from tools.benchmark.models import MEMORY_CAPS_MIB, QUARTER_MIB
from tools.benchmark.processes import UNCAPPED, BenchmarkError, Limits
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import PROMPTS, Result, Runner

BALANCES, MIRROR_BALANCE = (1, 2), 4
BALANCE_TOLERANCE = 0.1  # beyond it, a run is repeated once at the pace of its own bytes
TURN_TOKEN_COUNTS = (20, 100, 400)


def _link_mirror(store: Path, directory: Path) -> None:
    """Fill a mirror with symbolic links to the experts' shards, which takes no disk space."""
    stored, mirror = StoredModel.open(store), Mirror(directory, store)
    mirror.root.mkdir(parents=True)
    for table in stored.get_tables(TableRole.EXPERTS):
        shard = Shard(store, entry := stored.entries[table.key])
        chunks_path, checksums_path = mirror.get_paths(entry)
        chunks_path.symlink_to(shard.path)
        checksums_path.write_bytes(_read_checksums(shard))


def _read_checksums(shard: Shard) -> bytes:
    checksums = bytearray()
    with shard.path.open("rb", buffering=0) as file:
        for end in range(shard.chunk_bytes, shard.table.nbytes + 1, shard.chunk_bytes):
            file.seek(end - CRC_BYTES)
            checksums += file.read(CRC_BYTES)
    return bytes(checksums)


@dataclass(frozen=True)
class _Experiment:
    """Each measurement is a new process, so its caches start empty."""

    runner: Runner
    store: Path
    mib: int
    prompt: str
    turn_token_counts: Sequence[int] = ()
    has_mirror_rows: bool = False

    def measure_resident(self) -> Result:
        arguments = self.prompt, self.runner.settings.tokens, self.turn_token_counts
        return self.runner.call_in_subprocess(runs.run_resident, self.store, UNCAPPED, *arguments)

    def _run_streamed(self, function: Callable, *arguments: object) -> Any:
        is_preloaded = self.runner.settings.preload_experts
        limits = UNCAPPED if is_preloaded else Limits(self.mib)
        arguments = self.mib, is_preloaded, self.prompt, *arguments
        return self.runner.call_in_subprocess(function, self.store, limits, *arguments)

    def measure_decode(self, bytes_per_s: float | None, mirrors: Sequence[Path] = ()) -> Result:
        token_count = self.runner.settings.tokens
        return self._run_streamed(runs.run_decode, token_count, bytes_per_s, mirrors)

    def measure_turns(self, bytes_per_s: float) -> list[Result]:
        return self._run_streamed(runs.run_turns, self.turn_token_counts, bytes_per_s)

    def measure_at_balance(self, read_s: float, expected_bytes: float) -> Result:
        """Pace the disk so that a token's reads take `read_s`. Prefetching varies with the pace."""
        result = self.measure_decode(expected_bytes / read_s)
        if abs(result["read_bytes"] / expected_bytes - 1) > BALANCE_TOLERANCE:
            return self.measure_decode(result["read_bytes"] / read_s)
        return result


def _make_decode_row(label: str, result: Result, resident_s: float, disk_rate: float) -> Row:
    """The machine's disk serves every paced drive, so `disk_rate` bounds their total."""
    drive_count, pace = result["drive_count"], result["bytes_per_s"]
    rate = min(pace or disk_rate, disk_rate / drive_count)
    if pace and pace > rate:
        label += f"; the machine's disk is slower than that pace, {pace / 1e6:,.0f} MB/s"
    read_s = result["read_bytes"] / rate
    return {
        "Disk": label,
        "MB/s": rate / 1e6,
        "Balance": read_s / resident_s,
        "tok/s": 1 / result["token_s"],
        "Over resident": resident_s / result["token_s"],
        "Share of the limit": max(resident_s, read_s / drive_count) / result["token_s"],
        "MB read a token": round(result["read_bytes"] / 1e6),
        "Disk busy": result["busy_fraction"] if pace == rate else None,
        "Waiting, ms": 1e3 * result["waited_s"],
        "On one thread, ms": 1e3 * result["one_thread_s"],
        "Taken by the hypervisor, ms": 1e3 * result["steal_s"],
    }


def _make_turn_row(turn: Result, resident_turns: Sequence[Result], bytes_per_s: float) -> Row:
    read_s = turn["read_bytes"] / bytes_per_s
    compute_s = statistics.mean(resident["first_token_s"] for resident in resident_turns)
    return {
        "Follow-up tokens": turn["token_count"],
        "MB/s": bytes_per_s / 1e6,
        "MB read": round(turn["read_bytes"] / 1e6),
        "Reading, s": read_s,
        "Computing, s": compute_s,
        "First token, s": turn["first_token_s"],
        "Over the larger": turn["first_token_s"] / max(read_s, compute_s),
    }


def _require_same_tokens(results: Sequence[Result]) -> None:
    if any(result["token_ids"] != results[0]["token_ids"] for result in results):
        raise BenchmarkError("the budget or the disk's speed changed an answer")


def _run_experiment(experiment: _Experiment) -> Rows:
    """The machine drifts, so resident times are the means of a first and a last process."""
    is_preloaded = experiment.runner.settings.preload_experts
    disk_rate = math.inf if is_preloaded else measure_disk(experiment.store)[-1].bytes_per_s
    before = experiment.measure_resident()
    token_s, previous = before["token_s"], experiment.measure_decode(None)
    decodes = {"instant" if is_preloaded else "the machine's": previous}
    for balance in (*BALANCES, *[MIRROR_BALANCE] * experiment.has_mirror_rows):
        previous = experiment.measure_at_balance(balance * token_s, previous["read_bytes"])
        decodes[f"paced for a balance of {balance}"] = previous
    if experiment.has_mirror_rows:
        _link_mirror(experiment.store, directory := experiment.runner.make_scratch_path("mirror"))
        mirrored = experiment.measure_decode(previous["bytes_per_s"], [directory])
        decodes["two of those; the mirror is links to the store"] = mirrored
    turn_rate = decodes[f"paced for a balance of {BALANCES[0]}"]["bytes_per_s"]
    turns = experiment.measure_turns(turn_rate) if experiment.turn_token_counts else []
    after = experiment.measure_resident()

    _require_same_tokens([before, *decodes.values(), after])
    yield {
        "Model": f"{experiment.store.name}, {experiment.mib} MiB",
        "Resident tok/s before": 1 / before["token_s"],
        "After": 1 / after["token_s"],
    }
    resident_s = statistics.mean([before["token_s"], after["token_s"]])
    for label, result in decodes.items():
        yield _make_decode_row(label, result, resident_s, disk_rate)
    if experiment.has_mirror_rows:
        yield {"Two drives over one": previous["token_s"] / mirrored["token_s"]}
    for turn, *resident_turns in zip(turns, before["turns"], after["turns"], strict=True):
        _require_same_tokens([turn, *resident_turns])
        yield _make_turn_row(turn, resident_turns, min(turn_rate, disk_rate))


def benchmark_moe(runner: Runner) -> Rows:
    store, (prompt,) = runner.models.get_store("moe"), runner.get_chat_prompts("moe", 1)
    mib = MEMORY_CAPS_MIB["moe"]
    return _run_experiment(
        _Experiment(runner, store, mib, prompt, TURN_TOKEN_COUNTS, has_mirror_rows=True)
    )


def benchmark_30b(runner: Runner) -> Rows:
    store = runner.models.get_synthetic_store("30b")
    return _run_experiment(
        _Experiment(runner, store, QUARTER_MIB, PROMPTS[0], TURN_TOKEN_COUNTS, has_mirror_rows=True)
    )


def benchmark_wide(runner: Runner) -> Rows:
    store = runner.models.get_synthetic_store("wide")
    return _run_experiment(_Experiment(runner, store, QUARTER_MIB, PROMPTS[0]))


def benchmark_overlap(runner: Runner) -> Rows:
    for benchmark in (benchmark_30b, benchmark_wide, benchmark_moe):
        yield from benchmark(runner)
