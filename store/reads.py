"""Asynchronous reads from shards into memory that the caller owns."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from flashstream.errors import StoreError
from flashstream.store.uncached.base import UncachedFile

MAX_IOVECS = 1024  # UIO_MAXIOV, on Linux and macOS
MAX_REQUEST_BYTES = 1 << 20


class FileRead:
    """A read of a contiguous range of a file into contiguous memory."""

    __slots__ = (
        "address",
        "error",
        "nbytes",
        "offset",
        "outstanding",
        "path",
        "read_bytes",
        "started",
    )

    def __init__(self, path: Path, offset: int, nbytes: int, address: int) -> None:
        self.path, self.offset, self.nbytes, self.address = path, offset, nbytes, address
        self.outstanding = 1  # the number of incomplete requests
        self.read_bytes = 0
        self.error = ""
        self.started = time.monotonic()

    def complete_request(self, read_bytes: int) -> None:
        self.read_bytes += read_bytes
        self.outstanding -= 1

    def raise_if_failed(self) -> None:
        if self.error or self.read_bytes != self.nbytes:
            raise StoreError(f"cannot read {self.path}: {self.error or 'unexpected end of file'}")


class GatherRead(FileRead):
    """A read of selected chunks to separate addresses, with nearby chunks coalesced."""

    __slots__ = ("iovec_bounds", "iovecs", "offsets")

    def __init__(
        self,
        path: Path,
        chunk_indices: np.ndarray,
        addresses: np.ndarray,
        chunk_bytes: int,
        max_gap: int,
        sink_address: int,
    ) -> None:
        """`chunk_indices` ascend. Gaps of up to `max_gap` chunks are read to `sink_address`."""
        skipped = np.diff(chunk_indices, prepend=-max_gap - 2) - 1
        window = chunk_indices // min(MAX_IOVECS // 2, max(1, MAX_REQUEST_BYTES // chunk_bytes))
        is_start = skipped > max_gap
        is_start[1:] |= window[1:] != window[:-1]
        iovecs = np.empty((len(chunk_indices), 2, 2), np.int64)
        iovecs[:, 0, 0] = sink_address
        iovecs[:, 0, 1] = np.where(is_start, 0, skipped * chunk_bytes)
        iovecs[:, 1, 0], iovecs[:, 1, 1] = addresses, chunk_bytes
        is_used = iovecs[:, :, 1] > 0
        self.iovecs = iovecs[is_used]
        self.iovec_bounds = np.append(is_used.cumsum()[1::2][is_start] - 1, len(self.iovecs))
        self.offsets = chunk_indices[is_start] * chunk_bytes
        super().__init__(path, 0, int(self.iovecs[:, 1].sum()), 0)
        self.outstanding = len(self.offsets)


class AsyncReader(Protocol):
    """Reads into caller-owned memory. One thread calls it, and it owns the files that it reads.

    A read's memory must stay valid until `outstanding` is 0 or `cancel` has returned. An I/O error
    is recorded in the read, and raised by `FileRead.raise_if_failed`.
    """

    description: str
    files: dict[Path, UncachedFile]

    def fileno(self, path: Path) -> int:
        """Return the descriptor opened for `path`, which may since have been replaced."""

    def submit(self, reads: Sequence[FileRead]) -> None:
        """Start `reads`, whose offsets, sizes and addresses are multiples of SECTOR."""

    def poll(self) -> None:
        """Record the requests that have completed, without blocking."""

    def wait(self, read: FileRead) -> None:
        """Block until every request of `read` has completed."""

    def cancel(self) -> None:
        """Abandon all reads, and return once none can write to memory."""

    def close(self) -> None:
        """Cancel all reads, and close the files."""
