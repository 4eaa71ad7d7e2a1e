"""The GPU's attention over cached rows."""

from functools import cache
from typing import NamedTuple

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.cuda.weights import get_address
from flashstream.kernels.optional_ops import PoolingParams, RopeParams, RowAttentionJob, RowCache
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div
from flashstream.store.vram_buffers import MIN_SCRATCH_BYTES

MIN_DOT_SIZE = 16  # of each dimension of a tensor core's operands
MAX_SPLITS = 16  # of a token's rows or groups
MAX_GRID_TOKENS = 65535  # CUDA's limit on the second dimension of a grid


def _locate(tensor: Tensor | None) -> tuple[int, int]:
    return (tensor.address, tensor.stride) if tensor else (0, 0)


def _pad_for_dot(size: int) -> int:
    return max(round_up_to_power_of_two(size), MIN_DOT_SIZE)


def _has_tensor_cores(properties: DeviceProperties) -> bool:
    """Triton does not use those of sm_75. Its operands are then float32, and need small tiles."""
    return properties.capability >= 80


class AttentionShape(NamedTuple):
    head_count: int
    kv_head_count: int
    base_dim: int
    extra_dim: int
    value_dim: int
    value_offset: int


class AttentionLaunches(NamedTuple):
    attend: Kernel
    merge: Kernel
    tile_count: int  # of a token's heads
    split_count: int
    token_bytes: int  # of a token's partial outputs


