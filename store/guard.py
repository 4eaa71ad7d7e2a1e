"""Verify reads from a shard, which another process may overwrite at any time.

A chunk's checksum is verified on its first read. Later reads cost one `fstat`, which detects a
change to the file. Touching, linking or unlinking it also counts as a change, and must not end a
run. So a change only forces every chunk to be verified again, now against the manifest's stamp too,
since a chunk of another store has a valid checksum.
"""

import math
import mmap
import os
import time
from collections.abc import Iterable

import numpy as np

from flashstream.errors import StoreError
from flashstream.store.layouts import SECTOR
from flashstream.store.manifest import compute_digest
from flashstream.store.reads import AsyncReader, FileRead, GatherRead
from flashstream.store.shard import Shard, get_checksums, get_file_version

# A file's timestamps change when a write begins, but its bytes change until that write completes.
WRITE_TIMEOUT_S = 30.0
_BATCH_SECTORS = 256


class ChecksumReader:
    """Reads only the last sector of each chunk, from the files that a reader has open."""

    def __init__(self, reader: AsyncReader) -> None:
        self.reader = reader
        # Must live as long as `reader`, since an interrupt can leave reads in flight.
        self._sectors = np.frombuffer(mmap.mmap(-1, _BATCH_SECTORS * SECTOR), np.uint8)

    def read(self, shard: Shard) -> np.ndarray:
        last_sectors = np.arange(1, shard.table.chunk_count + 1) * (shard.chunk_bytes // SECTOR) - 1
        checksums = np.empty(len(last_sectors), "<u4")
        for start in range(0, len(last_sectors), _BATCH_SECTORS):
            sectors = last_sectors[start : start + _BATCH_SECTORS]
            addresses = self._sectors.ctypes.data + SECTOR * np.arange(len(sectors))
            gather = GatherRead(shard.path, sectors, addresses, SECTOR, max_gap=0, sink_address=0)
            self.reader.submit([gather])
            self.reader.wait(gather)
            gather.raise_if_failed()
            actual = get_checksums(self._sectors, SECTOR)
            checksums[start : start + len(sectors)] = actual[: len(sectors)]
        return checksums


class ShardGuard:
    """After each read, call `verify_chunks` where `get_verified_flags` is 0, and set the flag."""

    def __init__(self, shard: Shard, checksum_reader: ChecksumReader) -> None:
        self._shard, self._checksum_reader = shard, checksum_reader
        self._descriptor = checksum_reader.reader.fileno(shard.path)
        self._version = shard.version
        self.write_deadline = -math.inf  # reads that start before it must all be verified
        self.checksums: np.ndarray | None = None  # needed only for a changed file or a mirror
        self.verified_flags = bytearray(shard.table.chunk_count)

    def _make_overwritten_error(self) -> StoreError:
        return StoreError(f"{self._shard.path} was overwritten while the model was using it")

    def load_checksums(self) -> np.ndarray:
        """Return each chunk's checksum, after checking them against the manifest's stamp."""
        if self.checksums is None:
            checksums = self._checksum_reader.read(self._shard)
            if compute_digest(checksums.tobytes()) != self._shard.stamp:
                raise self._make_overwritten_error()
            self.checksums = checksums
        return self.checksums

    def check_file(self) -> None:
        """If the file has changed, require every chunk to be verified again."""
        version = get_file_version(os.fstat(self._descriptor))
        if version != self._version:
            self.verified_flags[:] = bytes(len(self.verified_flags))
            self.write_deadline = time.monotonic() + WRITE_TIMEOUT_S
            self.load_checksums()
            self._version = version

    def get_verified_flags(self, read: FileRead) -> bytearray:
        """Return a mutable flag per chunk, which is 1 if `read` needs no verification of it."""
        self.check_file()
        if read.started < self.write_deadline:
            return bytearray(len(self.verified_flags))  # a copy: a write may still be in progress
        return self.verified_flags

    def verify_chunks(
        self, data: np.ndarray, start: int, checksums: Iterable[int] | None = None
    ) -> None:
        """Extend `Shard.verify_chunks` with a comparison against the manifest's stamp."""
        self._shard.verify_chunks(data, start, checksums)
        if self.checksums is not None:
            actual = get_checksums(data, self._shard.chunk_bytes)
            if (actual != self.checksums[start : start + len(actual)]).any():
                raise self._make_overwritten_error()
