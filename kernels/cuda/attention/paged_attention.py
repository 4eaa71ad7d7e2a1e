"""Causal attention over a paged KV cache, on tensor cores. `heads.py` describes a page.

A program takes a tile of one KV head's queries through blocks of keys, with a running softmax in
base 2. In decode, a tile has one token, and several programs split its keys at boundaries that
depend only on its position. The last of them to finish reduces their results, in a fixed order.
"""

# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

from flashstream.kernels.cuda.attention.heads import (
    PAGE_TOKENS,
    USES_LONG_ROPE,
    get_magnitudes,
    get_partner_columns,
    load_heads,
    load_span,
    load_vector,
    locate_heads,
    locate_scales,
    locate_vectors,
    write_kv,
)
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer

MIN_SCORE = tl.constexpr(-1e30)  # finite, so that it can be subtracted from itself
MIN_UNIT = tl.constexpr(1e-37)
LOG2_E = tl.constexpr(math.log2(math.e))
QUARTER_TURN = tl.constexpr(1 << 30)  # a phase is an int32 that wraps around once per turn
RADIANS_PER_PHASE = tl.constexpr(math.tau / (1 << 32))


@triton.jit
def _compute_cosines(phases):
    """Use the sine's Taylor series, whose error here is far below float16's."""
    x = math.pi / 2 - tl.abs(phases.to(tl.float32)) * RADIANS_PER_PHASE
    square = x * x
    return x * (1 + square * (-1 / 6 + square * (1 / 120 + square * (square / 362880 - 1 / 5040))))


@triton.jit
def _load_key_bias(span, bias, frequencies, rope_scale, kv_head, shape: tl.constexpr):
    """Return [1, dimension] each: the factors on cosines and on sines, and the phase per token."""
    columns, head = tl.arange(0, shape.tile_dim), shape.head_count + kv_head
    factors = tl.where(columns < 2 * shape.pair_count, rope_scale, 1.0)
    others = load_vector(bias, head, get_partner_columns(shape), shape) * factors
    variant = tl.load(to_pointer(span, tl.int64) + USES_LONG_ROPE)
    return (
        load_vector(bias, head, columns, shape) * factors,
        tl.where(columns < shape.pair_count, -others, others),
        tl.load(to_aligned_pointer(frequencies, tl.int32) + variant * shape.tile_dim + columns)[
            None, :
        ],
    )


@triton.jit
def _locate_queries(
    first_row, kv_head, count: tl.constexpr, shape: tl.constexpr, tiles: tl.constexpr
):
    """Return the token and the head of `count` rows, and whether that head exists."""
    rows = first_row + tl.arange(0, count)
    members = rows % tiles.rows_per_token
    heads = kv_head * shape.group_size + members
    return rows // tiles.rows_per_token, heads, members < shape.group_size


@triton.jit
def _store_output(results, y, y_stride, rows, heads, is_valid, bias, kv_head, shape: tl.constexpr):
    columns = tl.arange(0, shape.tile_dim)
    if shape.removes_value_bias:  # the weights sum to 1
        results += load_vector(
            bias, shape.head_count + shape.kv_head_count + kv_head, columns, shape
        )
    mask = is_valid[:, None] & (columns < shape.head_dim)
    tl.store(locate_heads(y, y_stride, rows, heads, shape), results, mask)


@triton.jit
def _locate_partials(partials, splits, rows, shape: tl.constexpr, tiles: tl.constexpr):
    """Return pointers to the results of `splits` and `rows`, and to the logs of their weights."""
    indices = splits * tiles.partial_row_count + rows
    logs = partials + tiles.split_count * tiles.partial_row_count * shape.tile_dim + indices
    starts = tl.expand_dims(indices * shape.tile_dim, -1)
    return partials + starts + tl.arange(0, shape.tile_dim), logs


