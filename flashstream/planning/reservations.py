"""The arithmetic of reservations: memory that the weight cache yields to the rest of the process.

Long texts, token lists and a server's requests are allocated outside the arena. Setting aside their
maximum would shrink the weight cache permanently. So while they exist, the arena leaves a gap of
the same size below the workspace, and returns that gap to the system.
"""

from bisect import bisect_left
from dataclasses import dataclass, field

from flashstream.planning.kv_layout import KvLayout
from flashstream.store.arena import HUGE_PAGE_BYTES
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import round_up

GAP_ALIGNMENT_BYTES = 2 * HUGE_PAGE_BYTES  # the maximum that alignment adds to a gap
CHARACTERS_PER_TOKEN = 8  # in the longest text whose reservation is guaranteed
_BYTES_PER_CHARACTER = 20  # the copies that a chat template makes, at four bytes each
BYTES_PER_PROMPT_TOKEN = 56
# The encoder tokenizes one window of characters at a time.
TOKENIZING_BYTES_PER_CHARACTER, TOKENIZING_WINDOW = 1024, 8192


def estimate_tokenization_bytes(character_count: int, context: int) -> int:
    tokenizer_bytes = TOKENIZING_BYTES_PER_CHARACTER * min(character_count, TOKENIZING_WINDOW)
    token_bytes = BYTES_PER_PROMPT_TOKEN * min(character_count, context)
    return _BYTES_PER_CHARACTER * character_count + tokenizer_bytes + token_bytes


def estimate_max_text_bytes(context: int) -> int:
    """Return the reservation for a text that fills `context`, which a plan guarantees."""
    return estimate_tokenization_bytes(CHARACTERS_PER_TOKEN * context, context)


@dataclass(frozen=True)
class ReservationLimits:
    free_bytes: int  # the part of the budget that needs no gap
    shared_bytes: int = 0  # the part of the arena that KV pages and the gap compete for
    kv_layout: KvLayout = field(default_factory=KvLayout)
    heap_bytes_per_token: int = 0  # outside the arena, per token in the KV cache

    def compute_gap_bytes(self, page_count: int, reserved_bytes: int) -> int:
        """Return the gap for `reserved_bytes` and `page_count` KV pages, with its alignment."""
        heap_bytes = self.heap_bytes_per_token * page_count * PAGE_TOKENS + reserved_bytes
        excess = heap_bytes - self.free_bytes
        return round_up(excess, HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES if excess > 0 else 0

    def get_page_limit(self, max_count: int, reserved_bytes: int, peak_count: int = 0) -> int:
        """Return how many of `max_count` KV pages fit beside `reserved_bytes`, or -1 if it is too
        large by itself. The heap overhead is that of at least `peak_count` pages.
        """

        def is_too_large(page_count: int) -> bool:
            gap_bytes = self.compute_gap_bytes(max(page_count, peak_count), reserved_bytes)
            return self.kv_layout.compute_bytes(page_count) + gap_bytes > self.shared_bytes

        return bisect_left(range(max_count + 1), True, key=is_too_large) - 1
