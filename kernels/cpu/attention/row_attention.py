"""Attention over cached rows, and selecting the groups of rows that a query attends to.

A task serves one token, whose heads all attend to the same rows. It lists their addresses a block
at a time, so they need not be contiguous.
"""

import math
from collections.abc import Callable

from numba import float32

from flashstream.kernels.cpu.attention.cached_rows import get_row_address, load_paged_rows
from flashstream.kernels.cpu.attention.paged_attention import begin_query, end_query, mask_scores
from flashstream.kernels.cpu.attention.records import create_loader, load_span
from flashstream.kernels.cpu.attention.tiles import ACCUMULATOR, SCORE_BYTES, AttentionTiles
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import I64, Value, as_float_pointer, as_int_pointer
from flashstream.kernels.cpu.runtime.abi import CACHE_LINE_BYTES, QUERY_TILE
from flashstream.kernels.optional_ops import RowAttentionParams
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import LANES, round_up

BLOCK_ROWS = 64  # they stay in the L2 cache while all of a task's queries use them
MAX_TILE_KEYS = 4  # that share each load of a query
# Scratch memory begins with a block's addresses, padded for the last tile and for its prefetches.
SCORES_OFFSET = round_up(8 * (BLOCK_ROWS + 2 * MAX_TILE_KEYS), CACHE_LINE_BYTES)
STATES_OFFSET = SCORES_OFFSET + QUERY_TILE * SCORE_BYTES

_load_params = create_loader(RowAttentionParams)


class RowTiles(AttentionTiles):
    """Emits the inner loops for `rows`: the address of a list of row addresses, and its length."""

    def emit_row_scores(
        self, count: int, queries: Value, size: Value, rows: tuple[Value, Value], out: Value
    ) -> None:
        """Score `count` contiguous `queries` of `size` floats."""
        (addresses, row_count), registers = rows, self.target.accumulator_count // count
        key_count = min(1 << registers.bit_length() - 1, MAX_TILE_KEYS)
        for row in v.loop(row_count, key_count):
            keys = [v.load(I64, addresses + 8 * (row + key)) for key in range(2 * key_count)]
            zeros = v.constant(self.floats, 0)
            sums = [[v.Variable(zeros) for _ in range(key_count)] for _ in range(count)]
            for index in v.loop(size, LANES):
                for key in keys[key_count:]:
                    v.prefetch(key + index * 2)
                for column in (index + lane for lane in range(0, LANES, self.lanes)):
                    parts = [v.load_float16(k + column * 2, self.lanes) for k in keys[:key_count]]
                    for query, totals in enumerate(sums):
                        factors = v.load(self.floats, queries + (size * query + column) * 4)
                        for total, part in zip(totals, parts, strict=True):
                            total.set(self.target.pin_value(v.fma(part, factors, total.get())))
            for query, totals in enumerate(sums):
                scores = v.reduce_lanes([total.get() for total in totals])
                v.store(out + query * SCORE_BYTES + row * 4, scores)

    def emit_row_weighted_sum(
        self, count: int, weights: Value, values: tuple[Value, ...], states: Value
    ) -> None:
        """`values` has the `rows`, the offset of a value in each row, and its size in floats."""
        addresses, row_count, offset, value_dim = values
        for column, sums in self._iterate_accumulators(count, states, value_dim):
            for row in v.loop(row_count):
                cached = v.load(I64, addresses + 8 * row) + offset + column * 2
                factors = [weights + query * SCORE_BYTES + row * 4 for query in range(count)]
                self._accumulate_products(sums, cached, factors)


@v.kernel_helper
def _pad_addresses(addresses: int, count: int) -> None:
    for index in range(count, count + 2 * MAX_TILE_KEYS):
        as_int_pointer(addresses)[index] = as_int_pointer(addresses)[count - 1]


@v.kernel_helper
def _copy_floats(source: int, count: int, target: int) -> None:
    for index in range(count):
        as_float_pointer(target)[index] = as_float_pointer(source)[index]


