"""The planner. It decides in this order: the device, drafting, what to skip, and offsets."""

from bisect import bisect_left
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace

from flashstream.architecture import RoutedFfn
from flashstream.errors import BudgetError, ContextError, UnsupportedError
from flashstream.planning import expert_prediction, neuron_selection, ram
from flashstream.planning.expert_skipping import choose_tolerance
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.neuron_selection import NeuronChoices, PredictorSpec, TransferRates
from flashstream.planning.operations import find_required_operations
from flashstream.planning.options import DEFAULT_MAX_KL, PlanOptions
from flashstream.planning.plan import Plan, SkippingPlan
from flashstream.planning.ram import RamLayout, compute_weight_capacity
from flashstream.planning.requirements import (
    SNAPSHOT_COUNT,
    MemoryRequirements,
    compute_requirements,
    estimate_selection_bytes,
    plan_staging,
)
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.vram import VramLayout, plan_vram
from flashstream.store.layouts import GATE, round_up
from flashstream.store.manifest import DRAFT
from flashstream.store.roles import TableRole
from flashstream.systems.hardware import Capabilities, Hardware, estimate_ram_bytes_per_s
from flashstream.utils.sizes import MIB

TYPICAL_CONTEXT = 256  # tokens assumed in the KV cache when memory is divided among weights
FAST_DISK_BYTES_PER_S = 2e9
MAX_ROUTER_COPY_FRACTION = 1 / 16  # of the memory for weights

_Tiers = tuple[VramLayout | None, MemoryRequirements, RamLayout]  # VRAM, what it leaves, and RAM


def _find_unsupported_reason(model: StoredModel, kv_bits: int, backend: Capabilities) -> str | None:
    models = [model.architecture, *filter(None, [model.draft_architecture])]
    ffns = [f.expert if isinstance(f, RoutedFfn) else f for m in models for f in m.distinct_ffns]
    tables = [entry.table for entry in model.entries.values()]
    matrices = (matrix for table in tables for matrix in table.matrices.values())
    encodings = {matrix.encoding for matrix in matrices if matrix.descriptor.has_weights}
    missing: dict[str, Set[str]] = {
        "the encoding ": encodings - backend.encodings,
        "": find_required_operations(*models) - backend.operations,
        "the activation ": {ffn.activation for ffn in ffns} - backend.activations,
    }
    for prefix, names in missing.items():
        if names:
            return f"it has no kernel for {prefix}{min(names)}"
    if not backend.supports_mixed_gate_up and any(GATE in table.matrices for table in tables):
        return "it has no kernel for gate and up rows of different encodings"
    if kv_bits not in backend.kv_bits:
        return f"its KV cache has {max(backend.kv_bits)} bits, and --kv-bits asks for {kv_bits}"
    return None


