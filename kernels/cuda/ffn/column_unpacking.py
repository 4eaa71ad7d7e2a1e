"""Triton functions that unpack a matrix stored by columns, four codes to a word.

`COLUMNS` is its `ColumnFormat`. A tile has `K` outputs from `output_start`, a multiple of `K`.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul.unpacking import unpack_factor
from flashstream.kernels.cuda.matmul.words import EACH_BYTE, look_up_levels, permute_bytes
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer
from flashstream.store import layouts

STRIPE_WORDS = tl.constexpr(layouts.STRIPE // 4)  # if each code had a byte
FLOAT_BITS, FLOAT_BASE = tl.constexpr(0x4B000000), tl.constexpr(1 << 23)  # its last bit counts 1
# An E4M3's sign, exponent and mantissa in a float32, and the ratio of their exponents' biases.
E4M3_BITS, E4M3_SCALE = tl.constexpr(0x87F00000 - (1 << 32)), tl.constexpr(2.0 ** (127 - 7))


@triton.jit
def _load_code_words(columns, output_start, BITS: tl.constexpr, K: tl.constexpr):
    """Return int32 [column, K // 4], with a code in each byte. See `get_plane_spans`."""
    index = (output_start // K * (K // 4) + tl.arange(0, K // 4))[None, :]
    stripes = to_aligned_pointer(columns, tl.int32)[:, None] + index // STRIPE_WORDS * (4 * BITS)
    codes = 0
    for power in tl.static_range(4):
        if BITS >> power & 1:
            words = tl.load(stripes + 4 * (BITS >> power + 1 << power + 1) + index % (4 << power))
            if power < 3:
                words >>= index % STRIPE_WORDS // (4 << power) << power
                words &= ((1 << (1 << power)) - 1) * EACH_BYTE
            codes |= words << (BITS >> power + 1 << power + 1)
    return codes


@triton.jit
def _split_bytes(words, high, SELECTOR: tl.constexpr):
    """Return int32 [column, 4 * word]: each byte, below the three that `SELECTOR` takes."""
    even = tl.join(permute_bytes(words, high, SELECTOR), permute_bytes(words, high, SELECTOR + 2))
    odd = tl.join(
        permute_bytes(words, high, SELECTOR + 1), permute_bytes(words, high, SELECTOR + 3)
    )
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def load_column_mantissas(
    chunks, output_start, tables, COLUMNS: tl.constexpr, K: tl.constexpr, HIGH_BITS: tl.constexpr
):
    """Return float32 [column, K]: `HIGH_BITS`, and in the low byte a level less `level_offset`.

    That takes one instruction, and a conversion from an integer takes several times as long.
    """
    BITS: tl.constexpr = COLUMNS.format.bits
    codes = _load_code_words(chunks + COLUMNS.offset, output_start, BITS, K)
    if COLUMNS.format.levels_per_code != 0:
        codes = look_up_levels(codes, tables, BITS)
    if COLUMNS.sign_bit != 0:
        codes ^= tl.full((), COLUMNS.sign_bit * EACH_BYTE, tl.uint32).to(tl.int32, bitcast=True)
    return _split_bytes(codes, HIGH_BITS, 0x7440).to(tl.float32, bitcast=True)


@triton.jit
def load_column_levels(chunks, output_start, tables, COLUMNS: tl.constexpr, K: tl.constexpr):
    """Return floats [column, K] from the addresses `chunks`: the weights before scaling."""
    BITS: tl.constexpr = COLUMNS.format.bits
    if COLUMNS.has_integer_levels:
        levels = load_column_mantissas(chunks, output_start, tables, COLUMNS, K, FLOAT_BITS)
        levels -= FLOAT_BASE - COLUMNS.level_offset
    elif COLUMNS.format.float_levels:
        words = _load_code_words(chunks + COLUMNS.offset, output_start, BITS, K)
        bits = _split_bytes(words, 0, 0x4440) << 24 >> 4 & E4M3_BITS
        levels = bits.to(tl.float32, bitcast=True) * E4M3_SCALE
    else:
        IS_BFLOAT: tl.constexpr = COLUMNS.format.packing == "bfloat"
        dtype: tl.constexpr = tl.float32 if BITS == 32 else tl.uint16 if IS_BFLOAT else tl.float16
        index = output_start // K * K + tl.arange(0, K)
        columns = to_aligned_pointer(chunks + COLUMNS.offset, dtype)
        levels = tl.load(columns[:, None] + index[None, :])
        if IS_BFLOAT:
            levels = (levels.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return levels


@triton.jit
def load_column_factors(
    scale_chunks,
    neurons,
    output_start,
    tables,
    FACTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
):
    """Return float32 [neuron, K]: the scales or biases in each neuron's chunk of the side table."""
    # That chunk is one block, with a lane for each output.
    FORMAT: tl.constexpr = COLUMNS.format
    LANES: tl.constexpr = COLUMNS.padded_length
    lane = (output_start // K * K + tl.arange(0, K))[None, :]
    sub_block = (neurons // FORMAT.sub_block)[:, None]
    return unpack_factor(scale_chunks[:, None], lane, sub_block, tables, FACTOR, FORMAT, LANES, 1)
