"""The GPU's `Device`. The workspace and the KV cache are in VRAM; weights are there or in RAM."""

import threading
from collections.abc import Sequence

import numpy as np

from flashstream.kernels.cpu.device import CpuDevice, view_host_bytes
from flashstream.kernels.cuda.ops import CudaOps
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.driver import Driver
from flashstream.kernels.cuda.runtime.graph import CudaGraph
from flashstream.kernels.cuda.runtime.stream import Stream
from flashstream.kernels.cuda.spans import upload_spans
from flashstream.store.vram_buffers import STAGING_BYTES, VramBuffers

EVENT_COUNT = 16  # a reused event is only later than the one that it stands for


class CudaDevice:
    def __init__(self, driver: Driver, nbytes: int, buffers: VramBuffers, host: CpuDevice) -> None:
        """Allocate `nbytes` of VRAM, and pin the arena of `host`. The caller closes `driver`."""
        self.context = context = CudaContext(driver, nbytes, buffers, host)
        self.memory, self.host_memory = context.memory, host.host_memory
        self._host, self._stream = host, context.stream
        self.submit, self.get_ticks = host.submit, host.get_ticks
        self.attach_service, self.get_stall_ticks = host.attach_service, host.get_stall_ticks
        self._events, self._event_count = [context.create_event() for _ in range(EVENT_COUNT)], 0
        self._download_stream, self._download_lock = Stream(driver), threading.Lock()
        self._download_buffer = context.allocate_pinned(STAGING_BYTES)
        context.pin_host_arena()
        if not driver.properties.is_interpreted:
            source = range(start := self._download_buffer.ctypes.data, start + STAGING_BYTES)
            context.rates.measure_link(context.upload_stream, context.scratch, source)
        self.ops = CudaOps(context)

    def get_host_view(self, address: int, nbytes: int) -> np.ndarray:
        return view_host_bytes(address + self.context.mirror_offset, nbytes)

    def read_bytes(self, address: int, nbytes: int) -> np.ndarray:
        if is_mirrored := address + nbytes <= self.context.workspace.stop:
            self.context.start_download(address, nbytes)
        self._stream.synchronize()
        return (self.get_host_view if is_mirrored else self.copy_to_host)(address, nbytes)

    def copy_to_host(self, address: int, nbytes: int) -> np.ndarray:
        result, buffer = np.empty(nbytes, np.uint8), self._download_buffer
        with self._download_lock:
            for start in range(0, nbytes, len(buffer)):
                part = result[start : start + len(buffer)]
                self._download_stream.copy(buffer.ctypes.data, address + start, len(part))
                self._download_stream.synchronize()
                part[:] = buffer[: len(part)]
        return result

    def write_array(self, address: int, values: np.ndarray) -> None:
        arena, source = self.host_memory, values.ctypes.data
        if is_pinned := arena.start <= source < arena.end and values.flags.c_contiguous:
            self._stream.copy(address, source, values.nbytes)
        else:
            self.context.write(address, values)
        if is_pinned or address >= self.context.workspace.stop:
            self._stream.synchronize()  # disk reads and `copy_to_host` do not wait for this stream

    def publish_spans(self, tables: Sequence[np.ndarray], pool_count: int) -> list[int]:
        return upload_spans(self.context, tables, pool_count)

    @property
    def is_repeatable(self) -> bool:
        return self.context.is_repeatable

    def set_repeatable(self, is_repeatable: bool) -> None:
        self.context.is_repeatable = is_repeatable

    def record_event(self) -> int:
        self._event_count += 1
        self._stream.record(self._events[self._event_count % EVENT_COUNT])
        return self._event_count

    def wait_for_event(self, event: int) -> None:
        self._host.synchronize()
        self._events[event % EVENT_COUNT].synchronize()

    def synchronize(self) -> None:
        """RAM is free once it is copied, so this does not wait for the GPU's kernels."""
        self._host.synchronize()
        for wait_for_uploads in self.context.upload_barriers:
            wait_for_uploads()

    def discard_queue(self) -> None:
        self._host.discard_queue()
        self._stream.deferred = self._stream.captured_commands = None
        self._stream.synchronize()
        self.context.upload_stream.synchronize()
        for reset in self.context.reset_callbacks:
            reset()

    def create_graph(self) -> CudaGraph | None:
        return CudaGraph(self.context.driver, self._stream) if self.context.can_capture else None

    def replay_graph(self, graph: CudaGraph, break_index: int) -> int:
        return graph.replay(break_index)

    def close(self) -> None:
        self._host.discard_queue()
