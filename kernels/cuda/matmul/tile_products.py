"""Triton functions that multiply a few tokens by a tile of rows, `K` inputs at a time.

`MATRIX` is a `MatrixFormat`. Each float sum has an explicit order and no product can be contracted
into it, so a token's bits depend on `K`, but not on the tile's other sizes or on its layout.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul.unpacking import unpack_rows
from flashstream.kernels.cuda.matmul.words import (
    EACH_BYTE,
    add_polynomial,
    dot_quads,
    get_coordinates,
    to_ranked_pointers,
    unpack_quads,
    unpack_sub_block_factor,
)

MAX_CODE = tl.constexpr(127)
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
FLOAT_RUN = tl.constexpr(8)  # consecutive float weights that one thread sums


@triton.jit
def _multiply_unfused(a, b):
    return tl.fma(a, b, 0.0)


@triton.jit
def _sum_pairwise(values, COUNT: tl.constexpr):
    """Sum each `COUNT` neighbours on the last of three axes, as a binary tree."""
    for level in tl.static_range(16):
        if 1 << level < COUNT:
            pairs = tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 2, 2))
            values = tl.sum(pairs, 3)
    return values


@triton.jit
def _load_floats(
    vectors,
    index,
    dtype: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LENGTH: tl.constexpr,
    K: tl.constexpr,
):
    """Load `index` [1, thread, load, element] of each of `vectors`. Past `LENGTH`, they are 0."""
    addresses = vectors[:, None, None, None] + index * (dtype.primitive_bitwidth // 8)
    pointers = to_ranked_pointers(addresses, dtype, (2, 4, 1, 8), (1, 1, 1, ALIGNMENT))
    return tl.load(pointers) if LENGTH % K == 0 else tl.load(pointers, index < LENGTH, 0)


@triton.jit
def _load_float_runs(
    vectors,
    start,
    dtype: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LENGTH: tl.constexpr,
    K: tl.constexpr,
):
    """Return [vector, K] from element `start`, with a run of `FLOAT_RUN` in each thread."""
    WIDTH: tl.constexpr = 128 // dtype.primitive_bitwidth
    index = start + FLOAT_RUN * tl.arange(0, K // FLOAT_RUN)[None, :, None, None]
    index += WIDTH * tl.arange(0, FLOAT_RUN // WIDTH)[None, None, :, None]
    index += tl.arange(0, WIDTH)[None, None, None, :]
    values = _load_floats(vectors, index, dtype, ALIGNMENT, LENGTH, K)
    return tl.reshape(values, (vectors.shape[0], K))


@triton.jit
def _load_unit_inputs(inputs, start, MATRIX: tl.constexpr, K: tl.constexpr):
    """Return float32 [token, unit, sub-block, input], from input `start`.

    Each thread loads a run of four quads, so that their maximum takes at most one shuffle.
    """
    WORDS: tl.constexpr = MATRIX.words
    FIRST_INPUT: tl.constexpr = WORDS.first_input
    SUB_BLOCK: tl.constexpr = MATRIX.format.sub_block
    RUNS: tl.constexpr = WORDS.unit_weights // 16  # in a unit
    run = tl.arange(0, K // 16)[None, :, None, None]
    unit = start // WORDS.unit_weights + run // RUNS
    index = unit // WORDS.units_per_block * MATRIX.format.block_weights
    index = add_polynomial(index, (run % RUNS // 2, run % 2, 0, 0, unit), FIRST_INPUT)
    index += 4 * tl.arange(0, 4)[None, None, :, None] + tl.arange(0, 4)[None, None, None, :]
    x = _load_floats(inputs, index, tl.float32, MATRIX.input_alignment, MATRIX.length, K)
    U: tl.constexpr = K // WORDS.unit_weights
    return tl.reshape(x, (inputs.shape[0], U, WORDS.unit_weights // SUB_BLOCK, SUB_BLOCK))


@triton.jit
def _quantize_inputs(x):
    """Round [token, unit, sub-block, input] to 8 bits. Return quads, and sub-blocks' scales."""
    # Compared as integers, NaN is the maximum, so it propagates to the scale and the result.
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    abs_max = tl.max(magnitudes, 3, keep_dims=True).to(tl.float32, bitcast=True)
    rounded = tl.fma(x, MAX_CODE / tl.maximum(abs_max, 1e-30), ROUNDING_BIAS)
    codes = rounded.to(tl.int32, bitcast=True) & 255
    codes = tl.reshape(codes, (x.shape[0], x.shape[1], x.shape[2] * x.shape[3] // 4, 4))
    quads = tl.sum(codes << 8 * tl.arange(0, 4)[None, None, None, :], 3)
    return quads, tl.reshape(abs_max * (1 / MAX_CODE), (x.shape[0], x.shape[1], x.shape[2]))


@triton.jit
def _move_units_last(values, WORDS: tl.constexpr, IS_BANDED: tl.constexpr):
    """Convert [token, unit, value] to a token axis and the axes of an unpacked field."""
    T: tl.constexpr = values.shape[0]
    U: tl.constexpr = values.shape[1]
    values = tl.permute(values, (0, 2, 1))
    A: tl.constexpr = WORDS.unit_shape[0]
    B: tl.constexpr = min(values.shape[1] // A, 2)
    C: tl.constexpr = min(values.shape[1] // (A * B), WORDS.unit_shape[2])
    values = tl.reshape(values, (T, A, B, C, values.shape[1] // (A * B * C), U))
    return tl.expand_dims(values, 6 if IS_BANDED else 5)


@triton.jit
def _sum_sub_blocks(values, MATRIX: tl.constexpr):
    values = tl.sum(tl.sum(values, 4, keep_dims=True), 3, keep_dims=True)
    if MATRIX.format.sub_block == 32:
        values = tl.sum(values, 2, keep_dims=True)
    return values


@triton.jit
def _multiply_integer_rows(bands, lane, inputs, tables, MATRIX: tl.constexpr, K: tl.constexpr):
    """Return float32 [token, row, unit]."""
    WORDS: tl.constexpr = MATRIX.words
    SCALE_FIELDS: tl.constexpr = WORDS.scale
    BIAS_FIELDS: tl.constexpr = WORDS.bias
    SCALE: tl.constexpr = MATRIX.format.scale
    BIAS: tl.constexpr = MATRIX.format.bias
    # Neighbouring threads take neighbouring bytes: rows in a band, and otherwise units.
    IS_BANDED: tl.constexpr = MATRIX.format.lanes != 1
    T: tl.constexpr = inputs.shape[0]
    R: tl.constexpr = lane.shape[0]
    U: tl.constexpr = K // WORDS.unit_weights
    if IS_BANDED:
        bands = bands[None, None, None, None, None, None, :]
        lane = lane[None, None, None, None, None, None, :]
        sums = tl.zeros((T, U, R), tl.float32)
    else:
        bands = bands[None, None, None, None, None, :, None]
        sums = tl.zeros((T, R, U), tl.float32)
    for start in range(0, MATRIX.length, K):
        x = _load_unit_inputs(inputs, start, MATRIX, K)
        unit = start // WORDS.unit_weights + tl.arange(0, U)
        coordinates = get_coordinates(unit[:, None] if IS_BANDED else unit[None, :], WORDS)
        block = tl.minimum(coordinates[4] // WORDS.units_per_block, MATRIX.block_count - 1)
        location = bands, lane, block
        levels = unpack_quads(location, coordinates, tables, MATRIX)
        scales = unpack_sub_block_factor(location, coordinates, tables, SCALE_FIELDS, SCALE, MATRIX)
        if BIAS is not None:
            biases = unpack_sub_block_factor(
                location, coordinates, tables, BIAS_FIELDS, BIAS, MATRIX
            )

        quads, input_scales = _quantize_inputs(x)
        quads = _move_units_last(quads, WORDS, IS_BANDED)
        input_scales = _move_units_last(input_scales, WORDS, IS_BANDED)
        dots = _sum_sub_blocks(dot_quads(levels, quads), MATRIX)
        if BIAS is not None or MATRIX.level_offset != 0:
            totals = _sum_sub_blocks(dot_quads(quads, tl.full((), EACH_BYTE, tl.int32)), MATRIX)
        if MATRIX.level_offset != 0:
            dots += totals * MATRIX.level_offset
        if BIAS is not None:
            products = tl.fma(dots.to(tl.float32), scales, totals.to(tl.float32) * biases)
        else:
            products = dots.to(tl.float32) * scales
        products = _multiply_unfused(products, input_scales)
        sums += tl.sum(tl.sum(tl.sum(tl.sum(products, 4), 3), 2), 1)
    return tl.permute(sums, (0, 2, 1)) if IS_BANDED else sums


@triton.jit
def _multiply_float_rows(bands, lane, inputs, tables, MATRIX: tl.constexpr, K: tl.constexpr):
    """Return float32 [token, row, run]."""
    FORMAT: tl.constexpr = MATRIX.format
    LENGTH: tl.constexpr = MATRIX.length
    T: tl.constexpr = inputs.shape[0]
    R: tl.constexpr = lane.shape[0]
    sums = tl.zeros((T, R, K // FLOAT_RUN), tl.float32)
    for start in range(0, LENGTH, K):
        if FORMAT.codes is not None:
            weights = unpack_rows(bands, lane, start, tables, FORMAT, LENGTH, K)
        elif FORMAT.packing == "bfloat":
            bits = _load_float_runs(bands, start, tl.uint16, MATRIX.alignment, LENGTH, K)
            weights = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        else:
            dtype: tl.constexpr = tl.float32 if FORMAT.bits == 32 else tl.float16
            weights = _load_float_runs(bands, start, dtype, MATRIX.alignment, LENGTH, K)
        x = _load_float_runs(inputs, start, tl.float32, MATRIX.input_alignment, LENGTH, K)
        weights = tl.reshape(weights.to(tl.float32), (1, R, K))
        sums += _sum_pairwise(_multiply_unfused(weights, tl.reshape(x, (T, 1, K))), FLOAT_RUN)
    return sums


@triton.jit
def clamp_rows(row, row_count, MATRIX: tl.constexpr):
    """Replace each `row` past the band of the last one by a row that exists in the same lane."""
    LANES: tl.constexpr = MATRIX.format.lanes
    return tl.minimum(row & -LANES, row_count - 1 & -LANES) | row & LANES - 1


@triton.jit
def multiply_tile(chunks, row, inputs, tables, MATRIX: tl.constexpr, K: tl.constexpr):
    """Return float32 [token, row], for the `row` of each address in `chunks`.

    `inputs` has each token's address, a multiple of 16. In bands, `row` must come in aligned runs
    of four, as from `clamp_rows`.
    """
    lane = row & MATRIX.format.lanes - 1
    bands = chunks + MATRIX.offset + (row & -MATRIX.format.lanes).to(tl.int64) * MATRIX.row_bytes
    if MATRIX.words is None:
        sums = _multiply_float_rows(bands, lane, inputs, tables, MATRIX, K)
    else:
        sums = _multiply_integer_rows(bands, lane, inputs, tables, MATRIX, K)
    return tl.sum(_sum_pairwise(sums, sums.shape[2]), 2)
