"""Replay a `Recording` through the real cache and read queue, on a virtual clock.

Parallel time is divided by a factor, and time on one thread is not. So the model assumes that
kernels scale with the cores, which memory bandwidth may not allow. Dense weights must be resident.
"""

import ctypes
import math
from collections import ChainMap, Counter, deque
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flashstream.kernels.cpu.runtime.abi import CHECKSUM_TASK_BYTES
from flashstream.kernels.expert_table import LOADED
from flashstream.kernels.records import bind_function, create_function_type, get_function_address
from flashstream.store.buffers import Routes
from flashstream.store.layouts import CRC_RESIDUE
from flashstream.streaming.dry_run import NullDrive
from flashstream.streaming.expert_cache import ExpertCache
from flashstream.streaming.prefetch_policy import adjust_threshold
from flashstream.streaming.read_queue import ReadQueue
from tools.benchmark.pacing_records import LATENCY_NS
from tools.replay.recording import Event, EventKind, Recording

KERNELS, ONE_THREAD, WAITING = "kernels", "one thread", "waiting for the disk"
SUBMITTING, CHECKSUMS = "submitting", "checksums"
PARTS = KERNELS, WAITING, ONE_THREAD, SUBMITTING, CHECKSUMS
POLL_INTERVAL_S = 1e-4  # about the time of a matmul's task
TICKS_PER_S = 1e9


class Machine(NamedTuple):
    bytes_per_s: float  # of each drive
    core_factor: float = 1  # its cores over the recorded run's threads
    drive_count: int = 1
    includes_recorder: bool = False  # for a comparison with the recorded run


class ReplayResult(NamedTuple):
    seconds: Counter[str]  # by each of `PARTS`. They sum to the elapsed time.
    read_bytes: int

    @property
    def elapsed_s(self) -> float:
        return sum(self.seconds.values())

    def compute_limit_fraction(self, machine: Machine) -> float:
        """Return the longer of computing and reading, over the elapsed time."""
        read_s = self.read_bytes / machine.bytes_per_s / machine.drive_count
        return max(self.seconds[KERNELS] + self.seconds[ONE_THREAD], read_s) / self.elapsed_s


class _SimulatedDrive(NullDrive):
    """As a paced disk: transfers are serial, and latencies overlap. It moves no data."""

    def __init__(self, replay: "Replay") -> None:
        super().__init__()
        self._replay, self._busy_until = replay, 0.0
        self.requests = deque[tuple[float, int, int]]()  # completion time, tag and bytes

    def start_request(
        self, tag: int, file_index: int, offset: int, nbytes: int, address: int
    ) -> None:
        transfer_s = nbytes / self._replay.machine.bytes_per_s
        self._busy_until = max(self._busy_until, self._replay.now) + transfer_s
        self.requests.append((self._busy_until + LATENCY_NS / 1e9, tag, nbytes))

    def take_completions(self, may_block: bool) -> list[tuple[int, int, int]]:
        completions = []
        while self.requests and self.requests[0][0] <= self._replay.now:
            completions.append((*self.requests.popleft()[1:], 0))
        return completions


def _restore_cache(kernels: Mapping[str, int], recording: Recording) -> ExpertCache:
    counts, records = [table.chunk_count for table in recording.tables], recording.initial_records
    cache = ExpertCache(kernels, counts, recording.pools, recording.main_layer_count)
    for name in ("score", "slow_count", "fast_count"):
        cache.records[name] = records[name]
    chunk_bytes = np.repeat([table.chunk_bytes for table in recording.tables], counts)
    for expert in np.flatnonzero(records["load_state"] == LOADED).tolist():
        cache.allocate_slot(expert, int(chunk_bytes[expert]))
        cache.set_load_state(expert, LOADED)
    cache.state["min_probability"] = recording.min_probability
    return cache


