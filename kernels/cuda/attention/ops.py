"""The GPU's attention over the paged KV cache."""

import math

import numpy as np

from flashstream.kernels.cpu.device import view_host_bytes
from flashstream.kernels.cuda.attention import shapes
from flashstream.kernels.cuda.attention.shapes import AttentionTiles
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.cuda.weights import get_address
from flashstream.kernels.ops import AttentionParams
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import ceil_div
from flashstream.store.vram_buffers import COUNTER_COUNT

NO_WINDOW = 1 << 30
MAX_GRID_DEPTH = 65535


def _compute_phase_steps(params: AttentionParams, tile_dim: int) -> tuple[np.ndarray, float]:
    """Return RoPE's scale, after its int32 [uses_long_rope, dimension] 2 ** -32 turns per token."""
    steps, pair_count = np.zeros((2, tile_dim), np.int32), params.rotary_dim // 2
    if not params.bias_frequencies:
        return steps, 1.0
    values = view_host_bytes(params.bias_frequencies, 8 + 16 * pair_count).view(np.float64)
    phases = np.rint(values[1:].reshape(2, -1) * (2**32 / math.tau)).astype(np.int64)
    steps[:, : 2 * pair_count] = np.tile(phases, 2)
    return steps, float(values[0])


class LayerAttention:
    """One layer's kernels, and those of their arguments that never change."""

    def __init__(self, context: CudaContext, params: AttentionParams) -> None:
        self._context, self._params = context, params
        self.shape = shape = shapes.get_head_shape(params)
        self.prefill_tiles = shapes.choose_prefill_tiles(shape, context.properties)
        self.decode_tiles = shapes.choose_decode_tiles(shape, context.properties)
        self.single_token_tiles = self.decode_tiles._replace(writes_kv=params.writes_kv)
        self._stored_token_count = 256 if context.properties.is_interpreted else 4
        self._store_kernel = get_kernel(
            "attention.heads:store_kv", shape=shape, token_count=self._stored_token_count
        )
        self._kernels: dict[AttentionTiles, Kernel] = {}
        frequencies, rope_scale = 0, 1.0
        if shape.removes_key_bias:
            phase_steps, rope_scale = _compute_phase_steps(params, shape.tile_dim)
            frequencies = context.upload_constant(phase_steps)
        self._store_arguments = (
            *map(get_address, (params.key_norm, params.value_norm)),
            *(params.norm_epsilon, get_address(params.qkv_bias)),
        )
        self._attend_arguments = (
            *map(get_address, (params.query_norm, params.sinks)),
            *(params.scale, params.window or NO_WINDOW, frequencies, rope_scale),
            *(context.scratch.start, context.counters),
        )

    def _get_kernel(self, tiles: AttentionTiles) -> Kernel:
        if tiles not in self._kernels:
            name, options = (
                "attention.paged_attention:attend",
                (tiles.warp_count, tiles.stage_count),
            )
            self._kernels[tiles] = get_kernel(name, *options, shape=self.shape, tiles=tiles)
        return self._kernels[tiles]

    def _get_max_tile_count(self, tiles: AttentionTiles) -> int:
        """Return how many tiles a launch can have, given the scratch memory for their splits."""
        if tiles.split_count == 1:
            return MAX_GRID_DEPTH
        nbytes = 4 * tiles.split_count * tiles.partial_row_count * (self.shape.tile_dim + 4)
        return min(len(self._context.scratch) // nbytes, COUNTER_COUNT) // self.shape.kv_head_count

    def launch(self, qkv: Tensor, angles: int, span: SpanSlot, y: Tensor) -> None:
        """Launch enough programs for the longest span. Surplus programs return at once."""
        context, params, token_count = self._context, self._params, span.max_row_count
        tiles = self.prefill_tiles
        if token_count == 1 and not context.is_repeatable:
            tiles = self.single_token_tiles
        elif context.uses_decode_kernels(token_count):
            tiles = self.decode_tiles
        location = span.address, params.pool_index, params.page_offset
        inputs = *location, qkv.address, qkv.stride, angles, *self._store_arguments
        if params.writes_kv and not tiles.writes_kv:
            store_grid = ceil_div(token_count, self._stored_token_count), params.kv_head_count
            context.launch(self._store_kernel, store_grid, *inputs)
        arguments = *inputs, y.address, y.stride, *self._attend_arguments
        tile_count = ceil_div(token_count * tiles.rows_per_token, tiles.row_count)
        step = self._get_max_tile_count(tiles)
        for end_tile in range(tile_count, 0, -step):
            grid = tiles.split_count, params.kv_head_count, min(end_tile, step)
            context.launch(self._get_kernel(tiles), grid, *arguments, end_tile)


class CudaAttentionOps(CudaLauncher):
    def __init__(self, context: CudaContext) -> None:
        super().__init__(context)
        self._attention_layers: dict[AttentionParams, LayerAttention] = {}

    def attend(
        self, params: AttentionParams, qkv: Tensor, angles: int, span: SpanSlot, y: Tensor
    ) -> None:
        if (layer := self._attention_layers.get(params)) is None:
            layer = self._attention_layers[params] = LayerAttention(self._context, params)
        layer.launch(qkv, angles, span, y)
