"""Estimate a plan's decode and prefill speed from the measured rates of disk and kernels."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from flashstream.measure.bandwidth import KernelRates
from flashstream.measure.gpu_rates import GpuRates
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.layer_major import plan_layer_major_pass
from flashstream.planning.miss_rates import estimate_miss_rate
from flashstream.planning.plan import Plan
from flashstream.planning.planner import TYPICAL_CONTEXT
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.workspace import compute_max_tokens
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import Table, ceil_div
from flashstream.store.roles import AFTER_LAYERS, BEFORE_FFN, BEFORE_LAYERS, FROM_FFN, TableRole
from flashstream.systems.hardware import DiskProfile

PROMPT_TOKENS = 2000
# The fraction of the shorter of I/O and compute that does not overlap with the longer.
DECODE_SERIAL_FRACTION, PREFILL_SERIAL_FRACTION = 0.3, 0.1
# With experts, the two combine as a p-norm: prediction hides most of the shorter, but misses come
# in bursts, which costs most where they are equal.
EXPERT_OVERLAP_NORM = 3
WASTED_PREFETCH_FRACTION = 0.1  # of the bytes of missed experts
LAYER_OVERHEAD_S = 6e-5  # a layer's time outside matmuls
ATTENTION_COST = 3  # of a float multiply-accumulate, relative to a quantised one
TREE_SIZES = (2, 4, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class HardwareRates:
    disk: DiskProfile
    ram_bytes_per_s: float
    # By encoding. Others are assumed to run at RAM bandwidth, and six times that in a batch.
    kernels: Mapping[str, KernelRates] = field(default_factory=dict)
    contention_s: float = 0.0  # kernel time lost for each byte read
    gpu: GpuRates | None = None  # if the forecast is for one
    busy_disk_fraction: float = 1.0  # of its rate that the disk keeps while every core is busy


def overlap_times(read_s: float, compute_s: float, serial_fraction: float) -> float:
    return max(read_s, compute_s) + serial_fraction * min(read_s, compute_s)


def list_active_fractions(stored: StoredModel) -> list[tuple[Table, float]]:
    """List the tables that multiply a token, each with the fraction of it that the token uses."""
    routers = (ffn.router for ffn in stored.architecture.routed_ffns.values())
    fractions = [router.top_k / router.expert_count for router in routers]
    roles = TableRole.VECTORS, *BEFORE_LAYERS, *BEFORE_FFN, *FROM_FFN, *AFTER_LAYERS
    dense_tables = [(table, 1.0) for table in stored.get_tables(*roles)]
    return [*dense_tables, *zip(stored.get_tables(TableRole.EXPERTS), fractions, strict=True)]


def count_bytes_by_encoding(stored: StoredModel) -> Counter[str]:
    """Count the weight bytes that one token uses."""
    counts = Counter[str]()
    for table, fraction in list_active_fractions(stored):
        for matrix in table.matrices.values():
            counts[matrix.encoding] += int(fraction * matrix.vector_count * matrix.vector_bytes)
    return counts


def estimate_matmul_s(
    rates: HardwareRates, tables: list[tuple[Table, float]], is_batched: bool
) -> float:
    """Return the CPU's seconds for each token."""
    seconds = 0.0
    for table, fraction in tables:
        for matrix in table.matrices.values():
            weights = fraction * matrix.vector_count * matrix.vector_length
            if measured := rates.kernels.get(matrix.encoding):
                seconds += weights / (measured.gemm if is_batched else measured.gemv)
            else:
                nbytes = fraction * matrix.vector_count * matrix.vector_bytes
                seconds += nbytes / rates.ram_bytes_per_s / (6 if is_batched else 1)
    return seconds


def count_prefill_products(stored: StoredModel, token_count: int) -> tuple[float, float]:
    """Return a token's multiply-accumulates in the layers' weights, and in attention."""
    layers = [(table, f) for table, f in list_active_fractions(stored) if table.layer is not None]
    matrices = ((matrix, f) for table, f in layers for matrix in table.matrices.values())
    weights = sum(f * matrix.vector_count * matrix.vector_length for matrix, f in matrices)
    mixers = (layer.mixer for layer in stored.architecture.layers if layer.mixer)
    return weights, sum(mixer.count_multiply_adds(token_count / 2) for mixer in mixers)


