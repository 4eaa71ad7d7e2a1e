"""Views that undo the reshaping and fusing of llama.cpp's converter."""

import math

import numpy as np

from flashstream.checkpoint.formats.tensors import LazyTensor


class FlattenedTensor(LazyTensor):
    """A small matrix, as one vector."""

    def __init__(self, inner: LazyTensor) -> None:
        super().__init__(inner.name, inner.path, (math.prod(inner.shape),))
        self._inner = inner

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        return self._inner.as_view().read().reshape(1, -1)[:, columns.start : columns.stop]


class RowSlice(LazyTensor):
    """A range of a fused matrix's rows, or of a fused bias's elements."""

    def __init__(self, name: str, fused: LazyTensor, rows: range) -> None:
        super().__init__(name, fused.path, (len(rows), *fused.shape[1:]))
        self._fused, self._rows = fused, rows
        self.lossless_encoding, self.is_quantized = fused.lossless_encoding, fused.is_quantized

    def __str__(self) -> str:
        return f"the part {self.name} of {self._fused}"

    def _translate_range(self, indices: range) -> range:
        return self._rows[indices.start : indices.stop]

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        if len(self.shape) == 1:
            return self._fused.read_floats(rows, self._translate_range(columns))
        return self._fused.read_floats(self._translate_range(rows), columns)

    @property
    def encoding(self) -> str | None:
        return self._fused.encoding

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        return self._fused.read_blocks(self._translate_range(rows), columns)
