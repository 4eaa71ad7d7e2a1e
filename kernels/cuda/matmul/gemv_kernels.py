"""The decode kernels, which multiply few tokens by weights that they unpack in place.

Arguments are addresses, and strides in bytes. A program computes `R` outputs for `T` tokens, and
takes `K` inputs at a time. `MATRIX` is a `MatrixFormat`.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul.tile_products import clamp_rows, multiply_tile
from flashstream.kernels.cuda.matmul.unpacking import unpack_rows
from flashstream.kernels.cuda.pointwise.activations import apply_activation
from flashstream.kernels.cuda.runtime.pointers import to_pointer


@triton.jit
def embed_rows(
    entries: tl.int64,
    row_count: tl.int32,
    tables: tl.int64,
    scale: tl.float32,
    FORMAT: tl.constexpr,
    LENGTH: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    """Each of the int64 `entries` has a row's band address, its lane and its output's address."""
    row, start = tl.program_id(0) * R + tl.arange(0, R), tl.program_id(1) * K
    entry = to_pointer(entries, tl.int64) + 3 * tl.minimum(row, row_count - 1)
    weights = unpack_rows(tl.load(entry), tl.load(entry + 1), start, tables, FORMAT, LENGTH, K)
    index = (start + tl.arange(0, K))[None, :]
    outputs = to_pointer(tl.load(entry + 2), tl.float32)[:, None] + index
    tl.store(outputs, weights * scale, (row < row_count)[:, None] & (index < LENGTH))


@triton.jit
def multiply_rows(
    first_chunk: tl.int64,
    chunk_stride: tl.int64,
    row_count: tl.int32,
    tables: tl.int64,
    x: tl.int64,
    x_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    column_step: tl.int32,
    token_count: tl.int32,
    MATRIX: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    token = tl.program_id(0) * T + tl.arange(0, T)
    start_row = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * R
    row = start_row + tl.arange(0, R)
    clamped_row = clamp_rows(row, row_count, MATRIX).to(tl.uint32)  # which divides faster
    chunks = first_chunk + (clamped_row // MATRIX.rows_per_chunk).to(tl.int64) * chunk_stride
    inputs = x + tl.minimum(token, token_count - 1) * x_stride
    if MATRIX.block_rows != 0:
        inputs += tl.minimum(start_row, row_count - 1) // MATRIX.block_rows * (4 * MATRIX.length)
    chunk_row = (clamped_row % MATRIX.rows_per_chunk).to(tl.int32)
    sums = multiply_tile(chunks, chunk_row, inputs, tables, MATRIX, K)
    outputs = to_pointer(y + token * y_stride, tl.float32)[:, None] + (row * column_step)[None, :]
    tl.store(outputs, sums, (token < token_count)[:, None] & (row < row_count)[None, :])


@triton.jit
def _multiply_expert(
    chunk,
    tile,
    inputs,
    outputs,
    is_stored,
    tables,
    up_tables,
    EXPERT: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    """Write a `tile` of an expert's outputs for each address in `inputs`, to that in `outputs`."""
    MATRIX: tl.constexpr = EXPERT.matrix
    UP: tl.constexpr = EXPERT.up
    NAME: tl.constexpr = EXPERT.activation
    BOUND: tl.constexpr = EXPERT.bound
    STEP: tl.constexpr = MATRIX.rows_per_chunk // EXPERT.output_count
    IS_GATED: tl.constexpr = STEP == 2 or UP is not None
    row = tile * R + tl.arange(0, R)
    output = tile * (R // STEP) + tl.arange(0, R // STEP)[None, :]
    is_output = output < EXPERT.output_count
    if EXPERT.bias_offset is not None:
        pointers = to_pointer(chunk + EXPERT.bias_offset, tl.float32) + output * (1 + IS_GATED)
        biases, up_biases = tl.load(pointers, is_output), tl.load(pointers + IS_GATED, is_output)
    sums = multiply_tile(
        chunk, clamp_rows(row, MATRIX.rows_per_chunk, MATRIX), inputs, tables, MATRIX, K
    )
    up = tl.full(sums.shape, 1, tl.float32)
    if STEP == 2:
        sums, up = tl.split(tl.reshape(sums, (inputs.shape[0], R // 2, 2)))
    elif UP is not None:
        up = multiply_tile(chunk, clamp_rows(row, UP.rows_per_chunk, UP), inputs, up_tables, UP, K)
    if EXPERT.bias_offset is not None:
        sums += biases
        if IS_GATED:
            up += up_biases
    if NAME is not None:
        sums = apply_activation(sums, up, NAME, BOUND)
    tl.store(
        to_pointer(outputs, tl.float32)[:, None] + output, sums, is_stored[:, None] & is_output
    )


@triton.jit
def multiply_uses(
    addresses: tl.int64,
    expert_indices: tl.int64,
    row_indices: tl.int64,
    tables: tl.int64,
    up_tables: tl.int64,
    x: tl.int64,
    x_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    EXPERT: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    """Compute one (token, rank) pair. Tokens that share an expert share its reads through L2."""
    use = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    expert = tl.load(to_pointer(expert_indices, tl.int64) + use)
    row = tl.load(to_pointer(row_indices, tl.int64) + use) + tl.zeros((1,), tl.int64)
    chunk = tl.load(to_pointer(addresses, tl.int64) + expert, expert >= 0, 0)
    if chunk != 0:
        source = row if EXPERT.activation is None else tl.program_id(1) + tl.zeros_like(row)
        inputs, outputs = x + source * x_stride, y + row * y_stride
        is_stored = tl.full((1,), True, tl.int1)
        _multiply_expert(
            chunk, tl.program_id(2), inputs, outputs, is_stored, tables, up_tables, EXPERT, R, K
        )


@triton.jit
def multiply_routed_rows(
    addresses: tl.int64,
    expert_offsets: tl.int64,
    token_indices: tl.int64,
    tables: tl.int64,
    up_tables: tl.int64,
    x: tl.int64,
    x_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    """Compute a group of up to `T` rows of one expert. `EXPERTS` pads their count to a power of 2.

    The groups of expert e are numbered from `expert_offsets[e] // T + e`, so some are empty.
    """
    tile_count: tl.constexpr = (EXPERT.matrix.rows_per_chunk + R - 1) // R
    group, offsets = tl.program_id(0) // tile_count, to_pointer(expert_offsets, tl.int64)
    experts = tl.arange(0, EXPERTS)
    starts = tl.load(offsets + experts, experts < EXPERT.count).to(tl.int32)
    expert = tl.sum(((starts // T + experts <= group) & (experts < EXPERT.count)).to(tl.int32)) - 1
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    start += (group - start // T - expert) * T
    chunk = tl.load(to_pointer(addresses, tl.int64) + expert, start < end, 0)
    if chunk != 0:
        row = start + tl.arange(0, T)
        source = tl.minimum(row, end - 1)
        if EXPERT.activation is not None:
            source = tl.load(to_pointer(token_indices, tl.int64) + source)
        inputs, outputs, tile = (
            x + source * x_stride,
            y + row * y_stride,
            tl.program_id(0) % tile_count,
        )
        _multiply_expert(chunk, tile, inputs, outputs, row < end, tables, up_tables, EXPERT, R, K)
