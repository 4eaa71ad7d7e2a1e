"""The CPU's `Ops`, assembled from the launches of each group of operators."""

from array import array
from collections.abc import Sequence
from typing import Self

import numpy as np

from flashstream.kernels.cpu.attention.ops import CpuAttentionOps, CpuConvolutionOps, CpuRowOps
from flashstream.kernels.cpu.matmul.weights import CpuWeights
from flashstream.kernels.cpu.moe.ops import CpuMoeOps
from flashstream.kernels.cpu.moe.prediction_ops import CpuPredictionOps
from flashstream.kernels.cpu.runtime.abi import CHECKSUM_TASK_BYTES, float_to_bits
from flashstream.kernels.cpu.runtime.launcher import Launcher, locate
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.cpu.runtime.thread_pool import ThreadPool
from flashstream.kernels.ops import Placement
from flashstream.kernels.optional_ops import SinkhornParams
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import BAND, GROUP, Matrix, ceil_div

_INITIAL_CRC = array("I", [0xFFFFFFFF])


class CpuResidualStreamOps(Launcher):
    def reduce_streams(
        self, streams: Tensor, gates: Tensor | None, floor: float, y: Tensor
    ) -> None:
        inputs = *locate(streams), streams.width // y.width, y.width
        arguments = *inputs, *locate(y), *locate(gates), float_to_bits(floor)
        self._launch("collapse_streams", y.row_count, arguments)

    def add_to_streams(
        self, streams: Tensor, x: Tensor, gates: Tensor, sinkhorn: SinkhornParams | None
    ) -> None:
        inputs = *locate(streams), streams.width // x.width, x.width
        iteration_count, epsilon = sinkhorn or (0, 0.0)
        arguments = *inputs, *locate(x), *locate(gates), iteration_count, float_to_bits(epsilon)
        self._launch("spread_streams", streams.row_count, arguments)

    def gate_by_similarity(self, streams: Tensor, keys: Tensor, values: Tensor, y: Tensor) -> None:
        assert keys.stride == values.stride
        inputs = *locate(streams), streams.width // values.width, values.width, keys.address
        self._launch("match_streams", y.row_count, (*inputs, *locate(values), *locate(y)))


class CpuOps(CpuMoeOps, CpuAttentionOps):
    def __init__(self, pool: ThreadPool, min_task_count: int, library: KernelLibrary) -> None:
        super().__init__(pool, min_task_count)
        self._library = library
        self.rows = CpuRowOps(pool, min_task_count)
        self.convolutions = CpuConvolutionOps(pool, min_task_count)
        self.predictions = CpuPredictionOps(pool, min_task_count)
        self.streams = CpuResidualStreamOps(pool, min_task_count)

    bind_matrix = staticmethod(CpuWeights)
    interleave_matrices = staticmethod(CpuWeights.interleave_with)

    @property
    def repacker(self) -> Self:
        return self

    def _run_kernel(self, kernel: str, task_count: int, *arguments: int) -> None:
        self._launch(kernel, task_count, arguments)
        try:
            self._pool.submit()
        finally:  # even after an interrupt, as the memory that it writes is about to be freed
            self._pool.synchronize()

    def repack_tile(self, layout: Matrix, chunks: np.ndarray, target: int) -> None:
        weights = CpuWeights(layout, Placement(chunks))
        matrix, count = (self._library[weights.unit], weights.address), len(chunks)
        if layout.by_columns:
            self._run_kernel("tile_columns", count // GROUP, *matrix, count, target)
        else:
            self._run_kernel("tile_rows", count * layout.vectors_per_chunk // BAND, *matrix, target)

    def compute_checksums(self, address: int, chunk_bytes: int, count: int) -> Sequence[int]:
        checksums = _INITIAL_CRC * count
        task_count = count * ceil_div(chunk_bytes, CHECKSUM_TASK_BYTES)
        self._run_kernel("checksum", task_count, address, chunk_bytes, checksums.buffer_info()[0])
        return checksums
