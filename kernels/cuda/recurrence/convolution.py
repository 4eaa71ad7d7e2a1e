"""A causal convolution. Its state has a row for each of the latest inputs, oldest first."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.recurrence.states import load_segment
from flashstream.kernels.cuda.runtime.pointers import to_pointer


@triton.jit
def _load_inputs(sources, steps, channels, mask):
    """Load [step, channel]. A negative step is in the history, which ends at `history_end`."""
    x, x_stride, rows, history_end, has_history, channel_count = sources
    is_new = steps >= 0
    row = tl.load(rows + steps, mask & is_new, 0)
    address = tl.where(is_new, x + row * x_stride, history_end + 4 * steps * channel_count)
    mask = (mask & (is_new | has_history))[:, None] & (channels < channel_count)
    return tl.load(to_pointer(address, tl.float32)[:, None] + channels, mask, 0.0)


@triton.jit
def convolve(
    span: tl.int64,
    state_offset: tl.int64,
    start: tl.int32,
    max_count: tl.int32,
    x: tl.int64,
    x_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    taps: tl.int64,
    tap_stride: tl.int64,
    bias: tl.int64,
    channel_count: tl.int32,
    dilation: tl.int32,
    applies_silu: tl.int32,
    is_compact: tl.int32,  # whether `y` has a row for each step of the segment, not of the batch
    TAP_COUNT: tl.constexpr,
    STEPS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """STEPS covers the history, so only a channel's first program accesses its state."""
    source, target, rows, count = load_segment(span, state_offset, start, max_count)
    channels = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    is_channel, history = channels < channel_count, (TAP_COUNT - 1) * dilation
    sources = x, x_stride, rows, source + 4 * history * channel_count, source != 0, channel_count
    first_step = tl.program_id(1) * STEPS
    while first_step < count:
        steps = first_step + tl.arange(0, STEPS)
        is_step = steps < count
        total = tl.load(to_pointer(bias, tl.float32) + channels, is_channel & (bias != 0), 0.0)
        for tap in tl.static_range(TAP_COUNT):
            earlier = steps - (TAP_COUNT - 1 - tap) * dilation
            inputs = _load_inputs(sources, earlier, channels, is_step)
            weights = to_pointer(taps + tap * tap_stride, tl.float32) + channels
            total = total + inputs * tl.load(weights, is_channel, 0.0)
        total = tl.where(applies_silu != 0, total * tl.sigmoid(total), total)
        row = tl.where(is_compact != 0, steps, tl.load(rows + steps, is_step, 0))
        out = to_pointer(y + row * y_stride, tl.float32)[:, None] + channels
        tl.store(out, total, is_step[:, None] & is_channel)
        first_step += tl.num_programs(1) * STEPS
    if (tl.program_id(1) == 0) & (count > 0):
        index = tl.arange(0, STEPS)
        last, is_kept = count - history + index, index < history
        latest = _load_inputs(sources, last, channels, is_kept)
        tl.debug_barrier()  # the target may be the source
        state = to_pointer(target, tl.float32) + index[:, None] * channel_count + channels
        tl.store(state, latest, is_kept[:, None] & is_channel)
