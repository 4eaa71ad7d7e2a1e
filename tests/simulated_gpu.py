"""A `Driver` with no GPU. It runs kernels in Triton's interpreter, in an adversarial order.

Commands run as late as streams and events allow, except for a seeded few. A copy poisons its target
as early as they allow. So a missing dependency gives a wrong result. Memory starts as NaN, and a
kernel that touches RAM which is not pinned fails.
"""

import ctypes
import mmap
import random
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
import triton_interpreter

from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Copy, Launch

PROPERTIES = DeviceProperties(86, 1, 99 << 10, is_interpreted=True, name="simulated", uuid="0")
POISON = 0xFF  # NaN as a float of any width


@dataclass(eq=False)
class Marker:
    """One record of an event."""

    stream: deque
    is_reached: bool = False


@dataclass
class Wait:
    marker: Marker


@dataclass
class Poison:
    copy: Copy


@dataclass(eq=False)
class SimulatedEvent:
    marker: Marker | None = None


class SimulatedDriver:
    """`counts` has the number of calls to each method, and `launches` every kernel that ran."""

    def __init__(self, seed=0, properties=PROPERTIES):
        self.properties, self._random = properties, random.Random(seed)
        self._eagerness = (0, 0.3, 0.8)[seed % 3]  # the probability of running one more command
        self._streams, self._buffers, self._ranges = [], [], []
        self.counts, self.launches = Counter(), []

    def _allocate(self, nbytes):
        self.counts["allocate"] += 1
        self._buffers.append(buffer := np.frombuffer(mmap.mmap(-1, nbytes), np.uint8))
        buffer[:] = POISON
        return self.register_host(buffer.ctypes.data, nbytes)

    allocate_vram = allocate_pinned = _allocate

    def register_host(self, address, nbytes):
        self._ranges.append((address, address + nbytes))
        return address

    def _check_range(self, start, end):
        return any(low <= start and end <= high for low, high in self._ranges)

    def _check_addresses(self, addresses, nbytes):
        if addresses.size:
            assert not np.bitwise_or.reduce(addresses, None) % nbytes, "misaligned access"
            if not self._check_range(int(addresses.min()), int(addresses.max()) + nbytes):
                inside = [(addresses >= a) & (addresses + nbytes <= b) for a, b in self._ranges]
                assert np.any(inside, 0).all(), "access outside VRAM and pinned RAM"

    def create_stream(self):
        self._streams.append(stream := deque())
        return stream

    def create_event(self):
        self.counts["create_event"] += 1
        return SimulatedEvent()

    def _run_first(self, stream):
        """Run the first command of `stream`, after whatever it waits for."""
        match stream[0]:
            case Wait(marker):
                self._run_until(marker)
        match stream.popleft():
            case Marker() as marker:
                marker.is_reached = True
            case Poison(copy):
                ctypes.memset(copy.target, POISON, copy.nbytes)
            case Copy(target, source, nbytes):
                ctypes.memmove(target, source, nbytes)
            case Launch() as launch:
                self.launches.append(launch)
                triton_interpreter.run_launch(launch, self._check_addresses, self._random)

    def _run_instant_commands(self):
        def is_instant(command):
            is_ready = isinstance(command, Wait) and command.marker.is_reached
            return is_ready or isinstance(command, Marker | Poison)

        while ready := [stream for stream in self._streams if stream and is_instant(stream[0])]:
            self._run_first(ready[0])

    def _run_until(self, marker):
        while not marker.is_reached:
            self._run_first(marker.stream)
            if not marker.is_reached and not isinstance(marker.stream[0], Marker):
                self._run_others(marker.stream)

    def _run_others(self, running_stream):
        for stream in self._streams:
            if stream is not running_stream and stream and isinstance(stream[0], Poison):
                self._run_first(stream)

    def _submit(self, stream, *commands):
        stream.extend(commands)
        self._run_instant_commands()
        while self._random.random() < self._eagerness:
            if not (ready := [s for s in self._streams if s and not isinstance(s[0], Wait)]):
                return
            self._run_first(self._random.choice(ready))
            self._run_instant_commands()

    def _expand(self, command):
        if isinstance(command, Launch):
            return [command]
        for address in command[:2]:
            assert self._check_range(address, address + command.nbytes), f"{command} is not pinned"
        return [Poison(command), command]

    def launch(self, stream, launch):
        self.counts["launch"] += 1
        assert max(launch.grid[1:]) <= 65535, launch.grid
        self._submit(stream, launch)

    def copy(self, stream, copy):
        self.counts["copy"] += 1
        self._submit(stream, *self._expand(copy))

    def record_event(self, stream, event):
        event.marker = Marker(stream)
        self._submit(stream, event.marker)

    def wait_event(self, stream, event):
        if event.marker:
            self._submit(stream, Wait(event.marker))

    def query_event(self, event):
        """Polling makes progress, as it would on a GPU."""
        if event.marker and not event.marker.is_reached and self._random.random() < 0.5:
            self._run_first(event.marker.stream)
            self._run_instant_commands()
        return not event.marker or event.marker.is_reached

    def synchronize_event(self, event):
        self.counts["synchronize"] += 1
        if event.marker:
            self._run_until(event.marker)
            self._run_instant_commands()

    def synchronize_stream(self, stream):
        stream.append(marker := Marker(stream))
        self.synchronize_event(SimulatedEvent(marker))

    def create_graph(self, commands):
        self.counts["create_graph"] += 1
        return [part for command in commands for part in self._expand(command)]

    def launch_graph(self, stream, graph):
        self.counts["launch_graph"] += 1
        self._submit(stream, *graph)

    def close(self):
        for stream in self._streams:
            stream.clear()
