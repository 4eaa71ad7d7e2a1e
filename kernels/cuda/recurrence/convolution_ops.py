"""The GPU's convolutions and Mamba-2 scan."""

from flashstream.kernels.cuda.recurrence.launches import Segment, launch_convolution, launch_scan
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.optional_ops import ConvolutionParams, ScanParams
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor


class CudaConvolutionOps(CudaLauncher):
    def convolve(self, params: ConvolutionParams, x: Tensor, span: SpanSlot, y: Tensor) -> None:
        launch_convolution(self._context, params, Segment(span, 0, x.row_count), x, y)

    def scan(
        self, params: ScanParams, x: Tensor, step_sizes: Tensor, span: SpanSlot, y: Tensor
    ) -> None:
        launch_scan(self._context, params, Segment(span, 0, x.row_count), (x, step_sizes, y))
