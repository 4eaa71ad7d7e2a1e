"""The launches of the pointwise kernels, including the one that is deferred for fusion."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.kernel import Kernel, get_kernel
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import ceil_div

OPERATIONS = "clear", "copy", "add", "plain", "sigmoid", "silu"  # the first two do not read `y`
_MAX_OUTPUT_ELEMENTS = 16384  # of experts, that a program holds in registers
NO_TENSOR = Tensor(0, 0, 0, 0)
NO_ROUTES = Routes(*[0] * len(Routes._fields))


def get_block_size(context: CudaContext) -> int:
    """Return the minimum number of elements in a program."""
    return 8192 if context.properties.is_interpreted else 512


def launch_elementwise(
    context: CudaContext, operation: str, y: Tensor, x: Tensor, scale: float = 1.0
) -> None:
    block = get_block_size(context)
    kernel = get_kernel("pointwise.elementwise:apply_elementwise", BLOCK=block)
    tensors = y.address, y.stride, x.address, x.stride, int(x.width != 1), y.row_count, y.width
    grid = (ceil_div(y.row_count * y.width, block),)
    context.launch(kernel, grid, *tensors, OPERATIONS.index(operation), scale)


@cache
def _get_norm_kernel(group_size: int, top_k: int, min_element_count: int) -> tuple[Kernel, int]:
    """Return the kernel, and the number of groups in each of its programs."""
    block = round_up_to_power_of_two(group_size)
    groups = max(min_element_count // block, 1)
    warp_count = min(groups * block // 128, 16)
    name = "pointwise.norms:add_and_normalize"
    ranks = min(round_up_to_power_of_two(top_k or 1), max(_MAX_OUTPUT_ELEMENTS // block, 1))
    kernel = get_kernel(name, warp_count, GROUPS=groups, BLOCK=block, TOP_K=top_k, RANKS=ranks)
    return kernel, groups


class Addend(NamedTuple):
    """`scale` times `values`, or with `routes`, times each token's weighted sum of its rows."""

    values: Tensor
    scale: float
    routes: Routes = NO_ROUTES
    host_experts: int = 0  # the address of `CudaRoutingOps.host_experts`, if it applies


class Norm(NamedTuple):
    weight: CudaWeights
    epsilon: float
    centred: bool
    y: Tensor
    group_size: int


def _overlaps(a: Tensor, b: Tensor) -> bool:
    return a.address < b.address + b.row_count * b.stride and (
        b.address < a.address + a.row_count * a.stride
    )


class NormFusion:
    """A deferred launch that can include a norm. Calling it launches it."""

    def fuse_norm(self, x: Tensor, norm: Norm) -> bool:
        """Append `norm` of `x` if possible, and return whether it was appended."""
        raise NotImplementedError


@dataclass(slots=True)
class RowLaunch(NormFusion):
    """x += addend, then norm.y = norm(x) + bias. Each step is optional."""

    context: CudaContext
    x: Tensor
    addend: Addend | None = None
    norm: Norm | None = None
    bias: int = 0

    def fuse_norm(self, x: Tensor, norm: Norm) -> bool:
        if self.norm or not self.addend or x != self.x or norm.group_size != x.width:
            return False
        if _overlaps(norm.y, self.addend.values):  # another program may not have read it yet
            return False
        self.norm = norm
        return True

    def fuse_bias(self, y: Tensor, bias: CudaWeights) -> bool:
        """As `fuse_norm`, for `add_bias`."""
        if self.bias or not self.norm or y != self.norm.y:
            return False
        self.bias = bias.address
        return True

    def __call__(self) -> None:
        context, x, norm = self.context, self.x, self.norm
        values, scale, routes, host_experts = self.addend or Addend(NO_TENSOR, 0.0)
        if not (norm or routes.top_k):
            return launch_elementwise(context, "add", x, values, scale)
        group_size, norm_arguments = x.width, (0, 0, 0, 1, 0.0, 0)
        if norm:
            weight, epsilon, centred, y, group_size = norm
            weights = weight.address, weight.layout.vector_length // group_size
            norm_arguments = y.address, y.stride, *weights, epsilon, int(centred)
        kernel, program_groups = _get_norm_kernel(group_size, routes.top_k, get_block_size(context))
        group_count = x.width // group_size
        context.launch(
            kernel,
            (ceil_div(x.row_count * group_count, program_groups),),
            *(x.address, x.stride, x.row_count, group_count, group_size),
            *(values.address, values.stride, scale),
            *(routes.expert_indices, routes.weights, routes.row_indices),
            *(host_experts, context.mirror_offset),
            *norm_arguments,
            self.bias,
        )
