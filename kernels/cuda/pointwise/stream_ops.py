"""The GPU's operators for several residual streams."""

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.kernel import get_kernel
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.optional_ops import SinkhornParams
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div

COLUMNS = 512  # of each stream, in a program


class CudaResidualStreamOps(CudaLauncher):
    def _launch_tiles(
        self, name: str, streams: Tensor, size: int, columns: int, *arguments: int | float
    ) -> None:
        tokens = 16 if self._context.properties.is_interpreted else 1
        stream_count = streams.width // size
        columns = round_up_to_power_of_two(min(columns, size))
        kernel = get_kernel(
            f"pointwise.streams:{name}",
            warp_count=4 if columns <= COLUMNS else 16,
            TOKENS=tokens,
            STREAMS=round_up_to_power_of_two(stream_count),
            COLUMNS=columns,
        )
        grid = ceil_div(streams.row_count, tokens), ceil_div(size, columns)
        shape = streams.row_count, stream_count, size
        self._launch(kernel, grid, streams.address, streams.stride, *shape, *arguments)

    def reduce_streams(
        self, streams: Tensor, gates: Tensor | None, floor: float, y: Tensor
    ) -> None:
        weights = (gates.address, gates.stride) if gates else (0, 0)
        arguments = *weights, floor, y.address, y.stride
        self._launch_tiles("reduce_streams", streams, y.width, COLUMNS, *arguments)

    def add_to_streams(
        self, streams: Tensor, x: Tensor, gates: Tensor, sinkhorn: SinkhornParams | None
    ) -> None:
        arguments = x.address, x.stride, gates.address, gates.stride, *(sinkhorn or (0, 0.0))
        self._launch_tiles("add_to_streams", streams, x.width, COLUMNS, *arguments)

    def gate_by_similarity(self, streams: Tensor, keys: Tensor, values: Tensor, y: Tensor) -> None:
        arguments = keys.address, values.address, values.stride, y.address, y.stride
        self._launch_tiles("gate_by_similarity", streams, values.width, values.width, *arguments)
