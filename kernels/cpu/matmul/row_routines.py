"""The inner loops for quantised rows: they multiply bands, and interleave rows into bands.

`rows` is the address of a list of row addresses.
"""

from collections.abc import Callable, Iterator
from functools import partial

from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.unpacker import QUAD, RegisterBlock
from flashstream.kernels.cpu.codegen.vector import F32, I8, I32, I64, Value, Variable
from flashstream.kernels.cpu.matmul.routines import Routines
from flashstream.kernels.cpu.runtime import abi
from flashstream.store.descriptors import WORD, Scaling
from flashstream.store.layouts import BAND, GROUP, LANES

TRANSPOSE_WORDS = 4  # per row: every CPU shuffles fastest within 128 bits


def _load_transposed(addresses: list[Value], target: Target) -> list[Value]:
    """Load four words from each of `addresses`, as four registers with one lane per address."""
    words, starts = ir.VectorType(I32, TRANSPOSE_WORDS), range(0, target.lanes, 4)
    a, b, c, d = (v.concatenate([v.load(words, row) for row in addresses[i::4]]) for i in range(4))

    def shuffle(left: Value, right: Value, pattern: tuple[int, ...]) -> Value:
        lanes = (start + i % 4 + i // 4 * target.lanes for start in starts for i in pattern)
        return target.pin_value(left.shuffle(lanes, right))

    pairs = [(shuffle(a, b, p), shuffle(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [shuffle(*pair, p) for pair in pairs for p in ((0, 1, 4, 5), (2, 3, 6, 7))]


class _ScatteredBlock(RegisterBlock):
    """A block with a separate address for each row. Its words are transposed as they are loaded."""

    def __init__(self, addresses: list[Value], scaling: Scaling, target: Target) -> None:
        self.scaling, self.lanes, self._target = scaling, target.lanes, target
        self._addresses, self._loaded = addresses, dict[int, Value]()
        self._words = [index for index, size in enumerate(scaling.element_sizes) if size == WORD]

    def load_element(self, element: int) -> Value:
        if element in self._loaded:
            return self._loaded[element]
        offsets, size = self.scaling.element_offsets, self.scaling.element_sizes[element]
        if size < WORD or len(words := self._words) < TRANSPOSE_WORDS:
            scalars = [v.load(ir.IntType(8 * size), a + offsets[element]) for a in self._addresses]
            self._loaded[element] = v.build_vector(scalars).cast("zext", I32)
        else:  # a block's words are contiguous, and its last four may overlap the previous four
            start = min(element - (element - words[0]) % TRANSPOSE_WORDS, words[-TRANSPOSE_WORDS])
            sources = [address + offsets[start] for address in self._addresses]
            self._loaded |= enumerate(_load_transposed(sources, self._target), start)
        return self._loaded[element]


class _RowPrefetcher:
    """Prefetches `rows` one after another, in memory order."""

    def __init__(self, rows: Value, row_bytes: Value) -> None:
        self._row, self._offset = Variable(rows), Variable(rows.coerce(0))
        self._row_bytes = row_bytes

    def prefetch(self, nbytes: int, sub_block: Value | int = 0) -> None:
        row, offset = self._row.get(), self._offset.get()
        v.prefetch_range(v.load(I64, row) + offset, nbytes)
        is_same_row = offset + nbytes < self._row_bytes
        self._row.set(v.select(is_same_row, row, row + 8))
        self._offset.set(v.select(is_same_row, offset + nbytes, 0))


class RowRoutines(Routines):
    """The routines for rows in `BlockOrder.BANDS` or `BlockOrder.PLAIN`."""

    def get_emitters(self) -> dict[int, Callable[..., None]]:
        return super().get_emitters() | {
            abi.INTERLEAVE: self.interleave_rows,
            abi.DECODE: self.decode_row,
            abi.GEMV_SCATTERED_ROWS: self.gemv_scattered_rows,
        }

    def decode_row(self, panel: Value, sub_block_count: Value, row: Value, y: Value) -> None:
        """Write `row` of `panel` to `y` as float32."""
        step = self.dot.operand_count * abi.CACHE_LINE_BYTES  # a quad's last operand is its levels
        offsets = range(step - abi.CACHE_LINE_BYTES, self.panel_scales_offset, step)
        for index in v.loop(sub_block_count):
            source = panel + index * self.panel_stride + row * 4
            quads = [v.load(ir.VectorType(I8, QUAD), source + offset) for offset in offsets]
            values = (v.concatenate(quads) - self.dot.offset).cast("sitofp", F32)
            values *= v.load(F32, source + self.panel_scales_offset)
            if self.factor_count == 2:
                values += v.load(F32, source + self.panel_scales_offset + abi.CACHE_LINE_BYTES)
            v.store(y + index * (4 * self.sub_block_size), values)

    def _iterate_registers(self, rows: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Emit a loop over a band that yields each register's first row and its row addresses."""
        for row in v.loop(v.constant(I64, BAND), self.lanes):
            yield row, [v.load(I64, rows + (row + lane) * 8) for lane in range(self.lanes)]

    def gemv_scattered_rows(
        self, matrix: Value, rows: Value, block_count: Value, records: Value, y: Value
    ) -> None:
        """Set `y` to one band of `rows` times one input, prefetching the next register's rows."""
        unpacker, nbytes = self.make_unpacker(matrix), self.block_format.nbytes
        for row, addresses in self._iterate_registers(rows):
            total = Variable(v.constant(self.float_vector, 0))
            prefetcher = _RowPrefetcher(rows + (row + self.lanes) * 8, block_count * nbytes)
            prefetch = partial(prefetcher.prefetch, self.lanes * nbytes // self.sub_block_count)
            for index in v.loop(block_count):
                sources = [address + index * nbytes for address in addresses]
                block = _ScatteredBlock(sources, self.block_format.scaling, self.target)
                block_records = records + index * (self.sub_block_count * self.record_bytes)
                self.accumulate_block([total], unpacker, [(block, block)], block_records, prefetch)
            v.store(y + row * 4, total.get())

    def interleave_rows(
        self, matrix: Value, rows: Value, start: Value, block_count: Value, band: Value
    ) -> None:
        """Interleave `block_count` blocks of `rows`, from block `start`, into `band`."""
        scaling = self.block_format.scaling
        for row, addresses in self._iterate_registers(rows):
            for index in v.loop(block_count):
                sources = [address + (start + index) * scaling.nbytes for address in addresses]
                block = _ScatteredBlock(sources, scaling, self.target)
                target = self.locate_codes(band, index, row)
                for element, size in enumerate(scaling.element_sizes):
                    values = block.load_element(element).cast("trunc", ir.IntType(8 * size))
                    v.store(target.get_element_address(element), values)


class LineRoutines(RowRoutines):
    """The routines for rows in `BlockOrder.LINES`."""

    def gemv_scattered_rows(
        self, matrix: Value, rows: Value, block_count: Value, records: Value, y: Value
    ) -> None:
        """Interleave TRANSPOSE_WORDS blocks at a time into a band, and multiply that."""
        nbytes = self.block_format.nbytes
        band = v.allocate_stack(TRANSPOSE_WORDS * BAND * nbytes)
        prefetcher = _RowPrefetcher(rows + BAND * 8, block_count * nbytes)
        v.store(y, v.constant(v.FLOATS, 0))
        for start in v.loop(block_count, TRANSPOSE_WORDS):
            count = v.minimum(block_count - start, TRANSPOSE_WORDS)
            for _ in range(TRANSPOSE_WORDS):
                prefetcher.prefetch(BAND * nbytes)
            self.interleave_rows(matrix, rows, start, count, band)
            block_records = records + start * self.record_bytes
            self.gemv_band(band, matrix, band, start, count, block_records, y, band)

    def interleave_rows(
        self, matrix: Value, rows: Value, start: Value, block_count: Value, band: Value
    ) -> None:
        """`start` must be a multiple of TRANSPOSE_WORDS."""
        scaling, band_bytes = self.block_format.scaling, BAND * self.block_format.nbytes
        code_bytes = WORD * scaling.element_sizes.count(WORD)
        row_blocks = (v.load(I64, matrix + abi.LENGTH * 8) + (GROUP - 1)) // GROUP
        elements = list(zip(scaling.element_offsets, scaling.element_sizes, strict=True))
        for row, addresses in self._iterate_registers(rows):
            for index in v.loop(block_count, TRANSPOSE_WORDS):
                block, discard = start + index, v.allocate_stack(band_bytes)
                indices = (index + step for step in range(TRANSPOSE_WORDS))
                outs = [v.select(i < block_count, band + i * band_bytes, discard) for i in indices]
                line_start = block // LANES * LANES
                source = line_start * code_bytes + block % LANES * WORD
                for offset in (offset for offset, size in elements if size == WORD):
                    words = _load_transposed([a + source for a in addresses], self.target)
                    for out, word in zip(outs, words, strict=True):
                        v.store(out + BAND * offset + row * WORD, word)
                    source += v.minimum(row_blocks - line_start, LANES) * WORD
                for offset, size in (element for element in elements if element[1] < WORD):
                    source = row_blocks * (code_bytes + offset) + block * size
                    words = _load_transposed([a + source for a in addresses], self.target)
                    for step, out in enumerate(outs):
                        word_index, byte = divmod(step * size, WORD)
                        value = (words[word_index] >> 8 * byte).cast("trunc", ir.IntType(8 * size))
                        v.store(out + BAND * offset + row * size, value)
