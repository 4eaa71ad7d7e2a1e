"""Rotating rows, pooling groups of them, and writing them to the cache."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.attention.heads import FLOAT16_OVERFLOW
from flashstream.kernels.cuda.rows.paging import get_row_addresses, locate_tokens
from flashstream.kernels.cuda.runtime.pointers import to_pointer


@triton.jit
def _get_indices(TOKENS: tl.constexpr, COLUMNS: tl.constexpr):
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return tokens, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def rotate_rows(
    x: tl.int64,
    x_stride: tl.int64,
    token_count: tl.int32,
    angles: tl.int64,
    head_count: tl.int32,
    head_stride: tl.int32,
    rotary_dim: tl.int32,
    is_interleaved: tl.int32,
    is_inverse: tl.int32,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A column of the tile is one pair of one head."""
    tokens, columns = _get_indices(TOKENS, COLUMNS)
    pair_count = rotary_dim // 2
    heads, pairs = columns // pair_count, columns % pair_count
    mask = (tokens < token_count) & (heads < head_count)
    cos_sin = to_pointer(angles, tl.float32) + tokens * rotary_dim + pairs
    cos, sin = tl.load(cos_sin, mask, 0.0), tl.load(cos_sin + pair_count, mask, 0.0)
    sin = tl.where(is_inverse != 0, -sin, sin)
    offsets = heads * head_stride + tl.where(is_interleaved != 0, 2 * pairs, pairs)
    first = to_pointer(x + tokens * x_stride, tl.float32) + offsets
    second = first + tl.where(is_interleaved != 0, 1, pair_count)
    low, high = tl.load(first, mask, 0.0), tl.load(second, mask, 0.0)
    tl.store(first, low * cos - high * sin, mask)
    tl.store(second, high * cos + low * sin, mask)


@triton.jit
def store_rows(
    span: tl.int64,
    pool_index: tl.int32,
    page_offset: tl.int32,
    width: tl.int32,
    tokens_per_row: tl.int32,
    x: tl.int64,
    x_stride: tl.int64,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tokens, columns = _get_indices(TOKENS, COLUMNS)
    is_token, rows, lengths, pages = locate_tokens(span, pool_index, tokens)
    ends_group = is_token & (lengths % tokens_per_row == 0)
    indices = lengths // tokens_per_row - 1
    cached = get_row_addresses(pages, page_offset, width, tokens_per_row, indices, ends_group)
    mask = ends_group & (columns < width)
    values = tl.load(to_pointer(x + rows * x_stride, tl.float32) + columns, mask, 0.0)
    # An overflow becomes NaN, which reaches the logits. An infinite key might only get no weight.
    values = tl.where(tl.abs(values) < FLOAT16_OVERFLOW, values, float("nan"))
    tl.store(to_pointer(cached, tl.float16) + columns, values.to(tl.float16), mask)


@triton.jit
def pool_rows(
    span: tl.int64,
    pool_index: tl.int32,
    page_offset: tl.int32,
    width: tl.int32,
    y: tl.int64,
    y_stride: tl.int64,
    size: tl.int32,
    group_size: tl.int32,
    is_overlapped: tl.int32,
    biases: tl.int64,  # 0 for the mean
    bias_stride: tl.int64,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MEMBERS: tl.constexpr,
):
    """The tiles are [token, column, member], and MEMBERS covers all of a group's inputs."""
    tokens, columns = _get_indices(TOKENS, COLUMNS)
    is_token, rows, lengths, pages = locate_tokens(span, pool_index, tokens)
    ends_group, ages = lengths % group_size == 0, tl.arange(0, MEMBERS)[None, None, :]
    members = lengths[:, :, None] - 1 - ages
    is_member = (ages < group_size * (1 + is_overlapped)) & (members >= 0)
    is_member &= (is_token & ends_group)[:, :, None]
    addresses = get_row_addresses(pages, page_offset, width, 1, members, is_member)
    cached = to_pointer(addresses, tl.float16)
    # A token's first values are for the next group, and its second for its own.
    offsets = columns[:, :, None] + tl.where(ages < group_size, size * is_overlapped, 0)
    mask = is_member & (columns < size)[:, :, None]
    values = tl.load(cached + offsets, mask, 0.0).to(tl.float32)
    is_gated = mask & (biases != 0)
    gates = tl.load(cached + offsets + size * (1 + is_overlapped), is_gated, 0.0).to(tl.float32)
    bias_rows = to_pointer(biases + members % group_size * bias_stride, tl.float32)
    gates = tl.where(mask, gates + tl.load(bias_rows + offsets, is_gated, 0.0), float("-inf"))
    weights = tl.exp(gates - tl.max(gates, 2, keep_dims=True))
    pooled = tl.where(ends_group, tl.sum(weights * values, 2) / tl.sum(weights, 2), 0.0)
    out = to_pointer(y + rows * y_stride, tl.float32) + columns
    tl.store(out, pooled, is_token & (columns < size))
