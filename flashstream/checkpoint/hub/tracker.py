"""Drive the spool while tables are written, and report the download's progress."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from flashstream.checkpoint.hub.failures import AccessError
from flashstream.checkpoint.hub.fetcher import Fetcher
from flashstream.checkpoint.hub.remote_file import RemoteWeightFile, discard_unverified
from flashstream.checkpoint.hub.schedule import TableReads
from flashstream.checkpoint.hub.segments import FileSegment
from flashstream.checkpoint.source import Batches, WriteTracker
from flashstream.checkpoint.table_specs import TableSpec
from flashstream.errors import CheckpointError, HubError
from flashstream.utils.progress import ProgressCallback


class FetchTracker(WriteTracker):
    """Reports progress in download bytes: the mean of the fetched and the converted."""

    def __init__(
        self,
        fetcher: Fetcher,
        required_files: Sequence[RemoteWeightFile],
        get_reads: Callable[[TableSpec], TableReads],
        specs: list[TableSpec],
        pending: list[TableSpec],
        progress: ProgressCallback,
    ) -> None:
        super().__init__(specs, pending, progress)
        self._fetcher, self._spool, self._get_table_reads = fetcher, fetcher.spool, get_reads
        self._required_files = {file.grid.file_index: file for file in required_files}
        # In the order in which the files complete them, so that few segments have to wait.
        self.specs.sort(key=lambda s: max(get_reads(s).segments, default=FileSegment(0, 0, 0)))
        self._download_bytes = sum(file.streamed_bytes for file in required_files)
        self._missing_segments = {
            segment
            for file in required_files
            for segment in file.grid.get_segments(range(file.size))
            if segment.start not in file.state.checksums
        }
        self._missing_bytes = sum(segment.nbytes for segment in self._missing_segments)

    def start(self, spare_disk_bytes: int) -> None:
        """The spool may grow by the size of the unwritten tables, up to `spare_disk_bytes`."""
        self._spool.on_fetched = self._handle_fetched
        for segment, path in self._spool.get_paths().items():
            self._fetcher.save_samples(segment, path)
        self._spool.set_schedule(
            list(map(self._get_table_reads, self.specs)),
            set(self._required_files),
            lambda: max(min(self._total_bytes - self._written_bytes, spare_disk_bytes), 0),
        )

    def _report_progress(self) -> None:
        total_bytes = self._download_bytes
        remaining_bytes = self._total_bytes - self._written_bytes
        converted_bytes = total_bytes - total_bytes * remaining_bytes // max(self._total_bytes, 1)
        fetched_bytes = total_bytes - self._missing_bytes
        self._progress("Pulling", (fetched_bytes + converted_bytes) // 2, total_bytes)

    def _handle_fetched(self, segment: FileSegment, path: Path) -> None:
        self._fetcher.save_samples(segment, path)
        with self._lock:
            if segment in self._missing_segments and not self._is_stopped:
                self._missing_segments.remove(segment)
                self._missing_bytes -= segment.nbytes
                self._report_progress()

    @contextmanager
    def track_table(self, spec: TableSpec, batches: Batches) -> Iterator[Batches]:
        def release_segments() -> Batches:
            written_bytes = 0
            for batch in self._count_batches(batches):
                yield batch
                advance((written_bytes := written_bytes + batch.size) / spec.table.nbytes)

        reads = self._get_table_reads(spec)
        with self._spool.track_table(reads) as advance, self._discard_on_invalid_data(reads):
            yield release_segments()

    @contextmanager
    def _discard_on_invalid_data(self, reads: TableReads) -> Iterator[None]:
        """Corruption may show as NaN long before its file's hash is complete."""
        try:
            yield
        except (HubError, AccessError):
            raise
        except CheckpointError as error:
            if discard_unverified(self._required_files[index] for index in reads.file_indices):
                raise HubError(
                    f"{error}. Its file was not yet checked against the Hub's SHA-256, so it may "
                    "have been corrupted in transit: the same command fetches that file again."
                ) from error
            raise

    def wait_until_verified(self) -> None:
        self._spool.wait_until_verified()

    def stop(self) -> None:
        super().stop()
        self._spool.stop()
