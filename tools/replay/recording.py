"""Record what a run asks of the expert cache, and how long it computes between those requests.

Launches of a Python callback are inserted in the thread pool's queue, so graphs replay them too.
"""

import ctypes
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import flashstream
from flashstream.kernels.cpu.moe.ops import CpuMoeOps
from flashstream.kernels.cpu.runtime.thread_pool import ThreadPool
from flashstream.kernels.records import create_function_type, get_function_address
from flashstream.store.layouts import Table
from flashstream.streaming.read_queue import ReadQueue

PREDICTION_KERNELS = "publish_probabilities", "publish_fixed_experts"
_CALLBACK_KERNEL = "record_event"
_CALLBACK_TYPE = create_function_type(7)
_CALIBRATION_LAUNCHES = 200


class EventKind(IntEnum):
    PREDICTION = 0
    LOOKUP = 1
    EXPERTS_START = 2
    EXPERTS_END = 3
    PASS_END = 4


class Event(NamedTuple):
    """The times are since the previous event, and exclude waiting for the disk."""

    kind: EventKind
    serial_s: float
    parallel_s: float
    recorder_s: float  # that the recording itself took
    arrays: dict[int, np.ndarray]  # by layer: probabilities [expert], or experts [token, rank]


@dataclass
class Recording:
    thread_count: int
    tables: list[Table]
    main_layer_count: int
    pools: list[tuple[int, int]]  # each one's slot size in bytes, and its slot count
    initial_records: np.ndarray  # `EXPERT_RECORD` [expert]
    initial_verified_flags: np.ndarray  # uint8 [expert]
    min_probability: float
    events: list[Event] = field(default_factory=list)
    # Totals of the recorded run.
    elapsed_s: float = 0.0
    read_bytes: int = 0
    submit_s: float = 0.0  # reaping, evicting and submitting, summed over threads
    checksum_s_per_byte: float = 0.0

    @property
    def pass_count(self) -> int:
        return sum(event.kind == EventKind.PASS_END for event in self.events)

    @property
    def compute_s(self) -> float:
        return sum(event.serial_s + event.parallel_s for event in self.events)


class _EventLog:
    """Appends one model's events to a new `recording`."""

    def __init__(self, model: flashstream.Model, pool: ThreadPool) -> None:
        ram, self._pool = model.decoder.weights.cache, pool
        self._cache, self._reads = cache, reads = ram.experts, ram.reads
        tables = list(model.decoder.plan.requirements.expert_tables)
        self._guards = [model.decoder.weights.reader.sources[table.key].guard for table in tables]
        self._chunk_bytes = np.repeat([t.chunk_bytes for t in tables], cache.layers["expert_count"])
        self._layer_indices = {table.address: index for index, table in enumerate(cache.tables)}
        self._probabilities = cache.records["probability"].copy()
        slot_sizes = cache._pool_records["slot_bytes"].tolist()
        self.recording = Recording(
            model.decoder.plan.options.threads,
            tables,
            int(cache.state["main_layer_count"]),
            [*zip(slot_sizes, map(len, cache.pools), strict=True)],
            cache.records.copy(),
            self._get_verified_flags(),
            float(cache.state["min_probability"]),
        )
        self._callback_s, self._last_ticks = 0.0, self._read_ticks()
        self._start_state, self._start_tick = reads.state.copy(), self._last_ticks[0]

    def _get_verified_flags(self) -> np.ndarray:
        return np.concatenate([np.frombuffer(g.verified_flags, np.uint8) for g in self._guards])

    def _read_ticks(self) -> tuple[int, int, int]:
        return *self._pool.read_ticks(), self._pool.get_stall_ticks()

    def measure_callback_time(self) -> None:
        """Find how long a callback takes outside `add_event`, to exclude it from later events."""
        for _ in range(_CALIBRATION_LAUNCHES):
            self._pool.launch(_CALLBACK_KERNEL, 1, (EventKind.EXPERTS_START,))
        self._pool.synchronize()
        self._callback_s = statistics.median(event.serial_s for event in self.recording.events)
        self.recording.events.clear()
        self._start_tick = self._last_ticks[0]

    def _take_predictions(self) -> dict[int, np.ndarray]:
        """Return the layers' probabilities that have changed since the last call."""
        previous, self._probabilities = (
            self._probabilities,
            self._cache.records["probability"].copy(),
        )
        starts = self._cache.layers["first_expert"]
        is_changed = np.logical_or.reduceat(previous != self._probabilities, starts)
        tables = self._cache.tables
        return {
            i: tables[i].records["probability"].copy() for i in is_changed.nonzero()[0].tolist()
        }

    def _take_lookup(
        self, expert_indices: int, token_count: int, top_k: int, layer_address: int
    ) -> dict[int, np.ndarray]:
        index = self._layer_indices[layer_address]
        start = self._cache.layers["first_expert"][index]
        self._probabilities[start : start + len(self._cache.tables[index].records)] = 0
        data = ctypes.string_at(expert_indices, 8 * token_count * top_k)
        return {index: np.frombuffer(data, np.int64).reshape(token_count, top_k)}

    def add_event(self, kind: int, *lookup_arguments: int) -> None:
        ticks, arrays = self._read_ticks(), {}
        if kind == EventKind.PREDICTION:
            arrays = self._take_predictions()
        elif kind == EventKind.LOOKUP:
            arrays = self._take_lookup(*lookup_arguments)
        ticks_per_s, pairs = self._reads.ticks_per_s, zip(ticks, self._last_ticks, strict=True)
        total_s, parallel_s, stall_s = ((now - last) / ticks_per_s for now, last in pairs)
        serial_s = max(total_s - parallel_s - stall_s - self._callback_s, 0)
        self.skip_elapsed_time()
        recorder_s = self._callback_s + (self._last_ticks[0] - ticks[0]) / ticks_per_s
        self.recording.events.append(
            Event(EventKind(kind), serial_s, parallel_s, recorder_s, arrays)
        )

    def skip_elapsed_time(self) -> None:
        self._last_ticks = self._read_ticks()

    def add_totals(self) -> None:
        recording, ticks_per_s = self.recording, self._reads.ticks_per_s
        read_bytes, poll_ticks, checksum_ticks = (
            int(self._reads.state[name] - self._start_state[name])
            for name in ("read_bytes", "poll_ticks", "checksum_ticks")
        )
        is_new = self._get_verified_flags() > recording.initial_verified_flags
        recording.elapsed_s = (self._last_ticks[0] - self._start_tick) / ticks_per_s
        recording.read_bytes, recording.submit_s = read_bytes, poll_ticks / ticks_per_s
        verified_bytes = int(self._chunk_bytes[is_new].sum())
        recording.checksum_s_per_byte = checksum_ticks / ticks_per_s / max(verified_bytes, 1)


