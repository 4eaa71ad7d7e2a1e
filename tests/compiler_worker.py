"""The functions of the process that compiles GPU kernels for the tests."""

import os


def disable_interpreter():
    os.environ["TRITON_INTERPRET"] = "0"


def build_cubins(kernels, capability):
    from flashstream.kernels.cuda.runtime.compiler import build_cubin

    return [build_cubin(kernel, capability) for kernel in kernels]
