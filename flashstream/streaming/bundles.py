"""The units of reading: a block of consecutive chunks, an expert, or a batch of neurons."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flashstream.planning.extents import Extent
from flashstream.streaming.reader import ChunkRangeRead, NeuronRead, TableReader, TableSource


class DenseBlock:
    """Chunks start..end of a table: rows or neurons, with their scales."""

    __slots__ = (
        "address",
        "end",
        "is_requested",
        "is_retained",
        "nbytes",
        "parts",
        "reads",
        "slot",
        "source",
        "start",
        "static_address",
    )

    def __init__(self, reader: TableReader, extent: Extent, static_address: int = 0) -> None:
        """With no `static_address`, it is only ever loaded into a slot."""
        self.parts = [(reader.sources[t.key], start, n) for t, start, n in extent.get_read_ranges()]
        self.source, self.start, self.end = self.parts[0][0], extent.start, extent.end
        self.nbytes, self.static_address = extent.nbytes, static_address
        self.invalidate()

    def invalidate(self) -> None:
        self.address, self.slot = 0, -1  # while it is only on disk
        self.reads: list[ChunkRangeRead] = []  # submitted, and not yet verified and published
        self.is_requested = False
        self.is_retained = False  # whether it keeps its slot after its kernels are queued

    @property
    def has_slot(self) -> bool:
        return self.slot >= 0

    def create_reads(self) -> list[ChunkRangeRead]:
        if self.is_requested:
            return []
        self.is_requested, address = True, self.address
        for part in self.parts:
            self.reads.append(ChunkRangeRead(*part, address))
            address += self.reads[-1].nbytes
        return [*self.reads]


class ExpertBlock(NamedTuple):
    """One chunk. Its state is in the `ExpertCache`."""

    source: TableSource
    start: int
    expert_id: int
    nbytes: int


@dataclass(slots=True, eq=False)
class NeuronBatch:
    """Missing neurons of one layer, with the addresses allocated to them."""

    source: TableSource
    neurons: np.ndarray
    addresses: np.ndarray
    max_gap_chunks: int  # the longest run of unselected chunks that one request may span
    sink_address: int  # the destination of those chunks
    read: NeuronRead | None = None

    def create_reads(self) -> list[NeuronRead]:
        if not len(self.neurons):
            return []
        gaps = self.max_gap_chunks, self.sink_address
        self.read = NeuronRead(self.source, self.neurons, self.addresses, *gaps)
        return [self.read]
