"""The kernels that select each token's experts, and sum their outputs."""

import math
from typing import Any

from numba import float32

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import (
    FLOATS,
    Value,
    Variable,
    as_float_pointer,
    as_int_pointer,
    kernel_helper,
)
from flashstream.kernels.cpu.moe.maxima import find_max, select_top
from flashstream.kernels.cpu.pointwise import add_scaled, emit_sigmoid, emit_softplus
from flashstream.kernels.cpu.runtime import abi
from flashstream.store.buffers import Routes

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = map(
    abi.SCORINGS.index, ("softmax", "sigmoid", "sqrt_softplus")
)
_COMBINE_PREFETCH_BYTES = 256
MARGIN_GAIN = 16  # scales the margins between sigmoids to about those between logits


def _emit_scores(logits: Value, scoring: Value) -> Value:
    """Apply the `scoring` function. A softmax preserves order, so it is deferred."""
    scores = Variable(logits)
    with v.if_then(scoring.equals(_SIGMOID)):
        scores.set(emit_sigmoid(logits))
    with v.if_then(scoring.equals(_SQRT_SOFTPLUS)):
        name = f"llvm.sqrt.v{logits.type.count}f32"
        scores.set(v.call(name, logits.type, emit_softplus(logits)))
    return scores.get()


score_logit = v.vectorised(lambda x, scoring: _emit_scores(v.broadcast(x, 1), scoring)[0], float32)


@v.vectorised
def score_logits(logits: Value, count: Value, scoring: Value, bias: Value, y: Value) -> None:
    """Write the selection scores to `y`, which may be `logits`. `bias` may be 0."""
    gain = v.select(scoring.equals(_SOFTMAX), v.constant(v.F32, 1), MARGIN_GAIN)
    for offset in v.loop(count * 4, v.REGISTER_BYTES):
        scores = Variable(_emit_scores(v.load(FLOATS, logits + offset), scoring) + 0.0)  # no -0
        with v.if_then(bias.coerce(0) < bias):
            scores.set(scores.get() + v.load(FLOATS, bias + offset))
        v.store(y + offset, scores.get() * gain)


@kernel_helper
def mask_groups(scores: Any, expert_count: int, group_count: int, top_groups: int) -> None:
    """Mask the scores outside the `top_groups` groups whose two best scores have the highest sum.

    The `group_count` floats after the scores are used as workspace.
    """
    group_size = expert_count // group_count
    for group in range(group_count):
        best = second = float32(-math.inf)
        for expert in range(group * group_size, (group + 1) * group_size):
            best, second = max(best, scores[expert]), max(second, min(best, scores[expert]))
        scores[expert_count + group] = best + second
    for group in range(group_count):
        rank, group_sum = 0, scores[expert_count + group]
        for other in range(group_count):
            other_sum = scores[expert_count + other]
            rank += other_sum > group_sum or (other_sum == group_sum and other < group)
        if rank >= top_groups:
            for expert in range(group * group_size, (group + 1) * group_size):
                scores[expert] = -math.inf


@kernel_helper
def _compute_weights(
    logits_address: int, expert_count: int, top_k: int, experts: Any, params: Any, weights: Any
) -> None:
    logits = as_float_pointer(logits_address)
    is_softmax, over_all = params[abi.SCORING] == _SOFTMAX, params[abi.NORMALIZES_OVER_ALL]
    max_logit, total = find_max(logits_address, expert_count), float32(0)
    for rank in range(top_k):
        score = score_logit(logits[experts[rank]], params[abi.SCORING])
        weights[rank] = v.scalar_exp(score - max_logit) if is_softmax else score
        total += float32(0) if over_all else weights[rank]
    for expert in range(expert_count if over_all and is_softmax else 0):
        total += v.scalar_exp(logits[expert] - max_logit)
    for rank in range(top_k):
        weights[rank] /= float32(1) if over_all and not is_softmax else total
        weights[rank] *= v.bits_to_float(params[abi.WEIGHT_SCALE])
        if params[abi.EXPERT_SCALES]:
            weights[rank] *= as_float_pointer(params[abi.EXPERT_SCALES])[experts[rank]]


