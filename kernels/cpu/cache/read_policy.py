"""Which expert to read next, from which drive, and how much of it.

A request that a drive has cannot be cancelled, and delays any later demand. So a drive gets only
a small *window* of bytes: enough to stay busy until the next poll.
"""

from typing import Any

from flashstream.kernels.cpu.cache.records import get_cache, get_drive, get_layer
from flashstream.kernels.cpu.codegen.vector import as_int_pointer, kernel_helper
from flashstream.kernels.cpu.moe.arrays import get_expert
from flashstream.kernels.drive import MAX_REQUESTS
from flashstream.kernels.expert_table import NOT_LOADED
from flashstream.store.layouts import PAGE

WINDOW_MS = 1.5
MAX_POLL_INTERVAL_MS = 20  # a longer one is idle time between passes
DEMAND_WINDOWS = 4  # demands delay only each other, so they may fill several
MIN_REQUEST_BYTES = 256 << 10
DISTANCE_DISCOUNT = 0.95  # of a prediction's priority, for each layer until its lookup
RATE_DECAY = 0.97  # for each completed request
INTERVAL_LIFETIME = 4  # an interval between polls widens the window for this many times its length


@kernel_helper
def needs_read(record: Any) -> bool:
    return record.load_state == NOT_LOADED or record.is_partial != 0


@kernel_helper
def record_poll(queue: Any, now: int) -> None:
    """Add the time since the last poll to the statistics of the drives that were busy."""
    interval = max(min(now - queue.poll_tick, MAX_POLL_INTERVAL_MS * queue.ticks_per_ms), 0)
    queue.poll_tick = now
    queue.poll_interval = max(queue.poll_interval - interval // INTERVAL_LIFETIME, 0)
    # While kernels wait, the host may block on a request. Counting that would enlarge the next one.
    is_computing = not get_cache(queue.cache, 0).is_waiting
    for index in range(queue.drive_count):
        drive = get_drive(queue.drives, index)
        if drive.in_flight_count:
            drive.recent_ticks += interval
            if is_computing:
                queue.poll_interval = max(queue.poll_interval, interval)


@kernel_helper
def record_completion(queue: Any, drive: Any, nbytes: int) -> None:
    drive.recent_bytes = (drive.recent_bytes + nbytes) * RATE_DECAY
    drive.recent_ticks *= RATE_DECAY


@kernel_helper
def _get_window_bytes(queue: Any, drive: Any) -> float:
    ticks = max(WINDOW_MS * queue.ticks_per_ms, 2 * queue.poll_interval)
    return max(ticks * drive.recent_bytes / max(drive.recent_ticks, 1), 2 * MIN_REQUEST_BYTES)


@kernel_helper
def choose_drive(queue: Any, layer_index: int, is_demand: bool) -> int:
    """Return the drive with the emptiest window, or -1. A `layer_index` of -1 means any table."""
    best_index, best_fraction = -1, float(DEMAND_WINDOWS if is_demand else 1)
    for index in range(queue.drive_count):
        drive = get_drive(queue.drives, index)
        has_table = layer_index < 0 or as_int_pointer(drive.file_indices)[layer_index] >= 0
        if has_table and drive.failed_layer < 0 and drive.in_flight_count < MAX_REQUESTS:
            fraction = drive.in_flight_bytes / _get_window_bytes(queue, drive)
            if fraction < best_fraction or (queue.ignores_window and not index):
                best_index, best_fraction = index, 0.0 if queue.ignores_window else fraction
    return best_index


@kernel_helper
def choose_request_bytes(queue: Any, drive: Any, table: Any, offset: int) -> int:
    """Return the size of the request for a chunk's bytes from `offset`.

    A request ends with the gate and up matrices, whose matmul then overlaps the next one.
    """
    remaining_bytes = table.chunk_bytes - offset
    max_bytes = _get_window_bytes(queue, drive) / 2
    if queue.ignores_window or table.chunk_bytes <= max_bytes:
        return remaining_bytes
    if offset < table.up_bytes:
        remaining_bytes = table.up_bytes - offset
    request_count = int(remaining_bytes / max_bytes + 0.5)
    return remaining_bytes // request_count // PAGE * PAGE if request_count > 1 else remaining_bytes


@kernel_helper
def choose_predicted_expert(cache: Any) -> int:
    """Return the ID of the predicted expert of highest priority that needs a read, or -1."""
    best_expert, best_priority, discount = -1, 0.0, 1.0
    for distance in range(1, 1 + cache.main_layer_count):
        layer = get_layer(cache.layers, (cache.current_layer + distance) % cache.main_layer_count)
        predicted = as_int_pointer(layer.predicted)
        for index in range(1, 1 + predicted[0]):
            record = get_expert(layer.records, predicted[index])
            if needs_read(record):
                if record.probability * discount > best_priority:
                    best_expert = layer.first_expert + predicted[index]
                    best_priority = record.probability * discount
                break
        discount *= DISTANCE_DISCOUNT
    return best_expert
