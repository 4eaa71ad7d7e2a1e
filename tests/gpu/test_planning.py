"""The planner with a GPU available. No test here runs a kernel."""

from dataclasses import replace

import numpy as np
import pytest

from flashstream.assembly import CPU_ONLY
from flashstream.errors import BudgetError, UnsupportedError
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.planning.kv_layout import KvLayout, PagePart, PoolLayout
from flashstream.planning.layer_major import plan_layer_major_pass
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.ram import plan_ram
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.vram import MIN_EXPERT_SLOTS, plan_vram
from flashstream.planning.vram_overhead import estimate_driver_bytes
from flashstream.planning.workspace import MAX_PASS_TOKENS, Workspace
from flashstream.store.layouts import GATE, Matrix, Table
from flashstream.store.manifest import DRAFT, WEIGHTS
from flashstream.store.roles import TableKey, TableRole
from flashstream.systems.hardware import Gpu, OptionalOperation
from flashstream.utils.sizes import MIB

OPTIONS = PlanOptions(budget=4096 * MIB, threads=1)


def make_hardware(**unsupported):
    remaining = {kind: getattr(CAPABILITIES, kind) - {name} for kind, name in unsupported.items()}
    return replace(CPU_ONLY, gpu=Gpu("test", 4096 * MIB, replace(CAPABILITIES, **remaining)))


@pytest.mark.parametrize(
    ("name", "unsupported", "reason"),
    [
        ("llama", {"encodings": "q8"}, "no kernel for the encoding q8"),
        (
            "qwen3-next",
            {"operations": OptionalOperation.RECURRENCE},
            "no kernel for Gated DeltaNet layers",
        ),
        ("llama", {"activations": "silu"}, "no kernel for the activation silu"),
        ("granitemoe", {"activations": "silu"}, "no kernel for the activation silu"),
    ],
)
def test_missing_kernel_falls_back_to_the_cpu(store, name, unsupported, reason):
    model = StoredModel.open(store(name))
    assert make_plan(model, OPTIONS, make_hardware()).vram
    plan = make_plan(model, OPTIONS, make_hardware(**unsupported))
    assert (plan.gpu, plan.vram) == (None, None)
    assert plan.ram == make_plan(model, OPTIONS, CPU_ONLY).ram
    assert reason in plan.gpu_rejection_reason
    with pytest.raises(UnsupportedError, match=reason):
        make_plan(model, replace(OPTIONS, device="cuda"), make_hardware(**unsupported))


def test_mixed_gate_and_up_encodings_fall_back_to_the_cpu(store):
    model = StoredModel.open(store("llama"))
    entry = model.entries[TableKey(TableRole.FFN, 0)]
    matrices = entry.table.matrices
    up = replace(matrices["up"], vector_count=entry.table.chunk_count, vectors_per_chunk=1)
    table = Table.from_matrices(
        entry.table.key, {GATE: replace(up, encoding="Q4_0"), **matrices, "up": up}
    )
    entries = model.weights.entries | {table.name: replace(entry, table=table)}
    mixed = replace(model, parts={WEIGHTS: replace(model.weights, entries=entries)})
    reason = "no kernel for gate and up rows of different encodings"
    gpu = Gpu("test", 4096 * MIB, replace(CAPABILITIES, supports_mixed_gate_up=False))
    plan = make_plan(mixed, OPTIONS, hardware := replace(CPU_ONLY, gpu=gpu))
    assert (plan.gpu, plan.vram) == (None, None)
    assert reason in plan.gpu_rejection_reason
    with pytest.raises(UnsupportedError, match=reason):
        make_plan(mixed, replace(OPTIONS, device="cuda"), hardware)


def test_unused_kernels_are_not_required(store):
    hardware = make_hardware(
        encodings="q2", operations=OptionalOperation.RECURRENCE, activations="relu"
    )
    plan = make_plan(StoredModel.open(store("llama")), OPTIONS, hardware)
    assert (plan.gpu, plan.gpu_rejection_reason) == (hardware.gpu, "")


def test_draft_model_kernels_are_required(store):
    model, draft = StoredModel.open(store("llama")), StoredModel.open(store("gemma3"))
    model_with_draft = replace(model, parts={**model.parts, DRAFT: draft.weights})
    assert (
        "gelu_tanh"
        in make_plan(
            model_with_draft, OPTIONS, make_hardware(activations="gelu_tanh")
        ).gpu_rejection_reason
    )


def make_tables(role, count, length, per_chunk):
    rows = Matrix("q8", count, length, per_chunk)
    return [Table(TableKey(role, layer), {"rows": rows}) for layer in range(8)]


def make_gpu(vram_bytes):
    return Gpu("test", vram_bytes, CAPABILITIES, multiprocessor_count=30)


@pytest.fixture
def mixture(get_requirements):
    """About 70 MiB of attention, 1,100 MiB of experts of two sizes, and 1 MiB a KV page."""
    experts = make_tables(TableRole.EXPERTS, 32 * 2048, 2048, 2048)
    experts[:2] = make_tables(TableRole.EXPERTS, 32 * 2304, 2048, 2304)[:2]
    return replace(
        get_requirements("granitemoe"),
        dense_tables=make_tables(TableRole.QKV, 4096, 2048, 128),
        expert_tables=experts,
        max_context=1 << 18,
        kv_layout=KvLayout(page_pools=(PoolLayout((PagePart(0, "kv", MIB, 0),)),)),
        prefill_workspace_bytes=200 * MIB,
    )


