"""The selector for experts: it warms their cache, and keeps its statistics.

Kernels look experts up in the `ExpertCache`, and its `ReadQueue` serves the misses.
"""

from collections import Counter

import numpy as np

from flashstream.kernels.expert_table import LOADED, NOT_LOADED, ExpertCacheTable
from flashstream.planning.miss_rates import MeasuredMissRate
from flashstream.planning.plan import Plan
from flashstream.planning.workspace import MAX_GRAPH_TOKENS
from flashstream.streaming.bundles import ExpertBlock
from flashstream.streaming.prefetch_policy import PrefetchPolicy
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.reader import TableReader

WARM_START_SCORE = 20  # the initial score of the most used expert of earlier runs
MIN_MEASURED_TOKENS = 48  # for a miss rate to be saved


class ExpertSelector:
    def __init__(
        self, plan: Plan, reader: TableReader, cache: RamCache, prefetcher: Prefetcher
    ) -> None:
        self._ram, self._reads, self._stats = cache, cache.reads, prefetcher.stats
        self._cache = experts = cache.experts
        self._policy = PrefetchPolicy(plan, experts.state)
        self.blocks: list[ExpertBlock] = []  # by expert ID
        self.tables: dict[int | None, ExpertCacheTable] = {}  # by layer
        self._layer_blocks: dict[int | None, list[ExpertBlock]] = {}
        tables = plan.requirements.expert_tables
        for table, cache_table in zip(tables, experts.tables, strict=True):
            source, start = reader.sources[table.key], len(self.blocks)
            for index, vram_address in enumerate(source.addresses.tolist()):
                self.blocks.append(ExpertBlock(source, index, start + index, table.chunk_bytes))
                if vram_address:
                    experts.set_load_state(start + index, LOADED)
            self.tables[table.layer] = cache_table
            self._layer_blocks[table.layer] = self.blocks[start:]
        self._reads.release_slots = prefetcher.release_slots
        self._reads.set_host_driven(bool(plan.vram))

        self._expert_bytes = np.array([table.chunk_bytes for table in tables], np.int64)
        self._is_exact = not plan.skipping.experts
        self._miss_rate_sum, self._measured_token_count = 0.0, 0
        self._log: list[np.ndarray] | None = None
        self._logged_counts = self.usage_counts

    @property
    def usage_counts(self) -> np.ndarray:
        """A copy of this run's usage counts, by expert ID."""
        return self._cache.records["usage_count"].copy()

    @property
    def reuse(self) -> MeasuredMissRate | None:
        """The miss rate of this run's exact decoding with a full cache, if enough was measured."""
        if self._measured_token_count < MIN_MEASURED_TOKENS:
            return None
        cached_fraction = self._count_cached_experts() / len(self.blocks)
        return MeasuredMissRate(cached_fraction, self._miss_rate_sum / self._measured_token_count)

    def _count_cached_experts(self) -> int:
        return int(np.count_nonzero(self._cache.load_state))

    def warm_cache(self, usage_counts: np.ndarray) -> None:
        """Seed the scores from earlier runs' `usage_counts`, and prefetch the most used experts."""
        fractions, expert_ids = usage_counts / usage_counts.max(), []
        self._cache.seed_scores(fractions * WARM_START_SCORE)
        quotas = Counter({nbytes: n * 3 // 4 for nbytes, n in self._ram.empty_slot_counts.items()})
        for expert_id in np.argsort(-fractions)[: np.count_nonzero(fractions)].tolist():
            if not self._cache.load_state[expert_id] and quotas[self.blocks[expert_id].nbytes]:
                quotas[self.blocks[expert_id].nbytes] -= 1
                expert_ids.append(expert_id)
        self._reads.start_background_reads(expert_ids)

    def preload(self) -> None:
        """Load the experts if all fit."""
        slots, states = self._cache.slot_of, self._cache.load_state
        blocks = [b for b in self.blocks if slots[b.expert_id] >= 0 or not states[b.expert_id]]
        slot_counts = Counter(block.nbytes for block in blocks if slots[block.expert_id] < 0)
        if slot_counts <= self._ram.empty_slot_counts:
            self._reads.load_experts([block.expert_id for block in blocks])
            for source, index, _, _ in blocks:
                self._ram.repack(source, index, index + 1, int(source.addresses[index]))

    def get_cached_mask(self, layer: int) -> np.ndarray:
        return self.tables[layer].records["load_state"] != NOT_LOADED

    def should_prefetch(self, token_count: int) -> bool:
        if token_count > MAX_GRAPH_TOKENS:  # it uses most experts, whatever earlier passes missed
            return bool((self._cache.load_state != LOADED).any())
        return self._policy.is_profitable

    def start_pass(self, token_count: int) -> None:
        self._reads.update_trust()

    def _take_missed_bytes(self) -> int:
        missed_bytes = int(self._cache.layers["miss_count"] @ self._expert_bytes)
        self._cache.layers["miss_count"] = 0
        return missed_bytes

    def end_pass(self, token_count: int) -> None:
        """Update the statistics, after all the kernels of a pass of `token_count` have run."""
        used_bytes = int(self._cache.layers["use_count"] @ self._expert_bytes)
        missed_bytes, self._cache.layers["use_count"] = self._take_missed_bytes(), 0
        self._stats.used_bytes += used_bytes
        self._stats.missed_bytes += missed_bytes
        is_full = self._cache.state["eviction_count"] > 0
        if token_count == 1 and used_bytes and is_full and self._is_exact:
            self._miss_rate_sum += missed_bytes / used_bytes
            self._measured_token_count += 1
        self._policy.end_pass(missed_bytes, int(self._reads.state["read_bytes"]))
        if self._log is not None:
            counts = self.usage_counts
            self._log.append(np.flatnonzero(counts > self._logged_counts))
            self._logged_counts = counts

    def recover(self, is_cache_valid: bool) -> None:
        """Restore the state of other tiers than RAM, after a pass that did not finish."""

    def start_usage_log(self) -> list[np.ndarray]:
        """Return a list to which each later pass appends the IDs of the experts that it used."""
        self._log, self._logged_counts = [], self.usage_counts
        return self._log
