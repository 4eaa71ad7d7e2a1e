"""Measures the throughput and the per-request cost of the disk that holds a store."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np

from flashstream.store.arena import Arena
from flashstream.store.reads import FileRead, GatherRead
from flashstream.store.shard import Shard
from flashstream.streaming.drives import open_reader
from flashstream.systems.hardware import DiskProfile
from flashstream.utils.sizes import MIB

_QUEUE_DEPTH = 12
_MIN_REQUEST_S = 2e-6


def measure_disk_profile(
    kernels: Mapping[str, int],
    shards: Sequence[Shard],
    max_duration_s: float = 0.3,
    max_bytes: int = 256 * MIB,
) -> DiskProfile:
    arena = Arena(_QUEUE_DEPTH * MIB)
    reader = open_reader(kernels, [shard.path for shard in shards])
    try:
        byte_ranges = cycle(
            (shard.path, offset, min(MIB, shard.table.nbytes - offset))
            for shard in shards
            for offset in range(0, shard.table.nbytes, MIB)
        )
        in_flight: deque[FileRead] = deque()
        samples = [(time.perf_counter(), 0)]  # the time, and the total bytes read by then
        for index, byte_range in enumerate(byte_ranges):
            in_flight.append(FileRead(*byte_range, arena.start + index % _QUEUE_DEPTH * MIB))
            reader.submit([in_flight[-1]])
            if len(in_flight) == _QUEUE_DEPTH:
                reader.wait(in_flight[0])
                samples.append((time.perf_counter(), samples[-1][1] + in_flight.popleft().nbytes))
                if samples[-1][1] > max_bytes or samples[-1][0] - samples[0][0] > max_duration_s:
                    break
        for read in in_flight:
            reader.wait(read)
        # Skip the first reads: they fault memory in, and a throttled disk allows an initial burst.
        (start_time, start_bytes), (end_time, end_bytes) = samples[len(samples) // 3], samples[-1]
        bytes_per_s, request_times_s = (end_bytes - start_bytes) / (end_time - start_time), []

        for shard in islice(cycle(shards), 4):
            max_count = min(200, _QUEUE_DEPTH * MIB // shard.chunk_bytes)
            chunks = np.arange(0, shard.table.chunk_count, 7)[:max_count]
            addresses = arena.start + shard.chunk_bytes * np.arange(len(chunks))
            gather = GatherRead(shard.path, chunks, addresses, shard.chunk_bytes, 0, 0)
            if request_count := gather.outstanding:
                start_time = time.perf_counter()
                reader.submit([gather])
                reader.wait(gather)
                overhead_s = time.perf_counter() - start_time - gather.nbytes / bytes_per_s
                request_times_s.append(overhead_s / request_count)
        return DiskProfile(bytes_per_s, max(min(request_times_s, default=0), _MIN_REQUEST_S))
    finally:
        reader.close()
