"""The prefill kernels, which multiply many tokens by weights on tensor cores.

Arguments are addresses, and strides in bytes. `MATRIX` is a `MatrixFormat`, and `TILE` a
`GemmTile`. Weights are the left operand, which can stay in registers.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul import gemm_tiles
from flashstream.kernels.cuda.matmul.gemm_packing import to_value_pointers
from flashstream.kernels.cuda.matmul.gemm_weights import (
    distribute_rows,
    load_float_tile,
    load_tile,
    prefetch_tile,
    restore_row_order,
    unpack_tile,
)
from flashstream.kernels.cuda.matmul.tile_products import clamp_rows
from flashstream.kernels.cuda.matmul.unpacking import unpack_rows
from flashstream.kernels.cuda.matmul.words import to_ranked_pointers
from flashstream.kernels.cuda.runtime.pointers import to_pointer

ENTRY_SIZE = tl.constexpr(gemm_tiles.ENTRY_SIZE)


@triton.jit
def _multiply_floats(bands, lane, pointers, mask, tables, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Multiply by weights that are floats, or that `unpack_rows` converts to floats."""
    FORMAT: tl.constexpr = MATRIX.format
    K: tl.constexpr = TILE.input_count
    LENGTH: tl.constexpr = TILE.inputs.padded_length
    sums = tl.zeros((bands.shape[0], mask.shape[1]), tl.float32)
    for start in range(0, LENGTH, K):
        x = tl.load(pointers + start, mask)
        if FORMAT.codes is None and FORMAT.bits == x.dtype.primitive_bitwidth:
            weights = load_float_tile(bands, start, MATRIX, K, x.dtype)
        else:
            weights = unpack_rows(bands, lane, start, tables, FORMAT, MATRIX.length, K)
        sums = tl.dot(weights.to(x.dtype), x, sums, TILE.precision)
        if TILE.inputs.is_split:
            sums = tl.dot(weights, tl.load(pointers + LENGTH + start, mask), sums)
    return sums


