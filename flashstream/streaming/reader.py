"""Reads chunks of a store's tables, and verifies their checksums."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from flashstream.errors import StoreError
from flashstream.kernels.device import Device
from flashstream.kernels.drive import Drive
from flashstream.kernels.ops import Repacker
from flashstream.planning.stored_model import StoredModel
from flashstream.store.arena import Arena
from flashstream.store.balanced_reader import BalancedReader
from flashstream.store.guard import ChecksumReader, ShardGuard
from flashstream.store.layouts import Table
from flashstream.store.reads import FileRead, GatherRead
from flashstream.store.shard import Shard, read_order
from flashstream.streaming.drives import open_drive, open_reader
from flashstream.streaming.mirrors import MirrorSet
from flashstream.streaming.tiles import create_repacked_layout

MIN_PARALLEL_CHECKSUM_BYTES = 256 << 10  # smaller reads are verified on the calling thread


class TableSource:
    """A table's shard, its checksum guard, and the current addresses of its chunks."""

    def __init__(
        self, shard: Shard, guard: ShardGuard, order: np.ndarray | None, repacker: Repacker | None
    ) -> None:
        self.shard, self.guard, self.table = shard, guard, shard.table
        self.disk_order = order  # each chunk's index on disk, if they are shuffled
        self.addresses = np.zeros(shard.table.chunk_count, np.int64)
        self.tiles = create_repacked_layout(self.table, repacker, self.addresses)

    def set_addresses(self, start: int, count: int, address: int) -> None:
        """Record that `count` chunks from `start` are at `address`, in their disk order."""
        end = start + count
        if count == 1:
            self.addresses[start] = address
        else:
            order = np.arange(start, end) if self.disk_order is None else self.disk_order[start:end]
            offsets = np.multiply(order - start, self.shard.chunk_bytes, dtype=np.int64)
            self.addresses[start:end] = address + offsets
        if self.tiles:
            self.tiles.reset_addresses(self.addresses, start, end)


class ChunkRangeRead(FileRead):
    """A read of `count` chunks from `index`."""

    __slots__ = ("chunk_count", "first_chunk", "source")

    def __init__(self, source: TableSource, index: int, count: int, address: int) -> None:
        nbytes = source.shard.chunk_bytes
        super().__init__(source.shard.path, index * nbytes, count * nbytes, address)
        self.source, self.first_chunk, self.chunk_count = source, index, count

    def verify_chunks(self, arena: Arena, device: Device) -> None:
        address, nbytes, count = self.address, self.source.shard.chunk_bytes, self.chunk_count
        is_large = count * nbytes >= MIN_PARALLEL_CHECKSUM_BYTES
        checksums = device.ops.compute_checksums(address, nbytes, count) if is_large else None
        data = arena.view(address, count * nbytes)
        self.source.guard.verify_chunks(data, self.first_chunk, checksums)

    def verify_checksums(self, arena: Arena, device: Device) -> None:
        """Verify the chunks, unless all were verified before."""
        guard, start, count = self.source.guard, self.first_chunk, self.chunk_count
        is_verified = guard.get_verified_flags(self)
        if is_verified.find(0, start, start + count) >= 0:
            self.verify_chunks(arena, device)
            is_verified[start : start + count] = b"\1" * count


class NeuronRead(GatherRead):
    """A read of `neurons` to `addresses`. `gap` and `sink` are as in `NeuronBatch`."""

    __slots__ = ("addresses", "disk_indices", "source")

    def __init__(
        self, source: TableSource, neurons: np.ndarray, addresses: np.ndarray, gap: int, sink: int
    ) -> None:
        if source.disk_order is not None:
            order = (neurons := source.disk_order[neurons]).argsort()
            neurons, addresses = neurons[order].astype(np.int64), addresses[order]
        super().__init__(source.shard.path, neurons, addresses, source.shard.chunk_bytes, gap, sink)
        self.source, self.disk_indices, self.addresses = source, neurons, addresses

    def verify_checksums(self, arena: Arena, device: Device) -> None:
        guard, nbytes, indices = self.source.guard, self.source.shard.chunk_bytes, self.disk_indices
        is_verified = np.frombuffer(guard.get_verified_flags(self), np.bool_)
        new = ~is_verified[indices]
        for index, address in zip(indices[new].tolist(), self.addresses[new].tolist(), strict=True):
            guard.verify_chunks(arena.view(address, nbytes), index)
        is_verified[indices] = True


