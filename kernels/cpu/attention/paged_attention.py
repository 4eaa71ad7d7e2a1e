"""Causal attention over a paged KV cache. `kv_pages.py` describes a page.

Keys are processed a block at a time, with a running softmax, so all of a task's queries use a block
while it is in the CPU's cache. Blocks begin at fixed positions, so no query's result depends on the
other queries in its task.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from numba import float32

from flashstream.kernels.cpu.attention import kv_biases, tiles
from flashstream.kernels.cpu.attention.kv_pages import load_attention_params
from flashstream.kernels.cpu.attention.records import get_pages, load_span
from flashstream.kernels.cpu.attention.tiles import ACCUMULATOR, SCORE_BYTES, BlockValues, PageKeys
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import Strided, as_float_pointer, as_int_pointer
from flashstream.kernels.cpu.runtime.abi import KEY_BLOCK, QUERY_TILE
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import LANES

MIN_SCORE = -1e30  # finite, so that it can be subtracted from itself


class _Split(NamedTuple):
    min_tasks: int  # for each KV head
    max_queries: int  # in a task


class _KvHead(NamedTuple):
    """One KV head, in the pages of one sequence."""

    pages: int
    keys_offset: int  # in each page
    values_offset: int
    head_dim: int
    padded_dim: int  # `head_dim`, rounded up to whole vectors
    window: int
    scale: float
    removed_bias: tuple[int, ...]  # for `kv_biases.add_scores`; its last field is 0 if none


@v.kernel_helper
def begin_query(state: int, nbytes: int, sinks: int, head: int) -> None:
    """Initialise a query's running softmax. A sink is the score of a key that has no value."""
    fields = as_float_pointer(state)
    for index in range(nbytes // 4):
        fields[index] = 0
    fields[tiles.MAX_SCORE // 4] = as_float_pointer(sinks)[head] if sinks else MIN_SCORE
    fields[tiles.WEIGHT_SUM // 4] = 1 if sinks else 0


@v.kernel_helper
def mask_scores(scores: int, length: int, visible_end: int, window: int) -> None:
    for index in range(min(visible_end - window, length) if window else 0):
        as_float_pointer(scores)[index] = -math.inf
    for index in range(max(visible_end, 0), length):
        as_float_pointer(scores)[index] = -math.inf


@v.kernel_helper
def end_query(state: int, size: int, value_bias: int, y: int) -> None:
    inverse = float32(1) / as_float_pointer(state + tiles.WEIGHT_SUM)[0]
    for index in range(size):
        as_float_pointer(y)[index] = as_float_pointer(state + ACCUMULATOR)[index] * inverse
    for index in range(size if value_bias else 0):
        as_float_pointer(y)[index] += as_float_pointer(value_bias)[index]


def create_attention_kernel(bits: int, target: Target) -> Callable[..., None]:
    item_bytes, scale_bytes, loops = bits // 8, 4 * (bits == 8), tiles.AttentionTiles(bits, target)
    compute_scores = v.specialise_by_count(loops.emit_scores, QUERY_TILE)
    sum_values = v.specialise_by_count(loops.emit_weighted_sum, QUERY_TILE)
    softmax = v.vectorised(loops.emit_softmax)
    scale_weights = v.vectorised(loops.emit_weight_scaling)

    @v.kernel_helper
    def score_pages(
        head: _KvHead, pages: range, count: int, queries: int, is_cold: bool, out: int
    ) -> None:
        """Score `count` queries. If the block `is_cold`, also prefetch its values."""
        table, scales = as_int_pointer(head.pages), head.padded_dim * PAGE_TOKENS
        for page in pages:
            keys = table[page] + head.keys_offset
            next_keys = table[min(page + 1, pages.stop - 1)] + head.keys_offset
            values = table[page] + head.values_offset if is_cold else keys
            page_keys = PageKeys(keys, head.head_dim, scales, next_keys, values)
            compute_scores(count, queries, page_keys, out)
            if scale_bytes and head.removed_bias[-1]:
                kv_biases.add_scores(count, queries, head.removed_bias, page, out, SCORE_BYTES)
            out += PAGE_TOKENS * 4

    @v.kernel_helper
    def weigh_scores(head: _KvHead, pages: range, position: int, scores: int, state: int) -> None:
        """Convert the `scores` of the query at `position` to the weights of the values."""
        length = (pages.stop - pages.start) * PAGE_TOKENS
        mask_scores(scores, length, position + 1 - pages.start * PAGE_TOKENS, head.window)
        softmax(scores, length, head.scale, state, head.padded_dim)
        for page in range(pages.start, pages.stop if scale_bytes else 0):
            values = as_int_pointer(head.pages)[page] + head.values_offset
            weights = scores + (page - pages.start) * PAGE_TOKENS * 4
            scale_weights(weights, values + head.padded_dim * PAGE_TOKENS)

    def attend(
        task: int, scratch: int, slot: int, record: int, qkv: Strided, y: Strided, split: _Split
    ) -> None:
        """Attend for some of the queries of one KV head. They are numbered token by token."""
        span, params = load_span(slot), load_attention_params(record)
        head_dim, window = params.head_dim, params.window
        kv_head, group_size = task % params.kv_head_count, params.head_count // params.kv_head_count
        query_count = span.row_count * group_size
        task_queries = min((query_count - 1) // split.min_tasks + 1, split.max_queries)
        # The longest tasks come first.
        start = ((query_count - 1) // task_queries - task // params.kv_head_count) * task_queries
        if start < 0:
            return
        count = min(task_queries, query_count - start)

        padded_dim = (head_dim + LANES - 1) // LANES * LANES
        scores, state_bytes = scratch, ACCUMULATOR + 4 * padded_dim
        states = scores + QUERY_TILE * SCORE_BYTES
        queries = states + count * state_bytes
        key_bias, value_bias = kv_biases.get_bias_addresses(params, kv_head)
        pair_count, pair_list, list_length = params.rotary_dim // 2, queries + 8 * count, 0
        if scale_bytes and key_bias:
            list_length = kv_biases.list_large_pairs(key_bias, pair_count, pair_list)
        angles = params.bias_angles + 16 * span.uses_long_rope
        removed = angles, pair_count, key_bias, pair_list, list_length
        half_bytes = PAGE_TOKENS * (padded_dim * item_bytes + scale_bytes)
        keys = params.page_offset + 2 * kv_head * half_bytes
        pages, values = get_pages(span, params.pool_index), keys + half_bytes
        head = _KvHead(pages, keys, values, head_dim, padded_dim, window, params.scale, removed)

        for query in range(count):
            row = span.start_row + (start + query) // group_size
            query_head = kv_head * group_size + (start + query) % group_size
            as_int_pointer(queries)[query] = v.get_row(qkv, row) + query_head * head_dim * 4
            begin_query(states + query * state_bytes, state_bytes, params.sinks, query_head)

        origin = span.position * group_size + start  # (origin + query) // group_size is a position
        key_start = max(origin // group_size + 1 - window, 0) if window else 0
        key_end = (origin + count - 1) // group_size + 1
        for block in range(key_start // KEY_BLOCK * KEY_BLOCK, key_end, KEY_BLOCK):
            for tile in range(0, count, QUERY_TILE):
                tile_size = min(QUERY_TILE, count - tile)
                end = min((origin + tile + tile_size - 1) // group_size + 1, block + KEY_BLOCK)
                low, high = max(block, key_start) // PAGE_TOKENS, (end - 1) // PAGE_TOKENS + 1
                if high <= low:
                    continue
                page_range = range(low, high)
                score_pages(head, page_range, tile_size, queries + 8 * tile, tile == 0, scores)
                for query in range(tile, tile + tile_size):
                    offset, state = (query - tile) * SCORE_BYTES, states + query * state_bytes
                    position = (origin + query) // group_size
                    weigh_scores(head, page_range, position, scores + offset, state)
                # The last tile prefetches the next keys, if there is a whole block of them.
                prefetches_keys = tile + tile_size == count and block + 2 * KEY_BLOCK <= key_end
                table, token_count = pages + 8 * low, end - low * PAGE_TOKENS
                ahead = (pages + 8 * high, keys) if prefetches_keys else (table, values)
                cached = BlockValues(table, values, token_count, padded_dim, ahead[0], ahead[1])
                sum_values(tile_size, scores, cached, states + tile * state_bytes)

        for query in range(count):
            row = span.start_row + (start + query) // group_size
            query_head = kv_head * group_size + (start + query) % group_size
            out = v.get_row(y, row) + query_head * head_dim * 4
            end_query(states + query * state_bytes, head_dim, value_bias, out)

    return attend
