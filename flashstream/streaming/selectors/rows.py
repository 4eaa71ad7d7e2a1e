"""The selector for lookup tables, such as embeddings, which reads only a pass's rows.

Each table has a small dedicated buffer, so a lookup evicts no weights and needs no per-chunk state.
The buffer caches its most recently used chunks.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flashstream.kernels.device import Device
from flashstream.kernels.ops import Placement
from flashstream.planning.requirements import count_lookup_slots
from flashstream.store.buffers import Tensor
from flashstream.streaming.reader import ChunkRangeRead, TableReader, TableSource

MAX_ROWS_PER_READ = 256


class RowBuffer:
    """The slots of one lookup table, which are bound together as `matrix`."""

    def __init__(
        self, source: TableSource, address: int, reader: TableReader, device: Device
    ) -> None:
        self._source, self._reader, self._device = source, reader, device
        matrix, nbytes = source.table.matrices["rows"], source.table.chunk_bytes
        self._addresses = address + nbytes * np.arange(count_lookup_slots(source.table))
        self._rows_per_chunk = matrix.vectors_per_chunk
        matrix = replace(matrix, vector_count=len(self._addresses) * self._rows_per_chunk)
        self.matrix = device.ops.bind_matrix(matrix, Placement(self._addresses, chunk_bytes=nbytes))
        # The verified chunk in each slot, or None. The least recently used slot is first.
        self._chunk_of: dict[int, int | None] = dict.fromkeys(range(len(self._addresses)))
        self._reads: dict[int, ChunkRangeRead] = {}  # by slot

    def _select_chunks(self, rows: Sequence[int]) -> tuple[set[int], int]:
        """Return the chunks and the length of the longest prefix of `rows` that fits."""
        chunks = set[int]()
        for row_count, row in enumerate(rows):
            chunk = row // self._rows_per_chunk
            if chunk not in chunks and len(chunks) == len(self._addresses):
                return chunks, row_count
            chunks.add(chunk)
        return chunks, len(rows)

    def start_reads(self, rows: Sequence[int], is_idle: bool) -> list[int]:
        """Start loading the longest prefix of `rows` that fits. Return its rows in `matrix`.

        Unless the buffer `is_idle`, a read first waits for the launches that may use its slot.
        """
        for read in self._reads.values():  # left by an abandoned pass
            if read.outstanding:
                self._reader.wait_for_read(read)
        (chunks, row_count), chunk_of, self._reads = self._select_chunks(rows), self._chunk_of, {}
        slot_of = {chunk: slot for slot, chunk in chunk_of.items() if chunk in chunks}
        victims = [slot for slot, chunk in chunk_of.items() if chunk not in chunks]
        for chunk, slot in zip(sorted(chunks - slot_of.keys()), victims, strict=False):
            slot_of[chunk], chunk_of[slot] = slot, None
            self._reads[slot] = ChunkRangeRead(self._source, chunk, 1, int(self._addresses[slot]))
        for slot in slot_of.values():
            chunk_of[slot] = chunk_of.pop(slot)
        if self._reads and not is_idle:
            self._device.synchronize()
        self._reader.submit_reads([*self._reads.values()])
        locations = (divmod(row, self._rows_per_chunk) for row in rows[:row_count])
        return [slot_of[chunk] * self._rows_per_chunk + offset for chunk, offset in locations]

    def complete_reads(self) -> None:
        for slot, read in self._reads.items():
            self._reader.complete_read(read)
            self._chunk_of[slot] = read.first_chunk
        self._reads = {}

    def discard_reads(self) -> None:
        """Drop the reads and the cached chunks, after the disk's queue was cancelled."""
        self._chunk_of, self._reads = dict.fromkeys(self._chunk_of), {}


class RowLookup:
    """A lookup of `rows`, whose reads start when it is created."""

    def __init__(
        self,
        device: Device,
        matrix: Any,
        rows: Sequence[int],
        is_resident: Callable[[int], bool],
        buffer: RowBuffer | None,
        is_buffer_idle: bool = False,
    ) -> None:
        """Rows that satisfy `is_resident`, as some of a tied head's do, come from `matrix`.

        `is_buffer_idle` means that the launches of all earlier lookups have run.
        """
        self._device, self._matrix, self._rows, self._buffer = device, matrix, rows, buffer
        self._resident_indices: list[int] = []
        self._missing_indices: list[int] = []
        for index, row in enumerate(rows):
            (self._resident_indices if is_resident(row) else self._missing_indices).append(index)
        self._buffer_rows = self._start_reads(0, is_buffer_idle)

    def _start_reads(self, start: int, is_buffer_idle: bool) -> list[int]:
        rows = [self._rows[i] for i in self._missing_indices[start : start + MAX_ROWS_PER_READ]]
        return self._buffer.start_reads(rows, is_buffer_idle) if rows and self._buffer else []

    def embed(self, scale: float, get_output: Callable[[int], Tensor]) -> None:
        """Write `scale` times row `rows[i]` to `get_output(i)`. Missing rows go last, in order."""
        embed_rows = self._device.ops.embed_rows
        if indices := self._resident_indices:
            rows = [self._rows[index] for index in indices]
            embed_rows(self._matrix, rows, scale, [*map(get_output, indices)])
        start = 0
        while self._buffer_rows and self._buffer:
            self._buffer.complete_reads()
            indices = self._missing_indices[start : start + len(self._buffer_rows)]
            embed_rows(self._buffer.matrix, self._buffer_rows, scale, [*map(get_output, indices)])
            start += len(indices)
            self._buffer_rows = self._start_reads(start, is_buffer_idle=False)
