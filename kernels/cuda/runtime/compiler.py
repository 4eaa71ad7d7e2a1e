"""Compile kernels to cubins. This needs no GPU, no torch and no C compiler.

It runs in a subprocess, so that the process that runs a model never imports Triton. It reads a
pickled compute capability and list of kernels, and writes the pickled list of their `Cubin`s.
"""

import inspect
import os
import pickle
import sys
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from flashstream.kernels.cuda.runtime.kernel import Cubin, Kernel

_TYPE_NAMES = {tl.int64: "i64", tl.int32: "i32", tl.float32: "fp32"}
_STRUCT_CODES = {"i64": "q", "i32": "i", "fp32": "f"}


def get_parameter_types(kernel: Kernel) -> dict[str, Any]:
    """Return the Triton type of each run-time parameter."""
    function = kernel.import_function().fn
    annotations, names = inspect.get_annotations(function), inspect.signature(function).parameters
    return {name: annotations[name] for name in names if name not in kernel.constants}


def compile_kernel(kernel: Kernel, capability: int) -> Any:
    """Return Triton's compiled kernel, whose `asm` has every stage."""
    function = kernel.import_function()
    types = {name: _TYPE_NAMES[dtype] for name, dtype in get_parameter_types(kernel).items()}
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    options = {"num_warps": kernel.warp_count, "num_stages": kernel.stage_count}
    options["enable_fp_fusion"] = True
    if kernel.max_registers:
        options["maxnreg"] = kernel.max_registers
    source = ASTSource(function, signature, dict(kernel.constants))
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def build_cubin(kernel: Kernel, capability: int) -> Cubin:
    compiled = compile_kernel(kernel, capability)
    metadata, types = compiled.metadata, get_parameter_types(kernel).values()
    assert not metadata.global_scratch_size, f"{kernel.name} needs a scratch pointer"
    codes = "".join(_STRUCT_CODES[_TYPE_NAMES[dtype]] for dtype in types)
    thread_count = 32 * metadata.num_warps
    return Cubin(metadata.name, codes, thread_count, metadata.shared, compiled.asm["cubin"])


def main() -> None:
    capability, kernels = pickle.load(sys.stdin.buffer)
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # Triton prints its diagnostics
        pickle.dump([build_cubin(kernel, capability) for kernel in kernels], output)


if __name__ == "__main__":
    main()
