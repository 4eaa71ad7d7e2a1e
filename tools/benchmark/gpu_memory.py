"""Limit and measure the VRAM that another process has."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pynvml

from flashstream.kernels.cuda.runtime.cuda_driver import CudaDriver
from flashstream.systems import machine
from flashstream.utils.sizes import MIB

POLL_INTERVAL_S = 0.1
MARGIN_BYTES = 16 * MIB  # as a budget may not exceed what is free


@dataclass
class VramUsage:
    peak_bytes: int = 0


def query_vram() -> pynvml.c_nvmlMemory_t:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))


@contextmanager
def limit_vram(nbytes: int | None) -> Iterator[None]:
    """Allocate all but `nbytes` of the GPU's free memory, so that it acts as a smaller one."""
    with closing(CudaDriver(machine.get_kernel_directory())) as driver:
        if nbytes and (excess_bytes := query_vram().free - nbytes - MARGIN_BYTES) > 0:
            driver.allocate_vram(excess_bytes)
        yield


@contextmanager
def track_vram() -> Iterator[VramUsage]:
    """Poll for the peak of the VRAM that is allocated inside the block."""
    usage, initial_bytes, finished = VramUsage(), query_vram().free, threading.Event()

    def poll_usage() -> None:
        while not finished.wait(POLL_INTERVAL_S):
            usage.peak_bytes = max(usage.peak_bytes, initial_bytes - query_vram().free)

    (thread := threading.Thread(target=poll_usage)).start()
    try:
        yield usage
    finally:
        finished.set()
        thread.join()
