"""What CUDA's driver costs: its memory, graph nodes, a round trip, and copies from pinned RAM."""

import time
from collections.abc import Callable
from contextlib import closing

import psutil

from flashstream.kernels.cuda.runtime.cuda_driver import CudaDriver
from flashstream.kernels.cuda.runtime.kernel import Launch, get_kernel
from flashstream.kernels.cuda.runtime.stream import Event, Stream
from flashstream.systems import machine
from flashstream.utils.sizes import MIB
from tools.benchmark.gpu_memory import query_vram
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner

NODE_COUNT, EXPERT_BYTES, LARGE_COPY_BYTES = 500, 3 * MIB, 256 * MIB


def _time_call(call: Callable[[], object], repetition_count: int = 30) -> float:
    """Return the median duration in seconds."""
    durations = []
    for _ in range(repetition_count):
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return sorted(durations)[repetition_count // 2]


def benchmark_driver(runner: Runner) -> Rows:
    free_bytes, resident_bytes = query_vram().free, psutil.Process().memory_info().rss
    with closing(CudaDriver(machine.get_kernel_directory())) as driver:
        stream, event = Stream(driver), Event(driver)
        empty_launch = Launch(get_kernel("runtime.empty_kernel:do_nothing"), (1, 1, 1), ())
        graphs = [driver.create_graph([empty_launch] * count) for count in (1, NODE_COUNT)]
        yield {
            "GPU": driver.properties.name,
            "Context's VRAM, MiB": (free_bytes - query_vram().free) / MIB,
            "Context's RAM, MiB": (psutil.Process().memory_info().rss - resident_bytes) / MIB,
        }
        vram, ram = driver.allocate_vram(LARGE_COPY_BYTES), driver.allocate_pinned(LARGE_COPY_BYTES)

        def time_command(queue_command: Callable[[], None]) -> float:
            return _time_call(lambda: (queue_command(), stream.record(event), event.synchronize()))

        one_s, many_s = (
            time_command(lambda graph=graph: driver.launch_graph(stream.handle, graph))
            for graph in graphs
        )
        expert_s = time_command(lambda: stream.copy(vram, ram, EXPERT_BYTES))
        upload_s = time_command(lambda: stream.copy(vram, ram, LARGE_COPY_BYTES))
        download_s = time_command(lambda: stream.copy(ram, vram, LARGE_COPY_BYTES))
        yield {
            "Empty graph node, us": (many_s - one_s) / (NODE_COUNT - 1) * 1e6,
            "Round trip, us": one_s * 1e6,
            "Upload of 3 MiB, us": expert_s * 1e6,
            "Upload, GB/s": LARGE_COPY_BYTES / upload_s / 1e9,
            "Download, GB/s": LARGE_COPY_BYTES / download_s / 1e9,
        }
