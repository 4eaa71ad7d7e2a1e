"""The one owner of the budget's reservations for memory outside the arena.

`planning/reservations.py` has the arithmetic, and `PassMemory` returns the memory to the system.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from flashstream.decoder.decoder import Decoder
from flashstream.generation.scheduler import PassScheduler
from flashstream.planning.ram import HEADROOM_BYTES
from flashstream.planning.reservations import estimate_max_text_bytes, estimate_tokenization_bytes
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import ceil_div
from flashstream.systems import machine

_PERMANENT, _TEXT = "permanent", "text"  # owners


class MemoryReservations:
    """Call its methods only between passes, from the thread that may run a pass."""

    def __init__(self, decoder: Decoder, scheduler: PassScheduler) -> None:
        self._decoder, self._allocator, self._scheduler = decoder, decoder.pools, scheduler
        self._sizes: dict[Hashable, int] = {}  # in bytes, by owner

    def _try_apply(self, sizes: dict[Hashable, int], context: int) -> bool:
        """Evict cached prefixes and weights for `sizes`, if `context` tokens fit beside them."""
        allocator, memory, total_bytes = self._allocator, self._decoder.memory, sum(sizes.values())
        with self._scheduler.recover_on_error():
            page_limit = memory.get_page_limit(allocator.max_page_count, total_bytes)
            if page_limit < min(ceil_div(context, PAGE_TOKENS), allocator.max_page_count):
                return False
            while allocator.page_count > page_limit:
                if not allocator.reclaim():
                    return False
            self._sizes = sizes
            allocator.set_limits(context, page_limit)
            memory.set_reserved_bytes(total_bytes)
            self._decoder.evict_displaced_weights()
        return True

    def reserve(self, owner: Hashable, nbytes: int) -> bool:
        """Resize the reservation of `owner` to `nbytes`. Return False if that does not fit."""
        return self._try_apply(self._sizes | {owner: nbytes}, self._allocator.context)

    def release(self, owner: Hashable) -> None:
        self._sizes.pop(owner, None)
        self._try_apply(self._sizes, self._allocator.context)

    @contextmanager
    def reserve_for_text(self, character_count: int) -> Iterator[None]:
        """Reserve memory to tokenize `character_count` characters, capped at one context."""
        context = self._allocator.context
        nbytes = estimate_tokenization_bytes(character_count, context)
        try:
            self.reserve(_TEXT, min(nbytes, estimate_max_text_bytes(context)))
            yield
        finally:
            if nbytes > HEADROOM_BYTES:
                machine.release_free_heap()
            self.release(_TEXT)

    def reserve_permanently(self, nbytes: int) -> int:
        """Reserve `nbytes` more, shortening the context if it must. Return the context, or 0."""
        total_bytes, context = self._sizes.get(_PERMANENT, 0) + nbytes, self._allocator.context
        sizes = self._sizes | {_PERMANENT: total_bytes + estimate_max_text_bytes(context)}
        for eighths in range(8, 0, -1):
            if self._try_apply(sizes, max(context * eighths // 8, 1)):
                self.reserve(_PERMANENT, total_bytes)
                return self._allocator.context
        return 0
