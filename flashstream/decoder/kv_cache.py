"""The KV state of one sequence: its pages, recurrent states and snapshots.

Only this module modifies that state or its reference counts. The decoder, the scheduler and the
prefix caches decide what happens, and call a method to have it done.

A recurrent layer has one state in place of keys, so a sequence can resume only where a state was
saved: at its end, and at its `snapshot_positions`. The pages of sliding-window layers form a ring,
so it can resume only where the preceding window has not been overwritten.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from flashstream.decoder.kv_allocator import KvAllocator
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import ceil_div

CopyPage = Callable[[int, int], None]  # takes the source and target addresses of a ring page


class KvCache:
    """Keys, values and states for `tokens`. All attributes are read-only to other modules.

    `block_table` is int64 [pool, page]: each page's address, or 0 if it is not allocated. A ring's
    addresses repeat along its row. The array is never reallocated.
    """

    def __init__(self, allocator: KvAllocator, target: "KvCache | None" = None) -> None:
        """With `target`, create the draft model's view of it, which shares its block table."""
        self._allocator, layout = allocator, allocator.layout
        shape = len(allocator.page_pools), ceil_div(allocator.context, PAGE_TOKENS)
        self.block_table: np.ndarray = target.block_table if target else np.zeros(shape, np.int64)
        self.tokens: list[int] = []
        self.uses_long_rope = False  # whether keys are rotated with LongRoPE's long factors
        self.is_repeatable = False  # whether a GPU must compute, and did compute, it repeatably
        self.is_recurrent = bool(layout.state_bytes) and not target
        self.states: dict[int, int] = {}  # each recurrent state's address, by its token count
        self.snapshot_positions: set[int] = set()
        self.agent_run_start = 0  # the snapshot before an agent's first reply to the user's message
        self._evictable_positions: set[int] = set()
        self.hidden_states: dict[tuple[int, ...], np.ndarray] = {}  # for MTP, by (position, token)
        self.window_size = layout.ring.window_size if layout.ring and not target else 0
        self.oldest_position = 0  # the first that the ring has not overwritten
        if not target:
            self.draft: KvCache = KvCache(allocator, self)

    def _get_distinct_pages(self) -> list[np.ndarray]:
        """Return each pool's row of `block_table`, without the repetitions of a ring."""
        rows = zip(self._allocator.page_pools, self.block_table, strict=True)
        return [pages[: pool.ring_page_count or None] for pool, pages in rows]

    def _iter_addresses(self) -> Iterator[int]:
        for pages in self._get_distinct_pages():
            yield from pages[pages != 0].tolist()
        yield from self.states.values()

    def allocate_pages(self, length: int) -> None:
        """Allocate the missing pages for `length` tokens. Raise ContextError if a pool is full."""
        page_count, table = ceil_div(length, PAGE_TOKENS), self.block_table
        if page_count and not table[:, page_count - 1].all():
            for page, pool_index in zip(*np.nonzero(table[:, :page_count].T == 0), strict=True):
                pool, pages = self._allocator.page_pools[pool_index], table[pool_index]
                if 0 < pool.ring_page_count <= page:
                    pages[page] = pages[page - pool.ring_page_count]
                else:
                    pages[page] = self._allocator.allocate_page(pool)

    def _get_oldest_position(self, end: int) -> int:
        """Return what `oldest_position` will be once the tokens before `end` are written."""
        first_page = ceil_div(end, PAGE_TOKENS) - self._allocator.ring_page_count
        return max(self.oldest_position, first_page * PAGE_TOKENS)

    def has_window(self, position: int, end: int = 0) -> bool:
        """Return whether the window before `position` survives writing tokens up to `end`."""
        start = max(position // PAGE_TOKENS * PAGE_TOKENS - self.window_size, 0)
        return not self.window_size or start >= self._get_oldest_position(end)

    def select_rope_scaling(self, uses_long_rope: bool) -> None:
        """Discard all tokens if their keys were rotated with LongRoPE's other factors."""
        if self.uses_long_rope != uses_long_rope:
            self.trim(0)
            self.uses_long_rope = uses_long_rope

    def set_repeatable(self, is_repeatable: bool) -> None:
        assert self.is_repeatable or not (is_repeatable and self.tokens)
        self.is_repeatable = is_repeatable

    def prepare_write(self, start: int, end: int, window_start: int = 0) -> None:
        """Invalidate the tokens from `start` on, and allocate pages up to `end`.

        A caller that will not write the ring's pages before some position passes `window_start`.
        """
        del self.tokens[start:]
        self.allocate_pages(end)
        if self.window_size:
            self.oldest_position = max(self._get_oldest_position(end), window_start)

    def commit_tokens(self, start: int, tokens: Sequence[int]) -> None:
        """Record that every layer has written `tokens` at position `start`."""
        self.tokens[start:] = tokens

    def set_hidden_states(self, hidden_states: dict[tuple[int, ...], np.ndarray]) -> None:
        self.hidden_states = hidden_states

    def _pin_state(self, position: int) -> None:
        if position in self._evictable_positions:
            self._evictable_positions.remove(position)
            self._allocator.snapshots.pop(self.states[position], None)

    def mark_state_evictable(self, position: int) -> None:
        """Let the allocator free the state at `position`, if any, when its pool is exhausted."""
        if position in self.states:
            self._evictable_positions.add(position)
            self._allocator.snapshots[self.states[position]] = partial(self.free_state, position)

    def allocate_state(self, position: int) -> int:
        self.states[position] = self._allocator.allocate_state()
        return self.states[position]

    def allocate_speculative_state(self, end: int) -> int:
        """Return an address for the state after a draft branch, or 0. Earlier states remain."""
        if address := self._allocator.allocate_speculative_state():
            self.states[end] = address
        return address

    def free_state(self, position: int) -> None:
        self._pin_state(position)
        self._allocator.remove_references(self._allocator.state_pool, [self.states.pop(position)])

    def _free_states_after(self, length: int) -> None:
        for position in [position for position in self.states if position > length]:
            self.free_state(position)

    def advance_state(self, start: int, end: int) -> tuple[int, int]:
        """Return the addresses of the states after `start` (0 if none) and after `end` tokens."""
        self._free_states_after(start)
        source = self.states[start] if start else 0
        if start in self.snapshot_positions:
            self.mark_state_evictable(start)
        elif start and not self._allocator.is_shared(source):
            self._pin_state(start)
            self.states[end] = self.states.pop(start)  # updated in place
            return source, source
        elif start:
            self.free_state(start)
        return source, self.allocate_state(end)

    def plan_snapshots(self, positions: Iterable[int], agent_run_start: int) -> None:
        """Replace `snapshot_positions` with `positions` and `agent_run_start`, except for 0."""
        self.agent_run_start = agent_run_start
        self.snapshot_positions = {*positions, agent_run_start * self.has_window(agent_run_start)}
        self.snapshot_positions.discard(0)

    def add_snapshot_position(self, position: int) -> None:
        if position:
            self.snapshot_positions.add(position)

    def snapshot_ring(self, end: int, copy_page: CopyPage) -> "KvCache | None":
        """Return a copy if writing up to `end` would overwrite a snapshot's window.

        The copy can rewind as far as its ring reaches, so it serves all the snapshots so far.
        """
        positions = {p for p in self.snapshot_positions if p <= len(self.tokens)}
        if not positions or self.has_window(min(positions), end):
            return None
        self.snapshot_positions -= positions
        copy = self._fork(max(positions))
        return copy if copy.unshare_ring(copy_page) else None

    def unshare_ring(self, copy_page: CopyPage) -> bool:
        """Copy the ring's shared pages. If its pool is full, free everything and return False."""
        allocator = self._allocator
        for pool, pages in zip(allocator.page_pools, self.block_table, strict=True):
            for index, source in enumerate(pages[: pool.ring_page_count].tolist()):
                while allocator.is_shared(source) and not allocator.can_allocate_page(pool):
                    if not allocator.reclaim():
                        self.trim(0)
                        return False
                if allocator.is_shared(source):
                    copy_page(source, target := allocator.allocate_page(pool))
                    entries = pages[index :: pool.ring_page_count]
                    entries[entries != 0] = target
                    allocator.remove_references(pool, [source])
        return True

    def get_common_prefix_length(self, tokens: list[int], start: int = 0) -> int:
        """Compare `tokens` from position `start`. Exclude their last, whose logits are needed."""
        end = min(len(self.tokens), start + len(tokens) - 1)
        if self.tokens[start:end] != tokens[: max(end - start, 0)]:
            end = next(i for i in range(start, end) if self.tokens[i] != tokens[i - start])
        return end

    def get_resume_position(self, length: int) -> int:
        """Return the last position up to `length` from which the sequence can continue."""
        length = min(length, len(self.tokens))
        if self.is_recurrent:
            length = max((position for position in self.states if position <= length), default=0)
        if not self.has_window(length):
            return 0
        page, offset = divmod(length, PAGE_TOKENS)
        is_inside_page = offset and not self.is_recurrent
        if is_inside_page and self._allocator.is_shared(int(self.block_table[0, page])):
            return length - offset
        return length

    def rewind(self, length: int) -> None:
        """Truncate to the last resume position up to `length`. Pages stay allocated."""
        length = self.get_resume_position(length)
        del self.tokens[length:]
        self.oldest_position = self.oldest_position if length else 0
        self._free_states_after(length)
        self._pin_state(length)

    def roll_back(self) -> None:
        """Rewind to the last valid state, after a failed pass or speculative spans."""
        self.rewind(len(self.tokens))

    def keep_prefix(self, tokens: list[int]) -> None:
        self.rewind(self.get_common_prefix_length(tokens))

    def accept_draft(self, history: list[int], accepted_tokens: Sequence[int]) -> None:
        """Keep as much of the cached draft branch after `history` as matches `accepted_tokens`."""
        self.rewind(self.get_common_prefix_length(list(accepted_tokens), start=len(history)))
        if len(self.tokens) > len(history) and len(history) in self.states:
            self.free_state(len(history))

    def trim(self, length: int) -> None:
        """Rewind to `length` tokens, and free the pages after them."""
        self.rewind(length)
        length = len(self.tokens)
        del self.draft.tokens[length:]
        self.hidden_states = {k: v for k, v in self.hidden_states.items() if k[0] == length - 1}
        page_count = ceil_div(length, PAGE_TOKENS)
        for pool, pages in zip(self._allocator.page_pools, self._get_distinct_pages(), strict=True):
            unused = pages[page_count:]
            self._allocator.remove_references(pool, unused[unused != 0].tolist())
        self.block_table[:, page_count:] = 0

    def _fork(self, length: int) -> "KvCache":
        """Return a cache that shares the complete pages of the first `length` tokens."""
        copy, page_count = KvCache(self._allocator), length // PAGE_TOKENS
        copy.block_table[:, :page_count] = self.block_table[:, :page_count]
        self._allocator.add_references(copy._iter_addresses())
        copy.tokens = self.tokens[: page_count * PAGE_TOKENS]
        copy.uses_long_rope, copy.is_repeatable = self.uses_long_rope, self.is_repeatable
        copy.oldest_position, copy.agent_run_start = self.oldest_position, self.agent_run_start
        copy.draft.tokens = copy.tokens[: self.draft.get_common_prefix_length([*copy.tokens, -1])]
        return copy

    def reuse_prefix(self, length: int, in_place: bool) -> "KvCache":
        """Return a cache of up to `length` tokens: this one if `in_place`, or else a fork of it."""
        kv = self if in_place else self._fork(length)
        if in_place:
            self.trim(length)
        if kv.agent_run_start > len(kv.tokens):
            kv.agent_run_start = 0
        return kv

    def create_frozen_copy(self) -> "KvCache":
        """Share the complete pages and their states, which no later pass may then overwrite."""
        copy = self._fork(len(self.tokens))
        copy.states = {p: state for p, state in self.states.items() if p % PAGE_TOKENS == 0}
        self._allocator.add_references(copy.states.values())
        return copy


def recover_caches(allocator: KvAllocator, caches: list[KvCache], frozen: list[KvCache]) -> None:
    """After an interrupt, free all that `caches` and their `frozen` copies do not reference.

    Each of `caches` is rolled back, and only its latest state stays pinned.
    """
    allocator.rebuild_ref_counts(a for kv in (*caches, *frozen) for a in kv._iter_addresses())
    for kv in caches:
        kv._evictable_positions.clear()
        kv.roll_back()
        for position in kv.states.keys() - {len(kv.tokens)}:
            kv.mark_state_evictable(position)
