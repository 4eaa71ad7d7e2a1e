"""The portable drive: each of a few workers has one blocking read in flight."""

from flashstream.kernels.cpu.codegen.vector import as_int_pointer, kernel_helper
from flashstream.kernels.cpu.drives import rings
from flashstream.kernels.cpu.drives.file_reads import read_request
from flashstream.kernels.cpu.drives.records import as_thread_drive, run_call
from flashstream.kernels.cpu.runtime.atomics import atomic_add, atomic_load, try_claim
from flashstream.kernels.drive_records import THREAD_DRIVE_RECORD
from flashstream.kernels.records import get_word_index

_STARTED_COUNT, _UNCLAIMED_COUNT, _WAITER_COUNT, _IS_CLOSED = (
    get_word_index(THREAD_DRIVE_RECORD, field)
    for field in ("started_count", "unclaimed_count", "waiter_count", "is_closed")
)


@kernel_helper
def _wake_workers(context: int, count: int) -> None:
    """Let `count` more claims proceed. Only a worker that is waiting costs a syscall."""
    waiting_count = count - atomic_add(context, _UNCLAIMED_COUNT, count)
    for _ in range(min(count, waiting_count)):
        run_call(as_thread_drive(context).release_semaphore)


def submit_to_workers(context: int, requests: int, count: int) -> None:
    rings.enqueue_requests(context, requests, count)
    _wake_workers(context, count)


def reap_from_workers(context: int, completions: int, count_address: int, may_block: int) -> None:
    drive = as_thread_drive(context)
    if may_block and drive.reaped_count < drive.submitted_count:
        atomic_add(context, _WAITER_COUNT, 1)
        if not rings.has_completion(context):
            run_call(drive.wait_for_event)
            run_call(drive.reset_event)
        atomic_add(context, _WAITER_COUNT, -1)
    as_int_pointer(count_address)[0] = rings.collect_completions(context, completions)


def run_read_worker(context: int, worker: int) -> None:
    """Serve requests until `stop_read_workers`. `worker` is this thread's `WORKER_RECORD`."""
    drive = as_thread_drive(context)
    while True:
        if atomic_add(context, _UNCLAIMED_COUNT, -1) < 0:
            while run_call(drive.acquire_semaphore) < 0:  # interrupted by a signal
                pass
        if atomic_load(context, _IS_CLOSED):
            return
        while True:
            index = atomic_load(context, _STARTED_COUNT)
            tag = rings.get_pending_tag(context, index)  # first: a claim frees the ring's entry
            if try_claim(context, _STARTED_COUNT, index):
                break
        is_cancelled = index < atomic_load(context, rings.CANCELLED_COUNT)
        result = 0 if is_cancelled else read_request(context, worker, tag)
        rings.complete_request(context, tag, result)
        if atomic_add(context, _WAITER_COUNT, 0):  # unlike a load, it is ordered after that store
            run_call(drive.set_event)


def stop_read_workers(context: int, worker_count: int) -> None:
    atomic_add(context, _IS_CLOSED, 1)
    _wake_workers(context, worker_count)
