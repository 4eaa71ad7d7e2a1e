"""The kernel that adds a branch's output to the hidden state, and normalises the sum."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_pointer

MAX_PRELOADED_BLOCK = tl.constexpr(4096)  # a longer row leaves no registers for its weights


@triton.jit
def _load_columns(addresses, columns, mask):
    return tl.load(to_pointer(addresses, tl.float32) + columns, mask, 0.0)


@triton.jit
def _sum_expert_outputs(
    uses,  # [token, rank]
    is_use,
    expert_indices,
    expert_weights,
    row_indices,
    host_experts,
    mirror_offset,
    outputs,
    stride,
    columns,
    mask,
):
    experts = tl.load(to_pointer(expert_indices, tl.int64) + uses, is_use, -1)
    rows = tl.load(to_pointer(row_indices, tl.int64) + uses, is_use, 0)
    weights = _load_columns(expert_weights, uses, is_use)
    flags = to_pointer(host_experts, tl.int32) + experts
    is_on_host = tl.load(flags, (experts >= 0) & (host_experts != 0), 0) != 0
    addresses = outputs + rows * stride + tl.where(is_on_host, mirror_offset, 0)
    is_needed = (experts >= 0)[:, :, None] & mask[:, None, :]
    values = _load_columns(addresses[:, :, None], columns[:, None, :], is_needed)
    return tl.sum(values * weights[:, :, None], 1)


@triton.jit
def add_and_normalize(
    x: tl.int64,
    x_stride: tl.int64,
    row_count: tl.int32,
    group_count: tl.int32,  # in each row
    group_size: tl.int32,
    addend: tl.int64,  # 0 for none. With `TOP_K`, the experts' outputs
    addend_stride: tl.int64,
    scale: tl.float32,
    expert_indices: tl.int64,
    expert_weights: tl.int64,
    row_indices: tl.int64,
    host_experts: tl.int64,  # 0, or int32 [expert]: whether its outputs are in the mirror
    mirror_offset: tl.int64,
    y: tl.int64,  # 0 for no norm
    y_stride: tl.int64,
    weight: tl.int64,
    weight_group_count: tl.int32,  # the groups cycle through this many vectors of `weight`
    epsilon: tl.float32,
    subtracts_mean: tl.int32,
    bias: tl.int64,  # 0 for none
    GROUPS: tl.constexpr,  # per program
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,  # whose outputs are loaded at once
):
    indices = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    rows, columns = indices // group_count, tl.arange(0, BLOCK)[None, :]
    groups, is_row = indices - rows * group_count, rows < row_count
    mask, row_columns = is_row & (columns < group_size), groups * group_size + columns
    states = to_pointer(x + rows * x_stride, tl.float32) + row_columns
    values = tl.load(states, mask, 0.0)
    weight_columns = groups % weight_group_count * group_size + columns
    if BLOCK <= MAX_PRELOADED_BLOCK:
        factors = _load_columns(weight, weight_columns, mask & (y != 0))

    if TOP_K:
        routes = expert_indices, expert_weights, row_indices, host_experts, mirror_offset
        for start in range(0, TOP_K, RANKS):
            uses = rows * TOP_K + start + tl.arange(0, RANKS)[None, :]
            is_use = is_row & (uses < (rows + 1) * TOP_K)
            outputs = addend, addend_stride, columns, mask
            values += scale * _sum_expert_outputs(uses, is_use, *routes, *outputs)
    elif addend != 0:
        values = tl.fma(_load_columns(addend + rows * addend_stride, columns, mask), scale, values)
    if (addend != 0) & (y != x):
        tl.store(states, values, mask)

    if y != 0:
        if subtracts_mean != 0:
            values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / group_size, 0.0)
        variances = tl.sum(values * values, 1, keep_dims=True) / group_size
        # The second term is NaN if the squares overflow, which would otherwise give zeros.
        values *= tl.rsqrt(variances + epsilon) + variances * 0.0
        if BLOCK > MAX_PRELOADED_BLOCK:
            factors = _load_columns(weight, weight_columns, mask)
        values *= factors
        if bias != 0:
            values += _load_columns(bias, row_columns, mask)
        tl.store(to_pointer(y + rows * y_stride, tl.float32) + row_columns, values, mask)
