"""Selecting the groups of rows with the highest scores, in bounded memory at any context.

Each split of a token's groups has a buffer of CAPACITY candidates: int32 keys that sort as the
scores do, then group indices, which ascend. A full buffer is compacted to its best `top_k`. A tie
goes to the lower index, so the result does not depend on the number of splits.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.rows.paging import get_row_addresses, locate_tokens
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer

MIN_KEY = tl.constexpr(-(1 << 31))  # that of an empty slot


@triton.jit
def _to_sort_keys(scores):
    """NaN gets the lowest key that a candidate can have."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), MIN_KEY + 1)


@triton.jit
def _compact(buffer, count, top_k, CAPACITY: tl.constexpr, DIGIT_BITS: tl.constexpr):
    """Keep the best `top_k` of `count` candidates, in order. Find their least key by digits."""
    slots, digits = tl.arange(0, CAPACITY), tl.arange(0, 1 << DIGIT_BITS)
    tl.debug_barrier()
    keys = tl.load(buffer + slots, slots < count, MIN_KEY)
    groups = tl.load(buffer + CAPACITY + slots, slots < count, 0)
    threshold = tl.full((), MIN_KEY, tl.int32)
    for index in range(32 // DIGIT_BITS):
        bounds = threshold + (digits << (32 - DIGIT_BITS * (index + 1)))
        counts = tl.sum((keys[None, :] >= bounds[:, None]).to(tl.int32), 1)
        threshold = tl.max(tl.where(counts >= top_k, bounds, MIN_KEY))
    is_above, is_tied = keys > threshold, keys == threshold
    tie_count = top_k - tl.sum(is_above.to(tl.int32))
    is_kept = is_above | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= tie_count))
    targets = buffer + tl.cumsum(is_kept.to(tl.int32), 0) - 1
    tl.debug_barrier()
    tl.store(targets, keys, is_kept)
    tl.store(targets + CAPACITY, groups, is_kept)


@triton.jit
def _get_split_size(group_count, split_count, GROUPS: tl.constexpr):
    return tl.cdiv(group_count, split_count * GROUPS) * GROUPS


@triton.jit
def score_groups(
    span: tl.int64,
    first_token: tl.int32,
    tokens_per_row: tl.int32,
    top_k: tl.int32,
    scratch: tl.int64,
    pool_index: tl.int32,
    page_offset: tl.int32,
    queries: tl.int64,
    query_stride: tl.int64,
    weights: tl.int64,  # 0 if each is 1
    weight_stride: tl.int64,
    head_count: tl.int32,
    KEY_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    CAPACITY: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
):
    """Leave the best candidates of one split of one token at the front of its buffer."""
    is_token, row, length, pages = locate_tokens(span, pool_index, first_token + tl.program_id(0))
    group_count, split, split_count = length // tokens_per_row, tl.program_id(1), tl.num_programs(1)
    split_size = _get_split_size(group_count, split_count, GROUPS)
    start = split * split_size
    end = tl.minimum(start + split_size, group_count)
    if is_token & (group_count > top_k) & (start < end):
        buffer = to_aligned_pointer(scratch, tl.int32)
        buffer += (tl.program_id(0) * split_count + split) * 2 * CAPACITY
        heads, dims, lanes = tl.arange(0, HEADS), tl.arange(0, DIMS), tl.arange(0, GROUPS)
        is_head, is_dim = heads < head_count, dims < KEY_DIM
        query_row = to_pointer(queries + row * query_stride, tl.float32)
        offsets, mask = heads[None, :] * KEY_DIM + dims[:, None], is_head[None, :] & is_dim[:, None]
        query = tl.load(query_row + offsets, mask, 0.0).to(tl.float16)
        weight_row = to_pointer(weights + row * weight_stride, tl.float32)
        factors = tl.load(weight_row + heads, is_head & (weights != 0), 1.0)
        count = 0
        while start < end:
            groups = start + lanes
            is_group = groups < end
            rows = get_row_addresses(pages, page_offset, KEY_DIM, tokens_per_row, groups, is_group)
            keys = tl.load(
                to_aligned_pointer(rows, tl.float16)[:, None] + dims[None, :],
                is_group[:, None] & is_dim[None, :],
                0.0,
            )
            products = tl.dot(keys, query)
            scores = tl.sum(tl.where(products < 0, 0.0, products) * factors[None, :], 1)
            tl.store(buffer + count + lanes, _to_sort_keys(scores), is_group)
            tl.store(buffer + CAPACITY + count + lanes, groups, is_group)
            count += tl.minimum(end - start, GROUPS)
            start += GROUPS
            if (count > top_k) & ((start >= end) | (count + GROUPS > CAPACITY)):
                _compact(buffer, count, top_k, CAPACITY, DIGIT_BITS)
                count = top_k


@triton.jit
def merge_candidates(
    span: tl.int64,
    first_token: tl.int32,
    tokens_per_row: tl.int32,
    top_k: tl.int32,
    scratch: tl.int64,
    split_count: tl.int32,
    y: tl.int64,
    y_stride: tl.int64,
    GROUPS: tl.constexpr,
    CAPACITY: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
):
    """Merge a token's splits in the buffer of the first, and write the selected groups."""
    is_token, row, length, _ = locate_tokens(span, 0, first_token + tl.program_id(0))
    if is_token:
        group_count, lanes = length // tokens_per_row, tl.arange(0, CAPACITY // 2)
        selected = lanes
        if group_count > top_k:
            buffer = to_aligned_pointer(scratch, tl.int32)
            buffer += tl.program_id(0) * split_count * 2 * CAPACITY
            split_size = _get_split_size(group_count, split_count, GROUPS)
            kept_count = tl.minimum(split_size, top_k)  # by each split but the last
            end = group_count // split_size * kept_count + tl.minimum(
                group_count % split_size, top_k
            )
            start, count = kept_count, kept_count
            while start < end:
                candidates = start + lanes
                is_new = candidates < end
                source = buffer + candidates // kept_count * 2 * CAPACITY + candidates % kept_count
                tl.store(buffer + count + lanes, tl.load(source, is_new, 0), is_new)
                groups = tl.load(source + CAPACITY, is_new, 0)
                tl.store(buffer + CAPACITY + count + lanes, groups, is_new)
                count += tl.minimum(end - start, CAPACITY // 2)
                _compact(buffer, count, top_k, CAPACITY, DIGIT_BITS)
                start, count = start + CAPACITY // 2, top_k
            tl.debug_barrier()
            selected = tl.load(buffer + CAPACITY + lanes, lanes < top_k, 0)
        out = to_pointer(y + row * y_stride, tl.int32) + lanes
        tl.store(out, selected, lanes < tl.minimum(group_count, top_k))
