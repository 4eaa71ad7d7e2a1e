"""The compiled half of a `ReadQueue`: it reaps completions, evicts, and submits reads.

`address` is that of its `QUEUE_RECORD`. Locks nest in the order: queue, verification, cache.
"""

from typing import Any

from flashstream.kernels.cpu.cache import read_policy as policy
from flashstream.kernels.cpu.cache import records as r
from flashstream.kernels.cpu.cache import verification
from flashstream.kernels.cpu.cache.eviction import take_slot
from flashstream.kernels.cpu.cache.records import CACHE_LOCK, QUEUE_LOCK, VERIFICATION_LOCK
from flashstream.kernels.cpu.cache.verification import publish_state, verify_segment
from flashstream.kernels.cpu.codegen.vector import (
    as_byte_pointer,
    as_int_pointer,
    call_routine,
    kernel_helper,
)
from flashstream.kernels.cpu.moe.arrays import get_expert
from flashstream.kernels.cpu.runtime.atomics import (
    acquire_lock,
    atomic_load,
    read_ticks,
    release_lock,
    try_lock,
)
from flashstream.kernels.expert_reads import FILE_CHANGED, NO_SLOT, READ_FAILED, RUNNING, STOPPED
from flashstream.kernels.expert_table import LOADED, LOADING, NO_EVICTION, UNUSED, UP_LOADED, USED

POLLS_PER_MS = 100  # at most, unless there are new requests


@kernel_helper
def _set_status(address: int, status: int, expert: int) -> None:
    acquire_lock(address, VERIFICATION_LOCK)
    verification.set_status(r.get_queue(address, 0), status, expert)
    release_lock(address, VERIFICATION_LOCK)


@kernel_helper
def _advance_load(address: int, request: Any) -> None:
    """Account for a completed `request`, and make usable what it completes."""
    queue, expert = r.get_queue(address, 0), request.expert
    load = r.get_load(queue.loads, expert)
    table = r.get_table(queue.tables, load.layer)
    load.is_untrusted |= table.is_changed | table.is_untrusted
    load.loaded_bytes += request.nbytes
    load.loaded_up_bytes += max(min(request.nbytes, table.up_bytes - request.offset), 0)
    if load.loaded_bytes < table.chunk_bytes:
        if load.loaded_up_bytes == table.up_bytes and not load.is_untrusted:
            publish_state(queue, expert, UP_LOADED)
        if load.loaded_bytes == load.requested_bytes:
            verification.release_expert(queue, expert)
    elif load.is_untrusted:
        verification.queue_verification(address, expert)
    elif as_byte_pointer(table.verified_flags)[expert - table.first_expert]:
        publish_state(queue, expert, LOADED)
        verification.release_expert(queue, expert)
    else:  # in this order, so that whoever uses the expert also requires its checksum
        acquire_lock(address, VERIFICATION_LOCK)
        verification.queue_verification(address, expert)
        publish_state(queue, expert, LOADED)
        release_lock(address, VERIFICATION_LOCK)


@kernel_helper
def _reap_drive(address: int, drive_index: int, may_block: bool, now: int) -> int:
    """Process the drive's new completions, and return their count."""
    queue = r.get_queue(address, 0)
    drive, count_address = r.get_drive(queue.drives, drive_index), address + 8 * r.COMPLETION_COUNT
    call_routine(drive.reap, drive.context, queue.completions, count_address, int(may_block))
    for index in range(queue.completion_count):
        completion = r.get_completion(queue.completions, index)
        request = r.get_request(drive.requests, completion.tag)
        layer_index = r.get_load(queue.loads, request.expert).layer
        drive.in_flight_count -= 1
        drive.in_flight_bytes -= request.nbytes
        as_int_pointer(drive.free_tags)[drive.in_flight_count] = completion.tag
        policy.record_completion(queue, drive, request.nbytes)
        if queue.log_count < queue.log_capacity:
            entry = r.get_request(queue.log, queue.log_count)
            entry.expert, entry.nbytes = request.expert, request.nbytes
            entry.start_tick, entry.end_tick = request.start_tick, now
            queue.log_count += 1
        has_failed = completion.result != request.nbytes
        if drive_index:  # the checksum will reject the chunk, unless its bytes are right
            verification.disable_mirrors(queue, int(has_failed) << drive_index, layer_index)
        elif has_failed:
            queue.failed_result = completion.result
            _set_status(address, READ_FAILED, request.expert)
            continue
        elif completion.is_file_changed:
            r.get_table(queue.tables, layer_index).is_changed = 1
            _set_status(address, FILE_CHANGED, request.expert)
        _advance_load(address, request)
    queue.in_flight_count -= queue.completion_count
    return queue.completion_count


