"""The launches that route a pass's tokens, deferred so that consecutive operators become one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.pointwise.launches import (
    NO_TENSOR,
    Norm,
    NormFusion,
    RowLaunch,
)
from flashstream.kernels.cuda.runtime.context import MAX_DECODE_TOKENS, CudaContext
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.weights import CudaWeights, get_address
from flashstream.kernels.ops import RouterJob
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import ceil_div


class Tiles(NamedTuple):
    """The work of one program."""

    tokens: int
    matrix_rows: int
    columns: int
    grouped_experts: int
    grouped_uses: int


GPU_TILES = Tiles(tokens=1, matrix_rows=1, columns=2048, grouped_experts=1, grouped_uses=4096)
INTERPRETER_TILES = Tiles(32, 16, 128, 32, 256)


@dataclass(slots=True)
class Projection:
    """logits = h @ weights.T + bias. Calling it runs that with the general matmul kernels."""

    h: Tensor
    weights: CudaWeights
    bias: CudaWeights | None
    logits: Tensor
    launch_unfused: Callable[[], None]

    def __call__(self) -> None:
        self.launch_unfused()


@cache
def _get_routing_kernel(
    expert_count: int,
    top_k: int,
    scoring: str,
    over_all: bool,
    groups: tuple[int, int],
    tiles: Tiles,
) -> Kernel:
    ranks = round_up_to_power_of_two(top_k)
    return get_kernel(
        "moe.routing_kernel:route_tokens",
        warp_count=1,
        EXPERT_COUNT=expert_count,
        TOP_K=top_k,
        SCORING=scoring,
        NORMALIZES_OVER_ALL=over_all,
        GROUP_COUNT=groups[0],
        TOP_GROUPS=groups[1],
        EXPERTS=round_up_to_power_of_two(expert_count),
        RANKS=ranks,
        USES=ranks * round_up_to_power_of_two(MAX_DECODE_TOKENS),
        TOKENS=tiles.tokens,
        MATRIX_ROWS=tiles.matrix_rows,
        COLUMNS=tiles.columns,
    )


@dataclass(slots=True)
class RoutingLaunch(NormFusion):
    """`route`, with the matmul before it, and the next layer's norm and matmul after it."""

    context: CudaContext
    job: RouterJob
    routes: Routes
    bonuses: int  # the address of `job.logit_bonuses` in VRAM, or 0
    projection: Projection | None
    early_norm: RowLaunch | None = None
    early_projection: Projection | None = None
    # Whether the early results are needed only as logits in the mirror, as the kernel gives them.
    mirrors_early_logits: bool = False

    def fuse_norm(self, x: Tensor, norm: Norm) -> bool:
        own = self.projection
        if self.early_norm or not own or norm.centred or (x.address | norm.weight.address) % 16:
            return False
        if (x.row_count, x.width, norm.group_size) != (own.h.row_count, own.h.width, own.h.width):
            return False
        self.early_norm = RowLaunch(self.context, x, norm=norm)
        return True

    def fuse_projection(self, early: Projection) -> bool:
        """As `fuse_norm`, for a matmul of that norm's output."""
        own, norm = self.projection, self.early_norm and self.early_norm.norm
        if self.early_projection or not (own and norm) or early.h != norm.y:
            return False
        if early.logits.width != own.logits.width or early.logits.stride != own.logits.stride:
            return False
        self.early_projection = early
        return True

    def _get_matmul_arguments(self) -> tuple[int, ...]:
        if not self.projection:
            return (0,) * 6
        h, weights, bias = self.projection.h, self.projection.weights, self.projection.bias
        matrix = weights.address, weights.layout.vector_bytes, get_address(bias)
        return *matrix, h.address, h.stride, h.width

    def _get_early_arguments(self) -> tuple[int | float, ...]:
        rows, early = self.early_norm, self.early_projection
        if not (self.mirrors_early_logits and rows and rows.norm and early):
            return (0,) * 7
        inputs = rows.x.address, rows.x.stride, rows.norm.weight.address, rows.norm.epsilon
        return early.weights.address, get_address(early.bias), *inputs, early.logits.address

    def _launch_routing(self, tiles: Tiles, includes_grouping: bool) -> None:
        context, job, routes = self.context, self.job, self.routes
        logits, params, fixed_ids = job.logits, job.params, job.fixed_expert_ids or NO_TENSOR
        groups = params.group_count, params.groups_per_token
        kernel = _get_routing_kernel(
            logits.width, routes.top_k, params.scoring, params.normalizes_over_all, groups, tiles
        )
        mirrors_input = context.mirrors_routes and context.uses_decode_kernels(logits.row_count)
        expert_input = (mirrors_input and job.expert_input) or NO_TENSOR
        matmul_count = ceil_div(logits.width, tiles.matrix_rows) if self.projection else 1
        program_count = matmul_count * (1 + self.mirrors_early_logits) + bool(expert_input.width)
        context.launch(
            kernel,
            (program_count, ceil_div(logits.row_count, tiles.tokens)),
            *(logits.row_count, logits.address, logits.stride, context.counters),
            *self._get_matmul_arguments(),
            *self._get_early_arguments(),
            *(get_address(params.selection_bias), get_address(params.expert_scales), params.scale),
            *(self.bonuses, fixed_ids.address, fixed_ids.stride),
            *(expert_input.address, expert_input.stride, expert_input.width),
            *(routes.expert_indices, routes.weights, routes.row_indices * includes_grouping),
            *(routes.token_indices, routes.expert_offsets),
            context.mirror_offset * (context.mirrors_routes and includes_grouping),
            context.mirror_offset,
        )

    def _launch_grouping(self, tiles: Tiles) -> None:
        context, routes, logits = self.context, self.routes, self.job.logits
        use_count, expert_count = logits.row_count * routes.top_k, logits.width
        kernel = get_kernel(
            "moe.routing_grouping:group_by_expert",
            warp_count=16,
            TOP_K=routes.top_k,
            EXPERTS=tiles.grouped_experts,
            USES=tiles.grouped_uses,
        )
        arrays = routes.row_indices, routes.token_indices, routes.expert_offsets
        grid = (ceil_div(expert_count + 1, tiles.grouped_experts),)
        context.launch(kernel, grid, routes.expert_indices, *arrays, use_count, expert_count)
        if context.mirrors_routes:  # the arrays are consecutive
            end = routes.expert_offsets + 8 * (expert_count + 1)
            context.start_download(routes.expert_indices, end - routes.expert_indices)

    def __call__(self) -> None:
        tiles = INTERPRETER_TILES if self.context.properties.is_interpreted else GPU_TILES
        includes_grouping = self.job.logits.row_count <= MAX_DECODE_TOKENS
        self._launch_routing(tiles, includes_grouping)
        if not includes_grouping:
            self._launch_grouping(tiles)
        if not self.mirrors_early_logits:
            for launch in self.early_norm, self.early_projection:
                if launch:
                    launch()
