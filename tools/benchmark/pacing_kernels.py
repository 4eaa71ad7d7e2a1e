"""The compiled halves of the simulated drives. As a module, it prints their object in base64."""

from flashstream.kernels.cpu import build
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import as_int_pointer, kernel_helper
from flashstream.kernels.cpu.drives.records import as_read_completion, as_read_request, call_int32
from flashstream.kernels.cpu.runtime.atomics import atomic_add, read_ticks, try_claim
from flashstream.kernels.cpu.runtime.record_access import create_record_cast, create_record_getter
from flashstream.kernels.drive import READ_COMPLETION, READ_REQUEST
from flashstream.kernels.drive_records import REAP_TIMEOUT_MS
from tools.benchmark.pacing_records import (
    DISK_RECORD,
    LATENCY_NS,
    PACED_DRIVE_RECORD,
    PRELOADED_DRIVE_RECORD,
    PRELOADED_FILE_RECORD,
)

_SPIN_NS = 100_000  # a sleep overshoots by about this much
_POLL_NS = 50_000
_REQUEST_BYTES, _COMPLETION_BYTES = READ_REQUEST.itemsize, READ_COMPLETION.itemsize
_as_disk, _as_drive = (create_record_cast(d) for d in (DISK_RECORD, PACED_DRIVE_RECORD))
_as_preloaded_drive = create_record_cast(PRELOADED_DRIVE_RECORD)
_get_preloaded_file = create_record_getter(PRELOADED_FILE_RECORD)


@kernel_helper
def _read_clock(context: int) -> int:
    drive = _as_drive(context)
    call_int32(drive.clock_gettime, drive.clock_id, context)
    return drive.timespec_s * 1_000_000_000 + drive.timespec_ns


@kernel_helper
def _schedule_transfer(disk_address: int, nbytes: int, now: int) -> int:
    """Return the request's deadline. Several drives, on several threads, may share the disk."""
    disk, deadline = _as_disk(disk_address), 0
    while not try_claim(disk_address, 0, 0):
        pass
    disk.read_bytes += nbytes
    bytes_per_s = disk.bytes_per_s
    if bytes_per_s:
        duration = int(nbytes * 1e9 / bytes_per_s)
        disk.busy_until = max(disk.busy_until, now) + duration
        disk.busy_ns += duration
        deadline = disk.busy_until + LATENCY_NS
    atomic_add(disk_address, 0, -1)
    return deadline


def submit_paced(context: int, requests: int, count: int) -> None:
    drive, now = _as_drive(context), _read_clock(context)
    for index in range(count):
        request = as_read_request(requests + index * _REQUEST_BYTES)
        disk = as_int_pointer(drive.disks)[request.file_index]
        as_int_pointer(drive.deadlines)[request.tag] = _schedule_transfer(disk, request.nbytes, now)
    drive.in_flight_count += count
    v.call_routine(drive.submit, drive.context, requests, count)


@kernel_helper
def _copy_completion(source: int, target: int) -> None:
    for word in range(_COMPLETION_BYTES // 8):
        as_int_pointer(target)[word] = as_int_pointer(source)[word]


def reap_paced(context: int, completions: int, count_address: int, may_block: int) -> None:
    drive, now = _as_drive(context), _read_clock(context)
    end_time, count = now + may_block * REAP_TIMEOUT_MS * 1_000_000, 0
    while True:
        if drive.in_flight_count:
            target = drive.arrived + drive.arrived_count * _COMPLETION_BYTES
            should_block = may_block != 0 and drive.arrived_count == 0
            v.call_routine(drive.reap, drive.context, target, count_address, should_block)
            drive.arrived_count += as_int_pointer(count_address)[0]
            drive.in_flight_count -= as_int_pointer(count_address)[0]
        wake_time = end_time
        for index in range(drive.arrived_count):
            source = drive.arrived + index * _COMPLETION_BYTES
            deadline = as_int_pointer(drive.deadlines)[as_read_completion(source).tag]
            if deadline <= now:
                _copy_completion(source, completions + count * _COMPLETION_BYTES)
                count += 1
            else:
                _copy_completion(source, source - count * _COMPLETION_BYTES)
                wake_time = min(wake_time, deadline)
        drive.arrived_count -= count
        if count or now >= end_time or not (drive.arrived_count or drive.in_flight_count):
            as_int_pointer(count_address)[0] = count
            return
        sleep_ns = wake_time - _SPIN_NS - _read_clock(context)
        if sleep_ns > 0 and drive.arrived_count:
            # A request that is still in the real drive may be due sooner.
            sleep_ns = min(sleep_ns, _POLL_NS) if drive.in_flight_count else sleep_ns
            drive.timespec_s, drive.timespec_ns = 0, sleep_ns
            call_int32(drive.nanosleep, context, 0)
        now = _read_clock(context)


def submit_preloaded(context: int, requests: int, count: int) -> None:
    drive, start_tick = _as_preloaded_drive(context), read_ticks(0)
    for index in range(count):
        request = as_read_request(requests + index * _REQUEST_BYTES)
        file = _get_preloaded_file(drive.files, request.file_index)
        chunk = request.offset // file.chunk_bytes
        as_int_pointer(file.chunk_addresses)[chunk] = file.copy + chunk * file.chunk_bytes
        done = as_read_completion(drive.completions + drive.completion_count * _COMPLETION_BYTES)
        done.tag, done.result = request.tag, request.nbytes
        drive.completion_count += 1
    while 0 <= read_ticks(0) - start_tick < count * drive.submit_ticks:
        pass


def reap_preloaded(context: int, completions: int, count_address: int, may_block: int) -> None:
    drive = _as_preloaded_drive(context)
    for offset in range(0, drive.completion_count * _COMPLETION_BYTES, _COMPLETION_BYTES):
        _copy_completion(drive.completions + offset, completions + offset)
    as_int_pointer(count_address)[0], drive.completion_count = drive.completion_count, 0


if __name__ == "__main__":
    build._PACKAGE_KERNELS["pacing"] = submit_paced, reap_paced, submit_preloaded, reap_preloaded
    build.main(["pacing"])
