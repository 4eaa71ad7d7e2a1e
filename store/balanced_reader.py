"""Sends each contiguous read to the store or a mirror, whichever would complete it first."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from flashstream.store.reads import AsyncReader, FileRead, GatherRead

_INITIAL_S_PER_BYTE = 1e-10  # optimistic, so that every drive is tried
_SAMPLE_WEIGHT = 0.25
_DECAY = 0.999  # for each sample, so that a drive which was slow once is tried again


class BalancedReader:
    """An `AsyncReader` that may change a read's `path` to a mirror's. The caller verifies it.

    Blocks are used in order, so one read on a slow drive would stall all those behind it. A drive
    is therefore chosen by its queue's duration and not its length. Completions are seen late
    unless the caller waits for them, so only a wait gives a sample of a drive's rate.
    """

    def __init__(
        self, readers: Sequence[AsyncReader], mirrors: Sequence[Mapping[Path, Path]]
    ) -> None:
        """`readers` are the store's and then each mirror's, which maps shards to their copies."""
        self.readers, self._mirrors = list(readers), mirrors
        self.description = readers[0].description
        self.files = {path: file for reader in readers for path, file in reader.files.items()}
        self._s_per_byte = [_INITIAL_S_PER_BYTE] * len(readers)
        # Each read's drive, the bytes queued there up to its end, and the time of its submission.
        self._in_flight: dict[FileRead, tuple[int, int, float]] = {}

    def fileno(self, path: Path) -> int:
        return self.readers[0].fileno(path)

    def _choose_drive(self, read: FileRead, queued_bytes: Sequence[int]) -> tuple[int, Path]:
        paths = {0: read.path}
        if not isinstance(read, GatherRead):  # verifying each neuron would cost more than it saves
            paths |= {i: m[read.path] for i, m in enumerate(self._mirrors, 1) if read.path in m}
        drive = min(paths, key=lambda i: (queued_bytes[i] + read.nbytes) * self._s_per_byte[i])
        return drive, paths[drive]

    def submit(self, reads: Sequence[FileRead]) -> None:
        self.poll()
        self._in_flight = {read: row for read, row in self._in_flight.items() if read.outstanding}
        queued_bytes, now = [0] * len(self.readers), time.perf_counter()
        batches: list[list[FileRead]] = [[] for _ in self.readers]
        for read, (drive, _, _) in self._in_flight.items():
            queued_bytes[drive] += read.nbytes
        for read in reads:
            drive, read.path = self._choose_drive(read, queued_bytes)
            queued_bytes[drive] += read.nbytes
            self._in_flight[read] = drive, queued_bytes[drive], now
            batches[drive].append(read)
        for reader, batch in zip(self.readers, batches, strict=True):
            if batch:
                reader.submit(batch)

    def poll(self) -> None:
        for reader in self.readers:
            reader.poll()

    def wait(self, read: FileRead) -> None:
        self.poll()
        if read.outstanding:
            drive, queued_bytes, submit_time = self._in_flight[read]
            self.readers[drive].wait(read)
            sample = (time.perf_counter() - submit_time) / queued_bytes
            self._s_per_byte = [value * _DECAY for value in self._s_per_byte]
            self._s_per_byte[drive] += _SAMPLE_WEIGHT * (sample - self._s_per_byte[drive])

    def cancel(self) -> None:
        for reader in self.readers:
            reader.cancel()
        self._in_flight = {}

    def close(self) -> None:
        for reader in self.readers:
            reader.close()
