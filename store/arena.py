"""The one allocation that holds weights, tensors and the KV cache."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from flashstream.systems import system

HUGE_PAGE_BYTES = 2 << 20  # a multiple of every OS's page size


class Arena:
    def __init__(self, nbytes: int) -> None:
        # The extra page at the end is for kernels, which load full vectors.
        mapping = system.allocate_pages(nbytes + HUGE_PAGE_BYTES + mmap.PAGESIZE)
        memory = np.frombuffer(mapping, np.uint8)
        system.advise_for_weights(memory.ctypes.data, len(memory))
        self._bytes = memory[-memory.ctypes.data % HUGE_PAGE_BYTES :]
        self.start = self._bytes.ctypes.data
        self.end = self.start + nbytes

    def populate(self, nbytes: int, thread_count: int) -> None:
        """Prefault the first `nbytes`, which must be unused. Page faults would stall reads."""
        pages = self._bytes[: nbytes : mmap.PAGESIZE]
        with ThreadPoolExecutor(thread_count) as pool:
            for page_slice in np.array_split(pages, thread_count):
                pool.submit(page_slice.fill, 0)

    def view(self, address: int, nbytes: int) -> np.ndarray:
        return self._bytes[address - self.start : address - self.start + nbytes]

    def discard(self, address: int, nbytes: int) -> None:
        """Release `nbytes` at `address` to the OS. Both must be aligned to huge pages."""
        if not system.discard_pages(address, nbytes):
            raise MemoryError(f"the OS failed to release {nbytes:,} bytes of the weight cache")
        system.advise_for_weights(address, nbytes)
