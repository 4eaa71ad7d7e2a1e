"""The launches that a Gated DeltaNet, Mamba-2 and a plain convolution share."""

from typing import NamedTuple

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.kernel import get_kernel
from flashstream.kernels.cuda.weights import get_address
from flashstream.kernels.optional_ops import ConvolutionParams, ScanParams
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div

SCAN_VALUES = 4  # rows of a state matrix that one warp advances


class Segment(NamedTuple):
    """Up to `max_count` of a span's `state_rows`, from `start`."""

    span: SpanSlot
    start: int
    max_count: int


def launch_convolution(
    context: CudaContext,
    params: ConvolutionParams,
    segment: Segment,
    x: Tensor,
    y: Tensor,
    is_compact: bool = False,
) -> None:
    """If `is_compact`, the rows of `y` are the segment's, and not the batch's."""
    channel_count, tap_count, dilation, taps, bias, applies_silu, state_offset = params
    steps, channels = max(round_up_to_power_of_two((tap_count - 1) * dilation), 8), 128
    if context.properties.is_interpreted:
        steps, channels = 4 * steps, round_up_to_power_of_two(channel_count)
    kernel = get_kernel(
        "recurrence.convolution:convolve", TAP_COUNT=tap_count, STEPS=steps, CHANNELS=channels
    )
    span, start, max_count = segment
    # A speculative span has more state rows than rows. Its programs then loop.
    grid = ceil_div(channel_count, channels), ceil_div(min(span.max_row_count, max_count), steps)
    state = span.address, state_offset, start, max_count
    tensors = x.address, x.stride, y.address, y.stride
    weights = taps.address, taps.layout.vector_bytes, get_address(bias)
    options = channel_count, dilation, int(applies_silu), int(is_compact)
    context.launch(kernel, grid, *state, *tensors, *weights, *options)


def launch_scan(
    context: CudaContext,
    params: ScanParams,
    segment: Segment,
    tensors: tuple[Tensor, Tensor, Tensor],
    matrices_offset: int = 0,
    interleaves_heads: bool = False,
) -> None:
    """`tensors` are the inputs, step sizes and output. The delta rule has no `params.skip`."""
    head_count, value_dim, key_dim, key_head_count, decay, step_bias, skip, state_offset = params
    heads, values = 1, SCAN_VALUES
    if context.properties.is_interpreted:
        heads, values = map(round_up_to_power_of_two, (head_count, value_dim))
    kernel = get_kernel(
        "recurrence.scans:scan",
        warp_count=1,
        IS_DELTA_RULE=skip is None,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        HEADS=heads,
        VALUES=values,
        KEYS=round_up_to_power_of_two(key_dim),
    )
    (span, start, max_count), (x, step_sizes, y) = segment, tensors
    state = span.address, state_offset, start, max_count, matrices_offset
    rows = x.address, x.stride, step_sizes.address, step_sizes.stride, y.address, y.stride
    weights = decay.address, step_bias.address, get_address(skip)
    grid = ceil_div(value_dim, values), ceil_div(head_count, heads)
    options = head_count, key_head_count, int(interleaves_heads)
    context.launch(kernel, grid, *state, *rows, *weights, *options)
