"""Removing biases from an 8-bit KV cache, and adding their contribution back.

Attention weights sum to 1, so a value's bias is added to the output. The bias of a key's unrotated
dimensions adds a constant to all of a query's scores, and is dropped. That of a rotated pair
depends on the position, and is recomputed for each page.
"""

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import F32, FLOATS, I64, Value, as_float_pointer
from flashstream.kernels.cpu.runtime.abi import QUERY_TILE
from flashstream.kernels.ops import AttentionParams
from flashstream.store.buffers import PAGE_TOKENS

MIN_REMOVED_BIAS = 0.5  # a smaller one is small beside the key, and not worth recomputing


@v.kernel_helper
def get_bias_addresses(params: AttentionParams, kv_head: int) -> tuple[int, int]:
    """Return the addresses of the key and value biases of `kv_head`; 0 for one that is cached."""
    key_bias = params.qkv_bias + 4 * (params.head_count + kv_head) * params.head_dim
    value_bias = key_bias + 4 * params.kv_head_count * params.head_dim
    return key_bias * params.removes_key_bias, value_bias * params.removes_value_bias


@v.kernel_helper
def _is_large(key_bias: int, pair: int, pair_count: int) -> bool:
    biases = as_float_pointer(key_bias)
    return max(abs(biases[pair]), abs(biases[pair + pair_count])) > MIN_REMOVED_BIAS


@v.kernel_helper
def remove_biases(params: AttentionParams, kv_head: int, key: int, value: int) -> None:
    """Subtract the biases of `kv_head` from its `key`, before RoPE, and from its `value`."""
    key_bias, value_bias = get_bias_addresses(params, kv_head)
    keys, biases = as_float_pointer(key), as_float_pointer(key_bias)
    if key_bias:
        pair_count = params.rotary_dim // 2
        for pair in range(pair_count):
            if _is_large(key_bias, pair, pair_count):
                keys[pair] -= biases[pair]
                keys[pair + pair_count] -= biases[pair + pair_count]
        for index in range(2 * pair_count, params.head_dim):
            keys[index] -= biases[index]
    for index in range(params.head_dim if value_bias else 0):
        as_float_pointer(value)[index] -= as_float_pointer(value_bias)[index]


@v.kernel_helper
def list_large_pairs(key_bias: int, pair_count: int, pair_list: int) -> int:
    """Write to `pair_list` the pairs whose bias `remove_biases` subtracts; return their count."""
    count = 0
    for pair in range(pair_count):
        if _is_large(key_bias, pair, pair_count):
            v.as_int_pointer(pair_list)[count] = pair
            count += 1
    return count


def _emit_scores(
    count: int, queries: Value, removed: tuple[Value, ...], page: Value, out: Value, stride: Value
) -> None:
    """Add to a page's scores the dot products of `count` queries with the `removed` key bias."""
    angles, pair_count, key_bias, pair_list, list_length = removed
    slot_angles, page_angles = v.load(I64, angles), v.load(I64, angles + 8) + page * pair_count * 8
    starts = [v.load(I64, queries + 8 * query) for query in range(count)]
    parts = range(0, PAGE_TOKENS * 4, v.REGISTER_BYTES)
    scores = {(row, part): out + stride * row + part for row in range(count) for part in parts}
    sums = {index: v.Variable(v.load(FLOATS, address)) for index, address in scores.items()}
    for index in v.loop(list_length):
        low_offset = v.load(I64, pair_list + index * 8) * 4
        offsets = (low_offset, low_offset + pair_count * 4)
        a, b = (v.load(F32, key_bias + offset) for offset in offsets)
        cos, sin = (v.load(F32, page_angles + offset) for offset in offsets)
        low, high = a * cos - b * sin, b * cos + a * sin  # at the page's first token
        for part in parts:
            cos, sin = (v.load(FLOATS, slot_angles + o * PAGE_TOKENS + part) for o in offsets)
            key = v.fma(cos, low, sin * (high * -1.0)), v.fma(cos, high, sin * low)
            for query, start in enumerate(starts):
                total = sums[query, part]
                for half, offset in zip(key, offsets, strict=True):
                    total.set(v.fma(half, v.load(F32, start + offset), total.get()))
    for address, total in zip(scores.values(), sums.values(), strict=True):
        v.store(address, total.get())


add_scores = v.specialise_by_count(_emit_scores, QUERY_TILE)
