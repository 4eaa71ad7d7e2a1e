"""The gemm inner loop: a panel of unpacked weights times the inputs of several tokens."""

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I64, Value, Variable
from flashstream.kernels.cpu.matmul.arithmetic import QuantizedArithmetic
from flashstream.kernels.cpu.matmul.tiles import PairedTile, Tile

PREFETCH_COUNT = 4  # per iteration of the inner loop


class PanelRoutine(QuantizedArithmetic):
    def gemm_panel(
        self,
        panel: Value,
        band_stride: Value,
        sub_block_count: Value,  # at most `PANEL_INPUTS` inputs
        upcoming: Value,  # the address of the weights to prefetch
        upcoming_bytes: Value,
        inputs: Value,  # the address of a list with the address of each token's records
        first_record: Value,  # the index of the record that the panel's first sub-block multiplies
        token_count: Value,
        y: Value,
        y_stride: Value,
    ) -> None:
        """Multiply one tile of rows by all tokens. Add to `y`, or set it if `first_record` is 0."""
        width, cursor = self.target.tile_tokens, Variable(upcoming)
        paired_count = token_count.coerce(0)
        if self.target.min_paired_tokens:
            is_short = token_count < self.target.min_paired_tokens
            paired_count = v.select(is_short, paired_count, token_count & -2)
        unpaired_count = token_count - paired_count
        tile_count = paired_count // 2 + (unpaired_count + (width - 1)) // width
        step = upcoming_bytes // (tile_count * sub_block_count * PREFETCH_COUNT) + 1

        def emit_tile(tile: Tile, start: Value, count: int) -> None:
            tokens = [start + token for token in range(count)]
            sources = [v.load(I64, inputs + token * 8) for token in tokens]
            sources = [address + first_record * self.record_bytes for address in sources]
            outputs = [y + token * y_stride + row * 4 for token in tokens for row in tile.rows]
            sums = [Variable(v.constant(self.float_vector, 0)) for _ in outputs]
            with v.if_then(first_record.coerce(0) < first_record):
                previous = [v.load(self.float_vector, address) for address in outputs]
                for total, value in zip(sums, tile.permute_sums(previous), strict=True):
                    total.set(value)
            for index in v.loop(sub_block_count):
                for _ in range(PREFETCH_COUNT):
                    v.prefetch(cursor.get())
                    cursor.set(cursor.get() + step)
                records = [self.target.pin_address(a + index * self.record_bytes) for a in sources]
                tile.accumulate(sums, index, records)
            results = tile.permute_sums([total.get() for total in sums])
            for address, result in zip(outputs, results, strict=True):
                v.store(address, result)

        if self.target.min_paired_tokens:
            paired_tile = PairedTile(self, panel, band_stride)
            with v.if_then(paired_count.coerce(0) < paired_count):
                paired_tile.copy_panel(sub_block_count)
                for start in v.loop(paired_count, 2):
                    emit_tile(paired_tile, start, 2)
        tile, remainder = Tile(self, panel, band_stride), unpaired_count % width
        for start in v.loop(unpaired_count - remainder, width):
            emit_tile(tile, paired_count + start, width)
        for count in range(1, width):
            with v.if_then(remainder.equals(count)):
                emit_tile(tile, token_count - count, count)
