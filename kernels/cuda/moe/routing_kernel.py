"""The kernel that routes tokens: the router's matmul, the selection and the grouping.

Its time is latency, so a program is a single warp, whose reductions need no shared memory.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.moe.routing_grouping import group_few_uses, store_mirrored
from flashstream.kernels.cuda.moe.routing_selection import (
    compute_weights,
    score_logits,
    select_top_experts,
)
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer


@triton.jit
def _is_last_program(counter, program_count):
    """If so, the stores of all `program_count` programs are visible, and `counter` is 0 again."""
    is_last = program_count == 1
    tl.debug_barrier()
    if program_count > 1:
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") == program_count - 1
        tl.store(counter, 0, is_last)
        tl.debug_barrier()
    return is_last


@triton.jit
def _locate_rows(address, stride, rows):
    """`address` and `stride` are multiples of 16, which this shows to the compiler."""
    return to_aligned_pointer(address, tl.float32) + rows * ((stride >> 4) * 4)


@triton.jit
def _compute_logits(
    inputs,  # a pointer to each token's row
    norm_weight,
    epsilon,
    matrix,
    matrix_stride,
    bias,
    width,
    experts,
    NORMALIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Return the logits of `inputs` [token, 1] for `experts` [1, expert]."""
    input_rows = inputs[:, :, None]
    matrix_rows = _locate_rows(matrix, matrix_stride, experts)[:, :, None]
    biases = tl.load(to_pointer(bias, tl.float32) + experts, bias != 0, 0.0)
    logits = tl.zeros((inputs.shape[0], experts.shape[1]), tl.float32)
    squares = tl.zeros(inputs.shape, tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, None, :]
        mask = columns < (width >> 2) * 4  # shows the compiler that 16-byte loads are safe
        weights = tl.load(matrix_rows + columns, mask, 0.0)
        values = tl.load(input_rows + columns, mask, 0.0)
        if NORMALIZES:
            squares += tl.sum(values * values, 2)
            values *= tl.load(to_aligned_pointer(norm_weight, tl.float32) + columns, mask, 0.0)
        logits += tl.sum(weights * values, 2)
    if NORMALIZES:
        logits *= tl.rsqrt(squares / width + epsilon)
    return logits + biases


@triton.jit
def _copy_rows(targets, sources, width, COLUMNS: tl.constexpr):
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = columns < ((width + 3) >> 2) * 4
        tl.store(targets + columns, tl.load(sources + columns, mask), mask)


