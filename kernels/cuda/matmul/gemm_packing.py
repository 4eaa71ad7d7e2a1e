"""The kernel that converts the inputs of a prefill matmul to an `InputFormat`, `INPUTS`."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.matmul.words import to_ranked_pointers
from flashstream.kernels.cuda.pointwise.activations import apply_activation
from flashstream.kernels.cuda.runtime.pointers import to_pointer

PEAK_EXPONENT = tl.constexpr(14)  # of a packed row's largest value: float16 ends below 2 ** 16


@triton.jit
def to_value_pointers(rows, INPUTS: tl.constexpr):
    """Convert the addresses of packed `rows` to aligned pointers to their values."""
    wide_dtype: tl.constexpr = tl.bfloat16 if INPUTS.is_split else tl.float32
    return to_ranked_pointers(rows, tl.float16 if INPUTS.value_bytes == 2 else wide_dtype, 1, 16)


@triton.jit
def _load_values(rows, index, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr):
    """Return float32 [row, index], with zeros past the end of a row."""
    mask = (index < INPUTS.length)[None, :]
    if ACTIVATION is None:
        values = tl.load(rows[:, None] + index[None, :], mask, 0.0)
    else:
        if ACTIVATION.is_gated:
            column = tl.arange(0, 2 * index.shape[0])[None, :]
            pairs = tl.load(rows[:, None] + column, column < 2 * INPUTS.length, 0.0)
            gate, up = tl.split(tl.reshape(pairs, (rows.shape[0], index.shape[0], 2)))
        else:
            gate = tl.load(rows[:, None] + index[None, :], mask, 0.0)
            up = tl.full(gate.shape, 1, tl.float32)
        NAME: tl.constexpr = ACTIVATION.name
        BOUND: tl.constexpr = ACTIVATION.bound
        values = tl.where(mask, apply_activation(gate, up, NAME, BOUND), 0.0)
    return values


@triton.jit
def _store_packed(values, targets, INPUTS: tl.constexpr):
    """Pack each row of float32 `values`, padded with zeros, at its address in `targets`."""
    T: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    index = tl.arange(0, K)
    scales = tl.full((T,), 1, tl.float32)
    if INPUTS.value_bytes == 2:
        # Powers of two scale exactly. NaN and infinity stay what they are.
        exponents = tl.max(values.to(tl.int32, bitcast=True) >> 23 & 255, 1)
        exponents = tl.maximum(exponents - PEAK_EXPONENT, 1)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
        reciprocals = (254 - exponents << 23).to(tl.float32, bitcast=True)
        values = (values * reciprocals[:, None]).to(tl.float16)
    if INPUTS.bit_order is not None:
        BITS: tl.constexpr = len(INPUTS.bit_order) - 1
        values = tl.reshape(values, (T * K >> BITS,) + (2,) * BITS)
        values = tl.reshape(tl.permute(values, INPUTS.bit_order), (T, K))
    pointers = to_value_pointers(targets, INPUTS)[:, None] + index[None, :]
    dtype: tl.constexpr = pointers.dtype.element_ty
    mask = (index < INPUTS.padded_length)[None, :]
    tl.store(pointers, values.to(dtype), mask)
    if INPUTS.is_split:
        residuals = values - values.to(dtype).to(tl.float32)
        tl.store(pointers + INPUTS.padded_length, residuals.to(dtype), mask)
    tl.store(to_pointer(targets + INPUTS.scale_offset, tl.float32), scales)


@triton.jit
def pack_rows(
    x: tl.int64,
    x_stride: tl.int64,
    packed: tl.int64,
    packed_stride: tl.int64,
    row_count: tl.int32,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    T: tl.constexpr,
    K: tl.constexpr,
):
    """Pack `T` whole rows. The grid's second axis selects a block of a block-diagonal matrix."""
    row = tl.minimum(tl.program_id(0) * T + tl.arange(0, T), row_count - 1)
    block, index = tl.program_id(1), tl.arange(0, K)
    sources = x + row * x_stride + block * (4 * INPUTS.length)
    sources = to_ranked_pointers(sources, tl.float32, 1, ALIGNMENT)
    targets = packed + (block * row_count + row) * packed_stride
    _store_packed(_load_values(sources, index, INPUTS, ACTIVATION), targets, INPUTS)
