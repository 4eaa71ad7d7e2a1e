"""Plan a layer-major prefill, which reads each layer's weights only once for a long prompt.

The pass keeps the hidden state of all its tokens, and each layer runs them in batches. The layer's
weights must stay in memory from the first batch to the last, in temporary slots if necessary.
"""

from collections import Counter
from dataclasses import dataclass

from flashstream.architecture import Architecture
from flashstream.planning.plan import Plan
from flashstream.planning.workspace import (
    MAX_GPU_BATCH_TOKENS,
    MAX_GPU_PASS_TOKENS,
    Workspace,
    compute_carried_bytes,
    compute_max_tokens,
)
from flashstream.store.layouts import PAGE

MIN_BATCH_TOKENS = 32  # smaller batches would cost more computation than they save in reads


@dataclass(frozen=True)
class PassShape:
    token_count: int
    batch_token_count: int
    slot_bytes: int = 0  # of temporary slots, allocated beside the workspace
    prefetch_slot_count: int = 0  # of those slots, for the next layer's dense blocks


def _count_layer_blocks(plan: Plan) -> tuple[int, int]:
    """Return the maximum per layer of dense blocks, and of dense blocks and experts together."""
    dense, experts = Counter[int | None](), Counter[int | None]()
    for key, blocks in plan.ram.blocks.items():
        dense[key.layer] += len(blocks) * (key.layer is not None)
    for table in plan.requirements.expert_tables:
        experts[table.layer] += table.chunk_count
    return max(dense.values()), max((dense + experts).values())


def _has_slots(plan: Plan, ceiling: int) -> bool:
    """Return whether the cache below `ceiling` holds two layers without temporary slots."""
    ram, expert_counts = plan.ram, plan.requirements.expert_counts.items()
    if ram.count_resident_dense_bytes(ceiling) < ram.count_resident_dense_bytes(ram.weights_end):
        return False
    slot_counts = ram.count_slots_below(ceiling)
    per_layer = max((table.chunk_count for table in plan.requirements.expert_tables), default=0)
    return all(slot_counts[size] >= min(2 * per_layer, count) for size, count in expert_counts)


def _plan_gpu_pass(
    plan: Plan, model: Architecture, token_count: int, available_bytes: int
) -> PassShape | None:
    """Tensor cores gain from larger batches even if no weights move, as experts get more rows."""
    assert plan.vram
    default_tokens = compute_max_tokens(model, 1, available_bytes)
    token_bytes = compute_carried_bytes(model)
    pass_tokens = min(token_count, MAX_GPU_PASS_TOKENS, available_bytes // 2 // token_bytes)
    limit = None if plan.kv_layout.ring else MAX_GPU_BATCH_TOKENS  # a ring holds a default batch
    batch_tokens = compute_max_tokens(model, 1, available_bytes - pass_tokens * token_bytes, limit)
    if pass_tokens <= default_tokens or batch_tokens < min(MIN_BATCH_TOKENS, default_tokens // 2):
        return None
    if plan.vram.has_all_weights and batch_tokens <= default_tokens:
        return None
    # Dense blocks from the disk must stay in RAM from the first batch to the last.
    ram, dense_bytes = plan.ram, plan.ram.count_resident_dense_bytes
    if dense_bytes(ram.arena_bytes) < dense_bytes(ram.weights_end):
        pass_tokens = min(pass_tokens, batch_tokens)
    return PassShape(pass_tokens, batch_tokens) if pass_tokens > default_tokens else None


def plan_layer_major_pass(
    plan: Plan, model: Architecture, token_count: int, top: int, available_bytes: int
) -> PassShape | None:
    """Plan a pass for as many of `token_count` tokens as fit in `available_bytes` below `top`.

    Return None if it would gain nothing, as when all weights are resident or neurons are selected.
    """
    if plan.requirements.windows:
        return None
    if plan.vram:
        return _plan_gpu_pass(plan, model, token_count, available_bytes)
    default_tokens = compute_max_tokens(model, 1, available_bytes)
    is_resident = plan.ram.weights_end + Workspace(model, default_tokens, 1).nbytes <= top
    if token_count <= default_tokens or is_resident:
        return None
    token_bytes, slot_bytes = compute_carried_bytes(model), plan.ram.slot_bytes
    dense_count, block_count = _count_layer_blocks(plan)
    for slot_count in (0, block_count):  # temporary slots: first none, and then a whole layer's
        free_bytes = available_bytes - slot_count * slot_bytes - PAGE  # slots are page-aligned
        pass_tokens = min(token_count, free_bytes // 2 // token_bytes)
        batch_tokens = compute_max_tokens(model, 1, free_bytes - pass_tokens * token_bytes)
        workspace_bytes = Workspace(model, batch_tokens, 1, carried_count=pass_tokens).nbytes
        if pass_tokens <= default_tokens or batch_tokens < MIN_BATCH_TOKENS:
            return None
        if not slot_count and _has_slots(plan, top - workspace_bytes):
            return PassShape(pass_tokens, batch_tokens)
    extra_count = min(block_count, (free_bytes - workspace_bytes) // slot_bytes)
    nbytes = (block_count + extra_count) * slot_bytes + PAGE
    return PassShape(pass_tokens, batch_tokens, nbytes, min(extra_count, dense_count))
