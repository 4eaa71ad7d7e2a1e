"""Triton functions that load a tile of weights for tensor cores. `TILE` is a `GemmTile`.

A tensor core gives each row to four threads, and each thread two rows in 16. A tile of integer
levels is permuted so that a thread gets adjacent rows and the inputs of one unit: then its weights
never leave its registers. The inputs are packed in the same order, `InputFormat.bit_order`.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul import gemm_tiles
from flashstream.kernels.cuda.matmul.words import (
    apply_instruction,
    get_coordinates,
    permute_bytes,
    to_ranked_pointers,
    unpack_quads,
    unpack_sub_block_factor,
)

# The float16 with this high byte is `MAGIC_VALUE` plus its low byte.
MAGIC_BYTE, MAGIC_VALUE = tl.constexpr(0x64), tl.constexpr(1024)
CACHE_LINE = tl.constexpr(gemm_tiles.CACHE_LINE)
SIGN_BITS = tl.constexpr(0x80808080 - (1 << 32))


@triton.jit
def load_float_tile(rows, start, MATRIX: tl.constexpr, K: tl.constexpr, dtype: tl.constexpr):
    """Load [row, K] from input `start` of the addresses `rows`, in their stored `dtype`."""
    ALIGNMENT: tl.constexpr = MATRIX.alignment
    pointers = to_ranked_pointers(rows[:, None], dtype, (1, 1), (ALIGNMENT, ALIGNMENT))
    index = (start + tl.arange(0, K))[None, :]
    return tl.load(pointers + index, index < MATRIX.length, 0.0)


@triton.jit
def _duplicate_as_float16(values):
    """Return int32 with each of `values` as a float16 in both halves."""
    return values.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _fma_pairs(a, b, c):
    return apply_instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)


@triton.jit
def _convert_pair(quads, SELECTORS: tl.constexpr, offset, scales, biases):
    """Return the weights of the two bytes of `quads` that `SELECTORS` picks, on a new last axis."""
    magic, selectors = tl.full((), MAGIC_BYTE, tl.int32), tl.full((), SELECTORS, tl.int32)
    pairs = permute_bytes(magic, quads, selectors)
    levels = _fma_pairs(pairs, _duplicate_as_float16(tl.full((), 1, tl.float32)), offset)
    pairs = _fma_pairs(levels, scales, biases)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(tl.float16, bitcast=True)


@triton.jit
def distribute_rows(values, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Give each thread the `values` [row] of its rows, on the last two axes of `words`.

    Triton vectorises the last axis, and spreads threads over the rest of it and then over the one
    before. Only in a band are a thread's rows contiguous.
    """
    ROWS: tl.constexpr = TILE.rows_per_thread
    THREADS: tl.constexpr = 32 * TILE.warp_count
    values = tl.reshape(values, (THREADS // 4, 1, ROWS))
    values = tl.reshape(tl.broadcast_to(values, (THREADS // 4, 4, ROWS)), (THREADS, ROWS))
    if MATRIX.format.lanes == 1:
        values = tl.trans(values)
    return values[None, None, None, None, None, :, :]


@triton.jit
def restore_row_order(sums, TILE: tl.constexpr):
    """Undo the row permutation of `unpack_tile` in `sums` [row, token]."""
    shape: tl.constexpr = (TILE.rows_per_thread // 2, TILE.warp_count, 2, 8, TILE.token_count)
    return tl.reshape(tl.permute(tl.reshape(sums, shape), (1, 3, 0, 2, 4)), sums.shape)


@triton.jit
def _locate_quads(start, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Return the block and the coordinates of each thread's quads.

    Four threads share a row. If the tile has fewer units than that, they split each run of quads.
    """
    WORDS: tl.constexpr = MATRIX.words
    UNITS: tl.constexpr = TILE.input_count // WORDS.unit_weights
    thread = tl.arange(0, 32 * TILE.warp_count) % 4
    thread = thread[None, :] if MATRIX.format.lanes == 1 else thread[:, None]
    unit = thread % UNITS
    if WORDS.units_per_block == UNITS:  # positions in a block then stay out of the loop
        block = start // TILE.input_count + tl.zeros((1, 1), tl.int32)
    else:
        unit += start // WORDS.unit_weights
        block = unit // WORDS.units_per_block
    if MATRIX.block_count * MATRIX.format.block_weights % TILE.input_count != 0:
        block = tl.minimum(block, MATRIX.block_count - 1)
    first, second, third, fourth, unit = get_coordinates(unit, WORDS)
    if UNITS < 4:
        quad = tl.arange(0, UNITS)[None, None, None, None, :, None, None]
        quad += (thread // UNITS * UNITS)[None, None, None, None, None, :, :]
        third, fourth = quad // WORDS.unit_shape[3], quad % WORDS.unit_shape[3]
    return block[None, None, None, None, None, :, :], (first, second, third, fourth, unit)


@triton.jit
def prefetch_tile(bands, start, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Start reading the tile at input `start` into L2. The threads of a band take a line each."""
    FORMAT: tl.constexpr = MATRIX.format
    BAND_BLOCK_BYTES: tl.constexpr = FORMAT.block_bytes * FORMAT.lanes
    TILE_BYTES: tl.constexpr = BAND_BLOCK_BYTES * TILE.input_count // FORMAT.block_weights
    thread = tl.arange(0, 32 * TILE.warp_count)
    if FORMAT.lanes == 1:
        line = thread[None, :] % 4
    else:
        line = thread[:, None] % (4 * FORMAT.lanes // TILE.rows_per_thread)
    offset = start // TILE.input_count * TILE_BYTES + tl.minimum(line * CACHE_LINE, TILE_BYTES - 1)
    offset = tl.minimum(offset, MATRIX.row_bytes * FORMAT.lanes - 1)
    addresses = bands + offset[None, None, None, None, None, :, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def load_tile(bands, lane, start, tables, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Return the quads, scales and biases of the tile at the packed input `start`.

    `bands` and `lane` come from `distribute_rows`.
    """
    WORDS: tl.constexpr = MATRIX.words
    SCALE_FIELDS: tl.constexpr = WORDS.scale
    BIAS_FIELDS: tl.constexpr = WORDS.bias
    SCALE: tl.constexpr = MATRIX.format.scale
    BIAS: tl.constexpr = MATRIX.format.bias
    block, coordinates = _locate_quads(start, MATRIX, TILE)
    location = bands, lane, block
    quads = unpack_quads(location, coordinates, tables, MATRIX)
    scales = unpack_sub_block_factor(location, coordinates, tables, SCALE_FIELDS, SCALE, MATRIX)
    scales, biases = _duplicate_as_float16(scales), tl.zeros((), tl.int32)
    if BIAS is not None:
        biases = unpack_sub_block_factor(location, coordinates, tables, BIAS_FIELDS, BIAS, MATRIX)
        biases = _duplicate_as_float16(biases)
    return quads, scales, biases


@triton.jit
def unpack_tile(quads, scales, biases, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Convert the results of `load_tile` to float16 [row, input], with both axes permuted."""
    offset = tl.full((), MATRIX.level_offset - MAGIC_VALUE, tl.float32)
    if MATRIX.format.levels_per_code != 0 or MATRIX.words.codes.width == 8:  # the bytes are signed
        quads, offset = quads ^ SIGN_BITS, offset - 128
    offset = _duplicate_as_float16(offset)
    low = _convert_pair(quads, 0x0504, offset, scales, biases)
    weights = tl.join(low, _convert_pair(quads, 0x0706, offset, scales, biases))
    if MATRIX.format.lanes == 1:
        weights = tl.permute(weights, (0, 1, 2, 3, 4, 6, 5, 7, 8))
    # The axes: quad, warp, the thread's index in it (2), the thread's row (2), half, pair.
    K: tl.constexpr = TILE.input_count
    shape: tl.constexpr = (K // 16, TILE.warp_count, 8, 4, TILE.rows_per_thread // 2, 2, 2, 2)
    weights = tl.reshape(weights, shape)
    weights = tl.permute(weights, (4, 1, 5, 2, 0, 7, 3, 6))
    return tl.reshape(weights, (TILE.row_count, K))
