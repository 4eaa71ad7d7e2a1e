"""Start each sequence from the longest computed prefix, and choose which prefixes to evict."""

from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache, recover_caches
from flashstream.generation.agent_turn import AgentTurn
from flashstream.generation.prompt_cache import MAX_COPY_BYTES, PromptCache
from flashstream.planning.requirements import MAX_IDLE_SEQUENCES
from flashstream.store.buffers import PAGE_TOKENS

LONG_PREFIX_TOKENS = 256  # a prefix this long is cached even if its pages evict weights
SNAPSHOT_OFFSETS = (8, 128)  # from a prompt's end; the next prompt often diverges about there
MAX_SIDE_REQUESTS = 8  # between an agent's turns, for titles and summaries


class PrefixCache:
    def __init__(self, decoder: Decoder, prompt_cache: PromptCache | None) -> None:
        self._decoder, self._allocator, self._prompt_cache = decoder, decoder.pools, prompt_cache
        self._idle: list[KvCache] = []  # oldest first
        self._active: list[KvCache] = []
        self._agent_turn: tuple[KvCache, AgentTurn] | None = None  # while another turn is likely
        self._side_request_count = 0
        self._allocator.set_eviction_policy(self.reclaim, self._get_preferred_states)

    def _add_idle(self, kv: KvCache) -> None:
        self._idle.append(kv)
        if self._prompt_cache:
            self._prompt_cache.save(kv)

    def _evict(self, kv: KvCache) -> None:
        self._idle.remove(kv)
        kv.trim(0)

    def _get_preferred_states(self) -> list[int]:
        if not self._agent_turn:
            return []
        kv, turn = self._agent_turn
        return turn.get_preferred_states(kv, is_finished=kv in self._idle)

    def _get_agent_caches(self) -> list[KvCache]:
        """Return the agent's latest turn, and the ring snapshot from the start of its run."""
        if not self._agent_turn:
            return []
        latest, start = self._agent_turn[0], self._agent_turn[0].agent_run_start
        snapshots = [kv for kv in self._idle if kv.window_size and kv.agent_run_start == start]
        return [latest, *[kv for kv in snapshots if kv.has_window(start)][-1:]]

    def reclaim(self) -> bool:
        """Evict the oldest idle cache (an agent's last), or else release one pending save.

        Wait for that save only if it stalls no other sequence. Return False if neither exists.
        """
        if self._idle:
            self._evict(min(self._idle, key=self._get_agent_caches().__contains__))
            return True
        wait = len(self._active) <= 1
        return bool(self._prompt_cache and self._prompt_cache.release_oldest(wait))

    def _evict_excess(self) -> None:
        """While pages evict weights, keep only the latest long prefix and an agent's caches."""
        long_caches = [kv for kv in self._idle if len(kv.tokens) >= LONG_PREFIX_TOKENS]
        retained = long_caches[-1:] + self._get_agent_caches()
        max_bytes = max(self._decoder.plan.ram.spare_bytes - self._decoder.memory.reserved_bytes, 0)
        for kv in [kv for kv in self._idle if kv not in retained]:
            if len(self._idle) > MAX_IDLE_SEQUENCES or self._allocator.used_bytes > max_bytes:
                self._evict(kv)

    def clear(self) -> None:
        while self._idle:
            self._evict(self._idle[0])

    def acquire(
        self, tokens: list[int], reuse: bool, turn: AgentTurn | None, is_repeatable: bool
    ) -> KvCache:
        """Return a cache with a proper prefix of `tokens`. The caller must `release` it.

        If it `is_repeatable`, its prefix comes only from caches that are too.
        """
        kv = KvCache(self._allocator)
        kv.select_rope_scaling(len(tokens) > self._decoder.architecture.short_context)
        candidates = self._idle[::-1] + ([] if kv.is_recurrent else self._active)
        candidates = [c for c in candidates if reuse and c.uses_long_rope == kv.uses_long_rope]
        candidates = [c for c in candidates if c.is_repeatable or not is_repeatable]
        lengths = {other: other.get_common_prefix_length(tokens) for other in candidates}
        best = max(lengths, key=lambda kv: kv.get_resume_position(lengths[kv]), default=None)
        if best and best.get_resume_position(length := lengths[best]):
            has_short_tail = len(best.tokens) - length < max(LONG_PREFIX_TOKENS, length // 8)
            if in_place := best in self._idle and (kv.is_recurrent or has_short_tail):
                self._idle.remove(best)
            kv = best.reuse_prefix(length, in_place)
        kv.set_repeatable(is_repeatable)
        kv.unshare_ring(self._copy_page)
        if kv.is_recurrent or kv.window_size:
            self._plan_snapshots(kv, len(tokens), max(lengths.values(), default=0), turn)
        self._side_request_count = 0 if turn else self._side_request_count + 1
        if turn or self._side_request_count > MAX_SIDE_REQUESTS:
            self._agent_turn = (kv, turn) if turn else None
        self._active.append(kv)
        self._evict_excess()
        if self._prompt_cache and reuse:
            self._prompt_cache.load(kv, tokens)
        return kv

    def _plan_snapshots(self, kv: KvCache, length: int, fork: int, turn: AgentTurn | None) -> None:
        """Plan them near the end of a prompt of `length` tokens, and at the position `fork`."""
        positions = [*(max(length - offset, 0) for offset in SNAPSHOT_OFFSETS), fork]
        positions = [position // PAGE_TOKENS * PAGE_TOKENS for position in positions]
        # A preempted turn resumes with a longer history, and starts no run.
        starts_run = turn and turn.is_first_in_run and length == turn.reply_start
        kv.plan_snapshots(positions, positions[0] if starts_run else kv.agent_run_start)

    def _copy_page(self, source: int, target: int) -> None:
        device, ring = self._decoder.device, self._allocator.layout.ring
        assert ring
        self._decoder.evict_displaced_weights()
        for offset in range(0, ring.nbytes, MAX_COPY_BYTES):
            nbytes = min(MAX_COPY_BYTES, ring.nbytes - offset)
            device.write_array(target + offset, device.copy_to_host(source + offset, nbytes))

    def snapshot_windows(self, kv: KvCache, end: int) -> None:
        """Cache a copy of the ring before tokens up to `end` overwrite a snapshot's window."""
        if kv.window_size and (snapshot := kv.snapshot_ring(end, self._copy_page)):
            self._add_idle(snapshot)

    def release(self, kv: KvCache, cache_prefix: bool = True) -> None:
        self._active.remove(kv)
        kv.trim(len(kv.tokens) if cache_prefix else 0)
        if kv.tokens:
            kv.mark_state_evictable(len(kv.tokens))
            self._add_idle(kv)

    def release_saved(self) -> None:
        if self._prompt_cache:
            self._prompt_cache.release_saved()

    def recover(self, active: list[KvCache]) -> None:
        """After an exception, free all that `active`, idle caches and pending saves do not use."""
        self._active, self._idle = active, [kv for kv in self._idle if kv not in active]
        frozen = self._prompt_cache.pending_caches if self._prompt_cache else []
        recover_caches(self._allocator, active + self._idle, frozen)
        for kv in self._idle:
            kv.mark_state_evictable(len(kv.tokens))
