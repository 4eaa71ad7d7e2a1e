"""The drive for Linux's native AIO."""

import ctypes
import errno
import platform
from collections.abc import Mapping, Sequence

import numpy as np

from flashstream.kernels.drive import MAX_REQUESTS
from flashstream.kernels.drive_records import AIO_DRIVE_RECORD, IO_EVENT_WORDS, IOCB_WORDS
from flashstream.kernels.records import get_function_address, set_fields
from flashstream.store.uncached.base import UncachedFile
from flashstream.streaming.drives.base import FileDrive

_SYSCALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}


class AioDrive(FileDrive):
    description = "direct I/O"
    _context_dtype, _function_names = AIO_DRIVE_RECORD, ("submit_aio", "reap_aio")

    def __init__(self, kernels: Mapping[str, int], files: Sequence[UncachedFile]) -> None:
        """Raise OSError if AIO is unavailable, as it is once fs.aio-max-nr is exhausted."""
        if not (syscall_numbers := _SYSCALLS.get(platform.machine())):
            raise OSError(errno.ENOSYS, f"native AIO is not supported on {platform.machine()}")
        super().__init__(kernels, files)
        io_setup, io_destroy, io_submit, io_getevents = syscall_numbers
        syscall, aio_context = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_long(0)
        syscall.argtypes, syscall.restype = [ctypes.c_long] * 3, ctypes.c_long
        if syscall(io_setup, MAX_REQUESTS, ctypes.addressof(aio_context)):
            raise OSError(ctypes.get_errno(), "io_setup failed")
        self._resources.callback(syscall, io_destroy, aio_context, 0)
        iocbs = self._allocate_words(MAX_REQUESTS * IOCB_WORDS)
        set_fields(
            self._context,
            syscall=get_function_address(syscall),
            io_submit=io_submit,
            io_getevents=io_getevents,
            aio_context=aio_context.value,
            iocb_pointers=self._retain(iocbs + 8 * IOCB_WORDS * np.arange(MAX_REQUESTS)),
            events=self._allocate_words(MAX_REQUESTS * IO_EVENT_WORDS),
            timeout=self._allocate_words(2),  # a timespec
        )
