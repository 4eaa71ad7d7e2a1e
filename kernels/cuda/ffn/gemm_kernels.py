"""The FFN kernels for many tokens, on tensor cores. Arguments are as in `decode_kernels.py`."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.ffn.column_unpacking import load_column_factors, load_column_levels
from flashstream.kernels.cuda.ffn.slots import activate_slots, load_chunks, load_scale_chunks
from flashstream.kernels.cuda.matmul.gemm_kernels import multiply_packed
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer
from flashstream.store import layouts

GROUP, STRIPE = tl.constexpr(layouts.GROUP), tl.constexpr(layouts.STRIPE)
PACKED_PEAK = tl.constexpr(2.0**14)  # a packed row's largest value: float16 ends below 2 ** 16


@triton.jit
def multiply_neuron_rows(
    entries: tl.int64,
    slot_count: tl.int32,
    arena: tl.int64,
    tables: tl.int64,
    packed: tl.int64,
    packed_stride: tl.int64,
    gate_up: tl.int64,
    gate_up_stride: tl.int64,
    token_count: tl.int32,
    MATRIX: tl.constexpr,
    TILE: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
):
    """Multiply by each slot's rows. Concurrent programs, on the grid's first axis, share them."""
    token = tl.program_id(0) * TILE.token_count + tl.arange(0, TILE.token_count)
    row = tl.program_id(1) * TILE.row_count + tl.arange(0, TILE.row_count)
    slot = row // MATRIX.rows_per_chunk
    chunks = load_chunks(entries, tl.minimum(slot, slot_count - 1), arena)
    inputs = packed + tl.minimum(token, token_count - 1) * packed_stride
    sums = multiply_packed(chunks, row % MATRIX.rows_per_chunk, inputs, tables, MATRIX, TILE)
    outputs = to_pointer(gate_up + token * gate_up_stride, tl.float32)
    is_valid = (token < token_count)[None, :] & (slot < slot_count)[:, None]
    tl.store(outputs[None, :] + (row * COLUMN_STEP)[:, None], sums, is_valid)


@triton.jit
def _activate_tile(
    rows,
    start,
    slot_count,
    entries,
    biases,
    has_mask,
    masks,
    ACTIVATION: tl.constexpr,
    K: tl.constexpr,
):
    """Return float32 [token, K] for the slots from `start`, with zeros after `slot_count`."""
    NAME: tl.constexpr = ACTIVATION.name
    BOUND: tl.constexpr = ACTIVATION.bound
    ROWS: tl.constexpr = 2 if ACTIVATION.is_gated else 1
    column, slot = ROWS * start + tl.arange(0, ROWS * K)[None, :], start + tl.arange(0, K)
    # Rounding `slot_count`, a multiple of `GROUP`, lets the compiler mask whole vectors.
    gate, up = tl.load(rows + column, column < slot_count // GROUP * (ROWS * GROUP), 0.0), None
    if ACTIVATION.is_gated:
        gate, up = tl.split(tl.reshape(gate, (rows.shape[0], K, 2)))
    clamped_slot = tl.minimum(slot, slot_count - 1)
    values = activate_slots(gate, up, entries, clamped_slot, biases, has_mask, masks, NAME, BOUND)
    return tl.where((slot < slot_count)[None, :], values, 0.0)


@triton.jit
def pack_activations(
    entries: tl.int64,
    slot_count: tl.int32,
    biases: tl.int64,
    mask: tl.int64,
    mask_stride: tl.int64,
    gate_up: tl.int64,
    gate_up_stride: tl.int64,
    packed: tl.int64,
    packed_stride: tl.int64,
    token_count: tl.int32,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
    K: tl.constexpr,
):
    """Write `T` tokens' activations as float16, with zeros up to a multiple of `STRIPE`.

    The last four bytes of a packed row have the float32 that its values are multiples of.
    """
    token = tl.minimum(tl.program_id(0) * T + tl.arange(0, T), token_count - 1)
    rows = to_aligned_pointer(gate_up + token * gate_up_stride, tl.float32)[:, None]
    targets = to_aligned_pointer(packed + token * packed_stride, tl.float16)[:, None]
    masks, maxima = mask + token * mask_stride, tl.full((T, K), 1e-30, tl.float32)
    for start in range(0, slot_count, K):
        values = _activate_tile(
            rows, start, slot_count, entries, biases, mask != 0, masks, ACTIVATION, K
        )
        maxima = tl.maximum(maxima, tl.abs(values))
    scales = tl.max(maxima, 1) / PACKED_PEAK
    for start in range(0, slot_count, K):
        values = _activate_tile(
            rows, start, slot_count, entries, biases, mask != 0, masks, ACTIVATION, K
        )
        slot = start + tl.arange(0, K)[None, :]
        is_padded_slot = slot < tl.cdiv(slot_count, STRIPE) * STRIPE
        tl.store(targets + slot, values * (1 / scales)[:, None], is_padded_slot)
    tl.store(to_pointer(packed + (token + 1) * packed_stride - 4, tl.float32), scales)


@triton.jit
def accumulate_columns(
    entries: tl.int64,
    slot_count: tl.int32,
    arena: tl.int64,
    scale_table: tl.int64,
    tables: tl.int64,
    hidden: tl.int64,
    hidden_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    accumulates: tl.int32,
    token_count: tl.int32,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    """y (+)= hidden @ columns, for `K` outputs and `R` slots at a time. `hidden` is packed."""
    FORMAT: tl.constexpr = COLUMNS.format
    SCALE: tl.constexpr = FORMAT.scale
    BIAS: tl.constexpr = FORMAT.bias
    token = tl.program_id(0) * T + tl.arange(0, T)
    output_start, source = tl.program_id(1) * K, tl.minimum(token, token_count - 1)
    inputs = to_aligned_pointer(hidden + source * hidden_stride, tl.float16)[:, None]
    sums = tl.zeros((T, K), tl.float32)
    for start in range(0, slot_count, R):
        slot = start + tl.arange(0, R)
        chunks = load_chunks(entries, tl.minimum(slot, slot_count - 1), arena)
        weights = load_column_levels(chunks, output_start, tables, COLUMNS, K)
        if SCALE is not None:
            run_start = tl.minimum(start + tl.arange(0, R // RUN) * RUN, slot_count - 1)
            side, neurons = load_scale_chunks(entries, run_start, arena, scale_table, FORMAT)
            scales = load_column_factors(side, neurons, output_start, tables, SCALE, COLUMNS, K)
            runs = tl.reshape(weights, (R // RUN, RUN, K)) * scales[:, None, :]
            if BIAS is not None:
                biases = load_column_factors(side, neurons, output_start, tables, BIAS, COLUMNS, K)
                runs += biases[:, None, :]
            weights = tl.reshape(runs, (R, K))
        sums = tl.dot(tl.load(inputs + slot[None, :]), weights.to(tl.float16), sums)
    sums *= tl.load(to_pointer(hidden + (source + 1) * hidden_stride - 4, tl.float32))[:, None]
    output = (output_start + tl.arange(0, K))[None, :]
    targets = to_aligned_pointer(y + token * y_stride, tl.float32)[:, None] + output
    is_valid = (token < token_count)[:, None] & (output < COLUMNS.length)
    if accumulates != 0:
        sums += tl.load(targets, is_valid)
    tl.store(targets, sums, is_valid)
