"""The reference-counted allocator behind every `KvCache`, at the top of the device's memory.

Recurrent states have the highest addresses. The page pools grow downwards from there on demand, so
the weight cache keeps the memory that no sequence uses.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from flashstream.errors import ContextError
from flashstream.planning.plan import Plan


@dataclass(eq=False)
class KvPool:
    """Allocations of `nbytes` each: KV pages, or recurrent states."""

    nbytes: int
    ring_page_count: int  # per sequence; 0 unless the pool serves sliding-window layers
    addresses: list[int] = field(default_factory=list)  # descending
    free_addresses: list[int] = field(default_factory=list)  # ascending


class KvAllocator:
    """Only `kv_cache.py` allocates, shares or frees. Other modules read sizes and addresses."""

    def __init__(self, plan: Plan, end: int) -> None:
        self.layout = layout = plan.kv_layout
        self.page_pools = [KvPool(pool.nbytes, pool.ring_page_count) for pool in layout.page_pools]
        self.ring_page_count = layout.ring.ring_page_count if layout.ring else 0
        self.top = self.bottom = end - plan.state_count * layout.state_bytes  # of the pages
        states = [end - (index + 1) * layout.state_bytes for index in range(plan.state_count)]
        self.state_pool = KvPool(layout.state_bytes, 0, states, states[::-1])
        self._has_speculative_state = bool(plan.requirements.speculative_state_count)
        self.max_page_count = plan.page_count  # per pool
        self._ref_counts: Counter[int] = Counter()
        # The callback that frees each evictable state, by address, oldest first.
        self.snapshots: dict[int, Callable[[], None]] = {}
        self.set_limits(plan.context, plan.page_count)
        self.set_eviction_policy(lambda: False, tuple)

    def set_limits(self, context: int, page_limit: int) -> None:
        """Limit a sequence to `context` tokens, and each pool to `page_limit` pages."""
        self.context, self._page_limit = context, page_limit

    def set_eviction_policy(
        self, reclaim: Callable[[], bool], get_preferred_states: Callable[[], Collection[int]]
    ) -> None:
        """Set the callbacks for an exhausted pool.

        `reclaim` frees one cached sequence, or returns False if there is none.
        `get_preferred_states` returns the addresses of the snapshots to evict last.
        """
        self.reclaim, self._get_preferred_states = reclaim, get_preferred_states

    @property
    def page_count(self) -> int:
        """The size of the largest pool, including its free pages."""
        return max((len(pool.addresses) for pool in self.page_pools), default=0)

    @property
    def used_bytes(self) -> int:
        pools = self.page_pools
        return sum((len(p.addresses) - len(p.free_addresses)) * p.nbytes for p in pools)

    def _reclaim_or_raise(self) -> None:
        if not self.reclaim():
            raise ContextError(
                f"unfinished generations fill the context of {self.context:,} tokens; "
                "close one first"
            )

    def can_allocate_page(self, pool: KvPool) -> bool:
        limit = self.layout.get_pool_page_limit(pool.ring_page_count, self._page_limit)
        return bool(pool.free_addresses) or len(pool.addresses) < limit

    def allocate_page(self, pool: KvPool) -> int:
        while not self.can_allocate_page(pool):
            self._reclaim_or_raise()
        if not pool.free_addresses:
            pool.addresses.append(self.bottom - pool.nbytes)
            self.bottom = pool.addresses[-1]
        address = pool.free_addresses.pop() if pool.free_addresses else self.bottom
        self._ref_counts[address] = 1
        return address

    def allocate_state(self) -> int:
        """Evict snapshots, and then cached sequences, until a state is free."""
        while not self.state_pool.free_addresses:
            if self.snapshots:
                is_preferred = self._get_preferred_states().__contains__
                self.snapshots.pop(min(self.snapshots, key=is_preferred))()
            else:
                self._reclaim_or_raise()
        self._ref_counts[address := self.state_pool.free_addresses.pop()] = 1
        return address

    def allocate_speculative_state(self) -> int:
        """Return 0 if the plan has no state for drafts, or if all states are pinned."""
        is_available = self.state_pool.free_addresses or self.snapshots
        return self.allocate_state() if self._has_speculative_state and is_available else 0

    def add_references(self, addresses: Iterable[int]) -> None:
        self._ref_counts.update(addresses)

    def is_shared(self, address: int) -> bool:
        return self._ref_counts[address] > 1

    def remove_references(self, pool: KvPool, addresses: Iterable[int]) -> None:
        for address in addresses:
            self._ref_counts[address] -= 1
            if not self._ref_counts[address]:
                del self._ref_counts[address]
                insort(pool.free_addresses, address)
        self._shrink_pools()

    def _shrink_pools(self) -> None:
        """Raise `bottom` past the free pages, so that the weight cache can use their memory."""
        while pools := [pool for pool in self.page_pools if pool.addresses]:
            lowest = min(pools, key=lambda pool: pool.addresses[-1])
            self.bottom = lowest.addresses[-1]
            if self.bottom in self._ref_counts:
                return
            del lowest.addresses[-1], lowest.free_addresses[0]
        self.bottom = self.top

    def rebuild_ref_counts(self, references: Iterable[int]) -> None:
        """Free every address that is not in `references`, whatever state an interrupt left."""
        self._ref_counts = counts = Counter(references)
        for pool in (*self.page_pools, self.state_pool):
            pool.free_addresses = [a for a in reversed(pool.addresses) if a not in counts]
        self.snapshots = {}
        self._shrink_pools()
