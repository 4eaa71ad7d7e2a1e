"""The FFN kernels for few tokens. A token's bits depend on no other token.

Arguments are addresses, and strides in bytes. `entries` is a table of `entries.py`, whose offsets
are from `arena`. Column `slot` of `hidden` has the activation of that slot's neuron.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.ffn.column_unpacking import (
    load_column_factors,
    load_column_levels,
    load_column_mantissas,
)
from flashstream.kernels.cuda.ffn.slots import (
    activate_slots,
    load_chunks,
    load_scale_chunks,
)
from flashstream.kernels.cuda.matmul.tile_products import multiply_tile
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer

# Sums in 64-bit fixed point do not depend on their order. `INVALID` stands for NaN or an overflow,
# and 2,047 of them can be added without wrapping.
FIXED_ONE, FIXED_LIMIT, INVALID = map(tl.constexpr, (float(1 << 28), 1 << 50, 1 << 52))
# A byte, read as a float32, is a multiple of 2 ** -149. These make its products normal numbers.
SUBNORMAL_INPUT_SCALE, SUBNORMAL_OUTPUT_SCALE = tl.constexpr(2.0**88), tl.constexpr(2.0**61)


@triton.jit
def compute_activations(
    entries: tl.int64,
    slot_count: tl.int32,
    arena: tl.int64,
    gate_tables: tl.int64,
    up_tables: tl.int64,
    biases: tl.int64,
    mask: tl.int64,
    mask_stride: tl.int64,
    x: tl.int64,
    x_stride: tl.int64,
    hidden: tl.int64,
    hidden_stride: tl.int64,
    token_count: tl.int32,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    NAME: tl.constexpr,
    BOUND: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
):
    """Compute `R` slots. `GATE` has each neuron's first row, and `UP`, unless None, its last."""
    token_tile_count = tl.cdiv(token_count, T)
    token = tl.minimum(tl.program_id(0) % token_tile_count * T + tl.arange(0, T), token_count - 1)
    slot = tl.program_id(0) // token_tile_count * R + tl.arange(0, R)
    slot = tl.minimum(slot, slot_count - 1)
    chunks = load_chunks(entries, slot, arena)
    inputs, row = x + token * x_stride, tl.zeros((R,), tl.int32)
    gate, up = multiply_tile(chunks, row, inputs, gate_tables, GATE, K), None
    if UP is not None:
        up = multiply_tile(chunks, row + UP.rows_per_chunk - 1, inputs, up_tables, UP, K)
    masks = mask + token * mask_stride
    values = activate_slots(gate, up, entries, slot, biases, mask != 0, masks, NAME, BOUND)
    targets = to_pointer(hidden + token * hidden_stride, tl.float32)[:, None] + slot[None, :]
    tl.store(targets, values)


@triton.jit
def _to_fixed(values):
    values *= FIXED_ONE
    return tl.where(tl.abs(values) < FIXED_LIMIT, values.to(tl.int64), INVALID)


@triton.jit
def _saturate(sums):
    return tl.where(tl.abs(sums) < FIXED_LIMIT, sums, INVALID)


@triton.jit
def _sum_runs(
    entries,
    run_start,
    arena,
    scale_table,
    tables,
    activations,
    output_start,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    K: tl.constexpr,
):
    """Return float32 [run, K]: the output of the `RUN` slots from each `run_start`."""
    FORMAT: tl.constexpr = COLUMNS.format
    SCALE: tl.constexpr = FORMAT.scale
    BIAS: tl.constexpr = FORMAT.bias
    sums = tl.zeros((run_start.shape[0], K), tl.float32)
    run_activations = tl.load(activations + run_start[:, None] + tl.arange(0, RUN)[None, :])
    for index in tl.static_range(RUN):
        chunks = load_chunks(entries, run_start + index, arena)
        factors = tl.load(activations + run_start + index)[:, None]
        if COLUMNS.has_integer_levels:
            levels = load_column_mantissas(chunks, output_start, tables, COLUMNS, K, 0)
            factors *= SUBNORMAL_INPUT_SCALE
        else:
            levels = load_column_levels(chunks, output_start, tables, COLUMNS, K)
        sums += factors * levels.to(tl.float32)
    activation_sums = tl.sum(run_activations, 1)[:, None]
    if COLUMNS.has_integer_levels:
        sums = sums * SUBNORMAL_OUTPUT_SCALE + activation_sums * COLUMNS.level_offset
    if SCALE is not None:
        chunks, neurons = load_scale_chunks(entries, run_start, arena, scale_table, FORMAT)
        sums *= load_column_factors(chunks, neurons, output_start, tables, SCALE, COLUMNS, K)
        if BIAS is not None:
            biases = load_column_factors(chunks, neurons, output_start, tables, BIAS, COLUMNS, K)
            sums += activation_sums * biases
    return sums


