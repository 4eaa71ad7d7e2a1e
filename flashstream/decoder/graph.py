"""Capturing a pass's launches once, so that later passes of the same shape need almost no Python.

A layer's Python code runs only at capture. What must also run at replay is passed as a host step
to `run_on_host` or `run_on_host_if`, each of which adds a graph break. A host step may read only
`Batch.metadata`, which every pass refills, and values that are fixed by the graph's key.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from flashstream.kernels.device import Device, Graph
from flashstream.streaming.prefetcher import CacheStats

HostStep = Callable[[], None]


class GraphEvent(NamedTuple):
    device_event: int
    launch_count: int  # that were captured before it


class PassGraph:
    """Captured launches, and the host steps between them. Outside a capture, steps just run."""

    def __init__(self, device: Device, stats: CacheStats) -> None:
        self._device, self._stats = device, stats
        self._captured: Graph | None = None
        self._capturing: Graph | None = None  # None during a host step
        self._steps: list[HostStep] = []  # one for each break but the last
        self._used_bytes = 0  # of weights, by the captured launches

    def run(self, launch_all: HostStep) -> None:
        """Call and capture `launch_all` the first time, if the device can. Afterwards, replay."""
        if self._captured:
            self._stats.used_bytes += self._used_bytes
            index, steps = -1, self._steps
            while (index := self._device.replay_graph(self._captured, index + 1)) < len(steps):
                steps[index]()
        elif graph := self._device.create_graph():
            self._resume_capture(graph)
            try:
                launch_all()
            finally:
                self._pause_capture(graph)
            graph.add_break()
            self._captured = graph
        else:
            launch_all()

    def _resume_capture(self, graph: Graph) -> None:
        self._capturing = graph
        self._used_bytes -= self._stats.used_bytes
        graph.resume_capture()

    def _pause_capture(self, graph: Graph) -> None:
        self._capturing = None
        self._used_bytes += self._stats.used_bytes
        graph.pause_capture()

    def record_event(self) -> GraphEvent:
        """Return the event of the launches so far, for `run_on_host_if`."""
        self._device.synchronize()
        launch_count = self._capturing.launch_count if self._capturing else 0
        return GraphEvent(self._device.record_event(), launch_count)

    def run_on_host(self, step: HostStep) -> None:
        """Run `step` on the host now and at every replay."""
        self.run_on_host_if(None, None, step)

    def run_on_host_if(
        self, flag: np.ndarray | None, event: GraphEvent | None, step: HostStep
    ) -> None:
        """As `run_on_host`, but after `event`, and only if its launches have set any `flag[0]`.

        Later launches may be running during `step`.
        """
        if graph := self._capturing:
            self._pause_capture(graph)
        if event:
            self._device.wait_for_event(event.device_event)
        if flag is None or flag[0]:
            step()
        if graph:
            graph.add_break(flag, event.launch_count if event else 0)
            self._steps.append(step)
            self._resume_capture(graph)

    def capture_subgraph(self, launch_all: HostStep) -> HostStep:
        """Return `launch_all` for use in a host step; during a capture, with a graph of its own."""
        if not self._capturing:
            return launch_all
        return partial(PassGraph(self._device, self._stats).run, launch_all)
