"""The launches that compute a table of neurons for few tokens: activations, and then columns."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from flashstream.kernels.cuda.ffn.column_formats import get_column_format
from flashstream.kernels.cuda.ffn.entries import TABLE_BYTES, SlotTable
from flashstream.kernels.cuda.matmul.formats import get_matrix_format
from flashstream.kernels.cuda.matmul.tiles import Tile, select_tile
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.weights import get_address
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import Matrix, ceil_div
from flashstream.store.vram_buffers import COUNTER_COUNT
from flashstream.utils.activations import Activation

_PROGRAMS_PER_MULTIPROCESSOR = 8
_MAX_SPLITS = 64


class ColumnTile(NamedTuple):
    warp_count: int
    run_count: int
    output_count: int


def select_column_tile(properties: DeviceProperties, layout: Matrix) -> ColumnTile:
    """A thread loads 16 bytes from each column of one run, and a tile whole cache lines."""
    if properties.is_interpreted:
        return ColumnTile(4, 512, math.gcd(layout.padded_length, 512))
    thread_outputs = 16 if layout.is_quantized else 128 // layout.descriptor.bits
    output_count = math.gcd(layout.padded_length, 256 if layout.descriptor.bits < 8 else 128)
    return ColumnTile(8, 8 * 32 * thread_outputs // output_count, output_count)


@lru_cache(256)
def _get_activation_kernel(
    properties: DeviceProperties,
    gate: Matrix,
    up: Matrix | None,
    activation: Activation,
    token_count: int,
) -> tuple[Kernel, Tile]:
    tile = select_tile(properties, gate_format := get_matrix_format(gate), token_count)
    kernel = get_kernel(
        "ffn.decode_kernels:compute_activations",
        tile.warp_count,
        GATE=gate_format,
        UP=up and get_matrix_format(up),
        NAME=activation.name,
        BOUND=activation.bound,
        T=tile.token_count,
        R=tile.row_count,
        K=tile.input_count,
    )
    return kernel, tile


@cache
def _get_column_kernel(tile: ColumnTile, layout: Matrix, run_length: int, is_fixed: bool) -> Kernel:
    return get_kernel(
        "ffn.decode_kernels:accumulate_columns",
        tile.warp_count,
        # Left to itself, the assembler spills for FP8 in order to stay within 64 registers.
        max_registers=255 if get_column_format(layout).format.float_levels else 0,
        COLUMNS=get_column_format(layout),
        IS_FIXED=is_fixed,
        RUN=run_length,
        RUNS=tile.run_count,
        K=tile.output_count,
        SPLITS=min(4096 // tile.output_count, 32),
    )


def launch_activations(
    context: CudaContext, job: FfnJob, slots: SlotTable, mask: Tensor | None
) -> None:
    """Write each slot's activation to its column of `job.hidden`."""
    rows, x, hidden, token_count = job.matrices["up"], job.x, job.hidden, job.x.row_count
    gate, up = rows.parts or (rows, rows)
    layouts = gate.layout, up.layout if rows.layout.vectors_per_chunk == 2 else None
    kernel, tile = _get_activation_kernel(context.properties, *layouts, job.activation, token_count)
    context.launch(
        kernel,
        [ceil_div(slots.slot_count, tile.row_count) * ceil_div(token_count, tile.token_count)],
        *(slots.entries, slots.slot_count, context.memory.start),
        *(gate.lookup_tables, up.lookup_tables, get_address(job.matrices.get("up_bias"))),
        *((mask.address, mask.stride) if mask else (0, 0)),
        *(x.address, x.stride, hidden.address, hidden.stride, token_count),
    )


def launch_columns(context: CudaContext, job: FfnJob, slots: SlotTable, accumulates: bool) -> None:
    """A repeatable sum keeps its low bits in `job.packed`."""
    down, hidden, y, properties = job.matrices["down"], job.hidden, job.y, context.properties
    tile = select_column_tile(properties, down.layout)
    kernel = _get_column_kernel(tile, down.layout, slots.run_length, context.is_repeatable)
    tile_count = down.layout.padded_length // tile.output_count * y.row_count
    partials = context.scratch[TABLE_BYTES:]
    split_count = min(
        ceil_div(slots.slot_count, slots.run_length * tile.run_count),
        ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * properties.multiprocessor_count, tile_count),
        len(partials) // (8 * tile_count * tile.output_count),
        _MAX_SPLITS if tile_count <= COUNTER_COUNT else 1,
    )
    context.launch(
        kernel,
        (tile_count, max(split_count, 1)),
        *(slots.entries, slots.slot_count, context.memory.start, slots.scale_table),
        *(down.lookup_tables, hidden.address, hidden.stride, y.address, y.stride),
        *(job.packed.address, job.packed.stride, int(accumulates)),
        *(partials.start, context.counters, y.row_count),
    )


def launch_neurons(
    context: CudaContext, job: FfnJob, slots: SlotTable, mask: Tensor | None, accumulates: bool
) -> None:
    """Write the output of `slots` to `job.y`, or add it if `accumulates`. `mask` is in VRAM."""
    launch_activations(context, job, slots, mask)
    launch_columns(context, job, slots, accumulates)
