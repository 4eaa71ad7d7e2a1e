"""Norms, activations and other elementwise kernels on float32 rows.

Each task is one token. Rows are padded, so a final partial vector may be loaded and stored in full.
"""

import math
from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import float32

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, Strided, Value, Variable, get_row
from flashstream.kernels.cpu.runtime.abi import GATES
from flashstream.store.layouts import LANES
from flashstream.utils import activations


def _iterate_vectors(length: Value) -> Iterator[tuple[Value, Value | None]]:
    """Emit a loop over whole vectors, then any partial one. Yield the offset and its lane count."""
    whole_count = length // LANES * LANES
    for offset in v.loop(whole_count * 4, v.REGISTER_BYTES):
        yield offset, None
    with v.if_then(whole_count < length):
        yield whole_count * 4, length - whole_count


def _emit_mean(length: Value, load_term: Callable[[Value], Value]) -> Value:
    total = Variable(v.constant(FLOATS, 0))
    for offset, lane_count in _iterate_vectors(length):
        term = load_term(offset)
        total.set(total.get() + (v.mask_lanes(term, lane_count) if lane_count else term))
    return v.reduce_lanes([total.get()])[0] / length.cast("sitofp", v.F32)


_compute_mean = v.vectorised(
    lambda x, length: _emit_mean(length, lambda offset: v.load(FLOATS, x + offset)), float32
)


@v.vectorised
def normalize(x: Value, mean: Value, weight: Value, size: Value, epsilon: Value, y: Value) -> None:
    def load_square(offset: Value) -> Value:
        v.prefetch(weight + offset)  # the matrices have flushed it from the caches
        deviations = v.load(FLOATS, x + offset) - mean
        return deviations * deviations

    variance = _emit_mean(size, load_square)
    scale = variance.coerce(1) / v.call("llvm.sqrt.f32", v.F32, variance + epsilon)
    scale += variance * 0.0  # NaN if the squares overflow, which would otherwise give zeros
    for offset, lane_count in _iterate_vectors(size):
        result = (v.load(FLOATS, x + offset) - mean) * scale * v.load(FLOATS, weight + offset)
        if lane_count:
            v.store_masked(y + offset, result, lane_count)
        else:
            v.store(y + offset, result)


def norm(
    task: int,
    scratch: int,
    x: Strided,
    y: Strided,
    group_size: int,
    weights: int,
    weight_group_count: int,  # the groups cycle through this many vectors of `weights`
    epsilon: int,
    subtracts_mean: int,
    group_count: int,
) -> None:
    """Apply RMSNorm, or LayerNorm if `subtracts_mean`, to each group of a row separately."""
    for group in range(group_count):
        offset = group * group_size * 4
        source, target = get_row(x, task) + offset, get_row(y, task) + offset
        mean = _compute_mean(source, group_size) if subtracts_mean else float32(0)
        weight = weights + group % weight_group_count * group_size * 4
        normalize(source, mean, weight, group_size, v.bits_to_float(epsilon), target)


@v.vectorised
def clear_floats(y: Value, length: Value) -> None:
    for offset in v.loop(length * 4, v.REGISTER_BYTES):
        v.store(y + offset, v.constant(FLOATS, 0))


def clear(task: int, scratch: int, y: Strided, length: int) -> None:
    clear_floats(get_row(y, task), length)


@v.vectorised
def copy_scaled(y: Value, x: Value, scale: Value, length: Value) -> None:
    for index in v.loop(length, LANES):
        v.store_masked(y + index * 4, v.load(FLOATS, x + index * 4) * scale, length - index)


def copy(task: int, scratch: int, y: Strided, x: Strided, length: int) -> None:
    copy_scaled(get_row(y, task), get_row(x, task), float32(1), length)


@v.vectorised
def add_scaled(y: Value, x: Value, scale: Value, length: Value) -> None:
    for offset in v.loop(length * 4, v.REGISTER_BYTES):
        v.store(y + offset, v.fma(v.load(FLOATS, x + offset), scale, v.load(FLOATS, y + offset)))


def add(task: int, scratch: int, y: Strided, x: Strided, length: int, scale: int) -> None:
    add_scaled(get_row(y, task), get_row(x, task), v.bits_to_float(scale), length)


def multiply_by_sigmoid(x: Value, logit: Value) -> Value:
    return x / (v.exp(logit * -1.0) + 1.0)


def emit_sigmoid(x: Value) -> Value:
    return multiply_by_sigmoid(x.coerce(1), x)


def emit_softplus(x: Value) -> Value:
    """Compute log(1 + u) as the series of 2 atanh(u / (2 + u)), which needs no math library."""
    u = v.exp(v.absolute(x) * -1.0)
    ratio, total = u / (u + 2.0), x.coerce(0)
    for power in range(15, 0, -2):
        total = total * ratio * ratio + 2 / power
    return v.clamp_min(x, 0) + total * ratio


