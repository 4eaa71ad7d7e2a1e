"""A reader with a modelled latency and rate on a simulated clock, so that no test is timed.

A read's memory is poisoned when it starts and filled only when it completes. So a kernel that runs
too early, or a slot that is reused too soon, changes the logits.
"""

import ctypes
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np

from flashstream.kernels.cpu.runtime import thread_pool
from flashstream.store.reads import FileRead, GatherRead
from flashstream.streaming import reader
from flashstream.streaming.dry_run import NullDrive


class ModelledDrive(NullDrive):
    """The experts' `Drive`, on a `ModelledDisk`. Only a blocking call advances the clock."""

    def __init__(self, disk, paths):
        super().__init__()
        self._disk, self._paths, self._reads = disk, paths, {}

    def start_request(self, tag, file_index, offset, nbytes, address):
        self._reads[tag] = FileRead(self._paths[file_index], offset, nbytes, address)
        self._disk.submit([self._reads[tag]])

    def take_completions(self, may_block):
        if may_block:
            self._disk.wait_for_any(self._reads.values())
        self._disk.poll()
        tags = [tag for tag, read in self._reads.items() if not read.outstanding]
        return [(tag, self._reads.pop(tag).read_bytes, 0) for tag in tags]

    def cancel(self):
        while self._reads:
            self._disk.wait(self._reads.popitem()[1])


def _list_requests(read):
    """Return each request's file offset, and the iovecs that it fills."""
    if not isinstance(read, GatherRead):
        return [(read.offset, [(read.address, read.nbytes)])]
    iovecs = (read.iovecs[start:end].tolist() for start, end in pairwise(read.iovec_bounds))
    return list(zip(read.offsets.tolist(), iovecs, strict=True))


def _synchronized(method):
    """The pool's threads and the host may call the disk at once."""

    def call(self, *arguments):
        with self._lock:
            return method(self, *arguments)

    return call


@dataclass
class ModelledDisk:
    bytes_per_s: float = 1e9
    latency_s: float = 1e-4
    jitter_s: float = 0.0  # the maximum random extra latency, which reorders completions
    seed: int = 0
    description = "modelled"

    def __post_init__(self):
        self._rng, self._lock = np.random.default_rng(self.seed), threading.RLock()
        self._files, self._in_flight, self._free_at = {}, [], 0.0
        self.now = self.waited_s = self.computed_s = 0.0
        self.read_bytes = self.reordered_count = 0

    def open(self, kernels, paths):
        self._files = {path: path.open("rb", buffering=0) for path in paths}
        return self

    def fileno(self, path):
        return self._files[path].fileno()

    @_synchronized
    def submit(self, reads):
        """Queue `reads`. Transfers are serial, and latencies overlap."""
        for read in reads:
            self._free_at = max(self._free_at, self.now) + read.nbytes / self.bytes_per_s
            end_time = self._free_at + self.latency_s + self.jitter_s * self._rng.random()
            self.reordered_count += any(
                end_time < other_end_time for other_end_time, _ in self._in_flight
            )
            self._in_flight.append((end_time, read))
            self.read_bytes += read.nbytes
            for _, buffers in _list_requests(read):
                for address, nbytes in buffers:
                    ctypes.memset(address, 0xFF, nbytes)

    def _complete_read(self, read):
        for offset, buffers in _list_requests(read):
            self._files[read.path].seek(offset)
            data, position = self._files[read.path].read(sum(n for _, n in buffers)), 0
            for address, nbytes in buffers:
                ctypes.memmove(address, data[position : position + nbytes], nbytes)
                position += nbytes
            read.complete_request(len(data))

    @_synchronized
    def poll(self):
        for end_time, read in sorted(self._in_flight, key=lambda entry: entry[0]):
            if end_time <= self.now:
                self._complete_read(read)
        self._in_flight = [entry for entry in self._in_flight if entry[0] > self.now]

    @_synchronized
    def wait(self, read):
        end_time = max(
            [self.now, *(end_time for end_time, entry in self._in_flight if entry is read)]
        )
        self.waited_s, self.now = self.waited_s + end_time - self.now, end_time
        self.poll()

    @_synchronized
    def wait_for_any(self, reads):
        if all(read.outstanding for read in reads):
            entries = [entry for entry in self._in_flight if entry[1] in reads]
            self.wait(min(entries, key=lambda entry: entry[0])[1])

    def cancel(self):
        for _, read in list(self._in_flight):
            self.wait(read)

    def close(self):
        self.cancel()
        while self._files:
            self._files.popitem()[1].close()

    @contextmanager
    def install(self):
        """Make models that are loaded and run in this context use this disk and its clock."""
        clock = SimpleNamespace(perf_counter=lambda: self.now)

        def open_drive(table_reader, kernels, paths):
            return ModelledDrive(self, paths)

        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(reader, "open_reader", self.open))
            patches.enter_context(mock.patch.object(reader, "time", clock))
            patches.enter_context(mock.patch.object(thread_pool, "SPIN_TIMEOUT_S", 2e-5))
            patches.enter_context(mock.patch.object(reader.TableReader, "open_drive", open_drive))
            yield self

    def time_kernels(self, device, bytes_per_s):
        """Charge each matmul's weight bytes at `bytes_per_s`, when the host waits for it."""
        matmul, matmul_id, wait = device.ops.matmul, device.ops.matmul_id, device.synchronize
        select_neurons, queued = device.ops.select_neurons, []

        def charge_matmul(weights, packed, y, start, end):
            density = (
                1 if (counts := weights._placement.selected_counts) is None else counts.mean() / 32
            )
            queued.append(density * (end - start) * weights.layout.vector_bytes)
            matmul(weights, packed, y, start, end)

        def charge_matmul_id(job, routes, *rest):
            matmul_id(job, routes, *rest)
            wait()
            count = ctypes.c_int64.from_address(routes.active_experts).value
            for layout in (job.matrices[name].layout for name in ("up", "down")):
                queued.append(count * layout.vectors_per_chunk * layout.vector_bytes)

        def advance_clock(event=None):
            wait()
            seconds = sum(queued[:event]) / bytes_per_s
            queued[:event] = [0] * len(queued[:event])
            self.now, self.computed_s = self.now + seconds, self.computed_s + seconds

        device.ops.matmul, device.ops.matmul_id = charge_matmul, charge_matmul_id
        resolve_experts = device.ops.resolve_experts
        device.ops.resolve_experts = lambda *job: (advance_clock(), resolve_experts(*job))
        device.synchronize = device.wait_for_event = advance_clock
        # This operator waits for the queue itself.
        device.ops.select_neurons = lambda job: (select_neurons(job), advance_clock())
        device.record_event = lambda: len(queued)
        device.create_graph = lambda: None  # a replay would bypass these wrappers
