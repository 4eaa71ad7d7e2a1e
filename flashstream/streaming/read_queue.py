"""The queue of expert reads. Compiled code runs it; this class sets it up and handles stalls."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from flashstream.errors import StoreError
from flashstream.kernels import expert_reads as layout
from flashstream.kernels.device import Device, ReadService
from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION
from flashstream.kernels.expert_reads import CORRUPT, FILE_CHANGED, NO_SLOT, READ_FAILED, STOPPED
from flashstream.kernels.expert_table import LOADED, NEEDED, NOT_LOADED, USED
from flashstream.kernels.records import bind_function, set_fields
from flashstream.store.layouts import PAGE, Table, round_up
from flashstream.streaming.drive_set import DriveSet
from flashstream.streaming.expert_cache import ExpertCache
from flashstream.streaming.reader import TableReader, TableSource

POLL_INTERVAL_S = 1e-4  # while several drives are busy, as a call can block on only one


def _get_up_bytes(table: Table) -> int:
    """Return the prefix of a chunk, in whole pages, that an expert's gate and up matmul reads."""
    ends = (matrix.end for name, matrix in table.matrices.items() if not name.startswith("down"))
    return min(round_up(max(ends, default=table.chunk_bytes), PAGE), table.chunk_bytes)


class ReadQueue:
    """Reads into an `ExpertCache`: demanded experts, then predicted ones, then background ones.

    The CPU's threads advance it between their tasks, unless it is host-driven. Reads may be in
    flight between passes.
    """

    def __init__(
        self,
        cache: ExpertCache,
        slot_addresses: np.ndarray,
        reader: TableReader,
        sources: Sequence[TableSource],
        device: Device,
        kernels: Mapping[str, int],
    ) -> None:
        """`sources` has the table of each of the cache's layers."""
        self._cache, self._reader, self._sources, self._device = cache, reader, sources, device
        self.release_slots: Callable[[], None] = lambda: None  # when a demand finds no slot
        self.state_array = np.zeros(1, layout.QUEUE_RECORD)
        self.state, expert_count = self.state_array[0], len(cache.records)
        self._tables = np.zeros(len(sources), layout.TABLE_RECORD)
        self._loads = np.zeros(expert_count, layout.LOAD_RECORD)
        self._loads["layer"] = np.repeat(range(len(sources)), cache.layers["expert_count"])
        self._background = np.zeros(1 + expert_count, np.int64)
        self._verifications = np.zeros(2 * expert_count, np.int64)
        self._completions = np.zeros(MAX_REQUESTS, READ_COMPLETION)
        self._scratch = np.zeros(8, np.int64)
        self._counted_bytes = self._counted_ticks = 0  # that the reader's statistics include
        set_fields(
            self.state,
            cache=cache.state_array,
            tables=self._tables,
            loads=self._loads,
            slot_addresses=slot_addresses,
            completions=self._completions,
            background=self._background,
            checksum_kernel=kernels["checksum"],
            verifications=self._verifications,
            verification_capacity=len(self._verifications),
        )
        arrays = self.state_array, self._scratch
        self._poll = bind_function(kernels["poll_reads"], 4, *arrays)
        self._verify_used = bind_function(kernels["verify_used_experts"], 2, *arrays)
        self._stop = bind_function(kernels["stop_reads"], 1, self.state_array)
        self._resume = bind_function(kernels["resume_reads"], 2, self.state_array)
        self.drives = DriveSet(self.state, reader, sources, kernels)
        reader.cleanup.callback(self.close)
        for index in range(len(sources)):
            self._describe_table(index)
        shared_arrays = self.state_array, cache.state_array
        service = ReadService(kernels["service_reads"], shared_arrays, self._handle_stall)
        self.ticks_per_s = device.attach_service(service) if sources else 1.0
        self.state["ticks_per_ms"] = self.ticks_per_s / 1e3

    def _describe_table(self, index: int) -> None:
        source = self._sources[index]
        (guard := source.guard).check_file()
        set_fields(
            self._tables[index],
            first_expert=self._cache.layers[index]["first_expert"],
            chunk_bytes=source.table.chunk_bytes,
            up_bytes=_get_up_bytes(source.table),
            chunk_addresses=source.addresses,
            tile_sizes=source.tiles.sizes if source.tiles else 0,
            verified_flags=np.frombuffer(guard.verified_flags, np.uint8),
            checksums=0 if guard.checksums is None else guard.checksums,
            is_untrusted=time.monotonic() < guard.write_deadline,
            is_changed=0,
        )

    def set_host_driven(self, is_host_driven: bool) -> None:
        """If set, lookups demand nothing, and only this object's methods evict or read."""
        self.state["is_host_driven"] = is_host_driven
        self._cache.state["demands_on_lookup"] = not is_host_driven

    def update_trust(self) -> None:
        """Trust the files again whose last change is older than any write."""
        for index in np.flatnonzero(self._tables["is_untrusted"]).tolist():
            if time.monotonic() >= self._sources[index].guard.write_deadline:
                self._tables[index]["is_untrusted"] = 0

    # Waiting.

    def _raise_failure(self, status: int) -> None:
        expert = self.state["failed_expert"]
        source = self._sources[index := self._loads[expert]["layer"]]
        if status == READ_FAILED:
            reason = self.drives.describe_result(int(self.state["failed_result"]))
            raise StoreError(f"cannot read {source.shard.path}: {reason}")
        chunk = int(expert - self._tables[index]["first_expert"])
        data = self._reader.arena.view(int(source.addresses[chunk]), source.table.chunk_bytes)
        source.guard.verify_chunks(data, chunk)
        raise StoreError(f"chunk {chunk} of {source.shard.path} changed in memory")

    def _handle_status(self) -> None:
        """Resume the queue if it has stopped for the host, or raise its error."""
        if not (status := int(self.state["status"])):
            return
        if status == STOPPED:
            raise RuntimeError("the read queue was stopped, and not restarted")
        try:
            if status in (READ_FAILED, CORRUPT):
                self._raise_failure(status)
            if status == FILE_CHANGED:
                self._call_poll(may_block=False)  # waits for the thread that set the status
                for index in np.flatnonzero(self._tables["is_changed"]).tolist():
                    # A pending checksum says nothing about the file's new contents.
                    self._loads["is_untrusted"][self._loads["layer"] == index] = 1
                    self._describe_table(index)
        except StoreError:
            self._reader.on_corruption()
            raise
        if status == NO_SLOT:
            self.release_slots()
        self._resume(status)

    def _call_poll(self, may_block: bool) -> bool:
        self._poll(self._device.get_ticks()[0], may_block)
        return bool(self._scratch[0])

    def poll(self) -> None:
        """Reap and submit, without waiting."""
        if self.state["in_flight_count"] or self._cache.state["has_new_requests"]:
            self._handle_status()
            self._call_poll(may_block=False)

    def _wait_until(self, is_done: Callable[[], object]) -> None:
        self._handle_status()
        lacked_slot = False
        while not is_done():
            if not self._call_poll(may_block=True) and len(self.drives.records) > 1:
                time.sleep(POLL_INTERVAL_S)
            if lacked_slot and self.state["status"] == NO_SLOT:
                raise RuntimeError("no cache slot is available for an expert, as all are pinned")
            lacked_slot = self.state["status"] == NO_SLOT
            self._handle_status()

    def _handle_stall(self) -> None:
        state = self._cache.state
        self._wait_until(lambda: state["progress_count"] != state["awaited_count"])

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Start no read and evict no expert until exit."""
        self.state["is_paused"] = 1
        try:
            self._call_poll(may_block=False)  # waits for any thread that is submitting
            yield
        finally:
            self.state["is_paused"], self._cache.state["has_new_requests"] = 0, 1

    def wait_for_slots(self, slots: range) -> None:
        """Wait until no read or checksum uses `slots`. The queue must be paused."""
        experts = self._cache.expert_of[slots.start : slots.stop]
        experts, is_busy = experts[experts >= 0], self._cache.records["is_busy"]
        self._wait_until(lambda: not is_busy[experts].any())

    def finish_pass(self) -> None:
        """Verify the experts that finished kernels have used, and update the reader's counters."""
        state, cache_state = self.state, self._cache.state
        if state["is_host_driven"]:
            cache_state["required_verifications"] = cache_state["verification_end"]
        required_count = cache_state["required_verifications"]
        while state["status"] or state["verification_start"] < required_count:
            self._handle_status()
            self._verify_used()
        read_bytes, ticks = int(state["read_bytes"]), self._device.get_stall_ticks()
        self._reader.read_bytes += read_bytes - self._counted_bytes
        self._reader.waited_s += (ticks - self._counted_ticks) / self.ticks_per_s
        self._counted_bytes, self._counted_ticks = read_bytes, ticks
        self.drives.report_failures()

    # Requests from the host.

    def start_background_reads(self, expert_ids: Sequence[int]) -> None:
        """Read `expert_ids` into empty slots. Many start now, as no thread polls between passes."""
        self._background[1 : 1 + len(expert_ids)] = expert_ids
        self._background[0], self._cache.state["has_new_requests"] = len(expert_ids), 1
        self.state["ignores_window"] = 1
        self.poll()
        self.state["ignores_window"] = 0

    def stream_experts(
        self, expert_ids: Sequence[int], wait_for_kernels: Callable[[], None] = lambda: None
    ) -> Iterator[list[int]]:
        """Demand `expert_ids`, and yield those that are newly loaded until all are.

        A yielded expert keeps its slot until the next call of `wait_for_kernels`.
        """
        cache, state, in_use = self._cache, self._cache.state, self._cache.records["in_use"]
        pending = np.array(expert_ids, np.int64)
        in_use[pending] = NEEDED
        while len(pending):
            state["awaited_count"] = state["progress_count"]
            demanded = pending[: len(cache.demanded) - 1]
            if (is_loaded := cache.load_state[pending] == LOADED).any():
                yield pending[is_loaded].tolist()
                pending = pending[~is_loaded]
                continue
            cache.demanded[1 : 1 + len(demanded)], cache.demanded[0] = demanded, len(demanded)
            state["has_new_requests"] = 1
            self.poll()
            wait_for_kernels()
            if (cache.load_state[demanded] == NOT_LOADED).any():
                in_use[in_use == NEEDED], in_use[pending] = USED, NEEDED
            start_time, state["is_waiting"], state["has_new_requests"] = time.perf_counter(), 1, 1
            self._handle_stall()
            state["is_waiting"] = cache.demanded[0] = 0
            self._reader.waited_s += time.perf_counter() - start_time

    def load_experts(self, expert_ids: Sequence[int]) -> None:
        """Load and verify `expert_ids`, outside a pass."""
        for _ in self.stream_experts(expert_ids):
            pass
        self._cache.clear_in_use()
        self._cache.state["required_verifications"] = self._cache.state["verification_end"]
        self.finish_pass()

    # Recovery.

    def stop(self) -> None:
        """Abandon every read. The caller then clears the cache, and calls `restart`."""
        self._stop()
        self.drives.cancel()

    def restart(self) -> None:
        end = self._cache.state["required_verifications"] = self._cache.state["verification_end"]
        set_fields(self.state, verification_start=end, verification_index=end, segment_index=0)
        set_fields(self.state, in_flight_count=0, is_paused=0, ignores_window=0)
        self._background[0] = self.state["background_index"] = 0
        self.state["status"] = FILE_CHANGED if self._tables["is_changed"].any() else layout.RUNNING

    def close(self) -> None:
        self._stop()
        self.drives.close()
