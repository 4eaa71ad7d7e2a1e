"""Checks that no quantised block loses precision that the model depends on.

A block's rounding error is at most a fixed fraction of its largest weight, unless its float16 scale
underflows or overflows. So the scales alone bound every block's error. Trained models have dead
rows whose scales underflow harmlessly. An underflow matters only if other weights of the layer are
large enough to amplify its error.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from flashstream.checkpoint.magnitudes import MAX_PEAK
from flashstream.checkpoint.table_specs import TableSpec, group_specs
from flashstream.store.layouts import BAND, BlockOrder, Matrix, Table

# A scale's bit pattern without its sign is its logarithm, in units of 1/1,024 of a power of two.
_MANTISSA_BITS = 10
_MIN_ACCURATE_SCALE = 8  # 2**-21, a subnormal with three significant bits
_MAX_SCALE = int(np.float16(MAX_PEAK / 127).view(np.uint16))
_AMPLIFYING_EXPONENT = 6  # a row or block column this many powers of two over the layer's median
_MEDIAN_STRIDE = 11  # the median is estimated from a subsample


class ScaleStatistics:
    """Statistics of the scales of the blocks that one table quantises."""

    def __init__(self) -> None:
        self.exponent_counts = np.zeros(32, np.int64)  # of the accurate scales
        self.has_underflow = False
        self.max_scale = 0
        self.max_mean_scale = 0.0  # over rows and block columns, so that one outlier does not count

    def add_scales(self, bit_patterns: np.ndarray) -> None:
        """`bit_patterns` is uint16 [row, block]."""
        scales = bit_patterns & 0x7FFF
        self.has_underflow |= bool(scales.min() < _MIN_ACCURATE_SCALE)
        sample = scales.ravel()[::_MEDIAN_STRIDE]
        accurate = sample[sample >= _MIN_ACCURATE_SCALE]
        self.exponent_counts += np.bincount(accurate >> _MANTISSA_BITS, minlength=32)
        self.max_scale = max(self.max_scale, int(scales.max()))
        for axis in (0, 1) if len(scales) >= BAND else (1,):
            max_mean = scales.sum(axis, np.uint32).max() / scales.shape[axis]
            self.max_mean_scale = max(self.max_mean_scale, max_mean)


def _loses_precision(layer_statistics: Sequence[ScaleStatistics]) -> bool:
    if any(statistics.max_scale > _MAX_SCALE for statistics in layer_statistics):
        return True
    if not any(statistics.has_underflow for statistics in layer_statistics):
        return False
    cumulative_counts = np.cumsum([s.exponent_counts for s in layer_statistics], 1).sum(0)
    median_exponent = np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2) + 0.5
    max_exponent = max(s.max_mean_scale for s in layer_statistics) / (1 << _MANTISSA_BITS)
    return bool(max_exponent - median_exponent >= _AMPLIFYING_EXPONENT)


def _extract_row_scales(chunks: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Return uint16 [row, block]. In every quantisation target a block begins with its scale."""
    lanes = BAND if matrix.order is BlockOrder.BANDS else 1
    block_count = matrix.padded_length // matrix.block_weights
    halves = chunks[:, matrix.offset : matrix.end].view(np.uint16)
    bands = halves.reshape(len(chunks), matrix.vectors_per_chunk // lanes, block_count, -1)
    return bands[..., :lanes].swapaxes(2, 3).reshape(-1, block_count)


class PrecisionAudit:
    """Collects the scales of tables as they are written. Threads may audit different tables."""

    def __init__(self, read_batches: Callable[[Table], Iterable[np.ndarray]]) -> None:
        """`read_batches` returns the chunks of a table that an earlier run wrote."""
        self._read_batches = read_batches
        self._statistics: dict[str, ScaleStatistics] = {}

    def audit_batches(
        self, spec: TableSpec, table: Table, batches: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield `batches` and record their scales. `table` is that of `spec`, or its side table."""
        is_side_table = table.key != spec.table.key
        matrices = [m for m in spec.quantized_matrices if m.by_columns == is_side_table]
        statistics = self._statistics[table.name] = ScaleStatistics()
        chunk_index = 0
        for chunks in batches:
            for matrix in matrices:
                if is_side_table:
                    statistics.add_scales(chunks.view(np.uint16)[:, : matrix.vector_length].T)
                elif matrix.order is BlockOrder.LINES:
                    continue  # formats 1 and 2, which only --force rewrites
                else:
                    row_count = matrix.vector_count - chunk_index * matrix.vectors_per_chunk
                    statistics.add_scales(_extract_row_scales(chunks, matrix)[:row_count])
            chunk_index += len(chunks)
            yield chunks

    def _collect_statistics(self, specs: Iterable[TableSpec]) -> Iterator[ScaleStatistics]:
        for spec in specs:
            for table in spec.tables if spec.quantized_matrices else ():
                if table.name not in self._statistics:
                    for _ in self.audit_batches(spec, table, self._read_batches(table)):
                        pass
                yield self._statistics[table.name]

    def revise_specs(self, specs: Sequence[TableSpec]) -> list[TableSpec] | None:
        """Return `specs` with floats for each layer that loses precision, or None if none does.

        Only the replacements have `is_adjusted` set.
        """
        revised: list[TableSpec] = []
        for group in group_specs(specs):
            make_unquantized = group[0].make_unquantized
            if make_unquantized and _loses_precision(list(self._collect_statistics(group))):
                revised += make_unquantized()
            else:
                revised += [replace(spec, is_adjusted=False) for spec in group]
        return revised if any(spec.is_adjusted for spec in revised) else None
