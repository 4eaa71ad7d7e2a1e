"""The launches that compute a table of neurons for many tokens, on tensor cores."""

from typing import NamedTuple

from flashstream.kernels.cuda.ffn.column_formats import get_column_format
from flashstream.kernels.cuda.ffn.entries import SlotTable
from flashstream.kernels.cuda.matmul.formats import get_matrix_format
from flashstream.kernels.cuda.matmul.gemm import FusedActivation, pack_rows
from flashstream.kernels.cuda.matmul.gemm_tiles import select_gemm_tile
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import get_kernel
from flashstream.kernels.cuda.weights import get_address
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import STRIPE, ceil_div


class ColumnGemmTile(NamedTuple):
    warp_count: int
    stage_count: int
    token_count: int
    slot_count: int
    output_count: int


def select_column_gemm_tile(properties: DeviceProperties) -> ColumnGemmTile:
    if properties.is_interpreted:
        return ColumnGemmTile(1, 1, 32, STRIPE, STRIPE)
    if properties.capability < 80:  # for which Triton uses no tensor cores
        return ColumnGemmTile(8, 1, 64, 32, 64)
    return ColumnGemmTile(8, 3, 128, 64, STRIPE)


def launch_rows(context: CudaContext, job: FfnJob, slots: SlotTable) -> None:
    """Write the products of each slot's rows to `job.gate_up`."""
    packed, gate_up, token_count = job.packed, job.gate_up, job.x.row_count
    parts = job.matrices["up"].parts or (job.matrices["up"],)
    for index, part in enumerate(parts):
        tile = select_gemm_tile(context.properties, matrix := get_matrix_format(part.layout), False)
        assert tile.inputs.scale_offset < packed.stride, f"{tile.inputs} exceeds a packed row"
        pack_rows(context, tile.inputs, job.x, packed)
        options = tile.warp_count, tile.stage_count, tile.max_registers
        row_count = slots.slot_count * matrix.rows_per_chunk
        context.launch(
            get_kernel(
                "ffn.gemm_kernels:multiply_neuron_rows",
                *options,
                MATRIX=matrix,
                TILE=tile,
                COLUMN_STEP=len(parts),
            ),
            (ceil_div(token_count, tile.token_count), ceil_div(row_count, tile.row_count)),
            *(slots.entries, slots.slot_count, context.memory.start, part.lookup_tables),
            *(packed.address, packed.stride, gate_up.address + 4 * index, gate_up.stride),
            token_count,
        )


def launch_activations(
    context: CudaContext, job: FfnJob, slots: SlotTable, mask: Tensor | None
) -> None:
    """Pack the activations of `job.gate_up` into `job.packed_hidden`."""
    gate_up, packed = job.gate_up, job.packed_hidden
    activation = FusedActivation(*job.activation, is_gated=gate_up.width != job.hidden.width)
    tile_tokens = 32 if context.properties.is_interpreted else 1
    name = "ffn.gemm_kernels:pack_activations"
    kernel = get_kernel(
        name, 8, ACTIVATION=activation, T=tile_tokens, K=2048 // min(tile_tokens, 4)
    )
    context.launch(
        kernel,
        [ceil_div(job.x.row_count, tile_tokens)],
        *(slots.entries, slots.slot_count, get_address(job.matrices.get("up_bias"))),
        *((mask.address, mask.stride) if mask else (0, 0)),
        *(gate_up.address, gate_up.stride, packed.address, packed.stride, job.x.row_count),
    )


def launch_columns(context: CudaContext, job: FfnJob, slots: SlotTable, accumulates: bool) -> None:
    down, hidden, y = job.matrices["down"], job.packed_hidden, job.y
    tile, columns = select_column_gemm_tile(context.properties), get_column_format(down.layout)
    kernel = get_kernel(
        "ffn.gemm_kernels:accumulate_columns",
        tile.warp_count,
        tile.stage_count,
        COLUMNS=columns,
        RUN=slots.run_length,
        T=tile.token_count,
        R=tile.slot_count,
        K=tile.output_count,
    )
    context.launch(
        kernel,
        (ceil_div(y.row_count, tile.token_count), columns.padded_length // tile.output_count),
        *(slots.entries, slots.slot_count, context.memory.start, slots.scale_table),
        *(down.lookup_tables, hidden.address, hidden.stride, y.address, y.stride),
        *(int(accumulates), y.row_count),
    )


def launch_neurons(
    context: CudaContext, job: FfnJob, slots: SlotTable, mask: Tensor | None, accumulates: bool
) -> None:
    """As `decode.launch_neurons`."""
    launch_rows(context, job, slots)
    launch_activations(context, job, slots, mask)
    launch_columns(context, job, slots, accumulates)
