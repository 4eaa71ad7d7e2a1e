"""The rings of pending and completed requests, which every kind of drive has."""

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import as_int_pointer, kernel_helper
from flashstream.kernels.cpu.drives import records
from flashstream.kernels.cpu.drives.records import as_drive, get_file, get_request
from flashstream.kernels.cpu.runtime.atomics import atomic_add, atomic_load
from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION, READ_REQUEST
from flashstream.kernels.drive_records import DRIVE_RECORD, STATUS_WORDS
from flashstream.kernels.records import get_word_index

COMPLETED_COUNT = get_word_index(DRIVE_RECORD, "completed_count")
CANCELLED_COUNT = get_word_index(DRIVE_RECORD, "cancelled_count")
_REQUEST_BYTES, _COMPLETION_BYTES = READ_REQUEST.itemsize, READ_COMPLETION.itemsize


@kernel_helper
def enqueue_requests(context: int, requests: int, count: int) -> None:
    drive = as_drive(context)
    for index in range(count):
        source = records.as_read_request(requests + index * _REQUEST_BYTES)
        request = get_request(context, source.tag)
        request.file_index, request.offset = source.file_index, source.offset
        request.address, request.nbytes = source.address, source.nbytes
        inline_iovec = records.get_request_address(context, source.tag)
        request.iovecs = source.address if source.iovec_count else inline_iovec
        request.iovec_count = max(source.iovec_count, 1)
        as_int_pointer(drive.pending_ring)[drive.submitted_count % MAX_REQUESTS] = source.tag
        drive.submitted_count += 1


@kernel_helper
def get_pending_tag(context: int, index: int) -> int:
    return as_int_pointer(as_drive(context).pending_ring)[index % MAX_REQUESTS]


@kernel_helper
def complete_request(context: int, tag: int, result: int) -> None:
    """Publish the `result` of request `tag`. Several threads may do so at once."""
    get_request(context, tag).result = result
    index = atomic_add(context, COMPLETED_COUNT, 1) - 1
    atomic_add(as_drive(context).completed_ring, index % MAX_REQUESTS, tag + 1)


@kernel_helper
def has_completion(context: int) -> bool:
    drive = as_drive(context)
    return atomic_load(drive.completed_ring, drive.reaped_count % MAX_REQUESTS) != 0


@kernel_helper
def _refresh_status(context: int, file_index: int) -> bool:
    """Read the file's status, and return whether it has changed."""
    file = get_file(context, file_index)
    records.run_call(file.status_call)
    status, previous = as_int_pointer(file.status), as_int_pointer(file.previous_status)
    mask, difference = as_int_pointer(as_drive(context).status_mask), 0
    for word in range(STATUS_WORDS):
        difference |= (status[word] ^ previous[word]) & mask[word]
        previous[word] = status[word]
    return difference != 0


@kernel_helper
def collect_completions(context: int, completions: int) -> int:
    """Move the completed ring to `completions`, and return their count."""
    drive, count = as_drive(context), 0
    while has_completion(context):
        ring, index = as_int_pointer(drive.completed_ring), drive.reaped_count % MAX_REQUESTS
        records.as_read_completion(completions + count * _COMPLETION_BYTES).tag = ring[index] - 1
        ring[index], count = 0, count + 1
        drive.reaped_count += 1
    # A second loop, so that a status is read after all the completions that share it.
    file_index, is_changed = -1, False
    for index in range(count):
        completion = records.as_read_completion(completions + index * _COMPLETION_BYTES)
        request = get_request(context, completion.tag)
        if request.file_index != file_index:
            file_index = request.file_index
            is_changed = _refresh_status(context, file_index)
        completion.result, completion.is_file_changed = request.result, is_changed
    return count


def cancel_requests(context: int, reap: int, completions: int, count_address: int) -> None:
    """Skip the pending requests and wait for the others, discarding their completions."""
    drive = as_drive(context)
    atomic_add(context, CANCELLED_COUNT, drive.submitted_count - drive.cancelled_count)
    while drive.reaped_count < drive.submitted_count:
        v.call_routine(reap, context, completions, count_address, 1)
        for index in range(as_int_pointer(count_address)[0]):
            completion = records.as_read_completion(completions + index * _COMPLETION_BYTES)
            if completion.is_file_changed:  # so that the next completion reports the change
                file = get_file(context, get_request(context, completion.tag).file_index)
                as_int_pointer(file.previous_status)[0] = ~as_int_pointer(file.status)[0]