@triton.jit
def _reduce_splits(partials, split_count, shape: tl.constexpr, tiles: tl.constexpr):
    """Return the weighted mean of the splits' results. Other programs wrote them, so skip L1."""
    rows = tl.arange(0, tiles.partial_row_count)
    maxima = tl.full([tiles.partial_row_count], MIN_SCORE, tl.float32)
    sums = tl.full([tiles.partial_row_count], 0, tl.float32)
    totals = tl.full([tiles.partial_row_count, shape.tile_dim], 0, tl.float32)
    for start in tl.range(0, split_count, tiles.reduced_split_count, num_stages=1):
        splits = (start + tl.arange(0, tiles.reduced_split_count))[:, None]
        pointers, log_pointers = _locate_partials(partials, splits, rows[None, :], shape, tiles)
        results = tl.load(pointers, (splits < split_count)[:, :, None], 0.0, cache_modifier=".cg")
        logs = tl.load(log_pointers, splits < split_count, -math.inf, cache_modifier=".cg")
        new_maxima = tl.maximum(maxima, tl.max(logs, 0))
        weights, decays = tl.exp2(logs - new_maxima), tl.exp2(maxima - new_maxima)
        sums = sums * decays + tl.sum(weights, 0)
        totals = totals * decays[:, None] + tl.sum(results * weights[:, :, None], 0)
        maxima = new_maxima
    return totals / sums[:, None]


