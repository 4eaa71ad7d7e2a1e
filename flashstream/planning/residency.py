"""The fractions of a model's streamable weights that a plan holds in VRAM and in RAM."""

from collections.abc import Sequence
from typing import NamedTuple

from flashstream.planning.extents import Extent, sum_table_bytes
from flashstream.planning.plan import Plan
from flashstream.store.layouts import Table
from flashstream.store.roles import TableRole


class Residency(NamedTuple):
    """A fraction of each kind of weight, which is 1 if the model has none of that kind."""

    attention: float  # every dense table but the FFNs, so also the head and shared experts
    ffn: float  # dense FFNs that are used in full
    neurons: float  # dense FFNs whose neurons are selected
    experts: float


def _divide(nbytes: float, total_bytes: float) -> float:
    return min(nbytes / total_bytes, 1) if total_bytes else 1.0


def _compute_dense_fractions(tables: Sequence[Table], extents: list[Extent]) -> list[float]:
    fractions = []
    for is_ffn in (False, True):
        group = {t.key: t for t in tables if (t.role is TableRole.FFN) == is_ffn}
        nbytes = sum(extent.nbytes for extent in extents if extent.table.key in group)
        fractions.append(_divide(nbytes, sum_table_bytes(group.values())))
    return fractions


def compute_residency(plan: Plan, with_ram: bool = True, top: int | None = None) -> Residency:
    """Count what VRAM holds, and `with_ram` also what the RAM arena holds below offset `top`."""
    requirements, vram, ram = plan.requirements, plan.vram, plan.ram
    extents: list[Extent] = []
    neuron_bytes = expert_bytes = 0
    if vram:
        extents += [extent for extent, _ in vram.extent_offsets]
        for table, *_ in requirements.windows:
            neuron_bytes += len(vram.neurons[table.key][0]) * table.chunk_bytes
        expert_bytes += sum(size * len(slots) for size, slots in vram.expert_slot_offsets.items())
    if with_ram:
        top = ram.arena_bytes if top is None else top
        blocks = (block for blocks in ram.blocks.values() for block in blocks)
        extents += [extent for extent, offset in blocks if offset + extent.nbytes <= top]
        for table, *_ in requirements.windows:
            ends = ram.window_slot_offsets[table.key] + table.chunk_bytes
            neuron_bytes += int((ends <= top).sum()) * table.chunk_bytes
        expert_bytes += sum(size * count for size, count in ram.count_slots_below(top).items())
    attention, ffn = _compute_dense_fractions(requirements.dense_tables, extents)
    neurons = _divide(neuron_bytes, sum(window.table.nbytes for window in requirements.windows))
    experts = _divide(expert_bytes, sum_table_bytes(requirements.expert_tables))
    return Residency(attention, ffn, neurons, experts)
