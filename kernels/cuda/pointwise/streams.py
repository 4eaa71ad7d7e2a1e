"""Kernels for models with several residual streams. The tiles are [TOKENS, STREAMS, COLUMNS]."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_pointer


@triton.jit
def _get_indices(TOKENS: tl.constexpr, STREAMS: tl.constexpr, COLUMNS: tl.constexpr):
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    return tokens, tl.arange(0, STREAMS)[None, :, None], columns


@triton.jit
def reduce_streams(
    streams: tl.int64,
    streams_stride: tl.int64,
    token_count: tl.int32,
    stream_count: tl.int32,
    size: tl.int32,
    gates: tl.int64,
    gates_stride: tl.int64,
    floor: tl.float32,
    y: tl.int64,
    y_stride: tl.int64,
    TOKENS: tl.constexpr,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tokens, indices, columns = _get_indices(TOKENS, STREAMS, COLUMNS)
    is_token = tokens < token_count
    is_stream = is_token & (indices < stream_count)
    rows = to_pointer(streams + tokens * streams_stride, tl.float32)
    values = tl.load(rows + indices * size + columns, is_stream & (columns < size), 0.0)
    gate_rows = to_pointer(gates + tokens * gates_stride, tl.float32)
    logits = tl.load(gate_rows + indices, is_stream & (gates != 0), 0.0)
    total = tl.sum(values * tl.where(gates != 0, tl.sigmoid(logits) + floor, 1.0), 1, True)
    out = to_pointer(y + tokens * y_stride, tl.float32) + columns
    tl.store(out, total, is_token & (columns < size))


@triton.jit
def _normalize_sinkhorn(scores, is_valid, iteration_count, epsilon):
    """`scores` is [token, target, source]. Apply a softmax over the targets, then normalise."""
    scores = tl.where(is_valid, scores, float("-inf"))
    matrix = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    matrix = tl.where(is_valid, matrix / tl.sum(matrix, 1, True) + epsilon, 0.0)
    matrix = tl.where(is_valid, matrix / (tl.sum(matrix, 2, True) + epsilon), 0.0)
    while iteration_count > 1:
        matrix = tl.where(is_valid, matrix / (tl.sum(matrix, 1, True) + epsilon), 0.0)
        matrix = tl.where(is_valid, matrix / (tl.sum(matrix, 2, True) + epsilon), 0.0)
        iteration_count -= 1
    return matrix


@triton.jit
def add_to_streams(
    streams: tl.int64,
    streams_stride: tl.int64,
    token_count: tl.int32,
    stream_count: tl.int32,
    size: tl.int32,
    x: tl.int64,
    x_stride: tl.int64,
    gates: tl.int64,
    gates_stride: tl.int64,
    iteration_count: tl.int32,  # of Sinkhorn, or 0 if the streams are not mixed
    epsilon: tl.float32,
    TOKENS: tl.constexpr,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tokens, indices, columns = _get_indices(TOKENS, STREAMS, COLUMNS)
    is_token = tokens < token_count
    is_stream, is_column = is_token & (indices < stream_count), is_token & (columns < size)
    rows = to_pointer(streams + tokens * streams_stride, tl.float32) + columns
    gate_rows = to_pointer(gates + tokens * gates_stride, tl.float32)
    added = tl.load(to_pointer(x + tokens * x_stride, tl.float32) + columns, is_column, 0.0)
    total = 2 * tl.sigmoid(tl.load(gate_rows + indices, is_stream, 0.0)) * added
    if iteration_count > 0:
        sources = tl.arange(0, STREAMS)[None, None, :]
        is_valid = is_stream & (sources < stream_count)
        scores = tl.load(gate_rows + (sources + 1) * stream_count + indices, is_valid, 0.0)
        matrix = _normalize_sinkhorn(scores, is_valid, iteration_count, epsilon)
        for source in tl.static_range(STREAMS):
            weights = tl.sum(tl.where(sources == source, matrix, 0.0), 2, True)
            total += weights * tl.load(rows + source * size, is_column & (source < stream_count), 0)
    else:
        total += tl.load(rows + indices * size, is_stream & is_column, 0.0)
    tl.debug_barrier()  # other threads read the streams that this one overwrites
    tl.store(rows + indices * size, total, is_stream & is_column)


@triton.jit
def gate_by_similarity(
    streams: tl.int64,
    streams_stride: tl.int64,
    token_count: tl.int32,
    stream_count: tl.int32,
    size: tl.int32,
    keys: tl.int64,
    values: tl.int64,
    key_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    TOKENS: tl.constexpr,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """COLUMNS covers a whole stream."""
    tokens, indices, columns = _get_indices(TOKENS, STREAMS, COLUMNS)
    is_column = (tokens < token_count) & (columns < size)
    offsets, mask = indices * size + columns, is_column & (indices < stream_count)
    query = tl.load(to_pointer(streams + tokens * streams_stride, tl.float32) + offsets, mask, 0.0)
    key = tl.load(to_pointer(keys + tokens * key_stride, tl.float32) + offsets, mask, 0.0)
    value = tl.load(to_pointer(values + tokens * key_stride, tl.float32) + columns, is_column, 0.0)
    score = tl.sum(query * key, 2, True) / tl.sqrt(size.to(tl.float32))
    root = tl.sqrt(tl.abs(score))
    gated = tl.sigmoid(tl.where(score < 0, -root, root)) * value
    tl.store(to_pointer(y + tokens * y_stride, tl.float32) + offsets, gated, mask)
