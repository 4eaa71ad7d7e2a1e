"""Lay out the RAM arena for a model's memory requirements and a budget.

From the lowest address up:

    resident | prefetch slots | static blocks | more slots | ... | reserved | workspace | KV pages

The last three grow downwards and evict what they overlap, so the least valuable weights have the
highest addresses.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flashstream.errors import BudgetError, ContextError
from flashstream.planning.bump_allocator import BumpAllocator
from flashstream.planning.extents import Extent, get_table_extent, split_extent
from flashstream.planning.requirements import MemoryRequirements, compute_lookup_bytes
from flashstream.planning.reservations import GAP_ALIGNMENT_BYTES, ReservationLimits
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import PAGE, SECTOR, ceil_div, round_up
from flashstream.store.roles import TableKey
from flashstream.utils.sizes import MIB, format_size

MIN_SLOTS = 3  # one in use, one being prefetched, and one for a demand read
BLOCK_BYTES = 4 * MIB
PREFETCH_BYTES = 24 * MIB
MIN_CONTEXT = 128
HEADROOM_BYTES = MIB  # set aside, so that a few thousand tokens need no gap in the arena
_GOLDEN_RATIO = 0.6180339887

StaticBlocks = dict[TableKey, list[tuple[Extent, int]]]  # each dense table's blocks and offsets


@dataclass(frozen=True)
class RamLayout:
    """Offsets are relative to the start of the arena."""

    arena_bytes: int
    context: int
    page_count: int
    reservation_limits: ReservationLimits
    spare_bytes: int  # that the KV cache can use before it evicts a weight
    floor: int  # nothing below this offset is ever evicted
    resident_offsets: dict[TableKey, int]
    lookup_offsets: dict[TableKey, int]  # of each lookup table's slots
    staging_offset: int
    slot_bytes: int  # of the largest slots, which hold any block
    slot_offsets: dict[int, list[int]]  # by slot size
    prefetch_slot_count: int
    weights_end: int  # beyond the arena, unless every weight is resident
    window_slot_offsets: dict[TableKey, np.ndarray]
    blocks: StaticBlocks  # a block is resident while it lies below the cache's ceiling

    def count_slots_below(self, top: int) -> dict[int, int]:
        """Return the number of slots of each size that end at or below `top`."""
        return {size: bisect_right(slots, top - size) for size, slots in self.slot_offsets.items()}

    def count_resident_dense_bytes(self, top: int) -> int:
        """Return the total size of the static blocks that end at or below `top`."""
        blocks = (block for blocks in self.blocks.values() for block in blocks)
        return sum(extent.nbytes for extent, offset in blocks if offset + extent.nbytes <= top)


class _ContextBytes(NamedTuple):
    """The memory that a full context needs, apart from slots."""

    headroom: int  # the part of the guaranteed reservation that is set aside permanently
    permanent: int  # including `headroom`
    total: int  # including the rest of that reservation


def _compute_context_bytes(requirements: MemoryRequirements, context: int) -> _ContextBytes:
    page_count, is_elastic = ceil_div(context, PAGE_TOKENS), requirements.is_elastic
    token_count = page_count * PAGE_TOKENS * (1 if is_elastic else requirements.sequence_count)
    reserved = requirements.compute_guaranteed_reservation(context)
    reserved += requirements.heap_bytes_per_token * token_count
    headroom = min(reserved, HEADROOM_BYTES) if is_elastic else reserved
    permanent = headroom + requirements.compute_heap_bytes(context) + requirements.resident_bytes
    permanent += requirements.compute_kv_bytes(page_count) + requirements.min_workspace_bytes
    permanent += SECTOR  # the arena's size is rounded down
    gap = reserved - headroom + GAP_ALIGNMENT_BYTES if reserved > headroom else 0
    return _ContextBytes(headroom, permanent, permanent + gap)


def _choose_block_bytes(requirements: MemoryRequirements, available_bytes: int) -> int:
    default = min(BLOCK_BYTES, max(available_bytes // 32, SECTOR))
    return max(requirements.expert_counts, default=default)


def _compute_slot_bytes(requirements: MemoryRequirements, block_bytes: int) -> int:
    """Slots are page-aligned, as many disks cannot read directly into other addresses."""
    extents = map(get_table_extent, (*requirements.dense_tables, *requirements.uploaded_tables))
    dense_bytes = max((next(split_extent(e, block_bytes)).nbytes for e in extents), default=0)
    expert_bytes = max(requirements.expert_counts, default=0)
    return expert_bytes if dense_bytes <= expert_bytes else round_up(dense_bytes, PAGE)


def compute_min_ram(requirements: MemoryRequirements, context: int) -> int:
    slot_bytes = _compute_slot_bytes(requirements, _choose_block_bytes(requirements, 0))
    nbytes = _compute_context_bytes(requirements, context).total + MIN_SLOTS * slot_bytes
    return max(nbytes, requirements.min_budget)


def compute_weight_capacity(requirements: MemoryRequirements, budget: int, context: int) -> int:
    """Return the bytes left for streamable weights, with `context` tokens in the KV cache."""
    nbytes = budget - _compute_context_bytes(requirements, context).permanent
    return nbytes - max(min(PREFETCH_BYTES, nbytes // 3), 0)


def get_min_context(requirements: MemoryRequirements, requested: int | None) -> int:
    """Return the context that a budget must hold: `requested`, or else the default minimum."""
    limit = requirements.max_context
    if requested and requested > limit:
        raise ContextError(f"a context of {requested:,} tokens is more than this model's {limit:,}")
    return requested or min(MIN_CONTEXT, limit)


def choose_context(requirements: MemoryRequirements, budget: int, requested: int | None) -> int:
    """Return `requested`, or else the largest context that fits in `budget`."""
    context = get_min_context(requirements, requested)
    if budget < (minimum := compute_min_ram(requirements, context)):
        minimum = round_up(minimum, MIB)
        raise BudgetError(
            f"a memory budget of {format_size(budget)} is too small for this model with a context "
            f"of {context:,} tokens; the smallest that works is {minimum // MIB}M",
            minimum,
        )
    if requested:
        return requested

    def compute_bytes(context: int) -> int:
        return _compute_context_bytes(requirements, context).total

    block_bytes = _choose_block_bytes(requirements, budget - compute_bytes(context))
    budget -= MIN_SLOTS * _compute_slot_bytes(requirements, block_bytes)
    contexts = range(requirements.max_context + 1)
    return bisect_right(contexts, budget, context + 1, key=compute_bytes) - 1


def _allocate_slots(arena: BumpAllocator, counts: list[int], sizes: list[int]) -> list[np.ndarray]:
    """Interleave `counts[i]` slots of `sizes[i]` bytes, so that a ceiling cuts all sizes alike."""
    if not counts:
        return []
    order = np.concatenate([np.arange(count) / max(count, 1) for count in counts]).argsort()
    ordered_sizes = np.repeat(sizes, counts)[order]
    offsets = np.empty_like(ordered_sizes)
    offsets[order] = ordered_sizes.cumsum() - ordered_sizes
    return np.split(arena.allocate(int(ordered_sizes.sum())) + offsets, np.cumsum(counts)[:-1])


def _allocate_blocks(arena: BumpAllocator, tables: Sequence[list[Extent]]) -> StaticBlocks:
    """Order the blocks of `tables` so that any ceiling streams a similar fraction of each table."""
    ranks = sorted(
        ((j + i * _GOLDEN_RATIO % 1) / len(extents), i, j)
        for i, extents in enumerate(tables)
        for j in range(len(extents))
    )
    blocks: StaticBlocks = {extents[0].table.key: [] for extents in tables}
    for extent in (tables[i][j] for _, i, j in ranks):
        blocks[extent.table.key].append((extent, arena.allocate(extent.nbytes)))
    return blocks


def _allocate_dense_weights(
    requirements: MemoryRequirements, arena: BumpAllocator, max_bytes: int, block_bytes: int
) -> tuple[StaticBlocks, dict[TableKey, np.ndarray]]:
    """Return the static blocks and the offsets of the neuron windows' slots."""
    tables = [
        list(split_extent(Extent(table, start, table.chunk_count), block_bytes))
        for table in requirements.dense_tables
        if (start := requirements.vram_chunk_counts.get(table.key, 0)) < table.chunk_count
    ]
    ffns = [window.table for window in requirements.windows]
    counts, sizes = [w.slot_count for w in requirements.windows], [t.chunk_bytes for t in ffns]
    nbytes = sum(e.nbytes for extents in tables for e in extents) + np.dot(counts, sizes)
    if arena.offset + nbytes > max_bytes:  # the windows were chosen as worth more than dense blocks
        slots, blocks = _allocate_slots(arena, counts, sizes), _allocate_blocks(arena, tables)
    else:
        blocks, slots = _allocate_blocks(arena, tables), _allocate_slots(arena, counts, sizes)
    return blocks, {ffn.key: offsets for ffn, offsets in zip(ffns, slots, strict=True)}


