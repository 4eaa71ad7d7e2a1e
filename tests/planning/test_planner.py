"""The planner is a pure function, and each kind of layer has its own KV pool."""

import pickle
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
import tiny

import flashstream
from flashstream.architecture.serialization import deserialize_architecture, serialize_architecture
from flashstream.assembly import CPU_ONLY
from flashstream.decoder.kv_cache import KvCache
from flashstream.planning.kv_layout import KvLayout
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import compute_min_budget, make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableKey, TableRole
from flashstream.utils.sizes import MIB

OPTIONS = PlanOptions(300 * MIB, threads=2)


@pytest.mark.parametrize("name", ["llama", "granitemoe", "qwen3-next"])
def test_plan_is_frozen_deterministic_and_reads_no_files(store, name):
    model = StoredModel.open(store(name))
    plan = make_plan(model, OPTIONS, CPU_ONLY)
    make_plan(model, replace(OPTIONS, budget=900 * MIB, kv_bits=8), CPU_ONLY)
    assert make_plan(replace(model, root=Path("nowhere")), OPTIONS, CPU_ONLY) == plan
    assert flashstream.load(store(name), OPTIONS.budget, threads=2).plan.ram == plan.ram
    with pytest.raises(FrozenInstanceError):
        plan.context = 1


def test_options_can_be_pickled_for_the_converter_process():
    assert pickle.loads(pickle.dumps(OPTIONS)) == OPTIONS


def test_min_budget_is_the_smallest_accepted(store):
    model = StoredModel.open(store())
    options = OPTIONS.add_overhead(500 * MIB)
    minimum = compute_min_budget(model, options, CPU_ONLY)
    assert make_plan(model, replace(options, budget=minimum), CPU_ONLY).context >= 128
    with pytest.raises(flashstream.BudgetError) as error:
        make_plan(model, replace(options, budget=minimum - MIB), CPU_ONLY)
    assert error.value.minimum == minimum


def test_page_parts_follow_each_layers_head_dim(store):
    model = StoredModel.open(store()).architecture
    first, second, third = model.layers
    wide = replace(second, mixer=replace(second.mixer, head_dim=40, window=8))
    model = replace(model, layers=(first, wide, third))
    assert deserialize_architecture(serialize_architecture(model)) == model
    layout = KvLayout.from_architecture(model, kv_bits=16)
    # Two KV heads, keys and values, 32 tokens, and heads padded to 16 halves.
    narrow, wide = 2 * 2 * 32 * 16 * 2, 2 * 2 * 32 * 48 * 2
    assert [pool.nbytes for pool in layout.page_pools] == [2 * narrow + wide]
    assert layout.locate_page_part(2, "kv", is_draft=False) == (0, narrow + wide)

    layout = KvLayout.from_architecture(replace(model, max_context=1 << 20), kv_bits=16)
    assert [pool.nbytes for pool in layout.page_pools] == [2 * narrow, wide]
    assert layout.compute_bytes(2000) - layout.compute_bytes(1000) == 1000 * 2 * narrow


def test_latent_attention_caches_only_the_latent_vector(store):
    layout = flashstream.load(store("deepseek-v3")).plan.kv_layout
    assert layout.page_bytes == 3 * 32 * (64 + 16) * 2


def test_pools_never_overlap_and_shrink_to_empty(store):
    allocator = flashstream.load(store("gemma4-moe"), sequences=4).decoder.pools
    assert [[part.layer for part in pool.parts] for pool in allocator.layout.page_pools] == [
        [2],
        [0, 1],
    ]
    caches = [KvCache(allocator) for _ in range(4)]
    for step, length in enumerate(tiny.make_tokens(200)):
        kv = caches[step % 4]
        kv.trim(0) if length % 3 == 0 else kv.allocate_pages(min(length, 256))
        ranges = sorted(
            (address, address + pool.nbytes)
            for cache in caches
            for pool, pages in zip(allocator.page_pools, cache.block_table, strict=True)
            for address in pages[pages != 0].tolist()
        )
        edges = [edge for page in ranges for edge in page] + [allocator.top]
        assert edges == sorted(edges)
        assert allocator.bottom == edges[0] >= allocator.top - 32 * allocator.layout.page_bytes
    for kv in caches:
        kv.trim(0)
    assert (allocator.bottom, allocator.used_bytes) == (allocator.top, 0)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("head", TableKey(TableRole.HEAD)),
        ("layers/10/qkv_2", TableKey(TableRole.QKV, 10, 2)),
        ("layers/0/ffn_scales", TableKey(TableRole.FFN_SCALES, 0)),
    ],
)
def test_table_names_parse_to_keys(name, key):
    assert (TableKey.parse(name), key.name) == (key, name)