def find_min_vram(requirements, context=None):
    with pytest.raises(BudgetError) as error:
        plan_vram(requirements, make_gpu(0), 0, context)
    return error.value.minimum


@pytest.mark.parametrize("context", [None, 128, 4096])
def test_vram_regions_are_disjoint_and_within_the_budget(mixture, context):
    minimum = find_min_vram(mixture, context)
    for spare in [0, *np.random.default_rng(0).integers(0, 1600 * MIB, 12).tolist()]:
        gpu = make_gpu(minimum + spare)
        layout, _ = plan_vram(mixture, gpu, 4096 * MIB, context)
        assert layout.arena_bytes + estimate_driver_bytes(gpu) <= gpu.vram_bytes
        kv_bytes = mixture.compute_kv_bytes(layout.page_count)
        regions = [(0, sum(layout.buffers)), (layout.arena_bytes - kv_bytes, kv_bytes)]
        regions += [(offset, extent.nbytes) for extent, offset in layout.extent_offsets]
        for size, offsets in layout.expert_slot_offsets.items():
            assert MIN_EXPERT_SLOTS <= len(offsets) <= mixture.expert_counts[size]
            assert len(offsets) == MIN_EXPERT_SLOTS or layout.has_all_dense
            regions += [(offset, size) for offset in offsets]
        starts, sizes = np.array(sorted(regions)).T
        assert (starts[1:] >= (starts + sizes)[:-1]).all()
        assert not (starts[:-1] % 512).any()
        assert bool(layout.buffers.uploads) != layout.has_all_dense


def test_default_context_leaves_most_vram_to_the_experts(mixture):
    layout, _ = plan_vram(mixture, make_gpu(1024 * MIB), 4096 * MIB, None)
    assert layout.context == 4096
    assert layout.weight_capacity > 4 * mixture.compute_kv_bytes(layout.page_count)


def test_default_context_takes_only_what_resident_weights_leave(mixture):
    layout, _ = plan_vram(mixture, make_gpu(2048 * MIB), 4096 * MIB, None)
    assert layout.has_all_weights
    assert layout.context > 8192


def test_weights_in_vram_take_no_ram(mixture):
    layout, remaining = plan_vram(mixture, make_gpu(4096 * MIB), 4096 * MIB, 4096)
    ram = plan_ram(remaining, 4096 * MIB, layout.context)
    assert ram.arena_bytes < 32 * MIB
    assert ram.arena_bytes + remaining.runtime_bytes < 600 * MIB


def test_buffers_shrink_to_the_smallest_reported_ram_budget(store):
    model, hardware = StoredModel.open(store("granitemoe")), make_hardware()
    with pytest.raises(BudgetError) as error:
        make_plan(model, replace(OPTIONS, budget=MIB, device="cuda"), hardware)
    small = make_plan(model, replace(OPTIONS, budget=error.value.minimum), hardware)
    assert small.vram.buffers.workspace < make_plan(model, OPTIONS, hardware).vram.buffers.workspace


@pytest.mark.parametrize("budget_mib", [500, 1000, 1500, 8000])
def test_unified_memory_is_one_budget_with_one_copy(mixture, budget_mib):
    gpu = replace(make_gpu(1 << 40), is_integrated=True)
    layout, remaining = plan_vram(mixture, gpu, budget_mib * MIB, None)
    ram = plan_ram(remaining, layout.ram_budget, layout.context)
    ram_bytes = ram.arena_bytes + remaining.compute_heap_bytes(layout.context)
    assert layout.arena_bytes + estimate_driver_bytes(gpu) + ram_bytes <= budget_mib * MIB
    assert ram.arena_bytes < max(layout.arena_bytes // 6, 16 * MIB)
    assert layout.has_all_weights == (budget_mib == 8000)


def test_unified_memory_reports_its_minimum(store):
    gpu = replace(make_gpu(1 << 40), is_integrated=True)
    model, hardware = StoredModel.open(store("granitemoe")), replace(CPU_ONLY, gpu=gpu)
    with pytest.raises(BudgetError, match="unified memory") as error:
        make_plan(model, replace(OPTIONS, budget=MIB, device="cuda"), hardware)
    assert make_plan(model, replace(OPTIONS, budget=error.value.minimum), hardware).vram


@pytest.mark.parametrize("vram_mib", [96, 4096])
def test_long_prompt_takes_one_layer_major_pass(store, vram_mib):
    model = StoredModel.open(store("granitemoe"))
    plan = make_plan(model, OPTIONS, replace(CPU_ONLY, gpu=Gpu("", vram_mib * MIB, CAPABILITIES)))
    plan = replace(plan, vram=replace(plan.vram, has_all_experts=vram_mib == 4096))
    architecture, nbytes = plan.architecture, plan.vram.buffers.workspace
    shape = plan_layer_major_pass(plan, architecture, 1024, 0, nbytes)
    assert (shape.token_count, shape.slot_bytes) == (1024, 0)
    assert (shape.batch_token_count > MAX_PASS_TOKENS) == (vram_mib == 4096)
    assert Workspace(architecture, shape.batch_token_count, 1, 0, 1024).nbytes <= nbytes
