"""The compile-time description of a matrix that is stored by columns."""

from dataclasses import dataclass
from functools import cache

from flashstream.kernels.cuda.matmul.formats import UnpackFormat, get_unpack_format
from flashstream.store.layouts import Matrix


@dataclass(frozen=True)
class ColumnFormat:
    """An integer level is `(code ^ sign_bit) + level_offset`, after any lookup of the code."""

    format: UnpackFormat
    offset: int  # in a chunk
    length: int
    padded_length: int
    has_integer_levels: bool
    sign_bit: int
    level_offset: int


@cache
def get_column_format(layout: Matrix) -> ColumnFormat:
    unpack = get_unpack_format(layout)
    sign_bit = 128 if unpack.levels_per_code else unpack.signed << unpack.bits - 1
    return ColumnFormat(
        format=unpack,
        offset=layout.offset,
        length=layout.vector_length,
        padded_length=layout.padded_length,
        has_integer_levels=layout.descriptor.has_integer_levels,
        sign_bit=sign_bit,
        level_offset=(0 if unpack.levels_per_code else unpack.offset) - sign_bit,
    )
