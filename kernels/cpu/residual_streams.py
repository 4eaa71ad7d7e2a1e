"""Kernels for models with several residual streams. Each task is one token.

A row of `streams` is `count` contiguous float32 streams of `size` elements.
"""

from numba import float32

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, Strided, Value, Variable, get_row
from flashstream.kernels.cpu.pointwise import add_scaled, clear_floats, copy_scaled, sigmoid


def collapse_streams(
    task: int,
    scratch: int,
    streams: Strided,
    count: int,
    size: int,
    y: Strided,
    gates: Strided,
    gate_offset: int,
) -> None:
    """Set `y` to the sum of `streams`, weighted by sigmoid(`gates`) + `gate_offset` if given."""
    clear_floats(get_row(y, task), size)
    for stream in range(count):
        weight = float32(1)
        if gates.address:
            logit = v.as_float_pointer(get_row(gates, task))[stream]
            weight = sigmoid(logit) + v.bits_to_float(gate_offset)
        add_scaled(get_row(y, task), get_row(streams, task) + 4 * stream * size, weight, size)


@v.kernel_helper
def _divide_by_sums(matrix: int, count: int, step: int, stride: int, epsilon: float) -> None:
    """Normalize `count` vectors that are `stride` floats apart, with elements `step` apart."""
    values = v.as_float_pointer(matrix)
    for vector in range(count):
        total = epsilon
        for index in range(count):
            total += values[vector * stride + index * step]
        for index in range(count):
            values[vector * stride + index * step] /= total


@v.kernel_helper
def _normalize_sinkhorn(scores: int, count: int, iterations: int, epsilon: float, out: int) -> None:
    """Apply a softmax to each row, then Sinkhorn `iterations` that start and end with columns."""
    for row in range(count):
        logits = v.as_float_pointer(scores + 4 * row * count)
        max_logit = logits[0]
        for column in range(count):
            max_logit = max(max_logit, logits[column])
        for column in range(count):
            v.as_float_pointer(out)[row * count + column] = v.scalar_exp(logits[column] - max_logit)
    _divide_by_sums(out, count, 1, count, float32(0))
    for index in range(count * count):
        v.as_float_pointer(out)[index] += epsilon
    for iteration in range(iterations):
        if iteration:
            _divide_by_sums(out, count, 1, count, epsilon)
        _divide_by_sums(out, count, count, 1, epsilon)


@v.vectorised
def _mix_streams(x: Value, count: Value, size: Value, matrix: Value, buffer: Value) -> None:
    """Multiply the streams `x` by `matrix` in place. `buffer` holds one register per stream."""
    for offset in v.loop(size * 4, v.REGISTER_BYTES):
        for row in v.loop(count):
            v.store(buffer + row * v.REGISTER_BYTES, v.load(FLOATS, x + row * size * 4 + offset))
        for target in v.loop(count):
            total = Variable(v.constant(FLOATS, 0))
            for source in v.loop(count):
                weight = v.load(v.F32, matrix + (source * count + target) * 4)
                values = v.load(FLOATS, buffer + source * v.REGISTER_BYTES)
                total.set(v.fma(values, weight, total.get()))
            v.store(x + target * size * 4 + offset, total.get())


def spread_streams(
    task: int,
    scratch: int,
    streams: Strided,
    count: int,
    size: int,
    x: Strided,
    gates: Strided,  # `count` gates, then the scores of the mixing matrix
    iterations: int,  # of Sinkhorn, or 0 if the streams are not mixed
    epsilon: int,
) -> None:
    """Mix `streams`, then add `x` to each with the weight 2 * sigmoid(gate)."""
    y, logits = get_row(streams, task), get_row(gates, task)
    if iterations:
        matrix = scratch + count * v.REGISTER_BYTES
        _normalize_sinkhorn(logits + 4 * count, count, iterations, v.bits_to_float(epsilon), matrix)
        _mix_streams(y, count, size, matrix, scratch)
    for stream in range(count):
        weight = float32(2) * sigmoid(v.as_float_pointer(logits)[stream])
        add_scaled(y + 4 * stream * size, get_row(x, task), weight, size)


def _emit_dot(x: Value, y: Value, size: Value) -> Value:
    total = Variable(v.constant(FLOATS, 0))
    for offset in v.loop(size * 4, v.REGISTER_BYTES):
        total.set(v.fma(v.load(FLOATS, x + offset), v.load(FLOATS, y + offset), total.get()))
    return v.reduce_lanes([total.get()])[0]


_compute_dot = v.vectorised(_emit_dot, float32)


def match_streams(
    task: int,
    scratch: int,
    streams: Strided,
    count: int,
    size: int,
    keys: int,  # with the stride of `values`
    values: Strided,
    y: Strided,
) -> None:
    """Set each stream of `y` to `values`, gated by that stream's dot product with its key."""
    for offset in v.strided_range(0, 4 * count * size, 4 * size):
        query, key = get_row(streams, task) + offset, keys + task * values.stride + offset
        score = _compute_dot(query, key, size) / v.scalar_sqrt(float32(size))
        root = v.scalar_sqrt(abs(score))
        weight = sigmoid(-root if score < 0 else root)
        copy_scaled(get_row(y, task) + offset, get_row(values, task), weight, size)
