"""The GPU's `Ops`, assembled from the launches of each group of operators."""

from flashstream.kernels.cuda.attention.ops import CudaAttentionOps
from flashstream.kernels.cuda.ffn.ops import CudaNeuronOps
from flashstream.kernels.cuda.matmul.ops import CudaMatmulOps
from flashstream.kernels.cuda.moe.expert_ops import CudaExpertOps
from flashstream.kernels.cuda.moe.routing_ops import CudaRoutingOps
from flashstream.kernels.cuda.pointwise.ops import CudaPointwiseOps
from flashstream.kernels.cuda.pointwise.stream_ops import CudaResidualStreamOps
from flashstream.kernels.cuda.recurrence.convolution_ops import CudaConvolutionOps
from flashstream.kernels.cuda.recurrence.delta_net_ops import CudaDeltaNetOps
from flashstream.kernels.cuda.rows.ops import CudaRowOps
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.kernels.ops import Placement
from flashstream.store.layouts import Matrix


class CudaOps(
    CudaExpertOps,
    CudaNeuronOps,
    CudaRoutingOps,
    CudaMatmulOps,
    CudaAttentionOps,
    CudaDeltaNetOps,
    CudaPointwiseOps,
):
    repacker = None  # the kernels take weights as they are stored

    def __init__(self, context: CudaContext) -> None:
        super().__init__(context)
        self.rows, self.convolutions = CudaRowOps(context), CudaConvolutionOps(context)
        self.streams = CudaResidualStreamOps(context)
        self.compute_checksums = context.host.ops.compute_checksums

    def bind_matrix(self, layout: Matrix, placement: Placement) -> CudaWeights:
        return CudaWeights(self._context, layout, placement)

    interleave_matrices = staticmethod(CudaWeights.interleave_with)