sigmoid = v.vectorised(lambda x: emit_sigmoid(v.broadcast(x, 1))[0], float32)
softplus = v.vectorised(lambda x: emit_softplus(v.broadcast(x, 1))[0], float32)


def _silu(x: Value, slope: float | None = None) -> Value:
    return multiply_by_sigmoid(x, x if slope is None else x * slope)


def _gelu_tanh(x: Value) -> Value:
    return multiply_by_sigmoid(x, (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _clamp(x: Value, limit: Value | float) -> Value:
    return v.clamp_min(v.clamp_max(x, limit), x.coerce(limit) * -1.0)


_GLU_LIMIT, _GLU_SLOPE = activations.CLAMPED_GLU_LIMIT, activations.CLAMPED_GLU_SLOPE
# Functions of the gate and of `Activation.bound`. `_UP_ACTIVATIONS` has those that change up.
ACTIVATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "silu": lambda x, _: _silu(x),
    "gelu_tanh": lambda x, _: _gelu_tanh(x),
    "relu": lambda x, _: v.clamp_min(x, 0),
    "relu2": lambda x, _: v.clamp_min(x, 0) * v.clamp_min(x, 0),
    activations.CLAMPED_GLU: lambda x, _: _silu(v.clamp_max(x, _GLU_LIMIT), _GLU_SLOPE),
    activations.LIMITED_SILU: lambda x, limit: _silu(v.clamp_max(x, limit)),
    activations.FATRELU: lambda x, threshold: v.select(x < threshold, x.coerce(0), x),
    activations.DRELU: lambda x, _: v.clamp_min(x, 0),
}
_UP_ACTIVATIONS: dict[str, Callable[[Value, Value], Value]] = {
    activations.CLAMPED_GLU: lambda x, _: _clamp(x, _GLU_LIMIT) + 1.0,
    activations.LIMITED_SILU: _clamp,
    activations.DRELU: ACTIVATIONS["relu"],
}


@v.vectorised
def _apply_gate(y: Value, x: Value, length: Value, kind: Value, is_scalar: Value) -> None:
    for index in v.loop(length, LANES):
        values = v.load(FLOATS, y + index * 4)
        gates = v.load(FLOATS, x + index * 4 * (is_scalar ^ 1))
        gates = v.select(is_scalar < 1, gates, v.load(v.F32, x))
        result = Variable(v.select(kind.equals(GATES.index("sigmoid")), values, values * gates))
        with v.if_then(kind < GATES.index("plain")):
            result.set(multiply_by_sigmoid(result.get(), gates))
        v.store(y + index * 4, v.mask_lanes(result.get(), length - index, values))


def gate(
    task: int, scratch: int, y: Strided, x: Strided, length: int, kind: int, is_scalar: int
) -> None:
    """Multiply `y` by `GATES[kind]` of `x`, which has a single column if `is_scalar`."""
    _apply_gate(get_row(y, task), get_row(x, task), length, kind, is_scalar)


def make_activation_kernel(name: str, is_gated: bool) -> Callable[..., None]:
    """Return the kernel of `ACTIVATIONS[name]`. If `is_gated`, gate and up alternate in `x`."""

    @v.vectorised
    def activate_row(x: Value, y: Value, length: Value, bound: Value) -> None:
        for offset in v.loop(length * 4, v.REGISTER_BYTES):
            if is_gated:
                pairs = v.load(ir.VectorType(v.F32, 2 * LANES), x + offset * 2)
                gate, up = (pairs.shuffle(range(start, 2 * LANES, 2)) for start in (0, 1))
                if name in _UP_ACTIVATIONS:
                    up = _UP_ACTIVATIONS[name](up, bound)
                v.store(y + offset, ACTIVATIONS[name](gate, bound) * up)
            else:
                v.store(y + offset, ACTIVATIONS[name](v.load(FLOATS, x + offset), bound))

    def activate(
        task: int, scratch: int, x: Strided, y: Strided, length: int, row_indices: int, bound: int
    ) -> None:
        row = v.as_int_pointer(row_indices)[task] if row_indices else task
        activate_row(get_row(x, row), get_row(y, row), length, v.bits_to_float(bound))

    return activate


def mask_neurons(
    task: int,
    scratch: int,
    x: Strided,
    rows_per_neuron: int,  # in the up matrix: 2 if it is gated
    start: int,
    end: int,
    neurons: int,  # the address of the neuron index in each slot, or -1 for an empty slot
    mask: Strided,
    bias: int,
) -> None:
    """For slots `start` to `end` of `x`, add `bias` if `mask` selects the neuron, or else clear."""
    selected = v.as_byte_pointer(get_row(mask, task))
    for slot in range(start, end):
        neuron = v.as_int_pointer(neurons)[slot]
        values = v.as_float_pointer(get_row(x, task) + 4 * slot * rows_per_neuron)
        if neuron < 0 or not selected[neuron]:
            values[0] = values[rows_per_neuron - 1] = 0
        elif bias:
            for row in range(rows_per_neuron):
                values[row] += v.as_float_pointer(bias)[neuron * rows_per_neuron + row]