def select_experts(
    task: int,
    scratch: int,
    logit_rows: v.Strided,
    expert_count: int,
    params_address: int,
    bonus_rows: v.Strided,  # its address may be 0
    fixed_id_rows: v.Strided,  # float32 [token, rank]; its address may be 0
    top_k: int,
    expert_indices: int,
    weights_address: int,
) -> None:
    """Select the experts of token `task`, and compute their weights."""
    params = as_int_pointer(params_address)
    logits = v.get_row(logit_rows, task)
    experts = as_int_pointer(expert_indices + task * top_k * 8)
    weights = as_float_pointer(weights_address + task * top_k * 4)
    if fixed_id_rows.address:
        for rank in range(top_k):
            fixed_id = as_float_pointer(v.get_row(fixed_id_rows, task))[rank]
            experts[rank] = int(fixed_id) if 0 <= fixed_id < expert_count else 0
    else:
        scores, bonuses = as_float_pointer(scratch), as_float_pointer(v.get_row(bonus_rows, task))
        for expert in range(expert_count if bonus_rows.address else 0):
            scores[expert] = as_float_pointer(logits)[expert] + bonuses[expert]
        source = scratch if bonus_rows.address else logits
        score_logits(source, expert_count, params[abi.SCORING], params[abi.CHOICE_BIAS], scratch)
        if params[abi.GROUPS] > 1:
            mask_groups(scores, expert_count, params[abi.GROUPS], params[abi.GROUPS_PER_TOKEN])
        keys = scratch + 4 * expert_count
        select_top(scratch, expert_count, top_k, keys, experts)
    _compute_weights(logits, expert_count, top_k, experts, params, weights)


def group_by_expert(
    task: int, scratch: int, routes: Routes, token_count: int, expert_count: int
) -> None:
    """Assign each (token, expert) pair a row by a counting sort on the expert."""
    experts, offsets = as_int_pointer(routes.expert_indices), as_int_pointer(routes.expert_offsets)
    for expert in range(expert_count + 1):
        offsets[expert] = 0
    for use in range(token_count * routes.top_k):
        offsets[experts[use]] += 1
    for expert in range(expert_count):
        offsets[expert + 1] += offsets[expert]
    for use in range(token_count * routes.top_k - 1, -1, -1):
        offsets[experts[use]] -= 1
        as_int_pointer(routes.row_indices)[use] = offsets[experts[use]]
        as_int_pointer(routes.token_indices)[offsets[experts[use]]] = use // routes.top_k


def add_expert_biases(
    task: int, scratch: int, y: int, stride: int, matrix: int, experts: int, offsets: int
) -> None:
    expert, fields = as_int_pointer(experts)[task], as_int_pointer(matrix)
    bias = as_int_pointer(fields[abi.CHUNKS])[expert] + fields[abi.OFFSET]
    for row in range(as_int_pointer(offsets)[expert], as_int_pointer(offsets)[expert + 1]):
        add_scaled(y + row * stride, bias, float32(1), fields[abi.LENGTH])


@v.vectorised
def _add_weighted_rows(y: Value, terms: Value, term_count: Value, width: Value) -> None:
    """Add rows to `y` in order. `terms` has 16 bytes for each: its address, and a float32 weight.

    Other threads wrote the rows, and reading them together overlaps their cache misses.
    """
    for offset in v.loop(width * 4, v.REGISTER_BYTES):
        total = Variable(v.load(FLOATS, y + offset))
        for term in v.loop(term_count * 16, 16):
            address = v.load(v.I64, terms + term) + offset
            v.prefetch(address + _COMBINE_PREFETCH_BYTES)
            total.set(v.fma(v.load(FLOATS, address), v.load(v.F32, terms + term + 8), total.get()))
        v.store(y + offset, total.get())


def combine_experts(
    task: int,
    scratch: int,
    y: int,
    x: int,
    stride: int,
    width: int,
    task_columns: int,
    top_k: int,
    row_indices: int,
    weights: int,
    scale: int,
) -> None:
    """Add expert outputs to columns of a token's `y` in rank order, whatever their load order."""
    token, part = divmod(task, (width + task_columns - 1) // task_columns)
    start = part * task_columns
    for rank in range(top_k):
        use, term = token * top_k + rank, scratch + 16 * rank
        as_int_pointer(term)[0] = x + as_int_pointer(row_indices)[use] * stride + 4 * start
        as_float_pointer(term + 8)[0] = as_float_pointer(weights)[use] * v.bits_to_float(scale)
    column_count = min(task_columns, width - start)
    _add_weighted_rows(y + token * stride + 4 * start, scratch, top_k, column_count)
