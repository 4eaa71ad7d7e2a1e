"""A table's one shard file: its chunks, then a stamp, then Zarr's index."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c
import numpy as np

from flashstream.errors import StoreError
from flashstream.store.layouts import CRC_BYTES, CRC_RESIDUE, Table
from flashstream.store.manifest import METADATA, TableEntry, compute_digest

SHARD = "c/0/0"
STAMP_BYTES = 32
_BATCH_BYTES = 4 << 20
_INDEX_ENTRIES = 1 << 15  # at a time


def iter_trailer(table: Table, stamp: str) -> Iterator[bytes]:
    """Yield the stamp and the index in batches, as an index may have millions of entries."""
    yield stamp.encode()
    checksum = 0
    for start in range(0, table.chunk_count, _INDEX_ENTRIES):
        chunks = np.arange(start, min(start + _INDEX_ENTRIES, table.chunk_count), dtype="<u8")
        entries = (np.stack([chunks, np.ones_like(chunks)], 1) * table.chunk_bytes).tobytes()
        checksum = google_crc32c.extend(checksum, entries)
        yield entries
    yield checksum.to_bytes(CRC_BYTES, "little")


def write_checksums(chunks: np.ndarray) -> bytes:
    """Write each chunk's checksum into its last bytes, and return the checksums concatenated."""
    checksums = np.array([google_crc32c.value(chunk) for chunk in chunks[:, :-CRC_BYTES]], "<u4")
    chunks[:, -CRC_BYTES:] = checksums.view(np.uint8).reshape(-1, CRC_BYTES)
    return checksums.tobytes()


def get_checksums(data: np.ndarray, chunk_bytes: int) -> np.ndarray:
    """Return a view of the stored checksums of the consecutive chunks in `data`."""
    return data.view("<u4").reshape(-1, chunk_bytes // CRC_BYTES)[:, -1]


def get_file_version(status: os.stat_result) -> tuple[int, int, int]:
    """Return a value that every write changes. A process can restore mtime, but not ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Shard:
    """A shard whose size, stamp, index and metadata agree with the manifest."""

    def __init__(self, root: Path, entry: TableEntry) -> None:
        self.table, self.stamp = entry.table, entry.stamp
        self.path = root / entry.path / SHARD
        self.chunk_bytes = entry.table.chunk_bytes
        metadata_path = root / entry.path / METADATA
        try:
            if compute_digest(metadata_path.read_bytes()) != entry.metadata_hash:
                raise StoreError(f"{metadata_path} is corrupt: its checksum does not match")
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())  # on Windows, `stat` gives another ctime
                self.version = get_file_version(status)
                self._check_size(status.st_size)
                file.seek(self.table.nbytes)
                if any(file.read(len(p)) != p for p in iter_trailer(self.table, entry.stamp)):
                    raise StoreError(f"{self.path} has a corrupt index, or is from another table")
        except OSError as error:
            path = error.filename or self.path
            raise StoreError(f"cannot read {path}: {error.strerror}") from error

    def _check_size(self, size: int) -> None:
        expected = self.table.nbytes + STAMP_BYTES + 16 * self.table.chunk_count + CRC_BYTES
        if size != expected:
            raise StoreError(f"{self.path} is corrupt: {size:,} bytes instead of {expected:,}")

    def verify_chunks(
        self, data: np.ndarray, start: int, checksums: Iterable[int] | None = None
    ) -> None:
        """Raise StoreError if a chunk in `data`, which begins with chunk `start`, is corrupt.

        `checksums` are the chunks' CRC-32Cs, if the caller has already computed them.
        """
        if checksums is None:
            checksums = map(google_crc32c.value, data.reshape(-1, self.chunk_bytes))
        for index, checksum in enumerate(checksums, start):
            if checksum != CRC_RESIDUE:
                raise StoreError(f"{self.path} is corrupt: chunk {index} fails its checksum")

    def iter_batches(self, batch_chunks: int = 0) -> Iterator[np.ndarray]:
        """Yield all chunks, verified, as [batch_chunks, chunk_bytes] arrays (default: 4 MiB)."""
        batch_chunks = batch_chunks or max(1, _BATCH_BYTES // self.chunk_bytes)
        chunk_count, checksums = self.table.chunk_count, bytearray()
        with self.path.open("rb") as file:
            for start in range(0, chunk_count, batch_chunks):
                end = min(start + batch_chunks, chunk_count)
                data = np.zeros((end - start, self.chunk_bytes), np.uint8)
                if file.readinto(data.data) != data.size:
                    raise StoreError(f"{self.path} is corrupt: unexpected end of file")
                self.verify_chunks(data, start)
                checksums += get_checksums(data, self.chunk_bytes).tobytes()
                if end == chunk_count and compute_digest(bytes(checksums)) != self.stamp:
                    raise StoreError(f"{self.path} is corrupt: its chunks do not match its stamp")
                yield data

    def read_bytes(self, name: str) -> bytes:
        """Return the matrix `name` of a single-chunk table."""
        matrix = self.table.matrices[name]
        data = next(self.iter_batches())[0, matrix.offset : matrix.end]
        return data[: None if matrix.descriptor.has_weights else matrix.vector_length].tobytes()

    def read_floats(self, name: str) -> np.ndarray:
        """Return the `f32` vector `name` of a single-chunk table, without its padding."""
        length = self.table.matrices[name].vector_length
        return np.frombuffer(self.read_bytes(name), np.float32)[:length]


def read_order(root: Path, order_entry: TableEntry) -> np.ndarray:
    """Return the row on disk of each chunk of a shuffled table, given its order table."""
    return np.frombuffer(Shard(root, order_entry).read_bytes("rows"), "<i4")
