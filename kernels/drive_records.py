"""The memory layout of a `Drive`'s context, which its Python class and compiled functions share."""

from flashstream.kernels.records import create_record_type

REAP_TIMEOUT_MS = 20
STATUS_WORDS = 32  # more than any platform's file status
BOUNCE_BYTES = 512 << 10
IOCB_WORDS, IO_EVENT_WORDS = 8, 4


# A call of a C function, prepared by Python. A callee ignores surplus arguments.
CALL_RECORD = create_record_type("function", "first", "second", "third", "fourth")

FILE_RECORD = create_record_type(
    "handle",  # a descriptor, or a HANDLE on Windows
    *("alignment", "can_scatter", "is_direct", "may_cache"),  # as in `UncachedFile`
    "status_call",  # a `CALL_RECORD` that fills `status`
    "status",
    "previous_status",
)

# A request in flight. `address` and `nbytes` are the one iovec of a contiguous read.
REQUEST_RECORD = create_record_type(
    "address", "nbytes", "iovecs", "iovec_count", "file_index", "offset", "result"
)

# Every context starts with these. Each ring has `MAX_REQUESTS` entries, and its counts only grow.
DRIVE_FIELDS = (
    "files",
    "status_mask",  # of the bits that are compared
    "requests",  # by tag
    "pending_ring",  # the tags that are submitted and not started
    "completed_ring",  # 1 + each tag that is completed and not reaped, and otherwise 0
    "submitted_count",
    "started_count",
    "completed_count",
    "reaped_count",
    "cancelled_count",  # the requests before this index are not to be started
    "get_error",  # returns the address of errno, or is GetLastError
    "preadv",  # 0 on Windows
)
DRIVE_RECORD = create_record_type(*DRIVE_FIELDS)

AIO_DRIVE_RECORD = create_record_type(
    *DRIVE_FIELDS,
    "syscall",
    *("io_submit", "io_getevents"),  # syscall numbers
    "aio_context",
    *("iocb_pointers", "events", "timeout"),
)

THREAD_DRIVE_RECORD = create_record_type(
    *DRIVE_FIELDS,
    "unclaimed_count",  # pending requests minus waiting workers
    "waiter_count",  # 1 while `reap` waits
    "is_closed",
    # `CALL_RECORD`s for a semaphore that workers wait on, and an event that `reap` waits on.
    *("release_semaphore", "acquire_semaphore", "set_event", "wait_for_event", "reset_event"),
    *("memmove", "posix_fadvise", "read_file", "get_overlapped_result"),
)

WORKER_RECORD = create_record_type(
    *("iovec_address", "iovec_bytes"),
    *("overlapped", "overlapped_high", "overlapped_offset", "overlapped_event"),  # an OVERLAPPED
    "transferred_bytes",
    "bounce_buffer",
)
