"""Kernels that give each use, a (token, expert) pair, a row: by expert, and then by token."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_pointer


@triton.jit
def store_mirrored(address, indices, values, mask, mirror_offset, dtype: tl.constexpr):
    """Store to an array of `Routes`, and to its mirror unless `mirror_offset` is 0."""
    tl.store(to_pointer(address, dtype) + indices, values, mask)
    if mirror_offset != 0:
        tl.store(to_pointer(address + mirror_offset, dtype) + indices, values, mask)


@triton.jit
def group_few_uses(
    expert_indices,
    row_indices,
    token_indices,
    expert_offsets,
    mirror_offset,
    token_count,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    USES: tl.constexpr,
):
    """In one program: a use's row is the number of uses that sort before it."""
    uses, experts = tl.arange(0, USES), tl.arange(0, EXPERTS)
    is_use, selected = uses < token_count * TOP_K, to_pointer(expert_indices, tl.int64)
    keys = tl.load(selected + uses, is_use, 0).to(tl.int32) * USES + uses
    rows, ends = tl.zeros((USES,), tl.int32), tl.zeros((EXPERTS,), tl.int32)
    for token in range(token_count):
        for rank in tl.static_range(TOP_K):
            use = token * TOP_K + rank
            expert = tl.load(selected + use).to(tl.int32)
            rows += (keys > expert * USES + use).to(tl.int32)
            ends += (experts >= expert).to(tl.int32)
    store_mirrored(row_indices, uses, rows, is_use, mirror_offset, tl.int64)
    store_mirrored(token_indices, rows, uses // TOP_K, is_use, mirror_offset, tl.int64)
    is_expert = experts < EXPERT_COUNT
    store_mirrored(expert_offsets + 8, experts, ends, is_expert, mirror_offset, tl.int64)
    store_mirrored(expert_offsets, uses, 0, uses == 0, mirror_offset, tl.int64)


@triton.jit
def group_by_expert(
    expert_indices: tl.int64,
    row_indices: tl.int64,
    token_indices: tl.int64,
    expert_offsets: tl.int64,
    use_count: tl.int32,
    expert_count: tl.int32,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,  # per program. The grid includes the index `expert_count`
    USES: tl.constexpr,
):
    """Each program scans all the uses twice: for its experts' first rows, and for their uses."""
    experts = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[:, None]
    selected, block = to_pointer(expert_indices, tl.int64), tl.arange(0, USES)[None, :]
    counts = tl.zeros((EXPERTS, USES), tl.int32)
    for start in range(0, use_count, USES):
        uses = start + block
        is_earlier = tl.load(selected + uses, uses < use_count, expert_count).to(tl.int32) < experts
        counts += is_earlier.to(tl.int32)
    next_rows = tl.sum(counts, 1, keep_dims=True)
    tl.store(to_pointer(expert_offsets, tl.int64) + experts, next_rows, experts <= expert_count)
    for start in range(0, use_count, USES):
        uses = tl.broadcast_to(start + block, (EXPERTS, USES))
        is_match = tl.load(selected + uses, uses < use_count, -1).to(tl.int32) == experts
        rows = next_rows + tl.cumsum(is_match.to(tl.int32), 1) - 1
        tl.store(to_pointer(row_indices, tl.int64) + uses, rows, is_match)
        tl.store(to_pointer(token_indices, tl.int64) + rows, uses // TOP_K, is_match)
        next_rows += tl.sum(is_match.to(tl.int32), 1, keep_dims=True)