class PerformanceModel:
    def __init__(self, stored: StoredModel, plan: Plan, rates: HardwareRates) -> None:
        self._stored, self._plan, self._rates = stored, plan, rates
        requirements, ram = plan.requirements, plan.ram
        self.kv_bytes = self._get_kv_bytes(TYPICAL_CONTEXT)  # with the recurrent states
        top = ram.arena_bytes - self.kv_bytes - requirements.min_workspace_bytes
        self.static_bytes = ram.count_resident_dense_bytes(top)
        self._fractions = list_active_fractions(stored)
        self.cached_expert_fraction = self.miss_rate = 0.0
        if ffn := next(iter(stored.architecture.routed_ffns.values()), None):
            expert_count = sum(table.chunk_count for table in requirements.expert_tables)
            fraction = min(sum(ram.count_slots_below(top).values()) / expert_count, 1)
            self.cached_expert_fraction = fraction
            self.miss_rate = estimate_miss_rate(ffn.router, fraction, stored.measured_miss_rate)

    def _get_kv_bytes(self, token_count: int) -> int:
        pages = ceil_div(min(self._plan.context, token_count), PAGE_TOKENS)
        return self._plan.kv_layout.compute_bytes(pages) + self._plan.requirements.state_pool_bytes

    @property
    def read_s(self) -> float:
        """The disk time of a single-token pass."""
        experts = sum(t.nbytes * f for t, f in self._fractions if t.role is TableRole.EXPERTS)
        nbytes = sum_table_bytes(self._plan.requirements.dense_tables) - self.static_bytes
        nbytes += int(experts * self.miss_rate * (1 + WASTED_PREFETCH_FRACTION))
        neurons_s = sum(choice.read_s for choice in self._plan.skipping.neurons.values())
        return nbytes / self._rates.disk.bytes_per_s + neurons_s

    def _estimate_compute_s(self) -> float:
        plan, choices = self._plan, self._plan.skipping.neurons
        dense_tables = [
            (t, f)
            for t, f in self._fractions
            if t.role is not TableRole.FFN or t.layer not in choices
        ]
        state_bytes = 2 * plan.kv_layout.state_bytes + self.kv_bytes / 2
        return (
            estimate_matmul_s(self._rates, dense_tables, is_batched=False)
            + sum(choice.compute_s for choice in choices.values())
            + state_bytes / self._rates.ram_bytes_per_s
            + len(self._stored.architecture.layers) * LAYER_OVERHEAD_S
            + self.read_s * self._rates.disk.bytes_per_s * self._rates.contention_s
        )

    def _estimate_speculative_tok_s(self, draft_layer_count: int) -> float:
        """Assume the best tree size, where n draft tokens yield 1 + ln(n), as SmolLM2-135M's do."""
        draft_pass_s = sum_table_bytes(self._stored.draft_tables) / self._rates.ram_bytes_per_s
        draft_pass_s += draft_layer_count * LAYER_OVERHEAD_S
        read_s, first_s = self.read_s, self._estimate_compute_s()
        extra_token_s = estimate_matmul_s(self._rates, self._fractions, is_batched=True)

        def estimate_tok_s(size: int) -> float:
            token_count = 1 + math.log(size)
            batch_s = first_s + (size - 1) * extra_token_s
            pass_s = overlap_times(read_s, batch_s, DECODE_SERIAL_FRACTION)
            return token_count / (pass_s + (size > 1) * token_count * draft_pass_s)

        return max(map(estimate_tok_s, (1, *TREE_SIZES)))

    def estimate_decode_tok_s(self) -> float:
        has_experts = bool(self._stored.architecture.routed_ffns)
        if (draft := self._plan.draft) and not has_experts:  # for which more tokens read more
            return self._estimate_speculative_tok_s(len(draft.layers))
        read_s, compute_s, norm = self.read_s, self._estimate_compute_s(), EXPERT_OVERLAP_NORM
        if has_experts:  # whose reads are so short that the threads never sleep
            read_s /= self._rates.busy_disk_fraction
            return (read_s**norm + compute_s**norm) ** (-1 / norm)
        return 1 / overlap_times(read_s, compute_s, DECODE_SERIAL_FRACTION)

    def estimate_prefill_s(self, token_count: int) -> float:
        """Assume a cold cache: loading reads no experts unless they all fit."""
        plan, model, ram = self._plan, self._stored.architecture, self._plan.ram
        top = ram.arena_bytes - self._get_kv_bytes(token_count)
        workspace_bytes = (top - ram.floor) * 2 // 3
        shape = plan_layer_major_pass(plan, model, token_count, top, workspace_bytes)
        pass_tokens = shape.token_count if shape else compute_max_tokens(model, 1, workspace_bytes)
        tables = [*plan.requirements.dense_tables, *(w.table for w in plan.requirements.windows)]
        tables += plan.requirements.expert_tables if self.cached_expert_fraction < 1 else ()
        streamed_bytes = sum_table_bytes(tables) - ram.count_resident_dense_bytes(top)

        layers = [(table, f) for table, f in self._fractions if table.layer is not None]
        token_s = estimate_matmul_s(self._rates, layers, is_batched=True)
        weights, attention_products = count_prefill_products(self._stored, token_count)
        compute_s = token_count * token_s * (1 + ATTENTION_COST * attention_products / weights)
        read_s = ceil_div(token_count, pass_tokens) * streamed_bytes / self._rates.disk.bytes_per_s
        return overlap_times(read_s, compute_s, PREFILL_SERIAL_FRACTION)
