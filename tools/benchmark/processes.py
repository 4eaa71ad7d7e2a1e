"""Run a command to completion, optionally with a cold page cache and resource limits."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import CLONE

Command = Sequence[object]  # each argument is passed as its `str`

SLOW_DISK_MB_S = 500  # MB/s, which is a SATA SSD's


class BenchmarkError(Exception):
    """A program failed, or a run violated a condition of its measurement."""


@dataclass(frozen=True)
class Limits:
    mib: int | None = None  # of RAM, with the page cache
    disk_mb_s: int | None = None  # MB/s of reading

    def __str__(self) -> str:
        memory = f"{self.mib} MiB" if self.mib else "uncapped"
        return f"{memory}, disk at {self.disk_mb_s} MB/s" if self.disk_mb_s else memory


UNCAPPED = Limits()


def run_command(command: Command) -> subprocess.CompletedProcess[str]:
    arguments = [str(argument) for argument in command]
    result = subprocess.run(
        arguments,
        cwd=CLONE,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        raise BenchmarkError(
            f"{shlex.join(arguments)[:500]} failed ({result.returncode}):\n{result.stderr[-2000:]}"
        )
    return result


def evict_page_cache(path: Path) -> None:
    """Drop a file, or every file in a directory, from the page cache."""
    for file_path in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file_path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_limiter_prefix(limits: Limits, model: Path, limiter: Path | None) -> Command:
    """Return the arguments that run a command within `limits`, on the disk that holds `model`."""
    if not limits.mib:
        return []
    if limiter:
        disk = ["--disk", limits.disk_mb_s] if limits.disk_mb_s else []
        return [limiter, "--cold", model, *disk, limits.mib]
    rules = [f"MemoryMax={limits.mib}M", "MemorySwapMax=0"]
    if limits.disk_mb_s:
        rules.append(f"IOReadBandwidthMax={model} {limits.disk_mb_s}M")
    return ["systemd-run", "--scope", "--quiet", *(f"--property={rule}" for rule in rules)]
