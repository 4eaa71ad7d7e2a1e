"""The GPU's `Graph`: a CUDA graph for each run of commands between two breaks or events."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from flashstream.kernels.cuda.runtime.driver import Driver
from flashstream.kernels.cuda.runtime.kernel import Command
from flashstream.kernels.cuda.runtime.stream import Event, Stream


class _Break(NamedTuple):
    command_count: int  # before it
    flag: np.ndarray | None
    awaited_count: int


class _Stage(NamedTuple):
    """What a replay does from one break to the next."""

    segments: list[tuple[Any, Event | None]]  # a CUDA graph, and the event to record after it
    flag: np.ndarray | None
    awaited_event: Event | None


class CudaGraph:
    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver, self._stream = driver, stream
        self._commands: list[Command] = []
        self._breaks: list[_Break] = []
        self._stages: list[_Stage] = []  # built at the first replay, which many graphs never reach

    @property
    def launch_count(self) -> int:
        self._stream.flush()
        return len(self._commands)

    def resume_capture(self) -> None:
        self._stream.flush()
        self._stream.captured_commands = self._commands

    def pause_capture(self) -> None:
        try:
            self._stream.flush()
        finally:
            self._stream.captured_commands = None

    def add_break(self, flag: np.ndarray | None = None, awaited_count: int = 0) -> None:
        self._breaks.append(_Break(len(self._commands), flag, awaited_count))

    def _build_stages(self) -> list[_Stage]:
        driver, stages, start = self._driver, [], 0
        events = {b.awaited_count: Event(driver) for b in self._breaks if b.awaited_count}
        for end, flag, awaited_count in self._breaks:
            bounds = sorted({start, end, *(count for count in events if start < count < end)})
            segments = [
                (driver.create_graph(self._commands[low:high]), events.get(high))
                for low, high in pairwise(bounds)
            ]
            stages.append(_Stage(segments, flag, events.get(awaited_count)))
            start = end
        return stages

    def replay(self, break_index: int) -> int:
        """As `Device.replay_graph`."""
        driver, stream = self._driver, self._stream
        stream.flush()
        self._stages = self._stages or self._build_stages()
        while True:
            segments, flag, awaited_event = self._stages[break_index]
            for graph, event in segments:
                driver.launch_graph(stream.handle, graph)
                if event:
                    driver.record_event(stream.handle, event.handle)
            if awaited_event:
                awaited_event.synchronize()
            if flag is None or flag[0]:
                return break_index
            break_index += 1
