"""The prefill matmuls: each packs its inputs, and then multiplies on tensor cores."""

import math
from dataclasses import dataclass

from flashstream.kernels.cuda.matmul.formats import get_matrix_format
from flashstream.kernels.cuda.matmul.gemm_tiles import (
    CACHE_LINE,
    GemmTile,
    InputFormat,
    select_gemm_tile,
)
from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import Matrix, ceil_div, get_even_split_size

_ENTRIES_PER_PROGRAM = 16


@dataclass(frozen=True)
class FusedActivation:
    name: str
    bound: float
    is_gated: bool


@dataclass(frozen=True)
class OutputColumns:
    step: int  # from one row's column to the next one's
    is_aligned: bool  # whether the outputs form whole 16-byte vectors


def pack_rows(
    context: CudaContext,
    inputs: InputFormat,
    x: Tensor,
    packed: Tensor,
    activation: FusedActivation | None = None,
    block_count: int = 1,
) -> None:
    """Write `x`, or its `activation`, to `packed`. Each block of columns has its own rows there."""
    length = round_up_to_power_of_two(inputs.padded_length)
    row_count = 32 if context.properties.is_interpreted else 1
    kernel = get_kernel(
        "matmul.gemm_packing:pack_rows",
        min(max(length // 512, 1), 32),
        INPUTS=inputs,
        ACTIVATION=activation,
        ALIGNMENT=math.gcd(16, x.address, 4 * inputs.length),
        T=row_count,
        K=length,
    )
    grid = ceil_div(x.row_count, row_count), block_count
    context.launch(kernel, grid, x.address, x.stride, packed.address, packed.stride, x.row_count)


def _get_gemm_kernel(
    name: str, layout: Matrix, tile: GemmTile, y: Tensor, column_step: int, **constants: int | None
) -> Kernel:
    sizes = layout.vector_count, layout.vectors_per_chunk, layout.block_rows, y.address // 4
    return get_kernel(
        f"matmul.gemm_kernels:{name}",
        tile.warp_count,
        tile.stage_count,
        tile.max_registers,
        MATRIX=get_matrix_format(layout),
        TILE=tile,
        COLUMNS=OutputColumns(column_step, column_step == 1 and math.gcd(*sizes) % 4 == 0),
        **constants,
    )


def launch_rows(
    context: CudaContext,
    weights: CudaWeights,
    first_chunk_address: int,
    chunk_stride: int,
    row_count: int,
    x: Tensor,
    y: Tensor,
    column_step: int = 1,
) -> None:
    """As `matmul_rows`, for a matrix without parts. It overwrites `context.scratch`."""
    tile = select_gemm_tile(context.properties, get_matrix_format(weights.layout), False)
    kernel = _get_gemm_kernel("multiply_rows", weights.layout, tile, y, column_step)
    block_rows = min(weights.layout.block_rows or row_count, row_count)
    block_count, stride = ceil_div(row_count, block_rows), tile.inputs.scale_offset + CACHE_LINE
    batch_size = get_even_split_size(x.row_count, len(context.scratch) // (block_count * stride))
    rows = first_chunk_address, chunk_stride, row_count, weights.lookup_tables
    for start in range(0, x.row_count, batch_size):
        token_count = min(batch_size, x.row_count - start)
        packed = Tensor(context.scratch.start, token_count, tile.inputs.length, stride)
        pack_rows(context, tile.inputs, x.slice_rows(start, token_count), packed, None, block_count)
        grid = ceil_div(token_count, tile.token_count), ceil_div(block_rows, tile.row_count)
        tensors = packed.address, stride, y.address + start * y.stride, y.stride
        context.launch(kernel, (*grid, block_count), *rows, *tensors, token_count)


def _list_expert_tiles(
    context: CudaContext,
    routes: Routes,
    addresses: int,
    expert_count: int,
    use_count: int,
    tile_uses: int,
) -> int:
    """Write an entry for each tile of uses to `context.scratch`. Return the entry count."""
    # Each expert may end with a partial tile.
    tile_count = min(use_count, use_count // tile_uses + expert_count)
    experts = round_up_to_power_of_two(expert_count)
    kernel = get_kernel(
        "matmul.gemm_kernels:list_expert_tiles", EXPERTS=experts, TILES=_ENTRIES_PER_PROGRAM
    )
    arguments = addresses, routes.expert_offsets, expert_count, tile_uses, context.scratch.start
    context.launch(kernel, [ceil_div(tile_count, _ENTRIES_PER_PROGRAM)], *arguments)
    return tile_count


def launch_experts(context: CudaContext, job: FfnJob, routes: Routes, addresses: int) -> None:
    """As `run_experts`. The activation is applied while its result is packed."""
    is_gated = job.gate_up.width != job.hidden.width
    activation = FusedActivation(job.activation.name, job.activation.bound, is_gated)
    steps = (
        ("up", job.x, None, job.packed, routes.token_indices, job.gate_up),
        ("down", job.gate_up, activation, job.packed_hidden, 0, job.y),
    )
    use_count, tile_uses, tile_count = job.x.row_count * routes.top_k, 0, 0
    for name, x, fused_activation, packed, token_indices, y in steps:
        weights, bias = job.matrices[name], job.matrices.get(f"{name}_bias")
        parts = weights.parts or (weights,)
        for index, part in enumerate(parts):
            tile = select_gemm_tile(context.properties, get_matrix_format(part.layout), True)
            pack_rows(context, tile.inputs, x, packed, fused_activation)
            if tile.token_count != tile_uses:
                tile_uses = tile.token_count
                sizes = part.chunk_count, use_count, tile_uses
                tile_count = _list_expert_tiles(context, routes, addresses, *sizes)
            layout, offset = part.layout, bias.layout.offset + 4 * index if bias else None
            kernel = _get_gemm_kernel("multiply_experts", layout, tile, y, len(parts), BIAS=offset)
            grid = ceil_div(layout.vectors_per_chunk, tile.row_count), tile_count
            tables = context.scratch.start, token_indices, part.lookup_tables
            tensors = packed.address, packed.stride, y.address + 4 * index, y.stride
            context.launch(kernel, grid, *tables, *tensors)
