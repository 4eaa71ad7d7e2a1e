"""A matrix as the CPU kernels address it."""

import copy
from dataclasses import replace

import numpy as np

from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime.library import get_unit_name
from flashstream.kernels.ops import Placement
from flashstream.store.layouts import GROUP, BlockOrder, Matrix, round_up

TASK_BYTES = 768 << 10  # of rows: large enough to stream well, small enough to balance threads
MIN_TASK_BYTES = 96 << 10  # the mean size below which more tasks cost more than they balance
FLOAT_ROW_MULTIPLE = 8  # float rows are not in bands, so that even a router can occupy every thread


class CpuWeights:
    """Owns the matrix fields of `abi.py` at `address`, and names the matrix's kernels."""

    def __init__(self, layout: Matrix, placement: Placement) -> None:
        self.layout, self._placement = layout, placement
        self.parts: tuple[CpuWeights, ...] = (self,)  # the matrices whose rows are interleaved
        self._fields = fields = np.zeros(abi.MATRIX_WORDS, np.int64)
        tables = {
            abi.CHUNKS: placement.chunk_addresses,
            abi.SCALE_CHUNKS: placement.scale_addresses,
            abi.SELECTED_COUNTS: placement.selected_counts,
            abi.TILE_SIZES: placement.tile_sizes,
        }
        for field, table in tables.items():
            fields[field] = 0 if table is None else table.ctypes.data
        fields[abi.PER_CHUNK], fields[abi.OFFSET] = layout.vectors_per_chunk, layout.offset
        fields[abi.LENGTH], fields[abi.VECTOR_BYTES] = layout.vector_length, layout.vector_bytes
        fields[abi.IN_BANDS], fields[abi.OUTPUT_STRIDE] = layout.order is BlockOrder.BANDS, 1
        fields[abi.BLOCK_ROWS] = layout.block_rows
        fields[abi.SELECTION_GROUP_SIZE] = placement.selection_group_size
        self.address, self.unit = fields.ctypes.data, get_unit_name(layout)

        self.pack_kernel, self.embed_kernel = "pad_inputs", f"embed_{layout.encoding}"
        self.matmul_kernel, self.task_row_multiple = self.unit, FLOAT_ROW_MULTIPLE
        if layout.descriptor.has_integer_levels:
            self.pack_kernel, self.embed_kernel = "quantize", "embed"
            self.matmul_kernel = "matmul_columns" if layout.by_columns else "matmul_rows"
            self.task_row_multiple = GROUP
            levels = layout.levels or layout.block_format.column_levels
            fields[abi.LEVELS :].view(np.int8)[: len(levels)] = levels

        task_bytes = TASK_BYTES if placement.selected_counts is None else 4 * TASK_BYTES
        rows = round_up(task_bytes // layout.vector_bytes + 1, GROUP)
        self.rows_per_task = min(rows, abi.MAX_TASK_ROWS)
        self.min_rows_per_task = MIN_TASK_BYTES // layout.vector_bytes + 1

    def interleave_with(self, second: "CpuWeights") -> "CpuWeights":
        """Return a matrix whose rows alternate between this one's and those of `second`.

        Both must be quantised, so that each one's packed inputs fit in half of the workspace.
        """
        combined, layout = copy.copy(second), second.layout
        count, per_chunk = 2 * layout.vector_count, 2 * layout.vectors_per_chunk
        combined.layout = replace(layout, vector_count=count, vectors_per_chunk=per_chunk)
        combined.parts = self, second
        self._fields[abi.OUTPUT_STRIDE] = second._fields[abi.OUTPUT_STRIDE] = 2
        return combined

    def get_chunk_address(self, chunk: int = 0) -> int:
        return int(self._placement.chunk_addresses[chunk]) + self.layout.offset