def create_attention_kernel(target: Target) -> Callable[..., None]:
    tiles = RowTiles(16, target)
    compute_scores = v.specialise_by_count(tiles.emit_row_scores, QUERY_TILE)
    sum_values = v.specialise_by_count(tiles.emit_row_weighted_sum, QUERY_TILE)
    softmax = v.vectorised(tiles.emit_softmax)

    def attend_rows(
        task: int,
        scratch: int,
        slot: int,
        record: int,
        recent_cache: int,
        grouped_cache: int,
        x: v.Strided,
        extra: v.Strided,
        group_indices: v.Strided,  # or zeros
        y: v.Strided,
        key_dim: int,
        extra_dim: int,
        task_heads: int,
    ) -> None:
        span, params = load_span(slot), _load_params(record)
        value_dim, kv_head_count = params.value_dim, params.kv_head_count
        group_size = params.head_count // kv_head_count
        splits = (group_size + task_heads - 1) // task_heads
        token, kv_head = task // (splits * kv_head_count), task // splits % kv_head_count
        row, first_head = span.start_row + token, kv_head * group_size + task % splits * task_heads
        count = min(task_heads, (kv_head + 1) * group_size - first_head)

        scores, states = scratch + SCORES_OFFSET, scratch + STATES_OFFSET
        state_bytes, base_dim = ACCUMULATOR + 4 * value_dim, key_dim - extra_dim
        queries = states + count * state_bytes
        for query in range(count):
            head, copy = first_head + query, queries + 4 * key_dim * query
            _copy_floats(v.get_row(x, row) + 4 * head * base_dim, base_dim, copy)
            source = v.get_row(extra, row) + 4 * head * extra_dim
            _copy_floats(source, extra_dim, copy + 4 * base_dim)
            begin_query(states + query * state_bytes, state_bytes, params.sinks, head)

        recent, grouped = load_paged_rows(span, recent_cache), load_paged_rows(span, grouped_cache)
        length, group_tokens = span.position + token + 1, params.group_tokens
        group_count = length // group_tokens if group_tokens else 0
        oldest = max(length - params.window, 0) if params.window else 0
        if params.only_ungrouped:
            oldest = group_count * group_tokens
        group_rows = group_tokens // grouped.tokens_per_row
        selected_count = min(group_count, params.top_k) if group_indices.address else group_count
        grouped_end = selected_count * group_rows

        for block in range(0, grouped_end + length - oldest, BLOCK_ROWS):
            row_count = min(BLOCK_ROWS, grouped_end + length - oldest - block)
            for index in range(block, block + row_count):
                if index >= grouped_end:
                    address = get_row_address(recent, oldest + index - grouped_end)
                elif group_indices.address:
                    groups = v.as_int32_pointer(v.get_row(group_indices, row))
                    first_row = groups[index // group_rows] * group_rows
                    address = get_row_address(grouped, first_row + index % group_rows)
                else:
                    address = get_row_address(grouped, index)
                as_int_pointer(scratch)[index - block] = address + 2 * kv_head * key_dim
            _pad_addresses(scratch, row_count)
            padded_count = (row_count + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
            rows = scratch, row_count
            values = scratch, row_count, 2 * params.value_offset, value_dim
            for tile in range(0, count, QUERY_TILE):
                tile_size, state = min(QUERY_TILE, count - tile), states + tile * state_bytes
                compute_scores(tile_size, queries + 4 * key_dim * tile, key_dim, rows, scores)
                for query in range(tile_size):
                    weights, offset = scores + query * SCORE_BYTES, query * state_bytes
                    mask_scores(weights, padded_count, row_count, 0)
                    softmax(weights, padded_count, params.scale, state + offset, value_dim)
                sum_values(tile_size, scores, values, state)

        for query in range(count):
            out = v.get_row(y, row) + 4 * (first_head + query) * value_dim
            end_query(states + query * state_bytes, value_dim, 0, out)

    return attend_rows


@v.kernel_helper
def _replace_lowest(heap: int, indices: int, size: int, score: float, group: int) -> None:
    """Replace the root of a min-heap of scores, whose groups are in `indices`."""
    scores, groups, node = as_float_pointer(heap), v.as_int32_pointer(indices), 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        child += child + 1 < size and scores[child + 1] < scores[child]
        if scores[child] >= score:
            break
        scores[node], groups[node], node = scores[child], groups[child], child
    scores[node], groups[node] = score, group


@v.vectorised
def _add_weighted_relu(totals: Value, scores: Value, weight: Value) -> None:
    for offset in range(0, 4 * BLOCK_ROWS, v.REGISTER_BYTES):
        positive = v.clamp_min(v.load(v.FLOATS, scores + offset), 0)
        v.store(totals + offset, v.fma(positive, weight, v.load(v.FLOATS, totals + offset)))


def create_selection_kernel(target: Target) -> Callable[..., None]:
    compute_scores = v.specialise_by_count(RowTiles(16, target).emit_row_scores, QUERY_TILE)

    def select_groups(
        task: int,
        scratch: int,
        slot: int,
        cache: int,
        x: v.Strided,
        head_count: int,
        weights: v.Strided,  # or zeros
        y: v.Strided,
        top_k: int,
    ) -> None:
        span = load_span(slot)
        keys, row = load_paged_rows(span, cache), span.start_row + task
        group_count, out = (span.position + task + 1) // keys.tokens_per_row, v.get_row(y, row)
        scores, totals = scratch + SCORES_OFFSET, scratch + STATES_OFFSET
        heap, factors = totals + 4 * BLOCK_ROWS, as_float_pointer(v.get_row(weights, row))
        for group in range(min(group_count, top_k)):
            v.as_int32_pointer(out)[group], as_float_pointer(heap)[group] = group, -math.inf
        for block in range(0, group_count if group_count > top_k else 0, BLOCK_ROWS):
            count, addresses = min(BLOCK_ROWS, group_count - block), as_int_pointer(scratch)
            for index in range(BLOCK_ROWS):
                addresses[index] = get_row_address(keys, block + min(index, count - 1))
                as_float_pointer(totals)[index] = 0
            _pad_addresses(scratch, BLOCK_ROWS)
            for tile in range(0, head_count, QUERY_TILE):
                tile_size = min(QUERY_TILE, head_count - tile)
                queries = v.get_row(x, row) + 4 * keys.width * tile
                compute_scores(tile_size, queries, keys.width, (scratch, BLOCK_ROWS), scores)
                for head in range(tile_size):
                    weight = factors[tile + head] if weights.address else float32(1)
                    _add_weighted_relu(totals, scores + head * SCORE_BYTES, weight)
            for index in range(count):
                total = as_float_pointer(totals)[index]
                if total > as_float_pointer(heap)[0]:
                    _replace_lowest(heap, out, top_k, total, block + index)

    return select_groups
