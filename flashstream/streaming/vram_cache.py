"""The VRAM tier of the expert cache: its slots, and the copies between them and RAM.

An upload takes a spare slot, so it waits for no eviction. Afterwards the expert of lowest score is
evicted to replace that slot, and is copied back unless RAM still has it.
"""

import ctypes
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import chain

from flashstream.kernels.expert_split import ExpertTransfer
from flashstream.kernels.expert_table import LOADED, LOADING, NON_EXPERT
from flashstream.kernels.gpu_experts import GpuExpertOps
from flashstream.streaming.bundles import ExpertBlock
from flashstream.streaming.ram_cache import RamCache
from flashstream.streaming.reader import TableSource

MAX_SPARE_SLOTS = 6  # of each size
SLOTS_PER_SPARE = 4  # at least


class VramCache:
    """An expert is `LOADING` from the start of its upload until `addresses` lists it.

    A slot is pinned while its expert is `LOADING`, and a RAM slot while a copy uses it. The caller
    marks as `in_use` every expert that a queued kernel may read.
    """

    def __init__(
        self, slot_addresses: Mapping[int, Sequence[int]], ram: RamCache, gpu: GpuExpertOps
    ) -> None:
        """`slot_addresses` has the slots of each size."""
        self._ram, self._gpu, self._ram_slots = ram, gpu, ram.experts.slot_of.data
        self._upload_queue, self._download_queue = gpu.expert_uploads, gpu.expert_downloads
        pools = dict(sorted(slot_addresses.items()))
        self.experts = ram.experts.create_sibling([(n, len(a)) for n, a in pools.items()])
        self.addresses = gpu.allocate_address_table(len(self.experts.records))  # by expert ID
        self.transfers = (ExpertTransfer * len(self.addresses))()
        self._addresses, self._slot_addresses = self.addresses.data, [*chain(*pools.values())]
        self._spare_counts = {
            nbytes: min(len(slots) // SLOTS_PER_SPARE, MAX_SPARE_SLOTS)
            for nbytes, slots in pools.items()
        }
        self.capacities = {n: len(slots) - self._spare_counts[n] for n, slots in pools.items()}
        self.completed_upload_count = self._completed_download_count = 0
        self.demotion_count = 0
        self.clear()

    def clear(self) -> None:
        """Empty every slot. No kernel may be queued, and the caller must clear RAM too."""
        self._download_queue.synchronize()  # a queued upload precedes any reuse of its slot
        self.experts.clear()
        self.addresses[:] = 0
        self._slot_blocks: dict[int, ExpertBlock] = {}
        # Each has a slot, and the number of any download that reads it.
        self._spare_slots = {nbytes: deque[tuple[int, int]]() for nbytes in self._spare_counts}
        ctypes.memset(self.transfers, 0, ctypes.sizeof(self.transfers))
        # In the order of their copies. An upload has its number, its block and its VRAM slot.
        self._running_uploads = deque[tuple[int, ExpertBlock, int]]()
        self._completed_uploads: list[tuple[int, ExpertBlock, int]] = []  # not yet published
        self._running_downloads = deque[tuple[int, ExpertBlock]]()
        self.lacks_spare_slots = True

    def _demote_expert(self, block: ExpertBlock, slot: int) -> int:
        """Keep the evicted `block` in RAM if possible. Return the number of any download."""
        ram, expert_id = self._ram, block.expert_id
        ram.experts.set_redundant(expert_id, False)
        if self._ram_slots[expert_id] >= 0:
            return 0
        if (ram_slot := ram.experts.allocate_slot(expert_id, block.nbytes)) < 0:
            return 0
        ram.experts.pin_slot(ram_slot)
        ram.experts.set_load_state(expert_id, LOADING)
        block.source.set_addresses(block.start, 1, address := int(ram.slot_addresses[ram_slot]))
        number = self._download_queue.copy(address, self._slot_addresses[slot], block.nbytes)
        self.transfers[expert_id].download_number = number
        self._running_downloads.append((number, block))
        self.demotion_count += 1
        return number

    def _add_spare_slot(self, nbytes: int) -> bool:
        """Return False if every expert in a slot of at least `nbytes` is in use or loading."""
        if (slot := self.experts.allocate_slot(NON_EXPERT, nbytes)) < 0:
            return False
        download_number = 0
        if victim := self._slot_blocks.pop(slot, None):
            self._addresses[victim.expert_id] = 0
            download_number = self._demote_expert(victim, slot)
        self._spare_slots[nbytes].append((slot, download_number))
        return True

    def replenish_spare_slots(self) -> None:
        self.lacks_spare_slots = False
        for nbytes, slots in self._spare_slots.items():
            while len(slots) < self._spare_counts[nbytes] and self._add_spare_slot(nbytes):
                pass

    def start_upload(self, block: ExpertBlock) -> ExpertTransfer | None:
        """Upload `block`, which is loaded in RAM or being demoted. None if there is no slot."""
        ram_experts, spare_slots = self._ram.experts, self._spare_slots[block.nbytes]
        ram_experts.pin_slot(ram_slot := self._ram_slots[block.expert_id])  # before any demotion
        if not (spare_slots or self._add_spare_slot(block.nbytes)):
            ram_experts.unpin_slot(ram_slot)
            return None
        (slot, download_number), transfer = spare_slots.popleft(), self.transfers[block.expert_id]
        download_number = max(download_number, transfer.download_number)
        if download_number > self._completed_download_count:
            self._gpu.order_uploads_after_download(download_number)
        transfer.slot_address = address = self._slot_addresses[slot]
        transfer.upload_number = number = self._upload_queue.copy(
            address, int(self._ram.slot_addresses[ram_slot]), block.nbytes
        )
        self.experts.start_loading(block.expert_id, slot)
        self._slot_blocks[slot], self.lacks_spare_slots = block, True
        self._running_uploads.append((number, block, slot))
        return transfer

    @property
    def is_uploading(self) -> bool:
        return bool(self._running_uploads)

    def poll_copies(self) -> None:
        """Release the RAM slots of the copies that have completed."""
        ram_experts = self._ram.experts
        if uploads := self._running_uploads:
            self.completed_upload_count = count = self._upload_queue.poll()
            while uploads and uploads[0][0] <= count:
                self._completed_uploads.append(upload := uploads.popleft())
                ram_experts.unpin_slot(self._ram_slots[expert_id := upload[1].expert_id])
                self.transfers[expert_id].upload_end_time = 0
        if downloads := self._running_downloads:
            self._completed_download_count = count = self._download_queue.poll()
            while downloads and downloads[0][0] <= count:
                expert_id = downloads.popleft()[1].expert_id
                ram_experts.unpin_slot(self._ram_slots[expert_id])
                ram_experts.set_load_state(expert_id, LOADED)
                self.transfers[expert_id].download_number = 0

    def wait_for_copies(self) -> None:
        if self._running_uploads:
            self._upload_queue.synchronize()
        if self._running_downloads:
            self._download_queue.synchronize()
        self.poll_copies()

    def publish_uploads(self, excluded: Container[TableSource | None] = ()) -> None:
        """List the completed uploads in `addresses`, except in tables that a kernel may use."""
        uploads, self._completed_uploads = self._completed_uploads, []
        for number, block, slot in uploads:
            if block.source in excluded:
                self._completed_uploads.append((number, block, slot))
                continue
            self._addresses[block.expert_id] = self._slot_addresses[slot]
            self.experts.set_load_state(block.expert_id, LOADED)
            self.experts.unpin_slot(slot)
            self._ram.experts.set_redundant(block.expert_id, True)

    def release_all_slots(self) -> None:
        """Let any expert be evicted. No kernel may be queued."""
        self.wait_for_copies()
        self.publish_uploads()
        self.experts.clear_in_use()

    def load_experts(self, blocks: Iterable[ExpertBlock]) -> None:
        """Upload `blocks`, each of which stays in RAM until the next is requested."""
        for block in blocks:
            self.start_upload(block)
            self.poll_copies()
        self.release_all_slots()
