"""Blocking reads. Each returns the byte count, which is short only at EOF, or a negated error."""

from errno import EINTR

from flashstream.kernels.cpu.codegen.vector import as_int32_pointer, as_int_pointer, kernel_helper
from flashstream.kernels.cpu.drives import records
from flashstream.kernels.cpu.drives.records import as_worker, call_int32, call_int64, get_file
from flashstream.kernels.drive_records import BOUNCE_BYTES, WORKER_RECORD
from flashstream.kernels.records import get_word_index

_POSIX_FADV_DONTNEED = 4  # Linux's
_ERROR_HANDLE_EOF, _ERROR_IO_PENDING = 38, 997
_OVERLAPPED = 8 * get_word_index(WORKER_RECORD, "overlapped")
_TRANSFERRED_BYTES = 8 * get_word_index(WORKER_RECORD, "transferred_bytes")


@kernel_helper
def get_errno(context: int) -> int:
    return as_int32_pointer(call_int64(records.as_drive(context).get_error))[0]


@kernel_helper
def read_posix(context: int, handle: int, offset: int, iovecs: int, iovec_count: int) -> int:
    while True:
        count = call_int64(records.as_drive(context).preadv, handle, iovecs, iovec_count, offset)
        result = count if count >= 0 else -get_errno(context)
        if result != -EINTR:
            return result


@kernel_helper
def _read_windows(context: int, worker: int, handle: int, offset: int, iovec: int) -> int:
    drive, words = records.as_thread_drive(context), as_int_pointer(iovec)
    overlapped, count_address = worker + _OVERLAPPED, worker + _TRANSFERRED_BYTES
    as_worker(worker).overlapped_offset = offset
    is_done = call_int32(drive.read_file, handle, words[0], words[1], 0, overlapped) != 0
    is_started = is_done or call_int32(drive.get_error) == _ERROR_IO_PENDING
    if is_started and call_int32(drive.get_overlapped_result, handle, overlapped, count_address, 1):
        return as_worker(worker).transferred_bytes
    error = call_int32(drive.get_error)
    return 0 if error == _ERROR_HANDLE_EOF else -abs(error)


@kernel_helper
def _read_aligned(
    context: int, worker: int, file_index: int, offset: int, iovecs: int, iovec_count: int
) -> int:
    drive, file = records.as_thread_drive(context), get_file(context, file_index)
    if not drive.preadv:
        return _read_windows(context, worker, file.handle, offset, iovecs)
    result = read_posix(context, file.handle, offset, iovecs, iovec_count)
    if file.may_cache and result > 0:
        # A length of 0 means the whole file: btrfs caches a direct read's neighbours too.
        start, length = (0, 0) if file.is_direct else (offset, result)
        call_int32(drive.posix_fadvise, file.handle, start, length, _POSIX_FADV_DONTNEED)
    return result


@kernel_helper
def _set_iovec(worker: int, address: int, nbytes: int) -> int:
    """Fill the worker's own iovec, and return its address."""
    as_worker(worker).iovec_address, as_worker(worker).iovec_bytes = address, nbytes
    return worker


@kernel_helper
def _read_buffered(context: int, worker: int, tag: int, skipped_bytes: int) -> int:
    """Read request `tag` through the bounce buffer, except for its first `skipped_bytes`."""
    request, buffer = records.get_request(context, tag), as_worker(worker).bounce_buffer
    iovecs, file_index = as_int_pointer(request.iovecs), request.file_index
    alignment = get_file(context, file_index).alignment
    aligned_end = (request.offset + request.nbytes + alignment - 1) // alignment * alignment
    position = start = end = request.offset + skipped_bytes  # the buffer holds bytes start..end
    for index in range(request.iovec_count):
        address, length = iovecs[2 * index] + skipped_bytes, iovecs[2 * index + 1] - skipped_bytes
        skipped_bytes = 0
        while length:
            if position == end:
                start = position - position % alignment
                iovec = _set_iovec(worker, buffer, min(aligned_end - start, BOUNCE_BYTES))
                result = _read_aligned(context, worker, file_index, start, iovec, 1)
                end = start + result
                if end <= position:
                    return result if result < 0 else position - request.offset
            count = min(length, end - position)
            source = buffer + position - start
            call_int64(records.as_thread_drive(context).memmove, address, source, count)
            address, length, position = address + count, length - count, position + count
    return request.nbytes


@kernel_helper
def read_request(context: int, worker: int, tag: int) -> int:
    """Read request `tag`, copying only what the file cannot read directly to its destination."""
    request = records.get_request(context, tag)
    file_index, offset, iovec_count = request.file_index, request.offset, request.iovec_count
    file, iovecs, bits = get_file(context, file_index), as_int_pointer(request.iovecs), offset
    for word in range(2 * iovec_count):
        bits |= iovecs[word]
    if not bits % file.alignment and (iovec_count == 1 or file.can_scatter):
        return _read_aligned(context, worker, file_index, offset, request.iovecs, iovec_count)
    body_bytes = 0
    if iovec_count == 1 and iovecs[1] >= BOUNCE_BYTES and not (offset | iovecs[0]) % file.alignment:
        body_bytes = iovecs[1] - iovecs[1] % file.alignment  # only the tail is unaligned
        iovec = _set_iovec(worker, iovecs[0], body_bytes)
        result = _read_aligned(context, worker, file_index, offset, iovec, 1)
        if result < body_bytes:
            return result
    return _read_buffered(context, worker, tag, body_bytes)