@kernel_helper
def _start_load(queue: Any, cache: Any, expert: int, max_level: int) -> bool:
    """Give `expert` a slot if it has none. Return False if none is available."""
    record, load = get_expert(cache.records, expert), r.get_load(queue.loads, expert)
    if record.slot >= 0:
        return True
    table = r.get_table(queue.tables, load.layer)
    if take_slot(cache, expert, table.chunk_bytes, max_level) < 0:
        return False
    record.load_state, record.is_partial, record.is_prefetched = LOADING, 1, max_level == UNUSED
    load.requested_bytes = load.loaded_bytes = load.loaded_up_bytes = 0
    load.drive_mask = load.is_untrusted = 0
    slot_address = as_int_pointer(queue.slot_addresses)[record.slot]
    as_int_pointer(table.chunk_addresses)[expert - table.first_expert] = slot_address
    if table.tile_sizes:
        as_int_pointer(table.tile_sizes)[expert - table.first_expert] = 0
    return True


@kernel_helper
def _add_request(queue: Any, cache: Any, expert: int, drive_index: int, now: int) -> None:
    """Add the next part of `expert` to the drive's batch."""
    record, load = get_expert(cache.records, expert), r.get_load(queue.loads, expert)
    table, drive = r.get_table(queue.tables, load.layer), r.get_drive(queue.drives, drive_index)
    chunk, offset = expert - table.first_expert, int(load.requested_bytes)
    nbytes = policy.choose_request_bytes(queue, drive, table, offset)
    tag = as_int_pointer(drive.free_tags)[drive.in_flight_count]
    request = r.get_request(drive.requests, tag)
    request.expert, request.offset, request.nbytes, request.start_tick = expert, offset, nbytes, now
    submission = r.get_submission(drive.batch, drive.batch_count)
    submission.tag, submission.file_index = tag, as_int_pointer(drive.file_indices)[load.layer]
    submission.offset, submission.nbytes = chunk * table.chunk_bytes + offset, nbytes
    submission.address = as_int_pointer(table.chunk_addresses)[chunk] + offset
    load.requested_bytes += nbytes
    load.drive_mask |= 1 << drive_index
    load.is_untrusted |= drive_index > 0 or table.is_untrusted != 0
    record.is_busy, record.is_partial = 1, load.requested_bytes < table.chunk_bytes
    drive.batch_count += 1
    drive.in_flight_count += 1
    drive.in_flight_bytes += nbytes
    drive.read_bytes += nbytes
    queue.in_flight_count += 1
    queue.read_bytes += nbytes


@kernel_helper
def _try_request(queue: Any, cache: Any, expert: int, max_level: int, now: int) -> bool:
    layer_index = r.get_load(queue.loads, expert).layer
    drive_index = policy.choose_drive(queue, layer_index, max_level == USED)
    if drive_index < 0 or not _start_load(queue, cache, expert, max_level):
        return False
    _add_request(queue, cache, expert, drive_index, now)
    return True


@kernel_helper
def _choose_requests(queue: Any, cache: Any, now: int) -> bool:
    """Fill the drives' windows. Return False if a demanded expert is left unrequested."""
    demanded, background = as_int_pointer(cache.demanded), as_int_pointer(queue.background)
    index, has_all_demands = 1, True
    while index <= demanded[0]:
        record = get_expert(cache.records, demanded[index])
        # An expert that this batch has computed may have lost its slot since.
        if record.computed_state == LOADED or not policy.needs_read(record):
            index += 1
        elif not _try_request(queue, cache, demanded[index], USED, now):
            index, has_all_demands = index + 1, False
    while has_all_demands and policy.choose_drive(queue, -1, False) >= 0:
        expert = policy.choose_predicted_expert(cache)
        if expert >= 0:
            if not _try_request(queue, cache, expert, UNUSED, now):
                break
        elif queue.background_index < background[0]:
            expert = background[1 + queue.background_index]
            if policy.choose_drive(queue, r.get_load(queue.loads, expert).layer, False) < 0:
                break
            is_due = policy.needs_read(get_expert(cache.records, expert))
            if not (is_due and _try_request(queue, cache, expert, NO_EVICTION, now)):
                queue.background_index += 1
        else:
            break
    return has_all_demands


