"""The decoder's interface to a model's weights: bound tables, and the selectors that load them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from flashstream.kernels.device import Device
from flashstream.kernels.gpu_experts import GpuExpertOps
from flashstream.kernels.ops import Placement
from flashstream.planning.extents import get_table_extent
from flashstream.planning.plan import Plan
from flashstream.store.layouts import GATE, Table
from flashstream.store.roles import LOOKUP_ROLES, TableKey
from flashstream.streaming.bundles import DenseBlock
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.reader import TableReader, TableSource
from flashstream.streaming.selectors.dense import DenseSelector
from flashstream.streaming.selectors.experts import ExpertSelector
from flashstream.streaming.selectors.neurons import NeuronSelector
from flashstream.streaming.selectors.rows import RowBuffer, RowLookup
from flashstream.streaming.selectors.tiered_experts import TieredExpertSelector
from flashstream.streaming.staging import StagingBuffer
from flashstream.streaming.uploads import Uploader
from flashstream.streaming.vram_cache import VramCache


class BoundTable(NamedTuple):
    table: Table
    matrices: dict[str, Any]  # the device's handles
    is_resident: bool  # whether all of it is always in memory


class Weights:
    """Assigns each table the selector that the plan specifies."""

    def __init__(
        self, plan: Plan, reader: TableReader, device: Device, kernels: Mapping[str, int]
    ) -> None:
        """Load the resident tables. `kernels` gives the addresses of the compiled CPU kernels."""
        self.reader, self._device, self._plan, ram = reader, device, plan, plan.ram
        self.cache = RamCache(plan, reader, device, kernels)
        self.prefetcher = prefetcher = Prefetcher(self.cache, reader, device)
        slot_count = ram.prefetch_slot_count - 1
        if plan.requirements.expert_tables:  # which get the other half
            slot_count = max(slot_count // 2, 1)
        self._read_ahead_slot_count = prefetcher.max_read_ahead_slots = slot_count
        self.dense = DenseSelector(ram, reader, self.cache, prefetcher)
        self._row_buffers = {
            key: RowBuffer(reader.sources[key], reader.arena.start + offset, reader, device)
            for key, offset in ram.lookup_offsets.items()
        }
        self._bound: dict[TableKey, BoundTable] = {}
        self.neurons: dict[TableKey, NeuronSelector] = {}
        self._load_resident_tables()
        self._create_neuron_selectors(self._upload_to_vram())
        self.experts = self._create_expert_selector()

    def _create_expert_selector(self) -> ExpertSelector:
        plan, arguments = self._plan, (self._plan, self.reader, self.cache, self.prefetcher)
        if not (plan.vram and plan.requirements.expert_tables):
            return ExpertSelector(*arguments)
        gpu, offsets = cast(GpuExpertOps, self._device.ops), plan.vram.expert_slot_offsets
        if not plan.vram.has_all_experts:
            start = self._device.memory.start
            addresses = {size: [start + o for o in slots] for size, slots in offsets.items()}
            return TieredExpertSelector(*arguments, VramCache(addresses, self.cache, gpu), gpu)
        self._create_uploader().upload_experts(plan.requirements.expert_tables, offsets)
        return ExpertSelector(*arguments)

    def _create_uploader(self) -> Uploader:
        return Uploader(self.reader, self.prefetcher, self._device, self._plan.ram.slot_bytes)

    def _load_resident_tables(self) -> None:
        reader, offsets = self.reader, self._plan.ram.resident_offsets
        blocks = [
            DenseBlock(reader, get_table_extent(table), reader.arena.start + offsets[table.key])
            for table in self._plan.requirements.resident_tables
        ]
        self.prefetcher.load_blocks(blocks)
        for ffn, gate, offset in self._plan.gates:
            self._copy_gate(reader.sources[ffn.key], gate, self._device.memory.start + offset)

    def _copy_gate(self, source: TableSource, gate: Table, address: int) -> None:
        """Copy the gate rows of the FFN `source` to `address`, and bind them as `gate`."""
        ffn, matrix, order = source.table, gate.matrices["rows"], source.disk_order
        count, nbytes = ffn.shuffle_window or 512, matrix.vector_bytes
        batches = source.shard.iter_batches(count)
        for start, chunks in zip(range(0, matrix.vector_count, count), batches, strict=False):
            indices = slice(None) if order is None else order[start : start + count] - start
            rows = chunks[:, ffn.gate.offset :][indices, :nbytes]
            self._device.write_array(address + start * nbytes, rows[: matrix.vector_count - start])
            self.reader.read_bytes += chunks.nbytes
        handle = self._device.ops.bind_matrix(matrix, Placement(np.array([address])))
        self._bound[gate.key] = BoundTable(gate, {"rows": handle}, is_resident=True)

    def _upload_to_vram(self) -> dict[TableKey, np.ndarray]:
        """Fill VRAM, and return the neurons' addresses there for each table that has any."""
        if not (vram := self._plan.vram):
            return {}
        uploader = self._create_uploader()
        uploader.upload_extents(vram.extent_offsets)
        return {key: uploader.upload_neurons(key, *hot) for key, hot in vram.neurons.items()}

    def _create_neuron_selectors(self, vram_addresses: dict[TableKey, np.ndarray]) -> None:
        if layout := self._plan.requirements.staging:
            staging = StagingBuffer(self.reader.arena.start + self._plan.ram.staging_offset, layout)
            for window in self._plan.requirements.windows:
                key = window.table.key
                self.neurons[key] = NeuronSelector(
                    source=self.reader.sources[key],
                    cache=self.cache.neuron_caches[key],
                    staging=staging,
                    prefetcher=self.prefetcher,
                    max_gap_chunks=window.max_gap_chunks,
                    min_precision=self._plan.skipping.min_prefetch_precision,
                    vram_addresses=vram_addresses.get(key),
                )

    def preload(self) -> None:
        """Load the resident blocks below the first pass's workspace, and the experts if all fit."""
        ram, workspace_bytes = self._plan.ram, self._plan.requirements.max_workspace_bytes
        limit = self.reader.arena.end - min(workspace_bytes, (ram.arena_bytes - ram.floor) // 8)
        blocks = [b for b in self.dense.blocks if b.static_address + b.nbytes <= limit]
        self.prefetcher.load_blocks(blocks)
        self.experts.preload()

    def _bind_table(self, source: TableSource) -> BoundTable:
        table, key, ram = source.table, source.table.key, self._plan.ram
        if table.role in LOOKUP_ROLES and key in ram.lookup_offsets:  # only its buffer is bound
            return BoundTable(table, {}, is_resident=False)
        is_routed = any(key == other.key for other in self._plan.requirements.expert_tables)
        is_resident = not (is_routed or key in ram.blocks or key in ram.window_slot_offsets)
        scales = self.reader.sources[side.key].addresses if (side := table.side_scales) else None
        chunk_bytes, tiles = 0 if is_resident else table.chunk_bytes, source.tiles
        placement = Placement(source.addresses, scales, chunk_bytes=chunk_bytes)
        if selector := self.neurons.get(key):
            tiles = None
            placement = placement._replace(
                chunk_addresses=selector.staging.addresses,
                selected_counts=selector.staging.selected_counts,
                selection_group_size=table.scale_chunks,
            )
        handles = {}
        for name, matrix in table.matrices.items():
            if tiles:
                addresses = tiles.addresses[name]
                placement = placement._replace(chunk_addresses=addresses, tile_sizes=tiles.sizes)
            handles[name] = self._device.ops.bind_matrix(matrix, placement)
        if gate := handles.pop(GATE, None):
            up_name = "up" if "up" in handles else "rows"
            handles[up_name] = self._device.ops.interleave_matrices(gate, handles[up_name])
        return BoundTable(table, handles, is_resident)

    def find_table(self, key: TableKey) -> BoundTable | None:
        if key not in self._bound and key in self.reader.sources:
            self._bound[key] = self._bind_table(self.reader.sources[key])
        return self._bound.get(key)

    def __getitem__(self, key: TableKey) -> BoundTable:
        if bound := self.find_table(key):
            return bound
        raise KeyError(key.name)

    def stream_chunk_ranges(self, bound: BoundTable) -> Iterable[tuple[int, int]]:
        """Yield the chunk ranges of `bound` in order, each while it is in memory."""
        if bound.is_resident:
            return [(0, bound.table.chunk_count)]
        return self.dense.stream_chunk_ranges(bound.table.key)

    def start_row_lookup(
        self, bound: BoundTable, rows: Sequence[int], is_buffer_idle: bool = False
    ) -> RowLookup:
        """Start reading those of `rows` of `bound` that are not resident."""
        key, rows_per_chunk = bound.table.key, bound.table.matrices["rows"].vectors_per_chunk
        vram_chunk_count = self._plan.requirements.vram_chunk_counts.get(key, 0)

        def is_resident(row: int) -> bool:
            if bound.is_resident or row // rows_per_chunk < vram_chunk_count:
                return True
            if block := self.dense.find_resident_block(key, row // rows_per_chunk):
                self.prefetcher.wait_for_block(block)
            return bool(block)

        matrix, buffer = bound.matrices.get("rows"), self._row_buffers.get(key)
        return RowLookup(self._device, matrix, rows, is_resident, buffer, is_buffer_idle)

    def start_pass(
        self, token_count: int, temporary_memory: range, extra_read_ahead_slots: int
    ) -> None:
        """Start a pass, with any `temporary_memory` that a layer-major prefill adds as slots."""
        if temporary_memory:
            self.cache.set_temporary_slots(temporary_memory)
        self.prefetcher.max_read_ahead_slots = self._read_ahead_slot_count + extra_read_ahead_slots
        self.dense.start_pass(bool(temporary_memory))
        self.experts.start_pass(token_count)

    def recover(self, is_cache_valid: bool) -> None:
        """Restore a consistent state after a pass that did not finish."""
        self._device.discard_queue()
        self.experts.recover(is_cache_valid)
        if is_cache_valid:
            return self.prefetcher.drain_predictions()
        self.prefetcher.clear()
        self.cache.clear()
        for buffer in self._row_buffers.values():
            buffer.discard_reads()
