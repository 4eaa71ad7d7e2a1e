"""Belady's optimal replacement policy: a lower bound on the misses of any cache."""

import heapq
import math
from collections.abc import Hashable, Sequence


def count_optimal_misses(accesses: Sequence[Hashable], capacity: int) -> int:
    """Count misses for `accesses`, with an optimal initial state and optional bypass on a miss."""
    next_indices: list[float] = [math.inf] * len(accesses)
    first_indices: dict[Hashable, int] = {}
    for index in reversed(range(len(accesses))):
        next_indices[index] = first_indices.get(accesses[index], math.inf)
        first_indices[accesses[index]] = index
    # An item is identified by the index of its next access, and is dropped once it has none.
    cached = set(sorted(first_indices.values())[:capacity])
    max_heap = [-time for time in cached]
    heapq.heapify(max_heap)
    miss_count = 0
    for index, next_index in enumerate(next_indices):
        miss_count += index not in cached
        cached.discard(index)
        if next_index < math.inf:
            cached.add(int(next_index))
            heapq.heappush(max_heap, -int(next_index))
        if len(cached) > capacity:
            cached.remove(-heapq.heappop(max_heap))
    return miss_count
