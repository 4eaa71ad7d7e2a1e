"""llama.cpp and ik_llama.cpp with a whole model in RAM, timed by their own benchmark programs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tools.benchmark.processes import Command, run_command
from tools.benchmark.programs import THREADS


class Throughput(NamedTuple):
    prefill: float  # tok/s
    decode: float


class Workload(NamedTuple):
    """Counts of random tokens."""

    prompt_tokens: int
    decode_tokens: int
    depth: int = 0  # already in the KV cache


@dataclass(frozen=True)
class Peer:
    name: str
    bin_directory: Path

    def _run_llama_bench(self, gguf: Path, workload: Workload, *options: object) -> Throughput:
        command: Command = [self.bin_directory / "llama-bench", "-m", gguf, "-t", THREADS, "-r", 1]
        counts = ["-p", workload.prompt_tokens, "-n", workload.decode_tokens]
        tests = json.loads(run_command([*command, *counts, *options, "-o", "json"]).stdout)
        return Throughput(*(test["avg_ts"] for test in tests))

    def measure_throughput(self, gguf: Path, workload: Workload) -> Throughput:
        return self._run_llama_bench(gguf, workload, "-d", workload.depth)


@dataclass(frozen=True)
class IkPeer(Peer):
    is_repacked: bool  # which is faster for some types and instruction sets, and slower for others

    def measure_throughput(self, gguf: Path, workload: Workload) -> Throughput:
        if not workload.depth:
            return self._run_llama_bench(gguf, workload, "-rtr", int(self.is_repacked))
        command = [self.bin_directory / "llama-sweep-bench", "-m", gguf, "-t", THREADS]
        command += [
            "-c",
            workload.depth + workload.prompt_tokens,
            "-ub",
            workload.prompt_tokens,
            "-n",
            workload.decode_tokens,
        ]
        result = run_command([*command, "--output-format", "jsonl", *["-rtr"] * self.is_repacked])
        lines = [
            line
            for line in result.stderr.splitlines() + result.stdout.splitlines()
            if '"n_kv"' in line
        ]
        (deepest, *_) = (row for row in map(json.loads, lines) if row["n_kv"] == workload.depth)
        return Throughput(deepest["speed_pp"], deepest["speed_tg"])


def list_peers(llama_cpp: Path | None, ik_llama_cpp: Path | None) -> list[Peer]:
    peers = [Peer("llama.cpp", llama_cpp / "build/bin")] if llama_cpp else []
    if ik_llama_cpp:
        programs = ik_llama_cpp / "build/bin"
        peers += [IkPeer("ik -rtr", programs, True), IkPeer("ik", programs, False)]
    return peers
