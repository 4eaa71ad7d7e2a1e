"""Where one FFN's neurons and side scales are, and the slot tables that describe them."""

import numpy as np

from flashstream.kernels.cpu.device import view_host_bytes
from flashstream.kernels.cuda.ffn.entries import OFFSET_UNIT, TABLE_BYTES, SlotTable, build_entries
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.store.layouts import GROUP, Table, ceil_div, round_up
from flashstream.store.roles import TableKey, TableRole

FLOAT_RUN_LENGTH = 8
SPARSE_RUN_LENGTH = 4  # about the selected neurons that share a scale, at a density of 10%


class NeuronLocations:
    """With a predictor, the placement lists only the selected neurons, and changes in each pass.

    Otherwise the first `vram_count` neurons and their scales are resident in VRAM.
    """

    def __init__(self, context: CudaContext, down: CudaWeights) -> None:
        self._context, self._is_quantized = context, down.layout.is_quantized
        table, placement = Table(TableKey(TableRole.FFN), {"down": down.layout}), down.placement
        self.chunk_addresses, self.chunk_bytes = down.chunk_addresses, placement.chunk_bytes
        self.block_size, self.group_size = table.block_chunks, table.scale_chunks
        self.is_predicted = placement.selected_counts is not None
        self.vram_count = 0 if self.is_predicted else down.vram_chunk_count
        self._resident_entries = self._scale_table = 0
        # Both describe the scales that are uploaded with their neurons.
        self.scale_addresses, self.scale_bytes = np.zeros(0, np.int64), 0
        if self.vram_count < down.chunk_count:
            context.uploads.load_gather_kernel()
        if self.vram_count:
            offsets = self.chunk_addresses[: self.vram_count] - context.memory.start
            entries = build_entries(offsets, np.arange(self.vram_count))
            self._resident_entries = context.upload_table(entries)
        if (side := table.side_scales) and (scales := placement.scale_addresses) is not None:
            if self.is_predicted:
                scales = self._copy_scales_to_vram(scales, side.chunk_bytes)
            else:
                self.scale_addresses, self.scale_bytes = scales, side.chunk_bytes
                scales = scales[: ceil_div(self.vram_count, self.block_size)]
            self._scale_table = context.upload_table(self._to_offsets(scales))

    def _to_offsets(self, addresses: np.ndarray) -> np.ndarray:
        return ((addresses - self._context.memory.start) // OFFSET_UNIT).astype(np.int32)

    def _copy_scales_to_vram(self, addresses: np.ndarray, nbytes: int) -> np.ndarray:
        if self._context.memory.contains(addresses).all():
            return addresses
        upload = self._context.upload_table
        return np.array([upload(view_host_bytes(source, nbytes)) for source in addresses.tolist()])

    def _get_run_length(self, token_count: int) -> int:
        context = self._context
        if not context.uses_decode_kernels(token_count):
            return self.group_size if self._is_quantized else 1
        if context.properties.is_interpreted:
            return 1
        if not self._is_quantized:
            return FLOAT_RUN_LENGTH
        is_sparse = self.is_predicted and not context.is_repeatable
        return SPARSE_RUN_LENGTH if is_sparse else self.group_size

    def get_resident_slots(self, start: int, end: int, token_count: int) -> SlotTable:
        entries, slot_count = self._resident_entries + 8 * start, round_up(end - start, GROUP)
        return SlotTable(entries, slot_count, self._scale_table, self._get_run_length(token_count))

    def write_slots(
        self, neurons: np.ndarray, chunks: np.ndarray, token_count: int, scales: int = 0
    ) -> SlotTable:
        """Write a table for `neurons` to the scratch buffer. Their `chunks` are in VRAM.

        `scales` is the address of the consecutive uploaded scales of their blocks, if any.
        """
        context, run_length = self._context, self._get_run_length(token_count)
        grouping = 1, 1  # floats share no scales
        if self.is_predicted and (self._is_quantized or context.is_repeatable):
            grouping = self.group_size if self._is_quantized else run_length, run_length
        table = entries = build_entries(chunks - context.memory.start, neurons, *grouping)
        address, scale_table = context.scratch.start, self._scale_table
        if self.scale_bytes:
            first_block, last_block = (neurons[[0, -1]] // self.block_size).tolist()
            scale_chunks = scales + self.scale_bytes * np.arange(last_block + 1 - first_block)
            table = np.concatenate([entries.view(np.int32), self._to_offsets(scale_chunks)])
            scale_table = address + entries.nbytes - 4 * first_block
        assert table.nbytes <= TABLE_BYTES, f"{len(entries)} slots exceed the scratch table"
        context.write(address, table)
        return SlotTable(address, len(entries), scale_table, run_length)
