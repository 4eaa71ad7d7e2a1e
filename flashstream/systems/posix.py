"""Functions that Linux and macOS share."""

import ctypes
import mmap
import os
import sys

libc = ctypes.CDLL(None, use_errno=True)
_MAP_FIXED = 0x10  # not defined by Python's mmap
_OPEN_MAX = 10_240  # macOS may refuse a higher limit


def allocate_pages(nbytes: int) -> memoryview:
    """Map `nbytes` of private zero pages, which use no RAM until they are written."""
    return memoryview(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))


def discard_pages(address: int, nbytes: int) -> bool:
    """Release page-aligned memory by mapping new pages over it. Return whether that succeeded.

    On macOS, `madvise` would keep the pages resident until there is memory pressure.
    """
    remap = libc["mmap"]
    remap.restype = ctypes.c_void_p
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    region = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    return remap(*region, protection, flags, -1, ctypes.c_int64(0)) == address


def raise_open_file_limit(count: int) -> None:
    """Allow `count` more open files. macOS defaults to 256, and a store has one file per table."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = len(os.listdir("/dev/fd")) + count + 256
    max_limit = min(hard % 2**63, _OPEN_MAX if sys.platform == "darwin" else required_limit)
    if 0 <= soft < min(required_limit, max_limit):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(required_limit, max_limit), hard))
