"""Triton functions that unpack integer levels four at a time, as int8 in an int32.

`WORDS` is a `WordFormat`, whose module defines quads, units and `coordinates`. A result has an
axis for tokens, then those of `WORDS.unit_shape`, then two for rows and units, and has size 1 where
it is constant. A `location` is the address of a row or its band, the row's lane, and a block index.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul.unpacking import (
    LEVELS_AT,
    WORD,
    append_parity,
    get_line_offset,
)
from flashstream.kernels.cuda.runtime.pointers import to_pointer

EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def apply_instruction(TEXT: tl.constexpr, a, b, c):
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def dot_quads(a, b):
    """Return the sum of the four products of the int8 in `a` and `b`."""
    return apply_instruction("dp4a.s32.s32 $0, $1, $2, $3;", a, b, tl.zeros((), tl.int32))


@triton.jit
def permute_bytes(low, high, selectors):
    """Each of the four low nibbles of `selectors` picks one of the bytes of `low` and `high`."""
    return apply_instruction("prmt.b32 $0, $1, $2, $3;", low, high, selectors)


@triton.jit
def gather_words(addresses):
    """Unlike `tl.load`, this imposes no layout of its own, which would cost two conversions."""
    text: tl.constexpr = "ld.global.nc.b32 $0, [$1];"
    return tl.inline_asm_elementwise(text, "=r,l", [addresses], tl.int32, True, 1)


@triton.jit
def _spread_bits(bits):
    """Move each of the four low bits to the lowest bit of a byte."""
    return (bits & 15) * 0x00204081 & EACH_BYTE


@triton.jit
def get_coordinates(unit, WORDS: tl.constexpr):
    """`unit` has the last two axes."""
    return (
        tl.arange(0, WORDS.unit_shape[0])[None, :, None, None, None, None, None],
        tl.arange(0, WORDS.unit_shape[1])[None, None, :, None, None, None, None],
        tl.arange(0, WORDS.unit_shape[2])[None, None, None, :, None, None, None],
        tl.arange(0, WORDS.unit_shape[3])[None, None, None, None, :, None, None],
        unit[None, None, None, None, None, :, :],
    )


@triton.jit
def add_polynomial(total, coordinates, POLYNOMIAL: tl.constexpr, FACTOR: tl.constexpr = 1):
    """Return `total + FACTOR * POLYNOMIAL(coordinates)`."""
    for n in tl.static_range(len(POLYNOMIAL.terms)):
        product = POLYNOMIAL.terms[n].coefficient * FACTOR
        for m in tl.static_range(len(POLYNOMIAL.terms[n].digits)):
            digits = coordinates[POLYNOMIAL.terms[n].digits[m].axis]
            if POLYNOMIAL.terms[n].digits[m].shift != 0:
                digits >>= POLYNOMIAL.terms[n].digits[m].shift
            product *= digits & POLYNOMIAL.terms[n].digits[m].mask
        total += product
    if POLYNOMIAL.constant != 0:
        total += POLYNOMIAL.constant * FACTOR
    return total


@triton.jit
def to_ranked_pointers(
    addresses, dtype: tl.constexpr, RANKS: tl.constexpr, ALIGNMENTS: tl.constexpr
):
    """Triton spreads threads over the axes by descending `RANKS`, and vectorises the first.

    That axis must have runs of `ALIGNMENTS` consecutive, aligned bytes. Without ranks, the order
    varies between loads and Triton's versions, and values then pass through shared memory.
    """
    # A hint is lost on the result of a call, and on a cast from an integer that Triton rewrites.
    other: tl.constexpr = tl.int16 if dtype.primitive_bitwidth == 8 else tl.int8
    pointers = addresses.to(tl.pointer_type(other)).to(tl.pointer_type(dtype))
    return tl.multiple_of(tl.max_contiguous(pointers, RANKS), ALIGNMENTS)


@triton.jit
def _load_integers(addresses, BYTES: tl.constexpr, QUAD_RUN: tl.constexpr, ROW_RUN: tl.constexpr):
    """Load as int32, with runs of elements on a unit's last axis or on the tensor's."""
    dtype: tl.constexpr = tl.int32 if BYTES == 4 else tl.uint16 if BYTES == 2 else tl.uint8
    pointers = to_ranked_pointers(
        addresses,
        dtype,
        (1, 1, 1, 1, QUAD_RUN * QUAD_RUN, 2, 4),
        (1, 1, 1, 1, QUAD_RUN * BYTES, 1, ROW_RUN * BYTES),
    )
    return tl.load(pointers).to(tl.int32)


@triton.jit
def _load_unaligned_words(blocks, coordinates, OFFSET: tl.constexpr):
    """Take each word from two aligned ones. The assembler merges the loads of neighbours."""
    MISALIGNMENT: tl.constexpr = OFFSET.constant % 4
    starts = blocks + MISALIGNMENT
    addresses = add_polynomial(starts & -WORD, coordinates, OFFSET) - MISALIGNMENT
    low, high = _load_integers(addresses, WORD, 1, 1), _load_integers(addresses + WORD, WORD, 1, 1)
    return permute_bytes(low, high, (starts.to(tl.int32) & WORD - 1) * 0x1111 + 0x3210)


@triton.jit
def _load_pieces(addresses, SIZE: tl.constexpr, ALIGNMENT: tl.constexpr):
    PIECE: tl.constexpr = min(SIZE, ALIGNMENT)
    bits = _load_integers(addresses, PIECE, 1, 1)
    for byte in tl.static_range(PIECE, SIZE, PIECE):
        bits |= _load_integers(addresses + byte, PIECE, 1, 1) << 8 * byte
    return bits


@triton.jit
def _load_element(location, coordinates, LOAD: tl.constexpr, MATRIX: tl.constexpr):
    """Return the element that `LOAD` describes, as int32."""
    FORMAT: tl.constexpr = MATRIX.format
    OFFSET: tl.constexpr = LOAD.offset
    SIZE: tl.constexpr = LOAD.element_bytes
    ALIGNMENT: tl.constexpr = min(LOAD.alignment, MATRIX.alignment)
    bands, lane, block = location
    if FORMAT.line_words != 0:
        element = add_polynomial(tl.zeros_like(block), coordinates, OFFSET)
        addresses = bands + get_line_offset(block, element, SIZE, FORMAT, MATRIX.block_count)
        bits = _load_pieces(addresses, SIZE, WORD if MATRIX.row_bytes % 4 == 0 else 2)
    elif FORMAT.lanes != 1:
        starts = bands + (block * (FORMAT.block_bytes * FORMAT.lanes) + lane * SIZE)
        bits = _load_integers(add_polynomial(starts, coordinates, OFFSET, FORMAT.lanes), SIZE, 1, 4)
    elif SIZE == WORD and ALIGNMENT < WORD:
        bits = _load_unaligned_words(bands + block * FORMAT.block_bytes, coordinates, OFFSET)
    else:
        addresses = add_polynomial(bands + block * FORMAT.block_bytes, coordinates, OFFSET)
        if LOAD.is_vector and MATRIX.alignment == 16:
            bits = _load_integers(addresses, SIZE, 4, 1)
        else:
            bits = _load_pieces(addresses, SIZE, ALIGNMENT)
    return bits


@triton.jit
def _load_bit_run(
    location, coordinates, FIELD: tl.constexpr, N: tl.constexpr, MATRIX: tl.constexpr
):
    LOAD: tl.constexpr = FIELD.loads[N]
    SHIFT: tl.constexpr = LOAD.shift
    bits = _load_element(location, coordinates, LOAD, MATRIX)
    if SHIFT.constant != 0 or len(SHIFT.terms) != 0:
        bits >>= add_polynomial(0, coordinates, SHIFT)
    if LOAD.code_step == 1:
        bits = _spread_bits(bits)
    elif LOAD.code_step == 8 and LOAD.width < 8:
        bits &= ((1 << LOAD.width) - 1) * EACH_BYTE
    elif LOAD.code_step == 0 and LOAD.width < 8 * LOAD.element_bytes:
        bits &= (1 << LOAD.width) - 1
    return bits


@triton.jit
def _read_field(location, coordinates, FIELD: tl.constexpr, MATRIX: tl.constexpr):
    """Return each quad's value of `FIELD`, or if it has four, one in each byte."""
    values = _load_bit_run(location, coordinates, FIELD, 0, MATRIX)
    for n in tl.static_range(1, len(FIELD.loads)):
        bits = _load_bit_run(location, coordinates, FIELD, n, MATRIX)
        values |= bits << FIELD.loads[n].lowest_bit
    return values


