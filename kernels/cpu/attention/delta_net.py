"""Gated DeltaNet: a short convolution, then a state matrix that each token decays and corrects.

A task owns one key head and its value heads. Their state is the convolution's latest inputs, then
each value head's matrix as [group of LANES values, key dimension, lane].
"""

from numba import float32

from flashstream.kernels.cpu.attention.convolutions import CHAINS, sum_chains
from flashstream.kernels.cpu.attention.records import create_loader, get_state_addresses, load_span
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, REGISTER_BYTES, Value, Variable
from flashstream.kernels.cpu.pointwise import clear_floats, multiply_by_sigmoid, sigmoid, softplus
from flashstream.kernels.ops import DeltaNetParams
from flashstream.store.layouts import GROUP, LANES

_load_params = create_loader(DeltaNetParams)


@v.vectorised
def _convolve_token(
    x: Value, taps: v.Strided, tap_count: Value, history: tuple[Value, ...], size: Value, y: Value
) -> None:
    """`history` has the addresses of the latest inputs before and after `x`, and their stride."""
    old, new, stride = history
    for offset in v.loop(size * 4, REGISTER_BYTES):
        later = Variable(v.load(FLOATS, x + offset))
        total = Variable(later.get() * v.load(FLOATS, taps.get_row(tap_count - 1) + offset))
        for age in v.loop(tap_count - 1):
            earlier = v.load(FLOATS, old + age * stride + offset)
            weight = v.load(FLOATS, taps.get_row(tap_count - 2 - age) + offset)
            total.set(v.fma(earlier, weight, total.get()))
            v.store(new + age * stride + offset, later.get())
            later.set(earlier)
        v.store(y + offset, multiply_by_sigmoid(total.get(), total.get()))


@v.vectorised
def _normalize_l2(x: Value, size: Value, factor: Value) -> None:
    """Divide `x` by the square root of `factor` times its sum of squares."""
    total = Variable(v.constant(FLOATS, 0))
    for offset in v.loop(size * 4, REGISTER_BYTES):
        total.set(v.fma(v.load(FLOATS, x + offset), v.load(FLOATS, x + offset), total.get()))
    norm = v.call("llvm.sqrt.f32", v.F32, (v.reduce_lanes([total.get()])[0] + 1e-6) * factor)
    for offset in v.loop(size * 4, REGISTER_BYTES):
        v.store(x + offset, v.load(FLOATS, x + offset) / norm)


@v.vectorised
def _apply_delta_rule(
    state: tuple[Value, ...], inputs: tuple[Value, ...], decay: Value, beta: Value, y: Value
) -> None:
    """Advance by one token the state of LANES values."""
    (old, new, key_dim), (query, key, value) = state, inputs
    recalled, output = ([Variable(v.constant(FLOATS, 0)) for _ in range(CHAINS)] for _ in range(2))
    for start in v.loop(key_dim, CHAINS):
        for chain, total in enumerate(recalled):
            row = v.load(FLOATS, old + (start + chain) * REGISTER_BYTES)
            total.set(v.fma(row, v.load(v.F32, key + (start + chain) * 4), total.get()))
    correction = (v.load(FLOATS, value) - sum_chains(recalled) * decay) * beta
    for start in v.loop(key_dim, CHAINS):
        for chain, total in enumerate(output):
            index = start + chain
            row = v.load(FLOATS, old + index * REGISTER_BYTES) * decay
            row = v.fma(correction, v.load(v.F32, key + index * 4), row)
            # Flush tiny values to zero: arithmetic on subnormal floats is slow.
            row = v.select(v.absolute(row) < 1e-20, row.coerce(0), row)
            v.store(new + index * REGISTER_BYTES, row)
            total.set(v.fma(row, v.load(v.F32, query + index * 4), total.get()))
    v.store(y, sum_chains(output))


def run_delta_net(
    task: int, scratch: int, slot: int, record: int, x: v.Strided, y: v.Strided
) -> None:
    span, params = load_span(slot), _load_params(record)
    source, target = get_state_addresses(span, params.state_offset)
    key_heads, value_heads = params.key_head_count, params.value_head_count
    key_dim, value_dim, tap_count = params.key_dim, params.value_dim, params.tap_count
    decays, step_biases = v.as_float_pointer(params.decay), v.as_float_pointer(params.step_bias)
    group_size, values_start = value_heads // key_heads, 2 * key_heads * key_dim
    history_stride = 4 * (2 * key_dim + group_size * value_dim)
    tap_stride = 4 * ((values_start + value_heads * value_dim + GROUP - 1) // GROUP * GROUP)
    matrices_offset = (tap_count - 1) * history_stride
    task_bytes = matrices_offset + 4 * key_dim * group_size * value_dim
    new = target + task * task_bytes
    old = source + task * task_bytes if source else new
    if not source:
        clear_floats(new, task_bytes // 4)
    query, key, value = scratch, scratch + 4 * key_dim, scratch + 8 * key_dim
    for index in range(span.state_row_count):
        row_index = v.as_int_pointer(span.state_rows)[index]
        row, out = v.get_row(x, row_index), v.get_row(y, row_index)
        b_and_a = v.as_float_pointer(row + 4 * (values_start + 2 * value_heads * value_dim))
        for is_key in range(2):
            channel, offset = 4 * (is_key * key_heads + task) * key_dim, 4 * is_key * key_dim
            taps = v.Strided(params.taps + channel, tap_stride)
            history = old + offset, new + offset, history_stride
            _convolve_token(row + channel, taps, tap_count, history, key_dim, scratch + offset)
            _normalize_l2(scratch + offset, key_dim, float32(1 if is_key else key_dim))
        for member in range(group_size):
            head = task * group_size + member
            head = member * key_heads + task if params.interleaves_heads else head
            channel = 4 * (values_start + head * value_dim)
            offset = 4 * (2 * key_dim + member * value_dim)
            taps = v.Strided(params.taps + channel, tap_stride)
            history = old + offset, new + offset, history_stride
            _convolve_token(row + channel, taps, tap_count, history, value_dim, value)
            rate = decays[head] * softplus(b_and_a[value_heads + head] + step_biases[head])
            decay, beta = v.scalar_exp(rate) if rate > -40 else float32(0), sigmoid(b_and_a[head])
            for column in range(0, value_dim, LANES):
                offset = matrices_offset + 4 * key_dim * (member * value_dim + column)
                state, qkv = (old + offset, new + offset, key_dim), (query, key, value + 4 * column)
                _apply_delta_rule(state, qkv, decay, beta, out + 4 * (head * value_dim + column))
        old = new
