"""The allocator of a pass's workspace, and the only code that moves the weight cache's ceiling."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from flashstream.planning.reservations import ReservationLimits
from flashstream.store.arena import HUGE_PAGE_BYTES, Arena
from flashstream.streaming.ram_cache import RamCache


def _check_capacity(nbytes: int, available_bytes: int) -> None:
    if nbytes > available_bytes:
        raise RuntimeError(
            f"the workspace needs {nbytes:,} bytes, and {available_bytes:,} are available"
        )


class PassMemory(ABC):
    """In every method, `top` is the lowest address of the KV cache."""

    def __init__(self, limits: ReservationLimits) -> None:
        self._limits, self._min_workspace_bytes = limits, 0
        self.reserved_bytes = 0  # for the rest of the process
        self._peak_page_count = 0  # the pages' heap overhead stays at its peak: heaps seldom shrink

    def set_reserved_bytes(self, nbytes: int) -> None:
        """Set the total of `MemoryReservations`. The next `allocate_workspace` applies it."""
        self.reserved_bytes = nbytes

    def reserve_workspace(self, nbytes: int) -> None:
        """Keep `nbytes` free of weights, so that passes of varying size do not evict each time."""
        self._min_workspace_bytes = max(self._min_workspace_bytes, nbytes)

    def release_workspace(self) -> None:
        self._min_workspace_bytes = 0

    def get_page_limit(self, page_count: int, reserved_bytes: int) -> int:
        """Return how many of `page_count` KV pages fit beside `reserved_bytes`, or -1."""
        return self._limits.get_page_limit(page_count, reserved_bytes, self._peak_page_count)

    @abstractmethod
    def get_available_bytes(self, top: int) -> int:
        """Return the size of the largest workspace that a pass should use."""

    @abstractmethod
    def allocate_workspace(self, top: int, nbytes: int) -> int:
        """Return the address of `nbytes`, valid until the next call, or raise RuntimeError."""


class ElasticPassMemory(PassMemory):
    """Lowers the weight cache's ceiling as far as KV pages, the workspace and reservations need."""

    def __init__(
        self,
        cache: RamCache,
        arena: Arena,
        limits: ReservationLimits,
        floor: int,
        get_page_count: Callable[[], int],
    ) -> None:
        """The ceiling never falls below `floor`. `get_page_count` returns the KV cache's size."""
        super().__init__(limits)
        self._cache, self._arena, self._floor = cache, arena, floor
        self._get_page_count, self._discarded = get_page_count, range(0)

    def _compute_gap_bytes(self) -> int:
        self._peak_page_count = max(self._peak_page_count, self._get_page_count())
        return self._limits.compute_gap_bytes(self._peak_page_count, self.reserved_bytes)

    def get_available_bytes(self, top: int) -> int:
        return (top - self._floor - self._compute_gap_bytes()) * 2 // 3

    def allocate_workspace(self, top: int, nbytes: int) -> int:
        gap_bytes = self._compute_gap_bytes()
        min_address = self._floor + gap_bytes
        _check_capacity(nbytes, top - min_address)
        end = max(top - max(nbytes, self._min_workspace_bytes), min_address)
        gap = range(end, end)
        if gap_bytes:  # aligned, as the system would map a partly discarded huge page again
            end = end // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
            gap = range(end - gap_bytes + HUGE_PAGE_BYTES, end)
        self._cache.set_limit(gap.start)
        if gap and gap != self._discarded:
            self._arena.discard(gap.start, len(gap))
        self._discarded = gap
        return top - nbytes


class FixedPassMemory(PassMemory):
    """A workspace at a fixed address in VRAM, which evicts no weights."""

    def __init__(self, limits: ReservationLimits, workspace_range: range) -> None:
        super().__init__(limits)
        self._workspace_range = workspace_range

    def get_available_bytes(self, top: int) -> int:
        return len(self._workspace_range)

    def allocate_workspace(self, top: int, nbytes: int) -> int:
        _check_capacity(nbytes, len(self._workspace_range))
        return self._workspace_range.start
