"""Selectors request dense blocks and neurons here, which decides when each read starts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from flashstream.kernels.device import Device
from flashstream.store.reads import FileRead
from flashstream.streaming.bundles import DenseBlock, NeuronBatch
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.reader import TableReader

MAX_LOADING_BYTES = 48 << 20  # of scheduled blocks that are read ahead to their static addresses
MAX_LOADING_BLOCKS = 8  # in flight in `stream_blocks`


@dataclass
class CacheStats:
    """Cumulative bytes of weights that passes have used, and that were read from disk for them."""

    used_bytes: int = 0
    missed_bytes: int = 0
    missed_neuron_bytes: int = 0  # included in `missed_bytes`


class Prefetcher:
    """Submits reads in three priorities.

    A kernel is waiting for a *demanded* block. A *scheduled* block will be used at a known
    sequence number. A *predicted* neuron will probably be used.
    """

    def __init__(self, cache: RamCache, reader: TableReader, device: Device) -> None:
        self._cache, self._reader, self._device = cache, reader, device
        self.max_read_ahead_slots = 0  # that scheduled blocks may occupy
        self.stats = CacheStats()
        self.release_copied_slots: Callable[[], None] = lambda: None  # waits for a GPU's copies
        self.clear()

    def clear(self) -> None:
        """Drop every request. The caller must also clear the cache."""
        self._demanded: deque[DenseBlock] = deque()
        self._scheduled: deque[tuple[int, DenseBlock]] = deque()  # with their sequence numbers
        self._started: deque[tuple[int, DenseBlock, bool]] = deque()  # and whether each took a slot
        self._predicted: list[NeuronBatch] = []
        self._read_ahead_slot_count = self._loading_bytes = 0  # of the `_started` blocks
        self._last_used: tuple[DenseBlock, int] | None = None  # with the event after its kernels
        self._prefetched_batches: list[NeuronBatch] = []  # submitted, and not yet waited for

    # Requests from selectors.

    def schedule_block(self, block: DenseBlock, sequence_number: int) -> None:
        """Schedule `block` for read-ahead. Calls must be in ascending `sequence_number`."""
        self._scheduled.append((sequence_number, block))

    def add_predictions(self, batches: Iterable[NeuronBatch]) -> None:
        """Queue `batches` for the next `start_prefetch`."""
        self._predicted += batches

    def _demand_blocks(self, blocks: Iterable[DenseBlock]) -> None:
        self._demanded += (block for block in blocks if not block.is_requested)

    def advance_schedule(self, sequence_number: float) -> None:
        """Drop the blocks that are scheduled before `sequence_number`."""
        scheduled, started = self._scheduled, self._started
        while scheduled and scheduled[0][0] < sequence_number:
            scheduled.popleft()
        while started and started[0][0] < sequence_number:
            _, block, has_slot = started.popleft()
            self._read_ahead_slot_count -= has_slot
            self._loading_bytes -= 0 if has_slot else block.nbytes
            self._cache.release(block)

    # Creating reads.

    def release_slots(self) -> None:
        """Free the slots that only kernels and copies that are already queued still use."""
        self.release_last_used()
        self.release_copied_slots()

    def _allocate_block(self, block: DenseBlock) -> bool:
        """Give `block` an address, evicting an in-use expert if necessary.

        Return False if dense blocks have all slots.
        """
        if block.address or self._cache.allocate(block):
            return True
        self._device.synchronize()
        self.release_slots()
        return self._cache.allocate(block, force=True)

    def _create_demand_reads(self) -> list[FileRead]:
        reads: list[FileRead] = []
        while self._demanded and self._allocate_block(self._demanded[0]):
            reads += self._demanded.popleft().create_reads()
        return reads

    def _can_read_ahead(self, block: DenseBlock) -> bool:
        """Return whether `block` is within the limits, which leave a slot for a demand read."""
        cache = self._cache
        if cache.can_be_resident(block):
            return self._loading_bytes < MAX_LOADING_BYTES
        max_slots = min(self.max_read_ahead_slots, cache.usable_slot_count - 1)
        if self._read_ahead_slot_count >= max_slots:
            return False
        return cache.unpinned_slot_count + bool(self._last_used) > 1

    def _create_scheduled_reads(self) -> list[FileRead]:
        reads: list[FileRead] = []
        queue = self._scheduled
        while queue and self._can_read_ahead(block := queue[0][1]):
            if not self._allocate_block(block):
                break
            self._started.append((*queue.popleft(), block.has_slot))
            self._read_ahead_slot_count += block.has_slot
            self._loading_bytes += 0 if block.has_slot else block.nbytes
            reads += block.create_reads()
        return reads

    def _create_neuron_reads(self, batch: NeuronBatch) -> Sequence[FileRead]:
        nbytes = len(batch.neurons) * batch.source.shard.chunk_bytes
        self.stats.missed_bytes += nbytes
        self.stats.missed_neuron_bytes += nbytes
        return batch.create_reads()

    def start_prefetch(self) -> None:
        """Submit the predicted reads. Call this after the demand reads, which it would delay."""
        if not self._predicted:
            return
        reads = self._create_scheduled_reads()
        for batch in self._predicted:
            self._prefetched_batches.append(batch)
            reads += self._create_neuron_reads(batch)
        self._predicted = []
        self._reader.submit_reads(reads)

    # Completing reads for the kernels.

    def wait_for_block(self, block: DenseBlock) -> None:
        """Complete the reads of `block`, so that kernels can use it."""
        if not block.address:
            raise RuntimeError(f"no cache slot is available for a block of {block.nbytes} bytes")
        while block.reads:
            self._reader.complete_read(read := block.reads[0])
            read.source.set_addresses(read.first_chunk, read.chunk_count, read.address)
            del block.reads[0]
            self.stats.missed_bytes += read.nbytes
            if not (block.reads or block.has_slot):
                self._cache.repack(block.source, block.start, block.end, block.address)

    def _wait_for_prefetched_neurons(self) -> None:
        for batch in self._prefetched_batches:
            if batch.read:
                self._reader.complete_read(batch.read)
        self._prefetched_batches = []

    def drain_predictions(self) -> None:
        """Complete the reads of predicted neurons, which their cache already counts as loaded."""
        self.start_prefetch()
        self._wait_for_prefetched_neurons()

    def release_last_used(self) -> None:
        """Wait for the kernels of the last streamed dense block, and free its slot."""
        if self._last_used:
            (block, event), self._last_used = self._last_used, None
            self._device.wait_for_event(event)
            block.is_retained = False
            self._cache.release(block)

    def _load_block(self, block: DenseBlock) -> None:
        """Load `block` now. Wait for the disk only after the previous block's kernels have run."""
        self._device.submit()
        if self._last_used and self._last_used[0] is block:
            self.release_last_used()
        self._demand_blocks([block])
        self._reader.submit_reads(self._create_demand_reads() + self._create_scheduled_reads())
        if self._last_used and any(read.outstanding for read in block.reads):
            self._reader.disk.poll()
            if any(read.outstanding for read in block.reads):
                self.release_last_used()
                self._reader.submit_reads(self._create_scheduled_reads())
        self.wait_for_block(block)

    def stream_chunk_ranges(
        self, blocks: Sequence[DenseBlock], sequence_number: int, retain: bool
    ) -> Iterator[tuple[int, int]]:
        """Yield chunk ranges that cover a table's `blocks`, of which the first has that number.

        Each range stays in memory until its kernels have run, or with `retain`, until
        `release_retained`.
        """
        start = 0  # the first chunk not yet yielded; those before the first block are in VRAM
        for next_number, block in enumerate(blocks, sequence_number + 1):
            if block.address != block.static_address or block.reads:
                if start < block.start:
                    yield start, block.start
                self._load_block(block)
                block.is_retained = block.has_slot
                yield block.start, block.end
                self.advance_schedule(next_number)
                self.release_last_used()  # the previous block, while the threads compute this one
                if block.is_retained and not retain:
                    self._last_used = block, self._device.record_event()
                start = block.end
        if self._scheduled:
            self._reader.submit_reads(self._create_scheduled_reads())
        if start < block.end:
            yield start, block.end

    def release_retained(self, blocks: Iterable[DenseBlock]) -> None:
        self._device.synchronize()
        for block in blocks:
            if block.is_retained:
                block.is_retained = False
                self._cache.release(block)

    def stream_neuron_batches(self, batches: Sequence[NeuronBatch]) -> Iterator[int]:
        """Yield the index of each of `batches` once it is loaded, with double buffering."""
        self._reader.submit_reads(self._create_neuron_reads(batches[0]))
        self._wait_for_prefetched_neurons()
        for index, batch in enumerate(batches):
            if index:
                self._device.synchronize()  # the next batch reuses the previous one's buffer
            for next_batch in batches[index + 1 : index + 2]:
                self._reader.submit_reads(self._create_neuron_reads(next_batch))
            if batch.read:
                self._reader.complete_read(batch.read)
            yield index

    def stream_blocks(self, blocks: Sequence[DenseBlock]) -> Iterator[DenseBlock]:
        """Yield each of `blocks` while it is in memory, and read the next few ahead."""
        self._demand_blocks(blocks[: MAX_LOADING_BLOCKS - 1])
        for index, block in enumerate(blocks):
            self._demand_blocks(blocks[index + MAX_LOADING_BLOCKS - 1 : index + MAX_LOADING_BLOCKS])
            self._reader.submit_reads(self._create_demand_reads())
            self.wait_for_block(block)
            yield block
            self._cache.release(block)

    def load_blocks(self, blocks: Sequence[DenseBlock]) -> None:
        deque(self.stream_blocks(blocks), maxlen=0)