class Replay:
    """One run of a recording. It starts from the recorded contents of the cache."""

    def __init__(self, kernels: Mapping[str, int], recording: Recording, machine: Machine) -> None:
        self._recording, self.machine, self.now = recording, machine, 0.0
        self._seconds: Any = Counter()
        self._thread_count = recording.thread_count * machine.core_factor
        self._idle_s = 0.0  # that idle threads have yet to spend on checksums, if positive
        self._submit_s_per_byte = recording.submit_s / max(recording.read_bytes, 1)
        # The recorded launches include their threads' polls, which a replay counts separately.
        parallel_s = sum(event.parallel_s for event in recording.events)
        poll_fraction = recording.submit_s / recording.thread_count / (parallel_s or math.inf)
        self._parallel_scale = max(1 - poll_fraction, 0) / machine.core_factor

        self.cache = _restore_cache(kernels, recording)
        self._drives: list[_SimulatedDrive] = []
        self._checksum = create_function_type(5)(self._charge_checksum)
        checksum_address = get_function_address(self._checksum)
        self.reads = self._create_queue(ChainMap({"checksum": checksum_address}, kernels))  # type: ignore[arg-type]
        self._service = bind_function(kernels["service_reads"], 4, self.reads.state_array)

        self._lists = np.zeros((5, len(self.cache.missing) + 1), np.int64)
        # The offsets stay 0, as only the lists of experts are needed.
        self._routes = Routes(0, 0, 0, 0, 0, *(row.ctypes.data for row in self._lists))
        self._list_ready = bind_function(kernels["list_ready_experts"], 3 + len(self._routes))
        self._pass_start_bytes = 0
        self._lookup: tuple[int, np.ndarray]

    def _open_drive(self, *_: object) -> _SimulatedDrive:
        self._drives.append(_SimulatedDrive(self))
        return self._drives[-1]

    def _create_queue(self, kernels: Mapping[str, int]) -> ReadQueue:
        """Return a queue whose files, memory and device are mocks."""
        recording, sources = self._recording, list[Any]()
        for table, start in zip(recording.tables, self.cache.layers["first_expert"], strict=True):
            flags = recording.initial_verified_flags[start : start + table.chunk_count].copy()
            guard = SimpleNamespace(verified_flags=flags, checksums=None, write_deadline=-math.inf)
            guard.check_file = guard.load_checksums = lambda: None
            source = SimpleNamespace(table=table, guard=guard, tiles=None)
            source.shard = SimpleNamespace(path=Path(table.key.name))
            source.addresses = np.zeros(table.chunk_count, np.int64)
            sources.append(source)
        mirror = {source.shard.path: source.shard.path for source in sources}
        reader: Any = SimpleNamespace(open_drive=self._open_drive, cleanup=ExitStack())
        reader.mirrors = [mirror] * (self.machine.drive_count - 1)
        device: Any = SimpleNamespace(attach_service=lambda service: TICKS_PER_S)
        self._slot_addresses = np.zeros(len(self.cache.expert_of), np.int64)
        reads = ReadQueue(self.cache, self._slot_addresses, reader, sources, device, kernels)
        reads.set_host_driven(False)
        return reads

    def _charge_checksum(
        self, segment: int, scratch: int, address: int, chunk_bytes: int, result: int
    ) -> None:
        nbytes = min(CHECKSUM_TASK_BYTES, chunk_bytes - segment * CHECKSUM_TASK_BYTES)
        self._idle_s -= nbytes * self._recording.checksum_s_per_byte
        ctypes.c_uint32.from_address(result).value = CRC_RESIDUE

    def _has_checksums(self) -> bool:
        return self.reads.state["verification_index"] < self.cache.state["verification_end"]

    def _poll(self, idle_s: float) -> float:
        """Poll, and verify for `idle_s` of one thread. Return the time that submitting takes."""
        read_bytes, tick = int(self.reads.state["read_bytes"]), round(self.now * TICKS_PER_S)
        self._service(0, tick, 0)
        self._idle_s = min(self._idle_s, 0) + idle_s
        while self._idle_s > 0 and self._has_checksums():
            self._service(0, tick, 1)
        if self.reads.state["status"]:
            raise RuntimeError(f"the read queue stopped with status {self.reads.state['status']}")
        return (int(self.reads.state["read_bytes"]) - read_bytes) * self._submit_s_per_byte

    def _advance_clock(self, part: str, duration_s: float) -> None:
        """Spend `duration_s` on `part`, while the threads poll between their tasks."""
        busy_threads = {KERNELS: self._thread_count, ONE_THREAD: 1}.get(part, 0)
        while duration_s > 0:
            step_s = min(duration_s, POLL_INTERVAL_S)
            duration_s -= step_s
            self.now += step_s
            self._seconds[part] += step_s
            submit_s = self._poll(step_s * (self._thread_count - busy_threads))
            if submit_s and part == KERNELS:  # otherwise an idle thread does it
                self.now += submit_s / self._thread_count
                self._seconds[SUBMITTING] += submit_s / self._thread_count

    def _compute(self, event: Event, fraction: float = 1) -> None:
        recorder_s = event.recorder_s if self.machine.includes_recorder else 0
        self._advance_clock(ONE_THREAD, (event.serial_s + recorder_s) * fraction)
        self._advance_clock(KERNELS, event.parallel_s * self._parallel_scale * fraction)

    def _wait_briefly(self) -> None:
        """Advance to the next completion, or by one poll if that is sooner."""
        end_times = [drive.requests[0][0] for drive in self._drives if drive.requests]
        duration_s = min(end_times, default=math.inf) - self.now
        if self._has_checksums() or self._idle_s < 0:
            duration_s = min(duration_s, CHECKSUM_TASK_BYTES * self._recording.checksum_s_per_byte)
        self._advance_clock(WAITING, min(max(duration_s, 1e-5), POLL_INTERVAL_S))

    def _run_experts(self, event: Event) -> None:
        """Divide the time of `event` among the experts' rows, and spend it as they are loaded."""
        (layer, expert_indices), state = self._lookup, self.cache.state
        _, active, up_experts, _, down_experts = self._lists
        experts, row_counts = np.unique(expert_indices[expert_indices >= 0], return_counts=True)
        active[0], active[1 : 1 + len(experts)] = len(experts), experts
        fractions = np.zeros(len(active))
        fractions[experts] = row_counts / row_counts.sum()
        table = self.reads._tables[layer]
        up_fraction = float(table["up_bytes"] / table["chunk_bytes"])
        while True:
            self._list_ready(0, 0, *self._routes, self.cache.tables[layer].address)
            while state["is_waiting"] and state["progress_count"] == state["awaited_count"]:
                self._wait_briefly()
            fraction = up_fraction * fractions[up_experts[1 : 1 + up_experts[0]]].sum()
            fraction += (1 - up_fraction) * fractions[down_experts[1 : 1 + down_experts[0]]].sum()
            self._compute(event, float(fraction))
            if not state["has_pending_experts"]:
                return

    def _verify_used_experts(self) -> None:
        segment_s = CHECKSUM_TASK_BYTES * self._recording.checksum_s_per_byte
        while self.reads.state["verification_start"] < self.cache.state["required_verifications"]:
            self._advance_clock(CHECKSUMS, max(segment_s, 1e-6))

    def _end_pass(self) -> None:
        self._verify_used_experts()
        chunk_bytes, layers = self.reads._tables["chunk_bytes"], self.cache.layers
        missed_bytes, read_bytes = (
            layers["miss_count"] @ chunk_bytes,
            self.reads.state["read_bytes"],
        )
        adjust_threshold(self.cache.state, missed_bytes, read_bytes - self._pass_start_bytes)
        layers["miss_count"], self._pass_start_bytes = 0, read_bytes

    def run(self) -> ReplayResult:
        for event in self._recording.events:
            if event.kind == EventKind.EXPERTS_END:
                self._run_experts(event)
                continue
            self._compute(event)
            if event.kind == EventKind.PASS_END:
                self._end_pass()
            for layer, array in event.arrays.items():
                if event.kind == EventKind.LOOKUP:
                    self._lookup = layer, array
                    self.cache.resolve_experts(layer, array)
                else:
                    self.cache.set_predictions(layer, array)
            self._poll(0)
        return ReplayResult(self._seconds, int(self.reads.state["read_bytes"]))
