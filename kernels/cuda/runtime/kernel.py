"""A Triton kernel with its compile-time constants, named without importing Triton.

A kernel's run-time parameters are annotated `tl.int64`, `tl.int32` or `tl.float32`, and come before
its `tl.constexpr` ones. Addresses are int64.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Kernel:
    """Compared by identity, which is fast. Its `repr` identifies it between processes."""

    name: str  # "module:function", relative to `kernels.cuda`
    warp_count: int
    stage_count: int  # of software pipelining
    constants: dict[str, Any]
    max_registers: int = 0  # per thread; 0 leaves it to the assembler

    def import_function(self) -> Any:
        """Return the Triton function. Only the compiler and the simulator call this."""
        module, function = self.name.split(":")
        return getattr(import_module(f"flashstream.kernels.cuda.{module}"), function)


@cache
def get_kernel(
    name: str,
    warp_count: int = 4,
    stage_count: int = 1,
    max_registers: int = 0,
    **constants: Hashable,
) -> Kernel:
    """Each of `constants` must be picklable, and have a `repr` that shows its whole value."""
    return Kernel(name, warp_count, stage_count, constants, max_registers)


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: tuple[int | float, ...]


class Copy(NamedTuple):
    """Each address is in VRAM or in pinned RAM."""

    target: int
    source: int
    nbytes: int


Command = Launch | Copy


class Cubin(NamedTuple):
    """A compiled kernel."""

    symbol: str
    parameter_codes: str  # those of `struct`, without `SCRATCH_PARAMETER_CODES`
    thread_count: int
    shared_bytes: int
    code: bytes


SCRATCH_PARAMETER_CODES = "qq"  # Triton appends two pointers, which these kernels leave null
