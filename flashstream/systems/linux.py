"""Linux, where a container's limits apply as well as the machine's."""

import ctypes
import functools
import math
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from flashstream.systems.cores import CoreCounts
from flashstream.systems.posix import allocate_pages as allocate_pages
from flashstream.systems.posix import discard_pages as discard_pages
from flashstream.systems.posix import libc
from flashstream.systems.posix import raise_open_file_limit as raise_open_file_limit

ROOT = Path("/")
_MADV_WIPEONFORK = 18  # not defined by Python's mmap
_FULL_CAPACITY = 1024  # the scheduler's capacity of the fastest core
_AT_HWCAP, _AT_HWCAP2 = 16, 26  # entries of the auxiliary vector
_ARM_FEATURE_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups for `controller`, and their ancestors, in versions 1 and 2."""
    listing = ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(cgroup_path.lstrip("/"))
            for ancestor in (path, *path.parents):
                yield ROOT / "sys/fs/cgroup" / controllers / ancestor


def _read_words(directory: Path, *names: str) -> list[str]:
    paths = (directory / name for name in names)
    return [word for path in paths if path.exists() for word in path.read_text().split()]


def _get_reclaimable_zfs_bytes() -> int:
    """The kernel counts ZFS's cache (the ARC) as used, though it shrinks to `c_min` on demand."""
    words = _read_words(ROOT / "proc/spl/kstat/zfs", "arcstats")
    values = dict(zip(words, words[2:], strict=False))  # each row is a name, a type and a value
    return max(int(values.get("size", 0)) - int(values.get("c_min", 0)), 0)


def get_available_memory() -> int:
    """Count the page cache as available, since it can be reclaimed."""
    import psutil  # imported lazily, to keep the matcher process small

    available_bytes = psutil.virtual_memory().available + _get_reclaimable_zfs_bytes()
    for directory in _iter_cgroups("memory"):
        limits = _read_words(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
        words = _read_words(directory, "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        usage_words = _read_words(directory, "memory.current", "memory.usage_in_bytes")
        used_bytes = sum(map(int, usage_words))
        for kind in ("active_file", "inactive_file"):
            used_bytes -= stat.get(f"total_{kind}", stat.get(kind, 0))
        headrooms = [int(limit) - used_bytes for limit in limits if limit != "max"]
        available_bytes = min([available_bytes, *headrooms])
    return max(available_bytes, 0)


def get_peak_memory() -> int:
    """Return the peak resident size. getrusage would include the parent's from before exec."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def limit_process_memory(nbytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (nbytes, nbytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def advise_for_weights(address: int, nbytes: int) -> None:
    """Request huge pages, without which direct reads cost four times the CPU time.

    Also wipe the range on fork: a child's copy would double the memory, and could receive the
    parent's reads.
    """
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):  # a kernel may be built without either
        libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


def release_free_heap() -> None:
    """Trim the heap, since glibc retains most freed memory for later allocations."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


@functools.cache
def _find_clean_llvm_pages() -> list[range]:
    """Return LLVM's unmodified address ranges, which are reloaded from its file on demand."""
    import psutil

    return [
        range(*(int(address, 16) for address in region.addr.split("-")))
        for region in psutil.Process().memory_maps(grouped=False)
        if "libllvmlite" in region.path
        and "w" not in region.perms
        and not (region.anonymous or region.swap)
    ]


def release_llvm_pages() -> None:
    for pages in _find_clean_llvm_pages() if "llvmlite.binding" in sys.modules else ():
        libc.madvise(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), mmap.MADV_DONTNEED)


def _read_cpu_list(directory: Path, name: str) -> frozenset[int]:
    """Parse a CPU list such as 0-3,8."""
    spans = (span.split("-") for word in _read_words(directory, name) for span in word.split(","))
    return frozenset(cpu for bounds in spans for cpu in range(int(bounds[0]), int(bounds[-1]) + 1))


def count_cores() -> CoreCounts:
    """Count physical cores. Intel lists its E-cores, and ARM reports each core's capacity."""
    devices = ROOT / "sys/devices"
    e_cores = _read_cpu_list(devices / "cpu_atom", "cpus")
    e_cores |= _read_cpu_list(devices / "cpu_lowpower", "cpus")
    capacities: dict[frozenset[int], float] = {}
    for cpu in os.sched_getaffinity(0):
        directory = devices / f"system/cpu/cpu{cpu}"
        core = _read_cpu_list(directory / "topology", "thread_siblings_list") | {cpu}
        if e_cores:
            capacities[core] = _FULL_CAPACITY / (2 if cpu in e_cores else 1)
        else:
            capacity_words = _read_words(directory, "cpu_capacity")
            capacities[core] = max(map(int, capacity_words), default=_FULL_CAPACITY)
    return CoreCounts.from_capacities(capacities.values())


def get_cpu_quota() -> float:
    """Return the container's CPU time limit, in cores."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    quotas = (_read_words(directory, *names) for directory in _iter_cgroups("cpu"))
    limits = (int(quota[0]) / int(quota[1]) for quota in quotas if quota and quota[0].isdigit())
    return min(limits, default=math.inf)


def list_arm_features() -> list[str]:
    """Return LLVM's names for the dot product extensions of every core. LLVM detects neither."""
    if platform.machine() != "aarch64":
        return []
    bits = _ARM_FEATURE_BITS.items()
    return [name for name, (entry, bit) in bits if libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1]
