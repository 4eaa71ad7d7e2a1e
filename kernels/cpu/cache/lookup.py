"""The kernels that look experts up in a layer of an `ExpertCache`, and score them.

Each launch has one task, except that of `update_scores`.
"""

from typing import Any

from numba import float32

from flashstream.kernels import expert_table as layout
from flashstream.kernels.cpu.cache.records import (
    CACHE_LOCK,
    PROGRESS_COUNT,
    VERIFICATION_END,
    get_cache,
    get_layer,
)
from flashstream.kernels.cpu.codegen.vector import (
    as_float_pointer,
    as_int32_pointer,
    as_int_pointer,
    kernel_helper,
    prefetch_address,
)
from flashstream.kernels.cpu.moe.arrays import append_item, get_expert
from flashstream.kernels.cpu.runtime.atomics import acquire_lock, atomic_load, fence, release_lock
from flashstream.kernels.expert_table import LOADED, NEEDED, NOT_LOADED, UNUSED, UP_LOADED, USED
from flashstream.store.buffers import Routes

MIN_COUNT = 1e-9  # a lower count is flushed to 0, as subnormal floats are slow
_RECORD_BYTES = layout.EXPERT_RECORD.itemsize


@kernel_helper
def _decay_count(count: float, decay: float) -> float:
    return count * decay if count > MIN_COUNT else float32(0)


@kernel_helper
def _count_uses(
    uses: Any, experts: range, expert_indices: int, token_count: int, top_k: int
) -> tuple[float, float]:
    """Fill `uses` [expert, 2] with slow and fast counts for `experts`. Return the two decays."""
    slow_decay = fast_decay = float32(1)
    for index in range(2 * experts.start, 2 * experts.stop):
        uses[index] = 0
    for token in range(token_count - 1, -1, -1):
        for use in range(token * top_k, (token + 1) * top_k):
            expert = as_int_pointer(expert_indices)[use]
            if experts.start <= expert < experts.stop:
                uses[2 * expert] += slow_decay
                uses[2 * expert + 1] += fast_decay
        slow_decay = max(slow_decay * float32(layout.SLOW_DECAY), float32(MIN_COUNT))
        fast_decay = _decay_count(fast_decay, float32(layout.FAST_DECAY))
    return slow_decay, fast_decay


