"""Whether the store's drive can be read."""

import asyncio
import mmap
import time
from concurrent.futures import Future

import numpy as np

from flashstream.errors import StoreError
from flashstream.server.scheduler import Scheduler
from flashstream.store.layouts import SECTOR
from flashstream.store.reads import FileRead
from flashstream.streaming.reader import TableReader

PROBE_TIMEOUT_S = 10  # enough for a hard disk to spin up
# A probe misses most bad sectors, so a failed pass counts for this long, or until one succeeds.
FAILURE_TTL_S = 30


class StoreHealth:
    def __init__(self, reader: TableReader, scheduler: Scheduler) -> None:
        self._reader, self._scheduler = reader, scheduler
        self._sector = np.frombuffer(mmap.mmap(-1, SECTOR), np.uint8)
        self._probe: Future[None] | None = None
        self._probe_failed = False

    def _probe_shards(self) -> None:
        """Read the last sector of each shard's chunks, past the page cache."""
        try:
            for source in self._reader.sources.values():
                offset = source.table.chunk_count * source.shard.chunk_bytes - SECTOR
                read = FileRead(source.shard.path, offset, SECTOR, self._sector.ctypes.data)
                self._reader.disk.submit([read])
                self._reader.disk.wait(read)
                read.raise_if_failed()
        except (StoreError, OSError):
            self._probe_failed = True
        else:
            if self._probe_failed:  # the drive has recovered
                self._scheduler.store_failure_time = None
            self._probe_failed = False

    async def check_readable(self) -> bool:
        """Probe the store. During generation, report the last probe: a new one awaits a pass."""
        if self._probe is None or self._probe.done():
            self._probe = self._scheduler.run_between_passes(self._probe_shards)
        if not self._scheduler.running:
            probe = asyncio.wrap_future(self._probe)
            _, pending = await asyncio.wait([probe], timeout=PROBE_TIMEOUT_S)
            if pending and not self._scheduler.running:
                return False
        failure_time = self._scheduler.store_failure_time
        has_failed_pass = (
            failure_time is not None and time.monotonic() - failure_time < FAILURE_TTL_S
        )
        return not (self._probe_failed or has_failed_pass)
