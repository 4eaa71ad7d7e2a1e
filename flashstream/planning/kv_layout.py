"""The layout of KV pages and recurrent states.

Attention stores PAGE_TOKENS tokens per page, and one page serves many layers. Sliding-window layers
have their own pool, in which a sequence's pages form a ring: the newest tokens overwrite the
oldest. The states of all recurrent layers are contiguous, as a sequence resumes only where it has
all of them.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple, Self

from flashstream.architecture import Architecture, Attention
from flashstream.planning.workspace import MAX_PASS_TOKENS
from flashstream.store.buffers import PAGE_TOKENS, get_kv_page_bytes, get_row_page_bytes
from flashstream.store.layouts import ceil_div, round_up

MIN_PAGE_BYTES = get_kv_page_bytes(1, 1, 16)


class PagePart(NamedTuple):
    """The range of each page that holds the cache `name` of `layer`."""

    layer: int
    name: str
    nbytes: int  # per page
    window_size: int


def _iter_page_parts(model: Architecture, kv_bits: int) -> Iterator[PagePart]:
    for index, layer in enumerate(model.all_layers):
        mixer = layer.mixer
        for name, (width, interval, window) in mixer.cache_specs.items() if mixer else ():
            yield PagePart(index, name, get_row_page_bytes(width, interval), window)
        if isinstance(mixer, Attention) and not mixer.cache_specs and mixer.kv_layer is None:
            nbytes = get_kv_page_bytes(mixer.kv_head_count, mixer.head_dim, kv_bits)
            yield PagePart(index, "kv", nbytes, mixer.window)


def _count_ring_pages(window: int) -> int:
    """A ring holds `window` tokens and a batch, which is written before any of it attends."""
    return ceil_div(window + MAX_PASS_TOKENS, PAGE_TOKENS) + 2


@dataclass(frozen=True)
class PoolLayout:
    parts: tuple[PagePart, ...]
    window_size: int = 0  # the maximum over `parts` if its pages form rings, or else 0
    is_draft: bool = False  # whether `parts` belong to the draft model

    @cached_property
    def nbytes(self) -> int:
        """The page size. A pool with no parts still has pages, which count a sequence's tokens."""
        return sum(part.nbytes for part in self.parts) or MIN_PAGE_BYTES

    @property
    def ring_page_count(self) -> int:
        return _count_ring_pages(self.window_size) if self.window_size else 0


@dataclass(frozen=True)
class KvLayout:
    page_pools: tuple[PoolLayout, ...] = ()
    layer_state_bytes: tuple[int, ...] = ()
    ring_count: int = 1  # the capacity of the sliding-window pool

    @classmethod
    def from_architecture(cls, model: Architecture, kv_bits: int, is_draft: bool = False) -> Self:
        def is_sliding(part: PagePart) -> bool:
            saves_memory = _count_ring_pages(part.window_size) * PAGE_TOKENS < model.max_context
            return bool(part.window_size and saves_memory and not is_draft)

        parts = list(_iter_page_parts(model, kv_bits))
        pools = [PoolLayout(tuple(filterfalse(is_sliding, parts)), is_draft=is_draft)]
        if sliding := tuple(filter(is_sliding, parts)):
            pools.append(PoolLayout(sliding, max(part.window_size for part in sliding)))
        # Pages lie below the states, and a GPU loads them 16 bytes at a time.
        state_bytes = (round_up(4 * layer.state_floats, 16) for layer in model.layers)
        return cls(tuple(pools), tuple(state_bytes))

    def add_draft(self, draft: "KvLayout") -> "KvLayout":
        return replace(self, page_pools=self.page_pools + draft.page_pools)

    @cached_property
    def ring(self) -> PoolLayout | None:
        return next((pool for pool in self.page_pools if pool.window_size), None)

    def get_pool_page_limit(self, ring_page_count: int, page_count: int) -> int:
        """Return the size of a pool in pages, when the sequences' tokens span `page_count`."""
        return min(page_count, self.ring_count * ring_page_count or page_count)

    def compute_bytes(self, page_count: int) -> int:
        get_limit = self.get_pool_page_limit
        return sum(p.nbytes * get_limit(p.ring_page_count, page_count) for p in self.page_pools)

    def count_pages_within(self, nbytes: int, max_count: int) -> int:
        """Return how many of `max_count` pages fit in `nbytes`, or -1 if that is negative."""
        return bisect_right(range(max_count + 1), nbytes, key=self.compute_bytes) - 1

    @property
    def page_bytes(self) -> int:
        """The size of one page of each pool."""
        return self.compute_bytes(1)

    @cached_property
    def state_bytes(self) -> int:
        return sum(self.layer_state_bytes)

    def locate_page_part(self, layer: int, name: str, is_draft: bool) -> tuple[int, int]:
        """Return the pool index and the page offset of the cache `name` of `layer`."""
        for pool_index, pool in enumerate(self.page_pools):
            for index, part in enumerate(pool.parts):
                if (part.layer, part.name, pool.is_draft) == (layer, name, is_draft):
                    return pool_index, sum(part.nbytes for part in pool.parts[:index])
        raise KeyError((layer, name, is_draft))

    def get_state_offset(self, layer: int) -> int:
        """Return the offset of `layer` within a recurrent state."""
        return sum(self.layer_state_bytes[:layer])
