"""Files opened for unbuffered, overlapped reads on Windows."""

import ctypes
import msvcrt
import os
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path

from flashstream.store.layouts import PAGE
from flashstream.store.uncached.base import UncachedFile
from flashstream.systems.win32 import bind_kernel32

_GENERIC_READ, _OPEN_EXISTING = 0x8000_0000, 3
_SHARE_READ_WRITE_DELETE = 7  # so that a store can be replaced while a model streams from it
_NO_BUFFERING, _OVERLAPPED = 0x2000_0000, 0x4000_0000
_FILE_STORAGE_INFO, _STORAGE_FIELDS = 16, 7  # the first is the size of a logical sector
_INVALID_HANDLE = HANDLE(-1).value

_create_file = bind_kernel32(
    "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
)
_get_file_info = bind_kernel32("GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, LPVOID, DWORD)


class WindowsFile(UncachedFile):
    """Without FILE_FLAG_OVERLAPPED, Windows would serialise a file's reads."""

    can_scatter = False  # ReadFileScatter accepts only full pages

    def __init__(self, path: Path) -> None:
        access = _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING
        handle = _create_file(str(path), *access, _NO_BUFFERING | _OVERLAPPED, None)
        if handle == _INVALID_HANDLE:
            error = ctypes.WinError(ctypes.get_last_error())
            error.filename = str(path)
            raise error
        self.path = path
        self.descriptor = msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
        storage = (DWORD * _STORAGE_FIELDS)()
        is_known = _get_file_info(handle, _FILE_STORAGE_INFO, storage, ctypes.sizeof(storage))
        self.alignment = storage[0] if is_known and storage[0] else PAGE