@dataclass(frozen=True)
class _Planner:
    """A candidate configuration. Each `_try_*` method returns an extended one if that fits."""

    model: StoredModel
    options: PlanOptions
    hardware: Hardware
    requirements: MemoryRequirements
    has_draft_model: bool = False
    copies_routers: bool = False

    def _plan_vram(self, context: int | None) -> tuple[VramLayout | None, MemoryRequirements]:
        if not (gpu := self.hardware.gpu):
            return None, self.requirements
        return plan_vram(self.requirements, gpu, self.options.budget, context)

    def _get_ram_budget(self, vram: VramLayout | None) -> int:
        return vram.ram_budget if vram else self.options.budget

    def _plan_tiers(self, context: int | None, margin_bytes: int = 0) -> _Tiers:
        """Fill VRAM first, and then the RAM budget less `margin_bytes`."""
        vram, remaining = self._plan_vram(context)
        budget = self._get_ram_budget(vram) - margin_bytes
        return vram, remaining, ram.plan_ram(remaining, budget, vram.context if vram else context)

    def _can_fit(self, context: int | None, margin_bytes: int = 0) -> bool:
        with suppress(BudgetError):
            return bool(self._plan_tiers(context, margin_bytes))
        return False

    def _can_draft(self, drafter_bytes: int) -> bool:
        """Require half of `drafter_bytes` to spare, for prefetching and for verifying a tree."""
        context = self.options.context or min(TYPICAL_CONTEXT, self.requirements.max_context)
        return self._can_fit(context, drafter_bytes // 2)

    def _compute_weight_capacity(self) -> int:
        """Return the bytes for streamable weights in all tiers, beside a typical KV cache."""
        context = min(self.options.context or TYPICAL_CONTEXT, TYPICAL_CONTEXT)
        vram, remaining = self._plan_vram(self.options.context)
        ram_bytes = compute_weight_capacity(remaining, self._get_ram_budget(vram), context)
        return ram_bytes + (vram.weight_capacity if vram else 0)

    def _try_add_drafter(self) -> "_Planner":
        """Add the store's draft model, or else its own multi-token prediction layer."""
        model, options = self.model, self.options
        if options.draft and model.draft_architecture:
            requirements = self.requirements.add_draft_model(model, options)
            planner = replace(self, requirements=requirements, has_draft_model=True)
            return planner if planner._can_draft(model.parts[DRAFT].nbytes) else self
        if options.draft and model.has_mtp:
            planner = _create_planner(replace(model, uses_mtp=True), options, self.hardware)
            return planner if planner._can_draft(planner.requirements.resident_bytes) else self
        return self

    def _try_add_rings(self) -> "_Planner":
        """Add sliding-window rings for more sequences and snapshots, in a third of the memory."""
        layout, gpu = self.requirements.kv_layout, self.hardware.gpu
        if not layout.ring:
            return self
        ring_bytes = layout.ring.nbytes * layout.ring.ring_page_count
        max_count = (gpu.vram_bytes if gpu else self.options.budget) // 3 // ring_bytes
        for count in range(min(self.options.sequences + SNAPSHOT_COUNT, max_count), 1, -1):
            requirements = replace(self.requirements, kv_layout=replace(layout, ring_count=count))
            if (planner := replace(self, requirements=requirements))._can_fit(self.options.context):
                return planner
        return self

    def _can_select_neurons(self) -> bool:
        level = self.model.find_calibration_level(self.options.max_kl)
        if not (self.model.predicts_neurons and (level or self.model.architecture.has_exact_zeros)):
            return False
        return sum_table_bytes(self.requirements.dense_tables) > self._compute_weight_capacity()

    def _list_predictors(self, layer: int) -> list[PredictorSpec]:
        """Return the predictors of `layer` that are within `max_kl`."""
        model, statistics = self.model, self.model.read_statistics(layer)
        level = model.find_calibration_level(self.options.max_kl)
        indices = [level["rungs"][layer]] if level and level["rungs"][layer] is not None else []
        indices += [None] * model.architecture.has_exact_zeros
        return [model.get_predictor(layer, statistics, index) for index in indices]

    def _choose_sparse_layers(self) -> NeuronChoices:
        """Return the layers in which selecting neurons is faster than streaming the FFN."""
        if self.options.neuron_choices is not None:
            return self.options.neuron_choices
        if not (self.hardware.disk and self._can_select_neurons()):
            return {}
        ffns, nbytes = [*self.model.ffn_tables.values()], self._compute_weight_capacity()
        staging_bytes = plan_staging(ffns[:1], nbytes).nbytes
        other_tables = (t for t in self.requirements.dense_tables if t.role is not TableRole.FFN)
        return neuron_selection.choose_sparse_layers(
            ffns,
            predictors=[self._list_predictors(layer) for layer in self.model.ffn_tables],
            other_bytes=sum_table_bytes(other_tables),
            available_bytes=nbytes - staging_bytes - estimate_selection_bytes(self.model, nbytes),
            rates=TransferRates(self.hardware.disk, estimate_ram_bytes_per_s(self.options.threads)),
        )

    def _try_add_windows(self) -> tuple["_Planner", NeuronChoices]:
        if (choices := self._choose_sparse_layers()) and (disk := self.hardware.disk):
            capacity = self._compute_weight_capacity()
            requirements = self.requirements.add_neuron_windows(self.model, choices, disk, capacity)
            planner = replace(self, requirements=requirements)
            if self.options.neuron_choices is not None or planner._can_fit(self.options.context):
                return planner, choices
        return self, {}

    def _compute_cached_fraction(self) -> float:
        if not (expert_bytes := sum_table_bytes(self.requirements.expert_tables)):
            return 0.0
        nbytes = self._compute_weight_capacity() - sum_table_bytes(self.requirements.dense_tables)
        return min(max(nbytes, 0) / expert_bytes, 1)

    def _try_add_router_copies(self) -> "_Planner":
        """Add copies of the routers if the CPU streams experts, and they displace few of them."""
        model = self.model.architecture
        if self.hardware.gpu or not expert_prediction.can_copy_routers(model):
            return self
        nbytes = expert_prediction.estimate_router_copy_bytes(model)
        is_small = nbytes <= MAX_ROUTER_COPY_FRACTION * self._compute_weight_capacity()
        if not (is_small and self._compute_cached_fraction() < 1):
            return self
        planner = replace(
            self, requirements=self.requirements.add_overhead(nbytes), copies_routers=True
        )
        return planner if planner._can_fit(self.options.context) else self

    def _describe_skipping(self, choices: NeuronChoices, tolerance: float) -> str:
        if tolerance:
            return f"favouring cached experts, for a KL of at most {self.options.max_kl:.2g}"
        layer_count = sum(not choice.predictor.is_exact for choice in choices.values())
        if layer_count and (level := self.model.find_calibration_level(self.options.max_kl)):
            return (
                f"predicting neurons in {layer_count} of {len(self.model.architecture.layers)} "
                f"layers, at a measured KL of at most {level['kl_bound']:.2g}"
            )
        return "exact, reading only neurons that fire" if choices else "exact"

    def _plan_skipping(self, choices: NeuronChoices, cached_fraction: float) -> SkippingPlan:
        """Experts stay exact unless `max_kl` is above its default."""
        model, max_kl, disk = self.model, self.options.max_kl, self.hardware.disk
        routed_layers, tolerance = model.architecture.routed_ffns, 0.0
        if routed_layers and model.predictors and max_kl > DEFAULT_MAX_KL:
            tolerance = choose_tolerance(model.predictors.info["leeways"], cached_fraction, max_kl)
        rules = model.read_contributions().compute_skip_rules(tolerance) if tolerance else []
        # A correct prefetch overlaps a read with computation, and a wrong one wastes a read.
        is_fast_disk = disk and disk.bytes_per_s > FAST_DISK_BYTES_PER_S
        return SkippingPlan(
            description=self._describe_skipping(choices, tolerance),
            neurons=choices,
            min_prefetch_precision=0.6 if is_fast_disk else 0.95,
            experts=dict(zip(routed_layers, rules, strict=False)),
            expert_tolerance=tolerance,
        )

    def create_plan(self, gpu_rejection_reason: str = "") -> Plan:
        options, gpu = self.options, self.hardware.gpu
        capabilities = gpu.capabilities if gpu else self.hardware.cpu
        planner = self._try_add_drafter()
        if reason := _find_unsupported_reason(planner.model, options.kv_bits, capabilities):
            raise UnsupportedError(reason if gpu else f"the CPU cannot run this store: {reason}")
        tiers = self._plan_tiers(options.context)  # a BudgetError names the minimum with no extras
        planner, choices = planner._try_add_windows()
        if (planner := planner._try_add_rings()._try_add_router_copies()) is not self:
            tiers = planner._plan_tiers(options.context)
        vram, ram_requirements, ram_layout = tiers
        requirements, fastest = planner.requirements, vram or ram_layout
        cached_fraction, offsets = planner._compute_cached_fraction(), fastest.resident_offsets
        return Plan(
            options=options,
            architecture=planner.model.architecture,
            gpu=gpu,
            gpu_rejection_reason=gpu_rejection_reason,
            draft=self.model.draft_architecture if planner.has_draft_model else None,
            skipping=planner._plan_skipping(choices, cached_fraction),
            needs_disk_profile=not self.hardware.disk and planner._can_select_neurons(),
            context=ram_layout.context,
            kv_layout=requirements.kv_layout,
            page_count=fastest.page_count,
            state_count=requirements.state_count,
            requirements=ram_requirements,
            ram=ram_layout,
            vram=vram,
            gates=tuple((ffn, gate, offsets[gate.key]) for ffn, gate in requirements.gates),
            cached_expert_fraction=cached_fraction,
            copies_routers=planner.copies_routers,
        )


def _create_planner(model: StoredModel, options: PlanOptions, hardware: Hardware) -> _Planner:
    return _Planner(model, options, hardware, compute_requirements(model, options, hardware))


def make_plan(model: StoredModel, options: PlanOptions, hardware: Hardware) -> Plan:
    """Plan for the GPU of `hardware` if `model` runs there within both budgets, or else the CPU."""
    reason = ""
    if hardware.gpu and options.device != "cpu":
        try:
            return _create_planner(model, options, hardware).create_plan()
        except (BudgetError, UnsupportedError) as error:
            if options.device == "cuda":
                raise
            reason = str(error)
    return _create_planner(model, options, replace(hardware, gpu=None)).create_plan(reason)


def compute_min_budget(model: StoredModel, options: PlanOptions, hardware: Hardware) -> int:
    """Return the smallest budget that `make_plan` accepts on the CPU. Ignore `options.budget`."""
    requirements = compute_requirements(model, options, hardware)
    context = ram.get_min_context(requirements, options.context)
    return round_up(ram.compute_min_ram(requirements, context), MIB)


def compute_min_gpu_budget(model: StoredModel, options: PlanOptions, hardware: Hardware) -> int:
    """Return the smallest budget in which the GPU is used. It must be used in `options.budget`."""

    def uses_gpu(mib: int) -> bool:
        try:
            make_plan(model, replace(options, budget=mib * MIB, device="cuda"), hardware)
        except (BudgetError, ContextError):
            return False
        return True

    return bisect_left(range(options.budget // MIB + 1), True, key=uses_gpu) * MIB
