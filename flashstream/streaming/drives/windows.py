"""`SystemCalls` on Windows."""

import ctypes
import msvcrt
from contextlib import ExitStack
from ctypes.wintypes import BOOL, HANDLE, LONG, LPCWSTR, LPVOID

from flashstream.kernels.drive import MAX_REQUESTS
from flashstream.kernels.drive_records import REAP_TIMEOUT_MS
from flashstream.kernels.records import get_function_address
from flashstream.streaming.drives.system_calls import Call
from flashstream.systems.win32 import bind_kernel32, check_result

ACCESS_TIME_WORDS = slice(1, 2)  # in FILE_BASIC_INFO
_INFINITE = 0xFFFF_FFFF
_FILE_BASIC_INFO, _FILE_BASIC_INFO_BYTES = 0, 40  # it has the times of the last write and change

_create_event = bind_kernel32("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
_create_semaphore = bind_kernel32("CreateSemaphoreW", HANDLE, LPVOID, LONG, LONG, LPCWSTR)
_close_handle = bind_kernel32("CloseHandle", BOOL, HANDLE)


def _find_function(name: str) -> int:
    return get_function_address(bind_kernel32(name, None))


def _register_handle(resources: ExitStack, handle: int) -> int:
    resources.callback(_close_handle, check_result(handle))
    return handle


def get_functions() -> dict[str, int]:
    return {
        "get_error": _find_function("GetLastError"),
        "read_file": _find_function("ReadFile"),
        "get_overlapped_result": _find_function("GetOverlappedResult"),
    }


def get_handle(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def prepare_status_call(handle: int, address: int) -> Call:
    function = _find_function("GetFileInformationByHandleEx")
    return function, handle, _FILE_BASIC_INFO, address, _FILE_BASIC_INFO_BYTES


def create_worker_calls(resources: ExitStack) -> dict[str, Call]:
    semaphore = _register_handle(resources, _create_semaphore(None, 0, MAX_REQUESTS, None))
    event, wait = create_read_event(resources), _find_function("WaitForSingleObject")
    return {
        "release_semaphore": (_find_function("ReleaseSemaphore"), semaphore, 1, 0),
        "acquire_semaphore": (wait, semaphore, _INFINITE),
        "set_event": (_find_function("SetEvent"), event),
        "wait_for_event": (wait, event, REAP_TIMEOUT_MS),
        "reset_event": (_find_function("ResetEvent"), event),
    }


def create_read_event(resources: ExitStack) -> int:
    """Each worker waits on its own event. The file's handle would signal on any worker's read."""
    return _register_handle(resources, _create_event(None, True, False, None))


def describe_error(error_code: int) -> str:
    return ctypes.FormatError(error_code).strip()
