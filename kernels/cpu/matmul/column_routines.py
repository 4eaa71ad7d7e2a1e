"""The inner loops for quantised columns, which interleave four columns into quads on load.

Resident columns are converted to bands once. Their scales stay in the side table.

`columns` is the address of a list of column addresses, `offset` is that of one stripe in a column,
and `upcoming` lists the columns to prefetch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, reduce
from itertools import chain
from operator import or_

import numpy as np
from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.unpacker import QUAD, InterleavedBlock
from flashstream.kernels.cpu.codegen.vector import I8, I16, I32, I64, Value, Variable
from flashstream.kernels.cpu.matmul.routines import Band, Routines
from flashstream.kernels.cpu.runtime import abi
from flashstream.store import layouts
from flashstream.store.bitfields import split_runs
from flashstream.store.descriptors import WORD, BlockFormat
from flashstream.store.layouts import BAND, GROUP, STRIPE

ACCUMULATOR_COUNT = 8  # registers
SCALE_PREFETCH_DISTANCE = 4 * BAND  # outputs


def _load_addresses(columns: Value, offset: Value, quad: Value) -> list[Value]:
    return [v.load(I64, columns + quad * 32 + 8 * index) + offset for index in range(QUAD)]


def _interleave(left: Value, right: Value) -> Value:
    size = left.type.count
    return left.shuffle((lane // 2 + lane % 2 * size for lane in range(2 * size)), right)


class ColumnRoutines(Routines):
    def get_emitters(self) -> dict[int, Callable[..., None]]:
        return super().get_emitters() | {
            abi.GEMV_COLUMNS: self.gemv_columns,
            abi.UNPACK_COLUMNS: self.unpack_columns,
            abi.MAKE_BANDS: self.make_bands,
            abi.UNPACK_SCALES: self.unpack_scales,
        }

    @cached_property
    def band_format(self) -> BlockFormat:
        """A format without scales: the bit planes of each group's codes, in words."""
        bits = self.block_format.column_bits
        starts = range(0, self.block_format.weight_count, GROUP)
        codes = [layouts.make_code_planes(bits, GROUP, run=WORD) + start * bits for start in starts]
        words = replace(self.block_format.scaling, element_sizes=(WORD,) * (len(codes) * bits))
        return BlockFormat(words, np.vstack(codes))

    def locate_scales(self, band: Band, index: Value, row: Value | int) -> InterleavedBlock:
        length, scaling = v.load(I64, band.matrix + abi.LENGTH * 8), self.block_format.scaling
        outputs = (length + (STRIPE - 1)) // STRIPE * STRIPE
        chunk, output = v.load(I64, band.scale_chunks + index * 8), band.output + row
        return InterleavedBlock(chunk, outputs, output, self.lanes, scaling.without_codes)

    def prefetch_scales(self, band: Band, index: Value) -> None:
        block = self.locate_scales(band, index, SCALE_PREFETCH_DISTANCE)
        for element in range(len(block.scaling.element_sizes)):
            v.prefetch(block.get_element_address(element))

    def _group_registers(self) -> list[list[int]]:
        """Return each register's first output, in groups whose codes are in the same bytes."""
        span = ACCUMULATOR_COUNT // 2 * self.lanes
        return [
            [half + start + i for i in range(0, span, self.lanes) for half in (0, STRIPE // 2)]
            for start in range(0, STRIPE // 2, span)
        ]

    def _make_code_loader(self, addresses: list[Value]) -> Callable[[int], Value]:
        """Return a function from a register's first output to its codes in four columns."""
        planes = split_runs(layouts.make_stripe_bits(self.block_format.column_bits))

        @cache
        def load_registers(start: int, nbytes: int) -> list[Value]:
            a, b, c, d = (v.load(ir.VectorType(I8, nbytes), column + start) for column in addresses)
            quads = _interleave(_interleave(a, b).view(I16), _interleave(c, d).view(I16))
            return v.split(quads.view(I32), nbytes // self.lanes)

        def load_words(byte: int, width: int) -> Value:
            nbytes = min(4 * self.lanes, STRIPE * width // 8)
            return load_registers(byte // nbytes * nbytes, nbytes)[byte % nbytes // self.lanes]

        def load_codes(output: int) -> Value:
            terms = (
                load_words(int(offsets[output]), width).shift_left(low_bit - int(shifts[output]))
                & ((1 << width) - 1 << low_bit) * 0x01010101
                for offsets, shifts, width, low_bit in planes
            )
            return reduce(or_, terms).view(I8)

        return load_codes

    def _prefetch_quad(self, upcoming: Value, offset: Value, quad: Value) -> None:
        for address in _load_addresses(upcoming, offset, quad):
            v.prefetch_range(address, STRIPE * self.block_format.column_bits // 8)

    def unpack_scales(
        self,
        chunk: Value,  # of the side table
        next_chunk: Value,  # to prefetch
        output_count: Value,
        sub_block: Value,  # its index in the block
        start: Value,
        out: Value,
        band_stride: Value,
    ) -> None:
        """Write the scales and biases of the stripe at output `start` to `out`, as panel lines."""
        scaling = self.block_format.scaling.without_codes
        for offset, size in zip(scaling.element_offsets, scaling.element_sizes, strict=True):
            nbytes = STRIPE * size // self.sub_block_count
            stripe = next_chunk + output_count * offset + start * size
            v.prefetch_range(stripe + sub_block * nbytes, nbytes)
        for case in range(self.sub_block_count):
            with v.if_then(sub_block.equals(case)):
                for row in v.loop(start.coerce(STRIPE), self.lanes):
                    block = InterleavedBlock(chunk, output_count, start + row, self.lanes, scaling)
                    line = out + row // BAND * band_stride + row % BAND * 4
                    self.store_factors(line, block.unpack_factors(case))

    def unpack_columns(
        self,
        matrix: Value,
        columns: Value,
        offset: Value,
        upcoming: Value,
        selected_count: Value,
        panel: Value,
        band_stride: Value,
    ) -> None:
        """Unpack a sub-block's stripe into `panel`. Inputs past `selected_count` must be zero."""
        unpacker = self.make_unpacker(matrix)
        for quad in v.loop((selected_count + 3) // QUAD):
            self._prefetch_quad(upcoming, offset, quad)
            load_codes = self._make_code_loader(_load_addresses(columns, offset, quad))
            for output in chain(*self._group_registers()):
                line = panel + band_stride * (output // BAND) + output % BAND * 4
                self.store_operands(line, quad, unpacker.decode_levels(load_codes(output)))

    def gemv_columns(
        self,
        matrix: Value,
        columns: Value,
        offset: Value,
        upcoming: Value,
        selected_count: Value,
        scales: Value,  # from `unpack_scales`, with contiguous bands
        record: Value,
        y: Value,
    ) -> None:
        """Add one stripe of a sub-block, times one input's `record`, to `y`."""
        unpacker, quad_count = self.make_unpacker(matrix), (selected_count + 3) // QUAD
        step, band_stride = self.run_quads, self.factor_count * abi.CACHE_LINE_BYTES
        for outputs in self._group_registers():
            sums = [Variable(v.constant(self.int_vector, 0)) for _ in outputs]
            for start in v.loop(quad_count, step) if self.run_count > 1 else [offset.coerce(0)]:
                run_sums = [Variable(self.load_correction(record, start // step)) for _ in outputs]
                for index in v.loop(v.minimum(quad_count - start, step)):
                    quad = start + index
                    if outputs[0] == 0:
                        self._prefetch_quad(upcoming, offset, quad)
                    load_codes = self._make_code_loader(_load_addresses(columns, offset, quad))
                    inputs = self.load_inputs(record, quad)
                    for total, codes in zip(run_sums, map(load_codes, outputs), strict=True):
                        operands = self.dot.prepare_operands(unpacker.decode_levels(codes))
                        total.set(self.accumulate_quad(total.get(), operands, inputs))
                for total, run_sum in zip(sums, run_sums, strict=True):
                    total.set(total.get() + self.dot.widen_sums(run_sum.get()))
            input_factors = self.load_input_factors(record)
            for output, dot in zip(outputs, sums, strict=True):
                line = scales + (output // BAND * band_stride + output % BAND * 4)
                old, factors = v.load(self.float_vector, y + output * 4), self.load_factors(line)
                v.store(y + output * 4, self.add_scaled(old, dot.get(), factors, input_factors))

    def make_bands(self, columns: Value, offset: Value, bands: Value, band_stride: Value) -> None:
        """Write one stripe of a group of `columns` to `bands`, in `band_format`."""
        for plane, width, low_bit in layouts.get_plane_spans(self.block_format.column_bits, GROUP):
            quads_per_word = 8 // width
            for quad in v.loop(v.constant(I64, GROUP // QUAD)):
                load_codes = self._make_code_loader(_load_addresses(columns, offset, quad))
                word = bands + (BAND * plane) + quad // quads_per_word * (BAND * WORD)
                shift = (quad % quads_per_word * width).cast("trunc", I32)
                filled = ((shift.coerce(1) << shift) - 1) * 0x01010101  # the bits of earlier quads
                for output in range(0, STRIPE, self.lanes):
                    out = word + band_stride * (output // BAND) + output % BAND * WORD
                    bits = load_codes(output).view(I32) >> low_bit & ((1 << width) - 1) * 0x01010101
                    v.store(out, v.load(self.int_vector, out) & filled | bits << shift)
