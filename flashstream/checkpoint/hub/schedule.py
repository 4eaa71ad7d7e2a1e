"""The order in which a conversion reads segments."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.hub.segments import FileSegment, SegmentGrid
from flashstream.checkpoint.table_specs import TableSpec


class TensorRead(NamedTuple):
    grid: SegmentGrid  # of its file
    tensor: range
    span: range


class SegmentRead(NamedTuple):
    """A segment is read between these two fractions of a table's chunks."""

    start: float
    end: float
    segment: FileSegment


type TraceReads = Callable[[TensorView], list[TensorRead]]  # without performing them


def _find_spans(view: TensorView, trace_reads: TraceReads) -> Iterator[tuple[SegmentGrid, range]]:
    """Yield the byte span of each tensor under `view` (codes, scales), from its outer rows."""
    untransposed = replace(view, is_transposed=False)
    rows = untransposed.slice_rows(0, 1), untransposed.slice_rows(untransposed.row_count - 1, 1)
    reads = [read for row in rows for read in trace_reads(row)]
    for grid, tensor in dict.fromkeys((read.grid, read.tensor) for read in reads):
        spans = [read.span for read in reads if (read.grid, read.tensor) == (grid, tensor)]
        yield grid, range(min(span.start for span in spans), max(span.stop for span in spans))


def _find_segment_reads(
    grid: SegmentGrid, span: range, start: float, end: float
) -> Iterator[SegmentRead]:
    """Yield the reads of `span`, which is read in order between the fractions `start` and `end`."""
    fraction_per_byte = (end - start) / len(span)
    for segment in grid.get_segments(span):
        clipped = segment.clip_to(span)
        offsets = clipped.start - span.start, clipped.stop - span.start
        read_start, read_end = (start + fraction_per_byte * offset for offset in offsets)
        yield SegmentRead(read_start, read_end, segment)


class TableReads:
    def __init__(self, spec: TableSpec, trace_reads: TraceReads) -> None:
        reads: list[SegmentRead] = []
        self.file_indices: set[int] = set()
        for data in spec.inputs.values():
            for view, start, end in data.iter_view_fractions():
                for grid, span in _find_spans(view, trace_reads):
                    self.file_indices.add(grid.file_index)
                    if view.is_transposed:  # each column reads part of every row
                        reads += (SegmentRead(start, end, s) for s in grid.get_segments(span))
                    else:
                        reads += _find_segment_reads(grid, span, start, end)
        # The fraction after which each segment is read no more, in the order of the first reads.
        self.segments: dict[FileSegment, float] = {}
        for read in sorted(reads):
            self.segments[read.segment] = max(self.segments.get(read.segment, 0), read.end)
        self.pinned_bytes = sum(p.nbytes for p in {n.segment for n in reads if n[:2] == (0, 1)})
        self._unreleased = sorted(self.segments, key=self.segments.__getitem__, reverse=True)
        self._fraction_done = -1.0

    def release_segments(self, fraction_done: float) -> list[FileSegment]:
        """Return the segments that have had their last read since the previous call."""
        self._fraction_done, released = fraction_done, []
        while self._unreleased and self.segments[self._unreleased[-1]] <= fraction_done:
            released.append(self._unreleased.pop())
        return released

    def iter_upcoming(self) -> Iterator[FileSegment]:
        return (segment for segment, end in self.segments.items() if end > self._fraction_done)


class FetchSchedule:
    """The tables to write. They begin in order, and several run concurrently."""

    def __init__(self, tables: Sequence[TableReads] = ()) -> None:
        self.waiting, self.running = list(tables), list[TableReads]()
        # For each segment: the tables that are unfinished, and of those, the ones yet to read it.
        self.table_counts = Counter(segment for table in tables for segment in table.segments)
        self.reader_counts = self.table_counts.copy()

    def begin_table(self, table: TableReads) -> None:
        self.waiting.remove(table)
        self.running.append(table)

    def advance_table(self, table: TableReads, fraction_done: float) -> bool:
        """Return whether any segment was released."""
        self.reader_counts.subtract(released := table.release_segments(fraction_done))
        return bool(released)

    def finish_table(self, table: TableReads) -> None:
        self.advance_table(table, float("inf"))
        self.running.remove(table)
        self.table_counts.subtract(table.segments.keys())

    def iter_upcoming(self, requested: Iterable[FileSegment] = ()) -> Iterator[FileSegment]:
        """Yield segments from the most urgent. `requested` ones rank after the running tables'."""
        for table in self.running:
            yield from table.iter_upcoming()
        yield from requested
        for table in self.waiting:
            yield from table.segments
