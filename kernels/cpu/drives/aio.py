"""Direct reads through Linux's native AIO, which needs no threads and little CPU."""

from errno import EAGAIN, EINTR

from flashstream.kernels.cpu.codegen.vector import as_int_pointer, kernel_helper
from flashstream.kernels.cpu.drives import file_reads, rings
from flashstream.kernels.cpu.drives.records import as_aio_drive, call_int64, get_file, get_request
from flashstream.kernels.cpu.runtime.atomics import atomic_load
from flashstream.kernels.drive import MAX_REQUESTS
from flashstream.kernels.drive_records import IO_EVENT_WORDS, REAP_TIMEOUT_MS

_IOCB_CMD_PREADV = 7
# An AIO context is the address of its ring, whose header has 32-bit fields. These words hold its
# head and tail, and its magic number.
_RING_POSITIONS, _RING_MAGIC_WORD, _RING_MAGIC = 1, 2, 0xA10A10A1
_LOW_BITS = 0xFFFF_FFFF


@kernel_helper
def _count_in_kernel(context: int) -> int:
    return as_aio_drive(context).started_count - as_aio_drive(context).completed_count


@kernel_helper
def _submit_iocbs(context: int) -> int:
    """Pass the pending requests to io_submit. Return how many it accepted, or a negated errno."""
    drive = as_aio_drive(context)
    count = drive.submitted_count - drive.started_count
    for index in range(count):
        tag = rings.get_pending_tag(context, drive.started_count + index)
        request = get_request(context, tag)
        iocb = as_int_pointer(as_int_pointer(drive.iocb_pointers)[index])
        iocb[0], iocb[2] = (
            tag,
            _IOCB_CMD_PREADV | get_file(context, request.file_index).handle << 32,
        )
        iocb[3], iocb[4], iocb[5] = request.iovecs, request.iovec_count, request.offset
    pointers = drive.iocb_pointers
    result = call_int64(drive.syscall, drive.io_submit, drive.aio_context, count, pointers)
    return result if result >= 0 else -file_reads.get_errno(context)


@kernel_helper
def _start_pending(context: int) -> None:
    drive = as_aio_drive(context)
    while drive.started_count < drive.submitted_count:
        tag, result = rings.get_pending_tag(context, drive.started_count), 0
        if drive.started_count >= drive.cancelled_count:
            result = _submit_iocbs(context)
            if result > 0:
                drive.started_count += result
                continue
            if result == 0 or result == -EAGAIN or result == -EINTR:
                if _count_in_kernel(context):
                    return  # `reap_aio` retries after a request completes
                # No request is in flight, so only a blocking read guarantees progress.
                request = get_request(context, tag)
                handle = get_file(context, request.file_index).handle
                result = file_reads.read_posix(
                    context, handle, request.offset, request.iovecs, request.iovec_count
                )
        drive.started_count += 1
        rings.complete_request(context, tag, result)


@kernel_helper
def _may_have_events(aio_context: int) -> bool:
    """Check the ring without a syscall, unless it is not Linux's own, as in some sandboxes."""
    if as_int_pointer(aio_context)[_RING_MAGIC_WORD] & _LOW_BITS != _RING_MAGIC:
        return True
    positions = atomic_load(aio_context, _RING_POSITIONS)
    return (positions ^ positions >> 32) & _LOW_BITS != 0


@kernel_helper
def _get_events(context: int, min_count: int) -> int:
    """Complete the requests that have events, and return their count, or -1 if interrupted."""
    drive = as_aio_drive(context)
    as_int_pointer(drive.timeout)[1] = min_count * REAP_TIMEOUT_MS * 1_000_000
    arguments = drive.aio_context, min_count, MAX_REQUESTS, drive.events, drive.timeout
    count = call_int64(drive.syscall, drive.io_getevents, *arguments)
    for index in range(count):
        event = as_int_pointer(drive.events + 8 * IO_EVENT_WORDS * index)
        rings.complete_request(context, event[0], event[2])
    return count


def submit_aio(context: int, requests: int, count: int) -> None:
    rings.enqueue_requests(context, requests, count)
    _start_pending(context)


def reap_aio(context: int, completions: int, count_address: int, may_block: int) -> None:
    if _count_in_kernel(context):
        min_count = 1 if may_block and not rings.has_completion(context) else 0
        should_call = min_count != 0 or _may_have_events(as_aio_drive(context).aio_context)
        if should_call and _get_events(context, min_count) > 0:
            _start_pending(context)
    as_int_pointer(count_address)[0] = rings.collect_completions(context, completions)