@kernel_helper
def _submit_requests(address: int, now: int) -> bool:
    """Return whether any request was submitted."""
    queue = r.get_queue(address, 0)
    cache, in_flight_count = r.get_cache(queue.cache, 0), queue.in_flight_count
    backlog = cache.verification_end - queue.verification_start
    if queue.status or queue.is_paused or 2 * backlog > queue.verification_capacity:
        return False
    is_idle = not (in_flight_count or backlog)
    is_blocked = cache.is_waiting and cache.awaited_count == cache.progress_count
    acquire_lock(queue.cache, CACHE_LOCK)
    cache.has_new_requests = 0
    has_all_demands = _choose_requests(queue, cache, now)
    if not (has_all_demands or queue.in_flight_count):  # no completion would prompt a retry
        cache.has_new_requests = 1
    release_lock(queue.cache, CACHE_LOCK)
    if is_idle and is_blocked and not (has_all_demands or queue.in_flight_count):
        _set_status(address, NO_SLOT, -1)
    for index in range(queue.drive_count):
        drive = r.get_drive(queue.drives, index)
        if drive.batch_count:
            call_routine(drive.submit, drive.context, drive.batch, drive.batch_count)
            drive.batch_count = 0
    return queue.in_flight_count > in_flight_count


@kernel_helper
def _poll_drives(address: int, now: int, may_block: bool) -> bool:
    """Reap and submit, and return whether either happened. The caller has the queue's lock."""
    queue, start_tick, is_active = r.get_queue(address, 0), read_ticks(0), False
    if queue.status > NO_SLOT:
        return False
    policy.record_poll(queue, now)
    for index in range(queue.drive_count):
        count = r.get_drive(queue.drives, index).in_flight_count
        if count:  # waiting for one drive would starve another
            is_only = count == queue.in_flight_count and not is_active
            is_active |= _reap_drive(address, index, may_block and is_only, now) > 0
    if may_block:
        start_tick = read_ticks(0)
    if is_active or r.get_cache(queue.cache, 0).has_new_requests:
        is_active |= _submit_requests(address, now)
    if is_active:
        queue.poll_ticks += read_ticks(0) - start_tick
    return is_active


def service_reads(address: int, scratch: int, now: int, is_idle: int) -> None:
    """The thread pool's hook: poll unless another thread is polling, and verify when idle."""
    queue = r.get_queue(address, 0)
    if atomic_load(address, r.STATUS) != RUNNING:
        return
    is_late = not 0 <= (now - queue.poll_tick) * POLLS_PER_MS < queue.ticks_per_ms
    is_due = r.get_cache(queue.cache, 0).has_new_requests or (queue.in_flight_count and is_late)
    if is_due and not queue.is_host_driven and try_lock(address, QUEUE_LOCK):
        is_active = _poll_drives(address, now, False)
        release_lock(address, QUEUE_LOCK)
        if is_active:
            return
    if is_idle:
        verify_segment(address, scratch)


def poll_reads(address: int, scratch: int, now: int, may_block: int) -> None:
    """Poll for the host. With `may_block`, an idle poll verifies, or else waits for a read.

    The first int64 at `scratch` receives whether anything happened.
    """
    acquire_lock(address, QUEUE_LOCK)
    is_active = _poll_drives(address, now, False)
    if may_block and not is_active:
        is_active = verify_segment(address, scratch) or _poll_drives(address, now, True)
    release_lock(address, QUEUE_LOCK)
    as_int_pointer(scratch)[0] = is_active


def verify_used_experts(address: int, scratch: int) -> None:
    """Return once the required checksums are verified, or the status needs the host."""
    queue = r.get_queue(address, 0)
    required_count = r.get_cache(queue.cache, 0).required_verifications
    while atomic_load(address, r.STATUS) == RUNNING and queue.verification_start < required_count:
        verify_segment(address, scratch)


def stop_reads(address: int) -> None:
    """Return once no thread is polling or verifying, nor will until the status is reset."""
    acquire_lock(address, QUEUE_LOCK)
    _set_status(address, STOPPED, -1)
    while atomic_load(address, r.STATUS) and r.get_queue(address, 0).active_segment_count:
        pass
    acquire_lock(address, VERIFICATION_LOCK)
    release_lock(address, VERIFICATION_LOCK)
    release_lock(address, QUEUE_LOCK)


def resume_reads(address: int, status: int) -> None:
    """Clear `status`, which the host has dealt with, unless a graver one has replaced it."""
    queue = r.get_queue(address, 0)
    acquire_lock(address, VERIFICATION_LOCK)
    if queue.status == status:
        r.get_cache(queue.cache, 0).has_new_requests, queue.status = 1, RUNNING
    release_lock(address, VERIFICATION_LOCK)
