"""The FFN activations in Triton, fused into a matmul kernel or as a separate kernel."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.pointwise.elementwise import locate_elements
from flashstream.kernels.cuda.runtime.pointers import to_pointer
from flashstream.utils import activations

CLAMP = tl.constexpr(activations.CLAMPED_GLU_LIMIT)
CLAMPED_SLOPE = tl.constexpr(activations.CLAMPED_GLU_SLOPE)


@triton.jit
def _clamp_min(x, floor):
    """Propagate NaN, which `tl.maximum` does not."""
    return tl.where(x < floor, floor, x)


@triton.jit
def _clamp_max(x, ceiling):
    return tl.where(x > ceiling, ceiling, x)


@triton.jit
def apply_activation(gate, up, NAME: tl.constexpr, BOUND: tl.constexpr):
    if NAME == "silu":
        activated = gate * tl.sigmoid(gate)
    elif NAME == "gelu_tanh":
        activated = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif NAME == "relu":
        activated = _clamp_min(gate, 0.0)
    elif NAME == "relu2":
        activated = _clamp_min(gate, 0.0) * _clamp_min(gate, 0.0)
    elif NAME == "fatrelu":
        activated = tl.where(gate < BOUND, 0.0, gate)
    elif NAME == "drelu":
        activated, up = _clamp_min(gate, 0.0), _clamp_min(up, 0.0)
    elif NAME == "limited_silu":
        gate, up = _clamp_max(gate, BOUND), _clamp_min(_clamp_max(up, BOUND), -BOUND)
        activated = gate * tl.sigmoid(gate)
    else:
        gate, up = _clamp_max(gate, CLAMP), _clamp_min(_clamp_max(up, CLAMP), -CLAMP) + 1.0
        activated = gate * tl.sigmoid(gate * CLAMPED_SLOPE)
    return activated * up


@triton.jit
def activate(
    x: tl.int64,
    x_stride: tl.int64,
    y: tl.int64,
    y_stride: tl.int64,
    row_count: tl.int32,
    width: tl.int32,
    NAME: tl.constexpr,
    BOUND: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows, columns, mask = locate_elements(row_count, width, BLOCK)
    sources = to_pointer(x + rows * x_stride, tl.float32) + columns * (2 if IS_GATED else 1)
    gate = tl.load(sources, mask, 0.0)
    up = tl.load(sources + 1, mask, 0.0) if IS_GATED else tl.full((BLOCK,), 1, tl.float32)
    values = apply_activation(gate, up, NAME, BOUND)
    tl.store(to_pointer(y + rows * y_stride, tl.float32) + columns, values, mask)
