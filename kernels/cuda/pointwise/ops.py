"""The GPU's norms and elementwise operators."""

from flashstream.kernels.cuda.pointwise.launches import (
    NO_TENSOR,
    Addend,
    Norm,
    NormFusion,
    RowLaunch,
    get_block_size,
    launch_elementwise,
)
from flashstream.kernels.cuda.runtime.kernel import get_kernel
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div
from flashstream.utils.activations import Activation


def _broadcast_rows(vector: CudaWeights) -> Tensor:
    return Tensor(vector.address, 1, vector.layout.vector_length, 0)


class CudaPointwiseOps(CudaLauncher):
    """An `add`, a `norm` of its sum and an `add_bias` to that are one launch."""

    def norm(
        self,
        x: Tensor,
        weight: CudaWeights,
        epsilon: float,
        centred: bool,
        y: Tensor,
        size: int = 0,
    ) -> None:
        norm = Norm(weight, epsilon, centred, y, size or weight.layout.vector_length)
        deferred = self._context.stream.deferred
        if not (isinstance(deferred, NormFusion) and deferred.fuse_norm(x, norm)):
            self._context.stream.defer(RowLaunch(self._context, x, norm=norm))

    def clear(self, y: Tensor) -> None:
        launch_elementwise(self._context, "clear", y, NO_TENSOR)

    def copy(self, y: Tensor, x: Tensor) -> None:
        launch_elementwise(self._context, "copy", y, x)

    def scale(self, y: Tensor, factors: CudaWeights) -> None:
        self.gate(y, _broadcast_rows(factors), "plain")

    def add(self, y: Tensor, x: Tensor, scale: float) -> None:
        self._context.stream.defer(
            RowLaunch(self._context, y, Addend(x.slice_rows(0, y.row_count), scale))
        )

    def add_bias(self, y: Tensor, bias: CudaWeights) -> None:
        deferred = self._context.stream.deferred
        if not (isinstance(deferred, RowLaunch) and deferred.fuse_bias(y, bias)):
            launch_elementwise(self._context, "add", y, _broadcast_rows(bias))

    def gate(self, y: Tensor, x: Tensor, kind: str) -> None:
        launch_elementwise(self._context, kind, y, x)

    def activate(self, activation: Activation, x: Tensor, y: Tensor) -> None:
        block = get_block_size(self._context)
        kernel = get_kernel(
            "pointwise.activations:activate",
            NAME=activation.name,
            BOUND=activation.bound,
            IS_GATED=x.width > y.width,
            BLOCK=block,
        )
        grid = (ceil_div(y.row_count * y.width, block),)
        self._launch(kernel, grid, x.address, x.stride, y.address, y.stride, y.row_count, y.width)
