"""Slot allocation and eviction for an `ExpertCache`. `cache` is its `CACHE_RECORD`."""

from typing import Any

from numba import float32

from flashstream.kernels.cpu.cache.records import CACHE_LOCK, get_cache, get_layer, get_pool
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.moe.arrays import get_expert, insert_sorted
from flashstream.kernels.cpu.runtime.atomics import acquire_lock, release_lock
from flashstream.kernels.expert_table import EMPTY, NO_EVICTION, NOT_LOADED, UNUSED, USED

# One scan ranks many candidates by score, as a scan for each miss costs too much.
SLOTS_PER_CANDIDATE, MAX_CANDIDATES = 8, 256
COMPARED_CANDIDATES = 64  # for each eviction
# An expert's score counts for this much less if its layer is a whole pass away, as it would hold
# its slot for longer before any use.
DISTANCE_DISCOUNT = 0.4
_REDUNDANT_KEY, _PROTECTED_KEY = 1, 2


@v.kernel_helper
def _get_eviction_key(cache: Any, slot: int, level: int) -> float:
    """Return a key that is highest for the best victim, or `_PROTECTED_KEY`."""
    expert = v.as_int32_pointer(cache.expert_of)[slot]
    if expert < 0 or v.as_byte_pointer(cache.pin_count)[slot]:
        return float32(_PROTECTED_KEY)
    record = get_expert(cache.records, expert)
    is_predicted = record.probability >= cache.min_probability
    if record.is_busy or max(record.in_use, USED if is_predicted else UNUSED) > level:
        return float32(_PROTECTED_KEY)
    return float32(_REDUNDANT_KEY) if record.is_redundant else -record.score


@v.kernel_helper
def _get_cycle_distance(cache: Any, expert: int) -> float:
    """Return the fraction of a pass until the lookup of `expert`, or 1 for an optional layer."""
    last_layer = get_layer(cache.layers, max(cache.main_layer_count - 1, 0))
    layer = get_layer(cache.layers, cache.current_layer)
    expert_count = last_layer.first_expert + last_layer.expert_count
    if cache.main_layer_count <= 1 or expert >= expert_count:
        return 1.0
    return (expert - layer.first_expert - layer.expert_count) % expert_count / expert_count


@v.kernel_helper
def _take_candidate(cache: Any, pool: Any, level: int) -> int:
    """Remove the best of the pool's next candidates, and return its slot, or -1 if none is left."""
    slots = v.as_int_pointer(cache.candidates + 8 * pool.start)
    keys = v.as_float_pointer(cache.candidate_keys + 4 * pool.start)
    best_index, best_key, valid_count = -1, 0.0, 0
    for index in range(pool.cursor, pool.cursor_end):
        key = _get_eviction_key(cache, slots[index], level)
        # An expert that was used since the scan has a lower key now, and is skipped.
        if keys[index] <= key < _PROTECTED_KEY:
            distance = _get_cycle_distance(cache, v.as_int32_pointer(cache.expert_of)[slots[index]])
            discounted_key = key * (1 - DISTANCE_DISCOUNT * distance)
            if best_index < 0 or discounted_key > best_key:
                best_index, best_key = index, discounted_key
            valid_count += 1
            if valid_count == COMPARED_CANDIDATES:
                break
        elif best_index < 0:
            pool.cursor = index + 1
    if best_index < 0:
        return -1
    slot = slots[best_index]
    for index in range(best_index, pool.cursor, -1):
        slots[index], keys[index] = slots[index - 1], keys[index - 1]
    pool.cursor += 1
    return slot


@v.kernel_helper
def _rank_candidates(cache: Any, pool: Any, level: int) -> None:
    slots = v.as_int_pointer(cache.candidates + 8 * pool.start)
    keys = v.as_float_pointer(cache.candidate_keys + 4 * pool.start)
    capacity = min((pool.end - pool.start) // SLOTS_PER_CANDIDATE + 1, MAX_CANDIDATES)
    count, capacity = 0, 1 if level else capacity
    for slot in range(pool.start, pool.end):
        key = _get_eviction_key(cache, slot, level)
        if key < _PROTECTED_KEY:
            count = insert_sorted(slots, keys, count, capacity, slot, key)
    pool.cursor, pool.cursor_end = 0, count


@v.kernel_helper
def _find_slot(cache: Any, pool: Any, level: int) -> int:
    """Return the first empty slot of `pool`, or else its best eviction candidate, or else -1."""
    while pool.first_empty < pool.end:
        if v.as_int32_pointer(cache.expert_of)[pool.first_empty] == EMPTY:
            return pool.first_empty
        pool.first_empty += 1
    if level == NO_EVICTION:
        return -1
    if 2 * pool.cursor <= pool.cursor_end:  # the last half would leave too little choice
        slot = _take_candidate(cache, pool, level)
        if slot >= 0:
            return slot
    _rank_candidates(cache, pool, level)
    return _take_candidate(cache, pool, level)


@v.kernel_helper
def _assign_slot(cache: Any, slot: int, expert: int) -> None:
    expert_of = v.as_int32_pointer(cache.expert_of)
    if expert_of[slot] >= 0:
        evicted = get_expert(cache.records, expert_of[slot])
        evicted.slot, evicted.load_state = -1, NOT_LOADED
        evicted.is_busy = evicted.is_partial = evicted.is_prefetched = evicted.is_redundant = 0
    if expert >= 0:
        get_expert(cache.records, expert).slot = slot
    expert_of[slot], v.as_byte_pointer(cache.pin_count)[slot] = expert, 0


@v.kernel_helper
def take_slot(cache: Any, expert: int, nbytes: int, max_level: int) -> int:
    """Assign `expert` a slot of at least `nbytes`, and return it or -1. The caller has the lock."""
    for level in range(min(UNUSED, max_level), max_level + 1):
        for index in range(cache.pool_count):
            pool = get_pool(cache.pools, index)
            slot = _find_slot(cache, pool, level) if pool.slot_bytes >= nbytes else -1
            if slot >= 0:
                cache.eviction_count += v.as_int32_pointer(cache.expert_of)[slot] >= 0
                _assign_slot(cache, slot, expert)
                return slot
    return -1


def allocate_slot(address: int, result: int, expert: int, nbytes: int, max_level: int) -> None:
    acquire_lock(address, CACHE_LOCK)
    v.as_int_pointer(result)[0] = take_slot(get_cache(address, 0), expert, nbytes, max_level)
    release_lock(address, CACHE_LOCK)


def free_slots(address: int, start: int, end: int) -> None:
    cache = get_cache(address, 0)
    acquire_lock(address, CACHE_LOCK)
    for slot in range(start, end):
        _assign_slot(cache, slot, EMPTY)
    for index in range(cache.pool_count):
        pool = get_pool(cache.pools, index)
        if end > pool.start:
            pool.first_empty = min(pool.first_empty, max(start, pool.start))
    cache.has_new_requests = 1
    release_lock(address, CACHE_LOCK)
