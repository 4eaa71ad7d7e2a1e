"""A reader for a dry run, in which only the launches matter."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flashstream.kernels.drive import READ_COMPLETION, READ_REQUEST, Drive, DriveFunctions
from flashstream.kernels.records import create_function_type, get_function_address
from flashstream.store.reads import FileRead
from flashstream.streaming.reader import TableReader


class NullDrive:
    """A `Drive` whose requests complete at once, and leave their memory unchanged."""

    describe_error = staticmethod(os.strerror)

    def __init__(self) -> None:
        self._completions: list[tuple[int, int, int]] = []
        self._callbacks = [
            create_function_type(count)(method)
            for method, count in ((self._submit, 3), (self._reap, 4))
        ]
        submit, reap = map(get_function_address, self._callbacks)
        self.functions = DriveFunctions(submit, reap, 0)

    def start_request(
        self, tag: int, file_index: int, offset: int, nbytes: int, address: int
    ) -> None:
        self._completions.append((tag, nbytes, 0))

    def take_completions(self, may_block: bool) -> list[tuple[int, int, int]]:
        completions, self._completions = self._completions, []
        return completions

    def _submit(self, context: int, address: int, count: int) -> None:
        requests = np.frombuffer(
            ctypes.string_at(address, count * READ_REQUEST.itemsize), READ_REQUEST
        )
        for request in requests[["tag", "file_index", "offset", "nbytes", "address"]].tolist():
            self.start_request(*request)

    def _reap(self, context: int, address: int, count_address: int, may_block: int) -> None:
        data = np.array(self.take_completions(bool(may_block)), READ_COMPLETION)
        ctypes.memmove(address, data.ctypes.data, data.nbytes)
        ctypes.c_int64.from_address(count_address).value = len(data)

    def cancel(self) -> None:
        self._completions = []

    def close(self) -> None:
        self.cancel()


class DryRunReader(TableReader):
    """Every read completes at once, and leaves its memory unchanged."""

    def open_drive(self, kernels: Mapping[str, int], paths: Sequence[Path]) -> Drive:
        for source in self.sources.values():
            source.guard.verified_flags[:] = b"\1" * source.table.chunk_count
        return NullDrive()

    def submit_reads(self, reads: Sequence[FileRead]) -> None:
        for read in reads:
            read.outstanding = 0

    def complete_read(self, read: FileRead) -> None:
        pass