class Recorder:
    """Instruments the one model that is loaded in `install`. It must run on the CPU."""

    def __init__(self) -> None:
        self._log: _EventLog | None = None
        self._pool: Any = None
        self._callback = _CALLBACK_TYPE(self._handle_callback)

    def _handle_callback(self, task: int, scratch: int, *arguments: int) -> None:
        if self._log:
            self._log.add_event(*arguments)

    @contextmanager
    def install(self) -> Iterator[None]:
        launch, matmul_id, finish_pass = (
            ThreadPool.launch,
            CpuMoeOps.matmul_id,
            ReadQueue.finish_pass,
        )

        def launch_callback(pool: ThreadPool, *arguments: int) -> None:
            address = get_function_address(self._callback)
            self._pool, pool._library[_CALLBACK_KERNEL] = pool, address
            launch(pool, _CALLBACK_KERNEL, 1, arguments)

        def launch_recorded(
            pool: ThreadPool, kernel: str, task_count: int, arguments: tuple, *rest: int
        ) -> None:
            launch(pool, kernel, task_count, arguments, *rest)
            if kernel in PREDICTION_KERNELS:
                launch_callback(pool, EventKind.PREDICTION)
            elif kernel == "resolve_experts":
                launch_callback(pool, EventKind.LOOKUP, *arguments[:3], arguments[-1])

        def matmul_id_recorded(ops: CpuMoeOps, *arguments: Any) -> None:
            launch_callback(ops._pool, EventKind.EXPERTS_START)
            matmul_id(ops, *arguments)
            launch_callback(ops._pool, EventKind.EXPERTS_END)

        def finish_pass_recorded(reads: ReadQueue) -> None:
            if self._log:
                self._log.add_event(EventKind.PASS_END)
            finish_pass(reads)
            if self._log:
                self._log.skip_elapsed_time()  # a replay models the checksums itself

        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(ThreadPool, "launch", launch_recorded))
            patches.enter_context(mock.patch.object(CpuMoeOps, "matmul_id", matmul_id_recorded))
            patches.enter_context(mock.patch.object(ReadQueue, "finish_pass", finish_pass_recorded))
            yield

    @contextmanager
    def record(self, model: flashstream.Model) -> Iterator[Recording]:
        """Yield a recording of the passes in this context. `model` must have run a pass."""
        self._log = log = _EventLog(model, self._pool)
        try:
            log.measure_callback_time()
            yield log.recording
            log.add_totals()
        finally:
            self._log = None
