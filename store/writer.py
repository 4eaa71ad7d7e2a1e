"""Write a part of a store beside the existing ones, and commit it with one atomic rename."""

import json
import shutil
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from filelock import FileLock, Timeout
from zarr.codecs import Crc32cCodec

from flashstream.errors import StoreError
from flashstream.store import manifest, shard
from flashstream.store.layouts import CRC_BYTES, Matrix, Table
from flashstream.store.manifest import DRAFT, METADATA, PENDING, WEIGHTS, StorePart, TableEntry
from flashstream.store.roles import TableKey
from flashstream.utils import files
from flashstream.utils.paths import check_directory_name
from flashstream.utils.progress import ProgressCallback, ignore_progress

LOCK = "flashstream.lock"
OBSOLETE = "flashstream.obsolete"  # marks a directory that could not be deleted yet
_SYSTEM_FILES = {"lost+found", ".DS_Store", "desktop.ini", "Thumbs.db"}
_NOT_CONTENT = {LOCK, PENDING + files.PARTIAL_SUFFIX, *_SYSTEM_FILES}
_SYNC_BYTES = 32 << 20  # dirty pages count against a memory limit


def pad_to_chunks(table: Table, rows: np.ndarray) -> np.ndarray:
    """Pad uint8 `rows` to the chunk size of `table`."""
    return np.pad(rows, ((0, 0), (0, table.chunk_bytes - rows.shape[1])))


def pack_table(
    key: TableKey, parts: dict[str, tuple[Matrix, np.ndarray]]
) -> tuple[Table, np.ndarray]:
    """Return a table and its chunks, given each matrix and its encoded vectors by name."""
    table = Table.from_matrices(key, {name: matrix for name, (matrix, _) in parts.items()})
    chunks = np.zeros((table.chunk_count, table.chunk_bytes), np.uint8)
    for name, matrix in table.matrices.items():
        padding = table.chunk_count * matrix.vectors_per_chunk - len(parts[name][1])
        vectors = np.pad(parts[name][1], ((0, padding), (0, 0)))
        chunks[:, matrix.offset : matrix.end] = vectors.reshape(table.chunk_count, -1)
    return table, chunks


def _iter_numbered_names(name: str) -> Iterable[str]:
    return (f"{name}-{n}" if n > 1 else name for n in range(1, 1000))


def _delete_or_mark_obsolete(directory: Path) -> None:
    """exFAT on Windows, and NFS, refuse to delete open files. The next writer retries."""
    shutil.rmtree(directory, ignore_errors=True)
    if directory.is_dir() and not directory.is_symlink():
        (directory / OBSOLETE).touch()


