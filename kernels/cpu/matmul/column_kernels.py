"""Matmul with quantised columns, for any token count and any encoding."""

from typing import NamedTuple

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import as_int_pointer, call_routine, kernel_helper
from flashstream.kernels.cpu.matmul import addressing
from flashstream.kernels.cpu.matmul.addressing import MatmulTask, get_tile_size, list_vectors
from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime import scratch as layout
from flashstream.store.layouts import BAND, GROUP, STRIPE


class _TokenBlock(NamedTuple):
    """The outputs `start` to `end` of the tokens whose inputs are listed in scratch memory."""

    start: int
    end: int
    token_count: int
    y: int


@kernel_helper
def _get_tile_address(task: MatmulTask, column: int, output: int) -> int:
    """Return the address of the band at `output`, in the tile that starts at `column`."""
    fields, size = as_int_pointer(task.matrix), get_tile_size(task.matrix, column)
    output_bytes = size * as_int_pointer(task.routines)[abi.STRIPE_BYTES] // STRIPE
    return as_int_pointer(fields[abi.CHUNKS])[column] + fields[abi.OFFSET] + output * output_bytes


@kernel_helper
def _multiply_tile(task: MatmulTask, block: _TokenBlock, column: int, size: int) -> None:
    """Accumulate the `size` columns from `column`, which are already in bands."""
    table, matrix, panel = as_int_pointer(task.routines), task.matrix, task.scratch + layout.PANEL
    block_size, sub_block_size = table[abi.BLOCK_WEIGHTS], table[abi.SUB_BLOCK]
    scale_chunks = as_int_pointer(matrix)[abi.SCALE_CHUNKS] + column // block_size * 8
    band_bytes, block_count = BAND * size * table[abi.STRIPE_BYTES] // STRIPE, size // block_size
    nbytes, first_record = (block.end - block.start) // BAND * band_bytes, column // sub_block_size
    tile = _get_tile_address(task, column, block.start)
    has_next_tile = column + size < task.end
    next_tile = _get_tile_address(task, column + size, block.start) if has_next_tile else tile
    band_count = 1 if block.token_count == 1 else table[abi.TILE_BANDS]
    band_stride = size // sub_block_size * table[abi.PANEL_STRIDE]
    tokens = task.scratch + layout.INPUTS, first_record, block.token_count
    records = as_int_pointer(tokens[0])[0] + first_record * table[abi.RECORD_BYTES]
    distance = (layout.PREFETCH_BYTES + band_bytes - 1) // band_bytes * band_bytes * band_count
    for output in v.strided_range(block.start, block.end, BAND * band_count):
        offset, y = (output - block.start) // BAND * band_bytes, block.y + output * 4
        upcoming = offset + distance + (tile if offset + distance < nbytes else next_tile - nbytes)
        if block.token_count == 1:
            band = tile + offset, matrix, scale_chunks, output
            call_routine(table[abi.GEMV_BAND], band, block_count, records, y, upcoming)
            continue
        for index in range(band_count):
            band = tile + offset + index * band_bytes, matrix, scale_chunks, output + index * BAND
            call_routine(table[abi.UNPACK_BAND], band, block_count, panel + index * band_stride)
        weights = panel, band_stride, size // sub_block_size, upcoming, band_count * band_bytes
        call_routine(table[abi.GEMM_PANEL], weights, tokens, y, task.y_stride)


