"""Files opened for uncached reads on Linux and macOS."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from pathlib import Path

from flashstream.store.layouts import PAGE
from flashstream.store.uncached.base import UncachedFile
from flashstream.systems.posix import libc

_AT_EMPTY_PATH, _STATX_DIOALIGN = 0x1000, 0x2000
_STATX = struct.Struct("<I148xII96x")  # which fields are set; the alignments in memory and on disk
_F_RDAHEAD, _F_NOCACHE = 45, 48  # macOS's


def get_reported_alignment(descriptor: int) -> int | None:
    """Return the direct I/O alignment: 0 if it is unsupported, and None if unreported."""
    status = ctypes.create_string_buffer(_STATX.size)
    statx = getattr(libc, "statx", None)  # musl has it only since 1.2.5
    if not statx or statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, status):
        return None
    fields, *alignments = _STATX.unpack(status)
    return max(alignments) if fields & _STATX_DIOALIGN else None


class LinuxFile(UncachedFile):
    """A filesystem that reports no alignment may silently cache a direct read.

    btrfs does so if the read is not aligned to its blocks, if two iovecs start at one address, or
    if the data is compressed. So such a file is read in full pages, one iovec at a time, and any
    pages that it leaves in the cache are dropped.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        reported = get_reported_alignment(self.descriptor)
        self.alignment = reported or max(PAGE, mmap.PAGESIZE)
        self.can_scatter = bool(reported)
        self.is_direct = reported != 0 and self._enable_direct_io()
        self.may_cache = not (reported and self.is_direct)
        if self.may_cache:
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead

    def _enable_direct_io(self) -> bool:
        """Return False if the filesystem rejects O_DIRECT, either at once or at the first read."""
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            os.preadv(self.descriptor, [mmap.mmap(-1, self.alignment)], 0)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                return True  # a disk error, which a later read will report
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, 0)
            return False
        return True


class MacFile(UncachedFile):
    """macOS reads directly into memory that is aligned to the disk's blocks, 4 KiB at most.

    That holds with 16 KiB pages too. A misaligned iovec goes through the page cache, and so does
    every iovec after it.
    """

    alignment, can_scatter = PAGE, True

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        fcntl.fcntl(self.descriptor, _F_NOCACHE, 1)
        fcntl.fcntl(self.descriptor, _F_RDAHEAD, 0)
