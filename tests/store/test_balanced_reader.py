from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace

import pytest

from flashstream.store import balanced_reader
from flashstream.store.balanced_reader import BalancedReader
from flashstream.store.reads import FileRead

STORE, COPY = Path("store"), Path("copy")
BLOCK_BYTES, BLOCK_COUNT, READ_AHEAD_BLOCKS = 4 << 20, 3000, 6


class ModelledDrives:
    """Each path is on a drive of its own, which transfers serially on a simulated clock."""

    description = "modelled"

    def __init__(self, rates):
        self.files = {}
        self.now, self._rates, self._free_at, self._end_times = 0.0, rates, Counter(), {}

    def submit(self, reads):
        for read in reads:
            start_time = max(self._free_at[read.path], self.now)
            end_time = start_time + read.nbytes / self._rates[read.path]
            self._end_times[read] = self._free_at[read.path] = end_time

    def poll(self):
        for read in [read for read, end_time in self._end_times.items() if end_time <= self.now]:
            read.complete_request(read.nbytes)
            del self._end_times[read]

    def wait(self, read):
        self.now = self._end_times[read]
        self.poll()


@pytest.mark.parametrize(
    ("mirror_rate", "min_rate"), [(1e9, 1.85e9), (5e8, 1.3e9), (4e9, 4.2e9), (5e7, 0.93e9)]
)
def test_rates_add_up_and_a_slow_mirror_costs_little(monkeypatch, mirror_rate, min_rate):
    drives = ModelledDrives({STORE: 1e9, COPY: mirror_rate})
    monkeypatch.setattr(balanced_reader, "time", SimpleNamespace(perf_counter=lambda: drives.now))
    reader, reads = BalancedReader([drives] * 2, [{STORE: COPY}]), deque()
    for _ in range(BLOCK_COUNT):
        reads.append(FileRead(STORE, 0, BLOCK_BYTES, 0))
        reader.submit([reads[-1]])
        if len(reads) == READ_AHEAD_BLOCKS:
            reader.wait(reads.popleft())
    rate = (BLOCK_COUNT - len(reads)) * BLOCK_BYTES / drives.now
    assert rate >= min_rate, rate
