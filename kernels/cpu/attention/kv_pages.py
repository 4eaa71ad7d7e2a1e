"""Applying the heads' norms and RoPE, and writing keys and values to their pages.

In a page, a head has its keys as [dimension, token] and then its values as [token, dimension], so
both of attention's matmuls run along vectors and need no sum across lanes. At 8 bits, each of the
two is followed by a float32 scale for each token, and large biases are removed.
"""

import math
from collections.abc import Callable

from llvmlite import ir
from numba import float32

from flashstream.kernels.cpu.attention.kv_biases import remove_biases
from flashstream.kernels.cpu.attention.records import create_loader, get_pages, load_span
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import F32, FLOATS, I32, Value
from flashstream.kernels.cpu.pointwise import normalize
from flashstream.kernels.cpu.runtime.abi import KV_STORE_TASK_TOKENS
from flashstream.kernels.ops import AttentionParams
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import LANES

FLOAT16_OVERFLOW = 65520.0  # the smallest value that float16 rounds to infinity

load_attention_params = create_loader(AttentionParams)


def load_cached(bits: int, address: Value, lanes: int) -> Value:
    if bits == 8:
        return v.load(ir.VectorType(v.I8, lanes), address).cast("sitofp", F32)
    return v.load_float16(address, lanes)


@v.vectorised
def _apply_rope(head: Value, angles: Value, pair_count: Value) -> None:
    for index in v.loop(pair_count, LANES):
        low, high = head + index * 4, head + (index + pair_count) * 4
        a, b = v.load(FLOATS, low), v.load(FLOATS, high)
        cos, sin = (v.load(FLOATS, angles + column * 4) for column in (index, index + pair_count))
        for address, rotated in ((low, a * cos - b * sin), (high, b * cos + a * sin)):
            v.store_masked(address, rotated, pair_count - index)


@v.kernel_helper
def _normalize_head(params: AttentionParams, head: int, weight: int) -> None:
    if weight:
        normalize(head, float32(0), weight, params.head_dim, params.norm_epsilon, head)


def narrow_to_float16(values: Value) -> Value:
    # An overflow becomes NaN, which reaches the logits. An infinite key might only get no weight.
    return v.select(v.absolute(values) < FLOAT16_OVERFLOW, values, math.nan).cast("fptrunc", v.F16)


def _create_encoder(bits: int, x: Value, size: Value, scale: Value) -> Callable[[Value], Value]:
    """Return a function that encodes LANES floats of `x` from an index. 8 bits write `scale`."""

    def load(index: Value) -> Value:
        return v.mask_lanes(v.load(FLOATS, x + index * 4), size - index)

    if bits == 16:
        return lambda index: narrow_to_float16(load(index))
    magnitudes = v.Variable(v.constant(FLOATS, 1e-30).view(I32))  # as integers, NaN is the largest
    for index in v.loop(size, LANES):
        magnitudes.set(v.maximum(magnitudes.get(), v.absolute(load(index)).view(I32)))
    largest = v.reduce_lanes([magnitudes.get()], v.maximum)[0].view(F32)
    v.store(scale, largest / 127)
    inverse = largest.coerce(127) / largest
    return lambda i: v.round_to_nearest(load(i) * inverse).cast("fptosi", I32).cast("trunc", v.I8)


def create_store_kernel(bits: int) -> Callable[..., None]:
    item_bytes, scale_bytes = bits // 8, 4 * (bits == 8)

    @v.vectorised
    def store_token(key: Value, value: Value, head_dim: Value, page: Value, slot: Value) -> None:
        padded_dim = (head_dim + (LANES - 1)) // LANES * LANES
        scale = page + padded_dim * PAGE_TOKENS + slot * 4
        values_offset = (padded_dim * item_bytes + scale_bytes) * PAGE_TOKENS
        encode = _create_encoder(bits, key, head_dim, scale)
        for index in v.loop(head_dim, LANES):
            codes = encode(index)
            for lane in range(LANES):
                v.store(page + ((index + lane) * PAGE_TOKENS + slot) * item_bytes, codes[lane])
        encode = _create_encoder(bits, value, head_dim, scale + values_offset)
        for index in v.loop(head_dim, LANES):
            v.store(page + values_offset + (slot * padded_dim + index) * item_bytes, encode(index))

    def store_kv(
        task: int, scratch: int, slot: int, record: int, qkv: v.Strided, angles: int
    ) -> None:
        """For one KV head and some tokens: transform its heads, and cache key and value."""
        span, params = load_span(slot), load_attention_params(record)
        head_dim, pair_count = params.head_dim, params.rotary_dim // 2
        kv_head, group_size = task % params.kv_head_count, params.head_count // params.kv_head_count
        padded_dim = (head_dim + LANES - 1) // LANES * LANES
        half_bytes = PAGE_TOKENS * (padded_dim * item_bytes + scale_bytes)
        pages = v.as_int_pointer(get_pages(span, params.pool_index))
        start = task // params.kv_head_count * KV_STORE_TASK_TOKENS
        for token in range(start, min(start + KV_STORE_TASK_TOKENS, span.row_count)):
            row, position = span.start_row + token, span.position + token
            heads, row_angles = v.get_row(qkv, row), angles + row * params.rotary_dim * 4
            for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                _normalize_head(params, heads + head * head_dim * 4, params.query_norm)
                _apply_rope(heads + head * head_dim * 4, row_angles, pair_count)
            if not params.writes_kv:
                continue
            key = heads + (params.head_count + kv_head) * head_dim * 4
            value = key + params.kv_head_count * head_dim * 4
            _normalize_head(params, key, params.key_norm)
            _normalize_head(params, value, params.value_norm)
            if scale_bytes:
                remove_biases(params, kv_head, key, value)
            _apply_rope(key, row_angles, pair_count)
            page = pages[position // PAGE_TOKENS] + params.page_offset + 2 * kv_head * half_bytes
            store_token(key, value, head_dim, page, position % PAGE_TOKENS)

    return store_kv
