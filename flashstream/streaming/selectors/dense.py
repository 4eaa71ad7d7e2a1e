"""The selector for dense tables, whose blocks every pass uses in a known order.

No block stays in a slot, as its next use comes only after that of every other block.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flashstream.planning.ram import RamLayout
from flashstream.store.roles import TableKey
from flashstream.streaming.bundles import DenseBlock
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.reader import TableReader


class DenseSelector:
    def __init__(
        self, ram: RamLayout, reader: TableReader, cache: RamCache, prefetcher: Prefetcher
    ) -> None:
        self._cache, self._prefetcher = cache, prefetcher
        self.blocks: list[DenseBlock] = []
        # For each table: the index of its first block, its blocks, and their total bytes.
        self._tables: dict[TableKey, tuple[int, list[DenseBlock], int]] = {}
        for key, extents in ram.blocks.items():
            blocks = [DenseBlock(reader, e, reader.arena.start + offset) for e, offset in extents]
            self._tables[key] = len(self.blocks), blocks, sum(block.nbytes for block in blocks)
            self.blocks += blocks
        # Sequence numbers count blocks since the first pass, so read-ahead crosses passes.
        self._sequence_number = self._scheduled_end = 0
        self._displacement_count = cache.displacement_count
        self._all_resident_at = -1  # the `displacement_count` at which `all_resident` last held
        self._reads_for_next_pass = True
        self._retained: set[TableKey] | None = None  # the tables loaded inside `retain_tables`

    @property
    def all_resident(self) -> bool:
        """Whether every block is loaded at its static address."""
        if self._all_resident_at != self._cache.displacement_count:
            if any(block.address != block.static_address or block.reads for block in self.blocks):
                return False
            self._all_resident_at = self._cache.displacement_count
        return True

    def find_resident_block(self, key: TableKey, chunk_index: int) -> DenseBlock | None:
        if key not in self._tables:
            return None
        blocks = self._tables[key][1]
        block = blocks[(chunk_index - blocks[0].start) // (blocks[0].end - blocks[0].start)]
        return block if block.address == block.static_address else None

    def start_pass(self, has_temporary_slots: bool) -> None:
        """Restart read-ahead if the cache has displaced its blocks, or if it pins every slot."""
        self._reads_for_next_pass = not has_temporary_slots  # which are dropped after this pass
        self._prefetcher.release_last_used()
        cache = self._cache
        if self._displacement_count != cache.displacement_count or cache.unpinned_slot_count < 1:
            self._displacement_count = cache.displacement_count
            self._scheduled_end = self._sequence_number
            self._prefetcher.advance_schedule(math.inf)

    @contextmanager
    def retain_tables(self) -> Iterator[None]:
        """Keep each streamed table pinned until exit. The cache must have enough slots."""
        self._retained = keys = set[TableKey]()
        try:
            yield
        finally:
            self._retained = None
            self._prefetcher.release_retained(b for key in keys for b in self._tables[key][1])

    def stream_chunk_ranges(self, key: TableKey) -> Iterable[tuple[int, int]]:
        """Stream the table `key`, and schedule every missing block up to its next use."""
        (first_index, blocks, nbytes), period = self._tables[key], len(self.blocks)
        if self._retained is not None:
            if key in self._retained:
                return [(0, blocks[-1].end)]
            self._retained.add(key)
        # A pass may skip tables.
        start = self._sequence_number + (first_index - self._sequence_number) % period
        self._prefetcher.advance_schedule(start)
        end = start + period - (0 if self._reads_for_next_pass else first_index)
        for sequence_number in range(max(self._scheduled_end, start), end):
            if (block := self.blocks[sequence_number % period]).address != block.static_address:
                self._prefetcher.schedule_block(block, sequence_number)
        self._sequence_number = start + len(blocks)
        self._scheduled_end = max(self._scheduled_end, end)
        self._prefetcher.stats.used_bytes += nbytes
        return self._prefetcher.stream_chunk_ranges(blocks, start, self._retained is not None)
