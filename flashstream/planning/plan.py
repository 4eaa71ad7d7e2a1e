"""The planner's result."""

from collections.abc import Mapping
from dataclasses import dataclass

from flashstream.architecture import Architecture
from flashstream.planning.expert_skipping import SkipRule
from flashstream.planning.kv_layout import KvLayout
from flashstream.planning.neuron_selection import NeuronChoices
from flashstream.planning.options import PlanOptions
from flashstream.planning.ram import RamLayout
from flashstream.planning.requirements import MemoryRequirements
from flashstream.planning.vram import VramLayout
from flashstream.store.layouts import Table
from flashstream.systems.hardware import Gpu


@dataclass(frozen=True)
class SkippingPlan:
    """The neurons and experts that a run may skip."""

    description: str  # for users
    neurons: NeuronChoices
    min_prefetch_precision: float  # below which prefetching predicted neurons costs time
    experts: Mapping[int, SkipRule]  # by layer
    expert_tolerance: float


@dataclass(frozen=True)
class Plan:
    """Every decision about a run. Addresses are offsets in a tier's arena."""

    options: PlanOptions
    architecture: Architecture  # includes the MTP layer only if that is the drafter
    gpu: Gpu | None
    gpu_rejection_reason: str  # why an available GPU is not used
    draft: Architecture | None
    skipping: SkippingPlan
    needs_disk_profile: bool  # with one, the planner could select neurons

    context: int
    kv_layout: KvLayout  # its pools are at the top of the device's memory
    page_count: int  # the maximum per pool
    state_count: int

    requirements: MemoryRequirements  # those that VRAM leaves to RAM
    ram: RamLayout
    vram: VramLayout | None
    gates: tuple[tuple[Table, Table, int], ...]  # an FFN, its gate's copy, and the copy's offset
    cached_expert_fraction: float
    copies_routers: bool  # 8-bit copies of the routers predict experts several layers ahead

    @property
    def drafting(self) -> str:
        """The source of draft tokens, for users."""
        if self.draft or self.architecture.mtp_layer:
            return "model" if self.draft else "multi-token prediction"
        return "n-grams" if self.options.draft else "off"
