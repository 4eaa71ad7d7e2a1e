"""Triton functions that normalise and rotate heads, and that write keys and values to pages.

In a page, a head has its keys and then its values, each as [token, dimension]. At 8 bits, each of
the two is followed by a float32 scale for each token.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer
from flashstream.kernels.span_table import SpanRecord
from flashstream.store import buffers

PAGE_TOKENS = tl.constexpr(buffers.PAGE_TOKENS)
FLOAT16_OVERFLOW = tl.constexpr(65520.0)  # the smallest value that float16 rounds to infinity
MIN_MAGNITUDE = tl.constexpr(1e-30)  # by which a vector is divided
ROW_COUNT, START_ROW, POSITION, BLOCK_TABLE, BLOCK_TABLE_STRIDE, USES_LONG_ROPE = (
    tl.constexpr(SpanRecord._fields.index(name))
    for name in (
        *("row_count", "start_row", "position"),
        *("block_table", "block_table_stride", "uses_long_rope"),
    )
)


@triton.jit
def load_span(span, pool_index):
    """Return its row count, start row and position, and a pointer to its pages in one pool."""
    record = to_pointer(span, tl.int64)
    table = tl.load(record + BLOCK_TABLE) + pool_index * tl.load(record + BLOCK_TABLE_STRIDE)
    return (
        tl.load(record + ROW_COUNT).to(tl.int32),
        tl.load(record + START_ROW).to(tl.int32),
        tl.load(record + POSITION).to(tl.int32),
        to_pointer(table, tl.int64),
    )


@triton.jit
def locate_heads(address, stride, rows, heads, shape: tl.constexpr):
    """Return pointers [row, dimension] to one head of each of a tensor's `rows`."""
    starts = rows * ((stride >> 6) * 16) + heads * shape.head_dim
    return to_aligned_pointer(address, tl.float32) + starts[:, None] + tl.arange(0, shape.tile_dim)


@triton.jit
def load_vector(address, head, columns, shape: tl.constexpr):
    """Return [1, dimension]: the `columns` of one head of a vector."""
    pointers = to_aligned_pointer(address, tl.float32) + head * shape.head_dim + columns
    return tl.load(pointers, tl.arange(0, shape.tile_dim) < shape.head_dim, 0.0)[None, :]


@triton.jit
def get_partner_columns(shape: tl.constexpr):
    """Return the other column of each column's RoPE pair; its own index if it is not rotated."""
    columns = tl.arange(0, shape.tile_dim)
    partners = tl.where(columns < 2 * shape.pair_count, columns - shape.pair_count, columns)
    partners = tl.where(columns < shape.pair_count, columns + shape.pair_count, partners)
    if shape.pair_count % 4 == 0:
        partners = tl.max_contiguous(tl.multiple_of(partners, 4), 4)
    return partners


@triton.jit
def _load_angles(angles, rows, is_valid, shape: tl.constexpr):
    """Return the factors [row, dimension] on each column and on its partner."""
    columns = tl.arange(0, shape.tile_dim)
    pairs = columns % shape.pair_count
    if shape.pair_count % 4 == 0:
        pairs = tl.max_contiguous(tl.multiple_of(pairs, 4), 4)
        start = to_aligned_pointer(angles, tl.float32)
    else:
        start = to_pointer(angles, tl.float32)
    pointers = start + rows[:, None] * (2 * shape.pair_count) + pairs
    mask = is_valid[:, None] & (columns < 2 * shape.pair_count)
    sines = tl.load(pointers + shape.pair_count, mask, 0.0)
    return tl.load(pointers, mask, 1.0), tl.where(columns < shape.pair_count, -sines, sines)


@triton.jit
def load_heads(
    pointers,
    rows,
    is_valid,
    angles,
    norm,
    epsilon,
    bias,
    bias_head,
    shape: tl.constexpr,
    rotates: tl.constexpr,
    has_norm: tl.constexpr,
    removes_bias: tl.constexpr,
):
    """Return heads [row, dimension] without their bias, after their norm and RoPE."""
    columns, partners = tl.arange(0, shape.tile_dim), get_partner_columns(shape)
    mask = is_valid[:, None] & (columns < shape.head_dim)
    x = tl.load(pointers, mask, 0.0)
    result = x
    if removes_bias:
        result -= load_vector(bias, bias_head, columns, shape)
    if has_norm:
        result *= load_vector(norm, 0, columns, shape)
    if rotates and shape.pair_count > 0:
        offsets = partners - columns
        if shape.pair_count % 4 == 0:
            offsets = tl.max_constancy(tl.multiple_of(offsets, 4), 4)
        others = tl.load(pointers + offsets, mask, 0.0)
        if removes_bias:
            others -= load_vector(bias, bias_head, partners, shape)
        if has_norm:
            others *= load_vector(norm, 0, partners, shape)
        cosines, sines = _load_angles(angles, rows, is_valid, shape)
        result = result * cosines + others * sines
    if has_norm:
        result *= tl.rsqrt(tl.sum(x * x, 1) / shape.head_dim + epsilon)[:, None]
    return result


