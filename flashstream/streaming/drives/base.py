"""The state that every kind of drive has."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION, DriveFunctions
from flashstream.kernels.drive_records import CALL_RECORD, FILE_RECORD, REQUEST_RECORD, STATUS_WORDS
from flashstream.kernels.records import bind_function, set_fields
from flashstream.store.uncached.base import UncachedFile
from flashstream.streaming.drives.system_calls import Call, SystemCalls

if sys.platform == "win32":
    from flashstream.streaming.drives import windows as _platform_module
else:
    from flashstream.streaming.drives import posix as _platform_module

system_calls: SystemCalls = _platform_module
_CALL_WORDS = CALL_RECORD.itemsize // 8


class FileDrive:
    """A `Drive` for open files. A subclass names its context's dtype and its compiled functions."""

    description: str
    _context_dtype: np.dtype
    _function_names: tuple[str, str]  # `submit` and `reap`

    def __init__(self, kernels: Mapping[str, int], files: Sequence[UncachedFile]) -> None:
        self._kernels = kernels  # keeps the code mapped
        self._arrays: list[np.ndarray] = []
        self._resources = ExitStack()
        self._context = np.zeros((), self._context_dtype)
        status_mask = np.full(STATUS_WORDS, -1, np.int64)
        status_mask[system_calls.ACCESS_TIME_WORDS] = 0
        set_fields(
            self._context,
            status_mask=self._retain(status_mask),
            files=self._retain(np.array([*map(self._describe_file, files)], FILE_RECORD)),
            requests=self._retain(np.zeros(MAX_REQUESTS, REQUEST_RECORD)),
            pending_ring=self._allocate_words(MAX_REQUESTS),
            completed_ring=self._allocate_words(MAX_REQUESTS),
        )
        for name, address in system_calls.get_functions().items():
            if name in (self._context_dtype.names or ()):
                self._context[name] = address
        submit, reap = (kernels[name] for name in self._function_names)
        self.functions = DriveFunctions(submit, reap, self._context.ctypes.data)
        self._cancel = bind_function(kernels["cancel_requests"], 4)
        completions = self._retain(np.zeros(MAX_REQUESTS, READ_COMPLETION))
        self._cancel_arguments = self.functions.context, reap, completions, self._allocate_words(1)

    def _retain(self, array: np.ndarray) -> int:
        """Keep `array` allocated for as long as this drive, and return its address."""
        self._arrays.append(array)
        return array.ctypes.data

    def _allocate_words(self, count: int) -> int:
        return self._retain(np.zeros(count, np.int64))

    def _store_call(self, call: Call) -> int:
        return self._retain(np.array([*call, *[0] * (_CALL_WORDS - len(call))], np.int64))

    def _describe_file(self, file: UncachedFile) -> tuple[int, ...]:
        """Return the `FILE_RECORD` of `file`, with its current status."""
        handle, status = system_calls.get_handle(file.descriptor), np.zeros(STATUS_WORDS, np.int64)
        function, *arguments = call = system_calls.prepare_status_call(handle, self._retain(status))
        bind_function(function, len(arguments))(*arguments)
        properties = file.alignment, file.can_scatter, file.is_direct, file.may_cache
        statuses = status.ctypes.data, self._retain(status.copy())
        return handle, *properties, self._store_call(call), *statuses

    def describe_error(self, error_code: int) -> str:
        return system_calls.describe_error(error_code)

    def cancel(self) -> None:
        self._cancel(*self._cancel_arguments)

    def close(self) -> None:
        self.cancel()
        self._resources.close()
