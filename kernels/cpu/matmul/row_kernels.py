"""Matmul with quantised rows, for any token count and any encoding.

`rows` is the address of a list of row addresses, as `_list_bands` or `list_rows` writes it.
"""

from typing import NamedTuple

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import as_int_pointer, call_routine, kernel_helper
from flashstream.kernels.cpu.matmul import addressing
from flashstream.kernels.cpu.matmul.addressing import MatmulTask, PackTask, list_vectors
from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime import scratch as layout
from flashstream.store.layouts import BAND


class _RowContext(NamedTuple):
    scratch: int
    routines: int
    matrix: int
    block_count: int  # per row


def quantize(task: PackTask) -> None:
    """Write the task's inputs as 8-bit records, zero-padded to a multiple of the block size."""
    table, (x, y) = as_int_pointer(task.routines), addressing.get_pack_addresses(task)
    block_size, sub_block_size = table[abi.BLOCK_WEIGHTS], table[abi.SUB_BLOCK]
    count = ((task.end + block_size - 1) // block_size * block_size - task.start) // sub_block_size
    records = y + task.start // sub_block_size * table[abi.RECORD_BYTES]
    call_routine(table[abi.QUANTIZE], x, task.length - task.start, records, count)


@kernel_helper
def _make_context(scratch: int, routines: int, matrix: int) -> _RowContext:
    length, size = as_int_pointer(matrix)[abi.LENGTH], as_int_pointer(routines)[abi.BLOCK_WEIGHTS]
    return _RowContext(scratch, routines, matrix, (length + size - 1) // size)


@kernel_helper
def _is_in_band(matrix: int, row: int) -> bool:
    chunk = row // as_int_pointer(matrix)[abi.PER_CHUNK]
    return as_int_pointer(matrix)[abi.IN_BANDS] != 0 or addressing.get_tile_size(matrix, chunk) != 0


@kernel_helper
def _list_bands(matrix: int, start: int, end: int, rows: int) -> None:
    """Write row addresses to `rows`. For rows already in a band, write its address and then 0."""
    last_band = (end - 1 - start) // BAND * BAND + start
    for row in range(start, last_band + layout.PADDING_ROWS, BAND):
        band, entries = min(row, last_band), rows + 8 * (row - start)
        is_in_band = _is_in_band(matrix, band)
        list_vectors(matrix, band, 1 if is_in_band else BAND, end, entries)
        if is_in_band:
            as_int_pointer(entries)[1] = 0


@kernel_helper
def _unpack_band(context: _RowContext, rows: int, start: int, count: int, panel: int) -> None:
    """Unpack `count` blocks from `start` of one band of `rows` into `panel`."""
    scratch, routines, matrix, block_count = context
    table, addresses = as_int_pointer(routines), as_int_pointer(rows)
    band = addresses[0] + start * BAND * table[abi.BLOCK_BYTES]
    if addresses[1]:
        # Prefetch the next band in memory order, in proportion to this band's blocks.
        row_bytes = block_count * table[abi.BLOCK_BYTES] if addresses[BAND + 1] else 0
        for row in range(BAND * start // block_count, BAND * (start + count) // block_count):
            for offset in range(0, row_bytes, abi.CACHE_LINE_BYTES):
                v.prefetch_address(addresses[BAND + row] + offset)
        band = scratch + layout.INTERLEAVED
        call_routine(table[abi.INTERLEAVE], matrix, rows, start, count, band)
    call_routine(table[abi.UNPACK_BAND], band, matrix, 0, 0, count, panel)


@kernel_helper
def _gemv_band(context: _RowContext, rows: int, y: int) -> None:
    scratch, routines, matrix, block_count = context
    table, records = as_int_pointer(routines), as_int_pointer(scratch + layout.INPUTS)[0]
    if as_int_pointer(rows)[1]:
        call_routine(table[abi.GEMV_SCATTERED_ROWS], matrix, rows, block_count, records, y)
        return
    for row in range(BAND):
        v.as_float_pointer(y)[row] = 0
    band, upcoming = as_int_pointer(rows)[0], as_int_pointer(rows)[0] + layout.PREFETCH_BYTES
    call_routine(table[abi.GEMV_BAND], band, matrix, 0, 0, block_count, records, y, upcoming)


@kernel_helper
def _gemm_tile(context: _RowContext, rows: int, token_count: int, y: int, y_stride: int) -> None:
    table, panel = as_int_pointer(context.routines), context.scratch + layout.PANEL
    block_size, height = table[abi.BLOCK_WEIGHTS], BAND * table[abi.TILE_BANDS]
    step, sub_blocks = layout.PANEL_INPUTS // block_size, block_size // table[abi.SUB_BLOCK]
    band_stride = step * sub_blocks * table[abi.PANEL_STRIDE]
    for start in v.strided_range(0, context.block_count, step):
        count = min(step, context.block_count - start)
        for band in range(table[abi.TILE_BANDS]):
            _unpack_band(context, rows + 8 * BAND * band, start, count, panel + band * band_stride)
        # The next tile is prefetched during this one, if it is already in bands.
        prefetch_bytes = 0 if as_int_pointer(rows)[height + 1] else height * table[abi.BLOCK_BYTES]
        upcoming = as_int_pointer(rows)[height] + start * prefetch_bytes
        weights = panel, band_stride, count * sub_blocks, upcoming, count * prefetch_bytes
        inputs = context.scratch + layout.INPUTS, start * sub_blocks, token_count
        call_routine(table[abi.GEMM_PANEL], weights, inputs, y, y_stride)


def matmul_rows(task: MatmulTask) -> None:
    """Compute y[token, row] = matrix[row] . x[token] for the task's rows."""
    base, start, end, token_start, token_end = addressing.resolve_rows(task)
    scratch, matrix, row_count = task.scratch, task.matrix, end - start
    context = _make_context(scratch, task.routines, matrix)
    table, fields = as_int_pointer(task.routines), as_int_pointer(matrix)
    records = context.block_count * table[abi.BLOCK_WEIGHTS] // table[abi.SUB_BLOCK]
    x = task.x + addressing.get_diagonal_block(matrix, start) * records * table[abi.RECORD_BYTES]
    rows, indices = scratch + layout.VECTORS, scratch + layout.OUTPUT_OFFSETS
    inputs, sums = scratch + layout.INPUTS, scratch + layout.SUMS
    is_contiguous = not fields[abi.SELECTED_COUNTS] and fields[abi.OUTPUT_STRIDE] == 1
    for first_token in range(token_start, token_end, layout.TOKEN_BLOCK):
        if fields[abi.SELECTED_COUNTS]:
            row_count = addressing.list_rows(matrix, start, end, layout.PADDING_ROWS, rows, indices)
        else:
            _list_bands(matrix, base + start, base + end, rows)
        token_count, y_stride = min(layout.TOKEN_BLOCK, token_end - first_token), task.y_stride
        addressing.list_inputs(x, task.x_stride, task.input_rows, first_token, token_count, inputs)
        y = task.y + first_token * y_stride
        height = BAND if token_count == 1 else BAND * table[abi.TILE_BANDS]
        for index in v.strided_range(0, row_count, height):
            stop = min(index + height, row_count)
            is_direct = is_contiguous and stop == index + height
            out, stride = (y + 4 * (start + index), y_stride) if is_direct else (sums, 4 * height)
            if token_count == 1:
                _gemv_band(context, rows + 8 * index, out)
            else:
                _gemm_tile(context, rows + 8 * index, token_count, out, stride)
            for token in range(0 if is_direct else token_count):
                source, target = sums + token * stride, y + token * y_stride
                addressing.scatter_rows(matrix, source, start, index, stop, indices, target)


def tile_rows(band: int, scratch: int, routines: int, matrix: int, out: int) -> None:
    """Interleave the scattered rows of `band`, at that band's offset from `out`."""
    start, rows = band * BAND, scratch + layout.VECTORS
    block_count = _make_context(scratch, routines, matrix).block_count
    list_vectors(matrix, start, BAND, start + BAND, rows)
    target = out + start * as_int_pointer(matrix)[abi.VECTOR_BYTES]
    call_routine(as_int_pointer(routines)[abi.INTERLEAVE], matrix, rows, 0, block_count, target)


def embed(
    task: int, scratch: int, routines: int, matrix: int, row: int, scale: int, y: int
) -> None:
    """Write `row` of `matrix` to `y` as float32, times the float32 whose bits are `scale`."""
    context, table = _make_context(scratch, routines, matrix), as_int_pointer(routines)
    rows, panel = scratch + layout.VECTORS, scratch + layout.PANEL
    lane, block_size = row % BAND if _is_in_band(matrix, row) else 0, table[abi.BLOCK_WEIGHTS]
    _list_bands(matrix, row - lane, row + 1, rows)
    for start in v.strided_range(0, context.block_count, layout.PANEL_INPUTS // block_size):
        count = min(layout.PANEL_INPUTS // block_size, context.block_count - start)
        _unpack_band(context, rows, start, count, panel)
        sub_block_count = count * block_size // table[abi.SUB_BLOCK]
        call_routine(table[abi.DECODE], panel, sub_block_count, lane, y + start * block_size * 4)
    for index in range(as_int_pointer(matrix)[abi.LENGTH]):
        v.as_float_pointer(y)[index] *= v.bits_to_float(scale)
