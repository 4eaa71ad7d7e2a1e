"""The driver that tests use: the real one if there is a GPU, and otherwise the simulated one."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import torch
from compiler_worker import build_cubins, disable_interpreter
from simulated_gpu import SimulatedDriver

from flashstream.systems.machine import get_kernel_directory

HAS_GPU = torch.cuda.is_available() and not os.environ.get("FLASHSTREAM_TEST_SIMULATED")


@cache
def _start_compiler():
    return ProcessPoolExecutor(1, get_context("spawn"), disable_interpreter)


def compile_in_worker(kernels, capability):
    """One process serves all tests, as starting Triton takes longer than compiling most kernels."""
    return _start_compiler().submit(build_cubins, kernels, capability).result()


def open_driver(seed=0):
    if not HAS_GPU:
        return SimulatedDriver(seed)
    from flashstream.kernels.cuda.runtime.cuda_driver import CudaDriver

    driver = CudaDriver(get_kernel_directory())
    driver.library.run_compiler = compile_in_worker
    return driver