@triton.jit
def _add_to_output(sums, outputs, remainders, is_output, accumulates, IS_FIXED: tl.constexpr):
    """In fixed point, int32 `remainders` keep the bits that float32 `outputs` round off."""
    if accumulates != 0:
        previous = tl.load(outputs, is_output)
        sums += _to_fixed(previous) + tl.load(remainders, is_output) if IS_FIXED else previous
        tl.debug_barrier()  # several threads may load an element
    values = sums.to(tl.float32)
    if IS_FIXED:
        tl.store(remainders, (sums - values.to(tl.int64)).to(tl.int32), is_output)
        values = tl.where(tl.abs(sums) < FIXED_LIMIT, values * (1 / FIXED_ONE), float("nan"))
    tl.store(outputs, values, is_output)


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
    remainders: tl.int64,
    remainder_stride: tl.int64,
    accumulates: tl.int32,
    partials: tl.int64,
    counters: tl.int64,
    token_count: tl.int32,
    COLUMNS: tl.constexpr,
    IS_FIXED: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    K: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """y (+)= hidden @ columns, for `K` outputs. A run of `RUN` slots shares its scales.

    The grid's second axis splits the slots. The last split to finish adds all of their `partials`,
    `SPLITS` at a time.
    """
    tile, split, split_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    token, output_start = tile % token_count, tile // token_count * K
    activations = to_pointer(hidden + token * hidden_stride, tl.float32)
    dtype: tl.constexpr = tl.int64 if IS_FIXED else tl.float32
    run_sums = tl.zeros((RUNS, K), dtype)
    for start in range(split * RUNS * RUN, slot_count, split_count * RUNS * RUN):
        run_start = start + tl.arange(0, RUNS) * RUN
        clamped_start = tl.minimum(run_start, slot_count - RUN)
        terms = _sum_runs(
            entries,
            clamped_start,
            arena,
            scale_table,
            tables,
            activations,
            output_start,
            COLUMNS,
            RUN,
            K,
        )
        terms = tl.where((run_start < slot_count)[:, None], terms, 0.0)
        run_sums = _saturate(run_sums + _to_fixed(terms)) if IS_FIXED else run_sums + terms
    sums = _saturate(tl.sum(run_sums, 0)) if IS_FIXED else tl.sum(run_sums, 0)
    index, is_last = tl.arange(0, K), split_count == 1
    if split_count > 1:
        tile_partials = to_aligned_pointer(partials, dtype) + tile * split_count * K
        tl.store(tile_partials + split * K + index, sums)
        tl.debug_barrier()  # the counter must follow the stores of all threads
        counter = to_pointer(counters, tl.int32) + tile
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") == split_count - 1
        if is_last:
            tl.store(counter, 0)
            split_sums = tl.zeros((SPLITS, K), dtype)
            for start in range(0, split_count, SPLITS):
                row = (start + tl.arange(0, SPLITS))[:, None]
                sources = tile_partials + row * K + index[None, :]
                split_sums += tl.load(sources, row < split_count, 0, cache_modifier=".cg")
            sums = tl.sum(split_sums, 0)
    if is_last:
        output = output_start + index
        outputs = to_pointer(y + token * y_stride, tl.float32) + output
        low_bits = to_pointer(remainders + token * remainder_stride, tl.int32) + output
        _add_to_output(sums, outputs, low_bits, output < COLUMNS.length, accumulates, IS_FIXED)
