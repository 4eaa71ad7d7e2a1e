"""The checksums of the experts that a `ReadQueue` has read, which idle threads compute.

A chunk from an unchanged store is usable at once, and is verified before its pass returns a result.
An *untrusted* one, from a mirror or a changed file, is usable only once it is verified.
"""

from typing import Any

from flashstream.kernels.cpu.cache import records as r
from flashstream.kernels.cpu.cache.records import VERIFICATION_END, VERIFICATION_LOCK
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import call_routine
from flashstream.kernels.cpu.moe.arrays import get_expert
from flashstream.kernels.cpu.runtime import atomics
from flashstream.kernels.cpu.runtime.abi import CHECKSUM_TASK_BYTES
from flashstream.kernels.expert_reads import CORRUPT, LOAD_RECORD, NO_SLOT
from flashstream.kernels.expert_table import LOADED
from flashstream.kernels.records import get_field_offset
from flashstream.store.layouts import CRC_BYTES, CRC_RESIDUE

_ALL_BITS = 0xFFFFFFFF
_LOAD_BYTES, _CHECKSUM_OFFSET = LOAD_RECORD.itemsize, get_field_offset(LOAD_RECORD, "checksum")


@v.kernel_helper
def publish_state(queue: Any, expert: int, load_state: int) -> None:
    record = get_expert(r.get_cache(queue.cache, 0).records, expert)
    if record.load_state < load_state:
        atomics.fence(0)
        record.load_state = load_state
        atomics.atomic_add(queue.cache, r.PROGRESS_COUNT, 1)


@v.kernel_helper
def release_expert(queue: Any, expert: int) -> None:
    """Let `expert` be evicted, as no read or checksum uses its slot."""
    cache = r.get_cache(queue.cache, 0)
    atomics.fence(0)
    get_expert(cache.records, expert).is_busy, cache.has_new_requests = 0, 1


@v.kernel_helper
def set_status(queue: Any, status: int, expert: int) -> None:
    """Stop the queue, unless it has a graver status. The caller has the verification lock."""
    if status > queue.status:
        queue.failed_expert = expert
        atomics.fence(0)
        queue.status = status


@v.kernel_helper
def disable_mirrors(queue: Any, drive_mask: int, layer_index: int) -> None:
    for index in range(1, queue.drive_count):
        if drive_mask >> index & 1:
            r.get_drive(queue.drives, index).failed_layer = layer_index


@v.kernel_helper
def queue_verification(address: int, expert: int) -> None:
    queue = r.get_queue(address, 0)
    load = r.get_load(queue.loads, expert)
    chunk_bytes = r.get_table(queue.tables, load.layer).chunk_bytes
    load.checksum, load.segment_count = _ALL_BITS, -(-chunk_bytes // CHECKSUM_TASK_BYTES)
    index = atomics.atomic_load(queue.cache, VERIFICATION_END) % queue.verification_capacity
    v.as_int_pointer(queue.verifications)[index] = expert
    atomics.atomic_add(queue.cache, VERIFICATION_END, 1)


@v.kernel_helper
def _check_result(queue: Any, expert: int) -> bool:
    """Act on the finished checksum of `expert`. Return False if the store is corrupt."""
    load = r.get_load(queue.loads, expert)
    table = r.get_table(queue.tables, load.layer)
    chunk, is_valid = expert - table.first_expert, load.checksum == CRC_RESIDUE
    if table.checksums:  # a chunk of another store has a valid checksum too
        stored = v.as_int_pointer(table.chunk_addresses)[chunk] + table.chunk_bytes - CRC_BYTES
        is_valid &= v.as_int32_pointer(stored)[0] == v.as_int32_pointer(table.checksums)[chunk]
    if is_valid:
        if not (load.is_untrusted or table.is_untrusted):
            v.as_byte_pointer(table.verified_flags)[chunk] = 1
        publish_state(queue, expert, LOADED)
        release_expert(queue, expert)
    elif load.drive_mask > 1:
        disable_mirrors(queue, load.drive_mask, load.layer)
        load.requested_bytes = load.loaded_bytes = load.loaded_up_bytes = 0
        load.drive_mask = load.is_untrusted = 0
        cache = r.get_cache(queue.cache, 0)
        atomics.acquire_lock(queue.cache, r.CACHE_LOCK)
        get_expert(cache.records, expert).is_partial = 1
        release_expert(queue, expert)
        atomics.release_lock(queue.cache, r.CACHE_LOCK)
    else:
        set_status(queue, CORRUPT, expert)
        return False
    return True


@v.kernel_helper
def verify_segment(address: int, scratch: int) -> bool:
    """Compute the checksum of one segment of a chunk. Return False if none is waiting."""
    queue = r.get_queue(address, 0)
    if queue.verification_index == atomics.atomic_load(queue.cache, VERIFICATION_END):
        return False
    atomics.acquire_lock(address, VERIFICATION_LOCK)
    index, segment = queue.verification_index, queue.segment_index
    if queue.status > NO_SLOT or index == atomics.atomic_load(queue.cache, VERIFICATION_END):
        atomics.release_lock(address, VERIFICATION_LOCK)
        return False
    experts, capacity = v.as_int_pointer(queue.verifications), queue.verification_capacity
    expert = experts[index % capacity]
    load = r.get_load(queue.loads, expert)
    table = r.get_table(queue.tables, load.layer)
    queue.active_segment_count += 1
    queue.segment_index += 1
    if queue.segment_index * CHECKSUM_TASK_BYTES >= table.chunk_bytes:
        queue.verification_index, queue.segment_index = index + 1, 0
    atomics.release_lock(address, VERIFICATION_LOCK)

    start_tick = atomics.read_ticks(0)
    chunk_address = v.as_int_pointer(table.chunk_addresses)[expert - table.first_expert]
    result = queue.loads + expert * _LOAD_BYTES + _CHECKSUM_OFFSET
    kernel = queue.checksum_kernel
    call_routine(kernel, segment, scratch, chunk_address, table.chunk_bytes, result)

    atomics.acquire_lock(address, VERIFICATION_LOCK)
    queue.checksum_ticks += atomics.read_ticks(0) - start_tick
    load.segment_count -= 1
    if not load.segment_count and _check_result(queue, expert):
        experts[index % capacity] = -1
        while queue.verification_start < queue.verification_index:
            if experts[queue.verification_start % capacity] >= 0:
                break
            queue.verification_start += 1
    queue.active_segment_count -= 1
    atomics.release_lock(address, VERIFICATION_LOCK)
    return True