class StoreWriter:
    """Holds a store's lock. Call `begin_part`, `write_table` for each table, and then `commit`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        check_directory_name(root)
        if root.exists() and not root.is_dir():
            raise StoreError(f"{root} is a file; a store is a directory")
        names = {path.name for path in root.iterdir()} - _NOT_CONTENT if root.exists() else set()
        names = {name for name in names if not name.startswith(files.APPLE_DOUBLE_PREFIX)}
        if names and not names & {METADATA, PENDING}:
            raise StoreError(f"{root} is not empty and is not a store; choose another directory")
        self.parts = self._read_committed_parts()
        self._lock = FileLock(root / LOCK, blocking=False)
        self._metadata_lock = threading.Lock()

    def _read_committed_parts(self) -> dict[str, StorePart]:
        return manifest.read_manifest(self.root) if (self.root / METADATA).exists() else {}

    def __enter__(self) -> Self:
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise StoreError(f"another process is writing to {self.root}") from None
        self.parts = self._read_committed_parts()
        for marker in list(self.root.rglob(OBSOLETE)):
            _delete_or_mark_obsolete(marker.parent)
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):
            (self.root / LOCK).unlink()
        self._lock.release()

    def read_pending(self) -> dict[str, str]:
        return manifest.read_pending(self.root)

    def _remove_directory(self, directory: str) -> None:
        if directory in {path.name for path in self.root.iterdir()}:
            _delete_or_mark_obsolete(self.root / directory)

    def begin_part(self, name: str, key: str) -> None:
        """Start the part `name`, or resume it if the same `key` was left unfinished."""
        pending, used = self.read_pending(), {part.directory for part in self.parts.values()}
        is_unfinished = pending and pending["folder"] not in used
        if is_unfinished and (pending["part"], pending["key"]) == (name, key):
            directory = pending["folder"]
        else:
            if is_unfinished:
                self._remove_directory(pending["folder"])
            unused_names = (c for c in _iter_numbered_names(name) if c not in used)
            directory = next(c for c in unused_names if not (self.root / c).exists())
            marker = {"part": name, "key": key, "folder": directory}
            files.write_durably(self.root / PENDING, json.dumps(marker).encode())
        self._part_name, self.part = name, StorePart(directory, key, {}, {})

    def require_space(self, nbytes: int) -> None:
        files.require_disk_space(self.root, int(nbytes * 1.01))

    def _make_entry(self, table: Table, path: str, stamp: str) -> TableEntry:
        metadata = (self.root / path / METADATA).read_bytes()
        return TableEntry(table, path, stamp, manifest.compute_digest(metadata))

    def resume_table(self, table: Table) -> bool:
        """Adopt `table` and return True if an earlier run wrote it completely."""
        path = f"{self.part.directory}/{table.name}"
        try:
            with (self.root / path / shard.SHARD).open("rb") as file:
                file.seek(table.nbytes)
                entry = self._make_entry(table, path, file.read(shard.STAMP_BYTES).decode())
            for _ in shard.Shard(self.root, entry).iter_batches():
                pass
        except (OSError, ValueError, StoreError):
            return False
        self.part.entries[table.name] = entry
        return True

    def read_batches(self, table: Table) -> Iterable[np.ndarray]:
        """Return the chunks of a table of the part that is being written."""
        return shard.Shard(self.root, self.part.entries[table.name]).iter_batches()

    def _write_shard(self, table: Table, path: str, batches: Iterable[np.ndarray]) -> TableEntry:
        shape = (table.chunk_count, table.chunk_bytes - CRC_BYTES)
        with self._metadata_lock:
            self._write_metadata(path, shape)
        shard_path = self.root / path / shard.SHARD
        shard_path.parent.mkdir(parents=True, exist_ok=True)
        checksums, dirty_bytes = bytearray(), 0
        with files.write_atomically(shard_path, is_commit=False, locked=True) as file:
            files.disable_compression(file)
            for batch in batches:
                checksums += shard.write_checksums(batch)
                dirty_bytes += file.write(batch.data)
                if dirty_bytes > _SYNC_BYTES:
                    files.flush_to_disk(file)
                    dirty_bytes = 0
            stamp = manifest.compute_digest(bytes(checksums))
            file.writelines(shard.iter_trailer(table, stamp))
            files.flush_to_disk(file)
        for directory in shard_path.parent.relative_to(self.root).parents:  # which may be new
            files.sync_directory(self.root / directory, is_commit=False)
        return self._make_entry(table, path, stamp)

    def _write_metadata(self, path: str, shape: tuple[int, int]) -> None:
        """zarr-python composes the metadata in memory, as it would not sync it to disk."""
        documents: dict[str, Any] = {}
        zarr.create_array(
            documents,
            name=path,
            shape=shape,
            shards=shape,
            chunks=(1, shape[1]),
            dtype="uint8",
            compressors=[Crc32cCodec()],
        )
        del documents[METADATA]  # writing the root's metadata is the commit
        for name, document in documents.items():
            if name == f"{path}/{METADATA}" or not (self.root / name).exists():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                files.write_durably(self.root / name, document.to_bytes(), is_commit=False)

    def write_table(self, table: Table, batches: Iterable[np.ndarray]) -> None:
        """Write [chunks, chunk_bytes] arrays in order. Threads may write different tables."""
        path = f"{self.part.directory}/{table.name}"
        self.part.entries[table.name] = self._write_shard(table, path, batches)

    def copy_tables(
        self,
        source_root: Path,
        entries: Collection[TableEntry],
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        """Write tables of a committed part, except those that an earlier run has copied."""
        copied_bytes, total_bytes = 0, sum(entry.table.nbytes for entry in entries)
        for entry in entries:
            table = entry.table
            if not self.resume_table(table) or self.part.entries[table.name].stamp != entry.stamp:
                self.require_space(table.nbytes)
                self.write_table(table, shard.Shard(source_root, entry).iter_batches())
            progress("Copying", copied_bytes := copied_bytes + table.nbytes, total_bytes)

    def _find_unused_path(self, base_path: str, current: TableEntry | None) -> str:
        paths = (p for p in _iter_numbered_names(base_path) if not (current and current.path == p))
        return next(path for path in paths if not (self.root / path / OBSOLETE).exists())

    def replace_weights(self, tables: Iterable[tuple[Table, Iterable[np.ndarray]]]) -> None:
        """Atomically replace committed tables with `tables`, which hold the same values."""
        part = self.parts[WEIGHTS]
        old = dict(part.entries)
        for table, batches in tables:
            path = self._find_unused_path(f"{part.directory}/{table.name}", old.get(table.name))
            part.entries[table.name] = self._write_shard(table, path, batches)
        manifest.write_manifest(self.root, self.parts)
        for name, entry in old.items():
            if part.entries[name] is not entry:
                _delete_or_mark_obsolete(self.root / entry.path)

    def retain_tables(self, names: Collection[str]) -> None:
        """Delete the tables of the current part that are not in `names`."""
        for name in self.part.entries.keys() - names:
            shutil.rmtree(self.root / self.part.entries.pop(name).path)

    def commit(self, info: dict[str, Any], content_hash: str | None = None) -> StorePart:
        """Publish the current part. Changed weights invalidate the parts that depend on them.

        `content_hash` is that of an earlier part, if this one is known to have the same values.
        """
        part = self.part
        part.info, part.entries = info, dict(sorted(part.entries.items()))
        stamps = [entry.stamp for entry in part.entries.values()]
        part.content_hash = content_hash or manifest.compute_digest(stamps)
        old = retained = self.parts
        if self._part_name == WEIGHTS and old and old[WEIGHTS].content_hash != part.content_hash:
            is_same_source = old[WEIGHTS].key == self.part.key  # and so has the same tokens
            retained = {DRAFT: old[DRAFT]} if is_same_source and DRAFT in old else {}
        self.parts = {**retained, self._part_name: self.part}
        manifest.write_manifest(self.root, self.parts)
        files.sync_directory(self.root.absolute().parent)
        for name, old_part in old.items():
            if self.parts.get(name) is not old_part:
                self._remove_directory(old_part.directory)
        (self.root / PENDING).unlink()
        return self.part
