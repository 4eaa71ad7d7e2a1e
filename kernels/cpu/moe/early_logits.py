"""Approximate router logits of several layers from one hidden state, by 8-bit router copies."""

from typing import Any

from llvmlite import ir
from numba import float32

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    Strided,
    Value,
    Variable,
)
from flashstream.kernels.cpu.moe.prediction_records import get_candidate, get_estimator
from flashstream.kernels.prediction_table import ROW_ALIGNMENT, TASK_EXPERTS
from flashstream.store.layouts import LANES

_TILE_ROWS = 4
_SUM_LANES = LANES // 2  # each adds the products of two neighbouring inputs
_MAX_INPUT, _MAX_INPUT_SUM = 2**15 - 1, 2**31 // 128  # so that no int32 lane overflows


def _emit_inputs(
    x: Value, scales: Value, length: Value, padded: Value, epsilon: Value, y: Value
) -> Value:
    """Write rms_norm(x) * scales to `y` as `padded` int16 inputs, and return their scale."""
    squares, maxima = Variable(v.constant(FLOATS, 0)), Variable(v.constant(FLOATS, 1e-30))

    def load_inputs(index: Value) -> tuple[Value, Value]:
        values = v.mask_lanes(v.load(FLOATS, x + index * 4), length - index)
        return values, values * v.load(FLOATS, scales + index * 4)

    for index in v.loop(padded, LANES):
        values, scaled = load_inputs(index)
        squares.set(v.fma(values, values, squares.get()))
        maxima.set(v.maximum(v.absolute(scaled), maxima.get()))
    max_input = v.minimum(padded.coerce(_MAX_INPUT_SUM * _SUM_LANES) // padded, _MAX_INPUT)
    factor = max_input.cast("sitofp", F32) / v.reduce_lanes([maxima.get()], v.maximum)[0]
    for index in v.loop(padded, LANES):
        inputs = v.round_to_nearest(load_inputs(index)[1] * factor).cast("fptosi", I32)
        v.store(y + index * 2, inputs.cast("trunc", I16))
    variance = v.reduce_lanes([squares.get()])[0] / length.cast("sitofp", F32)
    return factor.coerce(1) / (factor * v.call("llvm.sqrt.f32", F32, variance + epsilon))


_quantize_inputs = v.vectorised(_emit_inputs, float32)


@v.vectorised
def _multiply_tile(rows: Value, inputs: Value, length: Value, sums: Value) -> None:
    """Multiply the first `_TILE_ROWS` listed `rows` by `inputs`, and prefetch as many more."""
    addresses = [v.load(I64, rows + 8 * index) for index in range(2 * _TILE_ROWS)]
    totals = [Variable(v.constant(ir.VectorType(I32, _SUM_LANES), 0)) for _ in range(_TILE_ROWS)]
    for line in v.loop(length, ROW_ALIGNMENT):
        for address in addresses[_TILE_ROWS:]:
            v.prefetch(address + line)
        for offset in range(0, ROW_ALIGNMENT, LANES):
            values = v.load(ir.VectorType(I16, LANES), inputs + (line + offset) * 2)
            for total, address in zip(totals, addresses, strict=False):
                levels = v.load(ir.VectorType(v.I8, LANES), address + line + offset)
                products = levels.cast("sext", I32) * values.cast("sext", I32)
                even, odd = (products.shuffle(range(start, LANES, 2)) for start in (0, 1))
                total.set(total.get() + (even + odd))  # which x86 does in one instruction
    v.store(sums, v.reduce_lanes([total.get().cast("sitofp", F32) for total in totals]))


@v.kernel_helper
def _get_expert(deeper: Any, is_refined: bool, index: int) -> int:
    return get_candidate(deeper.candidates, index).expert if is_refined else index


def compute_early_logits(
    task: int,
    scratch: int,
    estimators: Strided,  # by layer
    token_count: int,
    logits: Strided,  # [layer * token, expert]
    refined_count: int,
    refined_task_count: int,  # for one token of a layer below `refined_count`
    full_task_count: int,  # for one token of another layer
    x: Strided,
    hidden_size: int,
    epsilon: int,  # of the RMS norm
) -> None:
    """Compute up to `TASK_EXPERTS` logits of one layer and token."""
    first_full_task = refined_count * token_count * refined_task_count
    is_refined = task < first_full_task
    if is_refined:
        row, part = divmod(task, refined_task_count)
    else:
        row, part = divmod(task - first_full_task, full_task_count)
        row += refined_count * token_count
    address = v.get_row(estimators, row // token_count)
    estimator, deeper = get_estimator(address, 0), get_estimator(address, 1)
    start = part * TASK_EXPERTS
    count = min(
        (deeper.candidate_count if is_refined else estimator.expert_count) - start, TASK_EXPERTS
    )
    if count <= 0:
        return
    row_bytes = (hidden_size + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT
    inputs, sums = scratch, scratch + 2 * row_bytes
    rows = sums + 4 * TASK_EXPERTS
    for index in range(count + 2 * _TILE_ROWS):
        expert = _get_expert(deeper, is_refined, start + min(index, count - 1))
        v.as_int_pointer(rows)[index] = estimator.levels + expert * row_bytes
    state = v.get_row(x, row % token_count)
    scale = _quantize_inputs(
        state, estimator.column_scales, hidden_size, row_bytes, v.bits_to_float(epsilon), inputs
    )
    for index in range(0, count, _TILE_ROWS):
        _multiply_tile(rows + 8 * index, inputs, row_bytes, sums + 4 * index)
    for index in range(count):
        expert = _get_expert(deeper, is_refined, start + index)
        bias = v.as_float_pointer(estimator.logit_bias)[expert] if estimator.logit_bias else 0
        v.as_float_pointer(v.get_row(logits, row))[expert] = (
            v.as_float_pointer(sums)[index] * scale + bias
        )
