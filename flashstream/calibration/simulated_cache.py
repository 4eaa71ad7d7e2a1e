"""Simulates the expert cache token by token, to measure the cost of cache-aware routing.

That cost depends on which experts are cached, and so on every earlier routing decision.
"""

from collections.abc import Mapping

import numpy as np

from flashstream.architecture import Router
from flashstream.kernels.expert_table import LOADED, NON_EXPERT
from flashstream.planning.expert_skipping import (
    EXACT_PREFIX_TOKENS,
    RouterBias,
    SkipRule,
    find_skipped_experts,
)
from flashstream.streaming.expert_cache import ExpertCache


class SimulatedCache:
    """An `ExpertCache` for `cached_fraction` of one layer's experts, whose loads take no time."""

    def __init__(
        self, kernels: Mapping[str, int], router: Router, cached_fraction: float, rule: SkipRule
    ) -> None:
        self._router, self._rule = router, rule
        slot_count = max(round(cached_fraction * router.expert_count), 1) + 1  # with a spare one
        self._cache = ExpertCache(kernels, [router.expert_count], [(1, slot_count)])
        self.use_count = self.miss_count = 0

    def _load_experts(self, experts: np.ndarray) -> None:
        cache = self._cache
        missing = cache.resolve_experts(0, experts[None])
        cache.clear_in_use()
        self.miss_count += len(missing)
        for expert in missing:
            cache.allocate_slot(expert, 1)
            cache.set_load_state(expert, LOADED)
            # In a run, another layer's miss then evicts the lowest score, which may be this one.
            spare_slot = cache.allocate_slot(NON_EXPERT, 1)
            cache.free_slots(range(spare_slot, spare_slot + 1))

    def __call__(self, logits: np.ndarray) -> RouterBias:
        """Route the tokens of `logits` [token, expert] in order, and return each one's bias."""
        bias, top_k = RouterBias(*np.zeros((2, *logits.shape), np.float32)), self._router.top_k
        for row, bonuses, min_weights in zip(logits, *bias, strict=True):
            if self.use_count >= EXACT_PREFIX_TOKENS * top_k:
                bonuses[:], min_weights[:] = self._rule.compute_bias(self._cache.slot_of >= 0)
            experts, odds = np.argsort(-(row + bonuses))[:top_k], np.exp(row - row.max())
            weights = odds[experts] / (odds if self._router.unnormalized else odds[experts]).sum()
            self._load_experts(experts[~find_skipped_experts(weights, min_weights[experts])])
            self.use_count += top_k
        return bias
