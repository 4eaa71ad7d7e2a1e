"""A store's mirror: copies of some of its tables, in a directory on another drive.

A copy is two files, named by a hash of the table's path and stamp: the chunks, and the list of
their checksums. The list hashes to the manifest's stamp, so a reader can verify each chunk against
the store without reading the store.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flashstream.errors import StoreError
from flashstream.store.manifest import TableEntry, compute_digest
from flashstream.store.shard import Shard, get_checksums
from flashstream.utils import files
from flashstream.utils.paths import make_directory_label

SUBDIRECTORY = "flashstream-mirrors"  # holds a directory for each store
_LOCK, _SUSPECT = "lock", "suspect"
_FILE_NAME = re.compile(rf"([0-9a-f]{{32}})\.(chunks|checksums)({files.PARTIAL_SUFFIX})?")
_CACHED_BYTES = 16 << 20  # the page cache counts against a memory limit


class TableCopy(NamedTuple):
    path: Path
    checksums: np.ndarray  # uint32 [chunk], which match the manifest's stamp


def _iter_uncached_batches(shard: Shard) -> Iterator[np.ndarray]:
    """As `Shard.iter_batches`, leaving nothing in the page cache."""
    with shard.path.open("rb") as file:
        cached_bytes = 0
        try:
            for batch in shard.iter_batches():
                yield batch
                if (cached_bytes := cached_bytes + batch.nbytes) >= _CACHED_BYTES:
                    files.drop_cached_pages(file)
                    cached_bytes = 0
        finally:
            files.drop_cached_pages(file)


def _get_copy_name(entry: TableEntry) -> str:
    return compute_digest([entry.path, entry.stamp])


class Mirror:
    """A caller that writes or deletes copies must hold the lock at `lock_path`."""

    def __init__(self, directory: Path, store_root: Path) -> None:
        self.directory, self._store_root = directory, store_root
        resolved = str(store_root.resolve())
        name = f"{make_directory_label(resolved)}-{compute_digest(resolved)[:8]}"
        self.root = directory / SUBDIRECTORY / name
        self.lock_path = self.root / _LOCK

    def get_paths(self, entry: TableEntry) -> tuple[Path, Path]:
        """Return the paths of a copy's chunks and checksums."""
        name = _get_copy_name(entry)
        return self.root / f"{name}.chunks", self.root / f"{name}.checksums"

    def find_copy(self, entry: TableEntry) -> TableCopy | None:
        """Return the copy of `entry` if it is complete. Its chunks are not read."""
        chunks_path, checksums_path = self.get_paths(entry)
        with suppress(OSError):
            if chunks_path.stat().st_size >= entry.table.nbytes:
                checksums = np.fromfile(checksums_path, "<u4", entry.table.chunk_count)
                if compute_digest(checksums.tobytes()) == entry.stamp:
                    return TableCopy(chunks_path, checksums)
        return None

    def write_copy(self, entry: TableEntry, on_batch: Callable[[int], None]) -> None:
        """Copy a table atomically. Raise `StoreError` if the store's is corrupt."""
        shard, checksums, dirty_bytes = Shard(self._store_root, entry), bytearray(), 0
        chunks_path, checksums_path = self.get_paths(entry)
        with files.write_atomically(chunks_path, is_commit=False, locked=True) as file:
            files.disable_compression(file)
            for batch in _iter_uncached_batches(shard):
                checksums += get_checksums(batch, shard.chunk_bytes).tobytes()
                if (dirty_bytes := dirty_bytes + file.write(batch.data)) >= _CACHED_BYTES:
                    files.flush_to_disk(file)
                    dirty_bytes = 0
                on_batch(batch.nbytes)
            files.flush_to_disk(file)
        files.write_durably(checksums_path, bytes(checksums), is_commit=False)

    def verify_copy(self, entry: TableEntry, on_batch: Callable[[int], None]) -> bool:
        """Read every chunk of the copy of `entry`. Delete it and return False if it is corrupt."""
        shard = Shard(self._store_root, entry)
        shard.path = self.get_paths(entry)[0]
        try:
            for batch in _iter_uncached_batches(shard):
                on_batch(batch.nbytes)
        except (OSError, StoreError):
            self.delete_copy(entry)
            return False
        return True

    def delete_copy(self, entry: TableEntry) -> None:
        for path in self.get_paths(entry):
            path.unlink(missing_ok=True)

    def list_stale_files(self, entries: Iterable[TableEntry]) -> list[Path]:
        """Return the partial files, and the copies of tables that are not among `entries`."""
        names = set(map(_get_copy_name, entries))
        matches = map(_FILE_NAME.fullmatch, os.listdir(self.root) if self.root.is_dir() else ())
        return [self.root / m[0] for m in matches if m and (m[3] or m[1] not in names)]

    @property
    def is_suspect(self) -> bool:
        """Whether a read has failed since the copies were last verified."""
        return (self.root / _SUSPECT).exists()

    def mark_suspect(self) -> None:
        with suppress(OSError):  # the drive may be gone
            (self.root / _SUSPECT).touch()

    def unmark_suspect(self) -> None:
        (self.root / _SUSPECT).unlink(missing_ok=True)