@triton.jit
def attend(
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
    y: tl.int64,
    y_stride: tl.int32,
    query_norm: tl.int64,
    sinks: tl.int64,
    scale: tl.float32,
    window: tl.int32,
    frequencies: tl.int64,
    rope_scale: tl.float32,
    scratch: tl.int64,
    counters: tl.int64,
    end_tile: tl.int32,
    shape: tl.constexpr,
    tiles: tl.constexpr,
):
    """The grid is [split, KV head, tile]. Tiles count down from `end_tile`, the longest first."""
    split, kv_head = tl.program_id(0), tl.program_id(1)
    first_row = (end_tile - 1 - tl.program_id(2)) * tiles.row_count
    row_count, start_row, position, pages = load_span(span, pool_index)
    first_token = first_row // tiles.rows_per_token
    last_token = (first_row + tiles.row_count - 1) // tiles.rows_per_token
    key_start = tl.maximum(position + first_token + 1 - window, 0)
    key_end = position + tl.minimum(last_token + 1, row_count)
    origin = key_start // tiles.key_count * tiles.key_count
    split_size = tl.cdiv(key_end - origin, tiles.split_count * tiles.key_count) * tiles.key_count
    split_size = tl.maximum(split_size, tiles.min_split_size)
    split_count = tl.cdiv(key_end - origin, split_size)
    if (first_token >= row_count) | (split >= split_count):
        return

    tokens, heads, is_valid = _locate_queries(first_row, kv_head, tiles.row_count, shape, tiles)
    rows, is_valid = start_row + tokens, is_valid & (tokens < row_count)
    queries = load_heads(
        locate_heads(qkv, qkv_stride, rows, heads, shape), rows, is_valid, angles, query_norm,
        epsilon, 0, 0, shape, True, shape.has_query_norm, False,
    )  # fmt: skip
    if tiles.writes_kv:
        if split == split_count - 1:
            write_kv(
                span, pool_index, page_offset, qkv, qkv_stride, angles, key_norm, value_norm,
                epsilon, bias, tl.arange(0, tiles.warp_count), kv_head, shape,
            )  # fmt: skip
        tl.debug_barrier()
    # Scaled to at most 1, a query cannot overflow float16.
    magnitudes = get_magnitudes(queries)
    queries = (queries * (1 / magnitudes)[:, None]).to(tl.float16)
    query_scales = magnitudes * (scale * LOG2_E)

    maxima = tl.full([tiles.row_count], MIN_SCORE, tl.float32)
    sums = tl.full([tiles.row_count], 0, tl.float32)
    if shape.has_sinks:
        is_first = is_valid & (split == 0)
        maxima = tl.load(to_pointer(sinks, tl.float32) + heads, is_first, MIN_SCORE) * LOG2_E
        sums = is_first.to(tl.float32)
    if shape.removes_key_bias:
        cosine_factors, sine_factors, phase_steps = _load_key_bias(
            span, bias, frequencies, rope_scale, kv_head, shape
        )
    totals = tl.full([tiles.row_count, shape.tile_dim], 0, tl.float32)
    # At 8 bits, weights include the values' scales. For float16, they are divided by the largest.
    units = tl.full([tiles.row_count], MIN_UNIT, tl.float32)
    is_stored = tl.arange(0, shape.tile_dim) < shape.padded_dim
    part_offset = page_offset + 2 * shape.part_bytes * kv_head
    start = origin + split * split_size
    for block in range(start, tl.minimum(start + split_size, key_end), tiles.key_count):
        positions = block + tl.arange(0, tiles.key_count)
        is_cached, slots = (positions >= key_start) & (positions < key_end), positions % PAGE_TOKENS
        parts = tl.load(pages + positions // PAGE_TOKENS, is_cached, 0) + part_offset
        value_parts, mask = parts + shape.part_bytes, is_cached[:, None] & is_stored
        keys = tl.load(locate_vectors(parts, slots, shape), mask, 0.0)
        values = tl.load(locate_vectors(value_parts, slots, shape), mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys.to(tl.float16)))
        if shape.kv_bits == 8:
            scores *= tl.load(locate_scales(parts, slots, shape), is_cached, 0.0)
        if shape.removes_key_bias:
            phases = positions[:, None] * phase_steps
            biases = cosine_factors * _compute_cosines(phases)
            biases += sine_factors * _compute_cosines(phases - QUARTER_TURN)
            scores = tl.dot(queries, tl.trans(biases.to(tl.float16)), scores)
        ages = (position + tokens)[:, None] - positions
        is_visible = ages.to(tl.uint32) < window.to(tl.uint32)  # a later key's age wraps around
        scores = tl.where(is_visible, scores * query_scales[:, None], -math.inf)
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights, decays = tl.exp2(scores - new_maxima[:, None]), tl.exp2(maxima - new_maxima)
        maxima, sums = new_maxima, sums * decays + tl.sum(weights, 1)
        if shape.kv_bits == 8:
            weights *= tl.load(locate_scales(value_parts, slots, shape), is_cached, 0.0)
            decays *= units
            units = tl.maximum(tl.maximum(decays, MIN_UNIT), tl.max(weights, 1))
            weights, decays = weights * (1 / units)[:, None], decays / units
        totals = tl.dot(weights.to(tl.float16), values.to(tl.float16), totals * decays[:, None])
    if shape.kv_bits == 8:
        totals *= (units / sums)[:, None]
    else:
        totals *= (1 / sums)[:, None]

    if tiles.split_count > 1:  # noqa: SIM102 (resolved at compile time)
        if split_count > 1:
            index = tl.program_id(2) * shape.kv_head_count + kv_head
            size: tl.constexpr = tiles.split_count * tiles.partial_row_count * (shape.tile_dim + 4)
            partials = to_aligned_pointer(scratch, tl.float32) + index * size
            members = tl.arange(0, tiles.row_count)
            pointers, log_pointers = _locate_partials(partials, split, members, shape, tiles)
            tl.store(pointers, totals, (members < tiles.partial_row_count)[:, None])
            tl.store(log_pointers, maxima + tl.log2(sums), members < tiles.partial_row_count)
            tl.debug_barrier()
            counter = to_pointer(counters, tl.int32) + index
            if tl.atomic_add(counter, 1, sem="acq_rel") == split_count - 1:
                tl.store(counter, 0)
                _, reduced_heads, exists = _locate_queries(
                    first_row, kv_head, tiles.partial_row_count, shape, tiles
                )
                _store_output(
                    _reduce_splits(partials, split_count, shape, tiles), y, y_stride,
                    start_row + first_token, reduced_heads, exists, bias, kv_head, shape,
                )  # fmt: skip
            return
    _store_output(totals, y, y_stride, rows, heads, is_valid, bias, kv_head, shape)
