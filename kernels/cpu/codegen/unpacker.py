"""The CPU's unpacker of quantised weights, which compiles a descriptor into vector code.

Each 32-bit lane of a register belongs to one row. The shifts and masks that unpack one block
therefore unpack a block of every row, at any register width.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import F16, F32, I8, I16, I32, Value
from flashstream.store.bitfields import BitPositions
from flashstream.store.descriptors import BlockFormat, Factor, FloatFormat, Scaling

QUAD = 4  # weights per 32-bit lane


def _shift_and_mask(word: Value, left_shift: int, mask: int) -> Value:
    """NEON can shift each byte, and then needs no mask for its top bits. AVX cannot."""
    is_top_bits = left_shift < 0 and mask == (0xFF >> -left_shift) * 0x01010101
    if is_top_bits and word.type.count == 4:
        return (word.view(I8) >> -left_shift).view(I32)
    return word.shift_left(left_shift) & mask


class RegisterBlock(ABC):
    """One block from each of `lanes` rows."""

    scaling: Scaling
    lanes: int

    @abstractmethod
    def load_element(self, element: int) -> Value:
        """Load `element` of each row, zero-extended to its 32-bit lane."""

    def locate_bit(self, bit: int) -> tuple[int, int]:
        """Return the element that holds `bit` of the block, and the bit's index in it."""
        element = bisect_right(self.scaling.element_offsets, bit // 8) - 1
        return element, bit - 8 * self.scaling.element_offsets[element]

    def gather_bits(self, sources: dict[int, int]) -> Value:
        """Set each lane bit in `sources` to the block bit that it maps to, and the others
        to zero.
        """
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for lane_bit, bit in sources.items():
            element, element_bit = self.locate_bit(bit)
            masks[element, lane_bit - element_bit] |= 1 << lane_bit
        terms = (_shift_and_mask(self.load_element(i), n, mask) for (i, n), mask in masks.items())
        return reduce(or_, terms)

    def gather_value(self, bits: Sequence[int], lane_bit: int = 0) -> Value:
        return self.gather_bits({lane_bit + index: int(bit) for index, bit in enumerate(bits)})

    def gather_bytes(self, bits: BitPositions) -> Value:
        """Gather the four values at `bits`, one into each byte of a lane."""
        sources = {8 * byte + index: int(bit) for (byte, index), bit in np.ndenumerate(bits)}
        return self.gather_bits(sources).view(I8)

    def unpack_factors(self, sub_block: int) -> list[Value]:
        """Return the scale of `sub_block`, and its bias if the encoding has one."""
        return [_unpack_factor(self, factor, sub_block) for factor in self.scaling.factors]


@dataclass
class InterleavedBlock(RegisterBlock):
    """`row_count` rows interleaved element by element, of which the register starts at `row`."""

    address: Value
    row_count: Value | int
    row: Value | int
    lanes: int
    scaling: Scaling

    def get_element_address(self, element: int) -> Value:
        start, size = self.scaling.element_offsets[element], self.scaling.element_sizes[element]
        return self.address + self.row_count * start + self.row * size

    def load_element(self, element: int) -> Value:
        vector_type = ir.VectorType(ir.IntType(8 * self.scaling.element_sizes[element]), self.lanes)
        return v.load(vector_type, self.get_element_address(element)).cast("zext", I32)


def broadcast_byte(word: Value, byte: int) -> Value:
    """Copy `byte` of each lane of `word` to all four of its bytes."""
    lanes = range(word.type.count)
    return word.view(I8).shuffle(4 * lane + byte for lane in lanes for _ in range(QUAD))


def spread_bits(word: Value, start: int) -> Value:
    """Copy the four bits of `word` from `start` into one byte each, without shifting them down."""
    return broadcast_byte(word, start // 8) & word.coerce(0x08040201 << start % 8).view(I8)


def _unpack_floats(block: RegisterBlock, factor: Factor, sub_block: int) -> Value:
    bits = block.gather_value(factor.floats[sub_block % len(factor.floats)])
    if factor.float_format is FloatFormat.HALF:
        return bits.cast("trunc", I16).view(F16).cast("fpext", F32)
    if factor.float_format is FloatFormat.E8M0:
        return v.maximum(bits << 23, 1 << 22).view(F32)
    magnitude = bits & 0x7F
    normal = ((magnitude << 20) + (120 << 23)).view(F32)
    floats = v.select(magnitude < 8, magnitude.cast("sitofp", F32) * 2.0**-9, normal)
    return v.select(bits.equals(0x7F), floats.coerce(0), floats)


def _unpack_steps(block: RegisterBlock, steps: BitPositions, sub_block: int) -> Value:
    """Gather the step of `sub_block`. Four steps in the bytes of one word are gathered together."""
    quad = steps[sub_block // QUAD * QUAD :][:QUAD]
    if len(quad) == QUAD and (np.diff(quad, axis=0) == 8).all():
        return block.gather_bytes(quad).view(I32).shift_left(-8 * (sub_block % QUAD)) & 0xFF
    return block.gather_value(steps[sub_block])


def _unpack_factor(block: RegisterBlock, factor: Factor, sub_block: int) -> Value:
    result = _unpack_floats(block, factor, sub_block)
    if factor.coefficient != 1:
        result *= factor.coefficient
    if factor.multiplier is not None:
        result *= block.gather_value(factor.multiplier.ravel().tolist()).view(F32)
    if factor.steps is not None:
        if factor.signed:  # in the top byte, so that its sign bit is the lane's
            steps, unit = block.gather_value(factor.steps[sub_block], 24), result * 2.0**-24
        else:
            steps, unit = _unpack_steps(block, factor.steps, sub_block), result
        floats = steps.cast("sitofp", F32)
        result = v.fma(floats, unit, result * factor.offset) if factor.offset else floats * unit
    if factor.signs is not None:
        result = (result.view(I32) ^ block.gather_value(factor.signs[sub_block], 31)).view(F32)
    return result


class Unpacker:
    """Emits registers of levels, plus the `offset` that the target's dot product requires."""

    def __init__(
        self, block_format: BlockFormat, target: Target, offset: int, levels: Value
    ) -> None:
        """`levels` is the address of the matrix's level table, if its codes index one."""
        self._block_format, self._target, self._offset = block_format, target, offset
        if block_format.column_levels:
            table = v.load(ir.VectorType(I8, 16), levels) + offset
            self._table = table.shuffle(byte % 16 for byte in range(4 * target.lanes))

    def decode_levels(self, codes: Value) -> Value:
        """Convert `codes`, one byte per weight in the column encoding, to levels."""
        block_format = self._block_format
        if block_format.column_levels:
            return self._target.lookup_levels(self._table, codes)
        if block_format.signed:
            codes ^= 1 << block_format.column_bits - 1
        return codes + (block_format.level_range[0] + self._offset)

    def iterate_quads(self, block: RegisterBlock, codes: BitPositions) -> Iterator[Value]:
        """Yield the levels of `codes`. Each quad's loads are emitted when it is requested."""
        for start in range(0, len(codes), QUAD):
            yield self.decode_levels(self._gather_codes(block, codes[start : start + QUAD]))

    def _gather_codes(self, block: RegisterBlock, bits: BitPositions) -> Value:
        if (np.diff(bits[:, -1]) != 1).any():
            return block.gather_bytes(bits)
        # The four top bits are adjacent, so no single shift moves each to its byte.
        element, start = block.locate_bit(int(bits[0, -1]))
        low, top = block.gather_bytes(bits[:, :-1]), 1 << bits.shape[1] - 1
        top_bits = spread_bits(block.load_element(element), start)
        return low | v.select(top_bits.equals(0), low.coerce(0), top)
