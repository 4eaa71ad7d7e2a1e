"""Windows. The metrics match Task Manager's."""

import ctypes
import math
import struct
import weakref
from collections.abc import Iterator
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID

from flashstream.systems.cores import CoreCounts
from flashstream.systems.win32 import bind_kernel32, check_result

_MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
_PAGE_READWRITE = 4
_RELATION_PROCESSOR_CORE = 0
_JOB_EXTENDED_LIMITS, _JOB_LIMIT_PROCESS_MEMORY = 9, 0x100
_JOB_LIMITS = struct.Struct("<16xI92xQ24x")  # limit flags, and the process memory limit
_MEMORY_STATUS = struct.Struct("<I12xQ8xQ24x")  # its size, available RAM, and available commit
_CORE = struct.Struct("<4xIxB22xQH")  # its size, efficiency class, and the mask and group of CPUs

_virtual_alloc = bind_kernel32("VirtualAlloc", LPVOID, LPVOID, c_size_t, DWORD, DWORD)
_virtual_free = bind_kernel32("VirtualFree", BOOL, LPVOID, c_size_t, DWORD)


def get_available_memory() -> int:
    """Also apply the commit limit: Windows never overcommits RAM and the page file."""
    status = ctypes.create_string_buffer(_MEMORY_STATUS.pack(_MEMORY_STATUS.size, 0, 0))
    check_result(bind_kernel32("GlobalMemoryStatusEx", BOOL, LPVOID)(status))
    _, ram, commit = _MEMORY_STATUS.unpack_from(status)
    return min(ram, commit)


def get_peak_memory() -> int:
    """Return the peak working set."""
    import psutil  # imported lazily, to keep the matcher process small

    return psutil.Process().memory_info().peak_wset


def limit_process_memory(nbytes: int) -> None:
    job = check_result(bind_kernel32("CreateJobObjectW", HANDLE, LPVOID, LPVOID)(None, None))
    limits = _JOB_LIMITS.pack(_JOB_LIMIT_PROCESS_MEMORY, nbytes)
    set_limits = bind_kernel32("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
    check_result(set_limits(job, _JOB_EXTENDED_LIMITS, limits, len(limits)))
    process = bind_kernel32("GetCurrentProcess", HANDLE)()
    check_result(bind_kernel32("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)(job, process))


def allocate_pages(nbytes: int) -> memoryview:
    """Use VirtualAlloc. Python's mmap creates a section, which cannot be decommitted in part."""
    address = _virtual_alloc(None, nbytes, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE)
    if not address:
        raise MemoryError(
            f"Windows cannot commit {nbytes >> 20:,} MiB; give a smaller budget, close other "
            "programs, or enlarge the page file"
        )
    pages = (ctypes.c_ubyte * nbytes).from_address(address)
    # At exit, threads may still be using it.
    weakref.finalize(pages, _virtual_free, address, 0, _MEM_RELEASE).atexit = False
    return memoryview(pages).cast("B")


def discard_pages(address: int, nbytes: int) -> bool:
    """Decommit and recommit the range, which then uses no RAM until it is written."""
    freed = _virtual_free(address, nbytes, _MEM_DECOMMIT)
    return bool(freed and _virtual_alloc(address, nbytes, _MEM_COMMIT, _PAGE_READWRITE))


def advise_for_weights(address: int, nbytes: int) -> None:
    """Do nothing: large pages need a privilege that users do not have."""


def release_free_heap() -> None:
    heap = bind_kernel32("GetProcessHeap", HANDLE)()
    bind_kernel32("HeapCompact", c_size_t, HANDLE, DWORD)(heap, 0)


def release_llvm_pages() -> None:
    """Do nothing: the pages stay resident, and the planner counts them."""


def raise_open_file_limit(count: int) -> None:
    """Do nothing: the default limit is 8,192."""


def _read_core_records() -> bytes:
    get_information = bind_kernel32("GetLogicalProcessorInformationEx", BOOL, DWORD, LPVOID, LPVOID)
    size = DWORD(0)
    get_information(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))  # fails, and sets size
    records = ctypes.create_string_buffer(size.value)
    check_result(get_information(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)))
    return records.raw


def _iter_efficiency_classes(records: bytes, allowed_cpus: int) -> Iterator[int]:
    """Yield the class of each allowed core. `allowed_cpus` masks only the first 64 CPUs."""
    start = 0
    while start < len(records):
        size, efficiency_class, cpus, group = _CORE.unpack_from(records, start)
        if group or cpus & allowed_cpus or not allowed_cpus:
            yield efficiency_class
        start += size


def count_cores() -> CoreCounts:
    """A higher class is faster. If there are several, the lowest is the efficiency cores."""
    import psutil

    allowed_cpus = sum(1 << cpu for cpu in psutil.Process().cpu_affinity())
    classes = list(_iter_efficiency_classes(_read_core_records(), allowed_cpus))
    efficiency = classes.count(min(classes)) if len(set(classes)) > 1 else 0
    return CoreCounts(len(classes) - efficiency, efficiency)


def get_cpu_quota() -> float:
    return math.inf


def list_arm_features() -> list[str]:
    """Return none, as only an x86-64 Python has every dependency."""
    return []
