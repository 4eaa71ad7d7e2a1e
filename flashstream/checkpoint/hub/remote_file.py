"""A weight file on the Hub, and the verification that the bytes read match the Hub's hash.

A segment's CRC-32C is journalled when it is first fetched, and any later copy must match it. So the
converter may read a segment before or after the SHA-256 reaches it, or fetch it again, and still
reads the bytes that are hashed.
"""

import hashlib
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.hub import hashing
from flashstream.checkpoint.hub.client import HubFile
from flashstream.checkpoint.hub.journal import FileState, PullJournal
from flashstream.checkpoint.hub.segments import FileSegment, SegmentDirectory, SegmentGrid
from flashstream.errors import HubError
from flashstream.store.manifest import compute_digest
from flashstream.store.shard import get_file_version
from flashstream.utils.files import sync_file
from flashstream.utils.progress import ProgressCallback

REJECTED = ".rejected"  # suffix of a marker: the copy in Hugging Face's cache is corrupt
_FIRST_HEADER_BYTES = 32 << 10
_MAX_REFETCH_COUNT = 3


class RemoteWeightFile(WeightFile):
    """`path` has the start of the file. The rest is in Hugging Face's cache, or is streamed."""

    is_complete = False

    def __init__(self, path: Path, remote: HubFile, index: int, journal: PullJournal) -> None:
        """Fetch the header."""
        super().__init__(path)
        self.remote, self.name, self.journal = remote, remote.name, journal
        self._rejection_marker = path.with_name(path.name + REJECTED)
        self.cached_path = None if self._rejection_marker.exists() else remote.find_in_hub_cache()
        if journal.is_invalidated(self.name):
            path.unlink(missing_ok=True)
        self._fetch_header()
        with path.open("rb") as file:
            self.header_hash = hashlib.file_digest(file, "sha256").hexdigest()
        self.local_path = self.cached_path or path  # has the bytes before the grid's start
        self.grid = SegmentGrid(index, self.local_path.stat().st_size, self.size)
        cached_version = self.cached_path and get_file_version(self.cached_path.stat())
        identity = self.header_hash, cached_version, self.grid.segment_bytes, hashing.STATE_FORMAT
        journal.open_file(self.name, compute_digest([remote.etag, *identity]))

    @property
    def size(self) -> int:
        return self.remote.size

    @property
    def state(self) -> FileState:
        return self.journal.files[self.name]

    @property
    def streamed_bytes(self) -> int:
        return self.grid.stop - self.grid.start

    def _extend_header(self, nbytes: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            span = range(file.tell(), min(nbytes, self.size))
            if self.cached_path and span:
                with self.cached_path.open("rb") as cached_file:
                    cached_file.seek(span.start)
                    file.write(cached_file.read(len(span)))
            else:
                file.writelines(self.remote.read(span))
        sync_file(self.path)

    def _fetch_header(self) -> None:
        """Fetch a prefix of deterministic length, so that `header_hash` identifies the file."""
        if len(self.remote.expected_hash or "") == hashing.GIT_HASH_DIGITS:
            self._extend_header(self.size)  # the Hub keeps only files of a few MB in Git itself
        elif self.path.suffix == ".safetensors":
            self._extend_header(8)
            with self.path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
            self._extend_header(8 + length if length <= files.MAX_JSON_BYTES else 0)
        else:
            self._fetch_gguf_header()

    def _fetch_gguf_header(self) -> None:
        """Double the prefix until it parses, since a GGUF header does not state its length."""
        from flashstream.checkpoint.gguf import reader

        nbytes = _FIRST_HEADER_BYTES
        existing_bytes = self.path.stat().st_size if self.path.exists() else 0
        while nbytes < min(self.size, reader.MAX_HEADER_BYTES):
            if nbytes >= existing_bytes:
                self._extend_header(nbytes)
                with suppress(reader.TruncatedHeaderError):
                    reader.read_header(self)
                    return
            nbytes *= 2
        self._extend_header(nbytes)  # opening the checkpoint reports any error

    def _reject(self) -> NoReturn:
        discard_unverified([self])
        cause = f"{self.name} was corrupted in transit, and"
        if self.cached_path:
            self._rejection_marker.touch()
            cause = f"{self.cached_path}, in Hugging Face's cache,"
        raise HubError(
            f"cannot fetch {self.remote.model}, as {cause} does not match the Hub's SHA-256: run "
            "the command again to fetch that file again."
        )

    def fetch_segment(
        self, segment: FileSegment, directory: SegmentDirectory, stopped: threading.Event
    ) -> Path:
        for _ in range(_MAX_REFETCH_COUNT):
            path, checksum = directory.write(segment, self.remote.read(segment.span, stopped))
            if segment.start not in self.state.checksums:
                self.journal.record_segment(self.name, segment.start, checksum)
            if self.state.checksums[segment.start] == checksum:
                return path
            path.unlink()
        self._reject()

    def get_unhashed_span(self) -> range:
        """Return the streamed bytes that the SHA-256 has yet to cover."""
        start = self.size if self.state.is_verified else self.state.hashed_bytes
        return range(max(start, self.grid.start), self.size)

    def hash_segment(self, segment: FileSegment, path: Path) -> None:
        """Hash `segment`, the next in order. After the last, compare with the Hub's hash."""
        hasher, paths = hashing.ResumableSha256(), [path]
        if self.state.hashed_bytes:
            hasher.restore_state(self.state.hash_state)
        else:
            paths.insert(0, self.path)
        for input_path in paths:
            with input_path.open("rb", buffering=0) as file:
                while block := file.read(hashing.BLOCK_BYTES):
                    hasher.update(block)
        if segment.stop < self.size:
            self.journal.record_hashed(self.name, segment.stop, hasher.save_state())
        elif self.remote.expected_hash in (None, hasher.hexdigest()):
            self.journal.record_verified(self.name)
        else:
            self._reject()

    def verify_local_copy(self, progress: ProgressCallback) -> None:
        """Verify a file that is entirely local, so that none of it is streamed."""
        if self.state.is_verified:
            return
        with self.local_path.open("rb") as file:
            header_hash = hashlib.sha256(file.read(self.path.stat().st_size)).hexdigest()
        has_same_header = header_hash == self.header_hash
        if not (has_same_header and self.remote.matches_file(self.local_path, progress)):
            self._reject()
        self.journal.record_verified(self.name)


def discard_unverified(weight_files: Iterable[RemoteWeightFile]) -> bool:
    """Make the next pull restart the unverified `weight_files`. Return whether there are any."""
    if not (unverified := [file for file in weight_files if not file.state.is_verified]):
        return False
    unverified[0].journal.invalidate_files([file.name for file in unverified])
    return True
