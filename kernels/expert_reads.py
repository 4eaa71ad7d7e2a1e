"""The memory layout of a `ReadQueue`, which its Python class and its kernels share.

Times are in ticks of the CPU's clock.
"""

from flashstream.kernels.records import create_record_type

# A queue's `status`. Any but the first stops it until the host has acted.
RUNNING, NO_SLOT, FILE_CHANGED, READ_FAILED, CORRUPT, STOPPED = range(6)

MAX_DRIVES = 8  # the store's, and its mirrors: `drive_mask` has a bit for each

QUEUE_RECORD = create_record_type(
    "status",  # first, as the thread pool reads it
    "lock",  # guards the drives and the requests
    "verification_lock",
    "cache",
    "tables",  # `TABLE_RECORD` [layer]
    "loads",  # `LOAD_RECORD` [expert]
    "drives",
    "drive_count",
    "slot_addresses",  # int64 [slot]
    "completions",  # `READ_COMPLETION` [`MAX_REQUESTS`]
    "completion_count",
    "background",  # a list of expert IDs, which are read into empty slots when the disk is idle
    "background_index",
    "checksum_kernel",
    "verifications",  # a ring of the IDs of the experts to verify, with -1 for those finished
    "verification_capacity",
    "verification_start",  # all before it are finished
    "verification_index",  # the one from which the next segment is taken
    "segment_index",
    "active_segment_count",
    "is_paused",  # no new request starts
    "ignores_window",
    "is_host_driven",  # the pool's threads only verify
    "in_flight_count",
    "ticks_per_ms",
    "poll_tick",  # of the last poll
    "poll_interval",  # the decayed maximum between polls, while requests are in flight
    "failed_expert",
    "failed_result",
    "read_bytes",
    "poll_ticks",  # spent in polls that reaped or submitted
    "checksum_ticks",
    "log",  # `REQUEST_RECORD` [`log_capacity`]: the completed requests
    "log_capacity",
    "log_count",
)

TABLE_RECORD = create_record_type(
    "first_expert",
    "chunk_bytes",
    "up_bytes",  # the prefix of a chunk that the gate and up matmul reads
    "chunk_addresses",  # int64 [chunk], which the matmuls read
    "tile_sizes",  # int64 [chunk] or 0: reset when a chunk is read in its disk layout
    "verified_flags",  # uint8 [chunk]
    "checksums",  # uint32 [chunk] or 0: those that match the manifest's stamp
    "is_changed",  # the host has yet to check the file
    "is_untrusted",  # a write to the file may be in progress
)

LOAD_RECORD = create_record_type(
    layer="i4",
    requested_bytes="u4",
    loaded_bytes="u4",
    loaded_up_bytes="u4",
    checksum="u4",
    segment_count="u2",  # whose checksums are not yet in `checksum`
    drive_mask="u1",  # the drives that it was requested from
    is_untrusted="u1",  # it must be verified before use
)

DRIVE_RECORD = create_record_type(
    "submit",
    "reap",
    "context",
    "file_indices",  # int64 [layer], with -1 for a table that the drive lacks
    "requests",  # `REQUEST_RECORD` [tag]
    "free_tags",  # int64 [`MAX_REQUESTS`]: those from `in_flight_count` on are free
    "batch",  # `READ_REQUEST` [`batch_count`], not yet submitted
    "batch_count",
    "in_flight_count",
    "in_flight_bytes",
    "failed_layer",  # -1 while the drive is usable
    "read_bytes",
    recent_bytes="f8",  # completed, with decay
    recent_ticks="f8",  # in which it was busy, with the same decay
)

REQUEST_RECORD = create_record_type("expert", "offset", "nbytes", "start_tick", "end_tick")
