"""Segments of remote files, spooled on disk while a conversion needs them."""

import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import google_crc32c

SEGMENT_BYTES = 8 << 20
_MIN_SEGMENT_BYTES = 16 << 10
_MIN_SEGMENT_COUNT = 32  # so that a small file also uses all connections


class FileSegment(NamedTuple):
    file_index: int  # among the checkpoint's weight files
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> range:
        return range(self.start, self.stop)

    def clip_to(self, span: range) -> "FileSegment":
        return FileSegment(self.file_index, max(self.start, span.start), min(self.stop, span.stop))


class SegmentGrid(NamedTuple):
    """Divides the bytes `start` to `stop` of a file evenly, whichever tensors they belong to."""

    file_index: int
    start: int
    stop: int

    @property
    def segment_bytes(self) -> int:
        return min(SEGMENT_BYTES, max(self.stop // _MIN_SEGMENT_COUNT, _MIN_SEGMENT_BYTES))

    def get_segment(self, offset: int) -> FileSegment:
        start = offset - (offset - self.start) % self.segment_bytes
        return FileSegment(self.file_index, start, min(start + self.segment_bytes, self.stop))

    def get_segments(self, span: range) -> list[FileSegment]:
        """Return the segments that overlap `span`."""
        if (start := max(span.start, self.start)) >= (stop := min(span.stop, self.stop)):
            return []
        starts = range(self.get_segment(start).start, stop, self.segment_bytes)
        return list(map(self.get_segment, starts))


class SegmentDirectory:
    """Each file's name has its segment and checksum, so it can be validated without fsync."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _get_path(self, segment: FileSegment, checksum: int) -> Path:
        return self.directory / "-".join(map(str, (*segment, checksum)))

    def recover(self, is_valid: Callable[[FileSegment, int], bool]) -> dict[FileSegment, Path]:
        """Return an earlier run's intact segments that pass `is_valid`, and delete the rest."""
        paths = {}
        for path in sorted(self.directory.glob("*"), key=os.path.getmtime):
            numbers = [int(word) for word in path.name.split("-") if word.isdecimal()]
            if len(numbers) == 4 and is_valid(segment := FileSegment(*numbers[:3]), numbers[3]):
                data = path.read_bytes()
                if data and path == self._get_path(segment, google_crc32c.value(data)):
                    paths[segment] = path
                    continue
            path.unlink(missing_ok=True)
        return paths

    def write(self, segment: FileSegment, chunks: Iterable[bytes]) -> tuple[Path, int]:
        """Return the segment's path and its CRC-32C."""
        self.directory.mkdir(exist_ok=True)
        partial, checksum = self.directory / f"partial{threading.get_ident()}", 0
        with partial.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                checksum = google_crc32c.extend(checksum, chunk)
        return partial.replace(self._get_path(segment, checksum)), checksum
