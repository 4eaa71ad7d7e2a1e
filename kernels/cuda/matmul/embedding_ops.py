"""The GPU's lookup of rows, such as token embeddings."""

import struct
from collections.abc import Sequence

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.kernel import get_kernel
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div

_ENTRY = struct.Struct("3q")  # the address of a band of rows, a lane in it, and the output


class CudaEmbeddingOps(CudaLauncher):
    """The kernel reads rows that are in RAM directly, so `Device.synchronize` waits for it."""

    def __init__(self, context: CudaContext) -> None:
        super().__init__(context)
        self._embed_event, self._embed_reads_ram = context.create_event(), False
        context.upload_barriers.append(self._wait_for_embed)

    def _wait_for_embed(self) -> None:
        if self._embed_reads_ram and not self._embed_event.is_complete():
            self._embed_event.synchronize()
        self._embed_reads_ram = False

    def embed(self, weights: CudaWeights, row: int, scale: float, y: Tensor) -> None:
        self.embed_rows(weights, [row], scale, [y])

    def embed_rows(
        self, weights: CudaWeights, rows: Sequence[int], scale: float, outputs: Sequence[Tensor]
    ) -> None:
        context, layout = self._context, weights.layout
        entries, reads_ram = list[bytes](), False
        for row, y in zip(rows, outputs, strict=True):  # for one row, NumPy would be much slower
            chunk_index, chunk_row = divmod(row, layout.vectors_per_chunk)
            chunk = weights.chunk_addresses.item(chunk_index)
            lane = chunk_row % weights.format.lanes
            if not context.memory.contains(chunk):
                chunk, reads_ram = chunk + context.host_arena_offset, True
            band = chunk + layout.offset + (chunk_row - lane) * layout.vector_bytes
            entries.append(_ENTRY.pack(band, lane, y.address))

        tile_rows, tile_inputs = (64, 1024) if context.properties.is_interpreted else (1, 256)
        tile_inputs = min(tile_inputs, round_up_to_power_of_two(layout.padded_length))
        sizes = {"LENGTH": layout.vector_length, "R": tile_rows, "K": tile_inputs}
        kernel = get_kernel("matmul.gemv_kernels:embed_rows", FORMAT=weights.format, **sizes)
        table, batch_size = context.scratch.start, len(context.scratch) // _ENTRY.size
        for start in range(0, len(entries), batch_size):
            context.write(table, b"".join(batch := entries[start : start + batch_size]))
            grid = ceil_div(len(batch), tile_rows), ceil_div(layout.vector_length, tile_inputs)
            self._launch(kernel, grid, table, len(batch), weights.lookup_tables, float(scale))
        if reads_ram:
            context.stream.record(self._embed_event)
            self._embed_reads_ram = True
