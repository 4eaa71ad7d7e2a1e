"""macOS. The metrics match Activity Monitor's."""

import ctypes
import math
import mmap
import os
import threading
import time

from flashstream.systems.cores import CoreCounts
from flashstream.systems.posix import allocate_pages as allocate_pages
from flashstream.systems.posix import discard_pages as discard_pages
from flashstream.systems.posix import libc
from flashstream.systems.posix import raise_open_file_limit as raise_open_file_limit

_RUSAGE_INFO_V4, _RUSAGE_WORDS = 4, 37  # 64-bit words in that structure
_PHYS_FOOTPRINT, _LIFETIME_MAX_PHYS_FOOTPRINT = 9, 30  # word indices
_POLL_INTERVAL_S = 0.02


def _read_sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(64)
    size = ctypes.pointer(ctypes.c_size_t(len(value)))
    if libc.sysctlbyname(name.encode(), value, size, None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), f"sysctl {name} failed")
    return value.raw[: size.contents.value]


def _read_sysctl_integer(name: str) -> int:
    return int.from_bytes(_read_sysctl(name), "little")


def get_available_memory() -> int:
    """Count free pages and "Cached Files". Programs' inactive pages would have to be compressed."""
    kinds = "free", "pageable_external", "purgeable"
    return sum(_read_sysctl_integer(f"vm.page_{kind}_count") for kind in kinds) * mmap.PAGESIZE


def _read_rusage(word_index: int) -> int:
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    if libc.proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, usage):
        raise OSError(ctypes.get_errno(), "proc_pid_rusage failed")
    return usage[word_index]


def get_peak_memory() -> int:
    """Return the peak footprint, which includes compressed pages, unlike the resident size."""
    return _read_rusage(_LIFETIME_MAX_PHYS_FOOTPRINT)


def limit_process_memory(nbytes: int) -> None:
    """Exit from a polling thread above `nbytes`, since no resource limit bounds the footprint."""

    def poll_footprint() -> None:
        while _read_rusage(_PHYS_FOOTPRINT) <= nbytes:
            time.sleep(_POLL_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=poll_footprint, daemon=True).start()


def advise_for_weights(address: int, nbytes: int) -> None:
    """Do nothing: Apple's CPUs have only one page size."""


def release_free_heap() -> None:
    libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))  # all zones, as much as possible


def release_llvm_pages() -> None:
    """Do nothing: a library's clean pages do not count toward the footprint."""


def count_cores() -> CoreCounts:
    """Classify each level by name, since the second of two is not always the efficiency cores."""
    levels = [f"hw.perflevel{level}" for level in range(_read_sysctl_integer("hw.nperflevels"))]
    efficiency_levels = (
        level for level in levels if _read_sysctl(f"{level}.name").startswith(b"Efficiency")
    )
    efficiency = sum(_read_sysctl_integer(f"{level}.physicalcpu") for level in efficiency_levels)
    return CoreCounts(_read_sysctl_integer("hw.physicalcpu") - efficiency, efficiency)


def get_cpu_quota() -> float:
    return math.inf


def list_arm_features() -> list[str]:
    """Every Apple core has "dotprod". "i8mm" is left out: the M1 lacks it, and it is slow."""
    return ["dotprod"]
