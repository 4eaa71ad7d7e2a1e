"""The arithmetic of a quantised matmul. Every code path uses it, so all give identical bits.

Inputs are rounded to 8 bits per sub-block. Each sub-block's integer dot product is exact, and the
products are scaled and accumulated in input order.
"""

from collections.abc import Iterator

from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.dot_products import MAX_INPUT
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.unpacker import QUAD
from flashstream.kernels.cpu.codegen.vector import F32, I8, I16, I32, Value, Variable
from flashstream.kernels.cpu.runtime.abi import CACHE_LINE_BYTES
from flashstream.store.descriptors import BlockFormat

Operands = Iterator[list[list[Value]]]  # per quad: [register][operand]


class QuantizedArithmetic:
    """Emits the operations on one sub-block of `block_format`, and defines two memory layouts.

    A *record* is one sub-block of an input: its int8 codes, its float32 scale, the sum of the codes
    if the weights have biases, and one correction for each run of quads if `dot` has an offset.

    In a *panel*, one sub-block of a band is a cache line for each operand of each quad, then a line
    of scales and a line of biases.
    """

    def __init__(self, block_format: BlockFormat, target: Target) -> None:
        self.block_format, self.target, self.lanes = block_format, target, target.lanes
        self.dot = target.choose_dot_product(*block_format.level_range)
        self.sub_block_size = size = block_format.sub_block_size
        self.sub_block_count, self.quad_count = block_format.weight_count // size, size // QUAD
        self.run_quads = min(self.dot.max_run_quads, self.quad_count)
        self.run_count = self.quad_count // self.run_quads
        self.factor_count = len(block_format.scaling.factors)
        self._corrections = size + 4 * self.factor_count  # their offset in a record
        self.record_bytes = self._corrections + (4 * self.run_count if self.dot.offset else 0)
        self.panel_scales_offset = CACHE_LINE_BYTES * self.quad_count * self.dot.operand_count
        self.panel_stride = self.panel_scales_offset + CACHE_LINE_BYTES * self.factor_count
        self.int_vector, self.float_vector = (ir.VectorType(t, self.lanes) for t in (I32, F32))

    def quantize_sub_block(self, values: Value, record: Value) -> None:
        # Compared as integers, NaN is the maximum, so it propagates to the scale and the result.
        abs_max = v.reduce_lanes([v.absolute(values).view(I32)], v.maximum)[0].view(F32)
        inverse, size = abs_max.coerce(MAX_INPUT) / v.maximum(abs_max, 1e-30), self.sub_block_size
        codes = v.round_to_nearest(values * inverse).cast("fptosi", I32).cast("trunc", I8)
        v.store(record, codes)
        v.store(record + size, abs_max * (1 / MAX_INPUT))
        if self.record_bytes == size + 4:
            return
        wide, total = codes.cast("sext", I16), v.constant(I32, 0)
        pairs = wide.shuffle(range(0, size, 2)) + wide.shuffle(range(1, size, 2))
        for index, run in enumerate(v.split(pairs, self.run_count)):
            while run.type.count > 2:
                run = Value.__add__(*v.split(run, 2))
            total += run[0].cast("sext", I32) + run[1].cast("sext", I32)
            if self.dot.offset:
                v.store(record + self._corrections + 4 * index, self.dot.compute_correction(run))
        if self.factor_count == 2:
            v.store(record + size + 4, total.cast("sitofp", F32))

    def _load_broadcast(self, scalar_type: ir.Type, address: Value) -> Value:
        return v.broadcast(v.load(scalar_type, address), self.lanes)

    def load_correction(self, record: Value, run: Value | int) -> Value:
        """Return the initial value of the integer sums of `run`, which cancels `dot.offset`."""
        if not self.dot.offset:
            return v.constant(self.int_vector, 0)
        return self._load_broadcast(I32, record + self._corrections + run * 4)

    def load_inputs(self, record: Value, quad: Value | int) -> Value:
        return self._load_broadcast(I32, record + quad * QUAD).view(I8)

    def accumulate_quad(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        return self.target.pin_value(self.dot.accumulate(total, operands, inputs))

    def compute_dots(self, quads: Operands, count: int, records: list[Value]) -> list[list[Value]]:
        """Return a sub-block's exact int32 sums for `count` registers, as [record][register]."""
        sums = [[v.constant(self.int_vector, 0)] * count for _ in records]
        streams = [self.target.broadcast_words(record, self.quad_count) for record in records]
        for run in range(self.run_count):
            run_sums = [[self.load_correction(record, run)] * count for record in records]
            for _ in range(self.run_quads):
                weights = next(quads)
                for row, stream in zip(run_sums, streams, strict=True):
                    inputs, pairs = next(stream).view(I8), zip(row, weights, strict=True)
                    row[:] = [self.accumulate_quad(*pair, inputs) for pair in pairs]
            for row, terms in zip(sums, run_sums, strict=True):
                row[:] = [a + self.dot.widen_sums(b) for a, b in zip(row, terms, strict=True)]
        return sums

    def load_input_factors(self, record: Value) -> list[Value]:
        """Return the scale of `record`, and the sum of its codes if the weights have biases."""
        start = record + self.sub_block_size
        return [self._load_broadcast(F32, start + 4 * index) for index in range(self.factor_count)]

    def add_scaled(
        self, total: Value, dot: Value, factors: list[Value], input_factors: list[Value]
    ) -> Value:
        """Return `total` plus `dot`, scaled by the weights' `factors` and by `input_factors`."""
        term = dot.cast("sitofp", F32) * factors[0]
        if self.factor_count == 2:
            term = v.fma(factors[1], input_factors[1], term)
        return v.fma(term, input_factors[0], total)

    def accumulate_dots(
        self, sums: list[Variable], dots: list[Value], factors: list[list[Value]], record: Value
    ) -> None:
        """Apply `add_scaled` to each register of one token."""
        input_factors = self.load_input_factors(record)
        for total, dot, scaling in zip(sums, dots, factors, strict=True):
            result = self.add_scaled(total.get(), dot, scaling, input_factors)
            total.set(self.target.pin_value(result))

    def store_operands(self, panel: Value, quad: Value | int, levels: Value) -> None:
        for index, operand in enumerate(self.dot.prepare_operands(levels)):
            v.store(panel + (quad * self.dot.operand_count + index) * CACHE_LINE_BYTES, operand)

    def load_operands(self, panel: Value, quad: int) -> list[Value]:
        lines = range(quad * self.dot.operand_count, (quad + 1) * self.dot.operand_count)
        byte_vector = ir.VectorType(I8, 4 * self.lanes)
        return [v.load(byte_vector, panel + line * CACHE_LINE_BYTES) for line in lines]

    def store_factors(self, address: Value, factors: list[Value]) -> None:
        for line, factor in enumerate(factors):
            v.store(address + line * CACHE_LINE_BYTES, factor)

    def load_factors(self, address: Value) -> list[Value]:
        lines = range(self.factor_count)
        return [v.load(self.float_vector, address + line * CACHE_LINE_BYTES) for line in lines]