@triton.jit
def route_tokens(
    token_count: tl.int32,
    logits: tl.int64,
    logits_stride: tl.int64,
    counters: tl.int64,
    # The router's matmul. If `matrix` is 0, `logits` is the input.
    matrix: tl.int64,
    matrix_stride: tl.int64,
    bias: tl.int64,
    h: tl.int64,
    h_stride: tl.int64,
    width: tl.int32,
    # The next layer's RMS norm and router, of the same shape, if the grid has programs for them.
    early_matrix: tl.int64,
    early_bias: tl.int64,
    early_x: tl.int64,
    early_x_stride: tl.int64,
    early_norm_weight: tl.int64,
    early_epsilon: tl.float32,
    early_logits: tl.int64,
    # As in `RouterJob`. An address may be 0.
    selection_bias: tl.int64,
    expert_scales: tl.int64,
    scale: tl.float32,
    bonuses: tl.int64,
    fixed_ids: tl.int64,
    fixed_ids_stride: tl.int64,
    expert_input: tl.int64,
    expert_input_stride: tl.int64,
    expert_input_width: tl.int32,
    # As in `Routes`.
    expert_indices: tl.int64,
    weights: tl.int64,
    row_indices: tl.int64,  # 0 to omit the grouping
    token_indices: tl.int64,
    expert_offsets: tl.int64,
    routes_mirror_offset: tl.int64,  # 0 if the routes are not mirrored
    mirror_offset: tl.int64,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZES_OVER_ALL: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,  # `EXPERT_COUNT`, padded
    RANKS: tl.constexpr,  # `TOP_K`, padded
    USES: tl.constexpr,  # the most that the grouping takes
    TOKENS: tl.constexpr,  # per program
    MATRIX_ROWS: tl.constexpr,  # per program
    COLUMNS: tl.constexpr,  # per iteration
):
    """Axis 1 has the tokens. Axis 0 has the matmul's programs, the early one's, and then a copy."""
    program, token_block = tl.program_id(0), tl.program_id(1)
    # Indices beyond the end repeat the last one, so they need no mask.
    tokens = tl.minimum(token_block * TOKENS + tl.arange(0, TOKENS)[:, None], token_count - 1)
    matmul_count = tl.where(matrix != 0, (EXPERT_COUNT + MATRIX_ROWS - 1) // MATRIX_ROWS, 1)
    first_row = tl.where(program < matmul_count, program, program - matmul_count) * MATRIX_ROWS
    matrix_rows = tl.minimum(first_row + tl.arange(0, MATRIX_ROWS)[None, :], EXPERT_COUNT - 1)
    logit_rows = to_pointer(logits + tokens * logits_stride, tl.float32)
    counter = to_pointer(counters, tl.int32)

    if program < matmul_count:
        experts, ranks = tl.arange(0, EXPERTS)[None, :], tl.arange(0, RANKS)[None, :]
        is_expert, is_use = experts < EXPERT_COUNT, ranks < TOP_K
        if matrix != 0:
            inputs = _locate_rows(h, h_stride, tokens)
            products = _compute_logits(
                inputs, 0, 0.0, matrix, matrix_stride, bias, width, matrix_rows, False, COLUMNS
            )
            tl.store(logit_rows + matrix_rows, products)
        if _is_last_program(counter + 1 + token_block, matmul_count):
            all_logits = tl.load(logit_rows + experts, is_expert, float("-inf"))
            if fixed_ids != 0:
                id_rows = to_pointer(fixed_ids + tokens * fixed_ids_stride, tl.float32)
                ids = tl.load(id_rows + ranks, is_use, 0.0)
                selected = tl.where((ids >= 0) & (ids < EXPERT_COUNT), ids, 0.0).to(tl.int32)
            else:
                bonus_rows = to_pointer(bonuses, tl.float32) + tokens * EXPERT_COUNT
                offsets = tl.load(bonus_rows + experts, is_expert & (bonuses != 0), 0.0)
                biases = to_pointer(selection_bias, tl.float32) + experts
                score_offsets = tl.load(biases, is_expert & (selection_bias != 0), 0.0)
                scores = score_logits(all_logits + offsets, SCORING) + score_offsets
                selected = select_top_experts(
                    scores, experts, ranks, EXPERT_COUNT, TOP_K, GROUP_COUNT, TOP_GROUPS
                )
            top_logits = tl.load(logit_rows + selected)
            factors = scale * compute_weights(
                all_logits,
                top_logits,
                selected,
                is_use,
                expert_scales,
                SCORING,
                NORMALIZES_OVER_ALL,
            )
            uses = tokens * TOP_K + ranks
            store_mirrored(expert_indices, uses, selected, is_use, routes_mirror_offset, tl.int64)
            store_mirrored(weights, uses, factors, is_use, routes_mirror_offset, tl.float32)
            if row_indices != 0:  # noqa: SIM102 (Triton evaluates both operands of `and`)
                if _is_last_program(counter, tl.num_programs(1)):
                    group_few_uses(
                        expert_indices,
                        row_indices,
                        token_indices,
                        expert_offsets,
                        routes_mirror_offset,
                        token_count,
                        EXPERT_COUNT,
                        TOP_K,
                        EXPERTS,
                        USES,
                    )
    elif (early_matrix != 0) & (program < 2 * matmul_count):
        early_products = _compute_logits(
            _locate_rows(early_x, early_x_stride, tokens),
            early_norm_weight,
            early_epsilon,
            early_matrix,
            matrix_stride,
            early_bias,
            width,
            matrix_rows,
            True,
            COLUMNS,
        )
        early_rows = to_pointer(early_logits + mirror_offset + tokens * logits_stride, tl.float32)
        tl.store(early_rows + matrix_rows, early_products)
    else:
        sources = _locate_rows(expert_input, expert_input_stride, tokens)
        targets = _locate_rows(expert_input + mirror_offset, expert_input_stride, tokens)
        _copy_rows(targets, sources, expert_input_width, COLUMNS)
