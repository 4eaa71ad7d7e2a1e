"""Unpacking of codes that index a row of a `CodeGrid`, which each lane must load separately.

A block's indexes and signs are first staged in memory by vector code. The loads are then one short
loop, which stays in the CPU's decoded instruction cache.
"""

from collections.abc import Iterator

import numpy as np

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.unpacker import (
    QUAD,
    RegisterBlock,
    broadcast_byte,
    spread_bits,
)
from flashstream.kernels.cpu.codegen.vector import I8, I16, I32, I64, Value
from flashstream.store.bitfields import BitPositions
from flashstream.store.dequantize import get_grid_indices
from flashstream.store.descriptors import GROUP, CodeGrid

# Which of three magnitudes each nibble stands for; its parity is the sign. For each magnitude and
# each bit, two of its nibbles differ in only that bit. A sign can therefore be applied by XOR from
# whichever bit of a nibble it is in, without a shift.
_NIBBLE_MAGNITUDES = (2, 0, 2, 0, 1, 0, 0, 0, 1, 1, 2, 2, 1, 0, 1, 2)


def _encode_signed_nibbles(magnitudes: list[int], rows: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Return each nibble's level, and `rows` of indexes into `magnitudes` as positive nibbles.

    Flipping bit `column % QUAD` of a nibble negates its level.
    """
    levels = [magnitudes[m] * (-1) ** n.bit_count() for n, m in enumerate(_NIBBLE_MAGNITUDES)]
    nibbles = [
        [next(n for n in range(16) if levels[n] == -levels[n ^ 1 << bit] == m) for m in magnitudes]
        for bit in range(QUAD)
    ]
    return levels, np.array(nibbles)[np.arange(rows.shape[1]) % QUAD, rows]


def _build_tables(grid: CodeGrid) -> tuple[list[int], np.ndarray]:
    """Return the levels, and for each code a word of indexes into them, as bytes or nibbles."""
    levels, indexes = list(grid.levels), get_grid_indices(grid)
    if grid.signs is not None:
        magnitudes = levels[len(levels) // 2 :]
        indexes = indexes - len(magnitudes)
        if grid.width == QUAD:  # bit 0 of a byte is its sign
            levels = [sign * magnitude for magnitude in magnitudes for sign in (1, -1)]
            indexes = 2 * indexes
        else:
            levels, indexes = _encode_signed_nibbles(magnitudes, indexes)
    words = indexes if grid.width == QUAD else indexes[:, :QUAD] | indexes[:, QUAD:] << 4
    return levels, words.astype(np.uint8)


class GridBlock:
    """One register's rows of a block, with `offset` added to their levels."""

    def __init__(
        self, codes: BitPositions, grid: CodeGrid, block: RegisterBlock, target: Target, offset: int
    ) -> None:
        self._grid, self._target, self._lanes = grid, target, block.lanes
        levels, rows = _build_tables(grid)
        self._rows = v.define_constant_bytes("grid", rows.tobytes())
        self._levels = v.make_byte_table([level + offset for level in levels], block.lanes)
        # Opaque to LLVM, which would use two instructions for a minimum with 1.
        self._ones = target.pin_value(self._levels.coerce(1))
        self._register_bytes = 4 * block.lanes
        self._code_type = I8 if codes.shape[1] <= 8 else I16
        self._word_count = GROUP // grid.width * self._code_type.width // 32  # of codes, per group
        self._stride = (self._word_count + 1) * self._register_bytes
        group_count = len(codes) * grid.width // GROUP
        self._staged = v.allocate_stack(group_count * self._stride)
        for group in range(group_count):
            self._stage_group(block, codes.reshape(group_count, -1, codes.shape[1])[group], group)

    def _locate_code(self, code: int) -> tuple[int, int]:
        """Return the staged word of a group that holds `code`, and its byte offset in a lane.

        Of wide codes, 0 and 2 share a word, as do 1 and 3: one shift often moves both.
        """
        if self._code_type == I8:
            return divmod(code, 4)
        return code // 4 * 2 + code % 2, code & 2

    def _stage_group(self, block: RegisterBlock, codes: BitPositions, group: int) -> None:
        address = self._staged + group * self._stride
        words = [dict[int, int]() for _ in range(self._word_count)]
        for code, bits in enumerate(codes.tolist()):
            word, offset = self._locate_code(code)
            words[word] |= enumerate(bits, 8 * offset)
        for word, sources in enumerate(words):
            v.store(address + word * self._register_bytes, block.gather_bits(sources))
        if (signs := self._grid.signs) is not None:
            sign_bits = self._load_signs(block, signs[4 * group :][:4])
            v.store(address + self._word_count * self._register_bytes, sign_bits)

    def _load_signs(self, block: RegisterBlock, signs: BitPositions) -> Value:
        """Return a word with one sign bit for each weight of a group."""
        bits = block.gather_bytes(signs)
        if signs.shape[1] == 7:
            parities = [code.bit_count() % 2 * 0x80 for code in range(16)]
            table = v.make_byte_table(parities, block.lanes)
            folded = (bits.view(I32) ^ bits.view(I32) >> 4) & 0x0F0F0F0F
            bits |= self._target.lookup_levels(table, folded.view(I8))
        return bits

    def _fetch_row(self, staged: Value, code: int) -> Value:
        """Return each lane's word for `code`. Scalar loads beat a gather on most CPUs."""
        word, offset = self._locate_code(code)
        address, code_type = staged + word * self._register_bytes + offset, self._code_type
        codes = (v.load(code_type, address + 4 * lane) for lane in range(self._lanes))
        addresses = (self._rows + row.cast("zext", I64) * 4 for row in codes)
        return v.build_vector([v.load(I32, address) for address in addresses])

    def iterate_quads(self, group: Value) -> Iterator[Value]:
        """Yield the levels of `group`. Each quad's loads are emitted when it is requested."""
        staged, has_signs = self._staged + group * self._stride, self._grid.signs is not None
        signs_address = staged + self._word_count * self._register_bytes
        for code in range(GROUP // self._grid.width):
            words = self._fetch_row(staged, code)
            signs = v.load(words.type, signs_address)
            if self._grid.width == QUAD:
                sign_bits = v.unsigned_minimum(spread_bits(signs, QUAD * code), self._ones)
                quads = [words.view(I8) | sign_bits]
            else:
                if has_signs:
                    words ^= broadcast_byte(signs, code).view(I32) & 0x88442211
                quads = [(words >> shift & 0x0F0F0F0F).view(I8) for shift in (0, 4)]
            yield from (self._target.lookup_levels(self._levels, quad) for quad in quads)