class TableReader:
    def __init__(
        self,
        model: StoredModel,
        tables: Sequence[Table],
        device: Device,
        mirrors: MirrorSet,
        kernels: Mapping[str, int],
    ) -> None:
        self.arena, self._device = device.host_memory, device
        shards = {table.key: Shard(model.root, model.entries[table.key]) for table in tables}
        shuffled = (shard.table for shard in shards.values() if shard.table.shuffle_window)
        orders = {t.key: read_order(model.root, model.entries[t.order_table.key]) for t in shuffled}
        self.disk = open_reader(kernels, [shard.path for shard in shards.values()])
        checksums, repacker = ChecksumReader(self.disk), device.ops.repacker
        self.sources = {
            key: TableSource(shard, ShardGuard(shard, checksums), orders.get(key), repacker)
            for key, shard in shards.items()
        }
        self.mirrors: list[dict[Path, Path]] = []  # each maps a shard's path to its copy's
        self._mirror_set = mirrors
        self._open_mirrors(kernels)
        self.on_corruption: Callable[[], None] = lambda: None  # called before a read raises
        self.read_bytes, self.waited_s = 0, 0.0
        self.cleanup = ExitStack()  # closes everything that reads into the arena
        self.cleanup.callback(lambda: self.disk.close())

    def open_drive(self, kernels: Mapping[str, int], paths: Sequence[Path]) -> Drive:
        """Return a drive for the shards or the mirror copies at `paths`."""
        return open_drive(kernels, [self.disk.files[path] for path in paths])

    def _open_mirrors(self, kernels: Mapping[str, int]) -> None:
        readers = [self.disk]
        for copies in self._mirror_set.copies:
            paths = {self.sources[key].shard.path: copy.path for key, copy in copies.items()}
            try:
                readers.append(open_reader(kernels, [*paths.values()]))
            except StoreError:
                self._mirror_set.report_failure(next(iter(paths.values())))
                continue
            self.mirrors.append(paths)
            for key, copy in copies.items():
                self.sources[key].guard.checksums = copy.checksums
        if self.mirrors:
            self.disk = BalancedReader(readers, self.mirrors)

    def on_mirror_failure(self, path: Path) -> None:
        """Stop using the mirror whose copy at `path` is corrupt or unreadable."""
        for mirror in self.mirrors:
            if path in mirror.values():
                mirror.clear()
        self._mirror_set.report_failure(path)

    def submit_reads(self, reads: Sequence[FileRead]) -> None:
        if reads:
            for read in reads:
                self.read_bytes += read.nbytes
            self.disk.submit(reads)

    def wait_for_read(self, read: FileRead) -> None:
        start_time = time.perf_counter()
        self.disk.wait(read)
        self.waited_s += time.perf_counter() - start_time

    def _complete_mirror_read(self, read: ChunkRangeRead) -> None:
        """Verify every chunk that `read` took from a mirror, or else read them from the store."""
        try:
            read.raise_if_failed()
            read.verify_chunks(self.arena, self._device)
        except StoreError:
            self.on_mirror_failure(read.path)
            retry = ChunkRangeRead(read.source, read.first_chunk, read.chunk_count, read.address)
            self.submit_reads([retry])
            self.complete_read(retry)

    def complete_read(self, read: ChunkRangeRead | NeuronRead) -> None:
        """Wait for `read` and verify it. Raise `StoreError` if it failed or is corrupt."""
        try:
            if read.outstanding:
                self.wait_for_read(read)
            if isinstance(read, ChunkRangeRead) and read.path is not read.source.shard.path:
                return self._complete_mirror_read(read)
            read.raise_if_failed()
            read.verify_checksums(self.arena, self._device)
        except StoreError:
            self.on_corruption()
            raise

    def close(self) -> None:
        """Close the queues. This object keeps the arena alive while reads target it."""
        self.cleanup.close()
