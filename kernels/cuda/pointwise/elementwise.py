"""The kernel for elementwise operators. Its operation is an argument, so it compiles only once."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.pointwise.launches import OPERATIONS
from flashstream.kernels.cuda.runtime.pointers import to_pointer

CLEAR, COPY, ADD, SIGMOID, SILU = (
    tl.constexpr(OPERATIONS.index(name)) for name in ("clear", "copy", "add", "sigmoid", "silu")
)


@triton.jit
def locate_elements(row_count, width, BLOCK: tl.constexpr):
    """Return the rows and the columns of this program's elements, and the mask of valid ones."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = indices // width
    return rows, indices - rows * width, rows < row_count


@triton.jit
def apply_elementwise(
    y: tl.int64,
    y_stride: tl.int64,
    x: tl.int64,
    x_stride: tl.int64,
    x_column_step: tl.int32,  # 0 broadcasts the first column
    row_count: tl.int32,
    width: tl.int32,
    operation: tl.int32,
    scale: tl.float32,
    BLOCK: tl.constexpr,
):
    rows, columns, mask = locate_elements(row_count, width, BLOCK)
    targets = to_pointer(y + rows * y_stride, tl.float32) + columns
    sources = to_pointer(x + rows * x_stride, tl.float32) + columns * x_column_step
    operands = tl.load(sources, mask & (operation != CLEAR), 0.0)
    values = tl.load(targets, mask & (operation > COPY), 0.0)
    if operation <= COPY:
        values = operands
    elif operation == ADD:
        values = tl.fma(operands, scale, values)
    elif operation == SIGMOID:
        values *= tl.sigmoid(operands)
    elif operation == SILU:
        values *= operands * tl.sigmoid(operands)
    else:
        values *= operands
    tl.store(targets, values, mask)
