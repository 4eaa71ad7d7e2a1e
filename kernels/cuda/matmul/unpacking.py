"""Triton functions that unpack rows in place to float32, with a load for each weight.

`FORMAT` is a matrix's `UnpackFormat`, and `LENGTH` is its vector length. Branches on them are
resolved at compile time. A member of a format is bound to a `constexpr` name before it is passed
on, as Triton 3.5 requires. `tables` is the address of the matrix's `build_lookup_tables`.

Fields are read from `BLOCKS` blocks at the address `start`, in which `LANES` vectors are
interleaved element by element. `lane` selects the vector. These arguments are broadcast.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul import formats
from flashstream.kernels.cuda.runtime.pointers import to_pointer
from flashstream.store import descriptors, layouts

LINE_BLOCKS, WORD = tl.constexpr(layouts.LANES), tl.constexpr(descriptors.WORD)
LEVELS_AT = tl.constexpr(formats.LEVELS_OFFSET)


@triton.jit
def _load_vectors(vectors, index, mask, dtype: tl.constexpr):
    """Load elements `index` at each address in `vectors`, as [vector, index]. Masked ones are 0."""
    return tl.load(to_pointer(vectors, dtype)[:, None] + index[None, :], mask[None, :], 0)


@triton.jit
def _load_floats(vectors, index, mask, FORMAT: tl.constexpr):
    if FORMAT.packing == "bfloat":
        bits = _load_vectors(vectors, index, mask, tl.uint16).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    elif FORMAT.bits == 32:
        values = _load_vectors(vectors, index, mask, tl.float32)
    else:
        values = _load_vectors(vectors, index, mask, tl.float16).to(tl.float32)
    return values


@triton.jit
def get_line_offset(block, element, SIZE: tl.constexpr, FORMAT: tl.constexpr, BLOCKS: tl.constexpr):
    """Return the offset of `element` of `block` in a `LINES` row: all words, then the scales."""
    code_bytes: tl.constexpr = WORD * FORMAT.line_words
    if SIZE == WORD:
        line_start = block // LINE_BLOCKS * LINE_BLOCKS
        line_blocks = tl.minimum(BLOCKS - line_start, LINE_BLOCKS)
        line_offset = (element - (FORMAT.block_bytes - code_bytes)) * line_blocks
        offset = line_start * code_bytes + line_offset + block % LINE_BLOCKS * WORD
    else:
        offset = BLOCKS * (code_bytes + element) + block * SIZE
    return offset


@triton.jit
def _load_bit_run(
    start,
    lane,
    block,
    value_index,
    FIELD: tl.constexpr,
    LOAD_INDEX: tl.constexpr,
    FORMAT: tl.constexpr,
    LANES: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Load the bits of each value that `FIELD.loads[LOAD_INDEX]` describes, as int32."""
    LOAD: tl.constexpr = FIELD.loads[LOAD_INDEX]
    element, byte, shift = LOAD.first.element, LOAD.first.byte, LOAD.first.shift
    for n in tl.static_range(len(LOAD.terms)):
        digit = value_index // LOAD.terms[n].unit % LOAD.terms[n].count
        if LOAD.terms[n].required_bits != 0:
            mask = LOAD.terms[n].required_bits
            digit = tl.where(value_index & mask == mask, digit, 0)
        if LOAD.terms[n].stride.element != 0:
            element += digit * LOAD.terms[n].stride.element
        if LOAD.terms[n].stride.byte != 0:
            byte += digit * LOAD.terms[n].stride.byte
        if LOAD.terms[n].stride.shift != 0:
            shift += digit * LOAD.terms[n].stride.shift
    if FORMAT.line_words != 0:
        offset = get_line_offset(block, element, LOAD.element_bytes, FORMAT, BLOCKS)
    else:
        offset = (block * FORMAT.block_bytes + element) * LANES
    if LANES != 1:  # whole elements, so that consecutive lanes can be one vector load
        SIZE: tl.constexpr = LOAD.element_bytes
        dtype: tl.constexpr = tl.uint8 if SIZE == 1 else tl.uint16 if SIZE == 2 else tl.uint32
        pointers = (start + offset).to(tl.pointer_type(dtype))
        if start.shape[0] > 1:  # Triton 3.6 fails on a hint for a tensor that it folds to a scalar
            pointers = tl.multiple_of(pointers, (16, 16))
        pointers += lane
        shift += 8 * byte
    else:
        pointers = to_pointer(start + offset + byte, tl.uint16 if LOAD.width == 16 else tl.uint8)
    return tl.load(pointers).to(tl.int32) >> shift & (1 << LOAD.width) - 1


