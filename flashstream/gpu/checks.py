"""Run a check of the GPU in a subprocess, and cache its result.

So a check that fails cannot crash this process, or leave CUDA's libraries in its memory.
"""

import json
import math
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from flashstream.kernels.cpu.runtime.library import compute_fingerprint
from flashstream.store.manifest import compute_digest
from flashstream.systems import machine
from flashstream.systems.hardware import Gpu
from flashstream.utils.cache_files import read_cache_file, write_cache_file
from flashstream.utils.sizes import MIB, format_size

COMMAND = [sys.executable, "-P", "-m", "flashstream.gpu.worker"]
TIMEOUT_S, RETRY_INTERVAL_S, POLL_INTERVAL_S = 900, 3600, 0.05
POLL_MARGIN_BYTES = 32 * MIB  # what a check may allocate between two polls
CONTENTION_PATTERN = "out of memory|MemoryError|UNAVAILABLE|cannot pin"
ENVIRONMENT_PREFIXES = ("CUDA_", "TRITON_", "LD_LIBRARY_PATH")


class CheckResult(NamedTuple):
    value: Any  # as JSON
    error_message: str = ""
    ttl_s: float = math.inf  # how long the result is valid, unless the environment changes

    @classmethod
    def from_failure(cls, reason: str) -> "CheckResult":
        """Retry at the next run after contention for memory or the GPU, and else in an hour."""
        return cls(None, reason, 0 if re.search(CONTENTION_PATTERN, reason) else RETRY_INTERVAL_S)


def _get_file_version(path: str | None) -> object:
    """Return a value that changes when `path` is created, replaced or removed."""
    if not (path and os.path.exists(path)):
        return None
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def find_module_path(name: str) -> str | None:
    """Look by module, as Triton is also published as pytorch-triton and under other names."""
    with suppress(ImportError, ValueError):  # if its parent package is missing
        return spec.origin if (spec := find_spec(name)) else None
    return None


def describe_environment(gpus: list[Gpu]) -> str:
    """Hash everything but the store and the options that a result depends on."""
    modules = map(find_module_path, ("cuda.bindings", "triton"))
    sources = map(str, sorted(Path(__file__).parent.glob("*.py")))
    variables = {n: value for n, value in os.environ.items() if n.startswith(ENVIRONMENT_PREFIXES)}
    versions = [_get_file_version(path) for path in (*modules, *sources)]
    kernels = [compute_fingerprint("cuda"), compute_fingerprint("cpu")]
    return compute_digest([[(gpu.uuid, gpu.driver) for gpu in gpus], variables, versions, kernels])


def _load_result(path: Path) -> CheckResult | None:
    if not (data := read_cache_file(path)):
        return None
    saved_time, fields = json.loads(data)
    result = CheckResult(*fields)
    return result if abs(time.time() - saved_time) < result.ttl_s else None  # clocks get set back


def get_cached_result(key: object, compute: Callable[[], CheckResult], retry: bool) -> CheckResult:
    """Return the result under `key`, or else compute it. With `retry`, ignore a cached failure."""
    path = machine.get_kernel_directory() / f"gpu-{compute_digest(key)}.result"
    result = _load_result(path)
    if result is None or (retry and result.error_message):
        result = compute()
        with suppress(OSError):  # the next run then repeats the check
            write_cache_file(path, json.dumps([time.time(), result]).encode())
    return result


def measure_resident_bytes() -> int:
    """Return this process's RSS, after releasing its freed memory."""
    machine.release_startup_memory()
    return psutil.Process().memory_info().rss


def _list_process_tree(process: psutil.Popen) -> list[psutil.Process]:
    """Return `process` and its descendants, such as compilers."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _sum_resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def _supervise_child(child: psutil.Popen, max_bytes: int) -> str | None:
    """Wait for `child`. If it exceeds `max_bytes` or the timeout, kill it and return the reason."""
    deadline = time.monotonic() + TIMEOUT_S
    try:
        while child.poll() is None:
            if _sum_resident_bytes(_list_process_tree(child)) > max_bytes - POLL_MARGIN_BYTES:
                return f"it ran out of memory in the {format_size(max_bytes)} left in the budget"
            if time.monotonic() > deadline:
                return f"it took over {TIMEOUT_S} s"
            time.sleep(POLL_INTERVAL_S)
        return None
    finally:
        for process in _list_process_tree(child) if child.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()


def run_check(check: Callable[[], Any], max_bytes: int) -> CheckResult:
    """Call the picklable `check` in a subprocess, within `max_bytes` of RAM."""
    with tempfile.TemporaryDirectory(prefix="flashstream-") as directory:
        input_path, output_path, log_path = map(Path(directory).joinpath, ("in", "out", "err"))
        input_path.write_bytes(pickle.dumps(check))
        with (
            input_path.open("rb") as stdin,
            output_path.open("w") as stdout,
            log_path.open("w") as stderr,
        ):
            child = psutil.Popen(COMMAND, stdin=stdin, stdout=stdout, stderr=stderr)
        if reason := _supervise_child(child, max_bytes):
            return CheckResult.from_failure(reason)
        if not child.returncode:
            return CheckResult(*json.loads(output_path.read_bytes().splitlines()[-1]))
        if child.returncode == -9:
            return CheckResult.from_failure("it was killed, probably for being out of memory")
        lines = log_path.read_text(errors="replace").strip().splitlines()
        return CheckResult.from_failure(lines[-1] if lines else f"exit code {child.returncode}")
