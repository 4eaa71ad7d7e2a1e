"""Serve a checkpoint's reads from the spool, or trace them without fetching anything.

A conversion makes some decisions from a sample of rows (`magnitudes.py`). Requesting thousands of
single rows would take longer than downloading the weights. So sampling is first traced on zeros,
which reveals the rows that it reads and gives the default decisions. Those rows are saved as they
are fetched, and sampled at the end. A layer whose decisions then differ is converted again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.formats.weight_file import StridedRange, WeightFile
from flashstream.checkpoint.hub.remote_file import RemoteWeightFile
from flashstream.checkpoint.hub.schedule import TensorRead
from flashstream.checkpoint.hub.segments import FileSegment, SegmentDirectory
from flashstream.checkpoint.hub.spool import Spool
from flashstream.errors import CheckpointError

SEGMENTS, SAMPLES = "pieces", "samples"  # an unfinished pull has directories with these names


class Fetcher:
    """While one thread traces or samples, no other may read."""

    def __init__(self, files: Sequence[RemoteWeightFile], work_directory: Path) -> None:
        self._files = files
        self.spool = Spool(files, work_directory / SEGMENTS)
        self.read_indices: set[int] = set()  # of the files from which any tensor has been read
        self._traced_reads: list[TensorRead] | None = None
        self._sampled_indices: set[int] | None = None
        self._sample_directory = SegmentDirectory(work_directory / SAMPLES)
        self._sample_paths = self._sample_directory.recover(self._is_sample_journalled)
        self._samples_by_segment: dict[FileSegment, set[FileSegment]] = {}

    def _is_sample_journalled(self, sample: FileSegment, checksum: int) -> bool:
        """Return whether `sample` was copied from a segment of its file's current attempt."""
        if sample.file_index >= len(self._files):
            return False
        file = self._files[sample.file_index]
        return file.grid.get_segment(sample.start).start in file.state.checksums

    def _save_sample(self, sample: FileSegment, segment: FileSegment, path: Path) -> None:
        if sample not in self._sample_paths:
            with path.open("rb", buffering=0) as file:
                file.seek(sample.start - segment.start)
                data = file.read(sample.nbytes)
            self._sample_paths[sample] = self._sample_directory.write(sample, [data])[0]

    def save_samples(self, segment: FileSegment, path: Path) -> None:
        for sample in self._samples_by_segment.get(segment, ()):
            self._save_sample(sample, segment, path)

    def _read_segment(self, segment: FileSegment, runs: StridedRange, out: np.ndarray) -> bool:
        if self._sampled_indices is None:
            with self.spool.pin_segment(segment) as path:
                return runs.read_from(path, segment.span, out)
        if (sample := segment.clip_to(runs.span)) not in self._sample_paths:
            with self.spool.pin_segment(segment) as path:
                self._save_sample(sample, segment, path)
        return runs.read_from(self._sample_paths[sample], sample.span, out)

    def read(
        self, file: RemoteWeightFile, tensor: range, runs: StridedRange, out: np.ndarray
    ) -> bool:
        grid = file.grid
        if runs.span.stop > tensor.stop:
            return False
        if self._traced_reads is not None:
            self._traced_reads.append(TensorRead(grid, tensor, runs.span))
        if self._sampled_indices is not None and grid.file_index not in self._sampled_indices:
            out[:] = 0
            return True
        self.read_indices.add(grid.file_index)
        if runs.start < grid.start and not runs.read_from(file.local_path, range(grid.start), out):
            return False
        return all(self._read_segment(s, runs, out) for s in grid.get_segments(runs.span))

    @contextmanager
    def read_samples(self, file_indices: set[int]) -> Iterator[None]:
        """Serve reads from the saved samples. Files outside `file_indices` read as zeros."""
        self._sampled_indices = file_indices
        try:
            yield
        finally:
            self._sampled_indices = None

    @contextmanager
    def _trace_reads(self) -> Iterator[list[TensorRead]]:
        self._traced_reads = []
        try:
            with self.read_samples(set()):
                yield self._traced_reads
        finally:
            self._traced_reads = None

    def trace_source(self, view: TensorView) -> list[TensorRead]:
        with self._trace_reads() as reads, suppress(CheckpointError):  # the real read reports it
            view.read()
        return reads

    @contextmanager
    def trace_samples(self) -> Iterator[None]:
        """Register the rows that are read, so that they are saved when they are fetched."""
        with self._trace_reads() as reads:
            yield
        for grid, _, span in reads:
            for segment in grid.get_segments(span):
                self._samples_by_segment.setdefault(segment, set()).add(segment.clip_to(span))

    def open_file(self, path: Path) -> WeightFile:
        return _FetchedFile(self, next(file for file in self._files if file.path == path))


class _FetchedFile(WeightFile):
    is_complete = False

    def __init__(self, fetcher: Fetcher, file: RemoteWeightFile) -> None:
        super().__init__(file.path)
        self._fetcher, self._file = fetcher, file

    @property
    def size(self) -> int:
        return self._file.size

    def read(self, tensor: range, runs: StridedRange, out: np.ndarray) -> bool:
        return self._fetcher.read(self._file, tensor, runs, out)