@triton.jit
def _multiply_words(bands, lane, pointers, mask, tables, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Each tile of weights is loaded into registers an iteration early.

    Triton's own pipelining would pass it through shared memory, where each thread's words are
    consecutive, so that their banks conflict.
    """
    K: tl.constexpr = TILE.input_count
    LENGTH: tl.constexpr = TILE.inputs.padded_length
    DISTANCE: tl.constexpr = TILE.prefetch_distance
    sums = tl.zeros((bands.shape[0], mask.shape[1]), tl.float32)
    bands, lane = distribute_rows(bands, MATRIX, TILE), distribute_rows(lane, MATRIX, TILE)
    for step in tl.static_range(1, DISTANCE):
        prefetch_tile(bands, step * K, MATRIX, TILE)
    quads, scales, biases = load_tile(bands, lane, tl.zeros((), tl.int32), tables, MATRIX, TILE)
    for start in range(0, LENGTH, K):
        if DISTANCE != 0:
            prefetch_tile(bands, start + DISTANCE * K, MATRIX, TILE)
        next_tile = load_tile(bands, lane, tl.minimum(start + K, LENGTH - K), tables, MATRIX, TILE)
        x = tl.load(pointers + start, mask)  # here, its barrier precedes the unpacking
        sums = tl.dot(unpack_tile(quads, scales, biases, MATRIX, TILE), x, sums)
        quads, scales, biases = next_tile
    return restore_row_order(sums, TILE)


@triton.jit
def multiply_packed(chunks, row, inputs, tables, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Return float32 [row, token], for the `row` of each address in `chunks`.

    `inputs` has the address of each token's packed row, or 0, which gives undefined results.
    In bands, `row` must come in aligned runs of four, as from `clamp_rows`.
    """
    INPUTS: tl.constexpr = TILE.inputs
    lane = row % MATRIX.format.lanes
    bands = chunks + MATRIX.offset + (row - lane).to(tl.int64) * MATRIX.row_bytes
    pointers = to_value_pointers(inputs, INPUTS)[None, :] + tl.arange(0, TILE.input_count)[:, None]
    mask = inputs != 0
    if INPUTS.bit_order is None:
        sums = _multiply_floats(bands, lane, pointers, mask[None, :], tables, MATRIX, TILE)
    else:
        sums = _multiply_words(bands, lane, pointers, mask[None, :], tables, MATRIX, TILE)
    return sums * tl.load(to_pointer(inputs + INPUTS.scale_offset, tl.float32), mask)[None, :]


@triton.jit
def _store_tile(y, y_stride, sums, token, end_token, row, end_row, COLUMNS: tl.constexpr):
    """Write `sums` [row, token] to the `COLUMNS`, an `OutputColumns`, of `y`."""
    rows = (y + token * y_stride)[None, :]
    if COLUMNS.is_aligned:
        pointers = to_ranked_pointers(rows, tl.float32, (1, 1), (16, 16))
        end_row = end_row // 4 * 4  # unchanged, but now known to be a multiple of 4
    else:
        pointers = to_pointer(rows, tl.float32)
    mask = (token < end_token)[None, :] & (row < end_row)[:, None]
    tl.store(pointers + (row * COLUMNS.step)[:, None], sums, mask)


@triton.jit
def multiply_rows(
    first_chunk: tl.int64,
    chunk_stride: tl.int64,
    row_count: tl.int32,
    tables: tl.int64,
    packed: tl.int64,
    packed_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    token_count: tl.int32,
    MATRIX: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [token tile, row tile, block], so concurrent programs share their weights."""
    token = tl.program_id(0) * TILE.token_count + tl.arange(0, TILE.token_count)
    row = tl.program_id(1) * TILE.row_count + tl.arange(0, TILE.row_count)
    if MATRIX.block_rows != 0:
        block = tl.program_id(2)
        row += block * MATRIX.block_rows
        row_count = tl.minimum(row_count, (block + 1) * MATRIX.block_rows)
        packed += block * token_count * packed_stride
    clamped_row = clamp_rows(row, row_count, MATRIX)
    chunks = first_chunk + clamped_row // MATRIX.rows_per_chunk * chunk_stride
    inputs = tl.where(token < token_count, packed + token * packed_stride, 0)
    chunk_row = clamped_row % MATRIX.rows_per_chunk
    sums = multiply_packed(chunks, chunk_row, inputs, tables, MATRIX, TILE)
    _store_tile(y, y_stride, sums, token, token_count, row, row_count, COLUMNS)


@triton.jit
def list_expert_tiles(
    addresses: tl.int64,
    expert_offsets: tl.int64,
    expert_count: tl.int32,
    tile_uses: tl.int32,
    entries: tl.int64,
    EXPERTS: tl.constexpr,
    TILES: tl.constexpr,
):
    """Split each expert's uses into tiles, and write `TILES` int64 `entries` of `ENTRY_SIZE`.

    An entry has a chunk's address, which is 0 if there is nothing to do, and start and end uses.
    """
    expert, tile = tl.arange(0, EXPERTS), tl.program_id(0) * TILES + tl.arange(0, TILES)
    offsets = to_pointer(expert_offsets, tl.int64) + expert
    chunks = tl.load(to_pointer(addresses, tl.int64) + expert, expert < expert_count, 0)
    starts = tl.load(offsets, expert < expert_count, 0).to(tl.int32)
    ends = tl.load(offsets + 1, expert < expert_count, 0).to(tl.int32)
    tile_counts = (ends - starts + tile_uses - 1) // tile_uses
    index = tile[:, None] - (tl.cumsum(tile_counts, 0) - tile_counts)[None, :]
    is_match = (index >= 0) & (index < tile_counts[None, :])
    entry = to_pointer(entries, tl.int64) + tile * ENTRY_SIZE
    tl.store(entry, tl.sum(tl.where(is_match, chunks[None, :], 0), 1))
    tl.store(entry + 1, tl.sum(tl.where(is_match, starts[None, :] + index * tile_uses, 0), 1))
    tl.store(entry + 2, tl.sum(tl.where(is_match, ends[None, :], 0), 1))


@triton.jit
def multiply_experts(
    entries: tl.int64,
    token_indices: tl.int64,
    tables: tl.int64,
    packed: tl.int64,
    packed_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    MATRIX: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BIAS: tl.constexpr,
):
    """The grid is [row tile, entry]. `BIAS` is the offset of any biases in a chunk.

    If `token_indices` is 0, `packed` has a row for each use, as `y` has.
    """
    entry = to_pointer(entries, tl.int64) + tl.program_id(1) * ENTRY_SIZE
    chunk = tl.load(entry)
    start, end = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)
    if chunk != 0:
        use = start + tl.arange(0, TILE.token_count)
        tokens = to_pointer(token_indices, tl.int64) + use
        source = tl.load(tokens, (token_indices != 0) & (use < end), use.to(tl.int64))
        row = tl.program_id(0) * TILE.row_count + tl.arange(0, TILE.row_count)
        clamped_row = clamp_rows(row, MATRIX.rows_per_chunk, MATRIX)
        inputs = tl.where(use < end, packed + source * packed_stride, 0)
        sums = multiply_packed(chunk, clamped_row, inputs, tables, MATRIX, TILE)
        if BIAS is not None:
            biases = to_pointer(chunk + BIAS, tl.float32) + row * COLUMNS.step
            sums += tl.load(biases, row < MATRIX.rows_per_chunk)[:, None]
        _store_tile(y, y_stride, sums, use, end, row, MATRIX.rows_per_chunk, COLUMNS)
