"""The selector for experts in VRAM, RAM and on disk, which form one exclusive cache.

The GPU computes a layer's experts in VRAM by itself. Meanwhile `compute_missing` runs on the host,
once the layer's routing is complete, and so are the kernels of all earlier layers.
"""

import ctypes
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flashstream.kernels.expert_split import SplitTable
from flashstream.kernels.expert_table import LOADED, NOT_LOADED
from flashstream.kernels.gpu_experts import GpuExpertOps
from flashstream.planning.plan import Plan
from flashstream.planning.workspace import MAX_GRAPH_TOKENS
from flashstream.streaming.bundles import ExpertBlock
from flashstream.streaming.offload_policy import OffloadPolicy
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.reader import TableReader
from flashstream.streaming.selectors.experts import WARM_START_SCORE, ExpertSelector
from flashstream.streaming.vram_cache import VramCache

MIN_UPLOAD_PROBABILITY = 0.4  # for a predicted expert to be prefetched from RAM
# Added to each score before a prefill, until its layer's lookup, so finished layers are evicted.
PREFILL_SCORE_BONUS = 4096


class MixtureStep(NamedTuple):
    """What the host needs to finish one batch's experts in one layer."""

    layer: int
    token_count: int
    uses_cpu: bool
    predicted_layer: int | None
    # Each of these two returns once `split_experts` has run, while the CPU computes its experts.
    run_first_split: Callable[[], None]  # after the lookups in both tiers, and any prediction
    run_later_split: Callable[[], None]
    run_uploaded: Callable[[], None]  # launches the experts in `uploaded_addresses`


@dataclass
class TierStats:
    """Cumulative. The counts up to `read_count` are of experts that a layer's batch selected."""

    selected_count: int = 0
    prefetched_count: int = 0  # not yet in VRAM, but on their way
    uploaded_count: int = 0  # on demand
    cpu_count: int = 0
    read_count: int = 0  # also counted as uploaded, or for the CPU
    prefetch_count: int = 0
    promotion_count: int = 0
    step_count: int = 0
    step_s: float = 0.0  # in `compute_missing`, including the next three
    lookup_s: float = 0.0
    read_s: float = 0.0
    cpu_wait_s: float = 0.0
    maintenance_s: float = 0.0  # while the GPU runs


