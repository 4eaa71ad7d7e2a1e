"""Triton functions that turn a kernel's int64 addresses into pointers."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def to_pointer(address, dtype: tl.constexpr):
    return address.to(tl.pointer_type(dtype))


@triton.jit
def to_aligned_pointer(address, dtype: tl.constexpr):
    """`address` must be a multiple of 16. Knowing that, the compiler can use 16-byte accesses."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)