@cache
def plan_attention(
    properties: DeviceProperties, shape: AttentionShape, is_decode: bool
) -> AttentionLaunches:
    """The split count depends on neither the pass nor the budget, so a token's bits do not."""
    head_count, kv_head_count, base_dim, extra_dim, value_dim, value_offset = shape
    group_size, heads = head_count // kv_head_count, MIN_DOT_SIZE
    rows, max_dims = (32, 128) if _has_tensor_cores(properties) else (16, 16)
    base_dims, extra_dims = (min(_pad_for_dot(dim), max_dims) for dim in (base_dim, extra_dim))
    value_dims = _pad_for_dot(value_dim)
    values = {"VALUE_DIM": value_dim, "VALUE_DIMS": value_dims}
    attend = get_kernel(
        "rows.attention:attend_rows",
        8 if value_dims > 128 else 4,
        1,
        BASE_DIM=base_dim,
        BASE_DIMS=base_dims,
        EXTRA_DIM=extra_dim,
        EXTRA_DIMS=extra_dims,
        VALUE_OFFSET=value_offset,
        HEADS=heads,
        ROWS=rows,
        **values,
    )
    merge = get_kernel("rows.attention:merge_splits", 4, 1, SPLITS=MAX_SPLITS, **values)
    tile_count = kv_head_count * ceil_div(group_size, heads)
    split_bytes = 4 * head_count * (value_dim + 4)
    max_splits = min(MAX_SPLITS, MIN_SCRATCH_BYTES // split_bytes) if is_decode else 1
    split_count = min(ceil_div(properties.multiprocessor_count, tile_count), max_splits)
    return AttentionLaunches(attend, merge, tile_count, split_count, split_count * split_bytes)


class CudaRowOps(CudaLauncher):
    def _launch_tiles(
        self,
        name: str,
        shape: tuple[int, int],
        *arguments: int,
        columns: int = 512,
        **constants: int,
    ) -> None:
        """Launch a kernel whose tiles cover `shape`: tokens and columns."""
        tokens = 1
        if self._context.properties.is_interpreted:
            tokens, columns = 32, min(columns, round_up_to_power_of_two(shape[1]))
        kernel = get_kernel(f"rows.cached_rows:{name}", TOKENS=tokens, COLUMNS=columns, **constants)
        self._launch(kernel, (ceil_div(shape[0], tokens), ceil_div(shape[1], columns)), *arguments)

    def apply_rope(self, params: RopeParams, x: Tensor, angles: int) -> None:
        shape = x.row_count, params.head_count * params.rotary_dim // 2
        self._launch_tiles(
            "rotate_rows", shape, *_locate(x), x.row_count, angles, *map(int, params)
        )

    def store_rows(self, cache: RowCache, x: Tensor, span: SpanSlot) -> None:
        shape = span.max_row_count, cache.width
        self._launch_tiles("store_rows", shape, span.address, *cache, *_locate(x))

    def pool_rows(self, params: PoolingParams, inputs: RowCache, span: SpanSlot, y: Tensor) -> None:
        group_size, overlapped, biases = params
        members = round_up_to_power_of_two(group_size * (1 + overlapped))
        gates = get_address(biases), biases.layout.vector_bytes if biases else 0
        arguments = span.address, *inputs[:3], *_locate(y), y.width, group_size, int(overlapped)
        shape, columns = (span.max_row_count, y.width), max(1024 // members, 16)
        self._launch_tiles("pool_rows", shape, *arguments, *gates, columns=columns, MEMBERS=members)

    def select_groups(
        self, keys: RowCache, queries: Tensor, weights: Tensor | None, span: SpanSlot, y: Tensor
    ) -> None:
        properties, scratch = self._context.properties, self._context.scratch
        head_count, top_k = queries.width // keys.width, y.width
        groups = 128 if _has_tensor_cores(properties) else 16
        capacity = 2 * max(round_up_to_power_of_two(top_k), groups)
        digit_bits = 8 if properties.is_interpreted else 2
        tiles = {"GROUPS": groups, "CAPACITY": capacity, "DIGIT_BITS": digit_bits}
        sizes = {"DIMS": _pad_for_dot(keys.width), "HEADS": _pad_for_dot(head_count)}
        score = get_kernel(
            "rows.selection:score_groups", 8, 1, KEY_DIM=keys.width, **sizes, **tiles
        )
        merge = get_kernel("rows.selection:merge_candidates", 8, 1, **tiles)
        buffer_count = len(scratch) // (8 * capacity)
        split_count = ceil_div(properties.multiprocessor_count, span.max_row_count)
        split_count = min(split_count, MAX_SPLITS, buffer_count)
        inputs = keys.pool_index, keys.page_offset, *_locate(queries), *_locate(weights), head_count
        for start in range(0, span.max_row_count, max_tokens := buffer_count // split_count):
            token_count = min(span.max_row_count - start, max_tokens)
            shared = span.address, start, keys.tokens_per_row, top_k, scratch.start
            self._launch(score, (token_count, split_count), *shared, *inputs)
            self._launch(merge, (token_count,), *shared, split_count, *_locate(y))

    def attend(self, job: RowAttentionJob, span: SpanSlot) -> None:
        params, queries, extra, recent, grouped, group_indices, y = job
        context, head_count = self._context, params.head_count
        dims = queries.width // head_count, extra.width // head_count if extra else 0
        shape = AttentionShape(*params[:2], *dims, params.value_dim, params.value_offset)
        is_decode = context.uses_decode_kernels(queries.row_count)
        plan = plan_attention(context.properties, shape, is_decode)
        tensors = *_locate(queries), *_locate(extra), *_locate(group_indices)
        caches = *recent[:2], *grouped[:2], grouped.tokens_per_row, recent.width
        visibility = params.window, int(params.only_ungrouped), params.group_tokens, params.top_k
        inputs = (
            *params[:2],
            *tensors,
            *caches,
            get_address(params.sinks),
            params.scale,
            *visibility,
        )
        is_split = plan.split_count > 1
        max_tokens = len(context.scratch) // plan.token_bytes if is_split else MAX_GRID_TOKENS
        for start in range(0, span.max_row_count, max_tokens):
            token_count = min(span.max_row_count - start, max_tokens)
            shared = span.address, start, *_locate(y), context.scratch.start
            grid = plan.tile_count, token_count, plan.split_count
            self._launch(plan.attend, grid, *shared, *inputs)
            if is_split:
                self._launch(plan.merge, (head_count, token_count), *shared, plan.split_count)