@triton.jit
def _look_up_nibbles(nibbles, tables, BITS: tl.constexpr):
    """Return the levels of the eight codes in `nibbles` as two words, with no load per code."""
    levels = to_pointer(tables + LEVELS_AT, tl.int32)
    first, second = tl.load(levels), tl.load(levels + 1)
    if BITS < 4:
        low = permute_bytes(first, second, nibbles)
        high = permute_bytes(first, second, nibbles >> 16)
    else:
        third, fourth = tl.load(levels + 2), tl.load(levels + 3)
        codes, halves = nibbles & 0x77777777, nibbles >> 1 & 0x44444444 | 0x32103210
        low = permute_bytes(first, second, codes)
        low = permute_bytes(low, permute_bytes(third, fourth, codes), halves)
        high = permute_bytes(first, second, codes >> 16)
        high = permute_bytes(high, permute_bytes(third, fourth, codes >> 16), halves >> 16)
    return low, high


@triton.jit
def look_up_levels(codes, tables, BITS: tl.constexpr):
    """Replace each byte of `codes` by its level."""
    pairs = codes | codes >> 4
    return _look_up_nibbles(permute_bytes(pairs, pairs, tl.full((), 0x20, tl.int32)), tables, BITS)[
        0
    ]


@triton.jit
def _unpack_level_planes(location, coordinates, tables, MATRIX: tl.constexpr):
    """Look up the two quads that share a word's nibbles at once, and then select one."""
    LOAD: tl.constexpr = MATRIX.words.codes.loads[0]
    SHIFT: tl.constexpr = LOAD.shift
    BITS: tl.constexpr = LOAD.width
    tl.static_assert(
        MATRIX.words.codes.width == BITS and BITS <= 4 and BITS != 3 and LOAD.code_step == 8
    )
    nibbles, shift = (
        _load_element(location, coordinates, LOAD, MATRIX),
        add_polynomial(0, coordinates, SHIFT),
    )
    if BITS < 4:
        nibbles = nibbles >> shift % 4 & ((1 << BITS) - 1) * 0x11111111
    low, high = _look_up_nibbles(nibbles, tables, BITS)
    return permute_bytes(low, high, 0x6420 + shift // 4 * 0x1111)


@triton.jit
def unpack_quads(location, coordinates, tables, MATRIX: tl.constexpr):
    """Return quads of int8, to each of which `MATRIX.level_offset` adds to give a level."""
    FORMAT: tl.constexpr = MATRIX.format
    CODES: tl.constexpr = MATRIX.words.codes
    GRID_WORD: tl.constexpr = MATRIX.words.grid_word
    SIGNS: tl.constexpr = MATRIX.words.signs
    SIGN_SHIFT: tl.constexpr = MATRIX.words.sign_shift
    if GRID_WORD is not None:
        codes = _read_field(location, coordinates, CODES, MATRIX)
        rows = tables + LEVELS_AT + codes * FORMAT.levels_per_code
        quads = gather_words(add_polynomial(rows, coordinates, GRID_WORD, WORD))
        if SIGNS is not None:
            signs = _read_field(location, coordinates, SIGNS, MATRIX)
            if SIGNS.width == 7:
                signs = append_parity(signs)
            signs = _spread_bits(signs >> add_polynomial(0, coordinates, SIGN_SHIFT))
            quads = (quads ^ signs * 255) + signs  # no carry, as no level is 0
    elif FORMAT.levels_per_code != 0:
        quads = _unpack_level_planes(location, coordinates, tables, MATRIX)
    else:
        quads = _read_field(location, coordinates, CODES, MATRIX)
        if FORMAT.signed and CODES.width < 8:
            quads ^= EACH_BYTE << CODES.width - 1
    return quads


@triton.jit
def unpack_sub_block_factor(
    location, coordinates, tables, FIELDS: tl.constexpr, FACTOR: tl.constexpr, MATRIX: tl.constexpr
):
    """Return the float32 scale or bias of each sub-block."""
    FLOATS: tl.constexpr = FIELDS.floats
    STEPS: tl.constexpr = FIELDS.steps
    SIGNS: tl.constexpr = FIELDS.signs
    MULTIPLIER: tl.constexpr = FIELDS.multiplier
    bits = _read_field(location, coordinates, FLOATS, MATRIX)
    if FLOATS.width == 16:
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = gather_words(tables + bits * WORD).to(tl.float32, bitcast=True)
    if FACTOR.coefficient != 1:
        values *= FACTOR.coefficient
    if MULTIPLIER is not None:
        multipliers = _read_field(location, coordinates, MULTIPLIER, MATRIX)
        values *= multipliers.to(tl.float32, bitcast=True)
    if STEPS is not None:
        steps = _read_field(location, coordinates, STEPS, MATRIX)
        if FACTOR.signed:
            steps = steps << 32 - STEPS.width >> 32 - STEPS.width
        steps = steps.to(tl.float32)
        values *= steps + FACTOR.offset if FACTOR.offset != 0 else steps
    if SIGNS is not None:
        values = tl.where(_read_field(location, coordinates, SIGNS, MATRIX) != 0, -values, values)
    return values