@kernel_helper
def _get_task_range(task: int, task_count: int, count: int) -> range:
    return range(task * count // task_count, (task + 1) * count // task_count)


def update_scores(
    task: int,
    scratch: int,
    expert_indices: int,  # as for `resolve_experts`
    token_count: int,
    top_k: int,
    layer_address: int,
    task_count: int,
) -> None:
    """The first half of a lookup, which visits every record, and so is split among tasks.

    It updates the scores, and ends earlier uses and predictions, except the predictions of selected
    experts. An eviction may see a record before or after that, so this takes no lock.
    """
    layer, uses = get_layer(layer_address, 0), as_float_pointer(scratch)
    own_start = (layer.records - layer.previous_records) // _RECORD_BYTES
    for expert in _get_task_range(task, task_count, layer.previous_count):
        if not own_start <= expert < own_start + layer.expert_count:
            get_expert(layer.previous_records, expert).in_use = UNUSED
    # What an earlier batch of this layer used stays protected, unless the layer follows itself.
    max_in_use = UNUSED if 0 <= own_start < layer.previous_count else USED
    experts = _get_task_range(task, task_count, layer.expert_count)
    slow_decay, fast_decay = _count_uses(uses, experts, expert_indices, token_count, top_k)
    for expert in experts:
        record = get_expert(layer.records, expert)
        record.slow_count = _decay_count(record.slow_count, slow_decay) + uses[2 * expert]
        record.fast_count = _decay_count(record.fast_count, fast_decay) + uses[2 * expert + 1]
        record.score = record.slow_count + float32(layout.FAST_WEIGHT) * record.fast_count
        record.in_use = min(record.in_use, max_in_use)
        if not uses[2 * expert]:
            record.probability = 0


@kernel_helper
def _demand_missing(cache: Any, layer: Any) -> None:
    """List the missing experts as demanded: first those whose reads have started."""
    missing = as_int_pointer(cache.missing)
    as_int_pointer(cache.demanded)[0] = 0
    for has_started in (True, False):
        for index in range(1, 1 + missing[0]):
            if (get_expert(layer.records, missing[index]).slot >= 0) == has_started:
                append_item(cache.demanded, layer.first_expert + missing[index])
    cache.has_new_requests = 1


def resolve_experts(
    task: int,
    scratch: int,
    expert_indices: int,  # int64 [token, rank], with -1 for a skipped expert
    token_count: int,
    top_k: int,
    active_experts: int,
    layer_address: int,
) -> None:
    """After `update_scores`, clear the prediction, and fill `active_experts` and `missing`."""
    layer, use_counts = get_layer(layer_address, 0), as_int32_pointer(scratch)
    cache = get_cache(layer.cache, 0)
    for expert in range(layer.expert_count):
        use_counts[expert] = 0
    for use in range(token_count * top_k):
        expert = as_int_pointer(expert_indices)[use]
        if expert >= 0:
            use_counts[expert] += 1
            prefetch_address(layer.records + expert * _RECORD_BYTES)
    acquire_lock(layer.cache, CACHE_LOCK)
    as_int_pointer(active_experts)[0] = as_int_pointer(cache.missing)[0] = 0
    as_int_pointer(layer.predicted)[0], cache.current_layer = 0, layer.index
    for expert in range(layer.expert_count):
        if use_counts[expert]:
            record = get_expert(layer.records, expert)
            record.usage_count += use_counts[expert] / token_count
            record.in_use, record.computed_state, record.probability = NEEDED, NOT_LOADED, 0
            append_item(active_experts, expert)
            is_missing = record.load_state != LOADED
            if is_missing:
                append_item(cache.missing, expert)
            layer.miss_count += is_missing or record.is_prefetched != 0
            record.is_prefetched = 0
    layer.use_count += as_int_pointer(active_experts)[0]
    if cache.demands_on_lookup:
        _demand_missing(cache, layer)
    release_lock(layer.cache, CACHE_LOCK)


def list_ready_experts(task: int, scratch: int, routes: Routes, layer_address: int) -> None:
    """List in `routes` the matmuls whose weights have been loaded since the last launch."""
    layer = get_layer(layer_address, 0)
    cache, progress_count = get_cache(layer.cache, 0), atomic_load(layer.cache, PROGRESS_COUNT)
    active, offsets = as_int_pointer(routes.active_experts), as_int_pointer(routes.expert_offsets)
    for list_address in (routes.up_experts, routes.up_rows, routes.down_experts):
        as_int_pointer(list_address)[0] = 0
    has_pending = False
    for index in range(1, 1 + active[0]):
        expert, record = active[index], get_expert(layer.records, active[index])
        if record.computed_state == LOADED:
            if record.in_use == NEEDED:  # its slot may now serve another selected expert
                record.in_use, cache.has_new_requests = USED, 1
            continue
        load_state = record.load_state  # read once, as another thread may advance it
        if record.computed_state < UP_LOADED <= load_state:
            append_item(routes.up_experts, expert)
            for row in range(offsets[expert], offsets[expert + 1]):
                append_item(routes.up_rows, row)
        if load_state == LOADED:
            append_item(routes.down_experts, expert)
        record.computed_state = load_state
        has_pending |= load_state != LOADED
    fence(0)
    cache.required_verifications = atomic_load(layer.cache, VERIFICATION_END)
    has_work = as_int_pointer(routes.up_experts)[0] or as_int_pointer(routes.down_experts)[0]
    cache.has_pending_experts, cache.is_waiting = has_pending, has_pending and not has_work
    if cache.is_waiting:
        cache.awaited_count = progress_count


@kernel_helper
def store_predictions(layer_address: int, probabilities_address: int) -> None:
    """Replace the layer's prediction by float32 [expert] probabilities for its next lookup."""
    layer, probabilities = get_layer(layer_address, 0), as_float_pointer(probabilities_address)
    cache, predicted = get_cache(layer.cache, 0), as_int_pointer(layer.predicted)
    for expert in range(layer.expert_count):  # without the lock, so that layers run in parallel
        get_expert(layer.records, expert).probability = probabilities[expert]
    acquire_lock(layer.cache, CACHE_LOCK)
    predicted[0] = 0
    for expert in range(layer.expert_count):
        record, probability = get_expert(layer.records, expert), probabilities[expert]
        if probability >= cache.min_probability and record.load_state != LOADED:
            predicted[0] = index = predicted[0] + 1
            while index > 1 and probability > probabilities[predicted[index - 1]]:
                predicted[index] = predicted[index - 1]
                index -= 1
            predicted[index] = expert
    cache.has_new_requests = 1
    release_lock(layer.cache, CACHE_LOCK)


def set_predictions(layer_address: int, probabilities_address: int) -> None:
    store_predictions(layer_address, probabilities_address)
