"""The Python half of the thread pool: a queue of launches that runs without the GIL."""

import struct
import threading
import time
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime.abi import QUEUE_CAPACITY, USABLE_CAPACITY
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.device import ReadService
from flashstream.kernels.records import bind_function
from flashstream.store.layouts import round_up
from flashstream.systems import system

SPIN_TIMEOUT_S = 2e-3  # how long an idle thread spins: longer than Python takes between tokens
_CLOCK_SAMPLE_S = 2e-4
_LAUNCH_BYTES = abi.LAUNCH_WORDS * 8
_PACKERS = [
    struct.Struct(f"{abi.ARGUMENTS + count}q").pack_into for count in range(abi.MAX_ARGUMENTS + 1)
]


class ThreadPool:
    def __init__(self, library: KernelLibrary, thread_count: int, scratch_bytes: int) -> None:
        def bind(name: str, argument_count: int) -> Callable[..., None]:
            return bind_function(library[name], argument_count)

        self._library, self._read_clock = library, bind("read_clock", 1)
        self._submit, self._wait = bind("submit_launches", 2), bind("wait_for_launches", 4)
        self._run_worker, self._replay = bind("run_worker", 2), bind("replay_graph", 7)
        self._counters = array("q", [0] * abi.CONTROL_WORDS)
        self._control = self._counters.buffer_info()[0]
        # NumPy would ask for huge pages, so that even an unused context cost 2 MiB a thread.
        memory = system.allocate_pages(thread_count * (scratch_bytes + 64))
        self._scratches = np.frombuffer(memory, np.uint8).reshape(thread_count, -1)
        self._scratch, *worker_scratches = (
            round_up(row.ctypes.data, 64) for row in self._scratches
        )
        queue = np.zeros(QUEUE_CAPACITY * _LAUNCH_BYTES, np.uint8)
        self._queue, self._counters[abi.QUEUE] = queue.data, queue.ctypes.data
        self._queued = self._submitted = self._finished = 0
        self._closed = False
        self.captured_launches: array[int] | None = None  # if set, receives a copy of each launch
        self._ticks_per_s = self._measure_tick_rate()
        self._counters[abi.SPIN_TICKS] = int(SPIN_TIMEOUT_S * self._ticks_per_s)
        self._counters[abi.THREAD_COUNT] = thread_count
        self._service_arrays: Sequence[np.ndarray] = ()
        self._handle_stall: Callable[[], None] = lambda: None
        self._wake_events = [threading.Event() for _ in worker_scratches]
        for arguments in zip(self._wake_events, worker_scratches, strict=True):
            threading.Thread(target=self._run_thread, args=arguments, daemon=True).start()

    def _measure_tick_rate(self) -> float:
        """Return clock ticks per second: from 24 million on an M1 to several billion on x86."""
        self.read_ticks()  # the first call is slow
        start_ticks, start_time = self.read_ticks()[0], time.perf_counter()
        while time.perf_counter() - start_time < _CLOCK_SAMPLE_S:
            pass
        return (self.read_ticks()[0] - start_ticks) / (time.perf_counter() - start_time)

    def _run_thread(self, wake_event: threading.Event, scratch: int) -> None:
        while not self._closed:
            wake_event.wait()
            wake_event.clear()  # first, or a wakeup during the wait for the GIL would be lost
            self._run_worker(self._control, scratch)

    def _wake_workers(self) -> None:
        for wake_event in self._wake_events:
            if not wake_event.is_set():
                wake_event.set()

    def attach_service(self, service: ReadService) -> float:
        """Have the threads call `service` from now on, and return the clock's ticks per second."""
        self._service_arrays, self._handle_stall = service.arrays, service.handle_stall
        self._counters[abi.SERVICE_STATE] = service.arrays[0].ctypes.data
        self._counters[abi.SERVICE_FUNCTION] = service.function
        return self._ticks_per_s

    def launch(
        self, kernel: str, task_count: int, arguments: tuple[int, ...], multiplier_address: int = 0
    ) -> None:
        """Queue `kernel(task, scratch, *arguments)` for each of `task_count` tasks.

        If `multiplier_address` is not 0, the int64 there multiplies `task_count` at dispatch.
        """
        queued = self._queued
        if queued - self._finished >= USABLE_CAPACITY:
            self._finished = self._counters[abi.DISPATCHED] - 1  # a replay may have advanced it
            if queued - self._finished >= USABLE_CAPACITY:
                self.synchronize()
        offset, pack = queued % QUEUE_CAPACITY * _LAUNCH_BYTES, _PACKERS[len(arguments)]
        function = self._library[kernel] if kernel else 0
        pack(self._queue, offset, function, task_count, multiplier_address, *arguments)
        self._queued = queued + 1
        if self.captured_launches is not None:
            self.captured_launches.frombytes(self._queue[offset : offset + _LAUNCH_BYTES])

    def repeat_launches(self, launch_count: int, flag: np.ndarray) -> None:
        """Run the last `launch_count` launches again, as long as they leave `flag[0]` set."""
        assert launch_count < abi.MAX_LOOP_LAUNCHES
        self.launch("", -launch_count, (), flag.ctypes.data)

    def _resume_workers(self) -> None:
        self._counters[abi.IS_SUSPENDED] = 0
        self._wake_workers()

    def replay(self, launches: int, breaks: int, break_index: int) -> int:
        """Replay a graph from `break_index`, and return the index of the break that stopped it.

        `launches` and `breaks` are the addresses of the graph's arrays. The workers continue with
        any queued launches.
        """
        counters, position = self._counters, 0
        while True:
            self._resume_workers()
            graph = launches, breaks, break_index, position
            self._replay(self._control, self._scratch, self._queued, *graph)
            self._queued = self._submitted = counters[abi.SUBMITTED]
            break_index, position = counters[abi.BREAK_INDEX], counters[abi.REPLAY_POSITION]
            if not counters[abi.IS_SUSPENDED]:
                return break_index
            self._handle_stall()

    def read_ticks(self) -> tuple[int, int]:
        """Return the CPU clock, and the total ticks spent in launches of several tasks."""
        now = array("q", [0])
        self._read_clock(now.buffer_info()[0])
        return now[0], self._counters[abi.PARALLEL_TICKS]

    def get_stall_ticks(self) -> int:
        """Return the total ticks for which launches have waited for reads."""
        return self._counters[abi.STALL_TICKS]

    def submit(self) -> None:
        """Start the workers on the queue, without waiting."""
        if self._submitted < self._queued:
            self._submitted = self._queued
            self._wake_workers()
            self._submit(self._control, self._queued)

    def synchronize(self) -> None:
        if self._finished < self._queued:
            self.wait_event(self._queued)
            self._finished = self._queued

    def record_event(self) -> int:
        return self._queued

    def wait_event(self, event: int) -> None:
        """Run tasks until all launches before `event` complete. The workers continue after that."""
        self._submitted = self._queued
        while True:
            self._resume_workers()
            self._wait(self._control, self._scratch, self._queued, event)
            if not self._counters[abi.IS_SUSPENDED]:
                return
            self._handle_stall()

    def discard_pending(self) -> None:
        """Drop the launches that have not started, and wait for the others."""
        self._queued, self._counters[abi.IS_DISCARDING] = self._counters[abi.SUBMITTED], 1
        self._handle_stall, handle_stall = lambda: None, self._handle_stall
        try:
            self.wait_event(self._queued)
        finally:
            self._handle_stall, self._counters[abi.IS_DISCARDING] = handle_stall, 0

    def close(self) -> None:
        self.discard_pending()
        self._closed, self._handle_stall = True, lambda: None  # which would keep the arena alive
        self._wake_workers()
