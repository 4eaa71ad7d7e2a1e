"""A layer's experts, computed from routes and chunk addresses that are in VRAM."""

from dataclasses import dataclass
from functools import cache

from flashstream.kernels.cuda.matmul.formats import MatrixFormat, get_matrix_format
from flashstream.kernels.cuda.matmul.gemm import launch_experts
from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two, select_tile
from flashstream.kernels.cuda.runtime.context import MAX_DECODE_TOKENS, CudaContext
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Routes
from flashstream.store.layouts import Matrix, ceil_div
from flashstream.utils.activations import Activation


@dataclass(frozen=True)
class ExpertFormat:
    """The compile-time description of one of the two products of a layer's experts."""

    matrix: MatrixFormat  # the down rows, alternating gate and up rows, or only one of those
    up: MatrixFormat | None  # if the up rows have an encoding of their own
    count: int  # of experts
    output_count: int
    bias_offset: int | None  # in a chunk
    activation: str | None  # None for the down matrix, which has an input for each routed row
    bound: float


@cache
def _get_expert_kernel(
    properties: DeviceProperties,
    layouts: tuple[Matrix, ...],
    output_count: int,
    bias_offset: int | None,
    activation: Activation | None,
    token_count: int,
) -> Kernel:
    """With a `token_count` above 1, a program computes several rows of an expert."""
    matrix, up, *_ = *map(get_matrix_format, layouts), None
    count = layouts[0].vector_count // layouts[0].vectors_per_chunk
    expert = ExpertFormat(matrix, up, count, output_count, bias_offset, *activation or (None, 0.0))
    tile = select_tile(properties, matrix, token_count, up)
    name, constants = "multiply_uses", {"R": tile.row_count, "K": tile.input_count}
    if token_count > 1:
        name = "multiply_routed_rows"
        constants |= {"EXPERTS": round_up_to_power_of_two(count), "T": tile.token_count}
    return get_kernel(f"matmul.gemv_kernels:{name}", tile.warp_count, EXPERT=expert, **constants)


def run_experts(context: CudaContext, job: FfnJob, routes: Routes, addresses: int) -> None:
    """Write the rows of `job.y` whose expert has a chunk address in the int64 table `addresses`.

    An address of 0 and an expert index of -1 are skipped.
    """
    token_count, properties = job.x.row_count, context.properties
    if not context.uses_decode_kernels(token_count):
        return launch_experts(context, job, routes, addresses)
    # Few tokens seldom share an expert, so a tile of several rows would mostly compute padding.
    groups_rows = token_count > (1 if properties.is_interpreted else MAX_DECODE_TOKENS)
    steps = ("up", job.x, job.hidden, job.activation), ("down", job.hidden, job.y, None)
    for name, x, y, activation in steps:
        weights, bias = job.matrices[name], job.matrices.get(f"{name}_bias")
        parts, bias_offset = weights.parts or (weights,), bias.layout.offset if bias else None
        layouts = tuple(part.layout for part in parts)
        kernel = _get_expert_kernel(
            properties, layouts, y.width, bias_offset, activation, 1 + groups_rows
        )
        tile_count = ceil_div(layouts[0].vectors_per_chunk, kernel.constants["R"])
        tables = parts[0].lookup_tables, parts[-1].lookup_tables
        arguments = *tables, x.address, x.stride, y.address, y.stride
        if groups_rows:
            group_count = token_count * routes.top_k // kernel.constants["T"] + weights.chunk_count
            routing = routes.expert_offsets, routes.token_indices
            context.launch(kernel, [group_count * tile_count], addresses, *routing, *arguments)
        else:
            grid = routes.top_k, token_count, tile_count
            routing = routes.expert_indices, routes.row_indices
            context.launch(kernel, grid, addresses, *routing, *arguments)
