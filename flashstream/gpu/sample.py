"""A sample of a store: a few of its layers, planned with the same fractions in each tier.

It launches the kernels of the full model on the real weights, and loads in a fraction of the time.
The other layers stay as empty ones, so that every layer keeps its index.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from flashstream.architecture import Architecture, Attention, Layer
from flashstream.architecture.serialization import serialize_architecture
from flashstream.assembly import CPU_ONLY
from flashstream.errors import BudgetError
from flashstream.planning.options import CallerOverhead, PlanOptions
from flashstream.planning.plan import Plan
from flashstream.planning.planner import make_plan
from flashstream.planning.requirements import COMPILER_BYTES
from flashstream.planning.residency import compute_residency
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.workspace import compute_max_tokens
from flashstream.store.manifest import PREDICTORS, WEIGHTS, StorePart, compute_digest
from flashstream.store.roles import TableRole
from flashstream.systems.hardware import DiskProfile, Gpu
from flashstream.utils.sizes import MIB

MIN_LAYER_COUNT = 4
MIN_LAYER_BYTES = 512 * MIB  # in total, so that no CPU holds them in its caches
MAX_CONTEXT, MAX_PASS_TOKENS = 256, 64
BUDGET_STEP_COUNT = 128  # within the size of the sample's weights
_ANY_DISK = DiskProfile(1e9, 1e-5)  # it only decides which neurons share a read


def _list_source_layers(model: Architecture, index: int) -> list[int]:
    """Return the layers whose keys and values, or whose indexer's selection, `index` reuses."""
    mixer = model.layers[index].mixer
    if isinstance(mixer, Attention) and mixer.kv_layer is not None:
        return [mixer.kv_layer]
    if not getattr(mixer, "reuses_selection", False):
        return []
    earlier = [layer.mixer for layer in model.layers[:index]]
    return [max(n for n, other in enumerate(earlier) if getattr(other, "active_indexer", None))]


def select_layers(stored: StoredModel) -> list[int]:
    """Return the first layers, and each later one that adds a kind of layer or an encoding."""
    model, layer_bytes = stored.architecture, Counter[int | None]()
    features = defaultdict[int | None, set[object]](set)
    for table in (entry.table for entry in stored.weights.entries.values()):
        layer_bytes[table.layer] += table.nbytes
        features[table.layer] |= {(table.role, n, m.encoding) for n, m in table.matrices.items()}
    selected, seen = set(model.hashed_layers), set[object]()  # which share one table
    for index, layer in enumerate(model.layers):
        is_too_small = sum(layer_bytes[n] for n in selected) < MIN_LAYER_BYTES
        if index < MIN_LAYER_COUNT or is_too_small or not features[index] | {layer} <= seen:
            selected |= {index, *_list_source_layers(model, index)}
            seen |= features[index] | {layer}
    return sorted(selected)


def _keep_layers(part: StorePart, layers: list[int], **info: object) -> StorePart:
    entries = {
        name: entry
        for name, entry in part.entries.items()
        if entry.table.layer in (None, *layers) and entry.table.role is not TableRole.TOKENIZER
    }
    content_hash = compute_digest([part.content_hash, layers])
    return replace(part, info=part.info | info, entries=entries, content_hash=content_hash)


class Sample(NamedTuple):
    stored: StoredModel
    layers: list[int]

    @classmethod
    def from_store(cls, stored: StoredModel) -> "Sample":
        model, indices = stored.architecture, select_layers(stored)
        layers = (x if n in indices else Layer(None, None) for n, x in enumerate(model.layers))
        fields = serialize_architecture(replace(model, layers=tuple(layers), mtp_layer=None))
        parts = {WEIGHTS: (weights := _keep_layers(stored.weights, indices, model=fields))}
        if stored.predictors:
            parts[PREDICTORS] = _keep_layers(
                stored.predictors, indices, weights=weights.content_hash
            )
        return cls(StoredModel(stored.root, parts, saves_usage=False), indices)

    def _make_options(self, full: Plan) -> PlanOptions:
        """Pad the budget and the overhead alike, or the minimum budget would enlarge the cache."""
        choices = {n: choice for n, choice in full.skipping.neurons.items() if n in self.layers}
        options = PlanOptions(
            budget=full.options.budget + COMPILER_BYTES,
            overhead=CallerOverhead(COMPILER_BYTES),
            threads=full.options.threads,
            context=min(MAX_CONTEXT, full.context),
            max_kl=0,  # or routing would depend on what is cached
            draft=False,
            kv_bits=full.options.kv_bits,
            device="cuda" if full.vram else "cpu",
            neuron_choices=choices,
        )
        if not full.vram:
            return options
        nbytes = full.vram.buffers.workspace
        count = compute_max_tokens(full.architecture, MAX_PASS_TOKENS, nbytes, MAX_PASS_TOKENS)
        return replace(options, min_pass_tokens=count, min_pass_outputs=count)

    def _make_plan(self, options: PlanOptions, gpu: Gpu | None) -> Plan:
        return make_plan(self.stored, options, replace(CPU_ONLY, gpu=gpu, disk=_ANY_DISK))

    def _find_budget(
        self, plan_budget: Callable[[int], Plan], max_budget: int, target: float, with_ram: bool
    ) -> int:
        """Return the least budget whose fractions sum to `target`, or else `max_budget`."""

        def is_sufficient(budget: int) -> bool:
            try:
                return sum(compute_residency(plan_budget(budget), with_ram)) >= target
            except BudgetError:
                return False

        budgets = range(0, max_budget, max(self.stored.weights.nbytes // BUDGET_STEP_COUNT, 1))
        index = bisect_left(budgets, True, key=is_sufficient)
        return budgets[index] if index < len(budgets) else max_budget

    def plan_like(self, full: Plan, cache_scale: float = 1.0) -> Plan:
        """Plan for the device of the `full` model's plan, within its budgets.

        Each fraction that `full` caches, unless it is 1, is multiplied by `cache_scale`.
        """
        vram_target, total_target = (
            sum(f if f == 1 else f * cache_scale for f in compute_residency(full, with_ram))
            for with_ram in (False, True)
        )
        options, gpu = self._make_options(full), full.gpu
        if gpu and gpu.is_integrated:
            gpu = replace(gpu, vram_bytes=gpu.vram_bytes + COMPILER_BYTES)
        if gpu and full.vram and not full.vram.has_all_weights:

            def plan_vram(nbytes: int, gpu: Gpu = gpu) -> Plan:
                return self._make_plan(options, replace(gpu, vram_bytes=nbytes))

            vram_bytes = self._find_budget(plan_vram, gpu.vram_bytes, vram_target, with_ram=False)
            gpu = replace(gpu, vram_bytes=vram_bytes)
        if gpu and gpu.is_integrated:
            return self._make_plan(options, gpu)

        def plan_ram(nbytes: int) -> Plan:
            return self._make_plan(replace(options, budget=nbytes), gpu)

        return plan_ram(self._find_budget(plan_ram, options.budget, total_target, with_ram=True))

    def plan_reference(self, full: Plan) -> Plan:
        """Plan for the CPU to select neurons as `full` does on the GPU, in little memory."""
        options = replace(self._make_options(full), device="cpu")
        try:
            return self._make_plan(
                replace(options, budget=options.budget - full.options.budget // 2), None
            )
        except BudgetError as error:
            return self._make_plan(replace(options, budget=error.minimum), None)
