"""How a gemm tile's sums lie in registers, and how one sub-block is added to them."""

from itertools import batched

import numpy as np
from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.unpacker import QUAD
from flashstream.kernels.cpu.codegen.vector import I8, Value, Variable
from flashstream.kernels.cpu.matmul.arithmetic import QuantizedArithmetic
from flashstream.kernels.cpu.runtime.scratch import PANEL_INPUTS
from flashstream.store.layouts import BAND

_PAIR_BYTES = 16  # a register of two rows
_LINE_BYTES = BAND // 2 * _PAIR_BYTES


class Tile:
    """Each register holds the sums of `lanes` rows for one token."""

    def __init__(self, arithmetic: QuantizedArithmetic, panel: Value, band_stride: Value) -> None:
        self._arithmetic, self._target = arithmetic, arithmetic.target
        self._panel, self._band_stride = panel, band_stride
        self.rows = range(0, BAND * self._target.tile_bands, arithmetic.lanes)

    def _locate_registers(self, index: Value) -> list[Value]:
        """Return the address of each register's rows in sub-block `index` of the panel."""
        start = self._panel + index * self._arithmetic.panel_stride
        bands = (start + self._band_stride * band for band in range(self._target.tile_bands))
        pinned = [self._target.pin_address(address) for address in bands]
        return [pinned[row // BAND] + row % BAND * 4 for row in self.rows]

    def permute_sums(self, sums: list[Value]) -> list[Value]:
        """Convert `sums` from the output's order, [token][register], to the tile's, or back."""
        return sums

    def accumulate(self, sums: list[Variable], index: Value, records: list[Value]) -> None:
        """Add the products of sub-block `index` with each token's record to `sums`."""
        arithmetic, lines = self._arithmetic, self._locate_registers(index)
        quads = range(arithmetic.quad_count)
        operands = ([arithmetic.load_operands(line, quad) for line in lines] for quad in quads)
        dots = arithmetic.compute_dots(operands, len(lines), records)
        factors = [arithmetic.load_factors(line + arithmetic.panel_scales_offset) for line in lines]
        for token, record in enumerate(records):
            token_sums = sums[token * len(lines) :][: len(lines)]
            arithmetic.accumulate_dots(token_sums, dots[token], factors, record)


def _interleave_halves(first: Value, second: Value, run_bytes: int = 8) -> list[Value]:
    """Interleave runs of bytes from the two registers' low halves, and from their high halves."""
    lanes = np.arange(2 * first.type.count).reshape(2, _PAIR_BYTES // run_bytes, -1)
    return [first.shuffle(half, second) for half in lanes.swapaxes(0, 1).reshape(2, -1).tolist()]


class PairedTile(Tile):
    """A band by two tokens. Each register holds two rows of both, as `multiply_pairs` does.

    It reads its own copy of the panel, where a register has eight levels of each of two rows, or
    two rows' factors twice. A *line* is such a register for each pair of rows.
    """

    def __init__(self, arithmetic: QuantizedArithmetic, panel: Value, band_stride: Value) -> None:
        super().__init__(arithmetic, panel, band_stride)
        self._level_lines = arithmetic.quad_count // 2
        self._stride = (self._level_lines + arithmetic.factor_count) * _LINE_BYTES
        self._copy = v.allocate_stack(PANEL_INPUTS // arithmetic.sub_block_size * self._stride)

    def _locate_pairs(self, index: Value) -> list[Value]:
        """Return the address of each register in the first line of sub-block `index`, in the
        order of `permute_sums`.
        """
        start = self._target.pin_address(self._copy + index * self._stride)
        pairs = [start + offset for offset in range(0, _LINE_BYTES, _PAIR_BYTES)]
        return pairs[::2] + pairs[1::2]

    def copy_panel(self, sub_block_count: Value) -> None:
        arithmetic = self._arithmetic
        for index in v.loop(sub_block_count):
            pairs = self._locate_pairs(index)
            for register, source in enumerate(self._locate_registers(index)):
                quads = [
                    arithmetic.load_operands(source, q)[0] for q in range(2 * self._level_lines)
                ]
                factors = arithmetic.load_factors(source + arithmetic.panel_scales_offset)
                lines = [_interleave_halves(a, b, QUAD) for a, b in batched(quads, 2)]
                lines += map(_interleave_halves, factors, factors)
                for line, halves in enumerate(lines):
                    for pair, half in zip(pairs[register :: len(self.rows)], halves, strict=True):
                        v.store(pair + line * _LINE_BYTES, self._target.pin_value(half))

    def permute_sums(self, sums: list[Value]) -> list[Value]:
        """The tile has each register's low pair of rows, and then each one's high pair."""
        count = len(self.rows)
        low, high = zip(*map(_interleave_halves, sums[:count], sums[count:]), strict=True)
        return [*low, *high]

    def _compute_dots(self, pairs: list[Value], records: list[Value]) -> list[Value]:
        arithmetic, target, byte_vector = (
            self._arithmetic,
            self._target,
            ir.VectorType(I8, _PAIR_BYTES),
        )
        first, second = (arithmetic.load_correction(record, 0) for record in records)
        correction, _ = _interleave_halves(first, second)
        dots = [correction] * len(pairs)
        for first_line in range(0, self._level_lines, 2):
            first, second = (v.load(byte_vector, r + first_line * 2 * QUAD) for r in records)
            for line, inputs in enumerate(_interleave_halves(first, second), first_line):
                levels = [v.load(byte_vector, pair + line * _LINE_BYTES) for pair in pairs]
                terms = zip(dots, levels, strict=True)
                dots = [target.pin_value(target.multiply_pairs(d, inputs, w)) for d, w in terms]
        return dots

    def accumulate(self, sums: list[Variable], index: Value, records: list[Value]) -> None:
        arithmetic, pairs = self._arithmetic, self._locate_pairs(index)
        dots = self._compute_dots(pairs, records)
        halves = map(_interleave_halves, *map(arithmetic.load_input_factors, records))
        input_factors = [low for low, _ in halves]
        offsets = range(self._level_lines * _LINE_BYTES, self._stride, _LINE_BYTES)
        for total, dot, pair in zip(sums, dots, pairs, strict=True):
            factors = [v.load(arithmetic.float_vector, pair + offset) for offset in offsets]
            result = arithmetic.add_scaled(total.get(), dot, factors, input_factors)
            total.set(self._target.pin_value(result))
