"""Fills VRAM. Weights pass from disk through the RAM cache's slots, and do not stay in RAM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flashstream.kernels.device import Device
from flashstream.planning.extents import Extent, get_table_extent, split_extent
from flashstream.store.layouts import Table
from flashstream.store.roles import TableKey
from flashstream.streaming.bundles import DenseBlock
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.reader import TableReader


@dataclass(frozen=True)
class Uploader:
    reader: TableReader
    prefetcher: Prefetcher
    device: Device
    slot_bytes: int

    def _split_into_blocks(self, extent: Extent) -> list[DenseBlock]:
        return [DenseBlock(self.reader, part) for part in split_extent(extent, self.slot_bytes)]

    def upload_extents(self, extent_offsets: list[tuple[Extent, int]]) -> None:
        """Upload each extent to its offset in device memory, and update its table's addresses."""
        targets: dict[DenseBlock, int] = {}
        for extent, offset in extent_offsets:
            for block in self._split_into_blocks(extent):
                targets[block], offset = self.device.memory.start + offset, offset + block.nbytes
        for block in self.prefetcher.stream_blocks([*targets]):
            data = self.reader.arena.view(block.address, block.nbytes)
            self.device.write_array(targets[block], data)
            for source, start, count in block.parts:
                source.addresses[start : start + count] += targets[block] - block.address

    def upload_experts(
        self, tables: Iterable[Table], slot_offsets: Mapping[int, Sequence[int]]
    ) -> None:
        """Upload every expert of `tables` to one of the `slot_offsets` for its size."""
        slots = {nbytes: iter(offsets) for nbytes, offsets in slot_offsets.items()}
        experts = (Extent(t, index, index + 1) for t in tables for index in range(t.chunk_count))
        self.upload_extents([(expert, next(slots[expert.nbytes])) for expert in experts])

    def upload_neurons(self, key: TableKey, neurons: np.ndarray, offset: int) -> np.ndarray:
        """Upload `neurons` of table `key` to `offset`. Return every neuron's address, or 0."""
        source, table = self.reader.sources[key], self.reader.sources[key].table
        nbytes, scales = table.chunk_bytes, table.side_scales
        addresses = np.zeros(table.chunk_count, np.int64)
        addresses[neurons] = self.device.memory.start + offset + nbytes * np.arange(len(neurons))
        # Reading the resident scales again with the blocks overwrites their addresses.
        scale_addresses = self.reader.sources[scales.key].addresses if scales else np.zeros(0)
        saved_scale_addresses = scale_addresses.copy()
        blocks = self._split_into_blocks(get_table_extent(table))
        for block in self.prefetcher.stream_blocks(blocks):
            if len(selected := neurons[(neurons >= block.start) & (neurons < block.end)]):
                chunks = self.reader.arena.view(block.address, (block.end - block.start) * nbytes)
                rows = (source.addresses[selected] - block.address) // nbytes
                data = chunks.reshape(-1, nbytes)[rows]
                self.device.write_array(int(addresses[selected[0]]), data)
        scale_addresses[:] = saved_scale_addresses
        return addresses