class TieredExpertSelector(ExpertSelector):
    def __init__(
        self,
        plan: Plan,
        reader: TableReader,
        ram: RamCache,
        prefetcher: Prefetcher,
        vram: VramCache,
        gpu: GpuExpertOps,
    ) -> None:
        super().__init__(plan, reader, ram, prefetcher)
        self.vram, self.gpu, self.tier_stats = vram, gpu, TierStats()
        self.vram_tables = dict(zip(self.tables, vram.experts.tables, strict=True))
        self.uploaded_addresses = gpu.allocate_address_table(len(vram.experts.missing))
        self.offload_policy = OffloadPolicy(gpu.rates)
        vram.experts.state["min_probability"] = MIN_UPLOAD_PROBABILITY
        prefetcher.release_copied_slots = vram.wait_for_copies
        gpu.enable_route_mirroring()
        self._demanded = (demanded := np.zeros_like(vram.experts.missing)).data
        self.split_tables = {
            layer: self._create_split_table(layer, demanded) for layer in self.tables
        }

        self._state = self.offload_policy.state
        self._vram_missing = vram.experts.missing.data
        self._layer_indices = {layer: index for index, layer in enumerate(self.tables)}
        self._ram_load_state = self._cache.load_state.data
        self._vram_load_state = vram.experts.load_state.data
        self._vram_in_use = vram.experts.records["in_use"].data
        self._prefetches_from_disk, self._missed_bytes = False, 0
        self._last_blocks: list[ExpertBlock] | None = None  # those of the last step's layer
        self._cpu_times_s: tuple[float, float] | None = None  # of that step: elapsed, and waited

    def _create_split_table(self, layer: int | None, demanded: np.ndarray) -> SplitTable:
        blocks, vram = self._layer_blocks[layer], self.vram
        return SplitTable(
            expert_count=len(blocks),
            state=ctypes.addressof(self.offload_policy.state),
            vram_records=self.vram_tables[layer].records.ctypes.data,
            ram_records=self.tables[layer].records.ctypes.data,
            transfers=ctypes.addressof(vram.transfers[blocks[0].expert_id]),
            missing=vram.experts.missing.ctypes.data,
            demanded=demanded.ctypes.data,
            uploaded_addresses=self.uploaded_addresses.ctypes.data,
            host_experts=self.gpu.host_experts.ctypes.data,
        )

    # Loading.

    def get_address_table(self, layer: int) -> int:
        return self.vram.addresses[self._layer_blocks[layer][0].expert_id :].ctypes.data

    def warm_cache(self, usage_counts: np.ndarray) -> None:
        for cache in (self._cache, self.vram.experts):
            cache.seed_scores(usage_counts / usage_counts.max() * WARM_START_SCORE)

    def preload(self) -> None:
        """Fill VRAM and then RAM, by score. Ties go round-robin over the layers."""
        tiers = [(Counter(self.vram.capacities), list[int]()), (self._ram.empty_slot_counts, [])]
        indices = np.array([block.start for block in self.blocks])
        for expert_id in np.lexsort((indices, -self._cache.score)).tolist():
            for slot_counts, expert_ids in tiers:
                if slot_counts[nbytes := self.blocks[expert_id].nbytes]:
                    slot_counts[nbytes] -= 1
                    expert_ids.append(expert_id)
                    break
        for_vram, for_ram = (sorted(expert_ids) for _, expert_ids in tiers)
        batches = self._reads.stream_experts(for_vram)
        self.vram.load_experts(self.blocks[expert_id] for batch in batches for expert_id in batch)
        self._cache.clear_in_use()
        self._reads.load_experts(for_ram)

    # Experts that a layer has selected.

    def _run_uploaded(self, step: MixtureStep) -> None:
        if number := self._state.upload_number:
            if number > self.vram.completed_upload_count:
                self.gpu.order_kernels_after_upload(number)
            step.run_uploaded()

    def _upload_demanded(self, step: MixtureStep) -> None:
        vram, state, blocks = self.vram, self._state, self._layer_blocks[step.layer]
        self.tier_stats.uploaded_count += self._demanded[0]
        for index in self._demanded[1 : 1 + self._demanded[0]]:
            while not (transfer := vram.start_upload(blocks[index])):
                self._run_uploaded(step)  # with the layer's other experts, they hold every slot
                self.gpu.synchronize_kernels()
                self.uploaded_addresses[:] = state.upload_number = 0
                vram.release_all_slots()
            state.upload_end_time = transfer.upload_end_time = self.offload_policy.reserve_link()
            state.upload_number = transfer.upload_number
            self.uploaded_addresses[index] = transfer.slot_address
            self._vram_in_use[blocks[index].expert_id] = 1

    def _read_missing(self, step: MixtureStep) -> None:
        blocks, missing = self._layer_blocks[step.layer], self._vram_missing
        start_time = (get_time := self.offload_policy.get_time)()
        self.tier_stats.read_count += missing[0]
        self._missed_bytes += missing[0] * blocks[0].nbytes
        unread = [blocks[index].expert_id for index in missing[1 : 1 + missing[0]]]
        for _ in self._reads.stream_experts(unread, self.gpu.host.synchronize):
            self._state.time = get_time()
            step.run_later_split()
            self._upload_demanded(step)
        self.tier_stats.read_s += get_time() - start_time

    def compute_missing(self, step: MixtureStep) -> None:
        """Have the selected experts that are not in VRAM computed, and prefetch predicted ones."""
        stats, state, get_time = self.tier_stats, self._state, self.offload_policy.get_time
        start_time = self.offload_policy.record_routing()
        step.run_first_split()
        split_time = get_time()
        if self._demanded[0]:
            self._upload_demanded(step)
        if reads := self._vram_missing[0]:
            self._read_missing(step)
        self._run_uploaded(step)
        if step.predicted_layer is not None:
            self._prefetch_experts(step.predicted_layer, step.token_count)
        wait_time = get_time()
        self.gpu.host.synchronize()
        end_time = get_time()
        if state.cpu_count and not reads:
            self._cpu_times_s = end_time - split_time, end_time - wait_time
        self._last_blocks = self._layer_blocks[step.layer]
        stats.step_s += end_time - start_time
        stats.lookup_s += split_time - start_time
        stats.cpu_wait_s += end_time - wait_time

    # Experts that no kernel is waiting for.

    def should_prefetch(self, token_count: int) -> bool:
        self._prefetches_from_disk = super().should_prefetch(token_count)
        return True

    def _start_background_upload(self, block: ExpertBlock) -> bool:
        if transfer := self.vram.start_upload(block):
            transfer.upload_end_time = self.offload_policy.reserve_link()
        return transfer is not None

    def _prefetch_experts(self, layer: int, token_count: int) -> None:
        blocks, table = self._layer_blocks[layer], self.vram_tables[layer]
        upload_count = self.offload_policy.count_prefetches(token_count)
        if self._prefetches_from_disk:
            probabilities = table.records["probability"] * (table.records["load_state"] == 0)
            self._cache.set_predictions(self._layer_indices[layer], probabilities)
            self._reads.poll()
        for index in table.predicted[1 : 1 + table.predicted[0]].tolist():
            expert_id = blocks[index].expert_id
            is_in_ram = self._ram_load_state[expert_id] == LOADED
            if upload_count > 0 and is_in_ram and not self._vram_load_state[expert_id]:
                has_started = self._start_background_upload(blocks[index])
                upload_count -= has_started
                self.tier_stats.prefetch_count += has_started

    def _end_step(self) -> ExpertBlock | None:
        """Account for the last step. Return any expert that the CPU computed, to promote it."""
        state, stats = self._state, self.tier_stats
        blocks, self._last_blocks = self._last_blocks, None
        if not blocks:
            return None
        stats.step_count += 1
        stats.cpu_count += state.cpu_count
        stats.prefetched_count += state.prefetched_count
        if self._cpu_times_s:
            self.offload_policy.add_cpu_sample(*self._cpu_times_s)
            self._cpu_times_s = None
        return blocks[state.promoted_expert] if state.promoted_expert >= 0 else None

    def _promote_expert(self, block: ExpertBlock) -> None:
        is_in_vram = self._vram_load_state[block.expert_id]
        if self._ram_load_state[block.expert_id] == LOADED and not is_in_vram:
            self.tier_stats.promotion_count += self._start_background_upload(block)

    def prepare_step(self, step: MixtureStep) -> None:
        """Evict and promote experts, while the GPU computes up to the step's experts in VRAM."""
        vram, policy, blocks = self.vram, self.offload_policy, self._layer_blocks[step.layer]
        start_time, last_blocks = policy.get_time(), self._last_blocks or blocks
        promoted = self._end_step()
        uses_cpu = step.uses_cpu and not self.gpu.is_repeatable
        policy.prepare_split(blocks[0].nbytes, uses_cpu)
        self._reads.poll()
        vram.poll_copies()
        vram.publish_uploads((last_blocks[0].source, blocks[0].source))
        if vram.is_uploading:
            promoted = None
        else:
            self._state.link_idle_time = 0
        if promoted or vram.lacks_spare_slots:
            in_use = self.vram_tables[step.layer].records["in_use"]
            saved_in_use, in_use[:] = in_use.copy(), 1  # as its routing is not known yet
            if promoted:
                self._promote_expert(promoted)
            vram.replenish_spare_slots()
            in_use[:] = saved_in_use
        self.tier_stats.maintenance_s += policy.get_time() - start_time

    # Passes.

    def get_cached_mask(self, layer: int) -> np.ndarray:
        is_in_vram = self.vram_tables[layer].records["load_state"] != NOT_LOADED
        return super().get_cached_mask(layer) | is_in_vram

    def _count_cached_experts(self) -> int:
        return int(np.count_nonzero(self._cache.load_state | self.vram.experts.load_state))

    def start_pass(self, token_count: int) -> None:
        super().start_pass(token_count)
        if token_count > MAX_GRAPH_TOKENS:
            for cache in (self._cache, self.vram.experts):
                cache.score[cache.score < PREFILL_SCORE_BONUS] += PREFILL_SCORE_BONUS

    def _take_missed_bytes(self) -> int:
        """The lookups in RAM would also count the experts in VRAM."""
        missed_bytes, self._missed_bytes = self._missed_bytes, 0
        return missed_bytes

    def end_pass(self, token_count: int) -> None:
        self.tier_stats.selected_count += int(self._cache.layers["use_count"].sum())
        super().end_pass(token_count)
        self._end_step()
        self.vram.poll_copies()
        self.vram.publish_uploads()

    def recover(self, is_cache_valid: bool) -> None:
        if not is_cache_valid:
            self.vram.clear()
        self._last_blocks = self._cpu_times_s = None
