"""Replay a routing trace through the product's expert caches, with no model, GPU or disk.

Copies and reads move no data. A simulated clock decides when uploads end and what the CPU takes,
so the counts are those of the product's policy on such a machine. Its times are no measurement.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flashstream.kernels.cpu.device import CpuDevice
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.cuda.rates import OffloadRates
from flashstream.kernels.expert_table import LOADED
from flashstream.kernels.ops import RouterParams
from flashstream.kernels.prediction_table import PredictedLayer, PredictionTable
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import LANES
from flashstream.streaming.dry_run import NullDrive
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.selectors.tiered_experts import (
    MixtureStep,
    TieredExpertSelector,
    TierStats,
)
from flashstream.streaming.vram_cache import VramCache
from tools.synthetic_routing import (
    CONSTANT,
    EMBEDDED_SIZE,
    HIDDEN_SIZE,
    SHAPES,
    WRITTEN_SIZE,
    Routing,
    get_layer_dimensions,
)

EXPERT_BYTES = 11 << 18  # about those of Qwen3-30B-A3B at 4 bits
VRAM_FRACTION = RAM_FRACTION = 0.25  # of its experts, in 6 GiB of VRAM and in 5 GiB of RAM
_ARENA_START = 1 << 40


class Machine(NamedTuple):
    upload_bytes_per_s: float
    cpu_bytes_per_s: float
    layer_s: float  # on the GPU, with no miss


MACHINES = {"laptop": Machine(10e9, 45e9, 250e-6), "server": Machine(37e9, 55e9, 80e-6)}


class RoutingTrace(NamedTuple):
    experts: np.ndarray  # int64 [token, layer, rank]
    expert_count: int  # in each layer
    early_logits: np.ndarray | None = None  # float32 [token, layer, expert]


class _Clock:
    time_s = 0.0


class _SimulatedCopyQueue:
    def __init__(self, clock: _Clock, bytes_per_s: float) -> None:
        self._clock, self._bytes_per_s = clock, bytes_per_s
        self.end_times, self.start_time, self._completed_count = [0.0], 0.0, 0

    def copy(self, target: int, source: int, nbytes: int) -> int:
        start_time = max(self.end_times[-1], self.start_time, self._clock.time_s)
        self.end_times.append(start_time + nbytes / self._bytes_per_s)
        return len(self.end_times) - 1

    def poll(self) -> int:
        pending = self.end_times[self._completed_count + 1 :]
        self._completed_count += sum(end_time <= self._clock.time_s for end_time in pending)
        return self._completed_count

    def synchronize(self) -> None:
        self._clock.time_s = max(self._clock.time_s, self.end_times[-1])


class _FixedRates(OffloadRates):
    def add_cpu_sample(self, nbytes: float, row_count: float, elapsed_s: float) -> None:
        pass


@dataclass
class _SimulatedGpu:
    """A `GpuExpertOps` without the operators."""

    clock: _Clock
    rates: OffloadRates
    is_repeatable: bool

    def __post_init__(self) -> None:
        self.expert_uploads = _SimulatedCopyQueue(self.clock, self.rates.upload_bytes_per_s)
        self.expert_downloads = _SimulatedCopyQueue(self.clock, self.rates.upload_bytes_per_s)
        self.host = SimpleNamespace(synchronize=self._wait_for_cpu)
        self.host_experts, self.cpu_end_time, self.kernel_start_time = (
            np.zeros(4096, np.int32),
            0.0,
            0.0,
        )

    def _wait_for_cpu(self) -> None:
        self.clock.time_s = max(self.clock.time_s, self.cpu_end_time)

    def allocate_address_table(self, expert_count: int) -> np.ndarray:
        return np.zeros(expert_count, np.int64)

    def enable_route_mirroring(self) -> None:
        pass

    def order_kernels_after_upload(self, upload_number: int) -> None:
        self.kernel_start_time = self.expert_uploads.end_times[upload_number]

    def order_uploads_after_download(self, download_number: int) -> None:
        self.expert_uploads.start_time = self.expert_downloads.end_times[download_number]

    def synchronize_kernels(self) -> None:
        self.clock.time_s = max(self.clock.time_s, self.kernel_start_time)


class _NullReader:
    """A `TableReader` whose reads complete at once."""

    def __init__(self, layer_count: int, expert_count: int, slot_count: int) -> None:
        self.arena = SimpleNamespace(
            start=_ARENA_START, end=_ARENA_START + slot_count * EXPERT_BYTES
        )
        self.disk, self.cleanup = SimpleNamespace(cancel=lambda: None), ExitStack()
        self.read_bytes, self.waited_s, self.mirrors = 0, 0.0, ()
        self.sources = {layer: _Source(layer, expert_count) for layer in range(layer_count)}

    def open_drive(self, kernels: KernelLibrary, paths: list[Path]) -> NullDrive:
        return NullDrive()


class _Source:
    table, tiles = SimpleNamespace(chunk_bytes=EXPERT_BYTES, matrices={}), None

    def __init__(self, layer: int, expert_count: int) -> None:
        self.addresses = np.zeros(expert_count, np.int64)
        self.shard = SimpleNamespace(path=Path(str(layer)))
        flags = bytearray(b"\1" * expert_count)
        self.guard = SimpleNamespace(
            verified_flags=flags, checksums=None, write_deadline=0, check_file=lambda: None
        )

    def set_addresses(self, start: int, count: int, address: int) -> None:
        pass


def _make_plan(layer_count: int, expert_count: int, ram_slot_count: int) -> Any:
    """Return the parts of a `Plan` that the caches read."""
    tables = [
        SimpleNamespace(key=layer, layer=layer, chunk_count=expert_count, chunk_bytes=EXPERT_BYTES)
        for layer in range(layer_count)
    ]
    offsets = {EXPERT_BYTES: [slot * EXPERT_BYTES for slot in range(ram_slot_count)]}
    return SimpleNamespace(
        architecture=SimpleNamespace(layers=tables),
        requirements=SimpleNamespace(expert_tables=tables, windows=(), resident_tables=()),
        ram=SimpleNamespace(slot_bytes=EXPERT_BYTES, slot_offsets=offsets, blocks={}),
        vram=True,
        skipping=SimpleNamespace(experts={}),
        cached_expert_fraction=0.0,
    )


class TierSimulation:
    def __init__(
        self,
        kernels: KernelLibrary,
        trace: RoutingTrace,
        cached_fractions: tuple[float, float],
        machine: Machine,
        is_repeatable: bool = False,
    ) -> None:
        """`cached_fractions` of the experts have a slot in VRAM and in RAM."""
        total = trace.experts.shape[1] * trace.expert_count
        self._slot_counts = slot_counts = [int(fraction * total) for fraction in cached_fractions]
        self._trace, self._machine, self.clock = trace, machine, _Clock()
        rates = _FixedRates(machine.upload_bytes_per_s, 0.0, machine.cpu_bytes_per_s)
        rates.cpu_row_s_per_byte = 1 / (4 * machine.cpu_bytes_per_s)
        shape = trace.experts.shape[1], trace.expert_count, slot_counts[1]
        self.gpu: Any = _SimulatedGpu(self.clock, rates, is_repeatable)
        self.reader: Any = _NullReader(*shape)
        self._cpu = CpuDevice(kernels, 1)
        ram = RamCache(plan := _make_plan(*shape), self.reader, self._cpu, kernels)
        slots = {
            EXPERT_BYTES: range(EXPERT_BYTES, (slot_counts[0] + 1) * EXPERT_BYTES, EXPERT_BYTES)
        }
        self._ram, self.vram = ram, VramCache(slots, ram, self.gpu)
        prefetcher = Prefetcher(ram, self.reader, self.gpu.host)
        self.selector = TieredExpertSelector(
            plan, self.reader, ram, prefetcher, self.vram, self.gpu
        )
        self.selector.offload_policy.get_time = lambda: self.clock.time_s
        self.selector.preload()
        self._preloaded_bytes = ram.reads.state["read_bytes"]
        self._initial_experts = np.flatnonzero(
            ram.experts.load_state | self.vram.experts.load_state
        )

    @property
    def read_count(self) -> float:
        """The experts read from disk since loading, including prefetches."""
        return (self._ram.reads.state["read_bytes"] - self._preloaded_bytes) / EXPERT_BYTES

    def _predict_experts(self, cpu: CpuDevice, layer: int, logits: np.ndarray) -> None:
        rows = np.pad(logits, [(0, 0), (0, LANES)])  # a copy, which the probabilities overwrite
        tensor = Tensor(rows.ctypes.data, *logits.shape, rows.strides[0])
        cache_table = self.selector.vram_tables[layer]
        table = PredictionTable([PredictedLayer(self._trace.experts.shape[2], cache_table)], 1)
        cpu.ops.predictions.bind_router(table.estimators[0], RouterParams())
        cpu.ops.predictions.predict_experts(table.create_job(0, 0, tensor))
        cpu.synchronize()

    def _run_layer(self, cpu: CpuDevice, tokens: slice, layer: int) -> None:
        (experts, expert_count, logits), gpu, selector = self._trace, self.gpu, self.selector
        experts, cpu_experts = experts[tokens, layer], np.zeros(1 + expert_count, np.int64)
        row_counts = np.bincount(experts.ravel(), minlength=expert_count)
        offsets = np.append(0, row_counts.cumsum())
        routes = Routes(*[0] * 5, offsets.ctypes.data, cpu_experts.ctypes.data, 0, 0, 0)
        next_layer = None if logits is None or layer + 1 == logits.shape[1] else layer + 1

        def run_split(is_first: bool = False) -> None:
            cpu.ops.split_experts(routes, selector.split_tables[layer], is_first)
            cpu.synchronize()
            counts = row_counts[cpu_experts[1 : 1 + cpu_experts[0]]].tolist()
            cpu_s = sum(gpu.rates.estimate_cpu_s(EXPERT_BYTES, count) for count in counts)
            gpu.cpu_end_time = max(gpu.cpu_end_time, self.clock.time_s) + cpu_s

        def run_first_split() -> None:
            for cache in (self.vram.experts, self._ram.experts):
                cache.resolve_experts(layer, experts)
            if logits is not None and next_layer:
                self._predict_experts(cpu, next_layer, logits[tokens, next_layer])
            run_split(is_first=True)

        steps = run_first_split, run_split, lambda: None
        selector.prepare_step(step := MixtureStep(layer, len(experts), True, next_layer, *steps))
        self.clock.time_s = max(self.clock.time_s, gpu.kernel_start_time) + self._machine.layer_s
        selector.compute_missing(step)

    def run_passes(self, tokens: range, pass_tokens: int = 1, batch_tokens: int = 0) -> TierStats:
        """Run the trace's `tokens`, and return their statistics."""
        selector, self.selector.tier_stats = self.selector, TierStats()
        for start in tokens[::pass_tokens]:
            selector.start_pass(pass_tokens)
            rows = range(start, start + pass_tokens, batch_tokens or pass_tokens)
            for layer, row in product(range(self._trace.experts.shape[1]), rows):
                self._run_layer(self._cpu, slice(row, row + rows.step), layer)
            selector.end_pass(pass_tokens)
        return selector.tier_stats

    def count_single_cache_reads(self, token_count: int) -> np.ndarray:
        """Return the experts that each token would read with one cache of both tiers' slots."""
        experts, expert_count, _ = self._trace
        cache = self._ram.experts.create_sibling([(1, sum(self._slot_counts))])
        for expert_id in self._initial_experts.tolist():
            cache.allocate_slot(expert_id, 1)
            cache.set_load_state(expert_id, LOADED)
        read_counts = np.zeros(token_count, np.int64)
        for token, layer in np.ndindex(token_count, experts.shape[1]):
            for expert in cache.resolve_experts(layer, experts[token, layer][None]):
                cache.allocate_slot(expert_id := layer * expert_count + expert, 1, force=True)
                cache.set_load_state(expert_id, LOADED)
                read_counts[token] += 1
        return read_counts


def generate_trace(shape_name: str, token_count: int) -> RoutingTrace:
    """Return how the synthetic model routes, with random values for what its layers write."""
    shape, random = SHAPES[shape_name], np.random.default_rng(0)
    routing = Routing(shape, random)
    states = routing.make_embeddings()[0][:token_count]
    logits = np.empty((2, token_count, shape.layer_count, shape.expert_count), np.float32)
    earlier_states = states.copy()
    for layer in range(shape.layer_count):
        router = routing.make_router(layer).T / (
            EMBEDDED_SIZE * (CONSTANT.stop / HIDDEN_SIZE) ** 0.5
        )
        logits[:, :, layer] = states @ router, earlier_states @ router
        earlier_states[:] = states
        written = states[:, get_layer_dimensions(layer, layer + 1)]
        written[:] = random.standard_normal(written.shape) * WRITTEN_SIZE
    experts = np.argsort(-logits[0])[..., : shape.top_k]
    return RoutingTrace(experts, shape.expert_count, logits[1])
