"""A `Driver` that runs nothing, and records what it is asked to run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Command, Copy, Kernel, Launch
from flashstream.store.arena import Arena
from flashstream.store.layouts import PAGE, round_up

_VRAM_START = 1 << 52  # above every host address


class RecordingDriver:
    """Its VRAM is only a range of addresses. What the host reads back is zeros."""

    def __init__(self, properties: DeviceProperties) -> None:
        self.properties, self._vram_end = properties, _VRAM_START
        self._arenas: list[Arena] = []
        self.kernels: dict[Kernel, None] = {}  # in the order of their first launch
        self.call_counts: Counter[str] = Counter()

    def allocate_vram(self, nbytes: int) -> int:
        self.call_counts["allocate"] += 1
        address, self._vram_end = self._vram_end, self._vram_end + round_up(nbytes, PAGE)
        return address

    def allocate_pinned(self, nbytes: int) -> int:
        self.call_counts["allocate"] += 1
        self._arenas.append(Arena(nbytes))
        return self._arenas[-1].start

    def register_host(self, address: int, nbytes: int) -> int:
        self.call_counts["allocate"] += 1
        return address

    def create_stream(self) -> None:
        self.call_counts["allocate"] += 1

    create_event = create_stream

    def launch(self, stream: Any, launch: Launch) -> None:
        self.call_counts["launch"] += 1
        self.kernels[launch.kernel] = None

    def copy(self, stream: Any, copy: Copy) -> None:
        self.call_counts["copy"] += 1

    def record_event(self, stream: Any, event: Any) -> None:
        self.call_counts["order_streams"] += 1

    wait_event = record_event

    def query_event(self, event: Any) -> bool:
        return True

    def synchronize_event(self, event: Any) -> None:
        self.call_counts["synchronize"] += 1

    def synchronize_stream(self, stream: Any) -> None:
        self.call_counts["synchronize"] += 1

    def create_graph(self, commands: Sequence[Command]) -> int:
        self.call_counts["allocate"] += 1
        return sum(isinstance(command, Launch) for command in commands)

    def launch_graph(self, stream: Any, graph: int) -> None:
        self.call_counts["launch_in_graph"] += graph

    def close(self) -> None:
        self._arenas.clear()
