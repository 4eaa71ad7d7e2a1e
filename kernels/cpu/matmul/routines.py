"""The inner loops of quantised matmul, compiled for each encoding.

They are emitted directly as LLVM IR, in a fraction of Numba's compile time. The kernels of
`row_kernels.py` and `column_kernels.py` are compiled once, and call them through the routine table
that `abi.py` defines. A routine's parameters are int64, and `matrix` is as in `addressing.py`.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.grids import GridBlock
from flashstream.kernels.cpu.codegen.unpacker import InterleavedBlock, RegisterBlock, Unpacker
from flashstream.kernels.cpu.codegen.vector import F32, I64, Value, Variable
from flashstream.kernels.cpu.matmul.panels import PanelRoutine
from flashstream.kernels.cpu.runtime import abi
from flashstream.store.descriptors import BlockFormat
from flashstream.store.layouts import BAND, GROUP, PAGE, STRIPE, ceil_div

RegisterBlocks = Sequence[tuple[RegisterBlock, RegisterBlock]]  # per register: codes and scales


class Band(NamedTuple):
    address: Value
    matrix: Value
    scale_chunks: Value  # for columns: a list with the address of each block's side table chunk
    output: Value  # for columns: the index of the band's first output


def prefetch_streams(address: Value, nbytes: int) -> None:
    """Prefetch `nbytes`, for a caller that advances `address` by as many between calls.

    Each line is in a different page, from that of `address` on. A hardware prefetcher limits the
    requests in flight for each page, so several streams get more bandwidth than one. Each stream
    reads one segment of its page, and then the stream before it continues with the next segment.
    """
    stream_count = ceil_div(nbytes, abi.CACHE_LINE_BYTES)
    segment_bytes = PAGE // stream_count
    position = (address & -PAGE) + (address & PAGE - 1) * segment_bytes // PAGE
    for stream in range(stream_count):
        v.prefetch(position + (stream * PAGE + (stream_count - 1 - stream) * segment_bytes))


class Routines(PanelRoutine):
    """The routines that rows and columns have in common."""

    @property
    def band_format(self) -> BlockFormat:
        """The format of the blocks in a band."""
        return self.block_format

    def locate_codes(self, band: Value, index: Value, row: Value | int) -> InterleavedBlock:
        """Return block `index` of the band at address `band`, for the register at `row`."""
        address = band + index * (BAND * self.band_format.nbytes)
        return InterleavedBlock(address, BAND, row, self.lanes, self.band_format.scaling)

    def locate_scales(self, band: Band, index: Value, row: Value | int) -> InterleavedBlock:
        return self.locate_codes(band.address, index, row)

    def _locate_blocks(self, band: Band, index: Value, *rows: Value | int) -> RegisterBlocks:
        codes = [self.locate_codes(band.address, index, row) for row in rows]
        return list(zip(codes, [self.locate_scales(band, index, row) for row in rows], strict=True))

    def prefetch_scales(self, band: Band, index: Value) -> None:
        """Prefetch later scales of block `index`, if they are stored apart from the codes."""

    def get_emitters(self) -> dict[int, Callable[..., None]]:
        """Return the method that emits each routine, by its index in the routine table."""
        return {
            abi.QUANTIZE: self.quantize,
            abi.GEMM_PANEL: self.gemm_panel,
            abi.GEMV_BAND: self.gemv_band,
            abi.UNPACK_BAND: self.unpack_band,
        }

    def build_module(self, unit: str) -> ir.Module:
        """Return a module whose only export is the routine table, under the name of `unit`."""
        sizes = {
            abi.BLOCK_WEIGHTS: self.block_format.weight_count,
            abi.BLOCK_BYTES: self.block_format.nbytes,
            abi.SUB_BLOCK: self.sub_block_size,
            abi.STRIPE_BYTES: STRIPE * self.block_format.column_bits // 8,
            abi.RECORD_BYTES: self.record_bytes,
            abi.PANEL_STRIDE: self.panel_stride,
            abi.PANEL_SCALES: self.panel_scales_offset,
            abi.TILE_BANDS: self.target.tile_bands,
        }
        module, fields = ir.Module(), {index: I64(size) for index, size in sizes.items()}
        for index, emit in self.get_emitters().items():
            argument_count = len(inspect.signature(emit).parameters)
            function = v.define_function(module, f"{unit}.{emit.__name__}", argument_count, emit)
            function.linkage, fields[index] = "internal", function.ptrtoint(I64)
        table = ir.GlobalVariable(module, ir.ArrayType(I64, len(fields)), f"flashstream_{unit}")
        table.initializer = table.value_type([fields[index] for index in range(len(fields))])
        return module

    def make_unpacker(self, matrix: Value) -> Unpacker:
        return Unpacker(self.block_format, self.target, self.dot.offset, matrix + abi.LEVELS * 8)

    def quantize(self, x: Value, length: Value, records: Value, record_count: Value) -> None:
        """Convert float32 `x` to `records`. Elements from index `length` on are taken as zero."""
        for index in v.loop(record_count):
            start = index * self.sub_block_size
            values = Variable(v.load(ir.VectorType(F32, self.sub_block_size), x + start * 4))
            with v.if_then(length < start + self.sub_block_size):
                values.set(v.mask_lanes(values.get(), length - start))
            self.quantize_sub_block(values.get(), records + index * self.record_bytes)

    def _iterate_sub_blocks(
        self, unpacker: Unpacker, blocks: RegisterBlocks
    ) -> Iterator[tuple[Value | int, list[Iterator[Value]], list[list[Value]]]]:
        """Yield each sub-block's index, and for each register, its quads and its factors."""
        codes, grid = self.band_format.codes, self.band_format.grid
        indices, size = range(self.sub_block_count), self.sub_block_size
        factors = [[scales.unpack_factors(index) for _, scales in blocks] for index in indices]
        if not grid:
            for index, bits in enumerate(codes.reshape(len(indices), size, -1)):
                v.fence()
                yield index, [unpacker.iterate_quads(b, bits) for b, _ in blocks], factors[index]
            return
        grids = [GridBlock(codes, grid, block, self.target, self.dot.offset) for block, _ in blocks]
        stride = self.factor_count * abi.CACHE_LINE_BYTES
        buffers = [v.allocate_stack(len(indices) * stride) for _ in blocks]
        for index in indices:
            for buffer, register_factors in zip(buffers, factors[index], strict=True):
                self.store_factors(buffer + index * stride, register_factors)
        for group in v.loop(v.constant(I64, self.band_format.weight_count // GROUP)):
            quads = [grid_block.iterate_quads(group) for grid_block in grids]
            for index in range(GROUP // size):
                sub_block = group * (GROUP // size) + index
                yield sub_block, quads, [self.load_factors(b + sub_block * stride) for b in buffers]

    def accumulate_block(
        self,
        sums: list[Variable],
        unpacker: Unpacker,
        blocks: RegisterBlocks,
        records: Value,
        prefetch: Callable[[Value | int], None],  # called with each sub-block's index
    ) -> None:
        """Add the products of `blocks` with one input's `records` to `sums`."""
        for index, quads, factors in self._iterate_sub_blocks(unpacker, blocks):
            prefetch(index)
            record = records + index * self.record_bytes
            operands = ([self.dot.prepare_operands(next(q)) for q in quads] for _ in count())
            (dots,) = self.compute_dots(operands, len(sums), [record])
            self.accumulate_dots(sums, dots, factors, record)

    def gemv_band(
        self,
        address: Value,
        matrix: Value,
        scale_chunks: Value,
        output: Value,
        block_count: Value,
        records: Value,
        y: Value,
        upcoming: Value,
    ) -> None:
        """Add a `Band` times one input to `y`, and prefetch as many bytes from `upcoming`."""
        unpacker, rows = self.make_unpacker(matrix), range(0, BAND, self.lanes)
        band = Band(address, matrix, scale_chunks, output)
        sub_block_bytes = BAND * self.band_format.nbytes // self.sub_block_count
        sums = [Variable(v.load(self.float_vector, y + row * 4)) for row in rows]
        for index in v.loop(block_count):
            start = index * self.sub_block_count

            def prefetch(sub_block: Value | int, start: Value = start) -> None:
                prefetch_streams(upcoming + (start + sub_block) * sub_block_bytes, sub_block_bytes)

            self.prefetch_scales(band, index)
            blocks = self._locate_blocks(band, index, *rows)
            block_records = records + start * self.record_bytes
            self.accumulate_block(sums, unpacker, blocks, block_records, prefetch)
        for row, total in zip(rows, sums, strict=True):
            v.store(y + row * 4, total.get())

    def unpack_band(
        self,
        address: Value,
        matrix: Value,
        scale_chunks: Value,
        output: Value,
        block_count: Value,
        panel: Value,
    ) -> None:
        """Unpack `block_count` blocks of a `Band` into `panel`."""
        unpacker, band = self.make_unpacker(matrix), Band(address, matrix, scale_chunks, output)
        for index in v.loop(block_count):
            self.prefetch_scales(band, index)
            for row in v.loop(v.constant(I64, BAND), self.lanes):
                blocks = self._locate_blocks(band, index, row)
                for sub_block, (quads,), (factors,) in self._iterate_sub_blocks(unpacker, blocks):
                    offset = (index * self.sub_block_count + sub_block) * self.panel_stride
                    out = panel + offset + row * 4
                    self.store_factors(out + self.panel_scales_offset, factors)
                    for quad in range(self.quad_count):
                        self.store_operands(out, quad, next(quads))
