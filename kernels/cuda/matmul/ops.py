"""The GPU's operators that multiply by rows of weights."""

from collections.abc import Iterator
from functools import cache

from flashstream.kernels.cuda.matmul.embedding_ops import CudaEmbeddingOps
from flashstream.kernels.cuda.matmul.formats import get_matrix_format
from flashstream.kernels.cuda.matmul.gemm import launch_rows
from flashstream.kernels.cuda.matmul.tiles import select_tile
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import Matrix, ceil_div, get_even_split_size

_MAX_GRID_SIZE = 65535  # on the second axis


@cache
def _get_rows_kernel(properties: DeviceProperties, layout: Matrix, token_count: int) -> Kernel:
    tile = select_tile(properties, matrix := get_matrix_format(layout), token_count)
    sizes = {"T": tile.token_count, "R": tile.row_count, "K": tile.input_count}
    return get_kernel("matmul.gemv_kernels:multiply_rows", tile.warp_count, MATRIX=matrix, **sizes)


def _overlaps(x: Tensor, y: Tensor) -> bool:
    """With unequal strides, rows that only interleave also count as overlapping."""
    x_end, y_end = (t.address + (t.row_count - 1) * t.stride + 4 * t.width for t in (x, y))
    if x_end <= y.address or y_end <= x.address:
        return False
    distance = (y.address - x.address) % x.stride
    return x.stride != y.stride or not 4 * x.width <= distance <= x.stride - 4 * y.width


def matmul_rows(
    context: CudaContext,
    weights: CudaWeights,
    first_chunk_address: int,
    chunk_stride: int,
    row_count: int,
    x: Tensor,
    y: Tensor,
    column_step: int = 1,
) -> None:
    """y[:, ::column_step] = x @ rows.T, for `row_count` rows in evenly spaced chunks.

    `first_chunk_address` excludes the matrix's offset. The rows of a block-diagonal matrix start
    a block or lie within one, and `x` starts at that block's inputs.
    """
    chunks = first_chunk_address, chunk_stride
    if weights.parts:
        for index, part in enumerate(weights.parts):
            matmul_rows(context, part, *chunks, row_count // 2, x, y.slice_columns(index, 0), 2)
    elif not context.uses_decode_kernels(x.row_count):
        launch_rows(context, weights, *chunks, row_count, x, y, column_step)
    else:
        kernel = _get_rows_kernel(context.properties, weights.layout, min(x.row_count, 2))
        tile_count = ceil_div(row_count, kernel.constants["R"])
        grid_size = get_even_split_size(tile_count, _MAX_GRID_SIZE)
        grid = (
            ceil_div(x.row_count, kernel.constants["T"]),
            grid_size,
            ceil_div(tile_count, grid_size),
        )
        tensors = x.address, x.stride, y.address, y.stride, column_step, x.row_count
        context.launch(kernel, grid, *chunks, row_count, weights.lookup_tables, *tensors)


def _split_at_first_block(layout: Matrix, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield ranges of rows that `matmul_rows` accepts: the start, the end and the first input."""
    block, block_row = divmod(start, layout.block_rows or end)
    if layout.block_rows and block_row:
        yield (
            start,
            min(block_end := start - block_row + layout.block_rows, end),
            block * layout.vector_length,
        )
        start, block = block_end, block + 1
    if start < end:
        yield start, end, block * layout.vector_length


class CudaMatmulOps(CudaEmbeddingOps):
    def pack_input(self, x: Tensor, weights: CudaWeights, workspace: Tensor) -> Tensor:
        """The kernels round their inputs themselves, and need them only to be aligned."""
        if x.address % 16 == 0 and x.stride % 16 == 0:
            return x
        aligned = Tensor(workspace.address, x.row_count, x.width, workspace.stride)
        for row in range(x.row_count):
            source, target = x.slice_rows(row, 1), aligned.slice_rows(row, 1)
            self._context.stream.copy(target.address, source.address, 4 * x.width)
        return aligned

    def _locate_chunks(
        self, weights: CudaWeights, start_chunk: int, end_chunk: int
    ) -> Iterator[tuple[int, int, int, int]]:
        """Yield runs of chunks in VRAM: the first one's address, the stride, the start, the end."""
        addresses, resident_end = weights.chunk_addresses, min(end_chunk, weights.vram_chunk_count)
        if start_chunk < resident_end:
            stride = int(addresses[min(1, resident_end - 1)] - addresses[0])
            yield int(addresses[start_chunk]), stride, start_chunk, resident_end
        if (start_chunk := max(start_chunk, resident_end)) < end_chunk:
            uploads = self._context.uploads.stream_chunks(weights, start_chunk, end_chunk)
            for address, start, end in uploads:
                yield address, weights.placement.chunk_bytes, start, end

    def matmul(
        self,
        weights: CudaWeights,
        packed: Tensor,
        y: Tensor,
        start: int,
        end: int,
        column_step: int = 1,
    ) -> None:
        assert not _overlaps(packed, y), f"the input {packed} overlaps the output {y}"
        if weights.parts and not weights.placement.chunk_bytes:  # each part may have its own copy
            for index, part in enumerate(weights.parts):
                self.matmul(part, packed, y.slice_columns(index, 0), start // 2, end // 2, 2)
            return
        layout, chunk_rows = weights.layout, weights.layout.vectors_per_chunk
        runs = self._locate_chunks(weights, start // chunk_rows, ceil_div(end, chunk_rows))
        for address, stride, start_chunk, end_chunk in runs:
            rows = start_chunk * chunk_rows, min(end_chunk * chunk_rows, end)
            for start_row, end_row, start_input in _split_at_first_block(layout, *rows):
                assert start_row % chunk_rows == 0, f"a chunk spans two blocks of {layout}"
                chunks = address + (start_row // chunk_rows - start_chunk) * stride, stride
                x = packed.slice_columns(start_input, packed.width - start_input)
                outputs = y.slice_columns(start_row * column_step, end_row - start_row)
                matmul_rows(
                    self._context, weights, *chunks, end_row - start_row, x, outputs, column_step
                )
