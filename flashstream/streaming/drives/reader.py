"""An `AsyncReader` over a drive, for the reads that Python starts."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION, READ_REQUEST
from flashstream.kernels.records import bind_function
from flashstream.store.reads import FileRead, GatherRead
from flashstream.store.uncached.base import UncachedFile
from flashstream.streaming.drives.base import FileDrive

_REQUEST = struct.Struct("8x4q8x")  # a contiguous `READ_REQUEST`, without its tag
_COMPLETION = struct.Struct("2q8x")  # a `READ_COMPLETION`'s tag and result


def _pack_gather(read: GatherRead, file_index: int) -> bytes:
    requests, starts = np.zeros(len(read.offsets), READ_REQUEST), read.iovec_bounds[:-1]
    requests["file_index"], requests["offset"] = file_index, read.offsets
    requests["nbytes"] = np.add.reduceat(read.iovecs[:, 1], starts)
    requests["address"] = read.iovecs.ctypes.data + read.iovecs.strides[0] * starts
    requests["iovec_count"] = read.iovec_bounds[1:] - starts
    return requests.tobytes()


class DriveReader:
    """It owns `drive` and `files`, and queues the requests that exceed `MAX_REQUESTS`."""

    def __init__(self, drive: FileDrive, files: Mapping[Path, UncachedFile]) -> None:
        self.description, self.files = drive.description, dict(files)
        self._drive, self._file_indices = drive, {path: index for index, path in enumerate(files)}
        submit, reap, context = drive.functions
        self._submit, self._reap = bind_function(submit, 3), bind_function(reap, 4)
        requests = np.zeros(MAX_REQUESTS, READ_REQUEST)
        completions = np.zeros(MAX_REQUESTS, READ_COMPLETION)
        self._request_bytes, self._tags = requests.view(np.uint8).data, requests["tag"]
        self._completion_bytes, self._count = completions.view(np.uint8).data, array("q", [0])
        self._submit_arguments = context, requests.ctypes.data
        self._reap_arguments = context, completions.ctypes.data, self._count.buffer_info()[0]
        self._clear_requests()

    def _clear_requests(self) -> None:
        self._backlog = bytearray()
        self._backlog_reads: list[FileRead] = []  # one for each request in `_backlog`
        self._in_flight: dict[int, FileRead] = {}  # by tag
        self._free_tags = list(range(MAX_REQUESTS))

    def fileno(self, path: Path) -> int:
        return self.files[path].descriptor

    def submit(self, reads: Sequence[FileRead]) -> None:
        for read in reads:
            file_index = self._file_indices[read.path]
            if isinstance(read, GatherRead):
                self._backlog += _pack_gather(read, file_index)
            else:
                self._backlog += _REQUEST.pack(file_index, read.offset, read.nbytes, read.address)
            self._backlog_reads += [read] * read.outstanding
        if count := min(len(self._backlog_reads), len(self._free_tags)):
            tags, nbytes = self._free_tags[-count:], count * READ_REQUEST.itemsize
            self._request_bytes[:nbytes], self._tags[:count] = self._backlog[:nbytes], tags
            self._in_flight.update(zip(tags, self._backlog_reads, strict=False))
            del self._free_tags[-count:], self._backlog[:nbytes], self._backlog_reads[:count]
            self._submit(*self._submit_arguments, count)

    def _reap_completions(self, may_block: bool) -> None:
        self._reap(*self._reap_arguments, may_block)
        completions = self._completion_bytes[: self._count[0] * READ_COMPLETION.itemsize]
        for tag, result in _COMPLETION.iter_unpack(completions):
            read = self._in_flight.pop(tag)
            self._free_tags.append(tag)
            if result < 0:
                read.error = self._drive.describe_error(-result)
            read.complete_request(max(result, 0))
        if self._backlog_reads:
            self.submit(())

    def poll(self) -> None:
        if self._in_flight:
            self._reap_completions(False)

    def wait(self, read: FileRead) -> None:
        while read.outstanding:
            self._reap_completions(True)

    def cancel(self) -> None:
        self._drive.cancel()
        self._clear_requests()

    def close(self) -> None:
        self._drive.close()
        self._clear_requests()
        while self.files:
            self.files.popitem()[1].close()
