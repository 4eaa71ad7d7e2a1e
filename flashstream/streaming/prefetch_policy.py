"""Decides whether to predict experts, and how probable one must be to be read.

Speed varies little with that threshold, as a demand overtakes any prediction. So it is set by a
budget of wasted bytes: it falls on a disk that has little idle time, and rises on a fast one.
"""

import numpy as np

from flashstream.planning.plan import Plan

INITIAL_THRESHOLD, MIN_THRESHOLD, MAX_THRESHOLD = 0.7, 0.2, 0.85
WASTE_BUDGET = 0.06  # bytes read for wrong predictions, as a fraction of the bytes missed
THRESHOLD_GAIN = 0.3


def adjust_threshold(cache_state: np.void, missed_bytes: int, read_bytes: int) -> None:
    """Move `min_probability` towards the value that spends `WASTE_BUDGET`, after a pass."""
    if missed_bytes:
        waste = min(max(read_bytes / missed_bytes - 1, 0), 2 * WASTE_BUDGET)
        threshold = cache_state["min_probability"] + THRESHOLD_GAIN * (waste - WASTE_BUDGET)
        cache_state["min_probability"] = min(max(threshold, MIN_THRESHOLD), MAX_THRESHOLD)


class PrefetchPolicy:
    def __init__(self, plan: Plan, cache_state: np.void) -> None:
        cache_state["min_probability"] = INITIAL_THRESHOLD
        self._cache_state, self._total_read_bytes = cache_state, 0
        self._is_adaptive = not plan.vram  # with two tiers, a miss need not be read
        self._missed_bytes = int(plan.cached_expert_fraction < 1)  # per recent pass

    def end_pass(self, missed_bytes: int, total_read_bytes: int) -> None:
        """`total_read_bytes` counts all reads of experts since loading."""
        if self._is_adaptive:
            read_bytes = total_read_bytes - self._total_read_bytes
            adjust_threshold(self._cache_state, missed_bytes, read_bytes)
        self._total_read_bytes = total_read_bytes
        self._missed_bytes = (3 * self._missed_bytes + missed_bytes) // 4

    @property
    def is_profitable(self) -> bool:
        return self._missed_bytes > 0
