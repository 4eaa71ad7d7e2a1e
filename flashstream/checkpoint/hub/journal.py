"""A log of what a pull has received, hashed and converted, from which the next run resumes.

Replay stops at the first corrupt record. Any prefix of the log is a consistent state, so records
need no fsync: work that a power failure loses is repeated.
"""

import json
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import google_crc32c

_CHECKSUM_DIGITS = 8


@dataclass
class FileState:
    """One attempt to receive a weight file."""

    identity: str  # a digest of what the attempt depends on, such as the file's header
    checksums: dict[int, int] = field(default_factory=dict)  # CRC-32C of each segment, by its start
    hashed_bytes: int = 0
    hash_state: str = ""  # of the SHA-256, after those bytes
    is_verified: bool = False


class PullJournal:
    def __init__(self, path: Path) -> None:
        self.files: dict[str, FileState] = {}
        self._table_sources: dict[str, list[str]] = {}  # file names, by the stamps of a spec
        self._path, self._lock, self._is_closed = path, threading.Lock(), False
        self._checksum = 0  # of all records so far
        with path.open("a+b") as log:
            log.seek(valid_bytes := 0)
            for line in log:
                if self._encode_line(record := line[_CHECKSUM_DIGITS:-1]) != line:
                    break
                self._apply_record(record)
                self._checksum = google_crc32c.extend(self._checksum, record)
                valid_bytes += len(line)
            log.truncate(valid_bytes)

    def _encode_line(self, record: bytes) -> bytes:
        return b"%08x%s\n" % (google_crc32c.extend(self._checksum, record), record)

    def _apply_record(self, record: bytes) -> None:
        match json.loads(record):
            case ["reset", name, identity]:
                self.files[name] = FileState(identity)
                tables = self._table_sources.items()
                self._table_sources = {key: names for key, names in tables if name not in names}
            case ["piece", name, start, checksum]:
                self.files[name].checksums[start] = checksum
            case ["hashed", name, hashed_bytes, state]:
                self.files[name].hashed_bytes, self.files[name].hash_state = hashed_bytes, state
            case ["verified", name]:
                self.files[name].is_verified = True
            case ["table", stamps, names]:
                self._table_sources[stamps] = names

    def _write_record(self, record: bytes) -> None:
        if not self._is_closed:
            with self._path.open("ab") as log:
                log.write(self._encode_line(record))
            self._checksum = google_crc32c.extend(self._checksum, record)

    def _append_record(self, *fields: Any) -> None:
        with self._lock:
            self._write_record(record := json.dumps(fields).encode())
            self._apply_record(record)

    def open_file(self, name: str, identity: str) -> None:
        """Continue the attempt at the file `name`, or start another if `identity` has changed."""
        if name not in self.files or self.files[name].identity != identity:
            self._append_record("reset", name, identity)

    def invalidate_files(self, names: Collection[str]) -> None:
        """Make the next run discard these attempts and their tables, and close the log.

        Threads that are still running keep the state that they know.
        """
        with self._lock:
            for name in names:
                self._write_record(json.dumps(["reset", name, ""]).encode())
            self._is_closed = True

    def is_invalidated(self, name: str) -> bool:
        return name in self.files and not self.files[name].identity

    def record_segment(self, name: str, start: int, checksum: int) -> None:
        self._append_record("piece", name, start, checksum)

    def record_hashed(self, name: str, hashed_bytes: int, hash_state: str) -> None:
        self._append_record("hashed", name, hashed_bytes, hash_state)

    def record_verified(self, name: str) -> None:
        self._append_record("verified", name)

    def record_table(self, stamps: str, file_names: Collection[str]) -> None:
        self._append_record("table", stamps, sorted(file_names))

    def has_table(self, stamps: str) -> bool:
        """Return whether a table was converted from exactly the bytes that are being hashed."""
        return stamps in self._table_sources

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
