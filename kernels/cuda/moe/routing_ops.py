"""The GPU's operators that select experts and combine their outputs."""

from functools import partial
from typing import Any

import numpy as np

from flashstream.errors import UnsupportedError
from flashstream.kernels.cuda.moe.routing_launch import Projection, RoutingLaunch
from flashstream.kernels.cuda.pointwise.launches import Addend, RowLaunch
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.kernels.ops import RouterJob
from flashstream.store.buffers import Routes, Tensor

MAX_EXPERT_COUNT = 4096


class CudaRoutingOps(CudaLauncher):
    """For few tokens, one launch has a layer's router and the next layer's early logits."""

    def __init__(self, context: CudaContext) -> None:
        super().__init__(context)
        # Nonzero for each expert whose outputs `combine` reads from the mirror. The kernel reads
        # this when it runs, and only if `context.mirrors_routes`.
        self.host_experts = context.allocate_pinned(4 * MAX_EXPERT_COUNT).view(np.int32)

    def _launch_matmul(
        self: Any,
        h: Tensor,
        weights: CudaWeights,
        bias: CudaWeights | None,
        packed: Tensor,
        y: Tensor,
    ) -> None:
        self.matmul(weights, self.pack_input(h, weights, packed), y, 0, y.width)
        if bias:
            self.add_bias(y, bias)
        self._context.stream.flush()

    def compute_router_logits(
        self, h: Tensor, weights: CudaWeights, bias: CudaWeights | None, packed: Tensor, y: Tensor
    ) -> None:
        stream, launch = (
            self._context.stream,
            partial(self._launch_matmul, h, weights, bias, packed, y),
        )
        is_aligned = (h.address | weights.address | 4 * h.width) % 16 == 0
        is_plain = weights.layout.encoding == "f32" and weights.chunk_count == 1
        if not (is_aligned and is_plain and self._context.uses_decode_kernels(h.row_count)):
            return launch()
        projection, deferred = Projection(h, weights, bias, y, launch), stream.deferred
        if not (isinstance(deferred, RoutingLaunch) and deferred.fuse_projection(projection)):
            stream.defer(projection)

    def route(self, job: RouterJob, routes: Routes) -> None:
        if (expert_count := job.logits.width) > MAX_EXPERT_COUNT:
            raise UnsupportedError(
                f"a layer has {expert_count:,} experts, and the GPU's limit is {MAX_EXPERT_COUNT:,}"
            )
        context, stream, bonuses, projection = self._context, self._context.stream, 0, None
        if isinstance(stream.deferred, Projection) and stream.deferred.logits == job.logits:
            projection, stream.deferred = stream.deferred, None
        stream.flush()
        if job.logit_bonuses is not None:
            assert job.logit_bonuses.nbytes <= len(context.scratch)
            context.write(bonuses := context.scratch.start, job.logit_bonuses)
        stream.deferred = RoutingLaunch(context, job, routes, bonuses, projection)

    def mirror_router_logits(self, job: RouterJob) -> RouterJob:
        """Send an early router's logits to the mirror, and return `job` for the CPU's operators.

        Its logits and their normalised input are then undefined in VRAM.
        """
        context, deferred, fixed_ids = self._context, self._context.stream.deferred, None
        downloads = [job.logits]
        if isinstance(deferred, RoutingLaunch) and (early := deferred.early_projection):
            deferred.mirrors_early_logits = early.logits == job.logits
            downloads = [] if deferred.mirrors_early_logits else downloads
        if job.fixed_expert_ids:
            downloads.append(job.fixed_expert_ids)
            fixed_ids = context.get_mirror_tensor(job.fixed_expert_ids)
        for address, row_count, width, stride in downloads:
            context.start_download(address, (row_count - 1) * stride + 4 * width)
        bias, scales = job.params.selection_bias, job.params.expert_scales
        params = job.params._replace(
            selection_bias=bias and bias.host, expert_scales=scales and scales.host
        )
        return RouterJob(
            context.get_mirror_tensor(job.logits), params, job.logit_bonuses, fixed_ids
        )

    def combine(self, y: Tensor, outputs: Tensor, routes: Routes, scale: float) -> None:
        context = self._context
        host_experts = self.host_experts.ctypes.data if context.mirrors_routes else 0
        context.stream.defer(RowLaunch(context, y, Addend(outputs, scale, routes, host_experts)))