@triton.jit
def locate_vectors(parts, slots, shape: tl.constexpr):
    """Return pointers [token, dimension] to keys or values, from the address of each one's part."""
    if shape.kv_bits == 8:
        starts = to_aligned_pointer(parts, tl.int8)
    else:
        starts = to_aligned_pointer(parts, tl.float16)
    return (starts + slots * shape.padded_dim)[:, None] + tl.arange(0, shape.tile_dim)


@triton.jit
def locate_scales(parts, slots, shape: tl.constexpr):
    return to_pointer(parts + PAGE_TOKENS * shape.padded_dim, tl.float32) + slots


@triton.jit
def get_magnitudes(x):
    """Return each row's largest absolute value, or NaN, which is the largest as an integer."""
    bits = tl.maximum(tl.abs(x), MIN_MAGNITUDE, tl.PropagateNan.ALL).to(tl.int32, bitcast=True)
    return tl.max(bits & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)


@triton.jit
def _store_vectors(x, parts, slots, is_valid, shape: tl.constexpr):
    if shape.kv_bits == 8:
        scales = get_magnitudes(x) / 127
        tl.store(locate_scales(parts, slots, shape), scales, is_valid)
        codes = tl.floor(x / scales[:, None] + 0.5).to(tl.int8)
    else:
        # An overflow becomes NaN, which reaches the logits. An infinite key might get no weight.
        codes = tl.where(tl.abs(x) < FLOAT16_OVERFLOW, x, float("nan")).to(tl.float16)
    mask = is_valid[:, None] & (tl.arange(0, shape.tile_dim) < shape.padded_dim)
    tl.store(locate_vectors(parts, slots, shape), codes, mask)


@triton.jit
def write_kv(
    span,
    pool_index,
    page_offset,
    qkv,
    qkv_stride,
    angles,
    key_norm,
    value_norm,
    epsilon,
    bias,
    tokens,
    kv_head,
    shape: tl.constexpr,
):
    """Cache one head's keys and values, for those of `tokens` that the span has."""
    row_count, start_row, position, pages = load_span(span, pool_index)
    rows, positions, is_valid = start_row + tokens, position + tokens, tokens < row_count
    parts = tl.load(pages + positions // PAGE_TOKENS, is_valid, 0)
    parts += page_offset + 2 * shape.part_bytes * kv_head
    head = shape.head_count + kv_head
    pointers = locate_heads(qkv, qkv_stride, rows, head, shape)
    keys = load_heads(
        pointers, rows, is_valid, angles, key_norm, epsilon, bias, head,
        shape, True, shape.has_key_norm, shape.removes_key_bias,
    )  # fmt: skip
    head += shape.kv_head_count
    pointers += shape.kv_head_count * shape.head_dim
    values = load_heads(
        pointers, rows, is_valid, angles, value_norm, epsilon, bias, head,
        shape, False, shape.has_value_norm, shape.removes_value_bias,
    )  # fmt: skip
    _store_vectors(keys, parts, positions % PAGE_TOKENS, is_valid, shape)
    _store_vectors(values, parts + shape.part_bytes, positions % PAGE_TOKENS, is_valid, shape)


@triton.jit
def store_kv(
    span: tl.int64,
    pool_index: tl.int32,
    page_offset: tl.int64,
    qkv: tl.int64,
    qkv_stride: tl.int32,
    angles: tl.int64,
    key_norm: tl.int64,
    value_norm: tl.int64,
    epsilon: tl.float32,
    bias: tl.int64,
    shape: tl.constexpr,
    token_count: tl.constexpr,
):
    """The grid is [group of `token_count` tokens, KV head]."""
    tokens = tl.program_id(0) * token_count + tl.arange(0, token_count)
    write_kv(
        span, pool_index, page_offset, qkv, qkv_stride, angles, key_norm, value_norm, epsilon, bias,
        tokens, tl.program_id(1), shape,
    )  # fmt: skip
