"""The unpackers' inputs: an `UnpackFormat` at compile time, and lookup tables at run time."""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from flashstream.kernels.cuda.matmul.fields import StridedField, describe_field
from flashstream.kernels.cuda.matmul.word_formats import WordFormat, get_word_format
from flashstream.store.dequantize import get_float8_table, get_grid_rows
from flashstream.store.descriptors import WORD, Factor, FloatFormat, Scaling
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import BAND, STRIPE, BlockOrder, Matrix, make_stripe_bits

LEVELS_OFFSET = 256 * 4  # in the lookup tables, after the float32 value of each 8-bit float


@dataclass(frozen=True)
class FactorFields:
    """A `Factor`, with its bit positions as strided fields."""

    floats: StridedField
    steps: StridedField | None
    signs: StridedField | None
    multiplier: StridedField | None
    offset: float
    coefficient: float
    signed: bool


# Compared by identity, as Triton hashes it at every launch. Triton would flatten a tuple.
@dataclass(frozen=True, eq=False)
class UnpackFormat:
    """The compile-time description of a matrix. Float encodings set only `packing` and `bits`."""

    packing: str
    bits: int
    lanes: int = 1  # rows whose elements are interleaved
    line_words: int = 0  # code words per block, if the order is `LINES`
    block_bytes: int = 0  # for a column's codes, a block is a stripe
    block_weights: int = 0
    sub_block: int = 1
    codes: StridedField | None = None
    offset: int = 0
    signed: bool = False
    float_levels: bool = False  # whether a code indexes the 8-bit floats in the lookup tables
    levels_per_code: int = 0  # in the lookup tables; 0 if a code is its own level
    signs: StridedField | None = None  # of a grid's levels
    scale: FactorFields | None = None
    bias: FactorFields | None = None


def _describe_factors(scaling: Scaling, aligned: bool) -> tuple[FactorFields, FactorFields | None]:
    def describe(factor: Factor) -> FactorFields:
        field = partial(describe_field, elements=scaling.element_sizes, aligned=aligned)
        optional = factor.steps, factor.signs, factor.multiplier
        steps, signs, multiplier = (None if bits is None else field(bits) for bits in optional)
        numbers = float(factor.offset), float(factor.coefficient), factor.signed
        return FactorFields(field(factor.floats), steps, signs, multiplier, *numbers)

    return describe(scaling.scale), describe(scaling.bias) if scaling.bias else None


@cache
def _build_format(
    encoding: str, order: BlockOrder, by_columns: bool, has_custom_levels: bool
) -> UnpackFormat:
    descriptor = ENCODINGS[encoding]
    if not (blocks := descriptor.block_format):
        return UnpackFormat(descriptor.packing.value, descriptor.bits)
    grid, signs = blocks.grid, None
    levels_per_code = int(has_custom_levels or bool(blocks.column_levels))
    if by_columns:
        elements = (1,) * (STRIPE * descriptor.bits // 8)
        codes = describe_field(make_stripe_bits(descriptor.bits), elements, aligned=False)
        scale, bias = _describe_factors(blocks.scaling.without_codes, aligned=True)
    else:
        elements = blocks.scaling.element_sizes
        codes = describe_field(blocks.codes, elements, aligned=False)
        aligned = order is not BlockOrder.PLAIN or blocks.nbytes % 2 == 0
        scale, bias = _describe_factors(blocks.scaling, aligned)
        if grid:
            levels_per_code = grid.width
            signs = None if grid.signs is None else describe_field(grid.signs, elements, False)
    return UnpackFormat(
        packing=descriptor.packing.value,
        bits=descriptor.bits,
        lanes=BAND if order is BlockOrder.BANDS else 1,
        line_words=elements.count(WORD) if order is BlockOrder.LINES else 0,
        block_bytes=sum(elements),
        block_weights=blocks.weight_count,
        sub_block=blocks.sub_block_size,
        codes=codes,
        offset=blocks.offset,
        signed=blocks.signed,
        float_levels=blocks.has_float_levels,
        levels_per_code=levels_per_code,
        signs=signs,
        scale=scale,
        bias=bias,
    )


def get_unpack_format(layout: Matrix) -> UnpackFormat:
    has_custom_levels = bool(layout.levels) and not layout.descriptor.levels
    return _build_format(layout.encoding, layout.order, layout.by_columns, has_custom_levels)


def build_lookup_tables(layout: Matrix) -> np.ndarray:
    """Return uint8: the float32 value of each 8-bit float, then each code's int8 levels."""
    floats, levels = np.zeros(LEVELS_OFFSET, np.uint8), np.zeros(0, np.int8)
    if blocks := layout.descriptor.block_format:
        (scale_format,) = {factor.float_format for factor in blocks.scaling.factors}
        float_format = FloatFormat.E4M3 if blocks.has_float_levels else scale_format
        if float_format is not FloatFormat.HALF:
            floats = get_float8_table(float_format).view(np.uint8)
        if blocks.grid and not layout.by_columns:
            levels = get_grid_rows(blocks.grid).ravel()
        else:
            levels = np.array(layout.levels or blocks.column_levels, np.int8)
    return np.concatenate([floats, levels.view(np.uint8)])


@dataclass(frozen=True)
class MatrixFormat:
    """The compile-time description of the rows of a matrix in each of its chunks."""

    format: UnpackFormat
    words: WordFormat | None  # if the levels are integers
    level_offset: int  # from a byte of a quad to its level
    length: int
    block_count: int  # in a row
    offset: int
    row_bytes: int
    rows_per_chunk: int
    block_rows: int
    alignment: int  # of each row and each block, up to 16 bytes
    input_alignment: int  # of the inputs of each diagonal block


@cache
def get_matrix_format(layout: Matrix) -> MatrixFormat:
    unpack_format, words, level_offset = get_unpack_format(layout), None, 0
    if layout.descriptor.has_integer_levels:
        words = get_word_format(layout.encoding)
        if not unpack_format.levels_per_code and words.codes.width < 8:
            level_offset = layout.block_format.level_range[0]
    return MatrixFormat(
        format=unpack_format,
        words=words,
        level_offset=level_offset,
        length=layout.vector_length,
        block_count=layout.padded_length // layout.block_weights,
        offset=layout.offset,
        row_bytes=layout.vector_bytes,
        rows_per_chunk=layout.vectors_per_chunk,
        block_rows=layout.block_rows,
        alignment=math.gcd(16, layout.vector_bytes, unpack_format.block_bytes),
        input_alignment=math.gcd(16, 4 * layout.vector_length) if layout.block_rows else 16,
    )
