"""An SQLite index of the prompt cache's files, so that a save need not list their directory.

The directory is authoritative. The index records its modification time after each update, and is
rebuilt if that differs: after a crash, or after another program has added or deleted files.
"""

import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

_LOCK_TIMEOUT_S = 60
_BEGIN_UPDATE = """
    PRAGMA cache_size = -256;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, size, mtime_ns) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS files_by_mtime ON files (mtime_ns);
    CREATE TABLE IF NOT EXISTS directory (total_bytes, mtime_ns);
"""


class _Transaction:
    """It holds the write lock, so processes that share the directory update it in turn."""

    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self._connection, self._directory = connection, directory
        connection.executescript(_BEGIN_UPDATE)
        query = "SELECT total_bytes FROM directory WHERE mtime_ns = ?"
        row = connection.execute(query, [directory.stat().st_mtime_ns]).fetchone()
        self._total_bytes = row[0] if row else 0
        if not row:
            connection.execute("DELETE FROM files")
            with os.scandir(directory) as entries:
                self.add_files(entry for entry in entries if entry.is_file())

    def add_files(self, files: Iterable[Path | os.DirEntry[str]]) -> None:
        for file in files:
            with suppress(FileNotFoundError):
                status = file.stat()
                row = (os.fsencode(file.name), status.st_size, status.st_mtime_ns)
                self._connection.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", row)
                self._total_bytes += status.st_size

    def remove_row(self, name: bytes) -> None:
        query = "DELETE FROM files WHERE name = ? RETURNING size"
        self._total_bytes -= sum(size for (size,) in self._connection.execute(query, [name]))

    def evict_files(self, max_bytes: int) -> None:
        """Delete the least recently used files, until the others take at most `max_bytes`."""
        query = "SELECT name FROM files ORDER BY mtime_ns LIMIT 1"
        while self._total_bytes > max_bytes:
            if not (row := self._connection.execute(query).fetchone()):
                self._total_bytes = 0
                return
            (self._directory / os.path.basename(os.fsdecode(row[0]))).unlink(missing_ok=True)
            self.remove_row(row[0])

    def commit(self) -> None:
        self._connection.execute("DELETE FROM directory")
        row = (self._total_bytes, self._directory.stat().st_mtime_ns)
        self._connection.execute("INSERT INTO directory VALUES (?, ?)", row)
        self._connection.execute("COMMIT")


@contextmanager
def update_index(
    index_path: Path, directory: Path, paths: Collection[Path], max_other_bytes: int
) -> Iterator[None]:
    """Evict files other than `paths` down to `max_other_bytes`, and index `paths` on exit."""
    try:
        connection = sqlite3.connect(index_path, timeout=_LOCK_TIMEOUT_S, autocommit=True)
        with closing(connection):
            transaction = _Transaction(connection, directory)
            for path in paths:
                transaction.remove_row(os.fsencode(path.name))
            transaction.evict_files(max_other_bytes)
            try:
                yield
            finally:
                transaction.add_files(paths)
                transaction.commit()
    except sqlite3.Error as error:
        if not isinstance(error, sqlite3.OperationalError):  # corrupt: the next save rebuilds it
            index_path.unlink(missing_ok=True)
        raise OSError(f"{index_path}: {error}") from error
