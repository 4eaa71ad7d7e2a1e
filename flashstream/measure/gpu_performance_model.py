"""Estimate a GPU plan's speed from the rates of VRAM, PCIe, the CPU's kernels and the disk."""

from flashstream.measure.performance_model import (
    DECODE_SERIAL_FRACTION,
    PREFILL_SERIAL_FRACTION,
    WASTED_PREFETCH_FRACTION,
    HardwareRates,
    count_prefill_products,
    estimate_matmul_s,
    list_active_fractions,
    overlap_times,
)
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.layer_major import plan_layer_major_pass
from flashstream.planning.miss_rates import estimate_miss_rate
from flashstream.planning.plan import Plan
from flashstream.planning.planner import TYPICAL_CONTEXT
from flashstream.planning.residency import Residency, compute_residency
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.workspace import compute_max_tokens
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import Table, ceil_div
from flashstream.store.roles import TableRole

TOKEN_OVERHEAD_S = 3e-4  # Python's part of a pass
LAYER_LATENCY_S = 5e-5  # of a layer's kernels, beyond the time to read their weights
BANDWIDTH_EFFICIENCY = 0.75  # of the decode kernels, over the peak
ROUND_TRIP_S = 1e-4  # for each layer whose experts or neurons the host must look up
MISS_OVERHEAD_S = 2.5e-4  # disk idle time around a layer's reads
PRODUCTS_PER_MULTIPROCESSOR_S = 2.5e11  # multiply-accumulates in prefill


