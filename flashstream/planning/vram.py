"""Lay out the VRAM arena, which is filled first. What does not fit is left to RAM.

From the lowest address up:

    buffers | dense weights | hot neurons | expert slots | KV pages | recurrent states
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from flashstream.errors import BudgetError
from flashstream.planning.bump_allocator import BumpAllocator
from flashstream.planning.extents import (
    Extent,
    get_granule_chunks,
    get_table_extent,
    sum_table_bytes,
)
from flashstream.planning.kv_layout import KvLayout
from flashstream.planning.ram import choose_context, compute_min_ram, get_min_context
from flashstream.planning.requirements import MemoryRequirements, NeuronWindow
from flashstream.planning.vram_overhead import (
    compute_min_buffers,
    compute_span_bytes,
    estimate_driver_bytes,
    estimate_host_bytes,
    grow_buffers,
    is_host_table,
)
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import SECTOR, Table, ceil_div, round_up
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.vram_buffers import VramBuffers
from flashstream.systems.hardware import Gpu
from flashstream.utils.sizes import MIB, format_size

MIN_EXPERT_SLOTS = 4  # of each size
# Unless all weights fit, the default context takes an eighth of the VRAM that they could use, or
# up to a quarter to reach `USEFUL_CONTEXT` tokens.
KV_DIVISOR, MIN_KV_DIVISOR, USEFUL_CONTEXT = 8, 4, 4096
# Of the spare unified memory, RAM gets this part for reads in flight and for the buffers' mirrors.
UNIFIED_RAM_DIVISOR, MAX_UNIFIED_RAM_BYTES = 8, 1024 * MIB


@dataclass(frozen=True)
class VramLayout:
    """Offsets are relative to the start of the arena."""

    arena_bytes: int
    context: int
    page_count: int
    buffers: VramBuffers
    extent_offsets: list[tuple[Extent, int]]  # of resident tables and of dense tables' first chunks
    resident_offsets: dict[TableKey, int]  # of the copies of gates
    neurons: dict[TableKey, tuple[np.ndarray, int]]  # a window's hottest (sorted), and their offset
    expert_slot_offsets: dict[int, list[int]]  # by slot size
    weight_capacity: int  # in bytes, for streamable weights
    has_all_experts: bool  # whether each has a slot
    has_all_dense: bool  # including every neuron
    ram_budget: int = 0  # all of `PlanOptions.budget`, unless the memory is unified

    @property
    def has_all_weights(self) -> bool:
        return self.has_all_experts and self.has_all_dense


def _sum_slot_bytes(slot_counts: Mapping[int, int]) -> int:
    return sum(size * count for size, count in slot_counts.items())


def _compute_min_slot_bytes(requirements: MemoryRequirements) -> int:
    return _sum_slot_bytes(_count_expert_slots(requirements, 0))


def _choose_kv_size(
    requirements: MemoryRequirements, capacity: int, requested: int | None
) -> tuple[int, int]:
    """Return the context and the page count. They share `capacity` bytes with the weights."""
    layout, max_context = requirements.kv_layout, requirements.max_context
    useful_bytes = layout.compute_bytes(ceil_div(min(USEFUL_CONTEXT, max_context), PAGE_TOKENS))
    useful_bytes = min(useful_bytes, capacity // MIN_KV_DIVISOR)
    kv_bytes = capacity - sum_table_bytes(requirements.streamable_tables)
    if kv_bytes < useful_bytes:
        kv_bytes = max(useful_bytes, capacity // KV_DIVISOR)
    kv_bytes = min(kv_bytes, capacity - _compute_min_slot_bytes(requirements))
    max_count = ceil_div(max_context, PAGE_TOKENS) * requirements.sequence_count
    page_count = layout.count_pages_within(kv_bytes, max_count)
    context = max(get_min_context(requirements, None), min(page_count * PAGE_TOKENS, max_context))
    min_count = ceil_div(context := requested or context, PAGE_TOKENS)
    return context, max(min_count, min(min_count * requirements.sequence_count, page_count))


def _choose_leading_extents(tables: Sequence[Table], capacity: int) -> list[Extent]:
    """Take the same leading fraction of each table. Rounding remainders carry over to the next."""
    fraction = capacity / max(sum_table_bytes(tables), 1)
    if fraction >= 1:
        return [*map(get_table_extent, tables)]
    extents, byte_budget = [], 0.0
    for table in tables:
        byte_budget += fraction * sum_table_bytes([table])
        granule = Extent(table, 0, get_granule_chunks(table))
        if chunk_count := min(int(byte_budget // granule.nbytes) * granule.end, table.chunk_count):
            extents.append(Extent(table, 0, chunk_count))
            byte_budget -= extents[-1].nbytes
    return extents


def _choose_dense_extents(tables: Sequence[Table], capacity: int) -> list[Extent]:
    """What only the GPU can compute comes first, and then the FFNs, which the CPU can share."""
    extents: list[Extent] = []
    for is_ffn in (False, True):
        group = [table for table in tables if (table.role is TableRole.FFN) == is_ffn]
        extents += _choose_leading_extents(group, capacity - sum(e.nbytes for e in extents))
    return extents


def _count_expert_slots(requirements: MemoryRequirements, extra_bytes: int) -> dict[int, int]:
    """Return the minimum slots of each size, and `extra_bytes` more in proportion."""
    counts = requirements.expert_counts
    extra = {size: max(count - MIN_EXPERT_SLOTS, 0) for size, count in counts.items()}
    total = max(_sum_slot_bytes(extra), 1)
    return {
        size: min(count, MIN_EXPERT_SLOTS + extra[size] * extra_bytes // total)
        for size, count in counts.items()
    }


def _remove_hottest_neurons(window: NeuronWindow, count: int) -> NeuronWindow:
    table, slot_count, hot_count, order, max_gap_chunks = window
    slot_count, hot_count = max(slot_count - count, 0), max(hot_count - count, 0)
    return NeuronWindow(table, slot_count, hot_count, order[count:], max_gap_chunks)


def _list_device_tables(requirements: MemoryRequirements) -> list[Table]:
    return [table for table in requirements.resident_tables if not is_host_table(table)]


def _allocate_weights(
    requirements: MemoryRequirements, buffers: VramBuffers, capacity: int, context: int, pages: int
) -> VramLayout:
    """Lay out `capacity` bytes of streamable weights, and `pages` KV pages."""
    free_bytes = capacity - _compute_min_slot_bytes(requirements)
    dense = _choose_dense_extents(requirements.dense_tables, free_bytes)
    free_bytes -= sum(extent.nbytes for extent in dense)
    arena, neurons = BumpAllocator(sum(buffers)), {}
    extents = [*dense, *map(get_table_extent, _list_device_tables(requirements))]
    extent_offsets = [(extent, arena.allocate(extent.nbytes)) for extent in extents]
    gate_offsets = {gate.key: arena.allocate(gate.nbytes) for _, gate in requirements.gates}
    arena.offset = round_up(arena.offset, SECTOR)
    windows = requirements.windows
    fraction = min(free_bytes / max(sum(window.table.nbytes for window in windows), 1), 1)
    for table, _, _, order, _ in windows:
        hottest = np.sort(order[: int(fraction * table.chunk_count)])
        neurons[table.key] = hottest, arena.allocate(len(hottest) * table.chunk_bytes)
    slot_counts = _count_expert_slots(requirements, free_bytes)  # no model has windows too
    slots = {size: [arena.allocate(size) for _ in range(n)] for size, n in slot_counts.items()}
    has_all_tables = sum(e.nbytes for e in dense) == sum_table_bytes(requirements.dense_tables)
    return VramLayout(
        arena_bytes=round_up(arena.offset + requirements.compute_kv_bytes(pages), SECTOR),
        context=context,
        page_count=pages,
        buffers=buffers,
        extent_offsets=extent_offsets,
        resident_offsets=gate_offsets,
        neurons=neurons,
        expert_slot_offsets=slots,
        weight_capacity=capacity,
        has_all_experts=slot_counts == requirements.expert_counts,
        has_all_dense=has_all_tables and (fraction == 1 or not windows),
    )


def _compute_fixed_bytes(requirements: MemoryRequirements, gpu: Gpu) -> int:
    tables = _list_device_tables(requirements) + [gate for _, gate in requirements.gates]
    nbytes = estimate_driver_bytes(gpu) + requirements.state_pool_bytes + sum_table_bytes(tables)
    return nbytes + 2 * SECTOR  # for alignment


def _compute_min_vram(
    requirements: MemoryRequirements, gpu: Gpu, context: int | None, has_uploads: bool
) -> int:
    page_count = ceil_div(get_min_context(requirements, context), PAGE_TOKENS)
    nbytes = _compute_fixed_bytes(requirements, gpu) + _compute_min_slot_bytes(requirements)
    nbytes += sum(compute_min_buffers(requirements, context, has_uploads))
    return nbytes + requirements.kv_layout.compute_bytes(page_count)


def _plan_arena(
    requirements: MemoryRequirements,
    gpu: Gpu,
    context: int | None,
    spare_ram_bytes: int,
    has_uploads: bool,
) -> VramLayout:
    """Raise BudgetError if the VRAM of `gpu` does not hold the minimum."""
    if gpu.vram_bytes < (minimum := _compute_min_vram(requirements, gpu, context, has_uploads)):
        raise BudgetError(
            f"{format_size(gpu.vram_bytes)} of VRAM is too little for this model with a context of "
            f"{get_min_context(requirements, context):,} tokens; "
            f"it needs {ceil_div(minimum, MIB)}M",
            round_up(minimum, MIB),
        )
    buffers = compute_min_buffers(requirements, context, has_uploads)
    buffers = grow_buffers(requirements, buffers, gpu.vram_bytes - minimum, spare_ram_bytes)
    capacity = gpu.vram_bytes - _compute_fixed_bytes(requirements, gpu) - sum(buffers)
    context, page_count = _choose_kv_size(requirements, capacity, context)
    buffers = buffers._replace(spans=compute_span_bytes(requirements, context))
    capacity -= requirements.kv_layout.compute_bytes(page_count)
    return _allocate_weights(requirements, buffers, capacity, context, page_count)


def _compute_ram_requirements(
    requirements: MemoryRequirements, layout: VramLayout
) -> MemoryRequirements:
    windows = requirements.windows
    return replace(
        requirements.add_overhead(estimate_host_bytes(requirements, layout.buffers)),
        resident_tables=[*filter(is_host_table, requirements.resident_tables)],
        uploaded_tables=_list_device_tables(requirements) + [window.table for window in windows],
        vram_chunk_counts={extent.table.key: extent.end for extent, _ in layout.extent_offsets},
        caches_experts=not layout.has_all_experts,
        windows=[_remove_hottest_neurons(w, len(layout.neurons[w.table.key][0])) for w in windows],
        gates=(),
        is_elastic=False,  # the GPU reads from this memory, so it must stay mapped
        kv_layout=KvLayout(),
        min_workspace_bytes=0,
        max_workspace_bytes=0,
    )


def _plan_with_spare_ram(
    requirements: MemoryRequirements, gpu: Gpu, context: int | None, spare_ram_bytes: int
) -> tuple[VramLayout, MemoryRequirements]:
    """Prefer to hold the embeddings too, and else to need no upload slots."""
    with suppress(BudgetError):
        resident = requirements.make_embeddings_resident()
        layout = _plan_arena(resident, gpu, context, spare_ram_bytes, has_uploads=False)
        if layout.has_all_weights:
            return layout, _compute_ram_requirements(resident, layout)
    with suppress(BudgetError):
        layout = _plan_arena(requirements, gpu, context, spare_ram_bytes, has_uploads=False)
        if layout.has_all_dense:
            return layout, _compute_ram_requirements(requirements, layout)
    layout = _plan_arena(requirements, gpu, context, spare_ram_bytes, has_uploads=True)
    return layout, _compute_ram_requirements(requirements, layout)


def _split_unified_budget(
    requirements: MemoryRequirements, gpu: Gpu, budget: int, context: int | None
) -> tuple[int, int]:
    """Return the VRAM and RAM parts of `budget`. The RAM arena only receives the disk's reads."""
    min_context = get_min_context(requirements, context)
    min_vram = _compute_min_vram(requirements, gpu, context, has_uploads=True)
    layout = _plan_arena(requirements, replace(gpu, vram_bytes=min_vram), context, 0, True)
    min_ram = compute_min_ram(_compute_ram_requirements(requirements, layout), min_context)
    if (spare_bytes := budget - min_vram - min_ram) < 0:
        raise BudgetError(
            f"{format_size(budget)} of unified memory is too little for this model with a context "
            f"of {min_context:,} tokens; it needs {ceil_div(min_vram + min_ram, MIB)}M",
            round_up(min_vram + min_ram, MIB),
        )
    ram_bytes = min_ram + min(spare_bytes // UNIFIED_RAM_DIVISOR, MAX_UNIFIED_RAM_BYTES)
    return budget - ram_bytes, ram_bytes


def plan_vram(
    requirements: MemoryRequirements, gpu: Gpu, budget: int, context: int | None
) -> tuple[VramLayout, MemoryRequirements]:
    """Return the layout of the VRAM of `gpu`, and what remains for `ram_budget` of `budget`."""
    if gpu.is_integrated:
        budget = min(budget, gpu.vram_bytes)
        vram_bytes, budget = _split_unified_budget(requirements, gpu, budget, context)
        gpu = replace(gpu, vram_bytes=vram_bytes)
    layout, remaining = _plan_with_spare_ram(requirements, gpu, context, 0)
    min_ram = compute_min_ram(remaining, get_min_context(requirements, context))
    spare_ram_bytes = max(budget - min_ram, 0)
    if not context and budget >= min_ram:  # token lists and prompts take RAM for each token
        max_context = choose_context(remaining, min_ram + spare_ram_bytes // 3, None)
        requirements = replace(requirements, max_context=max_context)
    layout, remaining = _plan_with_spare_ram(requirements, gpu, context, spare_ram_bytes)
    return replace(layout, ram_budget=budget), remaining
