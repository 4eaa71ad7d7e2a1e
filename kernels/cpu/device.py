"""The CPU's `Device`: an arena in RAM, and a thread pool whose queue is the stream."""

import ctypes
from collections.abc import Sequence

import numpy as np

from flashstream.kernels.cpu.ops import CpuOps
from flashstream.kernels.cpu.runtime.abi import SCRATCH_BYTES
from flashstream.kernels.cpu.runtime.graph import CpuGraph
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.cpu.runtime.thread_pool import ThreadPool
from flashstream.store.arena import Arena
from flashstream.store.encodings import ENCODINGS
from flashstream.systems import machine
from flashstream.systems.hardware import Capabilities, OptionalOperation
from flashstream.utils.activations import CLAMPED_GLU, DRELU, FATRELU, LIMITED_SILU

_ANY_BYTES = ctypes.c_char * (1 << 46)
_ACTIVATIONS = "silu", "gelu_tanh", "relu", "relu2", CLAMPED_GLU, LIMITED_SILU, FATRELU, DRELU
HETEROGENEOUS_TASKS_PER_THREAD = 3  # so that fast cores can take more tasks than slow ones

CAPABILITIES = Capabilities(
    encodings=frozenset(ENCODINGS),
    operations=frozenset(OptionalOperation),
    activations=frozenset(_ACTIVATIONS),
    kv_bits=frozenset({8, 16}),
    supports_mixed_gate_up=True,
    scratch_bytes_per_thread=SCRATCH_BYTES,
)


def view_host_bytes(address: int, nbytes: int) -> np.ndarray:
    return np.frombuffer(memoryview(_ANY_BYTES.from_address(address)), np.uint8, nbytes)


class CpuDevice:
    is_repeatable = True

    def __init__(self, library: KernelLibrary, thread_count: int, nbytes: int = 0) -> None:
        self.memory = self.host_memory = Arena(nbytes)
        self._pool = pool = ThreadPool(library, thread_count, SCRATCH_BYTES)
        is_heterogeneous = machine.exceeds_performance_cores(thread_count)
        tasks_per_thread = HETEROGENEOUS_TASKS_PER_THREAD if is_heterogeneous else 1
        self.ops = CpuOps(pool, thread_count * tasks_per_thread, library)
        self.submit, self.synchronize, self.close = pool.submit, pool.synchronize, pool.close
        self.record_event, self.get_ticks = pool.record_event, pool.read_ticks
        self.discard_queue, self.attach_service = pool.discard_pending, pool.attach_service
        self.get_stall_ticks = pool.get_stall_ticks

    get_host_view = staticmethod(view_host_bytes)

    def read_bytes(self, address: int, nbytes: int) -> np.ndarray:
        self.synchronize()
        return view_host_bytes(address, nbytes)

    def copy_to_host(self, address: int, nbytes: int) -> np.ndarray:
        return view_host_bytes(address, nbytes).copy()

    def write_array(self, address: int, values: np.ndarray) -> None:
        view_host_bytes(address, values.nbytes)[:] = values.ravel().view(np.uint8)

    def publish_spans(self, tables: Sequence[np.ndarray], pool_count: int) -> list[int]:
        return [table.ctypes.data for table in tables]

    def set_repeatable(self, is_repeatable: bool) -> None:
        """The CPU's results are always repeatable."""

    def wait_for_event(self, event: int) -> None:
        self._pool.wait_event(event)

    def create_graph(self) -> CpuGraph:
        return CpuGraph(self._pool)

    def replay_graph(self, graph: CpuGraph, break_index: int) -> int:
        return self._pool.replay(*graph.addresses, break_index)
