"""The recurrences of a Gated DeltaNet and of Mamba-2, whose B and C act as keys and queries.

A state is float32 [head, value, key]. A program keeps its tile in registers through all tokens, and
loads each token's inputs one iteration early. The tiles are [HEADS, VALUES, KEYS].
"""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.recurrence.states import load_segment
from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    # The series keeps the precision that log(1 + small) would lose.
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _load_token(inputs, rates, offsets, masks, is_valid, IS_DELTA_RULE: tl.constexpr):
    """Return a token's query, key, values, step size and beta, from the addresses of its rows."""
    query_offsets, key_offsets, value_offsets, heads, beta_offsets = offsets
    is_key, is_value, is_head = masks[0] & is_valid, masks[1] & is_valid, masks[2] & is_valid
    row, rate_row = to_aligned_pointer(inputs, tl.float32), to_pointer(rates, tl.float32)
    step_size = tl.load(rate_row + heads, is_head, 0.0)
    return (
        tl.load(row + query_offsets, is_key, 0.0),
        tl.load(row + key_offsets, is_key, 0.0),
        tl.load(row + value_offsets, is_value, 0.0),
        step_size,
        tl.load(rate_row + beta_offsets, is_head, 0.0) if IS_DELTA_RULE else step_size,
    )


@triton.jit
def scan(
    span: tl.int64,
    state_offset: tl.int64,
    start: tl.int32,
    max_count: tl.int32,
    matrices_offset: tl.int64,  # in the layer's state
    x: tl.int64,
    x_stride: tl.int64,
    step_sizes: tl.int64,  # for the delta rule, the betas are in the preceding columns
    step_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    decays: tl.int64,
    step_biases: tl.int64,
    skips: tl.int64,
    head_count: tl.int32,
    key_head_count: tl.int32,
    interleaves_heads: tl.int32,
    IS_DELTA_RULE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """For the delta rule, `x` has a row for each step of the segment: queries, keys and values.

    For Mamba-2 it has the batch's rows: values, keys and queries.
    """
    source, target, rows, count = load_segment(span, state_offset, start, max_count)
    if count > 0:
        heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
        values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :, None]
        keys, is_head = tl.arange(0, KEYS)[None, None, :], heads < head_count
        masks = is_head & (keys < KEY_DIM), is_head & (values < VALUE_DIM), is_head
        grouped_heads = heads // (head_count // key_head_count)
        key_heads = tl.where(interleaves_heads != 0, heads % key_head_count, grouped_heads)
        columns, key_columns = heads * VALUE_DIM + values, key_heads * KEY_DIM + keys
        keys_width = key_head_count * KEY_DIM
        if IS_DELTA_RULE:
            offsets = key_columns, keys_width + key_columns, 2 * keys_width + columns
        else:
            key_columns += head_count * VALUE_DIM
            offsets = keys_width + key_columns, key_columns, columns
            skip = tl.load(to_pointer(skips, tl.float32) + heads, is_head, 0.0)
        all_offsets = offsets[0], offsets[1], offsets[2], heads, heads - head_count
        decay = tl.load(to_pointer(decays, tl.float32) + heads, is_head, 0.0)
        step_bias = tl.load(to_pointer(step_biases, tl.float32) + heads, is_head, 0.0)
        elements, is_element = columns * KEY_DIM + keys, masks[0] & masks[1]
        old = to_aligned_pointer(source + matrices_offset, tl.float32) + elements
        state = tl.load(old, is_element & (source != 0), 0.0)

        row, next_row, step = tl.load(rows), tl.load(rows + 1, count > 1, 0), 0
        inputs, rates = x if IS_DELTA_RULE else x + row * x_stride, step_sizes + row * step_stride
        query, key, value, step_size, beta = _load_token(
            inputs, rates, all_offsets, masks, count > 0, IS_DELTA_RULE
        )
        while step < count:
            step += 1
            inputs = x + (step if IS_DELTA_RULE else next_row) * x_stride
            rates = step_sizes + next_row * step_stride
            following = _load_token(inputs, rates, all_offsets, masks, step < count, IS_DELTA_RULE)
            later_row = tl.load(rows + step + 1, step + 1 < count, 0)
            step_size = _softplus(step_size + step_bias)
            state *= tl.exp(decay * step_size)
            if IS_DELTA_RULE:
                query_scale = tl.rsqrt((tl.sum(query * query, 2, True) + 1e-6) * KEY_DIM)
                key_scale = tl.rsqrt(tl.sum(key * key, 2, True) + 1e-6)
                error = value - tl.sum(state * key, 2, True) * key_scale
                state += error * (tl.sigmoid(beta) * key_scale) * key
                output = tl.sum(state * query, 2, True) * query_scale
            else:
                state += value * step_size * key
                output = tl.sum(state * query, 2, True) + skip * value
            tl.store(to_pointer(y + row * y_stride, tl.float32) + columns, output, masks[1])
            query, key, value, step_size, beta = following
            row, next_row = next_row, later_row
        new = to_aligned_pointer(target + matrices_offset, tl.float32) + elements
        tl.store(new, state, is_element)
