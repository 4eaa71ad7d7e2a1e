"""Eight-bit copies of routers, which predict experts for a quarter of the memory traffic.

Each column has its own scale, as a router's columns differ in size far more than its rows do.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from flashstream.decoder.executor import Executor
from flashstream.kernels.optional_ops import Handle
from flashstream.kernels.prediction_table import ROW_ALIGNMENT
from flashstream.planning.expert_prediction import QUANTIZED_BLOCK_ROWS
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import round_up

MAX_LEVEL = 127


class RouterCopies:
    """`levels[i] * column_scales[i]` approximates the router of `layers[i]` times its norm."""

    def __init__(self, executor: Executor, layers: Sequence[int]) -> None:
        self._executor, size = executor, executor.model.hidden_size
        vectors = [executor.get_vectors(layer) for layer in layers]
        ends = np.cumsum([layer["router"].layout.vector_count for layer in vectors])
        width = round_up(size, ROW_ALIGNMENT)
        self.levels = np.split(np.zeros((ends[-1], width), np.int8), ends[:-1])
        self.column_scales = np.zeros((len(layers), width), np.float32)
        buffer = np.empty((QUANTIZED_BLOCK_ROWS, Tensor.get_stride(size) // 4), np.float32)
        for layer, levels, scales in zip(vectors, self.levels, self.column_scales, strict=True):
            self._quantize(layer["router"], buffer, levels[:, :size], scales[:size])
            norm = layer.get("router_norm") or layer["ffn_norm"]
            scales[:size] *= next(self._decode_blocks(norm, buffer))[0]

    def _decode_blocks(self, matrix: Handle, buffer: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the rows of `matrix` as float32, as many at a time as fit in `buffer`."""
        row_count, size = matrix.layout.vector_count, self._executor.model.hidden_size
        tensor = Tensor(buffer.ctypes.data, len(buffer), size, buffer.strides[0])
        outputs = [tensor.slice_rows(row, 1) for row in range(len(buffer))]
        for start in range(0, row_count, len(buffer)):
            rows = range(start, min(start + len(buffer), row_count))
            self._executor.ops.embed_rows(matrix, rows, 1.0, outputs[: len(rows)])
            yield self._executor.read_tensor(tensor)[: len(rows)]

    def _quantize(
        self, matrix: Handle, buffer: np.ndarray, levels: np.ndarray, scales: np.ndarray
    ) -> None:
        for block in self._decode_blocks(matrix, buffer):
            np.maximum(scales, np.abs(block, out=block).max(0) / MAX_LEVEL, out=scales)
        factors = 1 / np.maximum(scales, np.finfo(np.float32).tiny)
        for index, block in enumerate(self._decode_blocks(matrix, buffer)):
            block *= factors
            levels[index * len(buffer) :][: len(block)] = np.rint(block, out=block)
