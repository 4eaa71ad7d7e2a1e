"""The types that describe an encoding. `encodings.py` has the descriptors themselves.

Every quantised weight is `level * scale + bias`. Its level is a small integer or an 8-bit float,
and its scale and bias are shared by a sub-block of 16 or 32 consecutive inputs.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from flashstream.store.bitfields import BitPositions, get_used_bits

WORD = 4  # bytes
GROUP = 32  # inputs per kernel step, and the maximum size of a sub-block


class Packing(StrEnum):
    """The interpretation of a weight's bits. The store and each backend have an unpacker
    for each.
    """

    RAW = "raw"  # bytes that are not weights, such as a tokenizer's
    FLOAT = "float"  # IEEE 754
    BFLOAT = "bfloat"  # the upper half of a float32
    BLOCKS = "blocks"  # as a `BlockFormat` describes


class FloatFormat(StrEnum):
    SINGLE = "single"
    HALF = "half"
    E4M3 = "e4m3"  # an 8-bit float. A store has no NaN codes (0x7F, 0xFF); they decode as 480.
    E8M0 = "e8m0"  # 2 ** (byte - 127)
    UE4M3 = "ue4m3"  # an unsigned 8-bit float; 0x7F encodes zero


@dataclass(frozen=True, eq=False)
class Factor:
    """A sub-block's scale or bias: `float * coefficient * (step + offset)`, negated by `signs`."""

    floats: BitPositions  # one for the block, or one for each sub-block
    steps: BitPositions | None = None  # one for each sub-block
    offset: float = 0
    coefficient: float = 1
    signed: bool = False  # whether the steps are in two's complement
    signs: BitPositions | None = None
    float_format: FloatFormat = FloatFormat.HALF
    multiplier: BitPositions | None = None  # one float32 per block, as its low and high halves

    @property
    def fields(self) -> list[BitPositions]:
        fields = self.floats, self.steps, self.signs, self.multiplier
        return [bits for bits in fields if bits is not None]

    def compact(self, used_bits: np.ndarray) -> "Factor":
        """Return this factor relocated to a block that has only the bit positions `used_bits`."""

        fields = {name: bits for name, bits in vars(self).items() if isinstance(bits, np.ndarray)}
        changes: dict[str, Any] = {
            n: np.searchsorted(used_bits, bits) for n, bits in fields.items()
        }
        return replace(self, **changes)


@dataclass(frozen=True, eq=False)
class CodeGrid:
    """A ggml codebook, in which each code selects a row of `width` levels."""

    name: str  # of the type, in the gguf package
    width: int  # levels in a row
    levels: tuple[int, ...]  # every distinct level, ascending
    signs: BitPositions | None = None  # per 8 levels; with 7 bits, the eighth is their parity


@dataclass(frozen=True, eq=False)
class Scaling:
    """The scales and biases of a block."""

    element_sizes: tuple[int, ...]  # of the block's indivisible elements: 1, 2 or 4 bytes each
    scale: Factor
    bias: Factor | None = None

    @cached_property
    def nbytes(self) -> int:
        return sum(self.element_sizes)

    @cached_property
    def element_offsets(self) -> list[int]:

        return [0, *accumulate(self.element_sizes)][:-1]

    @property
    def factors(self) -> list[Factor]:
        return [self.scale, self.bias] if self.bias else [self.scale]

    @cached_property
    def used_bits(self) -> np.ndarray:
        return get_used_bits([bits for factor in self.factors for bits in factor.fields])

    @cached_property
    def without_codes(self) -> "Scaling":
        """This scaling in a block that has no codes, as a side table stores it."""
        used = self.used_bits
        element_indices = np.searchsorted(self.element_offsets, used // 8, "right") - 1
        counts = np.bincount(element_indices, minlength=len(self.element_sizes))
        intact = [size for size, n in zip(self.element_sizes, counts, strict=True) if n == 8 * size]
        gathered = [WORD] * ((len(used) // 8 - sum(intact)) // WORD)  # packed among codes
        bias = self.bias and self.bias.compact(used)
        return Scaling((*intact, *gathered), self.scale.compact(used), bias)


@dataclass(frozen=True, eq=False)
class BlockFormat:
    """The layout of a quantised block. By default a code's level is `code + offset`."""

    scaling: Scaling
    codes: BitPositions
    offset: int = 0
    signed: bool = False  # whether the codes are in two's complement
    levels: tuple[int, ...] = ()  # indexed by code; `Matrix.levels` overrides them
    grid: CodeGrid | None = None
    has_float_levels: bool = False  # whether a code is a `FloatFormat.E4M3`

    @property
    def nbytes(self) -> int:
        return self.scaling.nbytes

    @cached_property
    def weight_count(self) -> int:
        return len(self.codes) * (self.grid.width if self.grid else 1)

    @cached_property
    def sub_block_size(self) -> int:
        return min(GROUP, self.weight_count // max(len(bits) for bits in self.scaling.scale.fields))

    @property
    def column_levels(self) -> tuple[int, ...]:
        """The levels in a column matrix, which expands grid codes as columns cannot share one."""
        return self.grid.levels if self.grid else self.levels

    @cached_property
    def column_bits(self) -> int:
        return (len(self.grid.levels) - 1).bit_length() if self.grid else self.codes.shape[1]

    @property
    def level_range(self) -> tuple[int, int]:
        if levels := self.column_levels:
            return min(levels), max(levels)
        min_level = -(1 << self.column_bits - 1) if self.signed else self.offset
        return min_level, min_level + (1 << self.column_bits) - 1


@dataclass(frozen=True)
class ScaleSearch:
    """The parameters of the quantiser's search for a group's scale."""

    peaks: tuple[int, ...]  # candidate levels of the largest weight, near either extreme
    # An error is weighted by its weight's square plus this fraction of the largest weight's. Large
    # weights affect a model more than unweighted least squares assumes.
    importance_floor: float


@dataclass(frozen=True, eq=False)
class Encoding:
    name: str  # as in the manifest
    bits: int  # of a weight in a column, without its scale and bias
    packing: Packing
    block_format: BlockFormat | None = None
    search: ScaleSearch | None = None  # for the targets of quantisation, except q8

    @property
    def has_weights(self) -> bool:
        return self.packing != Packing.RAW

    @property
    def has_integer_levels(self) -> bool:
        """Whether the CPU multiplies it with integer instructions, which need int8 inputs."""
        return self.block_format is not None and not self.block_format.has_float_levels

    @property
    def levels(self) -> tuple[int, ...]:
        return self.block_format.levels if self.block_format else ()
