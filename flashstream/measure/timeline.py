"""Record a run's reads, waits and compute in the Trace Event format."""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from flashstream.decoder.decoder import Decoder
from flashstream.kernels.expert_reads import REQUEST_RECORD
from flashstream.kernels.records import set_fields
from flashstream.streaming.reader import ChunkRangeRead, NeuronRead

Read = ChunkRangeRead | NeuronRead
MAX_EVENTS = 20_000  # of each of two kinds. They count against the memory budget
KERNELS, WAITING, SUBMITTING = "kernels", "waiting for the disk", "starting reads"
PYTHON = "Python and checksums"  # the rest. Large checksums are kernels.


class TimeBreakdown(NamedTuple):
    seconds: dict[str, float]  # of the calling thread: `KERNELS`, `WAITING` and `SUBMITTING`
    serial_s: float  # in which the threads had no tasks to share, and did not wait for the disk
    read_service_s: dict[str, float]  # summed over the threads, which also run kernels


class _Counters(NamedTuple):
    time_s: float
    waited_s: float
    ticks: int
    parallel_ticks: int
    stall_ticks: int
    poll_ticks: int
    checksum_ticks: int


class _Event(NamedTuple):
    name: str
    start_s: float
    end_s: float
    nbytes: int = 0  # of a read
    stall_ticks: int = 0  # of kernels: their waits for experts


class Timeline:
    """Instruments a decoder by wrapping its calls, so that other runs have no overhead."""

    def __init__(self, decoder: Decoder, keep_events: bool) -> None:
        self._device, self._weights = decoder.device, decoder.weights
        self._reads = decoder.weights.cache.reads
        self._seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self._events: list[_Event] = []
        self._overlap_ticks = 0  # of parallel launches, while the calling thread waited for a read
        self._max_events = MAX_EVENTS if keep_events else 0
        self._in_flight: list[tuple[Read, float]] = []
        for method in ("synchronize", "wait_for_event", "replay_graph"):
            self._instrument(decoder.device, method, KERNELS)
        self._instrument(self._weights.reader, "wait_for_read", WAITING)
        self._instrument(self._weights.reader, "submit_reads", SUBMITTING, self._record_reads)
        # The device's wrappers keep this log alive for the threads that write to it.
        self._requests, queue = np.zeros(self._max_events, REQUEST_RECORD), self._reads.state
        set_fields(queue, log=self._requests, log_count=0, log_capacity=self._max_events)
        self._start, self._tick_s = self._read_counters(), 0.0

    def _read_counters(self) -> _Counters:
        queue, device = self._reads.state, self._device
        times = time.perf_counter(), self._weights.reader.waited_s
        service_ticks = int(queue["poll_ticks"]), int(queue["checksum_ticks"])
        return _Counters(*times, *device.get_ticks(), device.get_stall_ticks(), *service_ticks)

    def stop(self) -> TimeBreakdown:
        """Return the times since this object was created."""
        pairs = zip(self._start, self._read_counters(), strict=True)
        total = _Counters._make(end - start for start, end in pairs)
        self._tick_s = tick_s = total.time_s / max(total.ticks, 1)
        for request in self._requests[: self._reads.state["log_count"]]:
            name = self._weights.experts.blocks[request["expert"]].source.table.key.name
            ticks = np.array([request["start_tick"], request["end_tick"]]) - self._start.ticks
            start_s, end_s = (self._start.time_s + ticks.clip(0) * tick_s).tolist()
            self._events.append(_Event(name, start_s, end_s, int(request["nbytes"])))
        # The reader converts stalls at the pool's tick rate, which is from a far shorter sample.
        stall_s = total.stall_ticks * tick_s
        waited_s = total.waited_s + stall_s - total.stall_ticks / self._reads.ticks_per_s
        seconds = {
            KERNELS: max(self._seconds[KERNELS] - stall_s, 0),
            WAITING: waited_s,
            SUBMITTING: self._seconds[SUBMITTING],
        }
        serial_s = total.time_s - waited_s - (total.parallel_ticks - self._overlap_ticks) * tick_s
        poll_s, checksum_s = total.poll_ticks * tick_s, total.checksum_ticks * tick_s
        return TimeBreakdown(seconds, serial_s, {"requests": poll_s, "checksums": checksum_s})

    def _record_reads(self, start: float, reads: Sequence[Read]) -> None:
        self._in_flight += [(read, start) for read in reads]

    def _instrument(
        self, owner: Any, method: str, name: str, on_call: Callable | None = None
    ) -> None:
        original = getattr(owner, method)

        def call_timed(*arguments: Any) -> Any:
            start, start_stall_ticks = time.perf_counter(), self._device.get_stall_ticks()
            start_ticks = self._device.get_ticks() if name == WAITING else None
            result = original(*arguments)
            if start_ticks:
                pairs = zip(start_ticks, self._device.get_ticks(), strict=True)
                self._overlap_ticks += min(after - before for before, after in pairs)
            end = time.perf_counter()
            self._seconds[name] += end - start
            if len(self._events) < self._max_events:
                if on_call:
                    on_call(start, *arguments)
                stall_ticks = self._device.get_stall_ticks() - start_stall_ticks
                self._events.append(_Event(name, start, end, stall_ticks=stall_ticks))
                for read, submit_time in self._in_flight:
                    if not read.outstanding:
                        table = read.source.table.key.name
                        self._events.append(_Event(table, submit_time, end, read.nbytes))
                self._in_flight = [pending for pending in self._in_flight if pending[0].outstanding]
            return result

        setattr(owner, method, call_timed)

    def write_trace(self, file: TextIO) -> None:
        """Call after `stop`. A read ends when it is reaped, and overlapping reads get lanes."""
        origin, lanes = min((event.start_s for event in self._events), default=0), list[float]()
        file.write('{"traceEvents": [\n')
        for name, start, end, nbytes, stall_ticks in sorted(self._events, key=lambda e: e.start_s):
            lane = -1
            if nbytes:
                free_lanes = (index for index, lane_end in enumerate(lanes) if lane_end <= start)
                lane = next(free_lanes, len(lanes))
                lanes[lane : lane + 1] = [end]
            arguments = {"bytes": nbytes, "stall_ms": 1e3 * stall_ticks * self._tick_s}
            event = {"name": name, "ph": "X", "pid": 1, "tid": lane + 2, "args": arguments}
            times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            file.write(json.dumps(event | times) + ",\n")
        titles = enumerate(["decoder", *(f"reads {lane + 1}" for lane in range(len(lanes)))], 1)
        threads = (
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": tid, "args": {"name": title}}
            for tid, title in titles
        )
        file.write(",\n".join(map(json.dumps, threads)) + "\n]}\n")
