"""Split tables into blocks: the ranges of chunks that are read and cached together."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from flashstream.store.layouts import GROUP, Table, ceil_div
from flashstream.store.roles import TableRole


@dataclass(frozen=True)
class Extent:
    """The chunks [start, end) of `table`. In memory, their side scales follow them."""

    table: Table
    start: int
    end: int

    def get_read_ranges(self) -> list[tuple[Table, int, int]]:
        """Return the table, start chunk and chunk count of each read."""
        ranges = [(self.table, self.start, self.end - self.start)]
        if scales := self.table.side_scales:
            start = self.start // self.table.block_chunks
            ranges.append((scales, start, ceil_div(self.end, self.table.block_chunks) - start))
        return ranges

    @property
    def nbytes(self) -> int:
        return sum(count * table.chunk_bytes for table, _, count in self.get_read_ranges())


def get_table_extent(table: Table) -> Extent:
    return Extent(table, 0, table.chunk_count)


def sum_table_bytes(tables: Iterable[Table]) -> int:
    """Return the size of `tables`, including their side scales."""
    return sum(get_table_extent(table).nbytes for table in tables)


def count_chunks(tables: Iterable[Table]) -> int:
    return sum(table.chunk_count for table in tables)


def get_granule_chunks(table: Table) -> int:
    """Return how many chunks must stay together, as kernels process complete groups of vectors."""
    if table.role is TableRole.EXPERTS:
        return 1
    if table.role is TableRole.FFN:
        return table.shuffle_window or table.block_chunks
    return max(GROUP // math.gcd(GROUP, m.vectors_per_chunk) for m in table.matrices.values())


def split_extent(extent: Extent, block_bytes: int) -> Iterator[Extent]:
    """Split `extent` evenly into blocks of at most `block_bytes`, or else of one granule."""
    table, end, granule = extent.table, extent.end, get_granule_chunks(extent.table)
    granule_count = ceil_div(end - extent.start, granule)
    max_granules = max(1, block_bytes // Extent(table, 0, min(granule, table.chunk_count)).nbytes)
    size = granule * ceil_div(granule_count, ceil_div(granule_count, max_granules))
    return (Extent(table, i, min(i + size, end)) for i in range(extent.start, end, size))
