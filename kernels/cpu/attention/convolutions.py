"""A causal convolution of each channel, and Mamba-2's scan."""

from numba import float32

from flashstream.kernels.cpu import pointwise
from flashstream.kernels.cpu.attention.records import create_loader, get_state_addresses, load_span
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, REGISTER_BYTES, Value, as_float_pointer
from flashstream.kernels.cpu.runtime.abi import CONVOLUTION_TASK_CHANNELS
from flashstream.kernels.optional_ops import ConvolutionParams, ScanParams
from flashstream.store.layouts import GROUP, LANES

CHAINS = 4  # independent sums, to hide the latency of each
SUBNORMAL_GUARD = 1e-25  # keeps a decaying state from becoming subnormal, which is slow

_load_convolution, _load_scan = create_loader(ConvolutionParams), create_loader(ScanParams)


@v.vectorised
def _sum_taps(
    inputs: Value, taps: v.Strided, count: Value, bias: Value, silu: Value, size: Value, y: Value
) -> None:
    """Convolve `size` channels of one token. `inputs` lists an address for each of `count` taps."""
    for offset in v.loop(size * 4, REGISTER_BYTES):
        total = v.Variable(v.load(FLOATS, bias + offset))
        for tap in v.loop(count):
            x = v.load(FLOATS, v.load(v.I64, inputs + 8 * tap) + offset)
            total.set(v.fma(x, v.load(FLOATS, taps.get_row(tap) + offset), total.get()))
        activated = pointwise.multiply_by_sigmoid(total.get(), total.get())
        v.store(y + offset, v.select(silu < 1, total.get(), activated))


def convolve(task: int, scratch: int, slot: int, record: int, x: v.Strided, y: v.Strided) -> None:
    """Convolve some channels. The state has a row for each of the latest inputs, oldest first."""
    span, params = load_span(slot), _load_convolution(record)
    source, target = get_state_addresses(span, params.state_offset)
    channel_count, tap_count = params.channel_count, params.tap_count
    offset, history = 4 * task * CONVOLUTION_TASK_CHANNELS, (tap_count - 1) * params.dilation
    size, zeros = min(CONVOLUTION_TASK_CHANNELS, channel_count - offset // 4), scratch
    tap_inputs = zeros + 4 * CONVOLUTION_TASK_CHANNELS
    inputs = v.as_int_pointer(tap_inputs + 8 * tap_count)  # the state's rows, then the tokens'
    pointwise.clear_floats(zeros, size)
    for index in range(history):
        inputs[index] = source + 4 * index * channel_count + offset if source else zeros
    taps = v.Strided(params.taps + offset, 4 * ((channel_count + GROUP - 1) // GROUP * GROUP))
    bias = params.bias + offset if params.bias else zeros
    for index in range(span.state_row_count):
        row = v.as_int_pointer(span.state_rows)[index]
        inputs[history + index], out = v.get_row(x, row) + offset, v.get_row(y, row) + offset
        for tap in range(tap_count):
            v.as_int_pointer(tap_inputs)[tap] = inputs[index + tap * params.dilation]
        _sum_taps(tap_inputs, taps, tap_count, bias, params.applies_silu, size, out)
    for index in range(history):
        latest = inputs[span.state_row_count + index]
        pointwise.copy_scaled(target + 4 * index * channel_count + offset, latest, float32(1), size)


@v.vectorised
def _scan_token(
    state: tuple[Value, ...], inputs: tuple[Value, ...], factors: tuple[Value, ...], y: Value
) -> None:
    """Advance by one token the state of LANES of a head's inputs: [state dimension, lane]."""
    (old, new, state_size), (x, b, c), (step_size, decay, skip) = state, inputs, factors
    x, sums = v.load(FLOATS, x), [v.Variable(v.constant(FLOATS, 0)) for _ in range(CHAINS)]
    scaled = x * step_size
    for start in v.loop(state_size, CHAINS):
        for chain, total in enumerate(sums):
            index = start + chain
            update = v.fma(scaled, v.load(v.F32, b + index * 4), SUBNORMAL_GUARD)
            row = v.fma(v.load(FLOATS, old + index * REGISTER_BYTES), decay, update)
            v.store(new + index * REGISTER_BYTES, row)
            total.set(v.fma(row, v.load(v.F32, c + index * 4), total.get()))
    v.store(y, v.fma(x, skip, sum_chains(sums)))


def sum_chains(sums: list[v.Variable]) -> Value:
    a, b, c, d = (total.get() for total in sums)
    return a + b + (c + d)


def scan(
    task: int, scratch: int, slot: int, record: int, x: v.Strided, steps: v.Strided, y: v.Strided
) -> None:
    """Scan one head."""
    span, params = load_span(slot), _load_scan(record)
    source, target = get_state_addresses(span, params.state_offset)
    head_count, head_dim, state_size = params.head_count, params.head_dim, params.state_size
    rate, bias = as_float_pointer(params.decay)[task], as_float_pointer(params.step_bias)[task]
    skip, factors = as_float_pointer(params.skip)[task], as_float_pointer(scratch)
    rows = v.as_int_pointer(span.state_rows)
    for index in range(span.state_row_count):
        step_size = as_float_pointer(v.get_row(steps, rows[index]))[task]
        factors[2 * index] = pointwise.softplus(step_size + bias)
        exponent = rate * factors[2 * index]
        factors[2 * index + 1] = v.scalar_exp(exponent) if exponent > -25 else float32(0)
    b_offset = 4 * (head_count * head_dim + task // (head_count // params.group_count) * state_size)
    c_offset = b_offset + 4 * params.group_count * state_size
    for column in range(task * head_dim, (task + 1) * head_dim, LANES):
        new = target + 4 * column * state_size
        old = source + 4 * column * state_size if source else new
        if not source:
            pointwise.clear_floats(new, LANES * state_size)
        for index in range(span.state_row_count):
            row, out = v.get_row(x, rows[index]), v.get_row(y, rows[index]) + 4 * column
            inputs = row + 4 * column, row + b_offset, row + c_offset
            token_factors = factors[2 * index], factors[2 * index + 1], skip
            _scan_token((old, new, state_size), inputs, token_factors, out)
            old = new
