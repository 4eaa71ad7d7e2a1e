"""Attention over cached rows. A program serves one token's heads, which all read the same rows.

For few tokens, each token's rows are divided among several splits. A split writes to scratch memory
its normalised output for each head, followed by the logarithm of its sum of weights.
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.attention.heads import load_span
from flashstream.kernels.cuda.rows.paging import get_row_addresses, locate_tokens
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer

MIN_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN
PARTIAL_PADDING = tl.constexpr(4)  # floats after a partial output


@triton.jit
def _load_columns(rows, is_row, start, DIM: tl.constexpr, DIMS: tl.constexpr):
    dims = start + tl.arange(0, DIMS)[None, :]
    return tl.load(rows[:, None] + dims, is_row[:, None] & (dims < DIM), 0.0)


@triton.jit
def _add_scores(scores, queries, is_head, keys, is_row, DIM: tl.constexpr, DIMS: tl.constexpr):
    """Reload the queries, DIMS columns at a time: 576 columns would not fit in registers."""
    for start in range(0, DIM, DIMS):
        query = _load_columns(queries, is_head, start, DIM, DIMS).to(tl.float16)
        scores = tl.dot(query, tl.trans(_load_columns(keys, is_row, start, DIM, DIMS)), scores)
    return scores


@triton.jit
def attend_rows(
    span: tl.int64,
    first_token: tl.int32,
    y: tl.int64,
    y_stride: tl.int64,
    partials: tl.int64,
    head_count: tl.int32,
    kv_head_count: tl.int32,
    queries: tl.int64,
    query_stride: tl.int64,
    extra_queries: tl.int64,
    extra_stride: tl.int64,
    group_indices: tl.int64,  # 0 for all full groups
    indices_stride: tl.int64,
    recent_pool: tl.int32,
    recent_offset: tl.int32,
    grouped_pool: tl.int32,
    grouped_offset: tl.int32,
    tokens_per_row: tl.int32,  # of the grouped cache
    width: tl.int32,  # of both caches
    sinks: tl.int64,
    scale: tl.float32,
    window: tl.int32,
    only_ungrouped: tl.int32,
    group_tokens: tl.int32,
    top_k: tl.int32,
    BASE_DIM: tl.constexpr,
    BASE_DIMS: tl.constexpr,
    EXTRA_DIM: tl.constexpr,
    EXTRA_DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The grid is [tile of heads, token, split]. A name in the plural is a tile's size."""
    token, split, split_count = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    is_token, row, length, recent_pages = locate_tokens(span, recent_pool, first_token + token)
    if is_token:
        group_size = head_count // kv_head_count
        tile_count = tl.cdiv(group_size, HEADS)
        kv_head = tl.program_id(0) // tile_count
        members = tl.program_id(0) % tile_count * HEADS + tl.arange(0, HEADS)
        heads, is_head = kv_head * group_size + members, members < group_size
        query = to_aligned_pointer(queries + row * query_stride, tl.float32) + heads * BASE_DIM
        extra = to_pointer(extra_queries + row * extra_stride, tl.float32) + heads * EXTRA_DIM

        # The token attends to `grouped_end` rows of groups, then to the rows from `oldest`.
        group_count = tl.where(group_tokens > 0, length // tl.maximum(group_tokens, 1), 0)
        oldest = tl.where(window > 0, tl.maximum(length - window, 0), 0)
        oldest = tl.where(only_ungrouped != 0, group_count * group_tokens, oldest)
        group_rows, is_selective = tl.maximum(group_tokens // tokens_per_row, 1), group_indices != 0
        grouped_end = (
            tl.where(is_selective, tl.minimum(group_count, top_k), group_count) * group_rows
        )
        row_count = grouped_end + length - oldest
        split_size = tl.cdiv(row_count, split_count * ROWS) * ROWS
        start = split * split_size
        end = tl.minimum(start + split_size, row_count)
        grouped_pages = load_span(span, grouped_pool)[3]
        selected = to_pointer(group_indices + row * indices_stride, tl.int32)

        has_sink = is_head & (sinks != 0) & (split == 0)
        max_score = tl.load(to_pointer(sinks, tl.float32) + heads, has_sink, MIN_SCORE)
        weight_sum, total = has_sink.to(tl.float32), tl.zeros((HEADS, VALUE_DIMS), tl.float32)
        while start < end:
            indices = start + tl.arange(0, ROWS)
            is_row, is_grouped = indices < end, indices < grouped_end
            groups = indices // group_rows
            is_selected = is_grouped & is_selective
            groups = tl.where(is_selected, tl.load(selected + groups, is_selected, 0), groups)
            grouped_rows = groups * group_rows + indices % group_rows
            addresses = get_row_addresses(
                tl.where(is_grouped, grouped_pages, recent_pages),
                tl.where(is_grouped, grouped_offset, recent_offset),
                width,
                tl.where(is_grouped, tokens_per_row, 1),
                tl.where(is_grouped, grouped_rows, oldest + indices - grouped_end),
                is_row,
            )
            rows = to_aligned_pointer(addresses, tl.float16) + kv_head * (BASE_DIM + EXTRA_DIM)
            values = _load_columns(rows + VALUE_OFFSET, is_row, 0, VALUE_DIM, VALUE_DIMS)
            scores = tl.zeros((HEADS, ROWS), tl.float32)
            scores = _add_scores(scores, query, is_head, rows, is_row, BASE_DIM, BASE_DIMS)
            if EXTRA_DIM:
                keys = rows + BASE_DIM
                scores = _add_scores(scores, extra, is_head, keys, is_row, EXTRA_DIM, EXTRA_DIMS)
            scores = tl.where(is_row[None, :], scores * scale, float("-inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(max_score - new_max)
            max_score, weight_sum = new_max, weight_sum * decay + tl.sum(weights, 1)
            total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
            start += ROWS

        dims = tl.arange(0, VALUE_DIMS)[None, :]
        partial_bytes: tl.constexpr = 4 * (VALUE_DIM + PARTIAL_PADDING)
        partial = partials + ((token * head_count + heads) * split_count + split) * partial_bytes
        final = y + row * y_stride + heads * (4 * VALUE_DIM)
        out = to_pointer(tl.where(split_count > 1, partial, final), tl.float32)
        total /= tl.where(weight_sum == 0, 1.0, weight_sum)[:, None]
        tl.store(out[:, None] + dims, total, is_head[:, None] & (dims < VALUE_DIM))
        tl.store(out + VALUE_DIM, max_score + tl.log(weight_sum), is_head & (split_count > 1))


@triton.jit
def merge_splits(
    span: tl.int64,
    first_token: tl.int32,
    y: tl.int64,
    y_stride: tl.int64,
    partials: tl.int64,
    split_count: tl.int32,
    VALUE_DIM: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """The grid is [head, token]."""
    head, token = tl.program_id(0), tl.program_id(1)
    is_token, row, _length, _pages = locate_tokens(span, 0, first_token + token)
    if is_token:
        splits, dims = tl.arange(0, SPLITS), tl.arange(0, VALUE_DIMS)
        is_split, indices = (
            splits < split_count,
            (token * tl.num_programs(0) + head) * split_count + splits,
        )
        rows = to_aligned_pointer(partials, tl.float32) + indices * (VALUE_DIM + PARTIAL_PADDING)
        outputs = _load_columns(rows, is_split, 0, VALUE_DIM, VALUE_DIMS)
        log_sums = tl.load(rows + VALUE_DIM, is_split, float("-inf"))
        weights = tl.exp(log_sums - tl.max(log_sums))
        total = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
        out = to_pointer(y + row * y_stride, tl.float32) + head * VALUE_DIM + dims
        tl.store(out, total, dims < VALUE_DIM)