def _plan_kv_pages(
    requirements: MemoryRequirements, context: int, max_count: int, free_bytes: int, nbytes: int
) -> tuple[ReservationLimits, int]:
    """Return the limits, and how many of `max_count` pages fit beside the guaranteed reservation.

    `free_bytes` of the budget are unused, and the arena has `nbytes` above its floor.
    """
    layout, reserved = requirements.kv_layout, requirements.compute_guaranteed_reservation(context)
    nbytes -= requirements.min_workspace_bytes + requirements.state_pool_bytes
    if requirements.is_elastic:
        limits = ReservationLimits(free_bytes, nbytes, layout, requirements.heap_bytes_per_token)
    else:
        token_list_bytes = _compute_context_bytes(requirements, context).headroom - reserved
        limits = ReservationLimits(free_bytes - token_list_bytes)
    return limits, limits.get_page_limit(layout.count_pages_within(nbytes, max_count), reserved)


def plan_ram(
    requirements: MemoryRequirements, budget: int, context: int | None = None
) -> RamLayout:
    """Raise BudgetError if `budget` cannot hold `context`, which defaults to the most that fits."""
    context = choose_context(requirements, budget, context)
    context_bytes = _compute_context_bytes(requirements, context)
    available_bytes = budget - requirements.compute_heap_bytes(context)
    max_bytes = (available_bytes - context_bytes.headroom) // SECTOR * SECTOR
    min_bytes = _compute_context_bytes(requirements, min(context, MIN_CONTEXT)).permanent
    block_bytes = _choose_block_bytes(requirements, budget - min_bytes)
    max_slot_bytes = (budget - context_bytes.total) // MIN_SLOTS
    while (slot_bytes := _compute_slot_bytes(requirements, block_bytes)) > max_slot_bytes:
        block_bytes //= 2

    arena = BumpAllocator()
    tables = *requirements.resident_tables, *(gate for _, gate in requirements.gates)
    resident = {table.key: arena.allocate(get_table_extent(table).nbytes) for table in tables}
    lookups = {t.key: arena.allocate(compute_lookup_bytes(t)) for t in requirements.lookup_tables}
    staging_offset = arena.allocate(requirements.resident_bytes - arena.offset)
    floor = arena.offset + MIN_SLOTS * slot_bytes
    prefetch_bytes = min(PREFETCH_BYTES, (max_bytes - arena.offset) // 3)
    prefetch_count = max(MIN_SLOTS, prefetch_bytes // slot_bytes)
    slots = {slot_bytes: [arena.allocate(slot_bytes) for _ in range(prefetch_count)]}
    block_bytes = min(block_bytes, slot_bytes)
    blocks, window_slots = _allocate_dense_weights(requirements, arena, max_bytes, block_bytes)
    if requirements.caches_experts and (counts := requirements.expert_counts):
        arena.offset = round_up(arena.offset, PAGE)
        expert_slots = _allocate_slots(arena, [*counts.values()], [*counts])
        for size, offsets in zip(counts, expert_slots, strict=True):
            slots.setdefault(size, []).extend(offsets[offsets + size <= max_bytes].tolist())

    page_count = ceil_div(context, PAGE_TOKENS) * requirements.sequence_count
    page_count *= bool(requirements.kv_layout.page_bytes)
    dynamic_bytes = requirements.max_workspace_bytes + requirements.compute_kv_bytes(page_count)
    arena_bytes = min(max_bytes, round_up(arena.offset + dynamic_bytes, SECTOR))
    limits, page_count = _plan_kv_pages(
        requirements, context, page_count, available_bytes - arena_bytes, arena_bytes - floor
    )
    used_bytes = arena.offset + requirements.state_pool_bytes + requirements.min_workspace_bytes
    return RamLayout(
        arena_bytes=arena_bytes,
        context=context,
        page_count=page_count,
        reservation_limits=limits,
        spare_bytes=max(max_bytes - used_bytes, 0),
        floor=floor,
        slot_bytes=slot_bytes,
        slot_offsets=slots,
        prefetch_slot_count=prefetch_count,
        weights_end=arena.offset,
        resident_offsets=resident,
        lookup_offsets=lookups,
        staging_offset=staging_offset,
        window_slot_offsets=window_slots,
        blocks=blocks,
    )
