"""Simulated platforms for a drive, and stubs of the C functions that its compiled half calls."""

import ctypes
import errno
import functools
import os
import sys
from pkgutil import resolve_name

from flashstream.assembly import load_base_kernels
from flashstream.kernels.records import get_function_address, set_fields
from flashstream.streaming import drives

POSIX = "flashstream.store.uncached.posix"
ON_LINUX = ["no AIO", "4096-byte sectors", "unstated alignment", "no direct I/O", "as on macOS"]
PLATFORMS = ["native", "threads", *ON_LINUX * (sys.platform == "linux")]

get_kernels = functools.cache(load_base_kernels)


def open_reader(paths):
    return drives.open_reader(get_kernels(), paths)


def simulate_platform(monkeypatch, platform):
    def reject_direct_io(descriptor, command, flags):
        if flags == os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")

    match platform:
        case "threads":
            monkeypatch.setenv("FLASHSTREAM_READER", "threads")
        case "no AIO":
            monkeypatch.setattr("flashstream.streaming.drives.aio._SYSCALLS", {})
        case "4096-byte sectors":
            monkeypatch.setattr(f"{POSIX}.get_reported_alignment", lambda descriptor: 4096)
        case "unstated alignment":
            monkeypatch.setattr(f"{POSIX}.get_reported_alignment", lambda descriptor: None)
        case "no direct I/O":
            monkeypatch.setattr("fcntl.fcntl", reject_direct_io)
        case "as on macOS":
            monkeypatch.setattr("fcntl.fcntl", lambda *arguments: 0)
            monkeypatch.setattr(f"{POSIX}.LinuxFile", resolve_name(f"{POSIX}.MacFile"))


def stub_function(drive, name, argument_count, stub):
    """Make `drive` call `stub(real_function, *arguments)` for its context's function `name`.

    `stub` fails by returning a negated errno.
    """
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)
    real_function, error_code = prototype(int(drive._context[name])), ctypes.c_int(0)

    def call(*arguments):
        result = stub(real_function, *arguments)
        if result < 0:
            error_code.value = -result
        return max(result, -1)

    callbacks = {
        name: prototype(call),
        "get_error": ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: ctypes.addressof(error_code)),
    }
    drive.callbacks = callbacks  # keeps them allocated
    set_fields(drive._context, **{key: get_function_address(f) for key, f in callbacks.items()})
