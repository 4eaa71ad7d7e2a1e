"""The CPU's `Graph`: captured launches that the thread pool replays with no Python between them."""

from array import array

import numpy as np

from flashstream.kernels.cpu.runtime.abi import LAUNCH_WORDS
from flashstream.kernels.cpu.runtime.thread_pool import ThreadPool

_ALWAYS_SET = np.ones(1, np.int64)


class CpuGraph:
    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._launches, self._breaks = pool, array("q"), array("q")
        self.addresses = 0, 0  # of the launches and the breaks

    @property
    def launch_count(self) -> int:
        return len(self._launches) // LAUNCH_WORDS

    def resume_capture(self) -> None:
        self._pool.captured_launches = self._launches

    def pause_capture(self) -> None:
        self._pool.captured_launches = None

    def add_break(self, flag: np.ndarray | None = None, awaited_count: int = 0) -> None:
        flag_address = (_ALWAYS_SET if flag is None else flag).ctypes.data
        self._breaks.extend([self.launch_count, awaited_count, flag_address])
        self.addresses = self._launches.buffer_info()[0], self._breaks.buffer_info()[0]
