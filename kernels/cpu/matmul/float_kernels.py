"""Matmul with 8-, 16- and 32-bit float weights, for any token count.

A token's sums have the same order whichever tile, task or launch computes them.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import FLOATS, I64, Strided, Value, Variable
from flashstream.kernels.cpu.matmul import addressing
from flashstream.kernels.cpu.matmul.addressing import MatmulTask, PackTask, list_rows
from flashstream.kernels.cpu.runtime import abi
from flashstream.store.descriptors import WORD, Encoding, Packing
from flashstream.store.layouts import GROUP, LANES, STRIPE

TOKEN_BLOCK = 96  # tokens whose inputs stay in the L2 cache for all of a task's rows
PANEL_BYTES = GROUP * STRIPE * 4  # one stripe of a group of columns, as float32
FP8_EXPONENT_SHIFT = 256.0  # an E4M3 value divided by the float16 with the same exponent bits


def _load_as_float32(encoding: Encoding, address: Value) -> Value:
    """Load LANES weights as float32. FP8 lacks its scale and FP8_EXPONENT_SHIFT."""
    if encoding.bits == 8:
        codes = v.load(ir.VectorType(v.I8, LANES), address).cast("sext", v.I16)
        return (codes << 7 & ~0x4000).view(v.F16).cast("fpext", v.F32)
    if encoding.packing is Packing.BFLOAT:
        return (v.load(ir.VectorType(v.I16, LANES), address).cast("zext", v.I32) << 16).view(v.F32)
    return v.load_float16(address) if encoding.bits == 16 else v.load(FLOATS, address)


def _iterate_rows(
    encoding: Encoding, rows: list[Value], length: Value
) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Emit a loop over `length` inputs, LANES at a time.

    Yields the input index, the byte offset in a row, and the float32 weights of each of `rows`.
    """
    if not (block_format := encoding.block_format):
        for index in v.loop(length, LANES):
            offset = index * (encoding.bits // 8)
            yield index, offset, [_load_as_float32(encoding, row + offset) for row in rows]
        return
    for start in v.loop(length, block_format.weight_count):
        block_offset = start // block_format.weight_count * block_format.nbytes
        scales = [v.load(v.F32, row + block_offset) * FP8_EXPONENT_SHIFT for row in rows]
        for index in v.loop(v.minimum(length - start, block_format.weight_count), LANES):
            offset, pairs = block_offset + WORD + index, zip(rows, scales, strict=True)
            weights = [_load_as_float32(encoding, row + offset) * scale for row, scale in pairs]
            yield start + index, offset, weights


def _accumulate(totals: list[Variable], weights: list[Value], x: Value) -> None:
    for total, weight in zip(totals, weights, strict=True):
        total.set(v.fma(weight, x, total.get()))


@v.vectorised
def _copy_padded(x: Value, y: Value, padded_length: Value, length: Value) -> None:
    for index in v.loop(padded_length, LANES):
        v.store(y + index * 4, v.mask_lanes(v.load(FLOATS, x + index * 4), length - index))


def pad_inputs(task: PackTask) -> None:
    """Copy the task's inputs as float32, zero-padded to a multiple of GROUP."""
    (x, y), end = addressing.get_pack_addresses(task), (task.end + GROUP - 1) // GROUP * GROUP
    _copy_padded(x, y + task.start * 4, end - task.start, task.length - task.start)


def make_rows_kernel(encoding: Encoding, target: Target) -> Callable[..., None]:
    height, width = target.float_tile

    def emit_tile(token_count: int, length: Value, rows: Value, inputs: Value, out: Value) -> None:
        addresses = [v.load(I64, rows + 8 * index) for index in range(2 * height)]
        sources = [v.load(I64, inputs + 8 * token) for token in range(token_count)]
        sums = [[Variable(v.constant(FLOATS, 0)) for _ in range(height)] for _ in sources]
        for index, offset, weights in _iterate_rows(encoding, addresses[:height], length):
            for totals, source in zip(sums, sources, strict=True):
                _accumulate(totals, weights, v.load(FLOATS, source + index * 4))
            for address in addresses[height:]:
                v.prefetch(address + offset)
        for token, totals in enumerate(sums):
            v.store(out + token * height * 4, v.reduce_lanes([total.get() for total in totals]))

    multiply_tile = v.specialise_by_count(emit_tile, width)

    def matmul_rows(task: MatmulTask) -> None:
        """Compute y[token, row] = matrix[row] . x[token] for the task's rows."""
        base, start, end, token_start, token_end = addressing.resolve_rows(task)
        matrix, length = task.matrix, v.as_int_pointer(task.matrix)[abi.LENGTH]
        x = task.x + 4 * addressing.get_diagonal_block(matrix, start) * length
        sums, inputs = task.scratch, task.scratch + abi.CACHE_LINE_BYTES
        indices, rows = inputs + 8 * TOKEN_BLOCK, inputs + 8 * (TOKEN_BLOCK + abi.MAX_TASK_ROWS)
        row_count = list_rows(matrix, base + start, base + end, 2 * height, rows, indices)
        for block in range(token_start, token_end, TOKEN_BLOCK):
            token_count = min(TOKEN_BLOCK, token_end - block)
            addressing.list_inputs(x, task.x_stride, task.input_rows, block, token_count, inputs)
            for index in range(0, row_count, height):
                for tile in range(0, token_count, width):
                    count, stop = min(width, token_count - tile), min(index + height, row_count)
                    multiply_tile(count, length, rows + 8 * index, inputs + 8 * tile, sums)
                    for token in range(count):
                        source = sums + 4 * height * token
                        y = task.y + (block + tile + token) * task.y_stride
                        addressing.scatter_rows(matrix, source, start, index, stop, indices, y)

    return matmul_rows


class _Panel(NamedTuple):
    """One stripe of a group of columns, as float32 in a thread's scratch memory."""

    address: Any
    column_start: Any
    selected_count: Any


def make_columns_kernel(encoding: Encoding, target: Target) -> Callable[..., None]:
    (height, width), stripe_bytes = target.float_tile, STRIPE * encoding.bits // 8
    block_size = encoding.block_format.weight_count if encoding.block_format else 0
    offsets = range(0, height * v.REGISTER_BYTES, v.REGISTER_BYTES)

    @v.vectorised
    def fill_panel(panel: _Panel, columns: Value, offset: Value, scales: Value) -> None:
        """Convert the stripe at `offset` in `columns`, and prefetch that of the next group."""
        for index in v.loop(panel.selected_count):
            column = v.load(I64, columns + index * 8) + offset
            upcoming = v.load(I64, columns + (index + GROUP) * 8) + offset
            v.prefetch_range(upcoming, stripe_bytes)
            for output in range(0, STRIPE, LANES):
                weights = _load_as_float32(encoding, column + output * encoding.bits // 8)
                if block_size:
                    weights = weights * FP8_EXPONENT_SHIFT * v.load(FLOATS, scales + output * 4)
                v.store(panel.address + (index * STRIPE + output) * 4, weights)

    def emit_tile(token_count: int, panel: _Panel, x: Strided, y: Strided) -> None:
        for start in v.loop(v.constant(I64, STRIPE * 4), height * v.REGISTER_BYTES):
            outputs = [[y.get_row(t) + start + i for i in offsets] for t in range(token_count)]
            resumes = panel.column_start.coerce(0) < panel.column_start  # from earlier columns
            sums = [[Variable(v.select(resumes, v.load(FLOATS, a), 0)) for a in o] for o in outputs]
            for index in v.loop(panel.selected_count):
                line = panel.address + index * (STRIPE * 4) + start
                weights = [v.load(FLOATS, line + offset) for offset in offsets]
                for token, totals in enumerate(sums):
                    value = v.load(v.F32, x.get_row(token) + (panel.column_start + index) * 4)
                    _accumulate(totals, weights, value)
            for address, total in zip(chain(*outputs), chain(*sums), strict=True):
                v.store(address, total.get())

    multiply_tile = v.specialise_by_count(emit_tile, width)

    def matmul_columns(task: MatmulTask) -> None:
        """Compute y[token] += x[token, column] * matrix[column] for the task's output stripes."""
        matrix, columns = task.matrix, task.scratch + PANEL_BYTES
        start, stripe_count = task.task_index * task.task_size, addressing.count_stripes(matrix)
        scale_chunks = v.as_int_pointer(v.as_int_pointer(matrix)[abi.SCALE_CHUNKS])
        for column in range(task.start, task.end, GROUP):
            addressing.list_vectors(matrix, column, 2 * GROUP, task.end, columns)
            selected_count = addressing.count_selected_columns(matrix, column // GROUP, GROUP)
            panel = _Panel(task.scratch, column, selected_count)
            scales = scale_chunks[column // block_size] if block_size else 0
            for stripe in range(start, min(start + task.task_size, stripe_count)):
                fill_panel(panel, columns, stripe * stripe_bytes, scales + stripe * STRIPE * 4)
                for token in range(0, task.token_count, width):
                    x = Strided(task.x + token * task.x_stride, task.x_stride)
                    y = Strided(task.y + token * task.y_stride + stripe * STRIPE * 4, task.y_stride)
                    multiply_tile(min(width, task.token_count - token), panel, x, y)

    return matmul_columns


def make_embed_kernel(encoding: Encoding) -> Callable[..., None]:
    @v.vectorised
    def decode_row(row: Value, length: Value, scale: Value, y: Value) -> None:
        for index, _, (weights,) in _iterate_rows(encoding, [row], length):
            v.store(y + index * 4, weights * scale)

    def embed(
        task: int, scratch: int, routines: int, matrix: int, row: int, scale: int, y: int
    ) -> None:
        addressing.list_vectors(matrix, row, 1, row + 1, scratch)
        length = v.as_int_pointer(matrix)[abi.LENGTH]
        decode_row(v.as_int_pointer(scratch)[0], length, v.bits_to_float(scale), y)

    return embed