@triton.jit
def _read_field(
    start,
    lane,
    value_index,
    FIELD: tl.constexpr,
    SIGNED: tl.constexpr,
    FORMAT: tl.constexpr,
    LANES: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Read `FIELD` as int32. `value_index` runs across blocks, and is clamped to the last block."""
    block = tl.minimum(value_index // FIELD.count, BLOCKS - 1)
    values = _load_bit_run(start, lane, block, value_index, FIELD, 0, FORMAT, LANES, BLOCKS)
    for n in tl.static_range(1, len(FIELD.loads)):
        bits = _load_bit_run(start, lane, block, value_index, FIELD, n, FORMAT, LANES, BLOCKS)
        values |= bits << FIELD.loads[n].lowest_bit
    if SIGNED:
        values = values << 32 - FIELD.width >> 32 - FIELD.width
    return values


@triton.jit
def unpack_factor(
    start,
    lane,
    sub_block,
    tables,
    FACTOR: tl.constexpr,
    FORMAT: tl.constexpr,
    LANES: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Return the float32 scale or bias that `FACTOR` describes, for each `sub_block`."""
    FLOATS: tl.constexpr = FACTOR.floats
    STEPS: tl.constexpr = FACTOR.steps
    SIGNS: tl.constexpr = FACTOR.signs
    MULTIPLIER: tl.constexpr = FACTOR.multiplier
    sub_blocks_per_float: tl.constexpr = FORMAT.block_weights // FORMAT.sub_block // FLOATS.count
    bits = _read_field(
        start, lane, sub_block // sub_blocks_per_float, FLOATS, False, FORMAT, LANES, BLOCKS
    )
    if FLOATS.width == 32:
        values = bits.to(tl.float32, bitcast=True)
    elif FLOATS.width == 16:
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = tl.load(to_pointer(tables, tl.float32) + bits)
    if FACTOR.coefficient != 1:
        values *= FACTOR.coefficient
    if MULTIPLIER is not None:
        value_index = sub_block // (FORMAT.block_weights // FORMAT.sub_block) * 2
        low = _read_field(start, lane, value_index, MULTIPLIER, False, FORMAT, LANES, BLOCKS)
        high = _read_field(start, lane, value_index + 1, MULTIPLIER, False, FORMAT, LANES, BLOCKS)
        values *= (low.to(tl.int32) | high.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if STEPS is not None:
        steps = _read_field(start, lane, sub_block, STEPS, FACTOR.signed, FORMAT, LANES, BLOCKS)
        values *= steps.to(tl.float32) + FACTOR.offset
    if SIGNS is not None:
        signs = _read_field(start, lane, sub_block, SIGNS, False, FORMAT, LANES, BLOCKS)
        values = tl.where(signs != 0, -values, values)
    return values


@triton.jit
def _repeat(values, COUNT: tl.constexpr):
    """Repeat each column of the 2-D `values` `COUNT` times, as `np.repeat` does."""
    rows: tl.constexpr = values.shape[0]
    columns: tl.constexpr = values.shape[1]
    copies = tl.broadcast_to(values[:, :, None], (rows, columns, COUNT))
    return tl.reshape(copies, (rows, columns * COUNT))


@triton.jit
def _get_run_indexes(input_start, K: tl.constexpr, RUN: tl.constexpr):
    """Return [1, K // RUN]: the index of each run of `RUN` inputs from `input_start`."""
    return (input_start // RUN + tl.arange(0, K // RUN))[None, :]


@triton.jit
def _decode_levels(codes, index, tables, FORMAT: tl.constexpr):
    """Convert `codes` to float32 levels. `index` selects each weight's level in a grid row."""
    if FORMAT.float_levels:
        levels = tl.load(to_pointer(tables, tl.float32) + codes)
    elif FORMAT.levels_per_code == 0:
        levels = codes + FORMAT.offset
    else:
        if FORMAT.levels_per_code > 1:
            codes = codes * FORMAT.levels_per_code + index % FORMAT.levels_per_code
        levels = tl.load(to_pointer(tables + LEVELS_AT, tl.int8) + codes)
    return levels.to(tl.float32)


@triton.jit
def append_parity(signs):
    """Extend seven `signs` by an eighth bit that makes their parity even."""
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | (parity ^ parity >> 1) << 7


@triton.jit
def unpack_rows(
    bands, lane, input_start, tables, FORMAT: tl.constexpr, LENGTH: tl.constexpr, K: tl.constexpr
):
    """Return float32 [row, K] from input `input_start`. Weights past `LENGTH` are finite.

    `bands` has the address of each row's band, and `lane` its index there. In a matrix without
    bands, `bands` has the row addresses.
    """
    CODES: tl.constexpr = FORMAT.codes
    SIGNS: tl.constexpr = FORMAT.signs
    SCALE: tl.constexpr = FORMAT.scale
    BIAS: tl.constexpr = FORMAT.bias
    index = input_start + tl.arange(0, K)
    if CODES is None:
        weights = _load_floats(bands, index, index < LENGTH, FORMAT)
    else:
        LANES: tl.constexpr = FORMAT.lanes
        BLOCKS: tl.constexpr = (LENGTH + FORMAT.block_weights - 1) // FORMAT.block_weights
        PER_CODE: tl.constexpr = FORMAT.block_weights // CODES.count
        start, lane, index = bands[:, None], lane[:, None], index[None, :]
        value_index = index if PER_CODE == 1 else _get_run_indexes(input_start, K, PER_CODE)
        codes = _read_field(start, lane, value_index, CODES, FORMAT.signed, FORMAT, LANES, BLOCKS)
        if PER_CODE != 1:
            codes = _repeat(codes, PER_CODE)
        weights = _decode_levels(codes, index, tables, FORMAT)
        if SIGNS is not None:
            sign_groups = _get_run_indexes(input_start, K, 8)
            signs = _read_field(start, lane, sign_groups, SIGNS, False, FORMAT, LANES, BLOCKS)
            if SIGNS.width == 7:
                signs = append_parity(signs)
            weights = tl.where(_repeat(signs, 8) >> index % 8 & 1 != 0, -weights, weights)
        sub_block = _get_run_indexes(input_start, K, FORMAT.sub_block)
        scales = unpack_factor(start, lane, sub_block, tables, SCALE, FORMAT, LANES, BLOCKS)
        weights *= _repeat(scales, FORMAT.sub_block)
        if BIAS is not None:
            biases = unpack_factor(start, lane, sub_block, tables, BIAS, FORMAT, LANES, BLOCKS)
            weights += _repeat(biases, FORMAT.sub_block)
    return weights
