"""The GPU's Gated DeltaNet. Its state is the convolution's, then each value head's matrix."""

from flashstream.kernels.cuda.recurrence.launches import Segment, launch_convolution, launch_scan
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.ops import DeltaNetParams
from flashstream.kernels.optional_ops import ConvolutionParams, ScanParams
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor


class CudaDeltaNetOps(CudaLauncher):
    def run_delta_net(self, params: DeltaNetParams, x: Tensor, span: SpanSlot, y: Tensor) -> None:
        """Advance in segments of as many tokens as the scratch memory can hold, convolved."""
        context, head_count, offset = self._context, params.value_head_count, params.state_offset
        output_size = head_count * params.value_dim
        width = 2 * params.key_head_count * params.key_dim + output_size
        convolution = ConvolutionParams(width, params.tap_count, 1, params.taps, None, True, offset)
        sizes = head_count, params.value_dim, params.key_dim, params.key_head_count
        scan = ScanParams(*sizes, params.decay, params.step_bias, None, offset)
        max_count = len(context.scratch) // (4 * width)
        convolved = Tensor(context.scratch.start, max_count, width, 4 * width)
        tensors = convolved, x.slice_columns(width + output_size + head_count, head_count), y
        history_bytes = 4 * (params.tap_count - 1) * width
        for start in range(0, x.row_count, max_count):
            segment = Segment(span, start, max_count)
            launch_convolution(context, convolution, segment, x, convolved, is_compact=True)
            launch_scan(context, scan, segment, tensors, history_bytes, params.interleaves_heads)
