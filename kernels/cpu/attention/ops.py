"""The CPU's launches for attention and recurrences.

A kernel with one task per token takes the address of its span as the task multiplier.
"""

from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime.launcher import Launcher, get_address, locate
from flashstream.kernels.ops import AttentionParams, DeltaNetParams
from flashstream.kernels.optional_ops import (
    ConvolutionParams,
    PoolingParams,
    RopeParams,
    RowAttentionJob,
    RowCache,
    ScanParams,
)
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div

ROW_TASK_BYTES = 160 << 10  # of a thread's scratch memory, for its queries and their accumulators


class CpuAttentionOps(Launcher):
    def attend(
        self, params: AttentionParams, qkv: Tensor, angles: int, span: SpanSlot, y: Tensor
    ) -> None:
        """Launch enough tasks for the longest span. Surplus tasks return at once."""
        inputs = span.address, self._intern(params), qkv.address, qkv.stride
        kv_head_count, bits = params.kv_head_count, params.kv_bits
        task_count = kv_head_count * ceil_div(span.max_row_count, abi.KV_STORE_TASK_TOKENS)
        self._launch(f"store_kv_{bits}", task_count, (*inputs, angles))

        # These counts are for each KV head.
        query_count = span.max_row_count * params.head_count // kv_head_count
        min_tasks = min(ceil_div(self._min_task_count, kv_head_count), query_count)
        tile_count = max(abi.TASK_QUERY_FLOATS // max(params.head_dim, 128) // abi.QUERY_TILE, 1)
        max_queries = tile_count * abi.QUERY_TILE
        task_count = kv_head_count * max(min_tasks, ceil_div(query_count, max_queries))
        self._launch(f"attend_{bits}", task_count, (*inputs, *locate(y), min_tasks, max_queries))

    def run_delta_net(self, params: DeltaNetParams, x: Tensor, span: SpanSlot, y: Tensor) -> None:
        arguments = span.address, self._intern(params), *locate(x), *locate(y)
        self._launch("run_delta_net", params.key_head_count, arguments)


class CpuRowOps(Launcher):
    def apply_rope(self, params: RopeParams, x: Tensor, angles: int) -> None:
        self._launch("rotate_rows", x.row_count, (self._intern(params), *locate(x), angles))

    def store_rows(self, cache: RowCache, x: Tensor, span: SpanSlot) -> None:
        self._launch("store_rows", 1, (span.address, self._intern(cache), *locate(x)), span.address)

    def pool_rows(self, params: PoolingParams, inputs: RowCache, span: SpanSlot, y: Tensor) -> None:
        group_size, overlapped, biases = params
        gates = get_address(biases), biases.layout.vector_bytes if biases else 0
        arguments = span.address, self._intern(inputs), *locate(y), y.width
        self._launch("pool_rows", 1, (*arguments, group_size, overlapped, *gates), span.address)

    def select_groups(
        self, keys: RowCache, queries: Tensor, weights: Tensor | None, span: SpanSlot, y: Tensor
    ) -> None:
        heads = *locate(queries), queries.width // keys.width, *locate(weights)
        arguments = span.address, self._intern(keys), *heads, *locate(y), y.width
        self._launch("select_groups", 1, arguments, span.address)

    def attend(self, job: RowAttentionJob, span: SpanSlot) -> None:
        params, queries, extra, recent, grouped, group_indices, y = job
        extra_dim = extra.width // params.head_count if extra else 0
        key_dim = queries.width // params.head_count + extra_dim
        # Split the heads that share a KV head to fit the scratch memory and to occupy the threads.
        group_size = params.head_count // params.kv_head_count
        max_heads = ROW_TASK_BYTES // (4 * (key_dim + params.value_dim) + abi.CACHE_LINE_BYTES)
        min_splits = ceil_div(self._min_task_count, span.min_row_count * params.kv_head_count)
        task_heads = ceil_div(group_size, max(ceil_div(group_size, max_heads), min_splits))
        records = span.address, *map(self._intern, (params, recent, grouped))
        tensors = *locate(queries), *locate(extra), *locate(group_indices), *locate(y)
        arguments = *records, *tensors, key_dim, extra_dim, task_heads
        task_count = params.kv_head_count * ceil_div(group_size, task_heads)
        self._launch("attend_rows", task_count, arguments, span.address)


class CpuConvolutionOps(Launcher):
    def convolve(self, params: ConvolutionParams, x: Tensor, span: SpanSlot, y: Tensor) -> None:
        arguments = span.address, self._intern(params), *locate(x), *locate(y)
        self._launch("convolve", ceil_div(x.width, abi.CONVOLUTION_TASK_CHANNELS), arguments)

    def scan(
        self, params: ScanParams, x: Tensor, step_sizes: Tensor, span: SpanSlot, y: Tensor
    ) -> None:
        arguments = span.address, self._intern(params), *locate(x), *locate(step_sizes), *locate(y)
        self._launch("scan", params.head_count, arguments)
