"""Fetch and hash segments ahead of a conversion, in a directory of bounded size.

SHA-256 is sequential, so a file is fetched from start to end, unused tensors included. Where a
table reads the file in another order, hashed segments wait on disk. If they fill `CAPACITY_BYTES`
and every writer is blocked, the spool grows into the space that the store has yet to use. Beyond
that, it evicts segments and fetches them again.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from flashstream.checkpoint.hub.remote_file import RemoteWeightFile
from flashstream.checkpoint.hub.schedule import FetchSchedule, TableReads
from flashstream.checkpoint.hub.segments import FileSegment, SegmentDirectory
from flashstream.utils.files import translate_write_errors
from flashstream.utils.sizes import MIB

CAPACITY_BYTES = 704 * MIB  # with samples, headers and out-of-order segments, under 1 GiB
MAX_CONNECTIONS = 12


class Spool:
    """Converting threads call `pin_segment` to read. Each fetch and hash has its own thread."""

    def __init__(self, files: Sequence[RemoteWeightFile], directory: Path) -> None:
        self._files, self._directory = files, SegmentDirectory(directory)
        self._paths = self._directory.recover(self._has_checksum)  # from the oldest
        self._fetching: set[FileSegment] = set()
        self._hashing: set[FileSegment] = set()
        self._pin_counts = Counter[FileSegment]()
        self._schedule, self._is_scheduled = FetchSchedule(), False
        self._required_indices: set[int] = set()  # of the files that must be hashed to their end
        self._is_draining = False
        self._growth_bytes = 0  # requested by stalls, and granted within the disk bound
        self._overflow_bytes = 0  # past that bound, for a table that needs more at once
        self._get_extra_capacity: Callable[[], int] = lambda: 0
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._error: BaseException | None = None
        self.on_fetched: Callable[[FileSegment, Path], None] = lambda segment, path: None

    def _has_checksum(self, segment: FileSegment, checksum: int) -> bool:
        files, (index, start, _) = self._files, segment
        return index < len(files) and files[index].state.checksums.get(start) == checksum

    # Called by the converter.

    def set_schedule(
        self,
        tables: Sequence[TableReads],
        required_indices: set[int],
        get_extra_capacity: Callable[[], int],
    ) -> None:
        with self._changed:
            self._schedule, self._is_scheduled = FetchSchedule(tables), True
            self._required_indices, self._get_extra_capacity = required_indices, get_extra_capacity
            self._dispatch()

    @contextmanager
    def track_table(self, table: TableReads) -> Iterator[Callable[[float], None]]:
        """Wait until the pinned segments of `table` fit. Yield a callback for its progress."""

        def has_capacity() -> bool:
            other_bytes = sum(other.pinned_bytes for other in self._schedule.running)
            total_bytes = other_bytes + table.pinned_bytes
            return not (other_bytes and table.pinned_bytes) or total_bytes < CAPACITY_BYTES * 3 // 4

        def advance(fraction_done: float) -> None:
            with self._changed:
                if self._schedule.advance_table(table, fraction_done):
                    self._dispatch()

        with self._changed:
            self._wait_until(has_capacity)
            self._schedule.begin_table(table)
        try:
            yield advance
        except BaseException as error:  # another table may be waiting for this one's capacity
            self._fail(error)
            raise
        with self._changed:
            self._schedule.finish_table(table)
            self._overflow_bytes = 0
            self._dispatch()
            self._changed.notify_all()

    @contextmanager
    def pin_segment(self, segment: FileSegment) -> Iterator[Path]:
        """Wait for the segment, and yield its file."""
        try:
            with self._changed:
                self._pin_counts[segment] += 1
                if segment not in self._paths:
                    self._dispatch()
                    self._wait_until(lambda: segment in self._paths)
                path = self._paths[segment]
            yield path
        finally:
            with self._changed:
                self._pin_counts -= Counter([segment])

    def wait_until_verified(self) -> None:
        files = [self._files[index] for index in self._required_indices]
        with self._changed:
            self._is_draining = True
            self._dispatch()
            self._wait_until(lambda: all(file.state.is_verified for file in files))
            self._is_draining = False

    def get_paths(self) -> dict[FileSegment, Path]:
        with self._changed:
            return self._paths.copy()

    def stop(self) -> None:
        """Threads that wait for a segment get InterruptedError."""
        with self._changed:
            self._stopped.set()
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self.stop()

    # With the lock held.

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: condition() or self._stopped.is_set())
        if not condition():
            raise self._error or InterruptedError()

    def _get_capacity(self) -> int:
        growth_bytes = min(self._growth_bytes, self._get_extra_capacity())
        return CAPACITY_BYTES + growth_bytes + self._overflow_bytes

    def _needs_hash(self, segment: FileSegment) -> bool:
        is_required = segment.file_index in self._required_indices
        return is_required and segment.start in self._files[segment.file_index].get_unhashed_span()

    def _is_pinned(self, segment: FileSegment) -> bool:
        return segment in self._pin_counts or segment in self._hashing

    def _is_needed(self, segment: FileSegment) -> bool:
        is_unread = self._schedule.reader_counts[segment] > 0
        return is_unread or self._is_pinned(segment) or self._needs_hash(segment)

    def _iter_fetch_order(self) -> Iterator[FileSegment]:
        """Yield each upcoming segment after the unhashed ones that precede it in its file.

        Once all unhashed bytes fit, the tables' own order is used, so that the last table is
        converted while it is fetched.
        """
        files = (self._files[index] for index in sorted(self._required_indices))
        # In each file, from the first segment that is neither hashed nor yielded.
        spans = {file.grid.file_index: file.get_unhashed_span() for file in files}
        is_in_file_order = sum(map(len, spans.values())) > CAPACITY_BYTES * 3 // 4

        def iter_unhashed(index: int, stop: int) -> Iterator[FileSegment]:
            while (span := spans[index]) and span.start < stop:
                yield (segment := self._files[index].grid.get_segment(span.start))
                spans[index] = range(segment.stop, span.stop)

        for segment in self._schedule.iter_upcoming(self._pin_counts):
            if is_in_file_order and self._needs_hash(segment):
                yield from iter_unhashed(segment.file_index, segment.stop)
            else:
                yield segment
        for index in spans:
            yield from iter_unhashed(index, spans[index].stop)

    def _is_stalled(self) -> bool:
        """Whether every converting thread waits for a segment, and nothing is in progress."""
        blocked_count = sum(n for s, n in self._pin_counts.items() if s not in self._paths)
        is_blocked = self._is_draining or blocked_count >= max(len(self._schedule.running), 1)
        return is_blocked and not self._fetching and not self._hashing

    def _evict_latest(self, nbytes: int, urgent: set[FileSegment]) -> int:
        """Evict `nbytes` of the segments that are needed last, and return the shortfall."""
        for segment in reversed(dict.fromkeys(self._schedule.iter_upcoming())):
            if segment in self._paths and segment not in urgent and not self._is_pinned(segment):
                self._paths.pop(segment).unlink()
                if (nbytes := nbytes - segment.nbytes) <= 0:
                    return 0
        return nbytes

    def _resolve_stall(self, urgent: set[FileSegment]) -> None:
        step_bytes = max(CAPACITY_BYTES // 4, 1)
        if self._growth_bytes < self._get_extra_capacity():
            self._growth_bytes += step_bytes
        else:
            self._overflow_bytes += self._evict_latest(step_bytes, urgent)

    def _evict_excess(self) -> None:
        """Evict to capacity. An unfinished table's segments stay if they fit, for a resumed run."""
        excess_bytes = sum(s.nbytes for s in {*self._paths, *self._fetching}) - self._get_capacity()
        for segment in [segment for segment in self._paths if not self._is_needed(segment)]:
            is_obsolete = self._is_scheduled and not self._schedule.table_counts[segment]
            if excess_bytes > 0 or is_obsolete:
                self._paths.pop(segment).unlink()
                excess_bytes -= segment.nbytes
        if excess_bytes > 0:  # the store has taken the space that the spool had grown into
            running_segments = (table.iter_upcoming() for table in self._schedule.running)
            self._evict_latest(excess_bytes, set(chain(*running_segments)))

    def _start_prefetches(self) -> set[FileSegment] | None:
        """Start fetches. If capacity runs out, return the segments ahead of the first
        missing one.
        """
        used_bytes = sum(s.nbytes for s in (*self._paths, *self._fetching) if self._is_needed(s))
        # The margin retains segments just released, as the last read of each is only estimated.
        free_bytes = self._get_capacity() - CAPACITY_BYTES // 12 - used_bytes
        urgent: set[FileSegment] = set()
        for segment in self._iter_fetch_order():
            if len(self._fetching) >= MAX_CONNECTIONS:
                break
            if segment not in self._paths and segment not in self._fetching:
                if (free_bytes := free_bytes - segment.nbytes) < 0:
                    return urgent
                self._start_task(self._fetch_segment, segment, self._fetching)
            urgent.add(segment)
        return None

    def _dispatch(self) -> None:
        """Start all the work that the current state allows."""
        if self._stopped.is_set():
            return
        for index in {s.file_index for s in self._paths} - {s.file_index for s in self._hashing}:
            span = (file := self._files[index]).get_unhashed_span()
            if span and (segment := file.grid.get_segment(span.start)) in self._paths:
                self._start_task(self._hash_segment, segment, self._hashing)
        for segment in self._pin_counts.keys() - self._paths.keys() - self._fetching:
            if not self._needs_hash(segment):
                self._start_task(self._fetch_segment, segment, self._fetching)
        while (urgent := self._start_prefetches()) is not None and self._is_stalled():
            self._resolve_stall(urgent)
        self._evict_excess()

    def _start_task(
        self, task: Callable[[FileSegment], None], segment: FileSegment, active: set[FileSegment]
    ) -> None:
        def run_task() -> None:
            try:
                with translate_write_errors(self._directory.directory):
                    task(segment)
                with self._changed:
                    active.remove(segment)
                    self._dispatch()
                    self._changed.notify_all()
            except BaseException as error:  # the threads that wait for a segment report it
                self._fail(error)

        active.add(segment)
        threading.Thread(target=run_task, daemon=True).start()

    # The tasks.

    def _fetch_segment(self, segment: FileSegment) -> None:
        file = self._files[segment.file_index]
        path = file.fetch_segment(segment, self._directory, self._stopped)
        self.on_fetched(segment, path)
        with self._changed:
            self._paths[segment] = path

    def _hash_segment(self, segment: FileSegment) -> None:
        self._files[segment.file_index].hash_segment(segment, self._paths[segment])