@kernel_helper
def _locate_scales(task: MatmulTask, column: int) -> tuple[int, int, int, int]:
    """Return the first four arguments of `UNPACK_SCALES` for the sub-block at `column`."""
    table, fields = as_int_pointer(task.routines), as_int_pointer(task.matrix)
    block_size, chunks = table[abi.BLOCK_WEIGHTS], as_int_pointer(fields[abi.SCALE_CHUNKS])
    next_chunk = chunks[min(column + block_size, task.end - 1) // block_size]
    output_count = addressing.count_stripes(task.matrix) * STRIPE
    sub_block = column % block_size // table[abi.SUB_BLOCK]
    return chunks[column // block_size], next_chunk, output_count, sub_block


@kernel_helper
def _gemv_sub_block(task: MatmulTask, block: _TokenBlock, column: int) -> None:
    """Accumulate the sub-block at `column` for each token in turn, without a panel."""
    table, inputs = as_int_pointer(task.routines), as_int_pointer(task.scratch + layout.INPUTS)
    addresses, scales = task.scratch + layout.VECTORS, task.scratch + layout.PANEL
    size, scale_stride = table[abi.SUB_BLOCK], table[abi.PANEL_STRIDE] - table[abi.PANEL_SCALES]
    selected_count = addressing.count_selected_columns(task.matrix, column // size, size)
    if not selected_count:
        return
    list_vectors(task.matrix, column, 2 * size, task.end, addresses)
    source, record_offset = _locate_scales(task, column), column // size * table[abi.RECORD_BYTES]
    for output in range(block.start, block.end, STRIPE):
        call_routine(table[abi.UNPACK_SCALES], source, output, scales, scale_stride)
        offset = output // STRIPE * table[abi.STRIPE_BYTES]
        stripe = task.matrix, addresses, offset, addresses + 8 * size, selected_count
        for token in range(block.token_count):
            record = inputs[token] + record_offset
            y = block.y + token * task.y_stride + output * 4
            call_routine(table[abi.GEMV_COLUMNS], stripe, scales, record, y)


@kernel_helper
def _gemm_sub_blocks(task: MatmulTask, block: _TokenBlock, start: int, count: int) -> None:
    """Accumulate `count` sub-blocks from sub-block `start`, through one panel per stripe."""
    table, matrix, panel = as_int_pointer(task.routines), task.matrix, task.scratch + layout.PANEL
    size, band_stride = table[abi.SUB_BLOCK], count * table[abi.PANEL_STRIDE]
    addresses, tile_bytes = task.scratch + layout.VECTORS, table[abi.TILE_BANDS] * band_stride
    list_vectors(matrix, start * size, 2 * count * size, task.end, addresses)
    for output in range(block.start, block.end, STRIPE):
        offset = output // STRIPE * table[abi.STRIPE_BYTES]
        for index in range(count):
            out, columns = panel + index * table[abi.PANEL_STRIDE], addresses + 8 * size * index
            source = _locate_scales(task, (start + index) * size)
            scales = out + table[abi.PANEL_SCALES]
            call_routine(table[abi.UNPACK_SCALES], source, output, scales, band_stride)
            stripe = matrix, columns, offset, columns + 8 * size * count
            selected_count = addressing.count_selected_columns(matrix, start + index, size)
            call_routine(table[abi.UNPACK_COLUMNS], stripe, selected_count, out, band_stride)
        for band in v.strided_range(0, STRIPE // BAND, table[abi.TILE_BANDS]):
            tile, y = panel + band * band_stride, block.y + (output + band * BAND) * 4
            weights = tile, band_stride, count, tile + tile_bytes, tile_bytes
            inputs = task.scratch + layout.INPUTS, start, block.token_count
            call_routine(table[abi.GEMM_PANEL], weights, inputs, y, task.y_stride)


def matmul_columns(task: MatmulTask) -> None:
    """Compute y[token] += x[token, column] * matrix[column] for the task's output stripes."""
    matrix, size = task.matrix, as_int_pointer(task.routines)[abi.SUB_BLOCK]
    start, inputs = task.task_index * task.task_size * STRIPE, task.scratch + layout.INPUTS
    end = min(start + task.task_size * STRIPE, addressing.count_stripes(matrix) * STRIPE)
    for first_token in range(0, task.token_count, layout.TOKEN_BLOCK):
        token_count, column = min(layout.TOKEN_BLOCK, task.token_count - first_token), task.start
        block = _TokenBlock(start, end, token_count, task.y + first_token * task.y_stride)
        addressing.list_inputs(task.x, task.x_stride, 0, first_token, token_count, inputs)
        # A panel would also multiply the columns that are not selected.
        uses_gemv = token_count <= (2 if as_int_pointer(matrix)[abi.SELECTED_COUNTS] else 1)
        for token in range(token_count if uses_gemv and column == 0 else 0):
            for output in range(start, end):
                v.as_float_pointer(block.y + token * task.y_stride)[output] = 0
        while column < task.end:
            count = get_tile_size(matrix, column)
            if count:
                _multiply_tile(task, block, column, count)
            elif uses_gemv:
                _gemv_sub_block(task, block, column)
                count = size
            else:
                max_count = min(layout.PANEL_INPUTS, task.end - column)
                while count < max_count and not get_tile_size(matrix, column + count):
                    count += size
                _gemm_sub_blocks(task, block, column // size, count // size)
            column += count


def tile_columns(group: int, scratch: int, routines: int, matrix: int, count: int, y: int) -> None:
    """Write one `group` of columns into the tile of `count` columns at `y`."""
    table, addresses = as_int_pointer(routines), scratch + layout.VECTORS
    list_vectors(matrix, group * GROUP, GROUP, count, addresses)
    column_bytes = BAND * table[abi.STRIPE_BYTES] // STRIPE  # per band
    for stripe in range(addressing.count_stripes(matrix)):
        target = y + (stripe * STRIPE // BAND * count + group * GROUP) * column_bytes
        offset = stripe * table[abi.STRIPE_BYTES]
        call_routine(table[abi.MAKE_BANDS], addresses, offset, target, count * column_bytes)
