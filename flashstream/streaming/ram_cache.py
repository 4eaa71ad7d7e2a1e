"""The RAM tier: assigns each block its static address or a slot in the arena."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np

from flashstream.kernels.device import Device
from flashstream.kernels.expert_table import EMPTY, NON_EXPERT
from flashstream.planning.plan import Plan
from flashstream.store.layouts import PAGE, round_up
from flashstream.streaming.bundles import DenseBlock
from flashstream.streaming.expert_cache import ExpertCache
from flashstream.streaming.neuron_cache import NeuronCache
from flashstream.streaming.read_queue import ReadQueue
from flashstream.streaming.reader import TableReader, TableSource


class RamCache:
    """Adds addresses and a `ReadQueue` to an `ExpertCache`, whose slots dense blocks share.

    A dense block has its slot only while it is read and used. The pools are in ascending order of
    slot size, followed by a temporary pool for a layer-major prefill.
    """

    def __init__(
        self, plan: Plan, reader: TableReader, device: Device, kernels: Mapping[str, int]
    ) -> None:
        self._reader, self._temporary_slot_bytes = reader, plan.ram.slot_bytes
        ram, tables, start = plan.ram, plan.requirements.expert_tables, reader.arena.start
        self._pool_offsets = dict(sorted(ram.slot_offsets.items()))
        expert_counts = [table.chunk_count for table in tables]
        # A slot for each block, and two for the prefetcher's reserve, are all that can be used.
        self._max_temporary_slots = sum(expert_counts) + sum(map(len, ram.blocks.values())) + 2
        pools = [(nbytes, len(offsets)) for nbytes, offsets in self._pool_offsets.items()]
        pools.append((ram.slot_bytes, self._max_temporary_slots))
        main_layer_count = sum(table.layer != len(plan.architecture.layers) for table in tables)
        self.experts = ExpertCache(kernels, expert_counts, pools, main_layer_count)
        addresses = [start + offset for offset in chain(*self._pool_offsets.values())]
        self.slot_addresses = np.array(addresses + [0] * self._max_temporary_slots, np.int64)
        sources = [reader.sources[table.key] for table in tables]
        self.reads = ReadQueue(self.experts, self.slot_addresses, reader, sources, device, kernels)
        self._full_size_start = self.experts.pools[-2].start
        self.neuron_caches = {}
        for window in plan.requirements.windows:
            table, hot_neurons = window.table, window.neurons_by_frequency[: window.hot_count]
            address = start + ram.window_slot_offsets[table.key]
            cache = NeuronCache(address, table.chunk_bytes, hot_neurons, table.chunk_count)
            self.neuron_caches[table.key] = cache
        self.displacement_count = 0  # increases whenever blocks are lost other than by allocation
        self.limit = 0  # the end address of all bundles, except those in temporary slots
        self._slot_blocks: dict[int, DenseBlock] = {}
        self._resident_blocks: list[DenseBlock] = []
        self.clear()

    @property
    def usable_slot_count(self) -> int:
        """The number of usable slots that fit any block."""
        return len(self.experts.pools[-2]) + len(self.experts.pools[-1])

    @property
    def unpinned_slot_count(self) -> int:
        """The number of usable slots that fit any block, and hold no dense or pinned one."""
        start, experts = self._full_size_start, self.experts
        is_pinned = (experts.expert_of[start:] == NON_EXPERT) | (experts.pin_count[start:] > 0)
        return self.usable_slot_count - int(np.count_nonzero(is_pinned))

    @property
    def empty_slot_counts(self) -> Counter[int]:
        """The number of empty usable slots of each size, without the temporary ones."""
        is_empty = self.experts.expert_of == EMPTY
        counts = (int(is_empty[pool.start : pool.stop].sum()) for pool in self.experts.pools)
        return Counter(dict(zip(self._pool_offsets, counts, strict=False)))

    def can_be_resident(self, block: DenseBlock) -> bool:
        return 0 < block.static_address <= self.limit - block.nbytes

    def allocate(self, block: DenseBlock, force: bool = False) -> bool:
        """Give a missing `block` its static address or a slot. Return False if none is available.

        With `force`, an in-use expert may be evicted, so no queued kernel may be reading one.
        """
        if self.can_be_resident(block):
            self._resident_blocks.append(block)
            block.address = block.static_address
            return True
        if force:
            with self.reads.pause():
                self.reads.wait_for_slots(range(len(self.slot_addresses)))
                slot = self.experts.allocate_slot(NON_EXPERT, block.nbytes, force)
        else:
            slot = self.experts.allocate_slot(NON_EXPERT, block.nbytes)
        if slot >= 0:
            self._slot_blocks[slot] = block
            block.slot, block.address = slot, int(self.slot_addresses[slot])
        return slot >= 0

    def release(self, block: DenseBlock) -> None:
        """Free any slot of `block`, unless it is retained."""
        if (slot := block.slot) >= 0 and not block.is_retained:
            self._invalidate_block(block)
            self.experts.free_slots(range(slot, slot + 1))

    def repack(self, source: TableSource, start: int, end: int, address: int) -> None:
        """Convert newly loaded chunks, which will stay resident, to the kernels' layout."""
        if source.tiles:
            chunks = self._reader.arena.view(address, (end - start) * source.shard.chunk_bytes)
            source.tiles.repack(source.addresses, start, chunks)

    def _invalidate_block(self, block: DenseBlock) -> None:
        for read in block.reads:  # otherwise it could overwrite the memory's next contents
            self._reader.disk.wait(read)
        slot = block.slot
        block.invalidate()
        self._slot_blocks.pop(slot, None)  # last, so that `clear` finds it after an interrupt

    def _displace_blocks(self, blocks: Iterable[DenseBlock | None]) -> None:
        for block in filter(None, blocks):
            self._invalidate_block(block)
            self.displacement_count += 1

    def _resize_pool(self, pool_index: int, slot_count: int) -> None:
        pool = self.experts.pools[pool_index]
        if slot_count == len(pool):
            return
        freed_slots = range(pool.start + slot_count, pool.stop)
        self._displace_blocks(map(self._slot_blocks.get, freed_slots))
        with self.reads.pause():
            self.reads.wait_for_slots(freed_slots)
            self.experts.resize_pool(pool_index, slot_count)

    def set_limit(self, limit: int) -> None:
        """Use only the memory below the address `limit`, and drop any temporary slots."""
        if self.experts.pools[-1]:
            self._resize_pool(-1, 0)
        if limit == self.limit:
            return
        is_lower, self.limit = limit < self.limit, limit
        for neuron_cache in self.neuron_caches.values():
            neuron_cache.set_limit(limit)
        end_offset = limit - self._reader.arena.start
        for index, (nbytes, offsets) in enumerate(self._pool_offsets.items()):
            self._resize_pool(index, bisect_right(offsets, end_offset - nbytes))
        if is_lower:
            self._displace_blocks(b for b in self._resident_blocks if not self.can_be_resident(b))
            self._resident_blocks = [block for block in self._resident_blocks if block.address]

    def set_temporary_slots(self, memory: range) -> None:
        """Add slots in `memory`, which lies above the limit, until the next `set_limit`."""
        self._resize_pool(-1, 0)
        nbytes = self._temporary_slot_bytes
        addresses = range(round_up(memory.start, PAGE), memory.stop - nbytes + 1, nbytes)
        addresses = addresses[: self._max_temporary_slots]
        self.slot_addresses[self.experts.pools[-1].start :][: len(addresses)] = addresses
        self._resize_pool(-1, len(addresses))

    def clear(self) -> None:
        """Invalidate every block and neuron. This is safe after an interrupt at any point."""
        self._reader.disk.cancel()
        self.reads.stop()
        for block in (*self._resident_blocks, *self._slot_blocks.values()):
            block.invalidate()
        self._resident_blocks, self._slot_blocks = [], {}
        self.experts.clear()
        self.reads.restart()
        self._resize_pool(-1, 0)
        for neuron_cache in self.neuron_caches.values():
            neuron_cache.clear()
        self.limit = 0
        self.set_limit(self._reader.arena.end)
        self.displacement_count += 1
