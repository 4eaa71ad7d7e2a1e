"""`SystemCalls` on Linux and macOS, where pipes serve as the semaphore and the event."""

import os
import platform
import select
import sys
from contextlib import ExitStack

import numpy as np

from flashstream.kernels.drive_records import REAP_TIMEOUT_MS
from flashstream.kernels.records import get_function_address
from flashstream.streaming.drives.system_calls import Call
from flashstream.systems.posix import libc

ACCESS_TIME_WORDS = slice(4, 6) if sys.platform == "darwin" else slice(9, 11)  # in `struct stat`
_FSTAT_SYSCALLS = {"x86_64": 5, "aarch64": 80}  # glibc exports no `fstat` before 2.33
_PIPE_BUFFER_BYTES = 256


def _find_function(name: str) -> int:
    return get_function_address(libc[name])


def get_functions() -> dict[str, int]:
    errno_function = "__error" if sys.platform == "darwin" else "__errno_location"
    functions = {"get_error": _find_function(errno_function), "preadv": _find_function("preadv")}
    if sys.platform == "linux":
        functions["posix_fadvise"] = _find_function("posix_fadvise")
    return functions


def get_handle(descriptor: int) -> int:
    return descriptor


def prepare_status_call(handle: int, address: int) -> Call:
    if hasattr(libc, "fstat"):
        return _find_function("fstat"), handle, address
    return _find_function("syscall"), _FSTAT_SYSCALLS[platform.machine()], handle, address


def _create_pipe(resources: ExitStack) -> tuple[int, int]:
    descriptors = os.pipe()
    for descriptor in descriptors:
        resources.callback(os.close, descriptor)
    return descriptors


def create_worker_calls(resources: ExitStack) -> dict[str, Call]:
    semaphore, event = _create_pipe(resources), _create_pipe(resources)
    for descriptor in event:
        os.set_blocking(descriptor, False)
    buffer = np.zeros(_PIPE_BUFFER_BYTES, np.uint8)  # its contents mean nothing
    pollfd = np.array([(event[0], select.POLLIN, 0)], "i4,i2,i2")
    resources.callback(lambda: (buffer, pollfd))  # keeps them allocated
    read, write, poll = map(_find_function, ("read", "write", "poll"))
    return {
        "release_semaphore": (write, semaphore[1], buffer.ctypes.data, 1),
        "acquire_semaphore": (read, semaphore[0], buffer.ctypes.data, 1),
        "set_event": (write, event[1], buffer.ctypes.data, 1),
        "wait_for_event": (poll, pollfd.ctypes.data, 1, REAP_TIMEOUT_MS),
        "reset_event": (read, event[0], buffer.ctypes.data, len(buffer)),
    }


def create_read_event(resources: ExitStack) -> int:
    return 0


def describe_error(error_code: int) -> str:
    return os.strerror(error_code)
