"""Simulate a slower disk by delaying the completions of a fast one.

A cgroup's throttle is a token bucket, which accumulates idle time and so hides poor overlap. Here
transfers are serialised, idle time is lost, and each request has a latency.

    with pace_disks() as (disk,), flashstream.load(store, memory) as model:
        disk.bytes_per_s = 650e6
"""

import base64
import hashlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

from flashstream.kernels.cpu.runtime.library import KernelLibrary, compute_fingerprint
from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION, DriveFunctions
from flashstream.kernels.records import get_function_address
from flashstream.store.arena import Arena
from flashstream.store.uncached.base import UncachedFile
from flashstream.streaming import drives
from flashstream.streaming.drives.base import FileDrive
from flashstream.streaming.reader import TableReader, TableSource
from flashstream.systems import machine
from flashstream.systems.posix import libc
from flashstream.utils.cache_files import read_cache_file, write_cache_file
from tools.benchmark.pacing_records import DISK_RECORD, PACED_DRIVE_RECORD, SUBMIT_NS
from tools.benchmark.preloaded_drive import PreloadedDrive, copy_table

_DIRECTORY = Path(__file__).parent


class PacedDisk:
    """One simulated device, which all the drives that read its files share."""

    def __init__(self) -> None:
        self.record = np.zeros((), DISK_RECORD)

    @property
    def bytes_per_s(self) -> float | None:
        """The rate of the requests submitted from now on. With None, they are not delayed."""
        return int(self.record["bytes_per_s"]) or None

    @bytes_per_s.setter
    def bytes_per_s(self, rate: float | None) -> None:
        self.record["bytes_per_s"] = rate or 0

    @property
    def busy_s(self) -> float:
        """The total transfer time of the paced requests, including those in flight."""
        return int(self.record["busy_ns"]) / 1e9

    @property
    def read_bytes(self) -> int:
        return int(self.record["read_bytes"])


class PacedDrive:
    """A `Drive` that reads through `drive`, at the pace of each file's item in `disks`."""

    def __init__(
        self, kernels: KernelLibrary, drive: FileDrive | PreloadedDrive, disks: Sequence[PacedDisk]
    ) -> None:
        self._drive, self._disks = drive, disks
        self.description, self.describe_error = drive.description, drive.describe_error
        self._arrays = {
            "disks": np.array([disk.record.ctypes.data for disk in disks], np.int64),
            "deadlines": np.zeros(MAX_REQUESTS, np.int64),
            "arrived": np.zeros(MAX_REQUESTS, READ_COMPLETION),
        }
        fields = {name: array.ctypes.data for name, array in self._arrays.items()}
        fields |= {
            name: get_function_address(libc[name]) for name in ("clock_gettime", "nanosleep")
        }
        self._context = np.zeros((), PACED_DRIVE_RECORD)
        for name, value in (fields | drive.functions._asdict()).items():
            self._context[name] = value
        self._context["clock_id"] = time.CLOCK_MONOTONIC
        context = self._context.ctypes.data
        self.functions = DriveFunctions(kernels["submit_paced"], kernels["reap_paced"], context)

    def cancel(self) -> None:
        self._drive.cancel()
        self._context["arrived_count"] = self._context["in_flight_count"] = 0

    def close(self) -> None:
        self.cancel()
        self._drive.close()


def _load_object_file() -> bytes:
    """Return `pacing_kernels`, compiled in a subprocess so that this one never imports Numba."""
    sources = b"".join(path.read_bytes() for path in sorted(_DIRECTORY.glob("pacing_*.py")))
    name = f"pacing-{hashlib.sha256(sources).hexdigest()[:16]}.o"
    path = machine.get_kernel_directory() / compute_fingerprint("cpu") / name
    if not (code := read_cache_file(path)):
        command = [sys.executable, "-m", "tools.benchmark.pacing_kernels"]
        code = base64.b64decode(subprocess.check_output(command, cwd=_DIRECTORY.parents[1]))
        write_cache_file(path, code)
    return code


def _convert_to_ticks(reader: TableReader, nanoseconds: int) -> int:
    start_time, (start_tick, _) = time.perf_counter_ns(), reader._device.get_ticks()
    time.sleep(0.01)
    tick_count = reader._device.get_ticks()[0] - start_tick
    return nanoseconds * tick_count // (time.perf_counter_ns() - start_time)


@contextmanager
def pace_disks(
    mirrors: Sequence[Path] = (), preloads_experts: bool = False
) -> Iterator[list[PacedDisk]]:
    """Yield the store's disk, and one for each directory in `mirrors`.

    They pace every read of the models that are loaded in this context, from when a rate is set.
    With `preloads_experts`, experts come from a `PreloadedDrive`, outside the budget.
    """
    code, disks = _load_object_file(), [PacedDisk() for _ in range(1 + len(mirrors))]
    copies: list[tuple[TableSource, Arena]] = []

    def find_disk(file: UncachedFile) -> PacedDisk:
        pairs = zip(mirrors, disks[1:], strict=True)
        matches = (disk for root, disk in pairs if file.path.is_relative_to(Path(root).resolve()))
        return next(matches, disks[0])

    def open_paced(
        drive_class: Callable[..., FileDrive], kernels: KernelLibrary, files: Sequence[UncachedFile]
    ) -> PacedDrive:
        if not kernels.find_symbol("submit_paced"):
            kernels._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            kernels._engine.finalize_object()
        return PacedDrive(kernels, drive_class(kernels, files), [*map(find_disk, files)])

    def open_preloaded(
        reader: TableReader, kernels: KernelLibrary, paths: Sequence[Path]
    ) -> PacedDrive:
        if not copies:  # a mirror has the same tables
            sources = {source.shard.path: source for source in reader.sources.values()}
            copies.extend((sources[path], copy_table(reader, sources[path])) for path in paths)
        assert len(paths) == len(copies)
        drive = PreloadedDrive(kernels, copies, _convert_to_ticks(reader, SUBMIT_NS))
        return PacedDrive(kernels, drive, [find_disk(reader.disk.files[path]) for path in paths])

    with ExitStack() as patches:
        if preloads_experts:
            patches.enter_context(mock.patch.object(TableReader, "open_drive", open_preloaded))
            # The slots stay unused, and the machine may lack the RAM for them.
            patches.enter_context(mock.patch.object(Arena, "populate"))
        for name in ("AioDrive", "ThreadDrive"):
            opener = partial(open_paced, getattr(drives, name))
            patches.enter_context(mock.patch.object(drives, name, opener))
        yield disks
