from dataclasses import replace

import numpy as np
import pytest

from flashstream import BudgetError, ContextError
from flashstream.planning.kv_layout import KvLayout, PagePart, PoolLayout
from flashstream.planning.ram import MIN_SLOTS, plan_ram
from flashstream.planning.requirements import MemoryRequirements
from flashstream.store.layouts import Matrix, Table
from flashstream.store.roles import TableKey, TableRole
from flashstream.utils.sizes import MIB, parse_size


def make_ffn(layer, neuron_count=8192):
    up = Matrix("q8", 2 * neuron_count, 2048, 2)
    return Table(
        TableKey(TableRole.FFN, layer),
        {"up": up, "down": Matrix("q8", neuron_count, 2048, 1, True, up.end)},
    )


DENSE = MemoryRequirements(
    resident_tables=[Table(TableKey(TableRole.VECTORS), {"norm": Matrix("f32", 1, 2048, 1)})],
    dense_tables=[make_ffn(layer) for layer in range(24)],
    expert_tables=[],
    lookup_tables=[],
    kv_layout=KvLayout(
        page_pools=(PoolLayout(tuple(PagePart(n, "kv", MIB // 4, 0) for n in range(24))),)
    ),
    max_context=8192,
    min_workspace_bytes=2 * MIB,
    max_workspace_bytes=100 * MIB,
    runtime_bytes=100 * MIB,
)
EXPERTS = [
    Table(TableKey(TableRole.EXPERTS, layer), {"up": Matrix(encoding, 32 * 1024, 1024, 1024)})
    for layer, encoding in enumerate(["q4", "q8", "q4"] * 8)
]
MOE = replace(DENSE, dense_tables=DENSE.dense_tables[:2], expert_tables=EXPERTS)


@pytest.mark.parametrize("requirements", [DENSE, MOE])
def test_layout_fits_the_budget_without_overlap(requirements):
    for budget in np.random.default_rng(0).integers(130 * MIB, 3000 * MIB, 25).tolist():
        layout = plan_ram(requirements, budget)
        assert layout.arena_bytes + requirements.compute_heap_bytes(layout.context) <= budget
        kv = -(-layout.context // 32) * requirements.kv_layout.page_bytes
        assert layout.floor + requirements.min_workspace_bytes + kv <= layout.arena_bytes
        assert (
            layout.slot_offsets[layout.slot_bytes][MIN_SLOTS - 1] + layout.slot_bytes
            == layout.floor
        )
        blocks = [(offset, e.nbytes) for blocks in layout.blocks.values() for e, offset in blocks]
        assert max(size for _, size in blocks) <= layout.slot_bytes
        slots = [
            (offset, size) for size, offsets in layout.slot_offsets.items() for offset in offsets
        ]
        starts, sizes = np.array(sorted(blocks + slots)).T
        assert (starts[1:] >= (starts + sizes)[:-1]).all()


def test_streamed_blocks_are_spread_evenly_over_tables():
    layout = plan_ram(DENSE, 700 * MIB)
    streamed_counts = [
        sum(offset > layout.arena_bytes for _, offset in blocks)
        for blocks in layout.blocks.values()
    ]
    assert min(streamed_counts) > 0
    assert max(streamed_counts) - min(streamed_counts) <= 1
    total_bytes = sum(table.nbytes + table.side_scales.nbytes for table in DENSE.dense_tables)
    resident_layout = plan_ram(DENSE, 4000 * MIB)
    assert resident_layout.count_resident_dense_bytes(resident_layout.arena_bytes) == total_bytes


@pytest.mark.parametrize("context", [None, 1000])
def test_budget_error_names_the_minimum(context):
    with pytest.raises(BudgetError) as error:
        plan_ram(DENSE, MIB, context)
    minimum = error.value.minimum
    assert parse_size(str(error.value).split()[-1]) == minimum
    assert plan_ram(DENSE, minimum, context).context >= (context or 128)
    with pytest.raises(BudgetError):
        plan_ram(DENSE, minimum - MIB, context)


def test_default_context_is_the_largest_that_fits():
    context = plan_ram(DENSE, 900 * MIB).context
    assert 3900 < context < 4300
    with pytest.raises(BudgetError):
        plan_ram(DENSE, 900 * MIB, context + 128)
    with pytest.raises(ContextError, match="8,192"):
        plan_ram(DENSE, 9000 * MIB, 9000)


@pytest.mark.parametrize(
    ("text", "size"), [("700M", 700 << 20), ("1.5g", 3 << 29), ("2 GiB", 2 << 30), ("512", 512)]
)
def test_sizes_are_binary(text, size):
    assert parse_size(text) == size


def test_each_expert_size_has_the_same_cached_fraction():
    layout = plan_ram(MOE, 600 * MIB, 128)
    small, large = sorted({table.chunk_bytes for table in EXPERTS})
    counts = layout.count_slots_below(layout.arena_bytes)
    assert counts[small] == pytest.approx(2 * (counts[large] - layout.prefetch_slot_count), abs=2)
    unused = layout.arena_bytes - layout.count_resident_dense_bytes(layout.arena_bytes)
    assert unused - sum(size * count for size, count in counts.items()) < large
