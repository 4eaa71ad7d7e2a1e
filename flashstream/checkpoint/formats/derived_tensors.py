"""Tensors that no file stores directly: constants, and rearrangements of stored tensors."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from flashstream.checkpoint.formats.tensors import LazyTensor, TensorView


class _ComputedVector(LazyTensor):
    def __init__(self, name: str, path: Path, size: int, compute: Callable[[], np.ndarray]) -> None:
        super().__init__(name, path, (size,))
        self._compute = compute

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        return self._compute().astype(np.float32).reshape(1, -1)[:, columns.start : columns.stop]


def make_constant(size: int, value: float = 1.0) -> list[TensorView]:
    """Return a vector of `size` copies of `value`, as for a norm without weights."""
    return [_ComputedVector("of constants", Path(), size, lambda: np.full(size, value)).as_view()]


def repeat_elements(vector: TensorView, counts: Sequence[int]) -> list[TensorView]:
    """Repeat element `i` of `vector` `counts[i]` times."""
    name, path, size = vector.tensor.name, vector.tensor.path, sum(counts)
    return [_ComputedVector(name, path, size, lambda: vector.read().repeat(counts)).as_view()]


class ConcatenatedColumns(LazyTensor):
    """Integer matrices concatenated along their columns, with values exact in float32."""

    def __init__(self, parts: Sequence[TensorView]) -> None:
        shape = parts[0].row_count, sum(part.column_count for part in parts)
        super().__init__(parts[0].tensor.name, parts[0].tensor.path, shape)
        self._parts = parts

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        joined = np.hstack([part.tensor.read_integers(rows) for part in self._parts])
        return joined[:, columns.start : columns.stop].astype(np.float32)


class PermutedHeads(LazyTensor):
    """Row `i` of each head is row `order[i]` of that head in `inner`; likewise in a vector."""

    def __init__(self, inner: LazyTensor, order: np.ndarray) -> None:
        super().__init__(inner.name, inner.path, inner.shape)
        self._inner, self._order, self.block_encoding = inner, order, inner.encoding
        self.lossless_encoding, self.is_quantized = inner.lossless_encoding, inner.is_quantized

    def _locate_rows(self, rows: range) -> tuple[range, np.ndarray]:
        """Return the range of `inner`'s rows that contains `rows`, and their indices in it."""
        positions = np.arange(rows.start, rows.stop)
        offsets = positions % len(self._order)
        indices = positions - offsets + self._order[offsets]
        return range(indices.min(), indices.max() + 1), indices - indices.min()

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        if len(self.shape) == 1:
            inner_columns, indices = self._locate_rows(columns)
            return self._inner.read_floats(rows, inner_columns)[:, indices]
        inner_rows, indices = self._locate_rows(rows)
        return self._inner.read_floats(inner_rows, columns)[indices]

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        inner_rows, indices = self._locate_rows(rows)
        return self._inner.read_blocks(inner_rows, columns)[indices]


def split_columns(matrix: TensorView, *sizes: int) -> list[TensorView]:
    runs = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [matrix.transpose().slice_rows(*run).transpose() for run in runs]