class GpuPerformanceModel:
    def __init__(self, stored: StoredModel, plan: Plan, rates: HardwareRates) -> None:
        assert plan.vram and rates.gpu
        self._stored, self._plan, self._rates, self._gpu_rates = stored, plan, rates, rates.gpu
        self._in_vram = compute_residency(plan, with_ram=False)
        self._in_memory = compute_residency(plan)
        self._routers = [ffn.router for ffn in stored.architecture.routed_ffns.values()]
        self.cached_expert_fraction = self._in_memory.experts
        self.vram_miss_rate = self._estimate_miss_rate(self._in_vram)
        self.miss_rate = self._estimate_miss_rate(self._in_memory)
        neurons = plan.skipping.neurons
        self._active = [  # without selected neurons, for which the planner has estimates
            (table, fraction)
            for table, fraction in list_active_fractions(stored)
            if table.role is not TableRole.FFN or table.layer not in neurons
        ]

    def _estimate_miss_rate(self, residency: Residency) -> float:
        if not self._routers:
            return 0.0
        measured = self._stored.measured_miss_rate
        return estimate_miss_rate(self._routers[0], residency.experts, measured)

    def _list_missing(self, residency: Residency, miss_rate: float) -> list[tuple[Table, float]]:
        """List the fraction of each table that a token uses and that `residency` lacks."""
        missing = {TableRole.EXPERTS: miss_rate, TableRole.FFN: 1 - residency.ffn}
        streamable = {table.key for table in self._plan.requirements.streamable_tables}
        return [
            (table, fraction * missing.get(table.role, 1 - residency.attention))
            for table, fraction in self._active
            if table.key in streamable
        ]

    def _sum_missing_bytes(self, residency: Residency) -> float:
        """Return the size of the streamable weights that `residency` lacks."""
        required = self._plan.requirements
        nbytes = sum(window.table.nbytes for window in required.windows) * (1 - residency.neurons)
        nbytes += sum_table_bytes(required.expert_tables) * (1 - residency.experts)
        for table in required.dense_tables:
            fraction = residency.ffn if table.role is TableRole.FFN else residency.attention
            nbytes += sum_table_bytes([table]) * (1 - fraction)
        return nbytes

    def count_tier_bytes(self) -> tuple[int, int, int]:
        """Return the size of the weights in VRAM, in RAM, and only on disk."""
        required = self._plan.requirements
        fixed = [t for t in required.uploaded_tables if t not in required.streamable_tables]
        total_bytes = sum_table_bytes([*required.streamable_tables, *fixed])
        outside_vram, on_disk = map(self._sum_missing_bytes, (self._in_vram, self._in_memory))
        return round(total_bytes - outside_vram), round(outside_vram - on_disk), round(on_disk)

    @property
    def read_s(self) -> float:
        """The disk time of a single-token pass."""
        miss_rate = self.miss_rate * (1 + WASTED_PREFETCH_FRACTION)
        nbytes = sum(t.nbytes * f for t, f in self._list_missing(self._in_memory, miss_rate))
        neurons_s = sum(choice.read_s for choice in self._plan.skipping.neurons.values())
        return nbytes / self._rates.disk.bytes_per_s + neurons_s

    def estimate_offload(self) -> tuple[float, float]:
        """Return a token's uploaded bytes, and its time for all the weights outside VRAM.

        The CPU computes as many of the experts and neurons as lets it finish with the link.
        """
        missing = self._list_missing(self._in_vram, self.vram_miss_rate)
        shared = [(t, f) for t, f in missing if t.role in (TableRole.FFN, TableRole.EXPERTS)]
        shared_bytes, total_bytes = (sum(t.nbytes * f for t, f in x) for x in (shared, missing))
        link_rate = self._gpu_rates.link_bytes_per_s
        if shared_bytes and self._plan.options.max_kl:  # an exact run uploads everything
            cpu_s = estimate_matmul_s(self._rates, shared, is_batched=False)
            total_bytes -= shared_bytes / (1 + cpu_s * link_rate / shared_bytes)
        neurons_s = sum(choice.compute_s for choice in self._plan.skipping.neurons.values())
        return total_bytes, total_bytes / link_rate + neurons_s * (1 - self._in_vram.neurons)

    def estimate_decode_tok_s(self) -> float:
        plan, layer_count = self._plan, len(self._stored.architecture.layers)
        page_count = ceil_div(min(TYPICAL_CONTEXT, plan.context), PAGE_TOKENS)
        nbytes = sum(table.nbytes * fraction for table, fraction in self._active)
        nbytes += plan.kv_layout.compute_bytes(page_count) + 2 * plan.kv_layout.state_bytes
        compute_s = nbytes / (BANDWIDTH_EFFICIENCY * self._gpu_rates.vram_bytes_per_s)
        compute_s += TOKEN_OVERHEAD_S + layer_count * LAYER_LATENCY_S
        is_graph = self._in_vram == (1, 1, 1, 1) and not plan.skipping.neurons
        compute_s += 0 if is_graph else layer_count * ROUND_TRIP_S + self.estimate_offload()[1]
        missing_layers = sum(1 - (1 - self.miss_rate) ** router.top_k for router in self._routers)
        read_s = self.read_s + missing_layers * MISS_OVERHEAD_S
        return 1 / overlap_times(read_s, compute_s, DECODE_SERIAL_FRACTION)

    def estimate_prefill_s(self, token_count: int) -> float:
        """Assume a cold cache: loading reads no experts unless they all fit."""
        plan, model, gpu_rates = self._plan, self._stored.architecture, self._gpu_rates
        assert plan.vram
        workspace_bytes = plan.vram.buffers.workspace
        shape = plan_layer_major_pass(plan, model, token_count, 0, workspace_bytes)
        batch_tokens = shape.batch_token_count if shape else 0
        batch_tokens = batch_tokens or compute_max_tokens(model, 1, workspace_bytes)
        pass_count = ceil_div(token_count, shape.token_count if shape else batch_tokens)
        products, attention_products = count_prefill_products(self._stored, token_count)
        rate = PRODUCTS_PER_MULTIPROCESSOR_S * gpu_rates.gpu.multiprocessor_count
        compute_s = token_count * (products + attention_products) / rate
        # Dense weights are uploaded for each batch, and experts for each pass.
        dense_bytes = self._sum_missing_bytes(self._in_vram._replace(experts=1))
        upload_bytes = pass_count * (self._sum_missing_bytes(self._in_vram) - dense_bytes)
        upload_bytes += ceil_div(token_count, batch_tokens) * dense_bytes
        upload_s = upload_bytes / gpu_rates.link_bytes_per_s
        cold = self._in_memory._replace(experts=int(self._in_memory.experts))
        read_s = pass_count * self._sum_missing_bytes(cold) / self._rates.disk.bytes_per_s
        gpu_s = overlap_times(upload_s, compute_s, DECODE_SERIAL_FRACTION)
        return overlap_times(read_s, gpu_s, PREFILL_SERIAL_FRACTION)
